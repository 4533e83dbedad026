"""Annealed importance sampling for a batch of rows, each with its own reference, temperatures and effort.

A search finds each row's modes, pilots fit its reference and its path, and a final run holds them fixed. The
search's particles are never resampled, so every mode that they enter keeps a witness. Annealed backwards, a
witness shows what weight the forward run would give its part of the density, had it gone there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.rowwise.batch import MOST_COMPONENTS, MOST_TEMPERATURES, Batch, part_of, picked_from
from pymc_z.montecarlo.rowwise.kernels import Cloud
from pymc_z.montecarlo.rowwise.references import (
    MIXTURE_DOF,
    Components,
    Shapes,
    by_gradients,
    by_mixture,
    by_moments,
)
from pymc_z.montecarlo.rowwise.search import not_straggling, search
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.rowwise.weights import Tally, flattened, resampled
from pymc_z.runtime.arrays import Flags, Floats, Integers

_FIRST_BARRIER, _MOST_PILOTS = 0.8, 8
_WANTED_VARIANCE = 0.7  # of the log weights
_FEWEST_PARTICLES, _MOST_EXTENSIONS = 1024, 4
_FIT_SHARE, _HULL_SHARE, _PRIOR_SHARE = 0.85, 0.1, 0.05
_WITNESS_SHARE = 0.15  # of a refit, so that it keeps the modes that one pilot happened to miss
_WORTHWHILE_GAIN = 0.1  # in held-out log density, as more components slow every later step
_MOST_DIM_FOR_MANY = 16
_CLONE_MOVES = 6
FEWEST_EFFECTIVE = 100
HEAVIEST_WITNESS = FEWEST_EFFECTIVE**-0.5
"""The most that a witness may weigh beside a whole run, as the run's own particles may at that ESS."""


@dataclass(frozen=True, eq=False)
class Start:
    """Each row's prior, another guess at its posterior, and the coordinates whose prior has heavy tails."""

    prior: Shapes
    guess: Shapes
    heavy: Flags

    def of(self, rows: slice) -> Start:
        return Start(self.prior.of(rows), self.guess.of(rows), self.heavy)


@dataclass(frozen=True, eq=False)
class Outcome:
    """For each row. ``missed`` is the weight of its heaviest witness, as a share of the whole run's.

    ``found`` are the witnesses, in the coordinates of this ``target``.
    """

    log_z: Floats
    se: Floats
    ess: Floats
    missed: Floats
    evaluations: Integers
    target: RowTarget
    found: Cloud


@dataclass(frozen=True, eq=False)
class _Plan:
    """For each row: its weights' relative variance, the cost of one, and its witnesses' log weights."""

    variances: Floats
    costs: Floats
    witnessed: Floats


def anneal_rows(
    target: RowTarget, start: Start, target_se: float, budget: int, rng: np.random.Generator
) -> Outcome:
    """The integrals of the rows' densities, with a ``budget`` of evaluations for each."""
    with target.density.opened() as handle, np.errstate(all="ignore"):
        batch = Batch(target, handle, budget, rng)
        found = search(batch, start.prior, start.guess, start.heavy)
        if target.pooled.any():
            target = target.pooled_for(
                picked_from(found, resampled(not_straggling(found), batch.size, rng)).x
            )
            batch.set_data(target.data)
            found = search(batch, start.prior, start.guess, start.heavy)
        plan = _planned(batch, found, start.prior)
        tally = _final_run(batch, plan, target_se)
        errors = tally.se(plan.witnessed), tally.ess, tally.heaviest(plan.witnessed)
        return Outcome(tally.log_mean, *errors, batch.spent, target, found)


