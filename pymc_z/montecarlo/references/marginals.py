"""A product of one-dimensional mixtures, which holds every combination of its coordinates' modes.

Each coordinate has Student-t kernels with 7 degrees of freedom, whose density needs no power or logarithm,
and one wide Cauchy that bounds the weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import numpy as np

from pymc_z.montecarlo.references.mixture import Reference, log_t_constant, project
from pymc_z.runtime.arrays import Floats, c_callback, cos_of_turn, exp, kernel, log, scratch, view
from pymc_z.runtime.batched import NO_FUNCTION, Handle
from pymc_z.runtime.blocks import in_parallel
from pymc_z.runtime.random import Streams, fill_uniform, streams

_KERNELS, _ROUNDS = 12, 40
_DOF = 7.0
_PEAK = math.exp(log_t_constant(_DOF, 1))
_WIDE_SHARE = 0.1  # of all the coordinates together


class Marginals(Reference):
    """``shares``, ``centres`` and ``scales`` are (dim, kernels). The last kernel is the Cauchy.

    With a matrix ``unmixing``, the coordinates are those of ``unmixing @ x``.
    """

    def __init__(self, shares: Floats, centres: Floats, scales: Floats, unmixing: Floats | None) -> None:
        self.shares, self.centres, self.scales, self.unmixing = shares, centres, scales, unmixing
        self.inputs = self.outputs = len(shares)
        matrix = np.zeros(0) if unmixing is None else unmixing
        self.operations = 3 * shares.size + matrix.size
        dofs = np.append(np.full(shares.shape[1] - 1, _DOF), 1.0)
        peaks = shares / scales * np.where(dofs == 1, 1 / math.pi, _PEAK)
        table = np.stack([peaks, centres, 1 / (scales * np.sqrt(dofs))], axis=-1)
        log_det = 0.0 if unmixing is None else np.linalg.slogdet(unmixing)[1]
        header = *shares.shape, len(matrix), log_det
        self._packed = np.concatenate([header, table.ravel(), matrix.ravel(), matrix.T.ravel()])
        self.mixing = None if unmixing is None else np.linalg.inv(unmixing)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        x = np.empty((self.inputs, count))
        _draw(np.cumsum(self.shares, axis=1), self.centres, self.scales, streams(rng), x)
        return x.T if self.mixing is None else (self.mixing @ x).T

    @contextmanager
    def opened(self) -> Iterator[Handle]:
        yield NO_FUNCTION._replace(address=_entry_point().address, data=self._packed)


def fit_marginals(x: Floats, unmixing: Floats | None = None) -> Marginals:
    """To equally weighted draws, (n, dim), from kernels that each begin with an equal share of them."""
    columns = np.sort(x.T if unmixing is None else unmixing @ x.T, axis=1)
    edges = np.quantile(columns, np.linspace(0.005, 0.995, 2 * _KERNELS + 1), axis=1).T
    middle, reach = (edges[:, -1:] + edges[:, :1]) / 2, (edges[:, -1:] - edges[:, :1]) / 2 + 1e-150
    centres, scales = edges[:, 1::2].copy(), np.diff(edges[:, ::2]) + 1e-4 * reach
    shares = np.full(centres.shape, 1 / _KERNELS)
    rows = list(zip(map(np.ascontiguousarray, columns), shares, centres, scales, strict=True))
    list(in_parallel(lambda row: _expectation_maximisation(*row), rows))
    # The Cauchy has three tenths of its mass past twice its scale, where the kernels have next to none.
    beyond = np.mean(np.abs(columns - middle) > 2 * reach, axis=1, keepdims=True)
    wide = _WIDE_SHARE / (len(columns) + 1) + beyond / 0.3
    shares *= (1 - wide) / shares.sum(axis=1, keepdims=True)
    shares, centres, scales = map(np.hstack, [(shares, wide), (centres, middle), (scales, reach)])
    return Marginals(shares, centres, scales, unmixing)


@kernel
def _expectation_maximisation(x: Floats, shares: Floats, centres: Floats, scales: Floats) -> None:
    """In place. Each kernel keeps a few draws' worth of its last width, so none collapses onto copies."""
    falls, total = np.empty((shares.size, x.size)), np.empty(x.size)
    for _ in range(_ROUNDS):
        total[:] = 1e-300
        for k in range(shares.size):
            centre, inverse, peak = centres[k], 1 / (_DOF * scales[k] ** 2), shares[k] / scales[k]
            for i in range(x.size):
                falls[k, i] = fall = 1 / (1 + (x[i] - centre) ** 2 * inverse)
                total[i] += peak * (fall * fall) ** 2
        for i in range(x.size):
            total[i] = 1 / total[i]
        for k in range(shares.size):
            centre, peak = centres[k], shares[k] / scales[k]
            owned = pull = first = second = 1e-300
            for i in range(x.size):
                own = peak * (falls[k, i] * falls[k, i]) ** 2 * total[i]
                weight, offset = own * falls[k, i], x[i] - centre
                owned, pull = owned + own, pull + weight
                first, second = first + weight * offset, second + weight * offset * offset
            kept = 0.01 * x.size
            squares = max(second - first * first / pull, 0.0)
            shares[k], centres[k] = (owned + 1) / x.size, centre + first / pull
            scales[k] = math.sqrt((squares + kept * scales[k] ** 2) / (pull + kept))


