"""A Student-t mixture on the device. Its arrays are padded, so that few shapes need compiling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from pymc_z.montecarlo.references.mixture import Mixture


class Padded(NamedTuple):
    """The first ``size`` rows of the arrays are components."""

    size: Any
    arrays: Any


def padded(mixture: Mixture) -> Padded:
    size, rank = len(mixture.components), max(part.stretch.size for part in mixture.components)
    rows, rank = 16 if size <= 16 else -(-size // 128) * 128, min(mixture.inputs, 16 if rank <= 16 else 128)
    return jax.device_put(Padded(np.int64(size), mixture.parts(rows, rank)))


def _stretched(parts: Padded, k: Any, z: Any, power: int) -> Any:
    basis = parts.arrays.basis[k]
    return z + basis.T @ ((parts.arrays.stretch[k] ** power - 1)[:, None] * (basis @ z))


def _component(parts: Padded, k: Any, x: Any) -> tuple[Any, Any]:
    scale, dof = parts.arrays.scale[k][:, None], parts.arrays.dof[k]
    z = (x - parts.arrays.centre[k][:, None]) / scale
    pull = _stretched(parts, k, z, -2)
    distance = (z * pull).sum(axis=0)
    value = parts.arrays.log_peak[k] - (dof + len(x)) / 2 * jnp.log1p(distance / dof)
    return value, -(dof + len(x)) / (dof + distance) * pull / scale


def density(parts: Padded, x: Any) -> tuple[Any, Any]:
    """The log density at the columns of ``x``, and its gradient."""

    def add(k: Any, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
        (value, gradient), (own, slope) = so_far, _component(parts, k, x)
        return jnp.logaddexp(value, own), gradient + jax.nn.sigmoid(own - value) * (slope - gradient)

    return lax.fori_loop(0, parts.size, add, (jnp.full(x.shape[1], -jnp.inf), jnp.zeros_like(x)))


def _best(parts: Padded, x: Any, score: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """For each column, the component of highest ``score``, and the log of its responsibility."""

    def consider(k: Any, so_far: Any) -> Any:
        total, (top, label, own) = so_far
        value = _component(parts, k, x)[0]
        better = (mine := score(k, value)) > top
        chosen = jnp.where(better, mine, top), jnp.where(better, k, label), jnp.where(better, value, own)
        return jnp.logaddexp(total, value), chosen

    lowest = jnp.full(x.shape[1], -jnp.inf)
    start = lowest, (lowest, jnp.zeros(x.shape[1], jnp.int64), lowest)
    total, (_, labels, own) = lax.fori_loop(0, parts.size, consider, start)
    return labels, own - total


def drawn_labels(parts: Padded, x: Any, key: Any) -> tuple[Any, Any]:
    """A component drawn by its responsibility r, and log r."""
    return _best(parts, x, lambda k, value: value + random.gumbel(random.fold_in(key, k), value.shape))


def log_responsibility(parts: Padded, x: Any, labels: Any) -> Any:
    return _best(parts, x, lambda k, value: (labels == k).astype(value.dtype))[1]


def stretched_by_label(parts: Padded, labels: Any, v: Any) -> Any:
    return lax.fori_loop(0, parts.size, lambda k, v: jnp.where(labels == k, _stretched(parts, k, v, 1), v), v)
