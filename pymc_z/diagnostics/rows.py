"""The checks of a whole run, on many rows at once.

``faults``, (rows, checks), hold what each of `CHECKS` measured in a row that failed it, and NaN elsewhere.
"""

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.validity import IF_UNDEFINED
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.rowwise.weights import Tally
from pymc_z.runtime.arrays import Flags, Floats, Integers

_PROBES = 128
HARDER = (
    "Raise max_evaluations, or make the rows easier, as by non-centring a hierarchy or ordering the "
    "components of a mixture."
)
_FEW = "the weights rest on few particles, so the error is unknown and log Z is probably too low."
_HEAVY = "the weights have a heavy tail, so the error is understated."
_MISSED = (
    "a separate search found mass where the particles seldom or never went, such as in another mode, so log "
    "Z is probably too low."
)
_UNDEFINED = "the density is NaN or infinite near its mass, and was counted as zero there."
_CUT_OFF = "the mass reaches the limits of floating point, where it is cut off."
_LIGHTER = "Use a prior with lighter tails, or model the variable's logarithm."
CHECKS = (
    Problem("low_ess", _FEW, HARDER, limit=thresholds.FEWEST_EFFECTIVE),
    Problem("heavy_tail", _HEAVY, HARDER, limit=thresholds.HEAVY_TAIL),
    Problem("missed_mass", _MISSED, HARDER, limit=thresholds.HEAVIEST_REVERSE),
    Problem("undefined_density", _UNDEFINED, IF_UNDEFINED, limit=thresholds.UNDEFINED_PROBES),
    Problem("floating_point_limit", _CUT_OFF, _LIGHTER, limit=0),
)
UNDEFINED = 3  # its place among the checks; those before it are of the weights


def worst_faults(faults: Floats) -> Floats:
    """Of several integrals of each row, (integrals, rows, checks). Only an ESS is worse for being lower."""
    is_ess = np.array([check.code == "low_ess" for check in CHECKS])
    return np.where(is_ess, np.fmin.reduce(faults), np.fmax.reduce(faults))


def of_row_weights(tally: Tally, reverse: Floats) -> tuple[Floats, Floats, Floats]:
    """Each row's error, its faults, and the factor by which its run must grow to be rid of them."""
    ess, k, top, heaviest = tally.ess, tally.pareto_k, tally.heaviest(tally.largest), tally.heaviest(reverse)
    shape = np.where(k > thresholds.DOUBTFUL_TAIL, np.minimum(k, thresholds.LARGEST_SHAPE), 0.0)
    se = np.hypot(tally.se(reverse), top * shape / (1 - shape))  # as `share_past_the_tail`
    scarcity = thresholds.FEWEST_EFFECTIVE / ess
    harm = np.where((k > thresholds.HEAVY_TAIL) & (scarcity <= 1), top / thresholds.HARMLESS_WEIGHT, 0.0)
    excess = np.column_stack([scarcity, harm, heaviest / thresholds.HEAVIEST_REVERSE])
    return se, np.where(excess > 1, np.column_stack([ess, k, heaviest]), np.nan), excess.max(axis=1)


def of_row_densities(
    target: RowTarget, found: Cloud, alive: Flags, transformed: Flags, rng: np.random.Generator
) -> Floats:
    """Probe around the search's particles for NaNs, and for mass that floating point cuts off."""

    def undefined_among(x: Floats, counted: Flags | bool = True) -> Integers:
        moderate = np.all(np.abs(x[:, transformed]) < 30, axis=1) & counted  # the rest may overflow
        return np.sum(moderate & ~(target.log_density(x) < np.inf), axis=1)

    x, log_p = found.x, found.log_p
    typical = (log_p > np.median(log_p, axis=1, keepdims=True) - 10 - x.shape[1]) & alive[:, None]
    a, b, c = rng.integers(x.shape[2], size=(3, _PROBES))
    nearby = x[..., a] + (x[..., b] - x[..., c]) * rng.uniform(0, 0.5, a.size)
    # No probe starts from the particles that stayed where the density is undefined, so they are counted too.
    undefined = np.maximum(undefined_among(nearby, typical[:, [a, b, c]].all(axis=1)), undefined_among(x))
    far = np.abs(x) > np.where(transformed, 30, 1e100)[:, None]
    edge = far.any(axis=1) & typical
    if edge.any():
        edge &= ~(np.abs(target.log_density(np.where(far, 1.3 * x, x))) < np.inf)
    counts = np.column_stack([undefined, edge.sum(axis=1)])
    return np.where(counts > [check.limit for check in CHECKS[UNDEFINED:]], counts, np.nan)
