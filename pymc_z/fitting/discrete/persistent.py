"""Persistent contrastive divergence for a structure, with little between one step's kernels and the next."""

import numpy as np

from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.random import streams


class PersistentSweeps:
    """The rows come in shuffled passes, and the buffer's batches of chains take turns."""

    def __init__(
        self, problem: DiscreteProblem, k: int, batch: int, buffer_size: int, rng: np.random.Generator
    ) -> None:
        self._problem, self._k, self._random = problem, k, streams(rng)
        self._rows, self._order, self._turn = problem.u.astype(np.float32), np.zeros(0, int), 0
        chains, rows = min(batch, buffer_size), min(batch, problem.n)
        starts = rng.integers(problem.n, size=(buffer_size // chains, chains))
        self._buffer = [np.ascontiguousarray(problem.alphabet.levels(problem.u[some]).T) for some in starts]
        self._points = np.empty((rows + chains, problem.dim), np.float32)
        self._weights, self._size = np.repeat([1 / rows, -1 / chains], [rows, chains]), rows

    def minibatch(self, theta: Floats, size: int, rng: np.random.Generator) -> tuple[float, Floats]:
        problem, points, size = self._problem, self._points, self._size
        assert problem.structure
        if self._order.size < size:
            self._order = np.append(self._order, rng.permutation(problem.n))
        points[:size], self._order = self._rows.take(self._order[:size], axis=0), self._order[size:]
        flat = problem.structure.working(problem.flat(problem.parameters.at(theta)))
        field, x = problem.structure.field(flat), self._buffer[self._turn % len(self._buffer)]
        field.mirror(x, rng)
        field.sweep(x, self._k, self._random)
        points[size:], self._turn = x.T if problem.support.step == 1 else 2 * x.T - 1, self._turn + 1
        energies, slopes = problem.structure.weighted(flat, points, self._weights)
        return float(energies @ self._weights), problem.pulled_back(theta, slopes)
