"""Sums over all the counts, or all of real space, in one or two dimensions, wherever their mass lies.

A scan on nodes that spread out geometrically shows the peaks. Each is climbed and given nodes of its own, so
that a cell's corners bound its terms. The cells that can matter are then enumerated or, if they are too
large, sampled in strata. Fixed nodes and cut-off series are checked against such a sum.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter, maximum_filter1d, minimum_filter, minimum_filter1d

from pymc_z.montecarlo.weights import effective_size, log_mean, log_sum
from pymc_z.runtime.arrays import Floats

LogTerms = Callable[[Floats], Floats]
"""From points, (count, dim), to the logs of their terms."""

MOST_DIMENSIONS = 2

_END = 2.0**48  # beyond it, doubles cannot hold log n! to within 1
_STEPS_IN_A_SPREAD = 2.0**18
_NEGLIGIBLE = 40.0
_REPLICATES, _FINER_LINES = 8, 64
_MOST_CLIMBS, _MOST_CROSSINGS, _MOST_CLIMBING_STEPS = 128, 4096, 200
_MOST_PEAKS = {1: 256, 2: 8}
_WINDOWS = {1: 16, 2: 4}  # in nodes; wider than a cell, as the terms may vanish at every other count


@dataclass(frozen=True)
class Scan:
    """Nodes lie 1 / ``resolution`` of their distance apart, and on all counts below ``dense``."""

    resolution: int
    dense: int
    samples: int
    end: float = _END


THOROUGH = {1: Scan(2**14, 2**20, 2**20), 2: Scan(24, 24, 2**21)}
QUICK = {1: Scan(256, 256, 2**13), 2: Scan(8, 8, 2**16)}
# Outside the lanes, integers wrap around, and a term may take time in proportion to its count.
NEAR = {1: Scan(32, 256, 2**14, 2.0**20), 2: Scan(4, 8, 2**16, 2.0**20)}


@dataclass(frozen=True)
class Total:
    """The errors are relative: ``se`` is the sampling's, ``tail`` is about what lies past the last node, and
    ``rest`` bounds any peaks left out. ``mean`` is about that of the largest coordinate.
    """

    log_z: float
    se: float
    tail: float
    rest: float
    mean: float

    def excess_over(self, log_z: float) -> float:
        """How far this total is surely above another, which has then missed mass."""
        return math.inf if self.tail == math.inf else max(self.log_z - log_z - 8 * self.se, 0.0)


@np.errstate(all="ignore")
def over_counts(
    log_terms: LogTerms,
    dim: int,
    operations: float,
    head: tuple[int, float] = (0, -math.inf),
    scans: dict[int, Scan] = QUICK,
) -> Total:
    """``head`` is a count, and the log sum over all the points below it, if that is known.

    ``operations`` are those of the function behind ``log_terms``.
    """
    (cut, known), scan = head, (scans if operations < math.inf else NEAR)[dim]
    steps = np.arange(0, math.log(scan.end / scan.dense), 1 / scan.resolution)
    axis = np.unique(np.r_[np.arange(scan.dense), np.round(scan.dense * np.exp(steps)), cut, scan.end])
    total = _total(lambda n: np.where(n.max(axis=1) < cut, -np.inf, log_terms(n)), [axis] * dim, scan, known)
    return replace(total, tail=math.inf) if scan.end == _END and _rises_at_the_end(log_terms, dim) else total


@np.errstate(all="ignore")
def over_reals(log_density: LogTerms, centre: Floats, spread: Floats, limits: tuple[Any, Any]) -> Total:
    """The integral between ``limits``, as a sum on a lattice far finer than ``spread``."""
    scan, step = QUICK[centre.size], spread / _STEPS_IN_A_SPREAD
    half = np.sinh(np.arange(0, math.asinh(_END / _STEPS_IN_A_SPREAD), 1 / scan.resolution))
    half = np.append(np.round(_STEPS_IN_A_SPREAD * half), _END)

    def log_terms(n: Floats) -> Floats:
        u = centre + step * n
        inside = np.clip(u, *limits)
        return np.where((u == inside).all(axis=1), log_density(inside) + np.log(step).sum(), -np.inf)

    return _total(log_terms, [np.union1d(-half, half)] * centre.size, scan, -math.inf)


def _rises_at_the_end(log_terms: LogTerms, dim: int) -> bool:
    """Whether, past the last node, the terms rise by more than rounding can explain."""
    radii = 2.0 ** np.arange(math.log2(_END) - 1, 63)
    lines = _lines(dim)
    heights = log_terms((lines[:, None] * radii[:, None]).reshape(-1, dim)).reshape(len(lines), -1)
    rises = np.diff(heights) - 1e-9 * np.abs(heights[:, 1:])
    return bool(np.any(np.isfinite(rises) & (rises > radii[1:] * 2.0**-40)))


def _on_grid(log_terms: LogTerms, axes: list[Floats]) -> Floats:
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return log_terms(points.reshape(-1, len(axes))).reshape(points.shape[:-1])


def _defined(heights: Floats) -> Floats:
    """Far out, an energy may overflow."""
    return np.where(heights < np.inf, heights, -np.inf)


def _total(log_terms: LogTerms, axes: list[Floats], scan: Scan, known: float) -> Total:
    def defined(points: Floats) -> Floats:
        return _defined(log_terms(points))

    if (dim := len(axes)) > 1:
        axes = [np.union1d(axes[0], _peaks_on_lines(defined, axes[0], dim))] * dim
    # A cell runs from a node up to the next along each axis.
    cells, raw = (slice(-1),) * dim, _on_grid(log_terms, axes)
    spikes, dense = _spikes(_defined(raw), _log_volumes(axes))
    ladders, left_out = _peaks(defined, axes, _defined(raw), known)
    if ladders.size:
        axes = [np.union1d(axis, ladders[..., j].clip(axis[0], axis[-1])) for j, axis in enumerate(axes)]
        raw = _on_grid(log_terms, axes)
    heights, log_volumes = _defined(raw), _log_volumes(axes)
    crests, on_ridges = _ridges(defined, axes, heights) if dim > 1 else (heights, -math.inf)
    bounds = maximum_filter(crests, _WINDOWS[dim], mode="nearest", origin=-1)[cells] + log_volumes
    rough = heights[cells] + log_volumes
    scale = float(log_sum(np.array([known, on_ridges, log_sum(rough.ravel())])))
    if scale == -math.inf:
        return Total(scale, 0.0, 0.0, 0.0, 0.0)
    live = (bounds > scale - _NEGLIGIBLE) & (log_volumes > 0)
    places = np.nonzero(live)
    lows = np.column_stack([axis[i] for axis, i in zip(axes, places, strict=True)])
    widths = np.column_stack([np.diff(axis)[i] for axis, i in zip(axes, places, strict=True)])
    sampled = _over_cells(defined, lows, widths, bounds[live], scan.samples)
    sums = np.logaddexp(sampled, log_sum(rough[log_volumes == 0]))
    found, sums = log_mean(sums), np.logaddexp(sums, known)
    log_z = log_mean(sums)
    radii = np.max(np.broadcast_arrays(*np.ix_(*(np.abs(axis[:-1]) for axis in axes))), axis=0)
    doubts = [
        left_out,
        # Where the terms overflow before they have died away, the rest of them is unknown.
        log_sum(bounds[~(raw[cells] < np.inf) & (log_volumes > 0)]),
        # The samples have fallen between the teeth of a comb, or beside a thin ridge.
        spikes if np.logaddexp(spikes - math.log(2), dense) > found + 1e-9 else -math.inf,
        on_ridges if on_ridges - math.log(2) > found else -math.inf,
    ]
    return Total(
        log_z,
        float(np.exp(sums - log_z).std(ddof=1)) / math.sqrt(sums.size),
        float(np.exp(_tail(rough, radii / axes[0][-1], log_z) - log_z)),
        float(np.exp(log_sum(np.array(doubts)) - log_z)),
        float(np.sum(np.exp(rough - scale) * radii)),
    )


def _log_volumes(axes: list[Floats]) -> Any:
    return sum(np.ix_(*(np.log(np.diff(axis)) for axis in axes)))


def _spikes(heights: Floats, log_volumes: Floats) -> tuple[float, float]:
    """The log mass that nodes stand for which fell on lone spikes, if several did; and that of unit cells."""
    cells, around = (slice(-1),) * heights.ndim, np.ones((3,) * heights.ndim, bool)
    around[(1,) * heights.ndim] = False
    lone = (heights > maximum_filter(heights, footprint=around, mode="nearest") + 10)[cells]
    masses = heights[cells] + log_volumes
    spikes = masses[lone & (log_volumes > 0)]
    several = spikes.size and effective_size(spikes) > 2.5
    return float(log_sum(spikes)) if several else -math.inf, float(log_sum(masses[log_volumes == 0]))


def _ridges(log_terms: LogTerms, axes: list[Floats], heights: Floats) -> tuple[Floats, float]:
    """The plane's heights, raised to the ridges that pass between nodes; and about their least log mass."""
    crests, least = heights.copy(), -math.inf
    for j, axis in enumerate(axes):
        lowest = minimum_filter1d(heights, 3, j, mode="nearest")
        tops = maximum_filter1d(heights, 3, j, mode="nearest")
        places = np.nonzero((heights == tops) & (heights > lowest + 3))
        highest = np.argsort(-np.nan_to_num((heights - lowest)[places], posinf=0.0))[:_MOST_CROSSINGS]
        places = tuple(i[highest] for i in places)
        points = np.column_stack([nodes[i] for nodes, i in zip(axes, places, strict=True)])
        if len(points):
            gaps = np.gradient(axis)[places[j], None] * np.eye(2)[j]
            crests[places] = np.maximum(crests[places], _climbed(log_terms, points, gaps, axis)[1])
        profile = crests.max(axis=j)
        masses = np.minimum(profile[:-1], profile[1:]) + np.log(np.diff(axes[1 - j]))
        least = max(least, float(log_sum(masses)))
    return crests, least


