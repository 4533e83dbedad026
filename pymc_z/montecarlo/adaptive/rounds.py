"""Refit a proposal to the draws of all earlier ones (Cornuet, Marin, Mira and Robert, 2012)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pymc_z.montecarlo.adaptive.climbs import is_within
from pymc_z.montecarlo.adaptive.marginal import Marginal, walked
from pymc_z.montecarlo.adaptive.peaks import Peak
from pymc_z.montecarlo.adaptive.proposal import Blend, Proposal, Shapes, fit_labels, fit_proposals
from pymc_z.montecarlo.pilot import log_weight_variance
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.weights import (
    effective_size,
    log_sum,
    normalised,
    power_for_size,
    record_weights,
    resample,
)
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_DRAWS_FOR_EACH, _FEWEST_DRAWS = 48, 256  # for each dimension, and in all, in a round
_EFFECTIVE_FOR_EACH = 6
_MOST_ROUNDS, _PATIENCE = 14, 2
# In the variance of the log weights.
_GOOD_ENOUGH, _GOOD_FOR_EACH, _WORTHWHILE_GAIN, _POOR = 0.3, 0.02, 0.1, 1.0
_WIDE_SHARE, _PEAKS_SHARE = 0.18, 0.04
_FEW_DIMENSIONS = 12
_MOST_DRAWS, _OPERATIONS_IN_A_ROUND = 4096, 2e9
_ROUNDS_POOLED, _MOVES = 4, 8
_WALKERS, _SWEEPS = 128, 3
_NEARBY = 6.0  # in log density; a lower end of a climb is not worth a component


def around(marginal: Marginal, peaks: list[Peak], rng: np.random.Generator) -> Proposal:
    """A first proposal. Even a light peak gets a fair share of it, as its mass was only guessed."""
    real, components, labels = marginal.real, [], None
    for peak in peaks:
        if shape := peak.shape:
            centres = [shape.centre]
            for end in peak.ends[peak.heights > peak.heights[0] - _NEARBY][:, real]:
                is_new = not is_within(replace(shape, centre=end), np.array(centres)).any()
                centres += [end] if is_new else []
            weight = (shape.weight + 0.2 / len(peaks)) / len(centres)
            components += [replace(shape, centre=centre, weight=weight) for centre in centres]
    if not real.all():
        ends, heights = np.vstack([p.ends for p in peaks]), np.concatenate([p.heights for p in peaks])
        x = walked(marginal, ends[resample(heights / 2, _WALKERS, rng)], _SWEEPS * marginal.dim, rng)
        labels = fit_labels(rng.permutation(x)[:, ~real], marginal.bins.levels[~real].astype(np.int64))
    return Proposal(real, labels, Shapes(Mixture(components)) if components else None)


class _Round(NamedTuple):
    proposal: Blend
    x: Floats
    log_p: Floats
    log_q: dict[Blend, Floats]


@dataclass(eq=False)
class Adaptation:
    """``weigh`` gives the log of an unbiased estimate of the density. ``first`` stays in every proposal."""

    marginal: Marginal
    weigh: Callable[[Floats], Floats]
    first: Proposal
    has_several_peaks: bool
    rng: np.random.Generator
    log_weights: list[Floats] = field(default_factory=list)
    _rounds: list[_Round] = field(default_factory=list)

    def add(self, proposal: Blend, x: Floats, log_weights: Floats, log_q: Floats) -> None:
        self.log_weights.append(log_weights)
        self._rounds = [
            *self._rounds[1 - _ROUNDS_POOLED :],
            _Round(proposal, x, log_weights + log_q, {proposal: log_q}),
        ]

    def fitted_to(self, x: Floats, weights: Floats) -> Blend:
        # A mixture is dear to fit, and in many dimensions seldom pays for one mode.
        several = self.has_several_peaks or (len(self.log_weights) > 1 and x.shape[1] <= _FEW_DIMENSIONS)
        fitted, wide = fit_proposals(self.marginal, x, weights, several, self.rng)
        return Blend(
            np.array([1 - _WIDE_SHARE - _PEAKS_SHARE, _WIDE_SHARE, _PEAKS_SHARE]), [fitted, wide, self.first]
        )

    def refitted(self, walkers: Sequence[Floats] = ()) -> Blend:
        """To the latest rounds, and to any ``walkers`` as if they were that many more effective draws."""
        x, weights = self._pooled()
        each = min(weights @ weights, 1 / sum(map(len, walkers), 1))
        weights = np.concatenate([weights, *(np.full(len(own), each) for own in walkers)])
        return self.fitted_to(np.vstack([x, *walkers]), weights)

    def _pooled(self) -> tuple[Floats, Floats]:
        """The draws, weighed as if from the mixture of their proposals, and flattened if few count."""
        parts = []
        for own in self._rounds:
            own.log_q.update(
                {
                    r.proposal: r.proposal.log_density(own.x)
                    for r in self._rounds
                    if r.proposal not in own.log_q
                }
            )
            each = [own.log_q[r.proposal] + math.log(len(r.x)) for r in self._rounds]
            parts.append(own.log_p - log_sum(np.array(each), axis=0))
        log_weights = np.concatenate(parts)
        log_weights = np.where(log_weights < np.inf, log_weights, -np.inf)
        wanted = min(_EFFECTIVE_FOR_EACH * (self.marginal.dim + 4), np.isfinite(log_weights).sum() / 2)
        weights = normalised(log_weights * power_for_size(log_weights, wanted))
        # No lone draw may steer the fit (Ionides, 2008).
        weights = np.minimum(weights, weights.size**-0.5)
        return np.concatenate([own.x for own in self._rounds]), weights / weights.sum()

    def run(self, proposal: Blend, noise: float) -> Blend:
        """Until the variance of the log weights nears ``weigh``'s own ``noise``, or stops falling."""
        size = first_size = max(_DRAWS_FOR_EACH * self.marginal.dim, _FEWEST_DRAWS)
        largest = int(
            np.clip(_OPERATIONS_IN_A_ROUND / self.marginal.cost, 2 * first_size, max(_MOST_DRAWS, first_size))
        )
        least, highest, idle = math.inf, -math.inf, 0
        for turn in range(1, _MOST_ROUNDS + 1):
            progress.stage(f"Fitting a proposal, round {turn}")
            log_q = proposal.log_density(x := proposal.draw(size, self.rng))
            log_weights = np.nan_to_num(self.weigh(x) - log_q, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
            self.add(proposal, x, log_weights, log_q)
            if not np.isfinite(log_weights).any():
                break
            record_weights("a pilot run", log_weights)
            variance = log_weight_variance(log_weights) - noise
            is_lost = effective_size(log_weights) < 8  # its variance then says nothing
            # A few heavy weights make the variance too noisy to show slow progress. The median is steady.
            median = float(np.median(log_weights))
            gains = variance < least - _WORTHWHILE_GAIN or median > highest + 2 * _WORTHWHILE_GAIN
            idle, highest = 0 if is_lost or gains else idle + 1, max(highest, median)
            walkers = []
            if variance > _POOR:  # weights show only where the proposal reaches, and walks go on from there
                x, weights = self._pooled()
                starts = x[self.rng.choice(len(x), max(size // _MOVES, _WALKERS), p=weights)]
                walkers = [walked(self.marginal, starts, _MOVES, self.rng)]
            least, proposal = min(least, variance), self.refitted(walkers)
            if variance < _GOOD_ENOUGH + _GOOD_FOR_EACH * self.marginal.dim or idle == _PATIENCE:
                break
            size = min(2 * size, largest)
        return proposal
