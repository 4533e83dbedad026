"""Integrate one density over many subspaces at once, each by importance sampling around its own peak.

A subspace is a point, and the coordinates that are free to leave it. Arrays have a row for each subspace,
and all the rows of a batch have the same number k of free coordinates.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_z.montecarlo.mode_search.ascent import InPython, climb
from pymc_z.montecarlo.references.mixture import log_t_constant
from pymc_z.montecarlo.rowwise.weights import flattened
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Batched

_MOST_REFRAMINGS = 6
_CURVATURES = 1e-2, 1e6  # in the last frame: the least and the most that one reframing believes
_SETTLED = math.log(4)  # a frame in which every curvature is within this factor of 1 needs no second look
_SMALLEST_RISE = 1e-3
_WIDE_SHARE, _WIDE_DOF, _WIDE_SCALE = 0.1, 3.0, 1.3


@dataclass(frozen=True, eq=False)
class Frames:
    """x = ``centre`` + z @ ``axes``, shaped (rows, dim) and (rows, k, dim). ``log_volume`` is log |dx/dz|."""

    centre: Floats
    axes: Floats
    log_volume: Floats

    @classmethod
    def of(cls, points: Floats, free: Flags, precision: Floats) -> "Frames":
        """Those of a normal with this ``precision``, given the coordinates that are not ``free``."""
        places = np.nonzero(free)[1].reshape(len(free), -1)
        unit = cls(points, np.eye(points.shape[1])[places], np.zeros(len(points)))
        return unit.rescaled(np.linalg.inv(np.linalg.cholesky(precision[places[..., None], places[:, None]])))

    @property
    def shape(self) -> tuple[int, int]:
        return self.axes.shape[0], self.axes.shape[1]

    def __getitem__(self, rows: Integers) -> "Frames":
        return Frames(self.centre[rows], self.axes[rows], self.log_volume[rows])

    def __setitem__(self, rows: Integers, new: "Frames") -> None:
        self.centre[rows], self.axes[rows], self.log_volume[rows] = new.centre, new.axes, new.log_volume

    def at(self, z: Floats) -> Floats:
        """From (rows, n, k) to (rows, n, dim)."""
        x = z @ self.axes
        x += self.centre[:, None]
        return x

    def moved(self, z: Floats) -> "Frames":
        return Frames(self.at(z[:, None])[:, 0], self.axes, self.log_volume)

    def rescaled(self, root: Floats) -> "Frames":
        return Frames(self.centre, root @ self.axes, self.log_volume + np.linalg.slogdet(root)[1])


def _evaluated(density: Batched, frames: Frames, z: Floats) -> tuple[Floats, Floats]:
    """The log density, (rows, n), and its gradient in z, (rows, n, k)."""
    values, gradients = density(frames.at(z).reshape(-1, density.inputs))
    slopes = gradients.reshape(*z.shape[:2], -1) @ frames.axes[..., : density.outputs].mT
    return values.reshape(z.shape[:2]), slopes


def _in_frames(density: Batched, frames: Frames, x: Floats) -> tuple[Floats, Floats]:
    """The density as `climb` takes it: of z, with the number of its row as a last coordinate."""
    values, slopes = _evaluated(density, frames[x[:, -1].astype(int)], x[:, None, :-1])
    return values[:, 0], np.column_stack([slopes[:, 0], np.zeros(len(x))])


@np.errstate(all="ignore")
def at_peaks(density: Batched, start: Frames) -> Frames:
    """Laplace's approximation in each subspace. ``density`` has a gradient in its first coordinates.

    Curvature is measured over the frame's own width, so a kink at the peak does no harm.
    """
    (count, k), rows = start.shape, np.arange(start.shape[0])
    frames, steps = start[rows], np.concatenate([np.eye(k), -np.eye(k)]) / 2
    for _ in range(_MOST_REFRAMINGS if k else 0):
        own, count = frames[rows], rows.size
        origins = np.column_stack([np.zeros((count, k)), np.arange(count)]).astype(float)
        framed = InPython(partial(_in_frames, density, own))
        ends = climb(framed, origins, np.append(np.ones(k), 0.0), _SMALLEST_RISE)[0]
        own = own.moved(ends[:, :-1])
        slopes = _evaluated(density, own, np.broadcast_to(steps, (count, 2 * k, k)))[1]
        hessian = slopes[:, k:] - slopes[:, :k]
        # A frame that reaches out of the density's support is too wide.
        hessian[~np.isfinite(hessian).all(axis=(1, 2))] = 16 * np.eye(k)
        curvatures, directions = np.linalg.eigh((hessian + hessian.mT) / 2)
        curvatures = np.clip(np.abs(curvatures), *_CURVATURES)
        frames[rows] = own.rescaled(directions.mT / np.sqrt(curvatures)[..., None])
        if not (rows := rows[np.abs(np.log(curvatures)).max(axis=1) > _SETTLED]).size:
            break
    return frames


@np.errstate(all="ignore")
def weighted_draws(
    density: Batched, frames: Frames, count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """z, (rows, count, k), and log weights whose mean in each row is that subspace's integral.

    The proposal is a nearly normal Student-t, with a small share of a wide one to bound the weights.
    """
    rows, k = frames.shape
    parts = (1 - _WIDE_SHARE, 10.0 + 3 * k, 1.0), (_WIDE_SHARE, _WIDE_DOF, _WIDE_SCALE)
    _, dofs, scales = np.array(parts).T[:, (rng.random((rows, count)) < _WIDE_SHARE).astype(int)]
    z = rng.standard_normal((rows, count, k))
    z *= (scales * np.sqrt(dofs / rng.chisquare(dofs)))[..., None]
    distance = np.einsum("ijk,ijk->ij", z, z)
    log_q = [
        math.log(share / scale**k)
        + log_t_constant(dof, k)
        - (dof + k) / 2 * np.log1p(distance / dof / scale**2)
        for share, dof, scale in parts
    ]
    log_p = density.log_density(frames.at(z).reshape(-1, density.inputs)).reshape(rows, count)
    return z, log_p - np.logaddexp(*log_q) + frames.log_volume[:, None]


def adapted(density: Batched, frames: Frames, count: int, rng: np.random.Generator) -> Frames:
    """Moved towards the mean and the covariance of ``count`` weighted draws, as far as they are known."""
    k = frames.shape[1]
    z, log_weights = weighted_draws(density, frames, count, rng)
    weights = flattened(log_weights, count / 16)
    size = 1 / np.sum(weights**2, axis=1)[:, None, None]
    mean = weights[:, None] @ z
    z -= mean
    covariance = (z * weights[..., None]).mT @ z
    covariance = np.eye(k) + (covariance - np.eye(k)) * size / (size + 1 + k**2)
    return frames.moved(mean[:, 0]).rescaled(np.linalg.cholesky(covariance).mT)
