"""L-BFGS from many starts at once. SciPy's optimisers take one start at a time."""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Flags, Floats, Integers, apart, leaf, scratch, view
from pymc_z.runtime.batched import NO_FUNCTION, Batched, Evaluate, Handle, on_rows
from pymc_z.runtime.blocks import even_slices, in_parallel, lane_slices

_MEMORY = 8
_ITERATIONS, _ATTEMPTS = 150, 12
_DISCRETE_ROUNDS = 4
_BLOCK, _MOST_ROUNDS = 128, 32
_OPERATIONS_IN_A_STEP, _OPERATIONS_IN_A_BURST = 200, 2**28  # the first is for each coordinate
_NUMBERS_AT_ONCE = 2**20
_SPIKE = 100  # times narrower than the scale, past which climbs stall
_DECADES = 13  # narrower still, past which rounding decides


class InPython(Batched):
    """A function that takes each batch whole, on the caller's thread. No kernel can call it."""

    def __init__(self, function: Evaluate) -> None:
        self._function = function

    def opened(self) -> Any:
        raise NotImplementedError("compiled kernels cannot call this density")

    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        return self._function(x)


class Differenced(Batched):
    """A density that has no gradient, with one by central differences. Calls count if it ``is_opaque``."""

    def __init__(self, density: Batched, steps: Floats, is_opaque: bool = False) -> None:
        self.is_opaque = is_opaque
        self._density, self._steps, self.inputs, self.outputs = density, steps, density.inputs, density.inputs
        self.operations = density.operations
        self.costing(density.cost)

    def opened(self) -> Any:
        raise NotImplementedError("compiled kernels cannot take differences")

    def log_density(self, x: Floats) -> Floats:
        return self._density.log_density(x)

    @np.errstate(invalid="ignore")
    def __call__(self, x: Floats) -> tuple[Floats, Floats]:
        slopes = np.zeros(x.shape)
        for j in np.flatnonzero(self._steps):
            step = self._steps[j] * np.eye(1, self.inputs, j)
            slopes[:, j] = (self.log_density(x + step) - self.log_density(x - step)) / (2 * self._steps[j])
        return self.log_density(x), slopes


class _Climbs(NamedTuple):
    """A row for each start. Gradients and moves are in units of its ``scale``.

    ``moves``, their ``changes`` of gradient, and the ``inverses`` of their curvatures are the latest few,
    in a ring. The move being tried, in ``move``, has had so many ``attempts``.
    """

    ends: Floats
    heights: Floats
    settled: Flags
    scale: Floats
    gradient: Floats
    size: Floats
    move: Floats
    moves: Floats
    changes: Floats
    inverses: Floats
    steps: Integers
    attempts: Integers


@apart
def _dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for j in range(a.size):
        total += a[j] * b[j]
    return total


@apart
def _combine(out: Floats, a: float, x: Floats, b: float, y: Floats) -> None:
    for j in range(out.size):
        out[j] = a * x[j] + b * y[j]


