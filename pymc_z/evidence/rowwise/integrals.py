"""Integrate a density in every row, in batches on the threads, and judge each result."""

from dataclasses import dataclass

import numpy as np

from pymc_z.evidence.driver import Effort
from pymc_z.graph.rowwise.model import RowModel
from pymc_z.montecarlo.rowwise.annealing import FEWEST_EFFECTIVE, HEAVIEST_WITNESS, Start, anneal_rows
from pymc_z.montecarlo.rowwise.batch import block_size
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.blocks import even_slices, in_parallel

_NUMBERS_IN_A_BATCH, _MOST_IN_A_BATCH, _FEWEST_BATCHES = 2**17, 128, 8
_NEGLIGIBLE = 20.0  # a discrete state this far below the row's log Z cannot matter, however rough
_PROBES = 128
_ROUNDING = 1e-14  # of a log density, relative to its size

HARDER = (
    "Raise max_evaluations, or make the rows easier, as by non-centring a hierarchy or ordering the "
    "components of a mixture."
)
CHECKS = (
    f"the weights rest on few particles, so the error is unknown and log Z is probably too low. {HARDER}",
    "a separate search found mass where the particles seldom or never went, such as in another mode, so log "
    f"Z is probably too low. {HARDER}",
    "the density is NaN or infinite near its mass, and was counted as zero there. If that is meant, make it "
    "explicit with pm.math.switch and -inf; if not, look for a log or a root of a negative number.",
    "the mass reaches the limits of floating point, where it is cut off. Use a prior with lighter tails, or "
    "model the variable's logarithm.",
)
_UNDEFINED = 2  # its place among the checks


@dataclass(frozen=True, eq=False)
class Integrals:
    """For each row. ``failed``, (rows, checks), follows `CHECKS`."""

    log_z: Floats
    se: Floats
    ess: Floats
    failed: Flags


def integrate(
    rows: RowModel, target: RowTarget, start: Start, effort: Effort, rng: np.random.Generator
) -> Integrals:
    """Over the continuous variables at each state of the discrete ones, and then summed over the states."""
    parts = []
    for state in rows.states:
        given = target.in_state(state)
        parts.append(_annealed(given, rows.transformed, start, effort, rng) if rows.dim else _at(given))
    if len(parts) == 1:
        return parts[0]
    log_z, se, ess, failed = (np.array([vars(part)[name] for part in parts]) for name in vars(parts[0]))
    total = log_sum(log_z, axis=0)
    with np.errstate(all="ignore"):
        shares = np.exp(log_z - total)
        variance, inverse_size = (np.sum(shares**2 * v, axis=0, where=shares > 0) for v in (se**2, 1 / ess))
        # Where a state's density is undefined, its share is unknown, however small it came out.
        matters = (log_z > total - _NEGLIGIBLE)[..., None] | (np.arange(len(CHECKS)) == _UNDEFINED)
        failed = np.any(failed & matters, axis=0)
        alive = total > -np.inf
        return Integrals(
            total, np.where(alive, variance**0.5, np.inf), alive / (inverse_size + ~alive), failed
        )


def _at(target: RowTarget) -> Integrals:
    """With nothing to integrate, the density itself. Its one input is a placeholder."""
    count = len(target.data)
    values = target.log_density(np.zeros((count, 1, 1)))[:, 0]
    progress.advance(count)
    log_z, failed = np.where(values < np.inf, values, -np.inf), np.zeros((count, len(CHECKS)), bool)
    failed[:, _UNDEFINED] = ~(values < np.inf)
    return Integrals(log_z, np.zeros(count), np.full(count, np.inf), failed)


def _annealed(
    target: RowTarget, transformed: Flags, start: Start, effort: Effort, rng: np.random.Generator
) -> Integrals:
    """The batches depend on the problem alone, so a seed gives the same result on any number of cores."""
    count, dim = start.prior.centre.shape
    most = min(_NUMBERS_IN_A_BATCH // (dim * block_size(dim)), _MOST_IN_A_BATCH, count // _FEWEST_BATCHES)
    cuts = even_slices(count, max(most, 1))

    def run(task: tuple[slice, np.random.Generator]) -> tuple[Floats, Floats, Floats, Flags]:
        cut, own = task
        outcome = anneal_rows(target.of(cut), start.of(cut), effort.target_se, effort.max_evaluations, own)
        weights = outcome.ess < FEWEST_EFFECTIVE, outcome.missed > HEAVIEST_WITNESS
        density = _faults_of_density(outcome.target, outcome.found, transformed, own)
        failed = np.column_stack([*weights, *density]) & (outcome.log_z > -np.inf)[:, None]
        # No probe starts from the particles that stayed where the density is undefined.
        failed[:, _UNDEFINED] |= _is_undefined(outcome.target, outcome.found.x, transformed)
        return outcome.log_z, np.hypot(outcome.se, _ROUNDING * outcome.log_z), outcome.ess, failed

    results = []
    for result in in_parallel(run, list(zip(cuts, rng.spawn(len(cuts)), strict=True))):
        results.append(result)
        progress.advance(len(result[0]))
    return Integrals(*map(np.concatenate, zip(*results, strict=True)))


def _is_undefined(target: RowTarget, x: Floats, transformed: Flags, counted: Flags | bool = True) -> Flags:
    """For each row, at more than one of the ``counted`` points that are too moderate to overflow."""
    moderate = np.all(np.abs(x[:, transformed]) < 30, axis=1) & counted
    return np.sum(moderate & ~(target.log_density(x) < np.inf), axis=1) > 1


@np.errstate(all="ignore")
def _faults_of_density(
    target: RowTarget, found: Cloud, transformed: Flags, rng: np.random.Generator
) -> tuple[Flags, Flags]:
    """Probe around the search's particles for NaNs, and for mass that floating point cuts off."""
    x, log_p = found.x, found.log_p
    typical = log_p > np.median(log_p, axis=1, keepdims=True) - 10 - x.shape[1]
    a, b, c = rng.integers(x.shape[2], size=(3, _PROBES))
    nearby = x[..., a] + (x[..., b] - x[..., c]) * rng.uniform(0, 0.5, a.size)
    undefined = _is_undefined(target, nearby, transformed, typical[:, [a, b, c]].all(axis=1))
    far = np.abs(x) > np.where(transformed, 30, 1e100)[:, None]
    edge = far.any(axis=1) & typical
    if edge.any():
        edge &= ~(np.abs(target.log_density(np.where(far, 1.3 * x, x))) < np.inf)
    return undefined, edge.any(axis=1)
