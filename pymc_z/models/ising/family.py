"""The Ising model's fast paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from pymc_z.models.family import Family, PullBack
from pymc_z.models.graphs import Graph
from pymc_z.models.ising.field import Pairwise
from pymc_z.montecarlo.discrete.field import all_states
from pymc_z.runtime.arrays import Floats, Integers, kernel


@kernel
def _edge_products(edges: Integers, a: Any, b: Any) -> Floats:
    """Σₚ a[i, p] b[j, p] for each edge (i, j)."""
    sums = np.empty(len(edges))
    for e in range(len(edges)):
        sums[e] = np.dot(a[edges[e, 0]], b[edges[e, 1]])
    return sums


@dataclass(frozen=True, eq=False)
class IsingFamily(Family):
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
                of_J = _edge_products(edges, of_h, columns) + _edge_products(edges, columns, of_h)
                return np.concatenate([of_h.sum(axis=1), of_J])
            return np.vstack([of_h, of_h[i] * columns[j] + of_h[j] * columns[i]]).T

        return changes * (matrix @ columns + parameters[:size, None]), pull_back

    def weighted(self, parameters: Floats, x: Any, weights: Floats) -> tuple[Floats, Floats]:
        columns, edges = np.ascontiguousarray(x.T, dtype=float), self.graph.edges
        field, scaled = self.field(parameters), columns * weights
        slopes = np.concatenate([scaled.sum(axis=1), _edge_products(edges, scaled, columns)])
        return -field.log_density((columns > 0).astype(np.int16)), -slopes

    def slopes(self, parameters: Floats, x: Floats) -> Floats:
        return -np.hstack([x, x[:, self.graph.edges[:, 0]] * x[:, self.graph.edges[:, 1]]])

    @property
    def enumerable(self) -> bool:
        return self.graph.size <= 20

    def _states(self, units: int) -> Floats:
        return np.where(all_states(np.full(units, 2)), 1.0, self.low)

    def moments(self, parameters: Floats) -> tuple[float, Floats]:
        """The states form a table, by the two halves of the units, and the moments are matrix products."""
        size, ends, cut = self.graph.size, tuple(self.graph.edges.T), self.graph.size // 2
        J = np.zeros((size, size))
        J[ends] = parameters[size:]
        J += J.T
        halves = slice(0, cut), slice(cut, size)
        a, b = self._states(cut), self._states(size - cut)
        own_a, own_b = (
            parameters[s] @ x + np.sum(x * (J[s, s] @ x), axis=0) / 2
            for s, x in zip(halves, (a, b), strict=True)
        )
        left = np.vstack([a, own_a, np.ones_like(own_a)])
        table = left.T @ np.vstack([J[halves] @ b, np.ones_like(own_b), own_b])
        top = table.max()
        np.exp(np.subtract(table, top, out=table), out=table)
        of_a, of_b, across = table.sum(axis=1), table.sum(axis=0), a @ table @ b.T
        pairs = np.block([[a * of_a @ a.T, across], [across.T, b * of_b @ b.T]])
        total = of_a.sum()
        return float(top + np.log(total)), -np.concatenate([a @ of_a, b @ of_b, pairs[ends]]) / total

    @property
    def graph_terms(self) -> float:
        return 2 * 2.0 ** min(self.graph.size, 100)

    def log_terms(self, *tensors: Any) -> Any:
        """The same table, so that the states cost one matrix product and are never stored."""
        (h, J), size, cut = tensors, self.graph.size, self.graph.size // 2
        if not cut:
            return None
        upper = pt.zeros((size, size))[tuple(np.sort(self.graph.edges).T)].set(J)
        a, b = (self._states(count)[::-1].T for count in (cut, size - cut))
        halves = (a, slice(cut)), (b, slice(cut, None))
        own = [x @ h.ravel()[s] + (x * (x @ upper[s, s])).sum(axis=1) for x, s in halves]
        return (own[0][:, None] + own[1] + a @ upper[:cut, cut:] @ b.T).ravel()

    def pseudolikelihood(self, x: Floats, *tensors: Any) -> Any:
        (h, J), size, (i, j), s = tensors, self.graph.size, self.graph.edges.T, x.T
        if size**2 <= 16 * len(i):
            matrix = pt.zeros((size, size))[i, j].set(J)
            fields = (matrix + matrix.T) @ s
        else:
            fields = pt.zeros(s.shape)[i].inc(J[:, None] * s[j])[j].inc(J[:, None] * s[i])
        return pt.softplus((1 + self.low - 2 * s) * (fields + h.ravel()[:, None])).sum(axis=0)

    def why_no_estimate(self, x: Floats, labels: Sequence[Any]) -> str | None:
        on = (x > 0).T
        for i, j in self.graph.edges[:100_000]:
            if not (pairs := np.bincount(2 * on[i] + on[j], minlength=4)).all():
                unequal = pairs[1] + pairs[2]
                ways = {0: "always agree", len(x): "never agree"}
                how = ways.get(unequal, "never take one of their four pairs of values")
                return f"Columns {labels[i]!r} and {labels[j]!r} {how}."
        return None

    def first_axes(self, name: str, dim: str, labels: Any) -> list[tuple[str, Any]]:
        return [(dim, labels), (f"{name}_edge", [f"{a}, {b}" for a, b in labels[self.graph.edges].tolist()])]
