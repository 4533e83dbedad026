"""Minimise a loss in whitened coordinates: by L-BFGS if it is deterministic, by Adam if it is not."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from scipy.optimize import minimize

from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Flags, Floats, cached, kernel

Loss = Callable[[Floats], tuple[float, Floats]]

_SINGULAR = 1e-8
_STAGES = ((1.0, 1), (1 / 3, 1), (1 / 9, 2))  # the share of the first rate, and the window's length
_DRIFT = 2.0
_MOMENTUM, _MEMORY = 0.9, 0.995


@dataclass(frozen=True, eq=False)
class Frame:
    """θ = θ₀ + ``axes`` @ z. ``axes`` is a matrix or `Diagonal`, without the directions of ``unknown``."""

    axes: Any
    unknown: Flags


@dataclass(frozen=True, eq=False)
class Diagonal:
    """Axes along the coordinates. On a thousand parameters a SciPy matrix takes thirty times as long."""

    scales: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.size, self.scales.size

    @property
    def T(self) -> "Diagonal":
        return self

    def __matmul__(self, z: Floats) -> Floats:
        return self.scales * z


def coordinates(axes: Any, step: Floats) -> Floats:
    """The z for which ``axes @ z`` is nearest to ``step``."""
    if isinstance(axes, Diagonal):
        return np.divide(step, axes.scales, out=np.zeros(step.size), where=axes.scales > 0)
    return np.linalg.lstsq(axes, step)[0]


def whitening(slopes: Iterable[Floats], curvature: Floats, floor: float = 0.0) -> Frame:
    """Axes in which the covariance of ``slopes``, in groups of rows, plus diag(``curvature``), is I.

    No direction is stretched by more than 1 / ``floor``, once each coordinate has been scaled.
    """
    root, rows, centre = np.zeros((0, curvature.size)), 0, None
    for group in slopes:
        centre = group.mean(axis=0) if centre is None else centre
        root, rows = np.linalg.qr(np.concatenate([root, _centred(group, centre)]), "r"), rows + len(group)
    stacked = np.concatenate([root / math.sqrt(rows), np.diag(np.sqrt(curvature))])
    scale = np.linalg.norm(stacked, axis=0)
    scale[scale == 0] = 1.0
    _, values, directions = np.linalg.svd(stacked / scale, full_matrices=False)
    known = np.maximum(values, floor) > _SINGULAR
    axes = directions[known].T / np.maximum(values[known], floor) / scale[:, None]
    return Frame(axes, np.linalg.norm(directions[~known], axis=0) > 1e-4)


def _centred(slopes: Floats, centre: Floats) -> Floats:
    """A column that is constant but for rounding becomes zero."""
    centred = slopes - centre
    return centred * (np.abs(centred).max(axis=0) > 1e-12 * np.abs(slopes).max(axis=0))


def scales(slopes: Floats, curvature: Floats) -> Floats:
    """The diagonal counterpart of `whitening`."""
    spread = np.sqrt(np.mean(_centred(slopes, slopes.mean(axis=0)) ** 2, axis=0) + curvature)
    return 1 / np.where(spread > 0, spread, 1.0)


@cached
@numba.njit(nogil=True, fastmath={"contract", "reassoc"})
def add_squares(x: Any, means: Any, precisions: Any, weight: float, gradient: Any) -> float:
    """``weight`` × Σ precision (x - mean)² / 2. Its gradient is added to ``gradient`` in the same pass."""
    total, scale = 0.0, gradient.dtype.type(weight)
    for j in range(x.size):
        slope = scale * precisions[j] * (x[j] - means[j])
        gradient[j] += slope
        total += slope * (x[j] - means[j])
    return total / 2


def lbfgs(
    loss: Loss,
    start: Floats,
    axes: Any,
    steps: int,
    history: list[float],
    reach: float | None = None,
    gtol: float = 1e-8,
    seen: Callable[[Floats], object] | None = None,
) -> tuple[Floats, Floats]:
    """The lowest point found, and its z, each element of which stays within ``reach``.

    Each step's point is ``seen``.
    """
    first, size = loss(start)[0], axes.shape[1]
    if not size or not math.isfinite(first):
        return start, np.zeros(size)

    def in_frame(z: Floats) -> tuple[float, Floats]:
        limits.check()
        value, gradient = loss(start + axes @ z)
        if abs(value) < 1e150 and np.all(np.abs(gradient := axes.T @ gradient) < 1e150):
            return value, gradient
        # The line search can back off from a wall, but not from an infinity.
        return first + abs(first) + 1, np.zeros(size)

    def record(intermediate_result: Any) -> None:
        history.append(float(intermediate_result.fun))
        progress.advance(1)
        if seen:
            seen(start + axes @ intermediate_result.x)

    most = {"maxiter": steps, "maxfun": 4 * steps + 50, "maxcor": 30, "maxls": 50}
    options = most | {"ftol": 1e-15, "gtol": gtol}
    bounds = None if reach is None else [(-reach, reach)] * size
    z = minimize(
        in_frame, np.zeros(size), jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options
    ).x
    return start + axes @ z, z


@kernel
def _adam_step(
    state: Floats, gradient: Any, scales: Floats, start: Floats, point: Floats, tuning: tuple[float, ...]
) -> None:
    """One pass over z, its momentum and energy, and the sums of z, the gradient and its square."""
    z, momentum, energy, path, total, squares = state[0], state[1], state[2], state[3], state[4], state[5]
    real, wild, (rate, forgetting, epsilon) = z.dtype.type, 0, tuning
    step, tiny, huge = real(rate), real(epsilon), np.sqrt(np.finfo(z.dtype).max) / real(1e4)
    fading, decay = real(1 - _MOMENTUM), real(forgetting)
    for j in range(z.size):
        wild += not abs(scales[j] * gradient[j]) < huge
    if wild:  # the last step crossed a wall
        z += step * momentum / (np.sqrt(energy) + tiny)
        momentum /= -2
        path += z
        total += scales * gradient
        squares += (scales * gradient) ** 2
        point[:] = start + scales * z
        return
    for first in range(0, z.size, 512):  # short loops over few arrays each, which vectorise, on data in cache
        for j in range(np.uint64(first), np.uint64(min(first + 512, z.size))):
            slope = scales[j] * gradient[j]
            total[j] += slope
            squares[j] += slope**2
        for j in range(np.uint64(first), np.uint64(min(first + 512, z.size))):
            slope = scales[j] * gradient[j]
            momentum[j] += fading * (slope - momentum[j])
            energy[j] += decay * (slope**2 - energy[j])
        for j in range(np.uint64(first), np.uint64(min(first + 512, z.size))):
            z[j] -= step * momentum[j] / (np.sqrt(energy[j]) + tiny)
        for j in range(np.uint64(first), np.uint64(min(first + 512, z.size))):
            path[j] += z[j]
            point[j] = start[j] + scales[j] * z[j]


class Adam:
    """Kingma and Ba's steps on z, in the precision of ``start``; ``point`` is ``start`` + ``scales`` × z."""

    def __init__(self, start: Floats, scales: Floats, memory: float = _MEMORY, epsilon: float = 0.0) -> None:
        self.point, self.state, self.taken = start.copy(), np.zeros((6, start.size), start.dtype), 0
        self._frame, self._memory = (scales.astype(start.dtype), start), memory
        self._epsilon = max(epsilon, float(np.finfo(start.dtype).tiny))

    def step(self, gradient: Floats, rate: float) -> None:
        self.taken += 1
        tuning = float(rate), max(1 - self._memory, 1 / self.taken), self._epsilon
        _adam_step(self.state, gradient, *self._frame, self.point, tuning)


