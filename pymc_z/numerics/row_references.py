"""A Student-t mixture for each of many rows, fitted to all their particles at once.

Particles are shaped (rows, dim, particles), and their weights (rows, particles).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.mixture import log_t_constant


@dataclass(frozen=True, eq=False)
class Shapes:
    """For each row, the centre and scale matrix of a `Component`. With no basis it is diagonal."""

    centre: Floats
    scale: Floats
    stretch: Floats | None = None
    basis: Floats | None = None

    def of(self, rows: slice | np.ndarray) -> Shapes:
        return Shapes(*(None if part is None else part[rows] for part in vars(self).values()))  # type: ignore[arg-type]

    def widened(self, factor: float) -> Shapes:
        return Shapes(self.centre, factor * self.scale, self.stretch, self.basis)


def packed(components: Sequence[tuple[float, int, Shapes]]) -> Floats:
    """For each row, what `Mixture.packed` holds for these (weight, degrees of freedom, shapes)."""
    (rows, dim), count = components[0][2].centre.shape, len(components)
    scalars, stretch = np.zeros((rows, 3, count)), np.ones((rows, count, dim))
    basis = np.zeros((rows, count, dim, dim))
    for k, (weight, dof, shapes) in enumerate(components):
        if shapes.basis is not None and dim > 1:
            scalars[:, 2, k], stretch[:, k], basis[:, k] = dim, shapes.stretch, shapes.basis
        log_volume = np.log(shapes.scale * stretch[:, k]).sum(axis=1)
        scalars[:, 0, k], scalars[:, 1, k] = np.log(weight) + log_t_constant(dof, dim) - log_volume, dof
    centre = np.stack([shapes.centre for _, _, shapes in components], axis=1)
    scale = np.stack([shapes.scale for _, _, shapes in components], axis=1)
    pieces = np.tile([count, dim, dim], (rows, 1)), scalars, centre, scale, stretch, basis
    return np.concatenate([piece.reshape(rows, -1) for piece in pieces], axis=1, dtype=float)


def _from_covariance(centre: Floats, covariance: Floats) -> Shapes:
    scale = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    scale = np.maximum(scale, 1e-14 * np.abs(centre) + 1e-100)
    correlation = covariance / scale[:, :, None] / scale[:, None, :]
    correlation[:, *np.diag_indices(centre.shape[1])] = 1.0
    variances, directions = np.linalg.eigh(correlation)
    return Shapes(centre, scale, np.sqrt(np.maximum(variances, 1e-14)), directions.mT)


def _centred(x: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean, and the offsets from it times the roots of the weights."""
    x = np.where(np.abs(x) < 1e100, x, 0.0)
    mean = x @ weights[:, :, None]
    return mean[..., 0], (x - mean) * np.sqrt(weights)[:, None]


def by_moments(x: Floats, weights: Floats) -> Shapes:
    centre, offsets = _centred(x, weights)
    return _from_covariance(centre, offsets @ offsets.mT)


def by_gradients(x: Floats, gradients: Floats, weights: Floats) -> Shapes:
    """As `by_moments`, with far less noise where the density is close to a normal.

    By Stein's identity, the regression of the gradient on x has slope -Σ⁻¹ and crosses zero at the mean. It
    is exact for a normal, and is used where it fits well and roughly agrees with the moments.
    """
    (centre, offsets), (pull, pulls) = _centred(x, weights), _centred(gradients, weights)
    covariance, dim = offsets @ offsets.mT, x.shape[1]
    rough = _from_covariance(centre, covariance)
    assert rough.basis is not None
    assert rough.stretch is not None
    colour = rough.scale[:, :, None] * rough.basis.mT * rough.stretch[:, None, :]
    u = rough.basis / rough.stretch[:, :, None] / rough.scale[:, None, :] @ offsets
    g = np.clip(colour.mT @ pulls, -1e50, 1e50)
    slope = -(g @ u.mT + u @ g.mT) / 2
    precisions, directions = np.linalg.eigh(slope)
    inverse = directions / np.clip(precisions, 0.25, 4.0)[:, None, :] @ directions.mT
    shift = inverse @ np.clip(colour.mT @ pull[..., None], -1e50, 1e50)
    misfit = np.sum((g + slope @ u) ** 2, axis=(1, 2)) / dim
    agrees = (precisions[:, 0] > 0.25) & (precisions[:, -1] < 4) & (np.mean(shift**2, axis=(1, 2)) < 0.25)
    sound = agrees & (misfit < 0.5)
    centre[sound] += (colour @ shift)[sound, :, 0]
    covariance[sound] = (colour @ inverse @ colour.mT)[sound]
    return _from_covariance(centre, covariance)


def flattened(log_weights: Floats, size: float) -> Floats:
    """Weights that sum to 1, raised to a power low enough to give each row this effective size if it can."""
    alive = np.isfinite(log_weights)
    relative = np.where(alive, log_weights, -1e300)
    relative = relative - relative.max(axis=1, keepdims=True)
    weights, rough = np.exp(relative), np.arange(len(relative))
    for power in 0.5 ** np.arange(1, 40):
        rough = rough[weights[rough].sum(axis=1) ** 2 < size * np.sum(weights[rough] ** 2, axis=1)]
        if not rough.size:
            break
        weights[rough] = np.exp(power * relative[rough])
    return weights / weights.sum(axis=1, keepdims=True)