def _tail(log_masses: Floats, radii: Floats, log_z: float) -> float:
    """The log mass past the last node, at radius 1, if it falls on as over the last two factors of 16."""
    before, last = (float(log_sum(log_masses[(radii >= 1 / k) & (radii < 16 / k)])) for k in (256, 16))
    if last < log_z - _NEGLIGIBLE:
        return -math.inf
    return last - float(np.log(np.expm1(before - last))) if last < before else math.inf


def _lines(dim: int) -> Floats:
    """The axes and the diagonal."""
    return np.array(list(itertools.product((0.0, 1.0), repeat=dim))[1:])


def _peaks_on_lines(log_terms: LogTerms, axis: Floats, dim: int) -> Floats:
    """Where a few lines have their highest peaks. A line can be scanned far more finely than a plane."""
    between = np.arange(0, axis.size - 1, 1 / _FINER_LINES)
    fine = np.unique(np.interp(between, np.arange(axis.size), axis).round())
    found = []
    for line in _lines(dim):
        heights = log_terms(fine[:, None] * line)
        peaks = 1 + np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))
        found.append(fine[peaks[np.argsort(-heights[peaks])[: _MOST_PEAKS[dim]]]])
    return np.concatenate(found)


def _peaks(log_terms: LogTerms, axes: list[Floats], heights: Floats, known: float) -> tuple[Floats, float]:
    """Nodes about each peak that is narrower than its cell, and a bound on the log mass of any left out."""
    dim, lowest = len(axes), minimum_filter(heights, 3, mode="nearest")
    places = np.nonzero((heights == maximum_filter(heights, 3, mode="nearest")) & (heights > lowest))
    points = np.column_stack([axis[i] for axis, i in zip(axes, places, strict=True)])
    gaps = np.column_stack([np.gradient(axis)[i] for axis, i in zip(axes, places, strict=True)])
    first, lowest, coarse = heights[places], lowest[places], np.flatnonzero(gaps.max(axis=1) > 1)
    # A narrow peak may show only as a node that is very low, but far above its neighbours.
    merits = first, np.nan_to_num(first - lowest, posinf=0.0)
    picked = np.unique([coarse[np.argsort(-merit[coarse])[:_MOST_CLIMBS]] for merit in merits])
    if not picked.size:
        return np.zeros((0, dim)), -math.inf
    points, tops = _climbed(log_terms, points[picked], gaps[picked], axes[0])
    first, lowest, gaps = first[picked], lowest[picked], gaps[picked]
    bounds = tops + np.log(gaps).sum(axis=1)
    narrow = (tops > lowest + 3) & (bounds > max(known, heights.max(), tops.max()) - _NEGLIGIBLE)
    distinct = np.intersect1d(np.flatnonzero(narrow), np.unique(points, return_index=True, axis=0)[1])
    kept, others = np.split(distinct[np.argsort(-tops[distinct])], [_MOST_PEAKS[dim]])
    rungs = np.round(2.0 ** np.arange(0, 48, 0.5))
    offsets = np.r_[-rungs, 0, rungs][:, None]
    ladders = points[kept, None] + np.where(np.abs(offsets) < 2 * gaps[kept, None], offsets, 0)
    return ladders, float(log_sum(bounds[others][tops[others] > first[others] + 1]))


