"""Sufficient statistics: sums over many rows, in time that does not grow with the rows.

Beside each long array, this keeps its formula where that is linear or quadratic in a few numbers of the
particle, with constant columns of data. A sum is then taken from the formula, and the statements for the rows
are dropped as unused. Squares go through a QR factor of the columns, as X'X would lose half the digits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from pymc_z import compat
from pymc_z.graph.compiler.scalar_ops import is_pytensors_own
from pymc_z.graph.compiler.ties import is_real, scalar_name
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.simd import linalg
from pymc_z.runtime.simd.program import Array, Buffer, Program, without_repeats

_FEWEST_ROWS, _MOST_COLUMNS, _MOST_ELEMENTS = 1024, 128, 2**25
_MOST_MATRICES, _MOST_PRODUCTS = 4, 8

_Columns = Callable[[], Floats]
"""Makes a matrix, (rows, columns). Most formulas come to nothing, so none is made before it is needed."""
_Linear = dict[_Columns, Array]
"""The sum of each matrix times its vector of coefficients."""


@dataclass(frozen=True)
class _Formula:
    linear: _Linear
    products: list[tuple[_Linear, _Linear]] = field(default_factory=list)


class _NoFormulaError(Exception):
    """The array must be computed row by row."""


def _require(holds: Any) -> None:
    if not holds:
        raise _NoFormulaError


def _single(value: Any) -> Any:
    """The one number that fills ``value``, if there is one."""
    value = value if isinstance(value, Array) else np.asarray(value)
    places = getattr(value, "offsets", value)
    return value[(*[0] * value.ndim, ...)] if places[without_repeats(places)].size == 1 else None


@cache
def _ones(rows: int) -> _Columns:
    return lambda: np.ones((rows, 1))


class Statistics:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._formulas: dict[Buffer, _Formula] = {}
        self._joined: dict[tuple[Array, ...], Array] = {}
        self._factors: dict[tuple[_Columns, ...], Floats] = {}

    def shortened(self, node: Any, inputs: Sequence[Any], result: Any) -> Any:
        """``result``, which is what ``node`` gives row by row, or the same from sufficient statistics."""
        name = type(node.op).__name__
        if not (isinstance(result, Array) and is_real(node.outputs[0]) and is_pytensors_own(node.op)):
            return result
        try:
            if name == "Elemwise" and result.offsets.size == result.buffer.size >= _FEWEST_ROWS:
                self._formulas[result.buffer] = self._elementwise(scalar_name(node), inputs, result.shape)
            elif name == "Sum" and result.offsets.size == 1:
                return self._sum(inputs[0]).view(np.reshape, result.shape)
            elif name == "Dot":
                return self._dot(inputs[0], inputs[1], result)
            elif name.startswith("AdvancedIncSubtensor") and not node.op.set_instead_of_inc:
                return self._by_group(inputs[0], inputs[1], compat.index_tuple(node.op, inputs[2:]))
        except _NoFormulaError:
            pass
        return result

    def _formula(self, value: Any, shape: tuple[int, ...]) -> _Formula:
        """Of ``value`` when broadcast to ``shape``, and flattened."""
        rows = math.prod(shape)
        _require(rows >= _FEWEST_ROWS)
        if (number := _single(value)) is not None:
            return _Formula({_ones(rows): self._program.array(number)[None]})
        if not isinstance(value, Array):
            column = partial(np.reshape, np.broadcast_to(value, shape), (rows, 1))
            return _Formula({column: self._program.array(np.ones(1))})
        _require(value.buffer in self._formulas or value.buffer.size <= _MOST_COLUMNS)
        offsets = np.broadcast_to(value.offsets, shape).ravel()
        if value.buffer in self._formulas:
            _require(rows == value.buffer.size and np.array_equal(offsets, np.arange(rows)))
            return self._formulas[value.buffer]
        used = np.flatnonzero(np.bincount(offsets))  # as by b[group], whose columns are indicators
        return _Formula({lambda: offsets[:, None] == used: Array(value.buffer, used)})

    def _each(
        self, formula: _Formula, change: Callable[..., Any], *operands: Any, both: bool = False
    ) -> _Formula:
        """With ``change`` made to the coefficients: of one factor in each product, or of ``both``."""

        def changed(linear: _Linear) -> _Linear:
            return {columns: self._program.map(change, own, *operands) for columns, own in linear.items()}

        products = [(changed(a), changed(b) if both else b) for a, b in formula.products]
        return _Formula(changed(formula.linear), products)

    def _added(self, a: _Formula, b: _Formula) -> _Formula:
        _require(len(a.products + b.products) <= _MOST_PRODUCTS)
        common = {
            c: self._program.map(operator.add, own, b.linear[c])
            for c, own in a.linear.items()
            if c in b.linear
        }
        linear = a.linear | b.linear | common
        _require(sum(own.shape[0] for own in linear.values()) <= _MOST_COLUMNS)
        if len(linear) > _MOST_MATRICES:  # each has statements of its own, which take time to compile
            matrices = list(linear)
            joined = self._program.concatenate(list(linear.values()), 0)
            linear = {lambda: np.hstack([columns() for columns in matrices]): joined}
        return _Formula(linear, a.products + b.products)

    def _scaled(
        self, formula: _Formula, change: Callable[..., Any], by: Any, shape: tuple[int, ...]
    ) -> _Formula:
        """Multiplied or divided by one number, or by a constant for each row."""
        if (number := _single(by)) is not None:
            return self._each(formula, change, number)
        _require(not isinstance(by, Array))

        def weighted(columns: _Columns) -> Floats:
            return np.asarray(change(columns().astype(float), np.broadcast_to(by, shape).reshape(-1, 1)))

        def changed(linear: _Linear) -> _Linear:
            return {partial(weighted, columns): own for columns, own in linear.items()}

        return _Formula(changed(formula.linear), [(changed(a), b) for a, b in formula.products])

    def _elementwise(self, name: str, inputs: Sequence[Any], shape: tuple[int, ...]) -> _Formula:
        of = partial(self._formula, shape=shape)
        if name == "Sqr" or (name == "Pow" and not isinstance(inputs[1], Array) and np.all(inputs[1] == 2)):
            name, inputs = "Mul", [inputs[0]] * 2
        if name == "Add":
            return reduce(self._added, map(of, inputs))
        if name == "Sub":
            return self._added(of(inputs[0]), self._each(of(inputs[1]), operator.neg))
        if name == "Neg":
            return self._each(of(inputs[0]), operator.neg)
        if name == "TrueDiv":
            return self._scaled(of(inputs[0]), operator.truediv, inputs[1], shape)
        if name == "Switch":
            _require((test := _single(inputs[0])) is not None)
            yes = self._each(of(inputs[1]), lambda c, t: c.where(t.differs(0.0), 0.0), test, both=True)
            return self._added(
                yes, self._each(of(inputs[2]), lambda c, t: c.where(t.equals(0.0), 0.0), test, both=True)
            )
        _require(name == "Mul")
        long = [isinstance(value, Array) and _single(value) is None for value in inputs]
        factors = [of(value) for value, is_long in zip(inputs, long, strict=True) if is_long]
        formula = factors[0] if factors else of(1.0)
        if len(factors) > 1:
            _require(len(factors) == 2 and not any(factor.products for factor in factors))
            formula = _Formula({}, [(factors[0].linear, factors[1].linear)])
        for value in (value for value, is_long in zip(inputs, long, strict=True) if not is_long):
            formula = self._scaled(formula, operator.mul, value, shape)
        return formula

    def _require_few(self, linear: _Linear, rows: int) -> None:
        columns = sum(own.shape[0] for own in linear.values())
        _require(columns <= _MOST_COLUMNS and columns**2 <= 4 * rows and columns * rows <= _MOST_ELEMENTS)

    def _times(self, matrix: Floats, linear: _Linear) -> Array:
        _require(np.isfinite(matrix).all())
        if (key := tuple(linear.values())) not in self._joined:
            self._joined[key] = self._program.concatenate(key, 0)
        return linalg.matmul(self._program, matrix, self._joined[key][:, None])[:, 0]

    def _totals(self, value: Any, summed: Callable[[Floats], Floats]) -> Array:
        """Sums of a linear ``value``, which ``summed`` takes down each column of a matrix."""
        formula = self._formula(value, value.shape)
        _require(not formula.products)
        return self._linear_totals(formula.linear, math.prod(value.shape), summed)

    def _linear_totals(self, linear: _Linear, rows: int, summed: Callable[[Floats], Floats]) -> Array:
        self._require_few(linear, rows)
        return self._times(np.hstack([summed(columns().astype(float)) for columns in linear]), linear)

    def _inner(self, a: _Linear, b: _Linear, rows: int) -> Array:
        self._require_few(both := a | b, rows)
        if (key := tuple(both)) not in self._factors:
            self._factors[key] = np.linalg.qr(np.hstack([columns() for columns in key], dtype=float), "r")
        ends = np.cumsum([own.shape[0] for own in both.values()])
        parts = dict(zip(key, np.split(self._factors[key], ends[:-1], axis=1), strict=True))
        rotated = [self._times(np.hstack([parts[columns] for columns in side]), side) for side in (a, b)]
        return linalg.matmul(self._program, rotated[0][None], rotated[1][:, None])[0]

    def _sum(self, value: Array) -> Array:
        formula, rows = self._formula(value, value.shape), value.offsets.size
        terms = [self._inner(a, b, rows) for a, b in formula.products]
        if formula.linear:
            terms.append(self._linear_totals(formula.linear, rows, lambda m: m.sum(0, keepdims=True)))
        return reduce(partial(self._program.map, operator.add), terms)

    def _dot(self, a: Any, b: Any, result: Array) -> Array:
        a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if isinstance(a, Array) and isinstance(b, Array):
            _require(result.offsets.size == 1)
            both = [self._formula(side, side.shape) for side in (a, b)]
            _require(not any(formula.products for formula in both))
            return self._inner(both[0].linear, both[1].linear, a.shape[1]).view(np.reshape, result.shape)
        matrix, vector = (b.T, linalg.transpose(a)) if isinstance(a, Array) else (a, b)
        _require(vector.shape[1] == 1)
        if len(matrix) <= _MOST_COLUMNS:
            return self._totals(vector, matrix.__matmul__).view(np.reshape, result.shape)
        _require(len(matrix) >= _FEWEST_ROWS)
        self._formulas[result.buffer] = _Formula({partial(np.asarray, matrix): vector[:, 0]})
        return result

    def _by_group(self, start: Any, value: Any, index: tuple[Any, ...]) -> Array:
        """``start[group] += value``, the gradient of ``b[group]``."""
        _require(
            len(index) == start.ndim == 1 and isinstance(index[0], np.ndarray) and isinstance(value, Array)
        )
        _require(
            index[0].shape == value.shape and index[0].dtype.kind in "iu" and start.shape[0] <= _MOST_COLUMNS
        )
        groups = np.arange(start.shape[0])[index[0]].ravel()

        def summed(columns: Floats) -> Floats:
            return np.column_stack([np.bincount(groups, column, start.shape[0]) for column in columns.T])

        return self._program.map(operator.add, start, self._totals(value, summed))
