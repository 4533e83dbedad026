"""Mixtures of multivariate Student-t distributions: references to anneal from, and metrics to move in.

A component's scale matrix is A Aᵀ with A = diag(scale) (I + Σⱼ (stretchⱼ - 1) uⱼ uⱼᵀ) for orthonormal uⱼ,
so that a density costs dim × rank operations, not dim².
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from pymc_z.runtime.arrays import Floats, apart, c_callback, exp, kernel, log, scratch, view
from pymc_z.runtime.batched import NO_FUNCTION, Batched, Handle
from pymc_z.runtime.locking import cached_property

_MOVE_OPERATIONS = 32  # for each coordinate and component


class Reference(Batched):
    """A normalised density that can be drawn from."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """Independent draws, (count, dim)."""


def move_operations(reference: Reference) -> float:
    """What a move adds to each evaluation of the target. A flow's or a user's reference has no count."""
    components = len(reference.components) if isinstance(reference, Mixture) else math.inf
    return _MOVE_OPERATIONS * reference.inputs * components


def move_cost(reference: Reference) -> float:
    """As `move_operations`, with a typical figure where there is no count."""
    return move_operations(reference) if isinstance(reference, Mixture) else reference.cost


@dataclass(frozen=True, eq=False)
class Component:
    weight: float
    dof: float
    centre: Floats
    scale: Floats
    stretch: Floats = field(default_factory=lambda: np.zeros(0))
    basis: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    def _stretched(self, z: Floats, stretch: Floats) -> Floats:
        if not stretch.size:
            return z
        change = np.matmul(z @ self.basis.T, self.basis * (stretch - 1)[:, None], out=np.empty_like(z))
        return np.add(z, change, out=change)

    def whiten(self, x: Floats) -> Floats:
        return self._stretched((x - self.centre) / self.scale, 1 / self.stretch)

    def whiten_slope(self, gradient: Floats) -> Floats:
        return self._stretched(gradient * self.scale, self.stretch)

    def colour(self, z: Floats) -> Floats:
        return self.centre + self.scale * self._stretched(z, self.stretch)

    def squared_distance(self, x: Floats) -> Floats:
        z = self.whiten(x)
        return np.minimum(np.einsum("ij,ij->i", z, z), 1e200)

    @property
    def log_volume(self) -> float:
        """log det A."""
        return float(np.log(self.scale).sum() + np.log(self.stretch).sum())

    @property
    def log_peak(self) -> float:
        """The log density at the centre, weight included."""
        return math.log(self.weight) + log_t_constant(self.dof, self.centre.size) - self.log_volume

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        z = rng.standard_normal((count, self.centre.size))
        z *= np.sqrt(self.dof / rng.chisquare(self.dof, (count, 1)))
        return self.colour(z)


def log_t_constant(dof: float, dim: int) -> float:
    return math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2) - dim / 2 * math.log(dof * math.pi)


class Mixture(Reference):
    def __init__(self, components: Sequence[Component]) -> None:
        total = sum(c.weight for c in components)
        self.components = [replace(c, weight=c.weight / total) for c in components]
        self.inputs = self.outputs = components[0].centre.size
        self.operations = 4 * self.inputs * sum(8 + c.stretch.size for c in components)

    def with_share(self, share: float) -> list[Component]:
        """The components, with weights that sum to ``share``."""
        return [replace(c, weight=c.weight * share) for c in self.components]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        if len(self.components) == 1:
            return self.components[0].draw(count, rng)
        labels = rng.choice(len(self.components), count, p=[c.weight for c in self.components])
        x = np.empty((count, self.inputs))
        for k, component in enumerate(self.components):
            x[labels == k] = component.draw(int(np.sum(labels == k)), rng)
        return x

    def parts(self, rows: int, rank: int) -> Parts:
        """As arrays with room for so many components and directions. A spare direction has no stretch."""
        shapes = (), (), (), (self.inputs,), (self.inputs,), (rank,), (rank, self.inputs)
        out = Parts(*(np.ones((rows, *shape)) for shape in shapes))
        out.basis[:] = 0.0
        for k, c in enumerate(self.components):
            out.log_peak[k], out.dof[k], out.rank[k] = c.log_peak, c.dof, c.stretch.size
            out.centre[k], out.scale[k] = c.centre, c.scale
            if own := c.stretch.size:
                out.stretch[k, :own], out.basis[k, :own] = c.stretch, c.basis
        return out

    @cached_property
    def packed(self) -> Floats:
        """One flat array, for `unpack` to read inside a kernel."""
        rows, rank = len(self.components), max(c.stretch.size for c in self.components)
        return np.concatenate([[rows, self.inputs, rank], *map(np.ravel, self.parts(rows, rank))])

    @contextmanager
    def opened(self) -> Iterator[Handle]:
        yield NO_FUNCTION._replace(address=_entry_point().address, data=self.packed)


class Parts(NamedTuple):
    log_peak: Floats
    dof: Floats
    rank: Floats
    centre: Floats
    scale: Floats
    stretch: Floats
    basis: Floats


NO_PARTS = Parts(*(np.zeros((0,) * ndim) for ndim in (1, 1, 1, 2, 2, 2, 3)))


@kernel
def unpack(packed: Any) -> Parts:
    """Views of `Mixture.packed`, or of a pointer to it, which the caller must keep alive."""
    k, dim, rank = np.int64(packed[0]), np.int64(packed[1]), np.int64(packed[2])
    a = 3 + 3 * k
    b, c = a + k * dim, a + 2 * k * dim
    return Parts(
        view(packed, 3, (k,)),
        view(packed, 3 + k, (k,)),
        view(packed, 3 + 2 * k, (k,)),
        view(packed, a, (k, dim)),
        view(packed, b, (k, dim)),
        view(packed, c, (k, rank)),
        view(packed, c + k * rank, (k, rank, dim)),
    )


@apart
def project(direction: Floats, z: Floats, out: Floats) -> None:
    """``out = direction @ z``, four rows at a time to spare loads and stores."""
    dim, n = z.shape
    for i in range(n):
        out[i] = 0.0
    for j in range(dim // 4):
        a, b, c, d = direction[4 * j], direction[4 * j + 1], direction[4 * j + 2], direction[4 * j + 3]
        for i in range(n):
            out[i] += a * z[4 * j, i] + b * z[4 * j + 1, i] + c * z[4 * j + 2, i] + d * z[4 * j + 3, i]
    for j in range(dim - dim % 4, dim):
        a = direction[j]
        for i in range(n):
            out[i] += a * z[j, i]


@apart
def add_outer(z: Floats, direction: Floats, amount: Floats) -> None:
    for j in range(z.shape[0]):
        a = direction[j]
        for i in range(z.shape[1]):
            z[j, i] += a * amount[i]


@apart
def component_density(parts: Parts, k: int, x: Floats, value: Floats, gradient: Floats) -> None:
    """The log density of component ``k``, weight included, and its gradient."""
    dim, n = x.shape
    distance, along = scratch((n,)), scratch((n,))
    for i in range(n):
        distance[i] = 0.0
    for j in range(dim):
        centre, inverse = parts.centre[k, j], 1.0 / parts.scale[k, j]
        for i in range(n):
            z = (x[j, i] - centre) * inverse
            gradient[j, i] = z
            distance[i] += z * z
    for r in range(np.int64(parts.rank[k])):
        project(parts.basis[k, r], gradient, along)
        excess = 1.0 / (parts.stretch[k, r] * parts.stretch[k, r]) - 1.0
        for i in range(n):
            distance[i] += excess * along[i] * along[i]
            along[i] *= excess
        add_outer(gradient, parts.basis[k, r], along)
    dof, log_peak = parts.dof[k], parts.log_peak[k]
    for i in range(n):
        value[i] = log_peak - 0.5 * (dof + dim) * log(1.0 + distance[i] / dof)
        along[i] = -(dof + dim) / (dof + distance[i])
    for j in range(dim):
        inverse = 1.0 / parts.scale[k, j]
        for i in range(n):
            gradient[j, i] *= along[i] * inverse


def _entry(x_at: Any, value_at: Any, gradient_at: Any, n: int, work: Any, data: Any) -> None:
    parts = unpack(data)
    shape = dim, n = parts.scale.shape[1], n
    x, value, gradient = view(x_at, 0, shape), view(value_at, 0, (n,)), view(gradient_at, 0, shape)
    first: Any = np.int64(0)  # a literal 0 would be compiled apart
    component_density(parts, first, x, value, gradient)
    own_value, own_gradient, share = scratch((n,)), scratch(shape), scratch((n,))
    for k in range(1, parts.dof.size):
        component_density(parts, k, x, own_value, own_gradient)
        for i in range(n):
            gap = own_value[i] - value[i]
            lesser = exp(-abs(gap))
            share[i] = (1.0 if gap > 0 else lesser) / (1.0 + lesser)
            value[i] = (own_value[i] if gap > 0 else value[i]) + log(1.0 + lesser)
        for j in range(dim):
            for i in range(n):
                gradient[j, i] += share[i] * (own_gradient[j, i] - gradient[j, i])


@cache
def _entry_point() -> Any:
    doubles = numba.types.CPointer(numba.float64)
    return c_callback(_entry, *[doubles] * 3, numba.int64, doubles, doubles)
