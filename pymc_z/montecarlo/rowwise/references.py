"""A Student-t mixture for each of many rows, fitted to all their particles at once.

Particles are shaped (rows, dim, particles), and their weights (rows, particles).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_z.montecarlo.references.mixture import log_t_constant
from pymc_z.montecarlo.rowwise.weights import resampled
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Flags, Floats

DOF = 12  # of a fitted mixture's components
_EM_ROUNDS = 5


@dataclass(frozen=True, eq=False)
class Shapes:
    """For each row, the centre and scale matrix of a `Component`. With no basis it is diagonal."""

    centre: Floats
    scale: Floats
    stretch: Floats | None = None
    basis: Floats | None = None

    def of(self, rows: Any) -> Shapes:
        return replace(self, **{name: part[rows] for name, part in vars(self).items() if part is not None})

    def widened(self, factor: float) -> Shapes:
        return replace(self, scale=factor * self.scale)

    @property
    def _axes(self) -> tuple[Floats, Floats]:
        if self.stretch is None or self.basis is None:
            return np.ones_like(self.scale), np.eye(self.scale.shape[-1])
        return self.stretch, self.basis

    @property
    def colouring(self) -> Floats:
        """A, where the scale matrix is A Aᵀ."""
        return self.scale[..., :, None] * self._axes[1].mT * self._axes[0][..., None, :]

    @property
    def whitening(self) -> Floats:
        """The inverse of A."""
        return self._axes[1] / self._axes[0][..., :, None] / self.scale[..., None, :]

    @property
    def log_volume(self) -> Floats:
        return np.log(self.scale * self._axes[0]).sum(axis=-1)


Components = Sequence[tuple[float | Floats, int, Shapes]]
"""For each: its weight, in all rows or in each; its degrees of freedom; and its shapes."""


def packed(components: Components) -> Floats:
    """For each row, what `Mixture.packed` holds."""
    (rows, dim), count = components[0][2].centre.shape, len(components)
    scalars, stretch = np.zeros((rows, 3, count)), np.ones((rows, count, dim))
    basis = np.zeros((rows, count, dim, dim))
    for k, (weight, dof, shapes) in enumerate(components):
        if shapes.basis is not None and dim > 1:
            scalars[:, 2, k], stretch[:, k], basis[:, k] = dim, shapes.stretch, shapes.basis
        scalars[:, 0, k] = np.log(weight) + log_t_constant(dof, dim) - shapes.log_volume
        scalars[:, 1, k] = dof
    centre = np.stack([shapes.centre for _, _, shapes in components], axis=1)
    scale = np.stack([shapes.scale for _, _, shapes in components], axis=1)
    pieces = np.tile([count, dim, dim], (rows, 1)), scalars, centre, scale, stretch, basis
    return np.concatenate([piece.reshape(rows, -1) for piece in pieces], axis=1, dtype=float)


def _from_covariance(centre: Floats, covariance: Floats, draws: float | Floats = np.inf) -> Shapes:
    """From few ``draws``, the correlations are shrunk and the scales widened."""
    dim, scale = centre.shape[-1], np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    scale, doubt = np.maximum(scale, 1e-14 * np.abs(centre) + 1e-100), np.asarray(dim / (draws + dim))
    correlation = covariance / scale[..., :, None] / scale[..., None, :] * (1 - doubt[..., None, None] ** 2)
    correlation[..., *np.diag_indices(dim)] = 1.0
    variances, directions = np.linalg.eigh(correlation)
    stretch = np.sqrt(np.maximum(variances, 1e-14))
    return Shapes(centre, scale * (1 + doubt[..., None]), stretch, directions.mT)


def _centred(x: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean, and the offsets from it times the roots of the weights."""
    x = np.where(np.abs(x) < 1e100, x, 0.0)
    mean = x @ weights[..., :, None]
    return mean[..., 0], (x - mean) * np.sqrt(weights)[..., None, :]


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
    colour, u = rough.colouring, rough.whitening @ offsets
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


def _first_division(x: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Each particle goes to the nearest of ``count`` k-means++ seeds: shares, (rows, count, particles)."""
    z, rows = (x - x.mean(axis=2, keepdims=True)) / (x.std(axis=2, keepdims=True) + 1e-300), np.arange(len(x))
    distances, nearest = np.empty((len(x), count, x.shape[2])), np.ones((len(x), x.shape[2]))
    for k in range(count):
        seeds = z[rows, :, resampled(nearest + 1e-300, 1, rng)[:, 0]]
        distances[:, k] = np.sum((z - seeds[:, :, None]) ** 2, axis=1)
        nearest = np.minimum(nearest, distances[:, k]) if k else distances[:, k]
    return (distances.argmin(axis=1)[:, None] == np.arange(count)[:, None]).astype(float)


def _fitted(x: Floats, shares: Floats) -> tuple[Floats, Shapes, Shapes]:
    """Weights, (rows, count); shapes with those two leading axes; and their mean shape in each row."""
    sizes = shares.sum(axis=2)
    # A component that has too few particles of its own takes the shape of them all.
    shares = np.where(sizes[..., None] < 2.5, 1.0, shares)
    centre, offsets = _centred(x[:, None], shares / shares.sum(axis=2, keepdims=True))
    covariance, weights = offsets @ offsets.mT, (sizes + 0.1) / (sizes + 0.1).sum(axis=1, keepdims=True)
    within = np.einsum("rk,rkij->rij", sizes / x.shape[2], covariance)
    return weights, _from_covariance(centre, covariance, sizes), _from_covariance(centre[:, 0], within)


def by_mixture(
    x: Floats, count: int, trained: Flags, rng: np.random.Generator
) -> tuple[Floats, tuple[Floats, Shapes, Shapes]]:
    """By EM on the ``trained`` particles: the mean log density of the others, and `_fitted` to them all."""
    x, dim = np.where(np.abs(x) < 1e100, x, 0.0), x.shape[1]
    shares = _first_division(x, count, rng)
    for _ in range(_EM_ROUNDS if count > 1 else 1):
        weights, shapes, _ = _fitted(x[..., trained], shares[..., trained])
        u = shapes.whitening @ (x[:, None] - shapes.centre[..., None])
        tails = (DOF + dim) / 2 * np.log1p(np.einsum("rkjn,rkjn->rkn", u, u) / DOF)
        joint = np.maximum((np.log(weights) - shapes.log_volume)[..., None] - tails, -1e100)
        log_q = log_sum(joint, axis=1)
        shares = np.exp(joint - log_q[:, None])
    return log_q[:, ~trained].mean(axis=1), _fitted(x, shares)
