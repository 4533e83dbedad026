"""Find the peaks of a `Marginal` by climbs from scattered starts, with slopes and curvatures by differences."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_z.montecarlo.adaptive.marginal import Marginal
from pymc_z.montecarlo.mode_search.ascent import climb, has_a_valley
from pymc_z.montecarlo.references.mixture import Component
from pymc_z.montecarlo.references.mixture_fit import from_covariance
from pymc_z.montecarlo.weights import normalised
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched

FIRST_CLIMBS = 16  # they miss one of two equal basins once in 30,000 times
MOST_CLIMBS = 256
_PROMISE = 2e-3
_VALLEY = 2.0  # in log density; weights and walks cross a shallower one
_NEGLIGIBLE_HEIGHT = 30.0
_HEAVY, _MOST_ALONE = 0.005, 0.2  # shares: of the mass, and of the climbs
_MOST_PEAKS = 32


class _Sloped(Batched):
    """With forward differences over ``steps``, all in one batch."""

    def __init__(self, marginal: Marginal, steps: Floats) -> None:
        self._marginal, self._axes = marginal, np.flatnonzero(marginal.real)
        self._steps, self.inputs, self.outputs = steps[self._axes], marginal.dim, marginal.dim

    def opened(self) -> Any:
        raise NotImplementedError("compiled kernels cannot take differences")

    @np.errstate(invalid="ignore")
    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        moves = np.vstack([np.zeros(self.inputs), np.eye(self.inputs)[self._axes] * self._steps[:, None]])
        values = self._marginal((x[:, None] + moves).reshape(-1, self.inputs)).reshape(len(x), -1)
        slopes = np.zeros(x.shape)
        slopes[:, self._axes] = (values[:, 1:] - values[:, :1]) / self._steps
        return values[:, 0], slopes


def climbed(marginal: Marginal, x: Floats, scale: Floats, steps: Floats) -> tuple[Floats, Floats]:
    """Where each of ``x`` ends, and its height. Discrete coordinates take the best single change, by turns."""
    levels = marginal.bins.levels.astype(int)
    changes = [(j, k) for j in np.flatnonzero(~marginal.real) for k in range(1, levels[j])]
    x, heights, active = x.copy(), marginal(x), np.arange(len(x))
    while active.size:
        if marginal.real.any():
            x[active], heights[active], _ = climb(
                _Sloped(marginal, steps), x[active], scale * marginal.real, _PROMISE
            )
        moving, changed = active if changes else active[:0], np.zeros(len(x), bool)
        while moving.size:
            trials = np.repeat(x[moving, None], len(changes), axis=1)
            for c, (j, k) in enumerate(changes):
                trials[:, c, j] = (trials[:, c, j] + k) % levels[j]
            there = marginal(trials.reshape(-1, marginal.dim)).reshape(len(moving), -1)
            best, gains = there.argmax(axis=1), there.max(axis=1) > heights[moving] + _PROMISE
            moving = moving[gains]
            x[moving], heights[moving], changed[moving] = (
                trials[gains, best[gains]],
                there.max(axis=1)[gains],
                True,
            )
        active = np.flatnonzero(changed & marginal.real.any())
    return x, heights


@np.errstate(all="ignore")
def widths_at(marginal: Marginal, centre: Floats, guess: Floats) -> Floats:
    """Along each real axis, the standard deviation that the curvature implies; 1 along the others."""
    widths, axes = np.where(marginal.real, guess, 1.0), np.eye(marginal.dim)[marginal.real]
    for _ in range(12):
        steps = 0.2 * axes * widths
        values = marginal(centre + np.vstack([steps, -steps, np.zeros(marginal.dim)]))
        drops = 2 * values[-1] - values[: len(axes)] - values[len(axes) : -1]
        factors = np.clip(np.nan_to_num(0.2 / np.sqrt(np.abs(drops)), nan=0.0), 0.03, 8)
        before = widths[marginal.real]
        widths[marginal.real] = np.minimum(before * factors, 2 * marginal.scale[marginal.real])
        if np.all(np.abs(np.log(widths[marginal.real] / before)) < 0.3):
            break
    return widths


@np.errstate(all="ignore")
def _normal_at(marginal: Marginal, centre: Floats, guess: Floats) -> Component:
    """Of the real coordinates."""
    real, widths = marginal.real, widths_at(marginal, centre, guess)
    steps, (i, j) = 0.1 * np.eye(marginal.dim)[real] * widths, np.tril_indices(int(real.sum()))
    moves = np.where((i == j)[:, None], steps[i], steps[i] + steps[j])
    values = marginal(centre + np.vstack([moves, -moves, np.zeros(marginal.dim)]))
    drops = np.zeros((len(steps), len(steps)))
    drops[i, j] = drops[j, i] = (2 * values[-1] - values[: i.size] - values[i.size : -1]) / 0.1**2
    own = np.diag(drops).copy()
    precision = np.where(np.eye(own.size, dtype=bool), own, (drops - own - own[:, None]) / 2)
    curvatures, axes = np.linalg.eigh(np.where(np.isfinite(precision), precision, np.eye(own.size)))
    covariance = (axes / np.maximum(np.abs(curvatures), 1e-8)) @ axes.T * widths[real] * widths[real, None]
    return from_covariance(centre[real], covariance, 1e9, 4.0 + own.size)


@dataclass(frozen=True, eq=False)
class Peak:
    """``ends`` are those of the climbs in its basin, the highest first. ``shape`` is of the real coordinates."""

    ends: Floats
    heights: Floats
    shape: Component | None

    @property
    def log_mass(self) -> float:
        """But for a constant."""
        return float(self.heights[0] + self.shape.log_volume) if self.shape else -np.inf


def _in_basin(marginal: Marginal, peak: Peak, ends: Floats) -> Any:
    """Judged with the peak's own discrete coordinates, between whose values walks are trusted to move."""
    top, real = peak.ends[0], marginal.real
    same = peak.shape.squared_distance(ends[:, real]) < 1 if peak.shape else np.zeros(len(ends), bool)
    if not same.all():
        far = np.where(real, ends[~same], top)
        same[~same] = ~has_a_valley(marginal, np.broadcast_to(top, far.shape), far, _VALLEY)
    return same