def _climbed(log_terms: LogTerms, points: Floats, steps: Floats, nodes: Floats) -> tuple[Floats, Floats]:
    """The peaks that a pattern search reaches, along the axes that have steps; and their heights."""
    dim, points, steps = points.shape[1], points.copy(), np.ceil(steps / 4)
    moves = [(0, -1, 1, -2, 2, -3, 3, -4, 4) if step else (0,) for step in steps[0]]
    pattern = np.array(list(itertools.product(*moves)))
    tops, going = np.empty(len(points)), np.arange(len(points))
    for _ in range(_MOST_CLIMBING_STEPS):
        trials = np.clip(points[going, None] + steps[going, None] * pattern, nodes[0], nodes[-1])
        heights = log_terms(trials.reshape(-1, dim)).reshape(going.size, -1)
        best = heights.argmax(axis=1)
        points[going], tops[going] = trials[np.arange(going.size), best], heights.max(axis=1)
        ended = (best == 0) & (steps[going].max(axis=1) == 1)
        steps[going] = np.ceil(steps[going] * np.where(np.abs(pattern[best]) == 4, 2, 0.25))
        if not (going := going[~ended]).size:
            break
    return points, tops


def _over_cells(log_terms: LogTerms, lows: Floats, widths: Floats, bounds: Floats, samples: int) -> Floats:
    """Independent estimates of the cells' log sum. ``bounds`` are on the log sum of each."""
    volumes, rng = widths.prod(axis=1), np.random.default_rng(0)
    counts = np.ceil(samples / _REPLICATES * np.exp(bounds / 2 - log_sum(bounds / 2)))
    whole = (volumes <= _REPLICATES * counts) | (volumes.sum() <= samples)
    strata, left = np.ones_like(widths), counts
    for turn, axis in enumerate(np.argsort(widths, axis=1).T):  # a narrow side leaves its share to the other
        side = np.arange(len(widths)), axis
        strata[side] = np.minimum(widths[side], np.ceil(left ** (1 / (widths.shape[1] - turn))))
        left = left / strata[side]

    def sums(cells: Any, strata: Floats, replicates: int) -> Floats:
        sizes = strata.prod(axis=1).astype(int)
        if not sizes.size:
            return np.full(replicates, -np.inf)
        owners = np.repeat(np.arange(sizes.size), sizes)
        index = np.arange(owners.size) - (np.cumsum(sizes) - sizes)[owners]
        places = index[:, None] // (np.cumprod(strata, axis=1) / strata)[owners] % strata[owners]
        low, width = lows[cells][owners], (widths[cells] / strata)[owners]
        log_weights = np.log(width).sum(axis=1)
        draws = (low + np.floor((places + rng.random(low.shape)) * width) for _ in range(replicates))
        return np.array([log_sum(log_terms(points) + log_weights) for points in draws])

    return np.logaddexp(sums(whole, widths[whole], 1), sums(~whole, strata[~whole], _REPLICATES))
