"""Find the peaks of a `Marginal` by climbs from scattered starts."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.adaptive.climbs import PROMISE, climbed, is_within, normal_at
from pymc_z.montecarlo.adaptive.marginal import Marginal
from pymc_z.montecarlo.mode_search.ascent import has_a_valley
from pymc_z.montecarlo.references.mixture import Component
from pymc_z.montecarlo.weights import normalised
from pymc_z.runtime.arrays import Flags, Floats

FEWEST_CLIMBS = 16  # they miss one of two equal basins once in 60,000 times
MOST_CLIMBS = 256
_VALLEY = 2.0  # in log density; weights and walks cross a shallower one
_NEGLIGIBLE_HEIGHT = 30.0
_HEAVY, _LIGHT, _MOST_ALONE = 0.005, 1e-7, 0.2  # shares: of the mass, twice, and of the climbs
_VISITS = 8  # on average to each heavy peak; one more like them is then missed once in 3,000 times
_MOST_PEAKS, _CROSSES = 32, 32
_CROWD, _CROWDED = 4, 0.03  # so many draws, within this share of the usual gap: by chance, once in 2,000


@dataclass(frozen=True, eq=False)
class Peak:
    """``ends`` are those of the climbs in its basin, the highest first.

    ``shape`` is of the real coordinates, if there are any and the peak is high enough to matter.
    """

    ends: Floats
    heights: Floats
    shape: Component | None

    @property
    def log_mass(self) -> float:
        """But for a constant."""
        return float(self.heights[0] + self.shape.log_volume) if self.shape else -np.inf


def highest_peak(marginal: Marginal, start: Floats) -> Peak:
    """That above ``start``, (1, dim). Each climb shows the shape in which the next is made."""
    x, shape = start, normal_at(marginal, start[0], marginal.scale, whole=False)
    for _ in range(3):
        before, (x, heights) = marginal(x)[0], climbed(marginal, x, shape)
        if heights[0] < before + 10 * PROMISE and shape.stretch.size:
            break
        shape = normal_at(marginal, x[0], shape.scale)
    return Peak(x, heights, shape if marginal.real.any() else None)


def _in_basin(marginal: Marginal, peak: Peak, ends: Floats) -> Flags:
    """Judged with the peak's own discrete coordinates, between whose values walks are trusted to move."""
    top, real = peak.ends[0], marginal.real
    same = is_within(peak.shape, ends[:, real]) if peak.shape else np.zeros(len(ends), bool)
    if not same.all():
        far = np.where(real, ends[~same], top)
        same[~same] = ~has_a_valley(marginal, np.broadcast_to(top, far.shape), far, _VALLEY)
    return same


@np.errstate(invalid="ignore")
def _is_rounding(marginal: Marginal, x: Floats, heights: Floats) -> Flags:
    """Far out, vast terms cancel, and a climb finds peaks in what is left of them."""
    nudge = 1e-12 * (np.abs(x) + marginal.scale) * marginal.real
    changes = np.array([marginal(x + nudge), marginal(x - nudge)]) - heights
    return np.any(np.isfinite(changes) & (np.abs(changes) > 0.5), axis=0)  # an infinite one is a wall


def _sort_into(peaks: list[Peak], marginal: Marginal, ends: Floats, heights: Floats, widths: Floats) -> None:
    heights = np.where(_is_rounding(marginal, ends, heights), -np.inf, heights)
    order = np.argsort(-heights)[: np.isfinite(heights).sum()]
    ends, heights, k = ends[order], heights[order], 0
    while len(ends) and k <= MOST_CLIMBS // 4:
        if k == len(peaks):
            matters = heights[0] > max(peak.heights[0] for peak in peaks) - _NEGLIGIBLE_HEIGHT
            peaks.append(
                Peak(ends[:1], heights[:1], normal_at(marginal, ends[0], widths) if matters else None)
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


def _crossed(marginal: Marginal, peaks: list[Peak], rng: np.random.Generator) -> Floats:
    """High points in no known peak, each of whose coordinates is some peak's. Copies by sign or order are."""
    known = [(peak.ends[0], peak.shape) for peak in peaks if peak.shape]
    tops = np.array([top for top, _ in known])
    x = tops[rng.integers(len(tops), size=(_CROSSES * len(tops), marginal.dim)), np.arange(marginal.dim)]
    for _, shape in known:
        x = x[~is_within(shape, x[:, marginal.real])]
    return x[marginal(x) > max(peak.heights[0] for peak in peaks) - _NEGLIGIBLE_HEIGHT / 3][:FEWEST_CLIMBS]


def has_a_spike(marginal: Marginal, top: Floats, landmarks: Floats) -> bool:
    """Whether the density stands up where a coordinate's ``landmarks``, (n, dim), crowd together.

    No climb or walk goes in or out of such a spike, so either it or its slab would be missed.
    """
    ordered, axes = np.sort(landmarks, axis=0), np.arange(marginal.dim)
    spans = ordered[_CROWD - 1 :] - ordered[: 1 - _CROWD]
    places, span = ordered[spans.argmin(axis=0) + 1, axes], spans.min(axis=0)
    usual = np.ptp(ordered[2:-2], axis=0) / len(ordered)
    for j in np.flatnonzero(marginal.real & (span < _CROWDED * usual)):
        line = np.tile(top, (3, 1))
        line[:, j] = places[j] + np.array([-1, 0, 1]) * min(300 * span[j], 3 * usual[j])
        below, middle, above = marginal(line)
        if 2 * middle > below + above + 2 * _VALLEY and min(below, above) > -np.inf:
            return True
    return False


def find_peaks(
    marginal: Marginal, first: Peak, starts: Floats, spare: int, rng: np.random.Generator
) -> list[Peak] | None:
    """From as many ``starts`` as it takes, or as are ``spare``. None if climbs keep ending in new places.

    By Good and Turing, what only one climb has reached is about as much as none has.
    """
    peaks, used = [first], 0
    while used < len(starts):
        count = max(2 * used, int(np.clip(spare, FEWEST_CLIMBS, MOST_CLIMBS // 2)))
        fresh, used = _with_density(marginal, starts[used:count], first.ends[0]), count
        ends, heights = climbed(marginal, fresh, first.shape, [p.shape for p in peaks if p.shape])
        if first.shape is None:
            ends, heights = np.vstack([first.ends, ends]), np.append(first.heights, heights)
            return [Peak(ends[np.argsort(-heights)], -np.sort(-heights), None)]
        _sort_into(peaks, marginal, ends, heights, first.shape.scale)
        if len(crosses := _crossed(marginal, peaks, rng)):
            _sort_into(peaks, marginal, *climbed(marginal, crosses, first.shape), first.shape.scale)
        if sum(peak.shape is not None for peak in peaks) > _MOST_PEAKS or len(peaks) > MOST_CLIMBS // 4:
            return None
        shares = normalised(np.array([peak.log_mass for peak in peaks]))
        visits = np.array([len(peak.ends) for peak in peaks])
        is_closed = shares[visits == 1].sum() < _HEAVY and np.sum(visits == 1) <= _MOST_ALONE * visits.sum()
        if (usual := visits[shares > _HEAVY].mean()) * len(starts) / used <= _VISITS / 2:
            return None
        if is_closed and usual >= _VISITS:
            kept = [(peak, share) for peak, share in zip(peaks, shares, strict=True) if share > _LIGHT]
            return [replace(p, shape=replace(p.shape, weight=float(share))) for p, share in kept if p.shape]
    return None
