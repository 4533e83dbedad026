"""Measure the mass that a weighted run never reached, with draws found by other means.

Run backwards from a draw of the target, a sampler gives the weight that a forward run would have needed to
end there. The draws for which this exceeds every weight seen stand for the part of Z that was left out.
"""

import math
from typing import Any, Protocol

import numpy as np

from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.mcmc.walks import far_walk
from pymc_z.montecarlo.mode_search.modes import Modes
from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.weights import log_mean, log_sum, resample, spread_sample
from pymc_z.runtime.arrays import Floats, Integers

_REVERSE_RUNS = 512
RESOLUTION = 1 / _REVERSE_RUNS
UNSEEN = RESOLUTION / 4  # the share to expect, by Jeffreys's prior, where two sets of draws have shown none
BY_CHANCE = 5.0  # n true draws leave about 2/n of the mass outside their range, and seldom over 5/n
ROUNDING = 0.01  # where the weights are all alike, a tie with the greatest is no excess


class Sampler(Protocol):
    """Anything whose weights have mean Z."""

    @property
    def evaluations(self) -> int:
        """Evaluations of the target for each particle."""

    @property
    def cost(self) -> float:
        """Of each of those, as `Batched.cost`, with the moves' own."""

    @property
    def batch(self) -> int:
        """The fewest particles that are worth running together."""

    @property
    def alarms(self) -> Integers:
        """Flags that running may set in place, which a worker must send back."""

    def forward(self, count: int, rng: np.random.Generator) -> tuple[Any, Floats]:
        """Particles, (count, dim), and their log weights."""

    def backward(self, x: Any, rng: np.random.Generator) -> Floats:
        """The log weight of a run that ends at each of ``x``."""


def share_above(sampler: Sampler, x: Any, top: float, rng: np.random.Generator) -> float:
    """The share of ``x``, draws of the target, whose reverse runs have a log weight above ``top``."""
    return float(np.mean(sampler.backward(x, rng) > top))


def share_beyond(
    sampler: Sampler, found: ModeSearch, top: float, log_z: float, rng: np.random.Generator
) -> float:
    """The share of Z whose log weight exceeds ``top``: by the search's particles, or by its modes."""
    share = share_above(sampler, spread_sample(found.x, _REVERSE_RUNS), top, rng)
    return max(share, share_of_modes(sampler, found.modes, top, log_z, rng))


def share_of_modes(
    sampler: Sampler, modes: Modes, top: float, log_z: float, rng: np.random.Generator
) -> float:
    if not np.isfinite(modes.log_weights).any():
        return 0.0
    first, rest = np.split(rng.permutation(modes.x[resample(modes.log_weights, _REVERSE_RUNS, rng)]), 2)
    # Half can show that there is none, but is too coarse to tell a small share from the limit on it.
    if above := share_above(sampler, first, top, rng):
        above = (above + share_above(sampler, rest, top, rng)) / 2
    return above * math.exp(min(float(log_sum(modes.log_weights)) - log_z, 0.0))


def missed_share(sampler: Sampler, found: ModeSearch, log_weights: Floats, rng: np.random.Generator) -> float:
    return share_beyond(sampler, found, log_weights.max() + ROUNDING, log_mean(log_weights), rng)


def missed_after_walk(
    sampler: Sampler,
    target: Target,
    found: ModeSearch,
    x: Floats,
    log_weights: Floats,
    rng: np.random.Generator,
) -> float:
    """As `missed_share`, for a run that has no moves: its own particles, once walked, judge it too."""
    share = missed_share(sampler, found, log_weights, rng)
    if not np.isfinite(own := log_weights[: len(x)]).any():
        return share
    starts = x[resample(own, _REVERSE_RUNS, rng)]
    walked = found.only(far_walk(target, found.modes.peaks, starts, log_weights.size, rng))
    return max(share, missed_share(sampler, walked, log_weights, rng))
