"""Probe a density along straight lines: for its extent, and for signs that its integral is infinite."""

import numpy as np

from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.batched import Batched

_RADII: Floats = np.geomspace(2.0**-40, 2.0**40, 81)
_FEWEST_DOUBLINGS = 8


def _along(density: Batched, origin: Floats, direction: Floats, radii: Floats) -> Floats:
    return density(origin + radii[:, None] * direction)[0]


def extents(density: Batched, origin: Floats, coordinates: Flags) -> Floats:
    """How far along each of these coordinates the mass on that line reaches; 1 where nothing shows."""
    reach = np.ones(origin.size)
    offsets = np.concatenate([-_RADII, _RADII])
    for j in np.flatnonzero(coordinates):
        heights = _along(density, origin, np.eye(1, origin.size, j)[0], offsets)
        masses = np.where(heights < np.inf, heights, -np.inf) + np.log(np.abs(offsets))
        if np.isfinite(masses).any():
            farthest = np.abs(offsets)[masses >= masses.max() - 2].max()
            reach[j] = farthest if farthest < _RADII[-1] else 1.0
    return reach[coordinates]


def flattest_direction(density: Batched, x: Floats, scale: Floats) -> Floats:
    """The direction, in units of ``scale``, most nearly at right angles to the gradient at each of ``x``.

    Only the gradients' differences count. A density that ignores a common shift of its variables, or whose
    logarithm is linear in it, gives that shift here, to rounding error.
    """
    free, direction = scale > 0, np.zeros(scale.size)
    slopes = (density(x)[1] * scale)[:, free]
    slopes = slopes[np.isfinite(slopes).all(axis=1)]
    if len(slopes) > free.sum() + 1:
        slopes = slopes - slopes[np.abs(slopes).max(axis=1).argmin()]
        slopes /= np.abs(slopes).max(axis=1, keepdims=True) + 1e-300
        direction[free] = np.linalg.svd(slopes, full_matrices=False)[2][-1]
    return direction


def is_pole(density: Batched, point: Floats, direction: Floats, dimensions: int) -> bool:
    """Whether the mass between radius r and 2r, in so many dimensions, fails to shrink as r falls to 10⁻⁸."""
    radii = np.geomspace(1e-3, 1e-8, 11)
    with np.errstate(invalid="ignore"):
        masses = _along(density, point, direction, radii) + dimensions * np.log(radii)
        return bool(np.all(np.diff(masses) > -0.02) and np.isfinite(masses[0]) and np.ptp(masses) < 100)


def escapes(density: Batched, origin: Floats, direction: Floats, dimensions: int) -> bool:
    """Whether the mass between radius r and 2r, in so many dimensions, fails to shrink as r grows to 10¹²."""
    radii = _RADII[_RADII >= 1]
    with np.errstate(invalid="ignore"):
        masses = _along(density, origin, direction, radii) + dimensions * np.log(radii)
        overflow = np.flatnonzero(masses == np.inf)
        if overflow.size and overflow[0] > 2:
            masses = masses[: overflow[0]]
        # Along a flat direction of a quadratic, large terms cancel, and their rounding soon drowns the rest.
        nudged = [_along(density, origin, direction, radii * (1 + k * 1e-13)) for k in range(4)]
        drowned = np.flatnonzero(np.ptp(nudged, axis=0) > 0.01 + 1e-6 * np.abs(nudged[0] - nudged[0][0]))
        if drowned.size and drowned[0] > _FEWEST_DOUBLINGS:
            masses = masses[: drowned[0]]
        later = masses[masses.size // 2 :]
        # The first test keeps rounding noise, far beyond where the mass has ended, from counting.
        return bool(np.all(masses > masses[0] - 30) and np.all(later > later[0] - 0.1))
