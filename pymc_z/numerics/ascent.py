"""L-BFGS from many starts at once. SciPy's optimisers take one start at a time."""

import numpy as np

from pymc_z.numerics.arrays import Flags, Floats
from pymc_z.numerics.batched import Batched

_MEMORY = 8
_ITERATIONS = 150


def _dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("ij,ij->i", a, b)[:, None]


def _direction(gradient: Floats, history: list[tuple[Floats, Floats, Floats]], size: Floats) -> Floats:
    direction, amounts = gradient.copy(), []
    for move, change, inverse in reversed(history):
        amounts.append(inverse * _dot(move, direction))
        direction -= amounts[-1] * change
    direction *= size
    for (move, change, inverse), amount in zip(history, reversed(amounts), strict=True):
        direction += (amount - inverse * _dot(change, direction)) * move
    return direction


@np.errstate(all="ignore")
def climb(density: Batched, starts: Floats, scale: Floats) -> tuple[Floats, Floats, Flags]:
    """Where each start ends, its log density there, and whether that is a stationary point."""
    ends = starts.copy()
    heights, slopes = density(ends)
    settled = np.zeros(len(ends), bool)
    active = np.flatnonzero(np.isfinite(heights) & np.isfinite(slopes).all(axis=1))
    gradient = slopes[active] * scale
    size = 0.1 / np.sqrt(_dot(gradient, gradient) + 1e-300)
    history: list[tuple[Floats, Floats, Floats]] = []
    for _ in range(_ITERATIONS):
        if not active.size:
            break
        move = _direction(gradient, history, size)
        promise = _dot(move, gradient)[:, 0]
        settled[active] = promise < 1e-7
        reached, pending = gradient.copy(), np.flatnonzero(promise >= 1e-7)
        moved = np.zeros(active.size, bool)
        for attempt in range(12):
            if not pending.size:
                break
            trial = ends[active[pending]] + move[pending] * scale
            height, slope = density(trial)
            rise = height - heights[active[pending]]
            good = (rise > 1e-4 * _dot(move[pending], gradient[pending])[:, 0]) & np.isfinite(
                rise + slope.sum(1)
            )
            taken, pending = pending[good], pending[~good]
            ends[active[taken]], heights[active[taken]] = trial[good], height[good]
            reached[taken], moved[taken] = slope[good] * scale, True
            move[pending] *= 0.3 / (1 + attempt)
        change = gradient - reached
        curvature = _dot(move, change)
        concave = curvature > 1e-12 * np.sqrt(_dot(move, move) * _dot(change, change))
        size = np.where(concave, curvature / _dot(change, change), 3 * size)
        history = [*history[1 - _MEMORY :], (move, change, np.where(concave, 1 / curvature, 0.0))]
        gradient = reached
        if not moved.all():
            active, gradient, size = active[moved], gradient[moved], size[moved]
            history = [(a[moved], b[moved], c[moved]) for a, b, c in history]
    return ends, heights, settled
