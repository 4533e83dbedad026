"""Refit a proposal to the draws of all earlier ones (Cornuet, Marin, Mira and Robert, 2012)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_z.montecarlo.adaptive.marginal import Marginal, walked
from pymc_z.montecarlo.adaptive.peaks import Peak
from pymc_z.montecarlo.adaptive.proposal import Blend, Proposal, fit_labels, fit_proposal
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
_GOOD_ENOUGH, _WORTHWHILE_GAIN = 0.25, 0.1  # in the variance of the log weights
_PEAKS_SHARE = 0.06
_FEW_DIMENSIONS = 12
_MOST_GROWTH = 4
_WALKERS, _SWEEPS = 128, 3
_NEARBY = 6.0  # in log density; a lower end of a climb is not worth a component


def around(marginal: Marginal, peaks: list[Peak], rng: np.random.Generator) -> Proposal:
    """A first proposal. Even a light peak gets a fair share of it, as its mass was only guessed."""
    real, components, labels = marginal.real, [], None
    for peak in peaks:
        if shape := peak.shape:
            centres = [shape.centre]
            for end in peak.ends[peak.heights > peak.heights[0] - _NEARBY][:, real]:
                is_new = replace(shape, centre=end).squared_distance(np.array(centres)).min() > 1
                centres += [end] if is_new else []
            weight = (shape.weight + 0.2 / len(peaks)) / len(centres)
            components += [replace(shape, centre=centre, weight=weight) for centre in centres]
    if not real.all():
        ends, heights = np.vstack([p.ends for p in peaks]), np.concatenate([p.heights for p in peaks])
        x = walked(marginal, ends[resample(heights / 2, _WALKERS, rng)], _SWEEPS * marginal.dim, rng)
        labels = fit_labels(rng.permutation(x)[:, ~real], marginal.bins.levels[~real].astype(np.int64))
    return Proposal(real, labels, Mixture(components) if components else None)


@dataclass(eq=False)
class Adaptation:
    """``weigh`` gives the logarithm of an unbiased estimate of the density. ``first`` stays in every proposal."""

    marginal: Marginal
    weigh: Callable[[Floats], Floats]
    first: Proposal
    has_several_peaks: bool
    rng: np.random.Generator
    proposals: list[Blend] = field(default_factory=list)
    rounds: list[Floats] = field(default_factory=list)
    _x: list[Floats] = field(default_factory=list)
    _log_p: list[Floats] = field(default_factory=list)

    def add(self, proposal: Blend, x: Floats, log_weights: Floats) -> None:
        self.proposals.append(proposal)
        self.rounds.append(log_weights)
        self._x.append(x)
        self._log_p.append(log_weights + proposal.log_density(x))

    def fitted_to(self, x: Floats, weights: Floats) -> Blend:
        # A mixture is dear to fit, and in many dimensions seldom pays for one mode.
        several = self.has_several_peaks or (len(self.rounds) > 1 and x.shape[1] <= _FEW_DIMENSIONS)
        fitted = fit_proposal(self.marginal, x, weights, several, self.rng)
        return Blend(np.array([1 - _PEAKS_SHARE, _PEAKS_SHARE]), [fitted, self.first])

    def pooled(self) -> tuple[Floats, Floats]:
        """All the draws, weighed as if from the mixture of all the proposals, and flattened if need be."""
        x = np.concatenate(self._x)
        each = [q.log_density(x) + math.log(len(own)) for q, own in zip(self.proposals, self._x, strict=True)]
        log_weights = np.concatenate(self._log_p) - log_sum(np.array(each), axis=0)
        log_weights = np.where(log_weights < np.inf, log_weights, -np.inf)
        # No lone draw may steer the fit (Ionides, 2008).
        cap = log_sum(log_weights) - math.log(effective_size(log_weights) + len(x)) / 2
        log_weights = np.minimum(log_weights, cap)
        wanted = min(_EFFECTIVE_FOR_EACH * (self.marginal.dim + 4), np.isfinite(log_weights).sum() / 2)
        return x, normalised(log_weights * power_for_size(log_weights, wanted))

    def run(self, proposal: Blend, noise: float) -> Blend:
        """Until the variance of the log weights nears ``noise``, which is ``weigh``'s own, or stops falling."""
        size = first_size = max(_DRAWS_FOR_EACH * self.marginal.dim, _FEWEST_DRAWS)
        least, idle = math.inf, 0
        for turn in range(1, _MOST_ROUNDS + 1):
            progress.stage(f"Fitting a proposal, round {turn}")
            x = proposal.draw(size, self.rng)
            log_weights = self.weigh(x) - proposal.log_density(x)
            self.add(proposal, x, log_weights := np.where(log_weights < np.inf, log_weights, -np.inf))
            if not np.isfinite(log_weights).any():
                break
            record_weights("a pilot run", log_weights)
            variance = log_weight_variance(log_weights)
            is_lost = effective_size(log_weights) < 8  # its variance then says nothing
            idle = 0 if is_lost or variance < least - _WORTHWHILE_GAIN else idle + 1
            size = first_size * int(np.clip(math.exp(variance - noise), 1, min(turn, _MOST_GROWTH)))
            least, proposal = min(least, variance), self.fitted_to(*self.pooled())
            if variance < noise + _GOOD_ENOUGH or idle == _PATIENCE:
                break
        return proposal
