"""Search a space with more peaks than local climbs can visit, and say whether that search has finished.

Each climber scans whole coordinate lines, in turn with local climbs. By Good and Turing, the share of
climbers that end alone on a peak is the chance that one more would find a new one. While that is large, the
climbers and their scans are doubled. A search whose budget ends first has not finished.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from pymc_z.montecarlo.mode_search.ascent import climb, climb_and_hop, has_a_valley
from pymc_z.montecarlo.mode_search.scans import NEARBY_POINTS, Scanner
from pymc_z.montecarlo.references.mixture import Mixture
from pymc_z.montecarlo.weights import spread_sample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats

_CLIMBERS, _POINTS, _ROUNDS = 128, 128, 4
_FEWEST_CLIMBERS, _MOST_CLIMBERS, _WITNESSES = 16, 1024, 16
_HITS = 4  # the points that all the climbers together should lay on each peak
_BLURRED_SOUGHT, _MOST_BLURRED = 0.001, 0.02  # shares of a prior
_COARSE_POINTS, _COARSE_BLUR = 256, 0.25
_MOST_ALONE, _MOST_ALONE_ON_A_LINE = 0.01, 0.05
_VALLEY = 0.25  # a dip in the log density that parts two peaks
_TIE = 1e-5  # settled climbs to one peak, or to its mirror images, agree to this
_FAR_BELOW, _OFTEN = 50.0, 8
_SCAN_OPERATIONS, _MOST_SCANNED = 2e11, 2**24
_ENUMERATING_OPERATIONS, _MOST_ENUMERATED = 2e10, 2**21
_FEWEST_BASES, _MOST_BASES = 4, 16


@dataclass(frozen=True, eq=False)
class Scanned:
    """The highest ``ends``, a ``scale`` to climb from them, and the continuous axes with jumps.

    The peaks of a ``lattice`` were not listed, and must be sampled.
    """

    ends: Floats
    scale: Floats
    stepped: Flags
    finished: bool
    lattice: bool


def untied(heights: Floats) -> Flags:
    """Those that no other equals."""
    order = np.argsort(heights)
    apart = np.diff(heights[order], prepend=-np.inf, append=np.inf) > _TIE
    return (apart[:-1] & apart[1:])[np.argsort(order)]


def is_exhausted(heights: Floats, alone: Flags, axes: int) -> bool:
    """Whether new peaks have all but ceased.

    A scan of one axis sees all its peaks alike. Across several, a peak's basin may be a sliver, so fewer may
    be new, and the highest must have been found again and again.
    """
    if axes == 1:
        return bool(heights.size > _OFTEN and alone.mean() <= _MOST_ALONE_ON_A_LINE)
    return _top_recurs(heights) and bool(alone.mean() <= _MOST_ALONE)


def _top_recurs(heights: Floats) -> bool:
    return bool(np.sum(heights > heights.max(initial=-np.inf) - 1) >= _OFTEN)


def is_dominated(heights: Floats, alone: Flags) -> bool:
    """Whether the highest peak is found often, and every lone one is far too low to rival it."""
    return _top_recurs(heights) and bool(np.all(heights[alone] < heights.max() - _FAR_BELOW))


def _stands_out(heights: Floats) -> bool:
    """Whether nearly all climbers reach the top, or it towers over the lower ends.

    Otherwise it is one of the many peaks that noise makes, and climbers agree only on the broadest of those.
    """
    drop = heights.max() - np.quantile(heights, 0.1) if heights.size else 1.0
    return bool(drop < 1 or drop > _FAR_BELOW)


def _is_coarse(scanner: Scanner, x: Floats, axes: Flags, rng: np.random.Generator) -> bool:
    """Whether the peaks lie well apart on each line, so that they are many only by their combinations.

    No basin is then a sliver, and the peaks can be sampled without being listed.
    """
    return scanner.unresolved(x[:2], axes, _COARSE_POINTS, rng) < _COARSE_BLUR


@np.errstate(invalid="ignore")
def _is_curved(scanner: Scanner, x: Floats, step: Floats) -> Flags:
    """Whether each of ``x`` is clear of any kink or jump, as a climb is that a long ridge has only slowed.

    A step 8 times as long has 64 times the second difference on a curve, 8 times at a kink, and the same at
    a jump.
    """
    middle = scanner.heights(x)
    wide, narrow = (
        np.abs(scanner.heights(x + step / k) + scanner.heights(x - step / k) - 2 * middle) for k in (4, 32)
    )
    return (wide > 32 * narrow) & (wide < 128 * narrow)


def enumerated(scanner: Scanner, x: Floats) -> tuple[Floats, bool]:
    """The best discrete states beside a few of ``x``, and whether all joint states could be tried.

    Where they are too many, each coordinate that has many values is tried alone.
    """
    bins, budget = scanner.bins, scanner.density.affordable(_ENUMERATING_OPERATIONS, _MOST_ENUMERATED)
    bounded = np.flatnonzero((bins.levels > 0) & (bins.levels < np.inf))
    whole = bounded.size and np.log(bins.levels[bounded]).sum() <= math.log(budget / _FEWEST_BASES)
    groups = [bounded] if whole else list(bounded[~bins.few_valued[bounded], None])
    best = [x[:0]]
    for axes in groups:
        if bases := int(min(budget / len(groups) / bins.levels[axes].prod(), _MOST_BASES)):
            best.append(scanner.best_states(x[:bases], axes))
    return np.concatenate(best), bool(whole and bounded.size == bins.discrete.sum())


def scanned(
    scanner: Scanner,
    start: Mixture,
    tempered: Floats,
    axes: Flags,
    scale: Floats,
    rng: np.random.Generator,
    *,
    all_tried: bool,
    vast: bool,
) -> Scanned:
    """Search along ``axes`` from draws of ``start``. ``scale`` is that of the local climbs.

    Peaks need no list where they lie well apart and the top is reached often, as from ``tempered`` draws.
    If the axes' joint values were ``all_tried``, it only allows for the other coordinates, and so costs less.
    Lines cover a sliver of a ``vast`` space: one with several rugged axes, whose values were not all tried.
    """
    count, left = int(axes.sum()), scanner.density.affordable(_SCAN_OPERATIONS, _MOST_SCANNED)
    left, points, highest = left // (8 if all_tried else 1), _POINTS, []
    climbers = int(np.clip(left / _ROUNDS / (points + NEARBY_POINTS) / count, _FEWEST_CLIMBERS, _CLIMBERS))
    while True:
        progress.stage(f"Scanning a rugged density from {climbers} starts")
        ends, spent = _climbed(scanner, start.draw(climbers, rng), axes, scale, points, rng)
        fine = np.minimum(scale, np.where(axes, scanner.scale / points, np.inf))  # or climbs stall
        polished, heights, settled = climb_and_hop(scanner.density, ends, fine, scanner.bins)
        curved = settled | _is_curved(scanner, polished, fine * axes * ~scanner.bins.discrete)
        smooth = np.mean(curved[np.argsort(-heights)[: climbers // 4]]) > 0.5  # the lowest may be anywhere
        ends, heights = (polished, heights) if smooth else (ends, scanner.heights(ends))
        alive = np.isfinite(heights)
        ends, heights, settled = ends[alive], heights[alive], settled[alive]
        highest.append(ends[np.argsort(-heights)[:_CLIMBERS]])
        alone = _alone(scanner, ends, axes)
        if smooth and not (axes & scanner.bins.discrete).any():  # among counts, heights tie by chance
            alone &= untied(heights)
        # Climbers also agree when a broad peak draws them all, and the narrow ones fall between their points.
        blurred = scanner.unresolved(highest[-1][:1], axes, climbers * points // _HITS, rng)
        exhausted, left = is_exhausted(heights, alone, count), left - spent
        is_sliver = vast and not _stands_out(heights)
        is_listed = not is_sliver and (exhausted or is_dominated(heights, alone))
        is_resolved, can_sample = blurred < _BLURRED_SOUGHT, False
        rivals = alone & settled & (heights > heights.max(initial=-np.inf) - _FAR_BELOW)
        has_rivals = bool(rivals.sum() >= _OFTEN)
        if smooth and (is_resolved or not is_listed) and not scanner.bins.discrete.any():
            reached = climb(scanner.density, spread_sample(tempered, _WITNESSES), scale)[1]
            # Tempered draws are kin. Among many rivals they gather on one by chance, which is one find.
            reached = np.unique(reached.round(2)) if has_rivals else reached
            can_sample = _top_recurs(np.append(heights, reached))
            can_sample = can_sample and _is_coarse(scanner, highest[-1], axes, rng)
        if can_sample or (exhausted and is_resolved and not is_sliver) or left < 4 * spent:
            finished = all_tried or can_sample or (is_listed and blurred < _MOST_BLURRED)
            stepped = axes & ~scanner.bins.discrete & ~smooth
            is_lattice = can_sample and not is_listed and has_rivals
            climbing = scale if can_sample and not is_lattice else fine
            return Scanned(np.concatenate(highest), climbing, stepped, finished, is_lattice)
        climbers, points = (2 * climbers, 2 * points) if climbers < _MOST_CLIMBERS else (climbers, 4 * points)


def _climbed(
    scanner: Scanner, x: Floats, axes: Flags, scale: Floats, points: int, rng: np.random.Generator
) -> tuple[Floats, int]:
    """Where climbers end, and about how many evaluations that took."""
    x, active, spent = scanner.bins.middle(x), np.arange(len(x)), 0
    heights, free = np.full(len(x), -np.inf), scale * ~(axes | scanner.bins.discrete)
    for _ in range(_ROUNDS):
        spent += active.size * (points + NEARBY_POINTS) * (3 * int(axes.sum()) // 2)
        x[active] = climb(scanner.density, scanner.to_highest(x[active], axes, points, rng), free)[0]
        before, heights[active] = heights[active], scanner.heights(x[active])
        if not (active := active[heights[active] > before + 0.01]).size:
            break
    return x, spent


@np.errstate(invalid="ignore")
def _alone(scanner: Scanner, ends: Floats, axes: Flags) -> Flags:
    """Those that a valley parts from their nearest neighbour."""
    if len(ends) < 2:
        return np.ones(len(ends), bool)
    nearest = KDTree(places := (ends / scanner.scale)[:, axes]).query(places, 2)[1]
    others = ends[np.where(nearest[:, 0] == np.arange(len(ends)), nearest[:, 1], nearest[:, 0])]
    return has_a_valley(lambda x: scanner.heights(scanner.bins.middle(x)), ends, others, _VALLEY)
