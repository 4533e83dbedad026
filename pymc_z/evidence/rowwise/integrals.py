"""Integrate a density in every row: in batches, each row to its own size."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.rows import CHECKS, UNDEFINED, of_row_densities, of_row_weights, worst_faults
from pymc_z.evidence.driver import Effort, run_to_target
from pymc_z.graph.rowwise.model import RowModel
from pymc_z.montecarlo.rowwise.batch import Batch, block_size
from pymc_z.montecarlo.rowwise.pilot import FEWEST_PARTICLES, RowPilots, run_pilots
from pymc_z.montecarlo.rowwise.search import Start, search_rows
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.rowwise.weights import Tally
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.blocks import even_slices, threads_in_use

_NUMBERS_IN_A_BATCH, _MOST_IN_A_BATCH, _FEWEST_BATCHES = 2**17, 128, 8
_ROUNDING = 1e-14  # of a log density, relative to its size
# To stop on a row's own weights biases it, and no mean over rows undoes that. So only those well short go on.
_SLACK, _CLEARANCE = 1.4, 1.5
_PLANNED = 0.9  # of the time left, as the last batch must end within it


class Integrals(NamedTuple):
    """For each row. ``faults``, (rows, checks), follow `CHECKS`."""

    log_z: Floats
    se: Floats
    ess: Floats
    pareto_k: Floats
    faults: Floats


def integrate(
    rows: RowModel, target: RowTarget, start: Start, effort: Effort, share: float, rng: np.random.Generator
) -> Integrals:
    """Over the continuous variables at each state of the discrete ones, and then summed over the states.

    It aims to take this ``share`` of the time left. A row that it had no time for is NaN.
    """
    parts, for_others = [], (1 / share - 1) * len(rows.states)
    for number, given in enumerate(map(target.in_state, rows.states)):
        own = 1 / (len(rows.states) - number + for_others)
        parts.append(_annealed(given, rows.transformed, start, effort, own, rng) if rows.dim else _at(given))
    if len(parts) == 1:
        return parts[0]
    log_z, se, ess, k, faults = map(np.array, zip(*parts, strict=True))
    total = log_sum(log_z, axis=0)
    with np.errstate(all="ignore"):
        shares, alive = np.exp(log_z - total), total > -np.inf
        variance, inverse_size = (np.sum(shares**2 * v, axis=0, where=shares > 0) for v in (se**2, 1 / ess))
        negligible = ~(log_z > total - thresholds.NEGLIGIBLE_STATE)
        # Where a state's density is undefined, its share is unknown, however small it came out.
        k[negligible] = faults[negligible[..., None] & (np.arange(len(CHECKS)) != UNDEFINED)] = np.nan
        se, ess = np.where(alive, variance**0.5, np.inf), alive / (inverse_size + ~alive)
        return Integrals(total, se, ess, np.fmax.reduce(k), worst_faults(faults))


def _at(target: RowTarget) -> Integrals:
    """With nothing to integrate, the density itself. Its one input is a placeholder."""
    count = len(target.data)
    values, faults = target.log_density(np.zeros((count, 1, 1)))[:, 0], np.full((count, len(CHECKS)), np.nan)
    progress.advance(count)
    faults[~(values < np.inf), UNDEFINED] = np.inf
    log_z = np.where(values < np.inf, values, -np.inf)
    return Integrals(log_z, np.zeros(count), np.full(count, np.inf), np.full(count, np.nan), faults)


def _annealed(
    target: RowTarget,
    transformed: Flags,
    start: Start,
    effort: Effort,
    share: float,
    rng: np.random.Generator,
) -> Integrals:
    """The batches depend on the problem alone, so a seed gives the same result on any number of cores."""
    count, dim = start.prior.centre.shape
    most = min(_NUMBERS_IN_A_BATCH // (dim * block_size(dim)), _MOST_IN_A_BATCH, count // _FEWEST_BATCHES)
    cuts, timed = even_slices(count, max(most, 1)), limits.seconds_left() < math.inf
    for_others = (1 - share) * limits.seconds_left() if timed else 0.0
    tasks = [(target.of(cut), start.of(cut), rng.spawn(1)[0]) for cut in cuts]
    results, together = list[Integrals](), threads_in_use()

    def work(k: int) -> Integrals:
        turns = -((k - len(tasks)) // together)
        seconds = _PLANNED * (limits.seconds_left() - for_others) / turns
        return _batch(transformed, effort.target_se, effort.max_evaluations, seconds, tasks[k])

    with limits.Stop():
        for result in effort.runner.each(work, range(len(tasks))):
            results.append(result)
            progress.advance(result.log_z.size)
    none = np.full(count - sum(result.log_z.size for result in results), np.nan)
    unreached = Integrals(
        none, np.full(none.size, np.inf), np.zeros(none.size), none, np.full((none.size, len(CHECKS)), np.nan)
    )
    return Integrals(*map(np.concatenate, zip(*results, unreached, strict=True)))


def _batch(
    transformed: Flags,
    target_se: float,
    budget: int,
    seconds: float,
    task: tuple[RowTarget, Start, np.random.Generator],
) -> Integrals:
    target, start, rng = task
    with target.density.opened() as handle, np.errstate(all="ignore"):
        batch = Batch(target, handle, budget, rng, seconds)
        target, found = search_rows(batch, target, start)
        pilots = run_pilots(batch, found, start.prior)
        tally = _final_run(batch, pilots, target_se)
        (se, of_weights, _), log_z = of_row_weights(tally, pilots.reverse), tally.log_mean
        of_weights[tally.ess == 0] = np.nan
        faults = np.hstack([of_weights, of_row_densities(target, found, tally.ess > 0, transformed, rng)])
        return Integrals(log_z, np.hypot(se, _ROUNDING * log_z), tally.ess, tally.pareto_k, faults)


def _final_run(batch: Batch, pilots: RowPilots, target_se: float) -> Tally:
    """A row cannot be planned afresh, as a whole run is, so one that fails a check goes on for longer."""
    tally = Tally(batch.everyone.size)

    def extend_to(wanted: Integers) -> Floats:
        batch.extend_to(wanted, tally)
        se, _, excess = of_row_weights(tally, pilots.reverse)
        shortfall = np.maximum((se / target_se) ** 2, _CLEARANCE * excess)
        return np.where(tally.ess > 0, tally.count * shortfall, 0.0)

    # A run much shorter than its own preparation would save little time, and lose much accuracy.
    fewest = np.maximum(batch.spent / pilots.costs / 2, FEWEST_PARTICLES)
    # The clock may shorten it no further than the fewest, or its error would be understated.
    by_time = np.maximum(batch.left // pilots.costs, FEWEST_PARTICLES)
    most = np.maximum(np.minimum((batch.budget - batch.spent) // pilots.costs, by_time), batch.size)
    run_to_target(extend_to, np.nan_to_num(pilots.variances, posinf=0.0) / target_se**2, fewest, most, _SLACK)
    if np.any((tally.count + 1 > most) & (batch.left < batch.budget - batch.spent)):
        limits.out_of_time()
    return tally
