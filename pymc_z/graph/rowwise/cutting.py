"""From a graph of all rows to a graph of one, which also proves that no row depends on another.

Each node is rebuilt on one row of its inputs. Broadcasting Ops are cut by their axes. Any other is tried on
random numbers, with each way of cutting its fixed inputs, until one row in gives that row of the whole out.
A node for which no way works mixes the rows.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.shape import Shape, Shape_i

from pymc_z.errors import quiet
from pymc_z.graph.compiler.lowering import interpret

_MOST_WAYS = 256
_LONGEST_SHAPE = 16


class MixedRowsError(Exception):
    """An Op cannot be applied to each row alone."""

    def __init__(self, op: Any) -> None:
        super().__init__(str(op))
        self.op = op


@dataclass(frozen=True, eq=False)
class Cut:
    """One row of a tensor whose whole has this ``shape``, and the rows, in equal runs, along ``axis``.

    With no axis it is a condition that was required of all rows, and is now required of this one.
    """

    variable: Any
    shape: tuple[int, ...]
    axis: int | None


@dataclass(frozen=True, eq=False)
class _Way:
    """A fixed input as one row sees it: this ``value``, or its own part of it along ``axis``."""

    value: Any
    axis: int | None = None
    last_resort: bool = False


class RowCutter:
    """``data`` gathers the new inputs, each with its values, shaped (rows, *its shape)."""

    def __init__(self, rows: int) -> None:
        self.rows, self._rng = rows, np.random.default_rng(0)
        self.data: dict[Any, Any] = {}

    def cut(self, outputs: Sequence[Any], given: Mapping[Any, Any]) -> list[Any]:
        """Each output as a `Cut` or, if it depends on none of those ``given``, as its value."""
        known = dict(given)

        def value_of(variable: Any) -> Any:
            return known[variable] if variable in known else interpret([variable])[0]

        for node in toposort(outputs, blockers=list(given)):
            results = self._apply(node, [value_of(variable) for variable in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
        return [value_of(output) for output in outputs]

    def row_of(self, value: Any, axis: int) -> Any:
        """An input that takes each row's part of ``value``; or a constant, if the parts are all the same."""
        parts = self._by_row(value, axis)
        if np.all(parts == parts[0]):
            return pt.constant(parts[0], dtype=parts.dtype)
        for variable, values in self.data.items():
            if values.dtype == parts.dtype and np.array_equal(values, parts):
                return variable
        variable = pt.tensor(dtype=str(parts.dtype), shape=parts.shape[1:])
        self.data[variable] = parts
        return variable

    def _by_row(self, value: Any, axis: int) -> Any:
        shape = np.shape(value)
        runs = np.reshape(value, (*shape[:axis], self.rows, shape[axis] // self.rows, *shape[axis + 1 :]))
        return np.moveaxis(runs, axis, 0)

    def _apply(self, node: Any, inputs: list[Any]) -> list[Any]:
        op, cuts = node.op, [value for value in inputs if isinstance(value, Cut)]
        if isinstance(op, OpFromGraph):
            return self.cut(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        if not cuts:
            return interpret(node.outputs, dict(zip(node.inputs, inputs, strict=True)))
        if isinstance(op, Shape | Shape_i):
            shape = np.array(cuts[0].shape, np.int64)
            return [np.asarray(shape[op.i]) if isinstance(op, Shape_i) else shape]
        if isinstance(op, CheckAndRaise) and isinstance(inputs[0], Cut):
            return [_checked(op, *inputs)]
        if any(cut.axis is None for cut in cuts) or _spans_rows(op, cuts[0]):
            return [_conjunction(op, inputs)]
        if isinstance(op, Elemwise):
            return self._elementwise(node, inputs)
        return self._by_trial(node, inputs)

    def _elementwise(self, node: Any, inputs: list[Any]) -> list[Cut]:
        shape = np.broadcast_shapes(*(np.shape(v) if not isinstance(v, Cut) else v.shape for v in inputs))
        axis, *others = {value.axis for value in inputs if isinstance(value, Cut)}
        if others or axis is None:
            raise MixedRowsError(node.op)
        ways = [v if isinstance(v, Cut) else _Way(v, axis if v.shape[axis] > 1 else None) for v in inputs]
        rebuilt = node.op.make_node(*map(self._variable, node.inputs, ways))
        return [Cut(output, shape, axis) for output in rebuilt.outputs]

    def _variable(self, original: Any, way: Cut | _Way) -> Any:
        if isinstance(way, Cut):
            return way.variable
        if way.axis is not None:
            return self.row_of(way.value, way.axis)
        if isinstance(original.type, pt.TensorType):
            return pt.constant(way.value, dtype=original.dtype)
        return original.type.make_constant(way.value)

    def _ways(self, value: Any) -> Iterator[_Way]:
        yield _Way(value)
        if not isinstance(value, np.ndarray | np.number):
            return
        value = np.asarray(value)
        integers = value.dtype.kind in "iu"
        if integers and value.ndim < 2 and value.size <= _LONGEST_SHAPE:  # it may be a shape
            for place in np.flatnonzero((value > 0) & (value.astype(np.int64) % self.rows == 0)):
                shorter = np.array(value)
                shorter.flat[place] //= self.rows
                yield _Way(shorter)
        for axis in (axis for axis, n in enumerate(value.shape) if n and n % self.rows == 0):
            parts = self._by_row(value, axis)
            if numbers_the_rows := integers and bool(np.all(np.equal(parts.T, np.arange(self.rows)))):
                yield _Way(np.zeros_like(parts[0]))
            yield _Way(value, axis, last_resort=numbers_the_rows)

    def _random(self, cut: Cut, square: bool) -> Any:
        """Whole numbers are 0 or 1, which can index anything. A ``square`` matrix can be factorised."""
        if np.dtype(cut.variable.dtype).kind != "f":
            return self._rng.integers(2, size=cut.shape).astype(cut.variable.dtype)
        values = self._rng.uniform(0.1, 0.9, cut.shape)
        if square and len(cut.shape) > 1 and cut.shape[-1] == cut.shape[-2]:
            values = values + values.swapaxes(-1, -2) + 2 * cut.shape[-1] * np.eye(cut.shape[-1])
        return values.astype(cut.variable.dtype)

    def _by_trial(self, node: Any, inputs: list[Any]) -> list[Cut]:
        square = isinstance(node.op, Blockwise)
        trial = [self._random(value, square) if isinstance(value, Cut) else value for value in inputs]
        given = dict(zip(node.inputs, trial, strict=True))
        wholes = interpret(node.outputs, given)
        options: list[Any] = [[value] if isinstance(value, Cut) else self._ways(value) for value in inputs]
        choices = sorted(
            itertools.islice(itertools.product(*options), _MOST_WAYS),
            key=lambda ways: sum(isinstance(way, _Way) and way.last_resort for way in ways),
        )
        for ways in choices:
            try:
                with quiet():
                    axes = self._axes_of_rows(node, ways, given, wholes)
            except Exception:  # each Op has its own way of saying that these inputs do not fit together
                continue
            if axes:
                outputs = node.op.make_node(*map(self._variable, node.inputs, ways)).outputs
                return list(map(self._shaped, outputs, map(np.shape, wholes), axes))
        raise MixedRowsError(node.op)

    def _axes_of_rows(
        self, node: Any, ways: Sequence[Any], given: Mapping[Any, Any], wholes: list[Any]
    ) -> list[int]:
        """For each output, the axis along which these ``ways`` give its rows; none if they do not."""
        inputs, parts = [], {}
        for original, way in zip(node.inputs, ways, strict=True):
            if way.axis is None:
                inputs.append(self._variable(original, way))
            else:
                values = self._by_row(given[original], way.axis)
                inputs.append(pt.tensor(dtype=original.dtype, shape=values.shape[1:]))
                parts[inputs[-1]] = values
        outputs = node.op.make_node(*inputs).outputs
        axes: list[int] = []
        for row in {0, 1, self.rows // 2, self.rows - 1}:
            results, axes = interpret(outputs, {v: values[row] for v, values in parts.items()}), []
            for result, whole in zip(results, wholes, strict=True):
                (axis,) = np.flatnonzero(np.not_equal(np.shape(result), np.shape(whole))).tolist()
                wanted = self._by_row(whole, axis)[row]
                rtol = atol = 1e-3 if whole.dtype == np.float32 else 1e-9
                if wanted.shape != result.shape or not np.allclose(result, wanted, rtol, atol, True):
                    return []
                axes.append(axis)
        return axes

    def _shaped(self, variable: Any, whole: tuple[int, ...], axis: int) -> Cut:
        """PyTensor broadcasts only along axes that it knows to have length 1."""
        shape = tuple(n // self.rows if a == axis else n for a, n in enumerate(whole))
        known = variable.type.broadcastable == tuple(n == 1 for n in shape)
        return Cut(variable if known else pt.specify_shape(variable, shape), whole, axis)


def _spans_rows(op: Any, cut: Cut) -> bool:
    return isinstance(op, All) and (op.axis is None or cut.axis in op.axis)


def _conjunction(op: Any, inputs: list[Any]) -> Cut:
    """PyMC joins a distribution's checks on all rows into one, by these Ops."""
    joins = isinstance(op, All | MakeVector | ScalarFromTensor | DimShuffle)
    if not (joins or isinstance(getattr(op, "scalar_op", None), ps.AND)):
        raise MixedRowsError(op)
    conditions = [value.variable.all() if isinstance(value, Cut) else np.all(value) for value in inputs]
    return Cut(pt.all(conditions), (), None)


def _checked(op: Any, checked: Cut, *conditions: Any) -> Cut:
    """A parameter out of its range gives its own row no density, and any other failed check gives NaN."""
    variable, failed = checked.variable, -np.inf if isinstance(op, CheckParameterValue) else np.nan
    for condition in conditions:
        if not isinstance(condition, Cut):
            if not np.all(condition):
                raise op.exc_type(op.msg)
        elif np.dtype(variable.dtype).kind == "f":
            variable = pt.switch(condition.variable, variable, np.array(failed, variable.dtype))
    return Cut(variable, checked.shape, checked.axis)
