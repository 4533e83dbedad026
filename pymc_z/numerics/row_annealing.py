"""Annealed importance sampling for a batch of rows, each with its own reference, temperatures and effort.

A search finds each row's modes, pilots fit its reference and its path, and a final run holds them fixed. The
search's particles are never resampled, so every mode that they enter keeps a witness. Annealed backwards, a
witness shows what weight the forward run would give its part of the density, had it gone there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_z.numerics import row_references as references
from pymc_z.numerics.arrays import Flags, Floats, Integers
from pymc_z.numerics.batched import Handle
from pymc_z.numerics.mixture import Component, Mixture
from pymc_z.numerics.random import streams
from pymc_z.numerics.row_kernels import Cloud, Rows, RowTarget, follow, tune
from pymc_z.numerics.row_references import Shapes
from pymc_z.numerics.row_weights import Tally

_SEARCH_BARRIER, _SEARCH_TEMPERATURES, _SETTLING, _MOST_SETTLINGS = 0.7, 128, 5, 24
_FIRST_BARRIER, _MOST_TEMPERATURES, _MOST_PILOTS = 0.8, 1024, 8
_WANTED_VARIANCE = 0.7  # of the log weights; a first fit is kept only if it halves this
_FEWEST_PARTICLES, _MOST_EXTENSIONS, _MOST_WEIGHTS_AT_ONCE = 1024, 4, 2**20
_SHARES = np.array([0.85, 0.1, 0.05])  # of the fit, the hull of the search, and the prior
_BACKWARDS = np.zeros(0)
HEAVIEST_WITNESS = 0.1
"""The most that a witness may weigh beside a whole run, as the run's own particles may at an ESS of 100."""


def witnesses_for(dim: int) -> int:
    return max(128, 16 * dim)


@dataclass(frozen=True, eq=False)
class Outcome:
    """For each row. ``unseen`` is the weight of its heaviest witness, as a share of the whole run's."""

    log_z: Floats
    se: Floats
    ess: Floats
    unseen: Floats
    evaluations: Integers


def anneal_rows(
    target: RowTarget,
    prior: Shapes,
    start: Shapes,
    target_se: float,
    budget: int,
    rng: np.random.Generator,
) -> tuple[Outcome, Cloud]:
    """The integrals of the rows' densities, and the search's particles. ``budget`` is for each row."""
    with target.opened() as handle, np.errstate(all="ignore"):
        run = _Run(target, handle, prior, budget, rng)
        found = run.search(start)
        relative_variance, cost = run.plan(found)
        return run.finish(found, relative_variance, cost, target_se), found


