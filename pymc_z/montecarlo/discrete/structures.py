"""The energies that have fast paths: each turns its parameters, as one flat vector, into a field."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from pymc_z.montecarlo.discrete.bipartite import Bipartite, flip_gains, flip_slopes, weighted_slopes
from pymc_z.montecarlo.discrete.field import Field, all_states
from pymc_z.montecarlo.discrete.pairwise import Graph, Pairwise
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats, Integers, kernel

PullBack = Callable[[Floats, bool], Floats]
"""To slopes in the parameters: summed over the points if the flag is set, and otherwise one row each."""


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

    @abstractmethod
    def flips(self, parameters: Floats, x: Floats) -> tuple[Floats, PullBack]:
        """The log odds of flipping each unit of each point, and the way back from slopes in them."""

    def working(self, parameters: Floats) -> Any:
        """The parameters in the precision that a stochastic gradient needs."""
        return parameters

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

    def flips(self, parameters: Floats, x: Floats) -> tuple[Floats, PullBack]:
        size, edges, (starts, neighbours, which) = self.graph.size, self.graph.edges, self.graph.adjacency
        matrix = sparse.csr_array((parameters[size:][which], neighbours, starts), shape=(size, size))
        columns = np.ascontiguousarray(x.T)
        changes = 1 + self.low - 2 * columns

        def pull_back(slopes: Floats, summed: bool) -> Floats:
            of_h, (i, j) = slopes * changes, edges.T
            if summed:
                of_J = edge_products(edges, of_h, columns) + edge_products(edges, columns, of_h)
                return np.concatenate([of_h.sum(axis=1), of_J])
            return np.vstack([of_h, of_h[i] * columns[j] + of_h[j] * columns[i]]).T

        return changes * (matrix @ columns + parameters[:size, None]), pull_back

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

    def parts(self, parameters: Any) -> tuple[Any, Any, Any]:
        size = self.visible * self.hidden
        return (
            parameters[:size].reshape(self.visible, -1),
            parameters[size : -self.hidden],
            parameters[-self.hidden :],
        )

    def field(self, parameters: Floats) -> Bipartite:
        W, b, c = self.parts(parameters)
        return Bipartite(W, b.astype(float), c.astype(float))

    def working(self, parameters: Floats) -> Any:
        return parameters.astype(np.float32, copy=False)

    def flips(self, parameters: Floats, x: Floats) -> tuple[Floats, PullBack]:
        W, b, c = self.parts(parameters)
        inputs, signs = x @ W + c, 1 - 2 * x
        states, factors = x.astype(np.int16), np.exp(np.clip([W, -W], -300, 300))
        on, off = expit(inputs), expit(-inputs)

        def pull_back(slopes: Floats, summed: bool) -> Floats:
            rows = np.zeros((1 if summed else len(x), parameters.size))
            for row, cut in zip(rows, [slice(None)] if summed else np.arange(len(x))[:, None], strict=True):
                of_W, of_b, of_c = self.parts(row)
                of_inputs = flip_slopes(factors, states[cut], on[cut], off[cut], slopes[cut], of_W)
                of_W += x[cut].T @ of_inputs
                of_b[:], of_c[:] = np.sum(slopes[cut] * signs[cut], axis=0), of_inputs.sum(axis=0)
            return rows[0] if summed else rows

        return signs * b + flip_gains(factors, states, on, off), pull_back

    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        W, b, c = self.parts(parameters.astype(x.dtype, copy=False))
        slopes = np.empty(parameters.size, x.dtype)
        return weighted_slopes(
            W, b, c, np.ascontiguousarray(x), np.array(weights), *self.parts(slopes)
        ), slopes

    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        W, _, c = self.parts(parameters)
        on = expit(x @ W + c)
        return -np.hstack([(x[:, :, None] * on[:, None]).reshape(len(x), -1), x, on])

    @property
    def enumerable(self) -> bool:
        return 2 ** min(self.visible, self.hidden) * max(self.visible, self.hidden) <= 2**19

    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        W, b, c = self.parts(parameters)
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