def adam(
    loss: Loss,
    start: Floats,
    axes: Any,
    rate: float,
    window: int,
    steps: int,
    history: list[float],
    falls: bool,
    seen: Callable[[Floats], object] | None = None,
) -> tuple[Floats, bool]:
    """The mean of the last window's points, and whether every stage settled within ``steps``.

    A stage has settled when, over a window, the mean gradient cannot be told from zero and, for a loss that
    ``falls`` as the fit improves, the mean loss is no lower than in the window before. The rate then drops.
    With `Diagonal` axes it works in the precision of ``start``. The last point of each window is ``seen``.
    """
    size, diagonal = axes.shape[1], isinstance(axes, Diagonal)
    # The kernel applies diagonal axes itself; with others, its point is z.
    optimiser = Adam(start, axes.scales) if diagonal else Adam(np.zeros(size), np.ones(size))
    state, point, mean, before = optimiser.state, optimiser.point, np.zeros(size), np.array([math.inf, 0.0])
    for share, windows in _STAGES:
        settled = False
        while not settled:
            if not (length := min(window * windows, steps - optimiser.taken)):
                return start + axes @ mean, False
            state[3:] = 0.0
            try:
                for _ in range(length):
                    limits.check()
                    value, gradient = loss(point if diagonal else start + axes @ point)
                    optimiser.step(gradient if diagonal else axes.T @ gradient, rate * share)
                    history.append(value)
                    if optimiser.taken % 10 == 0:
                        progress.advance(10)
            finally:
                if seen and optimiser.taken:
                    seen(point.copy() if diagonal else start + axes @ point)
            mean, total, squares = state[3].astype(float) / length, *state[4:].astype(float)
            losses = np.array(history[-length:])
            now = np.array([losses.mean(), np.diff(losses, prepend=losses[0]).std() / math.sqrt(2 * length)])
            falling = falls and before[0] - now[0] > 2 * math.hypot(before[1], now[1]) + 1e-4
            drift = np.mean(total**2 / (squares + 1e-300))
            settled, before = bool(length == window * windows and drift < _DRIFT and not falling), now
    return start + axes @ mean, True
