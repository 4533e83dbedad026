"""Climb a `Marginal`, with slopes and curvatures by differences."""

from collections.abc import Sequence

import numpy as np

from pymc_z.montecarlo.adaptive.marginal import Marginal
from pymc_z.montecarlo.references.mixture import Component
from pymc_z.montecarlo.references.mixture_fit import from_covariance
from pymc_z.runtime.arrays import Flags, Floats, Integers

PROMISE = 2e-3
"""In log density: a climb ends where a step would gain less."""
_MOST_STEPS, _MOST_TRIALS = 100, 10
_NUDGE = 1e-3  # in standard deviations
_WIDEST = 2.0  # times the prior's scale


def is_within(peak: Component, x: Floats) -> Flags:
    """No further from its centre than most of its own draws."""
    return peak.squared_distance(x) < x.shape[1]


def _ascend(
    marginal: Marginal, x: Floats, heights: Floats, frame: Component, known: Sequence[Component]
) -> None:
    """BFGS on the real coordinates as ``frame`` whitens them, in place. A climb ends within a ``known`` peak.

    A slope costs a value for each coordinate, so it is found only where a step has been accepted. And a
    point far out is dear and says little, so no step is longer than the prior's scale, unless the last was.
    """
    size, real = frame.centre.size, marginal.real
    axes = np.zeros((size, marginal.dim))
    axes[:, real] = frame.colour(np.eye(size)) - frame.centre
    inverse, reach = np.tile(np.eye(size), (len(x), 1, 1)), np.ones(len(x))
    slopes, moves, active = (
        np.zeros((len(x), size)),
        np.zeros((len(x), size)),
        np.flatnonzero(heights > -np.inf),
    )
    for _ in range(_MOST_STEPS):
        for peak in known:
            active = active[~is_within(peak, x[active][:, real])]
        if not active.size:
            break
        nudged = marginal((x[active, None] + _NUDGE * axes).reshape(-1, marginal.dim)).reshape(-1, size)
        new = np.where(nudged > -np.inf, nudged - heights[active, None], 0.0) / _NUDGE
        inverse[active] = _updated(inverse[active], moves[active], slopes[active] - new)
        slopes[active], moves[active] = new, np.einsum("nij,nj->ni", inverse[active], new)
        pending = active[np.sum(moves[active] * new, axis=1) > PROMISE]
        lengths = np.abs(moves[pending] @ axes / marginal.scale).max(axis=1, initial=0.0)
        moves[pending] *= np.minimum(reach[pending] / lengths, 1.0)[:, None]
        reach[pending], active = np.where(lengths > reach[pending], 2 * reach[pending], 1.0), pending[:0]
        for _ in range(_MOST_TRIALS):
            there = marginal(trials := x[pending] + moves[pending] @ axes)
            promised = np.sum(moves[pending] * slopes[pending], axis=1)
            good = (rise := there - heights[pending]) > 0.01 * promised
            x[pending[good]], heights[pending[good]] = trials[good], there[good]
            active, pending = np.append(active, pending[good]), pending[~good]
            moves[pending] *= np.clip(promised / (promised - rise) / 2, 0.1, 0.5)[
                ~good, None
            ]  # a parabola's top
            reach[pending] = 1.0


def _updated(inverse: Floats, move: Floats, change: Floats) -> Floats:
    """The inverse curvatures, (n, size, size). Where the density curves upwards, steps only grow."""
    curvature, pulled = np.sum(move * change, axis=1), np.einsum("nij,nj->ni", inverse, change)
    bent, stiffness = curvature > 0, np.sum(pulled * change, axis=1)
    # Far from the peak the density is flatter in all directions, which updates are slow to learn.
    growth = np.where(bent, np.clip(curvature / stiffness, 1, 10), np.where(move.any(axis=1), 3.0, 1.0))
    inverse, pulled, share = (
        inverse * growth[:, None, None],
        pulled * growth[:, None],
        move / curvature[:, None],
    )
    cross = share[:, :, None] * pulled[:, None]
    along = (curvature + stiffness * growth)[:, None, None] * share[:, :, None] * share[:, None]
    return inverse + np.where(bent[:, None, None], along - cross - cross.transpose(0, 2, 1), 0.0)


