"""Linear algebra as array programs. Leading axes are batch axes."""

import operator

import numpy as np

from pymc_z.runtime.simd.lanes import Lanes
from pymc_z.runtime.simd.program import LARGEST_BUFFER, Array, Program, UnsupportedError

# Beyond this many multiplications for each particle, BLAS and LAPACK are the faster way.
_LARGEST_PRODUCT = LARGEST_BUFFER // 4
_MOST_COLUMNS, _FEWEST_ROWS = 16, 64


def _add_product(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return a.intrinsic("fmuladd", b, total)


def _subtract_product(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return (-a).intrinsic("fmuladd", b, total)


def transpose(a: Array) -> Array:
    return a.view(np.swapaxes, -1, -2)


def _diagonal(a: Array) -> Array:
    return a.view(np.diagonal, 0, -2, -1)


def _refuse_if_large(multiplications: int) -> None:
    if multiplications > _LARGEST_PRODUCT:
        raise UnsupportedError("linear algebra on large matrices")


def _is_thin(matrix: Array) -> bool:
    return 0 < min(matrix.shape) <= _MOST_COLUMNS and max(matrix.shape) >= _FEWEST_ROWS


def _by_columns(program: Program, matrix: Array, vector: Array) -> Array:
    """A product in statements as long as the data, which fuse: a regression then stores nothing for a row."""
    if matrix.shape[0] < matrix.shape[1]:
        sums = [program.reduce(_add_product, 0.0, [0], matrix[k], vector) for k in range(matrix.shape[0])]
        return program.concatenate(sums, 0)
    total = program.map(operator.mul, matrix[:, 0], vector[0])
    for k in range(1, matrix.shape[1]):
        total = program.map(_add_product, total, matrix[:, k], vector[k])
    return total


def matmul(program: Program, a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:  # an outer product, which can then share a loop with whatever uses it
        return program.map(operator.mul, a, b)
    if a.ndim == b.ndim == 2 and a.shape[0] == 1 and _is_thin(b):
        return transpose(_by_columns(program, transpose(b), a[0])[:, None])
    if a.ndim == b.ndim == 2 and b.shape[1] == 1 and _is_thin(a):
        return _by_columns(program, a, b[:, 0])[:, None]
    if min(a.shape[-2], a.shape[-1], b.shape[-1]) > 64:
        _refuse_if_large(a.offsets.size * b.shape[-1])
    return program.reduce(_add_product, 0.0, [-2], a[..., None], b[..., None, :, :])[..., 0, :]


def solve_triangular(program: Program, a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    """Substitution for a matrix ``b``. Scaling the rows first leaves a single run of updates."""
    if not lower:
        flipped = a[..., ::-1, ::-1], b[..., ::-1, :]
        return solve_triangular(program, *flipped, lower=True, unit_diagonal=unit_diagonal)[..., ::-1, :]
    b = b.view(np.broadcast_to, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    _refuse_if_large(b.offsets.size * a.shape[-1] // 2)
    if not unit_diagonal:
        inverse = program.map(lambda pivot: 1.0 / pivot, _diagonal(a)[..., None])
        a, b = program.map(Lanes.__mul__, a, inverse), program.map(Lanes.__mul__, b, inverse)
    x = program.copy(b)
    column, row = np.triu_indices(a.shape[-1], 1)
    program.update(x[..., row, :], _subtract_product, a[..., row, column, None], x[..., column, :])
    return x


def cholesky(program: Program, a: Array) -> Array:
    """The lower factor, by elimination; it holds NaN where ``a`` is not positive definite."""
    n = a.shape[-1]
    _refuse_if_large(a.offsets.size * n // 6)
    work = program.copy(a)
    order = np.arange(n)
    k, j, i = np.nonzero((order[:, None, None] < order[:, None]) & (order[:, None] <= order))
    columns = work[..., i, k], work[..., j, k], work[..., k, k]
    program.update(work[..., i, j], lambda total, u, v, pivot: total - u * v / pivot, *columns)
    roots = program.map(lambda pivot: pivot.intrinsic("sqrt"), _diagonal(work)[..., None, :])
    return program.map(lambda w, root, keep: (w / root).where(keep > 0.0, 0.0), work, roots, np.tri(n))