def _planned(batch: Batch, found: Cloud, prior: Shapes) -> _Plan:
    """Refit each row's reference and lengthen its path, until its weights are even enough."""
    chosen, dim, size, kept = batch.everyone, batch.dim, batch.size, not_straggling(found)
    # Wide, heavy-tailed shares bound the weights wherever a fit is too narrow.
    hull = by_moments(found.x, kept).widened(1 + 0.5 / math.sqrt(dim))
    defences = [(_HULL_SHARE, 4, hull), (_PRIOR_SHARE, 1, prior)]
    _refer_to_one(batch, chosen, by_gradients(found.x, found.gradients, kept), defences)
    plan = _Plan(np.zeros(chosen.size), np.zeros(chosen.size), np.zeros((chosen.size, size)))
    barriers = np.full(chosen.size, _FIRST_BARRIER)
    for turn in range(1, _MOST_PILOTS + 1):
        most = np.clip(
            batch.left(batch.everyone) // (4 * (_FEWEST_PARTICLES + 3 * size)), 1, MOST_TEMPERATURES
        )
        pilot = batch.tuned(chosen, 2 * size, barriers, most, apart=False)
        witnessed, costs = batch.backwards(chosen, found.x[chosen])
        tally = Tally.of(pilot.log_weights)
        variances = tally.count * tally.se(witnessed) ** 2
        plan.variances[chosen], plan.costs[chosen], plan.witnessed[chosen] = variances, costs, witnessed
        excess = np.log1p(variances) / _WANTED_VARIANCE
        # A first fit that needs several temperatures can often be bettered.
        again = (excess > 1) | ((costs > 1) & (turn == 1))
        again &= (batch.left(chosen) > costs * (2 * _FEWEST_PARTICLES + 6 * size)) & (tally.ess > 0)
        if not again.any() or turn == _MOST_PILOTS:
            break
        chosen = chosen[again]
        weights = [
            flattened(pilot.log_weights[again], size / 4),
            _WITNESS_SHARE * kept[chosen] + tally.missed(witnessed)[again] * (4 / size),
        ]
        both = zip(part_of(pilot, again), part_of(found, chosen), strict=True)
        joined = Cloud(*(np.concatenate(pair, axis=-1) for pair in both))
        _refit(
            batch, chosen, picked_from(joined, resampled(np.hstack(weights), 4 * size, batch.rng)), defences
        )
        if turn > 1:  # once there are several steps, the variance goes as the barrier of one
            barriers[chosen] /= np.clip(excess[again], 1.2, 2.5)
    return plan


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
            parts = [
                (_FIT_SHARE * weights[rows, k], MIXTURE_DOF, shapes.of((rows, k)))
                for k in range(counts[option])
            ]
            _refer(batch, chosen[rows], parts, within.of(rows), defences)


def _final_run(batch: Batch, plan: _Plan, target_se: float) -> Tally:
    """The pilots size it, and it is extended only where they prove well short."""
    chosen, tally = batch.everyone, Tally.of(np.zeros((batch.everyone.size, 0)))
    # A run much shorter than its own preparation would save little time, and lose much accuracy.
    fewest = np.maximum(batch.spent / plan.costs / 2, _FEWEST_PARTICLES)
    wanted = np.maximum(1.2 * np.nan_to_num(plan.variances, posinf=0.0) / target_se**2, fewest)
    for _ in range(1 + _MOST_EXTENSIONS):
        more = np.minimum(wanted - tally.count[chosen], batch.left(chosen) / plan.costs[chosen])
        batch.forwards(chosen, np.maximum(np.ceil(more / batch.size), 1).astype(np.int64), tally)
        shortfalls = [
            (tally.se(plan.witnessed) / target_se) ** 2,
            1.5 * FEWEST_EFFECTIVE / tally.ess,
            1.5 * tally.heaviest(plan.witnessed) / HEAVIEST_WITNESS,
        ]
        shortfall, affordable = (
            np.max(shortfalls, axis=0),
            batch.left(batch.everyone) > batch.size * plan.costs,
        )
        if not (chosen := np.flatnonzero((shortfall > 1.4) & (tally.ess > 0) & affordable)).size:
            break
        wanted = tally.count[chosen] * np.minimum(1.2 * shortfall[chosen], 16)
    return tally