@leaf
def _advance(
    climbs: _Climbs, active: Integers, trials: Floats, heights: Floats, slopes: Floats, tolerance: float
) -> int:
    """Judge each active climb's trial. Those that go on come first, with new trials; it returns how many."""
    ends, highest, settled, scales, gradients, sizes, all_moves, moves, changes, inverses, steps, tries = (
        climbs
    )
    kept, dim, amounts = 0, ends.shape[1], scratch((_MEMORY,))
    for k in range(heights.size):
        i, slope = active[k], slopes[k]
        move, gradient, step = all_moves[i], gradients[i], steps[i]
        rise, total = heights[k] - highest[i], 0.0
        for j in range(dim):
            total += slope[j]
            slope[j] *= scales[i, j]
        if not abs(rise + total) < np.inf or (step >= 0 and not rise > 1e-4 * _dot(move, gradient)):
            tries[i] += 1
            if step < 0 or tries[i] == _ATTEMPTS:
                continue
            _combine(move, 0.3 / tries[i], move, 0.0, gradient)
        else:
            if step < 0:
                sizes[i] = 0.1 / math.sqrt(_dot(slope, slope) + 1e-300)
            else:
                last = i * _MEMORY + step % _MEMORY
                change = changes[last]
                _combine(change, 1.0, gradient, -1.0, slope)
                _combine(moves[last], 1.0, move, 0.0, slope)
                curvature, square = _dot(move, change), _dot(change, change)
                is_concave = curvature > 1e-12 * math.sqrt(_dot(move, move) * square)
                sizes[i] = curvature / square if is_concave else 3 * sizes[i]
                inverses[last] = 1 / curvature if is_concave else 0.0
            for j in range(dim):
                ends[i, j], gradient[j], move[j] = trials[k, j], slope[j], slope[j]
            step += 1
            highest[i], steps[i], tries[i] = heights[k], step, 0
            if step == _ITERATIONS:
                continue
            known = step if step < _MEMORY else _MEMORY
            for age in range(known):  # the two-loop recursion
                m = i * _MEMORY + (step - 1 - age) % _MEMORY
                amounts[age] = inverses[m] * _dot(moves[m], move)
                _combine(move, 1.0, move, -amounts[age], changes[m])
            _combine(move, sizes[i], move, 0.0, gradient)
            for age in range(known - 1, -1, -1):
                m = i * _MEMORY + (step - 1 - age) % _MEMORY
                _combine(move, 1.0, move, amounts[age] - inverses[m] * _dot(changes[m], move), moves[m])
            promise = _dot(move, gradient)
            settled[i] = promise < tolerance
            if not promise >= tolerance:
                continue
        for j in range(dim):
            trials[kept, j] = ends[i, j] + move[j] * scales[i, j]
        active[kept] = i
        kept += 1
    return kept


@leaf
def _advance_often(
    handle: Handle,
    rounds: int,
    climbs: _Climbs,
    active: Integers,
    trials: Floats,
    heights: Floats,
    slopes: Floats,
    tolerance: float,
) -> tuple[int, int]:
    """As `_advance`, and again after each of so many ``rounds`` of evaluations, whose count comes second."""
    count, evaluations = active.size, 0
    for turn in range(rounds + 1):
        if turn:
            on_rows(handle, view(trials, 0, (count, trials.shape[1])), _BLOCK, heights, slopes)
            evaluations += count
        count = _advance(climbs, active, trials, view(heights, 0, (count,)), slopes, tolerance)
    return count, evaluations


def _burst(
    density: Batched,
    climbs: _Climbs,
    active: Integers,
    trials: Floats,
    heights: Floats,
    slopes: Floats,
    tolerance: float,
) -> tuple[Integers, Floats]:
    """The climbs that go on, and their next trials. On the lanes, threads take several steps at a time."""
    rounds, each = 0, density.cost + _OPERATIONS_IN_A_STEP * trials.shape[1]
    if density.route == "lanes" and not density.evaluator:
        affordable = min(limits.left(density.cost), _OPERATIONS_IN_A_BURST / each)
        rounds = int(min(affordable / active.size, _MOST_ROUNDS))

    def run(cut: slice) -> tuple[int, int]:
        own = active[cut], trials[cut], heights[cut], slopes[cut]
        with density.opened() if rounds else nullcontext(NO_FUNCTION) as handle:
            return _advance_often(handle, rounds, climbs, *own, tolerance)

    cuts = lane_slices(active.size, _BLOCK, rounds * each) if rounds else [slice(0, active.size)]
    counts, evaluations = zip(*in_parallel(run, cuts), strict=True)
    limits.count(sum(evaluations) * density.is_counted, density.cost)
    going = np.concatenate([cut.start + np.arange(count) for cut, count in zip(cuts, counts, strict=True)])
    return active[going], trials[going]