def _sorted_into(
    marginal: Marginal, peaks: list[Peak], ends: Floats, heights: Floats, widths: Floats
) -> None:
    order = np.argsort(-heights)[: np.isfinite(heights).sum()]
    ends, heights, k = ends[order], heights[order], 0
    while len(ends):
        if k == len(peaks):
            matters = heights[0] > max((p.heights[0] for p in peaks), default=-np.inf) - _NEGLIGIBLE_HEIGHT
            peaks.append(
                Peak(ends[:1], heights[:1], _normal_at(marginal, ends[0], widths) if matters else None)
            )
            ends, heights = ends[1:], heights[1:]
        peak = peaks[k]
        same = _in_basin(marginal, peak, ends) & (heights < peak.heights[0] + _VALLEY)
        peaks[k] = Peak(
            np.vstack([peak.ends, ends[same]]), np.append(peak.heights, heights[same]), peak.shape
        )
        ends, heights, k = ends[~same], heights[~same], k + 1


def _with_density(marginal: Marginal, x: Floats, inside: Floats) -> Floats:
    """Each is pulled towards a point ``inside`` the support until it is there too."""
    x, outside = x.copy(), np.arange(len(x))
    for _ in range(20):
        if not (outside := outside[marginal(x[outside]) == -np.inf]).size:
            break
        x[outside] = np.where(marginal.real, (x[outside] + inside) / 2, inside)
    return x


def find_peaks(
    marginal: Marginal, leads: Floats, starts: Floats, widths: Floats, spare: int
) -> list[Peak] | None:
    """From ``leads``, and as many ``starts`` as it takes, or as are ``spare``. None if climbs keep ending anew.

    By Good and Turing, what only one climb has reached is about as much as none has.
    """
    peaks, used, scale = list[Peak](), 0, np.sqrt(widths * np.maximum(marginal.scale, widths))
    while used < len(starts):
        count = max(2 * used, int(np.clip(spare, FIRST_CLIMBS, MOST_CLIMBS // 2)))
        fresh, used = (
            np.vstack([leads[: 0 if used else None], _with_density(marginal, starts[used:count], leads[0])]),
            count,
        )
        ends, heights = climbed(marginal, fresh, scale, 1e-3 * widths)
        if not marginal.real.any():
            return [Peak(ends[np.argsort(-heights)], -np.sort(-heights), None)]
        _sorted_into(marginal, peaks, ends, heights, widths)
        if sum(peak.shape is not None for peak in peaks) > _MOST_PEAKS or len(peaks) > MOST_CLIMBS // 4:
            return None
        shares, visits = (
            normalised(np.array([p.log_mass for p in peaks])),
            np.array([len(p.ends) for p in peaks]),
        )
        if shares[visits == 1].sum() < _HEAVY and np.sum(visits == 1) <= _MOST_ALONE * visits.sum():
            # Several modes may be some of many copies, and each copy must have been likely to be found.
            if np.sum(shares > _HEAVY) == 1 or visits[shares > _HEAVY].mean() >= 8 or used >= len(starts):
                kept = [(p, s) for p, s in zip(peaks, shares, strict=True) if p.shape and s > _HEAVY**3]
                return [replace(p, shape=replace(p.shape, weight=float(s))) for p, s in kept if p.shape]
    return None
