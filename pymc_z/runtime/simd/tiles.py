"""Products, substitution and factorisations across the lanes, a tile of registers at a time."""

from collections.abc import Iterator
from itertools import product as pairs

from llvmlite import ir
from numba.core.cgutils import alloca_once, for_range

from pymc_z.runtime.simd.lanes import INDEX, VECTOR, Lanes
from pymc_z.runtime.simd.matrices import Matrix

_Tile = dict[tuple[int, int], Lanes]
_SQUARE = 2


def _tile_shape(a: Matrix, columns: int) -> tuple[int, int]:
    """As many running sums as sixteen registers of half the lanes can hold, beside the factors."""
    return (6, 1) if a.shared else (4, 1) if columns == 1 else (3, 2)


def _blocks(builder: ir.IRBuilder, n: int, size: int) -> Iterator[tuple[ir.Value, int]]:
    """A start and a length: once inside a loop over the whole blocks, and once for what is left."""
    if n >= size:
        with for_range(builder, INDEX(n // size)) as (block, _):
            yield builder.mul(block, INDEX(size)), size
    if n % size:
        yield INDEX(n - n % size), n % size


def _with_products(tile: _Tile, a: Matrix, b: Matrix, depth: ir.Value, *, subtract: bool) -> _Tile:
    """``tile`` plus or minus ``a[:, :depth] @ b[:depth]``."""
    builder = a.builder
    sums = {place: alloca_once(builder, VECTOR) for place in tile}
    for place, start in tile.items():
        builder.store(start.value, sums[place])
    with for_range(builder, depth) as (k, _):
        column, row = a.at(0, k), b.at(k, 0)
        right = {c: row[0, c] for c in sorted({c for _, c in tile})}
        for r in sorted({r for r, _ in tile}):
            left = -column[r, 0] if subtract else column[r, 0]
            for c in (c for c in right if (r, c) in tile):
                total = Lanes(builder, builder.load(sums[r, c]))
                builder.store(left.intrinsic("fmuladd", right[c], total).value, sums[r, c])
    return {place: Lanes(builder, builder.load(total)) for place, total in sums.items()}


def _less(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return (-a).intrinsic("fmuladd", b, total)


def multiply(result: Matrix, a: Matrix, b: Matrix) -> None:
    height, width = _tile_shape(a, b.shape[1])
    for j, columns in _blocks(a.builder, b.shape[1], width):
        for i, rows in _blocks(a.builder, a.shape[0], height):
            zeros = dict.fromkeys(pairs(range(rows), range(columns)), a.number(0.0))
            tile = _with_products(zeros, a.at(i, 0), b.at(0, j), INDEX(a.shape[1]), subtract=False)
            corner = result.at(i, j)
            for place, total in tile.items():
                corner[place] = total


def _substitute_tile(
    x: Matrix, a: Matrix, reciprocals: Matrix, b: Matrix, i: ir.Value, rows: int, columns: int
) -> None:
    """These ``rows`` of ``x`` from row ``i`` on, given those above."""
    given, found, block = b.at(i, 0), x.at(i, 0), a.at(i, i)
    tile = {place: given[place] for place in pairs(range(rows), range(columns))}
    tile = _with_products(tile, a.at(i, 0), x, i, subtract=True)
    for r, c in tile:
        for k in range(r):
            tile[r, c] = _less(tile[r, c], block[r, k], tile[k, c])
        found[r, c] = tile[r, c] = tile[r, c] * reciprocals.at(i, 0)[r, 0]


def substitute(x: Matrix, a: Matrix, reciprocals: Matrix, b: Matrix) -> None:
    """Solve with the lower triangle of ``a``, given the ``reciprocals`` of its diagonal as a column."""
    height, width = _tile_shape(a, b.shape[1])
    for j, columns in _blocks(a.builder, b.shape[1], width):
        for i, rows in _blocks(a.builder, a.shape[0], height):
            _substitute_tile(x.at(0, j), a, reciprocals, b.at(0, j), i, rows, columns)


def cholesky(factor: Matrix, reciprocals: Matrix, a: Matrix) -> None:
    """Each block of rows is a solve with the factor so far, then a small factorisation."""
    builder, n = a.builder, a.shape[0]
    for i, size in _blocks(builder, n, _SQUARE):
        rows, corner, given = factor.at(i, 0), factor.at(i, i), a.at(i, i)
        if n > _SQUARE:
            with for_range(builder, builder.udiv(i, INDEX(_SQUARE))) as (block, _):
                j = builder.mul(block, INDEX(_SQUARE))
                _substitute_tile(
                    rows.transposed, factor, reciprocals, a.at(i, 0).transposed, j, _SQUARE, size
                )
        tile = {(r, c): given[r, c] for r in range(size) for c in range(r + 1)}
        tile = _with_products(tile, rows, rows.transposed, i, subtract=True)
        for r, c in tile:
            for k in range(c):
                tile[r, c] = _less(tile[r, c], tile[r, k], tile[c, k])
            if r == c:
                tile[r, c] = tile[r, c].where(tile[r, c] > 0.0, float("nan")).intrinsic("sqrt")
                reciprocals.at(i, 0)[r, 0] = 1.0 / tile[r, c]
            else:
                tile[r, c] *= reciprocals.at(i, 0)[c, 0]
            corner[r, c] = tile[r, c]
    factor.clear_above_diagonal()


def eliminate(work: Matrix, sign: Matrix) -> None:
    """Make ``work`` upper triangular in place, leaving rubbish below. ``sign`` is that of the row swaps.

    Each lane has its own pivots, so a row is swapped into place wherever it beats the best so far.
    """
    builder, (n, width) = work.builder, map(INDEX, work.shape)
    sign[0, 0] = 1.0
    with for_range(builder, n) as (k, _):
        after = builder.add(k, INDEX(1))
        with for_range(builder, n, start=after) as (i, _):
            larger = abs(work[i, k]) > abs(work[k, k])
            sign[0, 0] = (-sign[0, 0]).where(larger, sign[0, 0])
            with for_range(builder, width, start=k) as (j, _):
                upper, lower = work[k, j], work[i, j]
                work[k, j], work[i, j] = lower.where(larger, upper), upper.where(larger, lower)
        with for_range(builder, n, start=after) as (i, _):
            ratio = (work[i, k] / work[k, k]).unless(work[k, k].equals(0.0), 0.0)
            with for_range(builder, width, start=after) as (j, _):
                work[i, j] = _less(work[i, j], ratio, work[k, j])
