"""The energies that have fast paths: each turns its parameters, as one flat vector, into a field."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from pymc_z.numerics.arrays import Floats, Integers, kernel
from pymc_z.numerics.discrete.bipartite import Bipartite
from pymc_z.numerics.discrete.field import Field, all_states
from pymc_z.numerics.discrete.pairwise import Graph, Pairwise
from pymc_z.numerics.weights import log_sum


class Structure(ABC):
    """Points ``x`` are (points, units), in the user's own values. Slopes are those of E in the parameters."""

    @abstractmethod
    def field(self, parameters: Floats) -> Field: ...

    @abstractmethod
    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        """Each point's energy, and the weighted sum of their slopes, in the precision of ``x``."""

    @abstractmethod
    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        """(points, parameters)."""

    @property
    @abstractmethod
    def enumerable(self) -> bool:
        """Whether `moments` is quick enough to call at every step of a fit."""

    @abstractmethod
    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        """log Z, and the mean slope under the model, by enumeration."""


@kernel
def edge_products(edges: Integers, a: Any, b: Any) -> Floats:
    """Σₚ a[i, p] b[j, p] for each edge (i, j)."""
    sums = np.empty(len(edges))
    for e in range(len(edges)):
        sums[e] = np.dot(a[edges[e, 0]], b[edges[e, 1]])
    return sums


@dataclass(frozen=True, eq=False)
class IsingStructure(Structure):
    """The parameters are h, then J for each edge. A unit is ``low`` (-1 or 0) or 1."""

    graph: Graph
    low: int

    def field(self, parameters: Floats) -> Pairwise:
        (h, J), low, step = np.split(parameters, [self.graph.size]), self.low, 1 - self.low
        fields = step * (h + low * self.graph.sums(J))
        return Pairwise(self.graph, fields, step**2 * J, float(low * h.sum() + low**2 * J.sum()))

    def local_fields(self, parameters: Floats, columns: Floats) -> Floats:
        """hᵢ + Σⱼ Jᵢⱼ sⱼ, for states shaped (units, points)."""
        size, (starts, neighbours, which) = self.graph.size, self.graph.adjacency
        matrix = sparse.csr_array((parameters[size:][which], neighbours, starts), shape=(size, size))
        return matrix @ columns + parameters[:size, None]

    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        columns, edges = np.ascontiguousarray(x.T, dtype=float), self.graph.edges
        field, scaled = self.field(parameters), columns * weights
        slopes = np.concatenate([scaled.sum(axis=1), edge_products(edges, scaled, columns)])
        return -field.log_density((columns > 0).astype(np.int16)), -slopes

    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        return -np.hstack([x, x[:, self.graph.edges[:, 0]] * x[:, self.graph.edges[:, 1]]])

    @property
    def enumerable(self) -> bool:
        return self.graph.size <= 20

    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        """The states form a table, by the two halves of the units, and the moments are matrix products."""
        size, ends, cut = self.graph.size, tuple(self.graph.edges.T), self.graph.size // 2
        J = np.zeros((size, size))
        J[ends] = parameters[size:]
        J += J.T
        halves = slice(0, cut), slice(cut, size)
        a, b = (np.where(all_states(np.full(s.stop - s.start, 2)), 1.0, self.low) for s in halves)
        own = [
            parameters[s] @ x + np.sum(x * (J[s, s] @ x), axis=0) / 2
            for s, x in zip(halves, (a, b), strict=True)
        ]
        table = np.vstack([a, own[0], np.ones_like(own[0])]).T @ np.vstack(
            [J[halves] @ b, np.ones_like(own[1]), own[1]]
        )
        top = table.max()
        np.exp(np.subtract(table, top, out=table), out=table)
        of_a, of_b, across = table.sum(axis=1), table.sum(axis=0), a @ table @ b.T
        pairs = np.block([[a * of_a @ a.T, across], [across.T, b * of_b @ b.T]])
        return float(top + np.log(of_a.sum())), -np.concatenate(
            [a @ of_a, b @ of_b, pairs[ends]]
        ) / of_a.sum()


@dataclass(frozen=True, eq=False)
class RbmStructure(Structure):
    """The parameters are W, b and c."""

    visible: int
    hidden: int

    def _parts(self, parameters: Any) -> tuple[Any, Any, Any]:
        size = self.visible * self.hidden
        return (
            parameters[:size].reshape(self.visible, -1),
            parameters[size : -self.hidden],
            parameters[-self.hidden :],
        )

    def field(self, parameters: Floats) -> Bipartite:
        return Bipartite(*self._parts(parameters))

    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        W, b, c = self._parts(parameters.astype(x.dtype, copy=False))
        inputs, slopes, weights = x @ W + c, np.empty(parameters.size, x.dtype), -weights.astype(x.dtype)
        small = np.exp(-np.abs(inputs))
        on = np.where(inputs > 0, 1, small) / (1 + small) * weights[:, None]
        of_W, of_b, of_c = self._parts(slopes)
        np.dot(x.T, on, out=of_W)
        of_b[:], of_c[:] = weights @ x, on.sum(axis=0)
        return -(x @ b) - np.sum(np.maximum(inputs, 0) + np.log1p(small), axis=1), slopes

    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        W, _, c = self._parts(parameters)
        on = expit(x @ W + c)
        return -np.hstack([(x[:, :, None] * on[:, None]).reshape(len(x), -1), x, on])

    @property
    def enumerable(self) -> bool:
        return 2 ** min(self.visible, self.hidden) * max(self.visible, self.hidden) <= 2**19

    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        W, b, c = self._parts(parameters)
        W, b, c = (W, b, c) if self.visible <= self.hidden else (W.T, c, b)
        x = all_states(np.full(b.size, 2)).T.astype(float)
        heights = x @ b + np.logaddexp(0, inputs := x @ W + c).sum(axis=1)
        log_z = float(log_sum(heights))
        shares, on = np.exp(heights - log_z), expit(inputs)
        pairs, own, others = x.T * shares @ on, shares @ x, shares @ on
        parts = (
            (pairs.ravel(), own, others) if self.visible <= self.hidden else (pairs.T.ravel(), others, own)
        )
        return log_z, -np.concatenate(parts)
