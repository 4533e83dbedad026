"""Pilots for a batch of rows: each row's own reference and temperatures, which its final run holds fixed.

The search's particles are never resampled, so every mode that they enter keeps some. A reverse run from one
shows what weight the forward run would give its part of the density, had it gone there.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.rowwise.batch import MOST_COMPONENTS, MOST_TEMPERATURES, Batch, part_of, picked_from
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.references import DOF, Components, Shapes, by_gradients, by_mixture, by_moments
from pymc_z.montecarlo.rowwise.search import not_straggling
from pymc_z.montecarlo.rowwise.weights import Tally, flattened, resampled
from pymc_z.runtime.arrays import Floats, Integers

_FIRST_BARRIER, _MOST_PILOTS = 0.8, 8
_WANTED_VARIANCE = 0.7  # of the log weights
FEWEST_PARTICLES = 1024
_FIT_SHARE, _HULL_SHARE, _PRIOR_SHARE = 0.85, 0.1, 0.05
_SEARCH_SHARE = 0.15  # of a refit, so that it keeps the modes that one pilot happened to miss
_WORTHWHILE_GAIN = 0.1  # in held-out log density, as more components slow every later step
_MOST_DIM_FOR_MANY = 16
_CLONE_MOVES = 6


@dataclass(frozen=True, eq=False)
class RowPilots:
    """For each row: its weights' relative variance, the cost of one, and its reverse runs' log weights."""

    variances: Floats
    costs: Floats
    reverse: Floats


def run_pilots(batch: Batch, found: Cloud, prior: Shapes) -> RowPilots:
    """Refit each row's reference and lengthen its path, until its weights are even enough."""
    chosen, dim, size, kept = batch.everyone, batch.dim, batch.size, not_straggling(found)
    # Wide, heavy-tailed shares bound the weights wherever a fit is too narrow.
    hull = by_moments(found.x, kept).widened(1 + 0.5 / math.sqrt(dim))
    defences = [(_HULL_SHARE, 4, hull), (_PRIOR_SHARE, 1, prior)]
    _refer_to_one(batch, chosen, by_gradients(found.x, found.gradients, kept), defences)
    pilots = RowPilots(np.zeros(chosen.size), np.zeros(chosen.size), np.zeros((chosen.size, size)))
    barriers = np.full(chosen.size, _FIRST_BARRIER)
    for turn in range(1, _MOST_PILOTS + 1):
        most = np.clip(batch.left // (4 * (FEWEST_PARTICLES + 3 * size)), 1, MOST_TEMPERATURES)
        pilot = batch.tuned(chosen, 2 * size, barriers, most, apart=False)
        reverse, costs = batch.backwards(chosen, found.x[chosen])
        tally = Tally(chosen.size).add(pilot.log_weights)
        variances = tally.count * tally.se(reverse) ** 2
        pilots.variances[chosen], pilots.costs[chosen], pilots.reverse[chosen] = variances, costs, reverse
        excess = np.log1p(variances) / _WANTED_VARIANCE
        # A first fit that needs several temperatures can often be bettered.
        again = (excess > 1) | ((costs > 1) & (turn == 1))
        again &= (batch.left[chosen] > costs * (2 * FEWEST_PARTICLES + 6 * size)) & (tally.ess > 0)
        if not again.any() or turn == _MOST_PILOTS:
            break
        chosen = chosen[again]
        of_pilot = flattened(pilot.log_weights[again], size / 4)
        of_search = _SEARCH_SHARE * kept[chosen] + tally.missed(reverse)[again] * (4 / size)
        both = zip(part_of(pilot, again), part_of(found, chosen), strict=True)
        joined = Cloud(*(np.concatenate(pair, axis=-1) for pair in both))
        picks = resampled(np.hstack([of_pilot, of_search]), 4 * size, batch.rng)
        _refit(batch, chosen, picked_from(joined, picks), defences)
        if turn > 1:  # once there are several steps, the variance goes as the barrier of one
            barriers[chosen] /= np.clip(excess[again], 1.2, 2.5)
    return pilots


def _refer(batch: Batch, chosen: Integers, fit: Components, metric: Shapes, defences: Components) -> None:
    batch.set_reference(chosen, [*fit, *((share, dof, shapes.of(chosen)) for share, dof, shapes in defences)])
    batch.set_metric(chosen, metric)


def _refer_to_one(batch: Batch, chosen: Integers, fit: Shapes, defences: Components) -> None:
    _refer(batch, chosen, [(_FIT_SHARE, 16 + 4 * batch.dim, fit)], fit, defences)


def _refit(batch: Batch, chosen: Integers, cloud: Cloud, defences: Components) -> None:
    """With as many components as held-out particles justify."""
    batch.settle(chosen, cloud, _CLONE_MOVES)  # the copies of a lone particle become a cloud
    size = cloud.log_p.shape[1]
    counts = (1, 3, MOST_COMPONENTS - len(defences))[: 3 if batch.dim <= _MOST_DIM_FOR_MANY else 2]
    trained = np.arange(size) // 4 % 3 > 0
    scores, fits = zip(*(by_mixture(cloud.x, count, trained, batch.rng) for count in counts), strict=True)
    best = np.argmax(np.array(scores).T - _WORTHWHILE_GAIN * np.arange(len(counts)), axis=1)
    for option in np.unique(best):
        rows, (weights, shapes, within) = np.flatnonzero(best == option), fits[option]
        if counts[option] == 1:
            fit = by_gradients(cloud.x[rows], cloud.gradients[rows], np.full((rows.size, size), 1 / size))
            _refer_to_one(batch, chosen[rows], fit, defences)
        else:
            components = range(counts[option])
            parts = [(_FIT_SHARE * weights[rows, k], DOF, shapes.of((rows, k))) for k in components]
            _refer(batch, chosen[rows], parts, within.of(rows), defences)