@kernel
def _draw(edges: Floats, centres: Floats, scales: Floats, random: Streams, x: Floats) -> None:
    """A Student-t is a coordinate of a spherical one in the plane, whose radius inverts (Bailey, 1994)."""
    n = x.shape[1]
    uniform, dof, centre, scale = np.empty((3, n)), np.empty(n), np.empty(n), np.empty(n)
    for j in range(len(x)):
        fill_uniform(random, uniform.reshape(-1))
        dof[:], centre[:], scale[:] = 1.0, centres[j, -1], scales[j, -1]
        for k in range(edges.shape[1] - 2, -1, -1):
            edge, own_centre, own_scale = edges[j, k], centres[j, k], scales[j, k]
            for i in range(n):
                is_below = uniform[0, i] < edge
                dof[i] = _DOF if is_below else dof[i]
                centre[i] = own_centre if is_below else centre[i]
                scale[i] = own_scale if is_below else scale[i]
        for i in range(n):
            radius = math.sqrt(dof[i] * (exp(-2 / dof[i] * log(uniform[1, i])) - 1))
            x[j, i] = centre[i] + scale[i] * radius * cos_of_turn(uniform[2, i] - 0.5)


@kernel
def _density(table: Floats, x: Floats, value: Floats, gradient: Floats) -> None:
    dim, n = x.shape
    total = scratch((n,))
    value[:] = 0.0
    for j in range(dim):
        peak, centre, inverse = table[j, -1, 0], table[j, -1, 1], table[j, -1, 2]
        for i in range(n):
            z = (x[j, i] - centre) * inverse
            fall = 1 / (1 + z * z)
            total[i], gradient[j, i] = peak * fall, -2 * peak * inverse * z * fall * fall
        for k in range(table.shape[1] - 1):
            peak, centre, inverse = table[j, k, 0], table[j, k, 1], table[j, k, 2]
            for i in range(n):
                z = (x[j, i] - centre) * inverse
                fall = 1 / (1 + z * z)
                own = peak * (fall * fall) ** 2
                total[i] += own
                gradient[j, i] -= (_DOF + 1) * inverse * z * fall * own
        for i in range(n):
            value[i] += log(total[i])
            gradient[j, i] /= total[i]


@kernel
def _unmixed_density(table: Floats, matrices: Floats, x: Floats, value: Floats, gradient: Floats) -> None:
    y, slopes = scratch(x.shape), scratch(x.shape)
    for j in range(len(x)):
        project(matrices[0, j], x, y[j])
    _density(table, y, value, slopes)
    for j in range(len(x)):
        project(matrices[1, j], slopes, gradient[j])


def _entry(x: Any, value: Any, gradient: Any, n: int, work: Any, data: Any) -> None:
    dim, count, rows = np.int64(data[0]), np.int64(data[1]), np.int64(data[2])
    table, matrices = view(data, 4, (dim, count, 3)), view(data, 4 + 3 * dim * count, (2, rows, dim))
    columns, values, slopes = view(x, 0, (dim, n)), view(value, 0, (n,)), view(gradient, 0, (dim, n))
    if rows:
        _unmixed_density(table, matrices, columns, values, slopes)
        for i in range(n):
            values[i] += data[3]
    else:
        _density(table, columns, values, slopes)


@cache
def _entry_point() -> Any:
    doubles = numba.types.CPointer(numba.float64)
    return c_callback(_entry, *[doubles] * 3, numba.int64, doubles, doubles)
