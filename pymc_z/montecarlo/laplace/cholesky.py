"""Cholesky factors of many matrices with one pattern. Particles are columns, as in the kernels."""

from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.laplace.sparsity import Layout
from pymc_z.runtime import triangular
from pymc_z.runtime.arrays import Floats, Integers, kernel


@kernel
def _factorise(starts: Integers, rows: Integers, entries: Floats) -> None:
    """In place. A negative pivot changes sign, so that a Newton step still climbs."""
    dim, n = starts.size - 1, entries.shape[1]
    for k in range(dim):
        pivot, end = entries[starts[k]], starts[k + 1]
        for i in range(n):
            pivot[i] = np.sqrt(abs(pivot[i]))
        for a in range(starts[k] + 1, end):
            for i in range(n):
                entries[a, i] /= pivot[i]
        for a in range(starts[k] + 1, end):
            own, at = entries[a], starts[rows[a]]
            for b in range(a, end):
                while rows[at] != rows[b]:
                    at += 1
                target, other = entries[at], entries[b]
                for i in range(n):
                    target[i] -= own[i] * other[i]


@kernel
def _substitute(starts: Integers, rows: Integers, entries: Floats, x: Floats, transposed: bool) -> None:
    dim, n = x.shape
    for step in range(dim):
        k = dim - 1 - step if transposed else step
        own, pivot = x[k], entries[starts[k]]
        if not transposed:
            for i in range(n):
                own[i] /= pivot[i]
        for a in range(starts[k] + 1, starts[k + 1]):
            entry, other = entries[a], x[rows[a]]
            target, source = (own, other) if transposed else (other, own)
            for i in range(n):
                target[i] -= entry[i] * source[i]
        if transposed:
            for i in range(n):
                own[i] /= pivot[i]


@dataclass(frozen=True, eq=False)
class Factor:
    """L, with L Lᵀ the precision. ``entries`` is (entries, n) by the ``layout`` or, if dense, (n, dim, dim).

    One factor serves any number of particles.
    """

    layout: Layout
    entries: Floats

    @staticmethod
    def of(layout: Layout, precision: Floats) -> "Factor":
        """From (entries, n), which is overwritten. It holds NaN where there is none."""
        if not layout.is_dense:
            _factorise(layout.starts, layout.rows, precision)
            return Factor(layout, precision)
        matrices, upper = np.zeros((precision.shape[1], layout.dim, layout.dim)), np.triu_indices(layout.dim)
        for matrix, own in zip(matrices, precision.T, strict=True):
            matrix[upper] = own
            if not triangular.factorise(matrix):
                matrix[:] = np.nan
        return Factor(layout, matrices)

    @property
    def diagonal(self) -> Floats:
        """(dim, n), in the layout's order."""
        dense = self.layout.is_dense
        return self.entries.diagonal(0, 1, 2).T if dense else self.entries[self.layout.starts[:-1]]

    def taken(self, particles: Integers) -> "Factor":
        return Factor(self.layout, self.entries.take(particles, axis=0 if self.layout.is_dense else 1))

    def put(self, particles: Integers, other: "Factor") -> None:
        self.entries[particles if self.layout.is_dense else (slice(None), particles)] = other.entries

    def whiten(self, gradient: Floats) -> Floats:
        """L⁻¹ g: the gradient in the coordinates z of `colour`."""
        return self._solved(gradient[self.layout.order], False)

    def colour(self, z: Floats) -> Floats:
        """L⁻ᵀ z, which has this precision if z is standard normal."""
        x = np.empty_like(z)
        x[self.layout.order] = self._solved(z.copy(), True)
        return x

    def _solved(self, x: Floats, transposed: bool) -> Floats:
        layout, entries = self.layout, self.entries
        if not layout.is_dense:
            entries = entries if entries.shape[1] == x.shape[1] else np.repeat(entries, x.shape[1], axis=1)
            _substitute(layout.starts, layout.rows, entries, x := np.ascontiguousarray(x), transposed)
            return x
        if len(entries) == 1:
            return triangular.solved(entries[0], x, not transposed)
        for k, matrix in enumerate(entries):
            x[:, [k]] = triangular.solved(matrix, x[:, [k]], not transposed)
        return x
