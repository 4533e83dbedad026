"""Carry weighted draws through a family of densities p_v, for Z(v) / Z(v₀) and for moments at each v.

This is waste-free sequential Monte Carlo. Draws are reweighted to each value for as
long as the weights stay even. There the run stops, resamples, and keeps every state of short chains from the
survivors. Islands never mix, so their spread gives the errors, however slowly the chains move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_z.montecarlo.weights import effective_size, log_sum, normalised, resample
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats, Integers

ISLANDS = 64
_CHAINS = 8  # in each island
_LONGEST, _SHORTEST, _MOST_NUMBERS = 16, 2, 2**23  # states kept from a chain, and numbers in them all
_LEAST_OVERLAP, _WORTH_A_STOP = 0.5, 0.65  # shares of the draws that stay effective
_MOST_HALVINGS = 30
_DRAWS_TO_FIT = 1536
_MEMORY = 0.3, 0.7  # correlations of one kept state with the next, between which the thinning stays
_MOST_THINNING = 64
_FOR_EACH_STOP, _FOR_EACH_NUMBER = 6e7, 50  # operations, Python's and NumPy's own


class StuckError(Exception):
    """The draws cannot be carried further, or not at a cost that is worth it."""


class Kernel(Protocol):
    @property
    def cost(self) -> float:
        """Of one move of one draw."""

    def __call__(self, x: Any, moves: int, rng: np.random.Generator) -> Any:
        """Draws, (n, dim), after so many moves that leave one density unchanged."""


class Family(Protocol):
    @property
    def cost(self) -> float:
        """Of one draw's height."""

    def heights(self, x: Any, value: float) -> Floats:
        """log p_value(x), up to a term that is the same at every value."""

    def features(self, x: Any, value: float) -> Floats:
        """(n, features): the quantities whose moments are wanted."""

    def kernel(self, x: Any, value: float, rng: np.random.Generator) -> Kernel:
        """Moves for p_value, tuned on these draws of it."""