class _Run:
    def __init__(
        self, target: RowTarget, handle: Handle, prior: Shapes, budget: int, rng: np.random.Generator
    ) -> None:
        (count, self._dim), self._prior, self._budget = prior.centre.shape, prior, budget
        self._size, self._all = witnesses_for(self._dim), np.arange(count)
        with Mixture([Component(1.0, 1.0, np.zeros(1), np.ones(1))]).opened() as mixture:
            self._rows = Rows(
                handle,
                mixture.address,
                target.has_gradient,
                self._all,
                target.data,
                references.packed([(share, 1, prior) for share in _SHARES]),
                np.zeros((count, _MOST_TEMPERATURES + 1)),
                np.zeros((count, _MOST_TEMPERATURES + 1)),
                np.zeros(count, np.int64),
                np.zeros(count, np.int64),
                streams(rng),
            )

    def _refer(self, chosen: Integers, shares: Floats, components: Sequence[tuple[int, Shapes]]) -> None:
        weighted = [(share, *component) for share, component in zip(shares, components, strict=True)]
        self._rows.references[chosen] = references.packed(weighted)

    def _blank(self, count: int, size: int) -> Cloud:
        return Cloud(*np.zeros((2, count, self._dim, size)), *np.zeros((2, count, size)))

    def _left(self, chosen: Integers) -> Integers:
        return self._budget - self._rows.spent[chosen]

    def search(self, start: Shapes) -> Cloud:
        """Anneal from the prior, and go on moving in the cloud's own shape until its density stops rising."""
        rows, chosen, prior = self._rows, self._all, self._prior
        shares, found = np.array([0.5, 0.3, 0.2]), self._blank(chosen.size, self._size)
        self._refer(chosen, shares, [(8, prior), (8, start), (2, prior.widened(3))])
        barriers, most = np.full(chosen.size, _SEARCH_BARRIER), np.full(chosen.size, _SEARCH_TEMPERATURES)
        tune(rows, shares, barriers, most, _SETTLING, True, found)
        for _ in range(_MOST_SETTLINGS):
            part = _part(found, chosen)
            before = np.median(part.log_p, axis=1)
            self._refer(chosen, shares, [(8, references.by_moments(part.x, _not_straggling(part)))] * 3)
            tune(rows._replace(chosen=chosen), _BACKWARDS, barriers, most, _SETTLING, True, part)
            for whole, moved in zip(found, part, strict=True):
                whole[chosen] = moved
            rising = np.median(part.log_p, axis=1) - before > 0.5
            if not (chosen := chosen[rising & (self._left(chosen) > self._budget / 2)]).size:
                break
        return found

    def _backwards(self, found: Cloud, chosen: Integers) -> Floats:
        log_weights = np.zeros((chosen.size, self._size))
        follow(self._rows._replace(chosen=chosen), _BACKWARDS, np.ones_like(chosen), found.x[chosen], log_weights)
        return log_weights

    def plan(self, found: Cloud) -> tuple[Floats, Floats]:
        """Fit and lengthen until the weights are even enough: their relative variance, and the cost of one."""
        rows, chosen, dim, weights = self._rows, self._all, self._dim, _not_straggling(found)
        hull = references.by_moments(found.x, weights).widened(1 + 0.5 / math.sqrt(dim))
        fit = references.by_gradients(found.x, found.gradients, weights)
        barriers, most = np.full(chosen.size, _FIRST_BARRIER), np.zeros(chosen.size, np.int64)
        variances, costs = np.zeros((2, chosen.size))
        self._witnessed = np.zeros((chosen.size, self._size))
        for turn in range(_MOST_PILOTS):
            tails = [(16 + 4 * dim, fit), (4, hull.of(chosen)), (1, self._prior.of(chosen))]
            self._refer(chosen, _SHARES, tails)
            affordable = self._left(chosen) // (4 * (_FEWEST_PARTICLES + 3 * self._size))
            most[chosen] = np.clip(affordable, 1, _MOST_TEMPERATURES)
            cloud = self._blank(chosen.size, 2 * self._size)
            tune(rows._replace(chosen=chosen), _SHARES, barriers, most, 1 + min(turn, 2), False, cloud)
            before = rows.spent[chosen]
            self._witnessed[chosen] = witnessed = self._backwards(found, chosen)
            costs[chosen] = (rows.spent[chosen] - before) / self._size
            tally = Tally.of(cloud.log_weights)
            variances[chosen] = tally.count * tally.se(witnessed) ** 2
            excess = np.log1p(variances[chosen]) / _WANTED_VARIANCE
            # Another pilot would leave too little for the final run.
            spare = self._left(chosen) > costs[chosen] * (2 * _FEWEST_PARTICLES + 6 * self._size)
            again = (excess > (1.0 if turn else 0.5)) & spare & (tally.log_total > -np.inf)
            if not again.any() or turn == _MOST_PILOTS - 1:
                break
            weights = references.flattened(cloud.log_weights[again], min(self._size / 2, 8 * dim + 16))
            weights = np.hstack([weights, tally.missed(witnessed)[again] / self._size])
            chosen, part = chosen[again], _part(found, chosen[again])
            x, gradients = (np.concatenate([cloud[i][again], part[i]], axis=2) for i in (0, 1))
            fit = references.by_gradients(x, gradients, weights / weights.sum(axis=1, keepdims=True))
            # The variance goes as the barrier of one step, once there are several.
            barriers[chosen] /= np.clip(1.2 * excess[again], 1.3, 3.0) if turn else 1.0
        return variances, costs

    def finish(self, found: Cloud, variances: Floats, costs: Floats, target_se: float) -> Outcome:
        """The pilots size the run, which is extended only where they prove well short."""
        tally, size, witnessed = Tally.of(np.zeros((self._all.size, 0))), self._size, self._witnessed
        chosen, wanted = self._all, np.fmax(1.2 * variances / target_se**2, _FEWEST_PARTICLES)
        wanted[~np.isfinite(wanted)] = _FEWEST_PARTICLES
        for _ in range(1 + _MOST_EXTENSIONS):
            more = np.minimum(wanted - tally.count[chosen], self._left(chosen) / costs[chosen])
            self._forwards(chosen, np.maximum(np.ceil(more / size), 1).astype(np.int64), tally)
            se, unseen = tally.se(witnessed), tally.heaviest(witnessed)
            shortfall = np.fmax(np.fmax((se / target_se) ** 2, 150 / tally.ess), 1.5 * unseen / HEAVIEST_WITNESS)
            short = (shortfall > 1.4) & (tally.ess > 0) & (self._left(self._all) > size * costs)
            if not (chosen := self._all[short]).size:
                break
            wanted = tally.count[chosen] * np.minimum(1.2 * shortfall[chosen], 16)
        return Outcome(tally.log_mean, se, tally.ess, unseen, self._rows.spent)

    def _forwards(self, chosen: Integers, blocks: Integers, tally: Tally) -> None:
        no_starts = np.zeros((0, self._dim, self._size))
        while chosen.size:
            taken = np.minimum(blocks, max(_MOST_WEIGHTS_AT_ONCE // (self._size * chosen.size), 1))
            log_weights = np.zeros((taken.sum(), self._size))
            follow(self._rows._replace(chosen=chosen), _SHARES, taken, no_starts, log_weights)
            tally.add(np.repeat(chosen, taken), Tally.of(log_weights))
            chosen, blocks = chosen[blocks > taken], (blocks - taken)[blocks > taken]


def _part(cloud: Cloud, chosen: Integers | Flags) -> Cloud:
    return Cloud(*(array[chosen] for array in cloud))


def _not_straggling(cloud: Cloud) -> Floats:
    """Equal weights for the particles whose density is within reach of the better ones'."""
    dim, size = cloud.x.shape[1:]
    high = np.partition(cloud.log_p, -size // 8, axis=1)[:, -size // 8, None]
    kept = cloud.log_p >= high - 8 - 4 * math.sqrt(dim)
    kept &= (cloud.log_p > -np.inf) | ~np.isfinite(cloud.log_p).any(axis=1, keepdims=True)
    return kept / kept.sum(axis=1, keepdims=True)
