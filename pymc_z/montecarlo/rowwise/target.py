"""One compiled density for many rows, each of which writes its data at the start of the function's own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.references.centring import fit_pooling
from pymc_z.runtime.arrays import Flags, Floats, kernel, leaf
from pymc_z.runtime.batched import Handle, evaluate


@dataclass(frozen=True, eq=False)
class RowFunction:
    """``opened`` gives a handle for one thread's use."""

    opened: Callable[[], AbstractContextManager[Handle]]
    outputs: int

    def __call__(self, data: Floats, x: Floats) -> tuple[Floats, Floats]:
        """Values, (rows, particles), and vectors, (rows, outputs, particles), at (rows, dim, particles)."""
        values, vectors = np.empty((len(x), x.shape[2])), np.empty((len(x), self.outputs, x.shape[2]))
        with self.opened() as handle:
            _evaluate(handle, data, np.ascontiguousarray(x), values, vectors)
        return values, vectors


@dataclass(frozen=True, eq=False)
class RowTarget:
    """An unnormalised ``density`` for each row of ``data``, which hold a `Pooling` first and a state last.

    The vector of ``to_values`` holds every coordinate's value as PyMC has it, and then the prior location and
    scale of those that are ``pooled``. Its number is the log Jacobian.
    """

    density: RowFunction
    has_gradient: bool
    to_values: RowFunction
    pooled: Flags
    data: Floats

    def of(self, rows: slice) -> RowTarget:
        return replace(self, data=self.data[rows])

    def log_density(self, x: Floats) -> Floats:
        return self.density(self.data, x)[0]

    def in_state(self, state: Floats) -> RowTarget:
        data = self.data.copy()
        data[:, data.shape[1] - state.size :] = state
        return replace(self, data=data)

    def pooled_for(self, x: Floats) -> RowTarget:
        """In the coordinates that suit these posterior draws, (rows, dim, particles)."""
        values, priors = np.split(self.to_values(self.data, x)[1], [self.pooled.size], axis=1)
        parts = values[:, self.pooled], *np.split(priors, 2, axis=1)
        fitted = fit_pooling(*(part.reshape(-1, x.shape[2]).T for part in parts))
        pooling = np.hstack([part.reshape(len(x), -1) for part in (fitted.precision, fitted.observation)])
        return replace(self, data=np.hstack([pooling, self.data[:, pooling.shape[1] :]]))


@leaf
def load(handle: Handle, row: Floats) -> None:
    for j in range(row.size):
        handle.data[j] = row[j]


@kernel
def _evaluate(handle: Handle, data: Floats, x: Floats, values: Floats, vectors: Floats) -> None:
    for r in range(len(x)):
        load(handle, data[r])
        evaluate(handle, x[r], values[r], vectors[r])