@dataclass(frozen=True, eq=False)
class Tally:
    """Each island's log total weight, (passes, islands), and its features' moments, (…, features)."""

    log_totals: Floats
    means: Floats
    variances: Floats

    @classmethod
    def of(cls, log_weights: Floats, features: Floats) -> Tally:
        """From arrays shaped (islands, n) and (islands, n, features)."""
        log_totals = log_sum(log_weights)
        weights = np.exp(log_weights - np.nan_to_num(log_totals, neginf=0.0)[:, None])[..., None]
        features = np.where(weights > 0, features, 0.0)
        means = np.sum(weights * features, axis=1)
        variances = np.sum(weights * (features - means[:, None]) ** 2, axis=1)
        return cls(log_totals[None], means[None], variances[None])

    def __add__(self, other: Tally) -> Tally:
        return Tally(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def log_total(self) -> float:
        return float(log_sum(self.log_totals.ravel())) - math.log(len(self.log_totals))

    @property
    def shares(self) -> Floats:
        return np.exp(self.log_totals - log_sum(self.log_totals.ravel()))

    def moments(self) -> Floats:
        """(features, 4): the mean, its error, the variance and its error."""
        shares, found = self.shares[..., None], []
        mean = np.sum(shares * self.means, axis=(0, 1))
        for each in self.means, self.variances + (self.means - mean) ** 2:
            whole = np.sum(shares * each, axis=(0, 1))
            found += [whole, np.linalg.norm(_unbiased(np.sum(shares * (each - whole), axis=0)), axis=0)]
        return np.column_stack(found)


def _unbiased(pulls: Floats) -> Floats:
    """The islands' pulls on an estimate, scaled so that their squares add up to its variance."""
    return pulls * math.sqrt(len(pulls) / (len(pulls) - 1))


def log_ratios(tallies: Sequence[Tally]) -> tuple[Floats, Floats]:
    """log Z of each over that of the first, and pulls P, (tallies, islands), with covariance P Pᵀ."""
    log_totals = np.array([tally.log_total for tally in tallies])
    shares = np.array([tally.shares.sum(axis=0) for tally in tallies])
    return log_totals - log_totals[0], _unbiased((shares - shares[0]).T).T


@dataclass(frozen=True, eq=False)
class Population:
    """Weighted draws of p_value. Each island owns a row of ``places`` in the other arrays."""

    x: Any
    log_weights: Floats
    heights: Floats
    places: Integers
    value: float

    @classmethod
    def of(cls, family: Family, x: Any, log_weights: Floats, value: float) -> Population:
        """Neighbours share an island, as they may be related."""
        count = len(x) // ISLANDS * ISLANDS
        x, log_weights, places = x[:count], log_weights[:count], np.arange(count).reshape(ISLANDS, -1)
        return cls(x, log_weights - log_sum(log_weights), family.heights(x, value), places, value)

    def at(self, family: Family, value: float) -> Population:
        """The same draws, reweighted."""
        if value == self.value:
            return self
        heights = family.heights(self.x, value)
        log_weights = self.log_weights + (heights - self.heights)
        log_weights = np.where(log_weights < np.inf, log_weights, -np.inf)
        return replace(self, log_weights=log_weights, heights=heights, value=value)

    def overlap(self, before: Population) -> float:
        """The share of the draws that stay effective under this change of weights alone."""
        alive, new, old = np.isfinite(self.log_weights), self.log_weights, before.log_weights
        squares = log_sum(2 * new[alive] - old[alive])
        return float(np.exp(2 * log_sum(new) - log_sum(old) - squares)) if alive.any() else 0.0

    def moved(self, family: Family, stop: _Stop, rng: np.random.Generator) -> Population:
        log_weights = self.log_weights[self.places]
        log_totals = log_sum(log_weights)
        picks = [
            # An island with no weight left keeps none, wherever its draws are.
            places[resample(own, _CHAINS, rng)] if total > -np.inf else [self.log_weights.argmax()] * _CHAINS
            for places, own, total in zip(self.places, log_weights, log_totals, strict=True)
        ]
        x, states = self.x[np.concatenate(picks)], []
        length, halves = int(np.clip(_MOST_NUMBERS // x.size, _SHORTEST, _LONGEST)), np.split(x, 2)
        for _ in range(length):
            halves = [move(x, stop.thinning, rng) for move, x in zip(stop.kernels, halves, strict=True)]
            states += halves
        places = np.arange(length * ISLANDS * _CHAINS).reshape(length, -1).T.reshape(ISLANDS, -1)
        shared = np.tile(np.repeat(log_totals - math.log(_CHAINS * length), _CHAINS), length)
        x = np.concatenate(states)
        return Population(x, shared, family.heights(x, self.value), places, self.value)

    def tally(self, family: Family) -> Tally:
        return Tally.of(self.log_weights[self.places], family.features(self.x, self.value)[self.places])


class _Stop(NamedTuple):
    value: float
    kernels: list[Kernel]  # for each half of the islands
    thinning: int


@dataclass(eq=False)
class Carrier:
    """``values`` are in order, from that of ``start``. ``is_tame`` judges the tail of some log weights.

    It may spend so many operations as its ``budget``.
    """

    family: Family
    start: Population
    values: Floats
    is_tame: Callable[[Floats], bool]
    budget: float
    rng: np.random.Generator
    spent: float = 0.0
    _course: list[_Stop | float] = field(default_factory=list)
    _thinning: int = 1
    _stride: float = math.inf

    def first_pass(self, fewest_effective: float) -> list[Tally]:
        """A tally for each value. It also plans the stops. A start with too few effective draws is moved."""
        here, tallies = self.start, []
        if effective_size(here.log_weights) < fewest_effective:
            here = self._stopped_at(here)
        last = here
        for value in self.values:
            while not self._serves(here, there := self._at(here, value)):
                stop = self._furthest(here, last, value)
                self._stride = abs(self._position(stop.value) - self._position(here.value))
                self._adapt_thinning(here, stop)
                last = here = self._stopped_at(stop)
            tallies.append((last := there).tally(self.family))
            self._course.append(value)
            progress.advance(1)
        return tallies

    def another_pass(self) -> list[Tally]:
        """By the same stops, and from the same islands, whose draws are first moved to make them new."""
        here, tallies = self.start, []
        if not isinstance(self._course[0], _Stop):
            self._course.insert(0, self._stop_for(here))
        for step in self._course:
            if isinstance(step, _Stop):
                here = self._moved(self._at(here, step.value), step)
            else:
                tallies.append(self._at(here, step).tally(self.family))
        return tallies

    def _pay(self, operations: float) -> None:
        limits.check()
        self.spent += operations
        if self.spent > self.budget:
            raise StuckError

    def _at(self, here: Population, value: float) -> Population:
        self._pay(len(here.x) * self.family.cost)
        return here.at(self.family, value)

    def _serves(self, here: Population, there: Population) -> bool:
        return there is here or (there.overlap(here) >= _LEAST_OVERLAP and self.is_tame(there.log_weights))

    @property
    def _sign(self) -> float:
        """Of all the values, or else 0. Values of one sign are spaced by their ratios, as widths are."""
        return float(np.sign(self.values[0])) * (self.values[0] * self.values[-1] > 0)

    def _position(self, value: float) -> float:
        return math.log(abs(value)) if self._sign else value

    def _furthest(self, here: Population, last: Population, beyond: float) -> Population:
        """By bisection between a value that ``here`` serves and one that it does not."""
        near, far = self._position(last.value), self._position(beyond)
        trial = self._position(here.value) + math.copysign(self._stride, far - near)
        for _ in range(_MOST_HALVINGS):
            if last.overlap(here) < _WORTH_A_STOP:
                break
            trial = trial if min(near, far) < trial < max(near, far) else (near + far) / 2
            if self._serves(
                here, there := self._at(here, self._sign * math.exp(trial) if self._sign else trial)
            ):
                near, last = trial, there
            else:
                far = trial
            if abs(far - near) < abs(near - self._position(here.value)) / 8:
                break
        if last is here:
            raise StuckError
        return last

    def _adapt_thinning(self, here: Population, there: Population) -> None:
        """By how well the last chains forgot the one thing that matters: their weights at the next stop."""
        if here is self.start:
            return
        gains = normalised(np.nan_to_num(there.log_weights - here.log_weights, nan=-np.inf))
        gains = (gains - gains.mean()).reshape(-1, ISLANDS * _CHAINS)
        memory = np.mean(gains[1:] * gains[:-1]) / (np.mean(gains**2) + 1e-300)
        change = 2 if memory > _MEMORY[1] else 0.5 if memory < _MEMORY[0] else 1
        self._thinning = int(np.clip(self._thinning * change, 1, _MOST_THINNING))

    def _stop_for(self, here: Population) -> _Stop:
        """Each half's moves are tuned on the other. Moves tuned on their own draws bias log Z downwards."""
        kernels = []
        for half in np.split(here.places.ravel(), 2)[::-1]:
            if not np.isfinite(log_weights := here.log_weights[half]).any():
                raise StuckError
            draws = here.x[half[resample(log_weights, min(_DRAWS_TO_FIT, half.size), self.rng)]]
            kernels.append(self.family.kernel(draws, here.value, self.rng))
        return _Stop(here.value, kernels, self._thinning)

    def _stopped_at(self, here: Population) -> Population:
        self._course.append(stop := self._stop_for(here))
        return self._moved(here, stop)

    def _moved(self, here: Population, stop: _Stop) -> Population:
        if not np.isfinite(here.log_weights).any():
            raise StuckError
        moved = here.moved(self.family, stop, self.rng)
        self._pay(
            len(moved.x) * stop.thinning * stop.kernels[0].cost
            + moved.x.size * _FOR_EACH_NUMBER
            + _FOR_EACH_STOP
        )
        return moved
