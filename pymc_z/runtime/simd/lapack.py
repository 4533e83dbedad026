"""SciPy's BLAS and LAPACK, called lane by lane, for matrices of which eight would not fit a core's cache.

Each routine is given spare room, where it lays the lanes' matrices out one after another, by columns.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core.cgutils import alloca_once_value, for_range

from pymc_z.runtime.simd.lanes import (
    DOUBLE,
    INDEX,
    INT,
    POINTER,
    VECTOR,
    WIDTH,
    Lanes,
    declare,
    element,
)
from pymc_z.runtime.simd.matrices import Matrix


def _call(builder: ir.IRBuilder, name: str, *arguments: Any) -> None:
    """Fortran takes everything by its address."""

    def address(argument: Any) -> ir.Value:
        if isinstance(argument, str):
            return alloca_once_value(builder, ir.IntType(8)(ord(argument)))
        if isinstance(argument, int | float):
            return alloca_once_value(builder, (INT if isinstance(argument, int) else DOUBLE)(argument))
        return argument

    function = declare(builder.module, f"lapack.{name}", ir.VoidType(), *[POINTER] * len(arguments))
    builder.call(function, [address(argument) for argument in arguments])


def _of_lane(room: Matrix, lane: ir.Value) -> ir.Value:
    builder = room.builder
    return element(builder, room.address, builder.mul(lane, INDEX(math.prod(room.shape))), DOUBLE)


@contextmanager
def _elements(matrix: Matrix, room: Matrix, upper: bool) -> Iterator[tuple[Any, list[ir.Value]]]:
    """Each index of ``matrix``, or of its ``upper`` triangle, with that element's address for each lane."""
    builder, (rows, columns) = matrix.builder, map(INDEX, matrix.shape)
    with (
        for_range(builder, columns) as (j, _),
        for_range(builder, builder.add(j, INDEX(1)) if upper else rows) as (i, _),
    ):
        offset = builder.add(builder.mul(j, rows), i)
        yield (i, j), [element(builder, _of_lane(room, INDEX(k)), offset, DOUBLE) for k in range(WIDTH)]


def _unpack(matrix: Matrix, room: Matrix, upper: bool = False) -> None:
    with _elements(matrix, room, upper) as (index, addresses):
        vector = matrix[index].value
        for lane, address in enumerate(addresses):
            matrix.builder.store(matrix.builder.extract_element(vector, INT(lane)), address)


def _pack(matrix: Matrix, room: Matrix, upper: bool = False) -> None:
    builder, vector = matrix.builder, ir.Constant(VECTOR, ir.Undefined)
    with _elements(matrix, room, upper) as (index, addresses):
        for lane, address in enumerate(addresses):
            vector = builder.insert_element(vector, builder.load(address, typ=DOUBLE), INT(lane))
        matrix[index] = Lanes(builder, vector)


def _by_rows(matrix: Matrix) -> bool:
    return abs(matrix.strides[1]) < abs(matrix.strides[0])


def _unpacked(matrix: Matrix, room: Matrix) -> tuple[bool, int]:
    """In the order in which it lies. Gives whether that is its transpose, and the leading dimension."""
    laid = matrix.transposed if _by_rows(matrix) else matrix
    _unpack(laid, room)
    return _by_rows(matrix), laid.shape[0]


def multiply(result: Matrix, room: Matrix, a_room: Matrix, b_room: Matrix, a: Matrix, b: Matrix) -> None:
    """As the product of the transposes, which leaves the result by rows."""
    (m, k), n = a.shape, b.shape[1]
    (a_turned, a_step), (b_turned, b_step) = _unpacked(a, a_room), _unpacked(b, b_room)
    with for_range(a.builder, INDEX(WIDTH)) as (lane, _):
        factors = _of_lane(b_room, lane), b_step, _of_lane(a_room, lane), a_step
        flags = "TN"[b_turned], "TN"[a_turned]
        _call(a.builder, "dgemm", *flags, n, m, k, 1.0, *factors, 0.0, _of_lane(room, lane), n)
    _pack(result.transposed, room)


def substitute(
    x: Matrix, room: Matrix, a_room: Matrix, a: Matrix, b: Matrix, *, lower: bool, unit: bool
) -> None:
    (a_turned, n), (b_turned, step) = _unpacked(a, a_room), _unpacked(b, room)
    laid = x.transposed if b_turned else x
    flags = "LR"[b_turned], "UL"[lower != a_turned], "NT"[a_turned != b_turned], "NU"[unit]
    with for_range(a.builder, INDEX(WIDTH)) as (lane, _):
        _call(
            a.builder,
            "dtrsm",
            *flags,
            *laid.shape,
            1.0,
            _of_lane(a_room, lane),
            n,
            _of_lane(room, lane),
            step,
        )
    _pack(laid, room)


def cholesky(factor: Matrix, room: Matrix, a: Matrix) -> None:
    builder, n = a.builder, a.shape[0]
    _unpack(a.transposed, room, upper=True)
    failed = alloca_once_value(builder, INT(0))
    with for_range(builder, INDEX(WIDTH)) as (lane, _):
        _call(builder, "dpotrf", "U", n, own := _of_lane(room, lane), n, failed)
        has_failed = builder.icmp_signed("!=", builder.load(failed), INT(0))
        with builder.if_then(has_failed), for_range(builder, INDEX(n * n)) as (k, _):
            builder.store(DOUBLE(math.nan), element(builder, own, k, DOUBLE))
    _pack(factor.transposed, room, upper=True)
    factor.clear_above_diagonal()


def eliminate(work: Matrix, sign: Matrix, room: Matrix, pivots: Matrix) -> None:
    """As `tiles.eliminate`."""
    builder, (n, width) = work.builder, work.shape
    _unpack(work, room)
    sign[0, 0] = 1.0
    with for_range(builder, INDEX(WIDTH)) as (lane, _):
        _call(builder, "dgetrf", n, width, _of_lane(room, lane), n, pivots.address, 0)
        own = element(builder, sign.address, lane, DOUBLE)
        with for_range(builder, INDEX(n)) as (k, _):
            pivot = builder.load(element(builder, pivots.address, k, INT), typ=INT)
            with builder.if_then(
                builder.icmp_signed("!=", builder.sext(pivot, INDEX), builder.add(k, INDEX(1)))
            ):
                builder.store(builder.fneg(builder.load(own, typ=DOUBLE)), own)
    _pack(work, room)
