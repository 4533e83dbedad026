"""Linear algebra as array programs. Leading axes are batch axes.

An operand that is a NumPy array is the same for all particles, so whatever depends on it alone is done here.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg.lapack import dgetrf, dpotrf

from pymc_z.runtime.simd import lapack, tiles
from pymc_z.runtime.simd.lanes import Lanes
from pymc_z.runtime.simd.program import Array, Program

_MOST_COLUMNS, _FEWEST_ROWS = 16, 64
_SMALLEST_TILED_PRODUCT = 256
# Matrices of this order that differ between particles go to LAPACK, which is then the faster.
_LARGE_PRODUCT, _LARGE_SOLVE, _LARGE_CHOLESKY, _LARGE_ELIMINATION = 96, 320, 448, 40
# Operations for a multiplication and an addition, and for moving an element to LAPACK or back.
_WITH_SHARED, _IN_TILES, _IN_LAPACK, _MOVE = 0.2, 0.25, 0.2, 5


def _add_product(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return a.intrinsic("fmuladd", b, total)


def _view(a: Any, rearrange: Callable[..., Any], *arguments: Any) -> Any:
    return a.view(rearrange, *arguments) if isinstance(a, Array) else rearrange(a, *arguments)


def transpose(a: Any) -> Any:
    return _view(a, np.swapaxes, -1, -2)


def diagonal(a: Any) -> Any:
    return _view(a, np.diagonal, 0, -2, -1)


def symmetric(a: Any, *, lower: bool) -> Any:
    """With one triangle mirrored in the other."""
    kept = np.tri(a.shape[-1], dtype=bool)
    return _view(a, lambda m: np.where(kept if lower else kept.T, m, np.swapaxes(m, -1, -2)))


def _is_shared(a: Any) -> bool:
    return not isinstance(a, Array) or a.buffer.constants is not None


def _is_thin(matrix: Any) -> bool:
    return 0 < min(matrix.shape) <= _MOST_COLUMNS and max(matrix.shape) >= _FEWEST_ROWS


def _batched(program: Program, routine: Callable[..., Any], *matrices: Any) -> list[Array]:
    depth = max(matrix.ndim for matrix in matrices) - 2
    return program.each(routine, depth, *(m[(*[None] * (depth + 2 - m.ndim), ...)] for m in matrices))


def _for_each_matrix(program: Program, routine: Callable[..., Array], a: Any, b: Any) -> Array:
    """``routine`` treats the columns of ``b`` alike, so one ``a`` takes a whole batch of them at once."""
    if np.prod(a.shape[:-2]) != 1 or np.prod(b.shape[:-2]) == 1:
        return _batched(program, lambda *arguments: [routine(*arguments)], a, b)[0]
    columns = _view(b, lambda m: np.moveaxis(m, -2, 0).reshape(m.shape[-2], -1))
    result = routine(program, _view(a, np.reshape, a.shape[-2:]), columns)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return result.view(lambda m: np.moveaxis(m.reshape(len(m), *batch, b.shape[-1]), 0, -2))


def _in_lapack(
    program: Program,
    write: Callable[..., None],
    result: Array,
    copied: list[Array],
    sources: list[Array],
    work: float,
) -> Array:
    """There is room for the lanes' matrices of the ``result``, and of each source that is ``copied``."""
    rooms = [program.empty(array.shape) for array in (result, *copied)]
    moved = sum(array.offsets.size for array in (result, *sources))
    program.call(write, [result, *rooms], sources, _IN_LAPACK * work + _MOVE * moved)
    return result


def _by_columns(program: Program, matrix: Array, vector: Array) -> Array:
    """A product in statements as long as the data, which fuse: a regression then stores nothing for a row."""
    if matrix.shape[0] < matrix.shape[1]:
        sums = [program.reduce(_add_product, 0.0, [0], matrix[k], vector) for k in range(matrix.shape[0])]
        return program.concatenate(sums, 0)
    total = program.map(operator.mul, matrix[:, 0], vector[0])
    for k in range(1, matrix.shape[1]):
        total = program.map(_add_product, total, matrix[:, k], vector[k])
    return total


def matmul(program: Program, a: Any, b: Any) -> Array:
    if a.shape[-1] == 1:  # an outer product, which can then share a loop with whatever uses it
        return program.map(operator.mul, a, b)
    if a.ndim == b.ndim == 2 and a.shape[0] == 1 and _is_thin(b):
        return transpose(_by_columns(program, transpose(program.array(b)), program.array(a)[0])[:, None])
    if a.ndim == b.ndim == 2 and b.shape[1] == 1 and _is_thin(a):
        return _by_columns(program, program.array(a), program.array(b)[:, 0])[:, None]
    (m, k), n = a.shape[-2:], b.shape[-1]
    if m * n == 1 or m * k * n < _SMALLEST_TILED_PRODUCT or 0 in a.shape + b.shape:
        return program.reduce(_add_product, 0.0, [-2], a[..., None], b[..., None, :, :])[..., 0, :]
    return _for_each_matrix(program, _product, a, b)


