"""Minimise a loss in whitened coordinates: by L-BFGS if it is deterministic, by Adam if it is not."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize

from pymc_z import progress
from pymc_z.numerics.arrays import Flags, Floats

Loss = Callable[[Floats], tuple[float, Floats]]

_SINGULAR = 1e-8
_STAGES = ((1.0, 1), (1 / 3, 1), (1 / 9, 2))  # the share of the first rate, and the window's length
_DRIFT = 2.0
_MOMENTUM, _MEMORY = 0.9, 0.995


@dataclass(frozen=True, eq=False)
class Frame:
    """θ = θ₀ + ``axes`` @ z. ``axes`` may be sparse, and leaves out the directions of ``unknown``."""

    axes: Any
    unknown: Flags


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


def lbfgs(
    loss: Loss, start: Floats, axes: Any, steps: int, history: list[float], reach: float | None = None
) -> tuple[Floats, Floats]:
    """The lowest point found, and its z, each element of which stays within ``reach``."""
    first, size = loss(start)[0], axes.shape[1]
    if not size or not math.isfinite(first):
        return start, np.zeros(size)

    def in_frame(z: Floats) -> tuple[float, Floats]:
        value, gradient = loss(start + axes @ z)
        if abs(value) < 1e150 and np.all(np.abs(gradient := axes.T @ gradient) < 1e150):
            return value, gradient
        # The line search can back off from a wall, but not from an infinity.
        return first + abs(first) + 1, np.zeros(size)

    def record(intermediate_result: Any) -> None:
        history.append(float(intermediate_result.fun))
        progress.advance(1)

    options = {
        "maxiter": steps,
        "maxfun": 4 * steps + 50,
        "ftol": 1e-15,
        "gtol": 1e-8,
        "maxcor": 30,
        "maxls": 50,
    }
    bounds = None if reach is None else [(-reach, reach)] * size
    z = minimize(
        in_frame, np.zeros(size), jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options
    ).x
    return start + axes @ z, z


def adam(
    loss: Loss,
    start: Floats,
    axes: Any,
    rate: float,
    window: int,
    steps: int,
    history: list[float],
    falls: bool,
) -> tuple[Floats, bool]:
    """The mean of the last window's points, and whether every stage settled within ``steps``.

    A stage has settled when, over a window, the mean gradient cannot be told from zero and, for a loss that
    ``falls`` as the fit improves, the mean loss is no lower than in the window before. The rate then drops.
    """
    z, momentum, energy = np.zeros((3, axes.shape[1]))
    taken, mean, before = 0, z.copy(), np.array([math.inf, 0.0])
    for share, windows in _STAGES:
        settled = False
        while not settled:
            if not (length := min(window * windows, steps - taken)):
                return start + axes @ mean, False
            mean, total, squares = np.zeros((3, z.size))
            for _ in range(length):
                value, gradient = loss(start + axes @ z)
                gradient, taken = axes.T @ gradient, taken + 1
                if np.all(np.abs(gradient) < 1e150):
                    momentum += (1 - _MOMENTUM) * (gradient - momentum)
                    energy += max(1 - _MEMORY, 1 / taken) * (gradient**2 - energy)
                    z -= rate * share * momentum / (np.sqrt(energy) + 1e-300)
                else:  # the last step crossed a wall
                    z += rate * share * momentum / (np.sqrt(energy) + 1e-300)
                    momentum /= -2
                mean, total, squares = mean + z / length, total + gradient, squares + gradient**2
                history.append(value)
                progress.advance(1)
            losses = np.array(history[-length:])
            now = np.array([losses.mean(), np.diff(losses, prepend=losses[0]).std() / math.sqrt(2 * length)])
            falling = falls and before[0] - now[0] > 2 * math.hypot(before[1], now[1]) + 1e-4
            drift = np.mean(total**2 / (squares + 1e-300))
            settled, before = bool(length == window * windows and drift < _DRIFT and not falling), now
    return start + axes @ mean, True
