"""A distribution fitted to weighted points of a `Marginal`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.adaptive.marginal import Marginal
from pymc_z.montecarlo.adaptive.straightening import Bends, Skew, fit_bends, fit_skew
from pymc_z.montecarlo.discrete.independent import Independent, fit_phases
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_mixture, fit_single
from pymc_z.montecarlo.weights import log_sum, resample
from pymc_z.runtime.arrays import Flags, Floats, Integers

_STRETCH, _ALONG_AXES = 4.5, 2 / 3
_STATES_FITTED, _POINTS_FITTED = 2048, 4096


def _log_t(component: Component, distances: Floats) -> Floats:
    return component.log_peak - (component.dof + component.centre.size) / 2 * np.log1p(
        distances / component.dof
    )


@dataclass(frozen=True, eq=False)
class Shapes:
    """A `Mixture` whose density needs no kernel, and no gradient."""

    mixture: Mixture

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        return self.mixture.draw(count, rng)

    def log_density(self, y: Floats) -> Floats:
        return log_sum(np.array([_log_t(c, c.squared_distance(y)) for c in self.mixture.components]), axis=0)


@dataclass(frozen=True, eq=False)
class Widened:
    """``shape``, a little in all directions; or, as one may have a shoulder, a lot along one axis."""

    shape: Component

    @property
    def _everywhere(self) -> Component:
        shape = self.shape
        return replace(shape, dof=min(shape.dof, 4.0), scale=shape.scale * (1 + shape.centre.size**-0.5))

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        centre, y = self.shape.centre, self.shape.draw(count, rng)
        axes = rng.integers(centre.size, size=(count, 1)) == np.arange(centre.size)
        along = np.where(axes, centre + _STRETCH * (y - centre), y)
        return np.where(rng.random((count, 1)) < _ALONG_AXES, along, self._everywhere.draw(count, rng))

    def log_density(self, y: Floats) -> Floats:
        shape, dim, wide = self.shape, self.shape.centre.size, self._everywhere
        z, axes = shape.whiten(y), shape.whiten(shape.centre + np.diag(shape.scale))
        back = (1 / _STRETCH - 1) * (y - shape.centre) / shape.scale
        distances = np.sum(z * z, axis=1, keepdims=True) + back * (
            2 * z @ axes.T + back * np.sum(axes**2, axis=1)
        )
        along = log_sum(_log_t(shape, distances)) + math.log(_ALONG_AXES / dim / _STRETCH)
        return np.logaddexp(along, _log_t(wide, wide.squared_distance(y)) + math.log(1 - _ALONG_AXES))


@dataclass(frozen=True, eq=False)
class Proposal:
    """Discrete coordinates come from ``labels``. The real ones regress on them, by ``slopes``, with residuals
    that follow ``mixture`` after the ``maps``.
    """

    real: Flags
    labels: Independent | None
    mixture: Shapes | Widened | None
    maps: tuple[Bends | Skew, ...] = ()
    slopes: Floats | None = None

    def _shift(self, levels: Floats) -> Floats | float:
        return 0.0 if self.slopes is None else levels @ self.slopes

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        x = np.empty((count, self.real.size))
        if self.labels:
            components = rng.choice(len(self.labels.shares), count, p=self.labels.shares)
            for k, size in enumerate(np.bincount(components).tolist()):
                x[np.ix_(components == k, ~self.real)] = self.labels.draw(k, size, rng).T
        if self.mixture:
            y = self.mixture.draw(count, rng)
            for own in self.maps[::-1]:
                y = own.backward(y)
            x[:, self.real] = y + self._shift(x[:, ~self.real])
        return x

    def log_density(self, x: Floats) -> Floats:
        total, levels = np.zeros(len(x)), x[:, ~self.real]
        if self.labels:
            total += log_sum(self.labels.log_joint(levels.T.astype(np.int16)), axis=0)
        if self.mixture:
            y = x[:, self.real] - self._shift(levels)
            for own in self.maps:
                y, log_slope = own.forward(y)
                total += log_slope
            total += self.mixture.log_density(y)
        return total


@dataclass(frozen=True, eq=False)
class Blend:
    shares: Floats
    proposals: list[Proposal]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        which, x = (
            rng.choice(self.shares.size, count, p=self.shares),
            np.empty((count, self.proposals[0].real.size)),
        )
        for k, proposal in enumerate(self.proposals):
            x[which == k] = proposal.draw(int(np.sum(which == k)), rng)
        return x

    @np.errstate(all="ignore")
    def log_density(self, x: Floats) -> Floats:
        return log_sum(np.log(self.shares) + np.column_stack([p.log_density(x) for p in self.proposals]))


def fit_labels(levels: Floats, counts: Integers) -> Independent | None:
    """To equally weighted draws, (n, discrete coordinates)."""
    return fit_phases(np.ascontiguousarray(levels.T[None], np.int16), counts) if counts.size else None


def _thinned(x: Floats, weights: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The heavy points, and a sample of the light ones that stands for them all; shuffled, and normalised."""
    least = weights.sum() / _POINTS_FITTED
    kept = rng.permutation(np.flatnonzero(rng.random(len(x)) * least < weights))
    weights = np.maximum(weights[kept], least)
    return x[kept], weights / weights.sum()


def fit_proposals(
    marginal: Marginal, x: Floats, weights: Floats, several: bool, rng: np.random.Generator
) -> tuple[Proposal, Proposal]:
    """A close one, with ``several`` components if they are worth it; and a wide one, to bound the weights."""
    (x, weights), real, labels, slopes = _thinned(x, weights, rng), marginal.real, None, None
    residuals, levels = x[:, real], x[:, ~real]
    if not real.all():
        draws = levels[rng.permutation(resample(np.log(weights), _STATES_FITTED, rng))]
        labels = fit_labels(draws, marginal.bins.levels[~real].astype(np.int64))
        centred = (levels - weights @ levels).T * weights
        ridge = 4 * (weights @ weights) * np.eye(len(centred))
        slopes = np.linalg.solve(centred @ levels + ridge, centred @ residuals)
        residuals = residuals - levels @ slopes
    if not real.any():
        return (alone := Proposal(real, labels, None)), alone
    skew = fit_skew(residuals, weights)
    single = fit_single(y := skew.forward(residuals)[0], weights)
    wide = Widened(single)
    maps: tuple[Bends | Skew, ...] = (skew,)
    if (bends := fit_bends(residuals, weights)).bends:
        maps = bends, fit_skew(y := bends.forward(residuals)[0], weights)
        single = fit_single(y := maps[1].forward(y)[0], weights)
    fitted = Shapes(fit_mixture(y, weights, rng) if several else Mixture([single]))
    return Proposal(real, labels, fitted, maps, slopes), Proposal(real, labels, wide, (skew,), slopes)