@np.errstate(all="ignore")
def climbed(
    marginal: Marginal, x: Floats, frame: Component | None, known: Sequence[Component] = ()
) -> tuple[Floats, Floats]:
    """Where each of ``x`` ends, and its height. Real and discrete coordinates move by turns."""
    x, heights, active, real = x.copy(), marginal(x), np.arange(len(x)), marginal.real
    while active.size:
        if frame and real.any():
            _ascend(marginal, own := x[active], reached := heights[active], frame, known)
            x[active], heights[active] = own, reached
        before = heights.copy()
        _hop(marginal, x, heights, active)
        active = np.flatnonzero((heights > before) & real.any())
    return x, heights


def _hop(marginal: Marginal, x: Floats, heights: Floats, moving: Integers) -> None:
    """In place, take the best change of one discrete coordinate for as long as that gains."""
    levels = marginal.bins.levels.astype(int)
    changes = [(j, k) for j in np.flatnonzero(~marginal.real) for k in range(1, levels[j])]
    while changes and moving.size:
        trials = np.repeat(x[moving, None], len(changes), axis=1)
        for c, (j, k) in enumerate(changes):
            trials[:, c, j] = (trials[:, c, j] + k) % levels[j]
        there = marginal(trials.reshape(-1, marginal.dim)).reshape(len(moving), -1)
        gains = there.max(axis=1) > heights[moving] + PROMISE
        best, moving = there.argmax(axis=1)[gains], moving[gains]
        x[moving], heights[moving] = trials[gains, best], there[gains, best]


def _widths(marginal: Marginal, centre: Floats, guess: Floats) -> Floats:
    """Along each real axis, the standard deviation that the curvature implies."""
    widths, axes = guess, np.eye(marginal.dim)[marginal.real]
    for _ in range(12):
        steps = 0.2 * axes * widths[:, None]
        values = marginal(centre + np.vstack([steps, -steps, np.zeros(marginal.dim)]))
        drops = 2 * values[-1] - values[: len(axes)] - values[len(axes) : -1]
        factors = np.clip(np.nan_to_num(0.2 / np.sqrt(np.abs(drops)), nan=0.0), 0.03, 8)
        before, widths = widths, np.minimum(widths * factors, _WIDEST * marginal.scale[marginal.real])
        if np.all(np.abs(np.log(widths / before)) < 0.3):
            break
    return widths


@np.errstate(all="ignore")
def normal_at(marginal: Marginal, centre: Floats, guess: Floats, whole: bool = True) -> Component:
    """Of the real coordinates, with their correlations if ``whole``. ``guess`` is at their widths."""
    real = marginal.real
    widths = _widths(marginal, centre, guess[real] if guess.size == real.size else guess)
    if not (whole and real.any()):
        return Component(1.0, 4.0 + widths.size, centre[real], widths)
    steps, (i, j) = 0.1 * np.eye(marginal.dim)[real] * widths[:, None], np.tril_indices(widths.size)
    moves = np.where((i == j)[:, None], steps[i], steps[i] + steps[j])
    values = marginal(centre + np.vstack([moves, -moves, np.zeros(marginal.dim)]))
    drops = np.zeros((widths.size, widths.size))
    drops[i, j] = drops[j, i] = (2 * values[-1] - values[: i.size] - values[i.size : -1]) / 0.1**2
    own, identity = np.diag(drops), np.eye(widths.size)
    precision = np.where(identity, np.maximum(own, 1.0), (drops - own - own[:, None]) / 2)
    curvatures, axes = np.linalg.eigh(np.where(np.isfinite(precision), precision, identity))
    # A flat direction gets the prior's width, at most.
    reach = np.linalg.norm(axes * (widths / marginal.scale[real])[:, None], axis=0) / _WIDEST
    covariance = (axes / np.maximum(np.abs(curvatures), reach**2)) @ axes.T * widths * widths[:, None]
    return from_covariance(centre[real], covariance, 1e9, 4.0 + widths.size)
