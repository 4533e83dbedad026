"""Maps that make weighted points more nearly normal. Each gives y and log |dy/dx| from x, (n, dim)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.blocks import in_parallel

_SCORES = np.array([-2.2, -1.7, -1.1, -0.5, 0.5, 1.1, 1.7, 2.2])
_POWERS = np.geomspace(0.42, 1.2, 14)
_KNOTS = np.array([0.02, 0.2, 0.5, 0.8, 0.98])
_LEAST_GAIN, _GAIN_BY_CHANCE = 0.015, 12.0  # in log density; the second is over the effective draws


def _quantiles(x: Floats, weights: Floats, shares: Floats) -> Floats:
    return np.quantile(x, shares, axis=0, weights=weights, method="inverted_cdf")


@dataclass(frozen=True, eq=False)
class Skew:
    """y = sinh(δ asinh u) / δ for u = (x - ``centre``) / ``scale``, with a δ for each side of each axis.

    The logarithm of a scale has an exponential tail on one side, which δ = ½ makes normal.
    """

    centre: Floats
    scale: Floats
    powers: Floats

    def forward(self, x: Floats) -> tuple[Floats, Floats]:
        u = (x - self.centre) / self.scale
        angle = (power := np.where(u < 0, *self.powers)) * np.arcsinh(u)
        return np.sinh(angle) / power, np.log(np.cosh(angle) / np.sqrt(1 + u * u) / self.scale).sum(axis=1)

    def backward(self, y: Floats) -> Floats:
        power = np.where(y < 0, *self.powers)
        return self.centre + self.scale * np.sinh(np.arcsinh(power * y) / power)


def fit_skew(x: Floats, weights: Floats) -> Skew:
    """By least squares between quantiles, over a grid of powers."""
    quantiles = _quantiles(x, weights, ndtr(np.append(_SCORES, 0)))
    offsets, pairs = (
        quantiles[:-1] - quantiles[-1],
        np.stack(np.meshgrid(_POWERS, _POWERS), -1).reshape(-1, 2),
    )
    powers, trust = pairs[:, (_SCORES > 0).astype(int)], 1 / (1 + _SCORES**2)
    shapes = np.sinh(np.arcsinh(powers * _SCORES) / powers) * trust
    along, lengths = shapes @ (offsets * trust[:, None]), np.sum(shapes**2, axis=1, keepdims=True)
    best = np.argmax(along**2 / lengths, axis=0)
    scale = (along / lengths)[best, np.arange(x.shape[1])]
    return Skew(quantiles[-1], np.maximum(scale, 1e-3 * x.std(axis=0) + 1e-150), pairs[best].T)


def _hats(x: Floats, knots: Floats) -> Floats:
    """A basis for broken lines that run on for two intervals past the ends, then stay level."""
    k = np.clip(np.searchsorted(knots, x) - 1, 0, knots.size - 2)
    share = np.clip((x - knots[k]) / (knots[k + 1] - knots[k]), -2, 3)
    hats = np.zeros((x.size, knots.size))
    hats[np.arange(x.size), k], hats[np.arange(x.size), k + 1] = 1 - share, share
    return hats


@dataclass(frozen=True, eq=False)
class Bend:
    """Coordinate ``child`` has a mean and a log scale that are broken lines in ``parent``."""

    child: int
    parent: int
    knots: Floats
    means: Floats
    log_scales: Floats

    def given(self, x: Floats) -> tuple[Floats, Floats]:
        hats = _hats(x[:, self.parent], self.knots)
        return hats @ self.means, hats @ self.log_scales


@dataclass(frozen=True, eq=False)
class Bends:
    """A forest, with parents first. It takes out funnels and curved ridges."""

    bends: list[Bend]

    def forward(self, x: Floats) -> tuple[Floats, Floats]:
        y, log_slope = x.copy(), np.zeros(len(x))
        for bend in self.bends:
            mean, log_scale = bend.given(x)
            y[:, bend.child], log_slope = (
                (x[:, bend.child] - mean) * np.exp(-log_scale),
                log_slope - log_scale,
            )
        return y, log_slope

    def backward(self, y: Floats) -> Floats:
        x = y.copy()
        for bend in self.bends:
            mean, log_scale = bend.given(x)
            x[:, bend.child] = mean + y[:, bend.child] * np.exp(log_scale)
        return x


@np.errstate(all="ignore")
def _regressed(x: Floats, weights: Floats, parent: int, knots: Floats) -> tuple[Floats, Floats, Floats]:
    """Every coordinate on this one: means and log scales, (knots, dim), and gains over a straight line."""
    hats, own = _hats(x[:, parent], knots), x[:, parent] - weights @ x[:, parent]
    projection = np.linalg.solve((weighted := hats.T * weights) @ hats + 1e-9 * np.eye(knots.size), weighted)
    centred = x - weights @ x
    straight = np.abs(centred - np.outer(own, (weights * own) @ centred / (weights @ own**2)))
    errors = np.abs(x - hats @ (means := projection @ x)) + 1e-300
    # Scales are of absolute errors, which a few far points cannot steer.
    log_scales = projection @ np.log(errors + 0.05 * (weights @ errors))
    for _ in range(2):
        log_scales += np.clip(projection @ (errors * np.exp(-hats @ log_scales)) - 1, -1, 1)
    each = hats @ log_scales
    gains = np.log(weights @ straight + 1e-300) - weights @ each - np.log(weights @ (errors * np.exp(-each)))
    return means, log_scales, np.where(np.isfinite(gains), gains, 0.0)


@np.errstate(all="ignore")
def fit_bends(x: Floats, weights: Floats) -> Bends:
    """The pairs that gain most, each child taking one parent, with no cycle."""
    dim, knots = x.shape[1], _quantiles(x, weights, _KNOTS).T
    spread = [i for i in range(dim) if np.all(np.diff(knots[i]) > 0)]
    fits = dict(zip(spread, in_parallel(lambda i: _regressed(x, weights, i, knots[i]), spread), strict=True))
    least, parents = _LEAST_GAIN + _GAIN_BY_CHANCE * (weights @ weights), dict[int, int]()

    def lineage(j: int) -> list[int]:
        return [j, *lineage(parents[j])] if j in parents else [j]

    pairs = [(fit[2][j], i, j) for i, fit in fits.items() for j in np.flatnonzero(fit[2] > least).tolist()]
    for _, i, j in sorted(pairs, reverse=True):
        if j not in parents and j not in lineage(i):
            parents[j] = i
    order = [(j, parents[j]) for j in sorted(parents, key=lambda j: len(lineage(j)))]
    return Bends([Bend(j, i, knots[i], fits[i][0][:, j], fits[i][1][:, j]) for j, i in order])