@np.errstate(all="ignore")
def climb(
    density: Batched, starts: Floats, scale: Floats, tolerance: float = 1e-7
) -> tuple[Floats, Floats, Flags]:
    """Where each start ends, its log density there, and whether no step promises ``tolerance`` more.

    ``scale`` is that of all the starts, (dim,), or of each, (n, dim). Each climb takes steps and shortens
    them at its own pace, so every batch of evaluations serves all that are left.
    """
    own = partial(np.array, dtype=float, order="C")
    (n, dim), trials = starts.shape, own(starts)
    heights, slopes = map(own, density(trials))
    climbs = _Climbs(
        *(own(starts), own(heights), np.zeros(n, bool), own(np.broadcast_to(scale, starts.shape))),
        *(np.zeros((n, dim)), np.zeros(n), np.zeros((n, dim))),
        *(np.empty((n * _MEMORY, dim)), np.empty((n * _MEMORY, dim)), np.empty(n * _MEMORY)),
        *(np.full(n, -1), np.zeros(n, np.int64)),
    )
    active = np.arange(n)
    while active.size:
        active, trials = _burst(density, climbs, active, trials, heights, slopes, float(tolerance))
        if active.size:
            heights, slopes = map(own, density(trials.copy()))
    return climbs.ends, climbs.heights, climbs.settled


def climb_and_hop(
    density: Batched, starts: Floats, scale: Floats, bins: Dequantisation
) -> tuple[Floats, Floats, Flags]:
    """As `climb`, in turn with hops to the next bin of each discrete coordinate, if that holds more."""
    scale = np.broadcast_to(scale * ~bins.discrete, starts.shape)
    ends, heights, settled = climb(density, bins.middle(starts), scale)
    for _ in range(_DISCRETE_ROUNDS if bins.discrete.any() else 0):
        heights, hopped = np.where(np.isfinite(heights), heights, -np.inf), np.zeros(len(ends), bool)
        for j, step in itertools.product(np.flatnonzero(bins.discrete).tolist(), (1, -1)):
            own, before = bins.of([j]), ends[:, j].copy()
            ends[:, j] = own.middle(before, step)
            trial = density.log_density(ends)
            gains = trial + np.log(own.widths(ends[:, j]) / own.widths(before)) > heights + 1e-6
            ends[~gains, j] = before[~gains]
            heights, hopped = np.where(gains, trial, heights), hopped | gains
        if not hopped.any():
            break
        ends[hopped], heights[hopped], settled[hopped] = climb(density, ends[hopped], scale[hopped])
    return ends, heights + bins.log_volume(ends), settled


def narrowed(density: Batched, x: Floats, scale: Floats) -> Floats:
    """``scale`` for each of ``x``, (n, dim), cut to about the width of any spike that it is on."""

    def falls(points: Floats, steps: Floats) -> Flags:
        heights = density.log_density(np.concatenate([points - steps, points, points + steps]))
        below, middle, above = heights.reshape(3, -1)
        return np.maximum(below, above) < middle - 1

    scales, dim = np.tile(scale, (len(x), 1)), scale.size
    if not len(x) or not len(pairs := np.argwhere(falls(x, scale / _SPIKE)[:, None] & (scale != 0))):
        return scales
    for cut in even_slices(len(pairs), max(_NUMBERS_AT_ONCE // dim, 1)):
        (rows, axes), steps = pairs[cut].T, scale / _SPIKE
        for _ in range(_DECADES):
            if not rows.size:
                break
            still = falls(x[rows], steps * (axes[:, None] == np.arange(dim)))
            rows, axes, steps = rows[still], axes[still], steps / 10
            scales[rows, axes] = steps[axes]
    return scales


def has_a_valley(height: Callable[[Floats], Floats], first: Floats, second: Floats, depth: float) -> Flags:
    """The hill-valley test: whether ``height`` dips by ``depth`` between each pair of points, (n, dim)."""
    points = first + np.linspace(0, 1, 17)[:, None, None] * (second - first)
    line = height(np.concatenate(points)).reshape(points.shape[:2])
    rims = np.minimum(np.maximum.accumulate(line), np.maximum.accumulate(line[::-1])[::-1])
    return np.any(line < rims - depth, axis=0)