def _product(program: Program, a: Any, b: Any) -> Array:
    (m, k), n = a.shape, b.shape[1]
    # A tile is tall, and runs fastest down a shared matrix.
    if (_is_shared(b) and n > 1, n if m == 1 else 0) > (_is_shared(a) and m > 1, 1):
        return transpose(_product(program, transpose(b), transpose(a)))
    result, sources = program.empty((m, n)), [program.array(a), program.array(b)]
    if not _is_shared(a) and min(m, k, n) >= _LARGE_PRODUCT:
        return _in_lapack(program, lapack.multiply, result, sources, sources, m * k * n)
    program.call(tiles.multiply, [result], sources, _tiled_cost(a, n) * m * k * n)
    return result


def _tiled_cost(a: Any, columns: int) -> float:
    return _WITH_SHARED if _is_shared(a) else _IN_TILES * (1 + 2 / columns)


def solve_triangular(program: Program, a: Any, b: Any, *, lower: bool, unit_diagonal: bool = False) -> Array:
    """For a matrix ``b``."""
    if 0 in b.shape:
        return program.array(np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]))
    return _for_each_matrix(program, partial(_substituted, lower=lower, unit=unit_diagonal), a, b)


def _substituted(program: Program, a: Any, b: Any, *, lower: bool, unit: bool) -> Array:
    n, columns = b.shape
    x, work = program.empty(b.shape), n * (n + 1) / 2 * columns
    if not _is_shared(a) and min(n, 2 * columns) >= _LARGE_SOLVE:
        write = partial(lapack.substitute, lower=lower, unit=unit)
        return _in_lapack(program, write, x, [a], [a, program.array(b)], work)
    order = slice(None, None, 1 if lower else -1)
    a, b = program.array(a[order, order]), program.array(b)[order]
    reciprocals = program.array(np.ones(n)) if unit else program.map(operator.truediv, 1.0, diagonal(a))
    sources = [a, reciprocals[:, None], b]
    program.call(tiles.substitute, [x[order]], sources, _tiled_cost(a, columns) * work + n * columns)
    return x


def cholesky(program: Program, a: Any) -> Any:
    """The lower factor, from the lower triangle. It holds NaN where ``a`` is not positive definite."""
    if not isinstance(a, Array) and a.ndim == 2:
        factor, failed = dpotrf(a, lower=True)
        return np.full(a.shape, np.nan) if failed else factor
    return _batched(program, _cholesky, program.array(a))[0]


def _cholesky(program: Program, a: Array) -> list[Array]:
    n, factor = a.shape[0], program.empty(a.shape)
    if n >= _LARGE_CHOLESKY:
        return [_in_lapack(program, lapack.cholesky, factor, [], [a], n**3 / 6)]
    program.call(tiles.cholesky, [factor, program.empty((n, 1))], [a], _IN_TILES * n**3 / 6 + n * (n + 4))
    return [factor]


def solve_factored(program: Program, factor: Any, b: Any) -> Array:
    """Given a lower Cholesky factor."""
    half = solve_triangular(program, factor, b, lower=True)
    return solve_triangular(program, transpose(factor), half, lower=False)


def _eliminated(program: Program, *blocks: Any) -> list[Array]:
    """The blocks side by side after Gaussian elimination with pivoting, and the sign of its row swaps."""
    work, sign = program.concatenate(blocks, 1), program.empty((1, 1))
    n, width = work.shape
    products = n * n * (width / 2 - n / 6)
    if n >= _LARGE_ELIMINATION:
        rooms = [program.empty(work.shape), program.empty((n, 1))]
        cost = 2 * (_IN_LAPACK * products + _MOVE * n * width)
        program.call(lapack.eliminate, [work, sign, *rooms], [], cost)
    else:
        program.call(tiles.eliminate, [work, sign], [], 1.5 * products + n * width)
    return [work, sign[0, 0]]


def _solved(program: Program, a: Any, b: Any) -> Array:
    n = a.shape[0]
    if isinstance(a, Array):
        work = _eliminated(program, a, b)[0]
        return solve_triangular(program, work[:, :n], work[:, n:], lower=False)
    factors, pivots, _ = dgetrf(a)
    order = np.arange(n)
    for k, pivot in enumerate(pivots):
        order[[k, pivot]] = order[[pivot, k]]
    half = solve_triangular(program, factors, b[order], lower=True, unit_diagonal=True)
    return solve_triangular(program, factors, half, lower=False)


def solve(program: Program, a: Any, b: Any) -> Array:
    """For any square ``a`` and a matrix ``b``."""
    return _for_each_matrix(program, _solved, a, b)


def pivots(program: Program, a: Array) -> tuple[Array, Array]:
    """A vector and a sign, whose product is the determinant."""
    work, sign = _batched(program, _eliminated, a)
    return diagonal(work), sign
