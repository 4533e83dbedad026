"""A relation between two graphs, and a plainer one that holds at the same points.

exp(b) > 1 is b > 0, and expit(u) = expit(v) is u = v. What is left is often affine in some variable.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort

from pymc_z.graph.compiler.lowering import interpret, performer
from pymc_z.graph.compiler.scalar_ops import is_pytensors_own
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.priors.wrappers import op_name
from pymc_z.graph.probes import Point, values_at
from pymc_z.graph.rebuilding import rebuilt
from pymc_z.graph.rewriting import replaced, variables_read
from pymc_z.runtime.arrays import Integers

_INVERSES: dict[str, Callable[[Any], Any]] = {
    "Neg": pt.neg,
    "Exp": pt.log,
    "Expm1": pt.log1p,
    "Log": pt.exp,
    "Log1p": pt.expm1,
    "Log2": pt.exp2,
    "Log10": lambda y: 10.0**y,
    "Sqrt": lambda y: pt.sqrt(y) ** 4,
    "Sigmoid": lambda y: pt.log(y) - pt.log1p(-y),
    "Softplus": lambda y: y + pt.log(-pt.expm1(-y)),
    "Tanh": pt.arctanh,
    "Erf": pt.erfinv,
    "Erfc": pt.erfcinv,
}
_FALLING = {"Neg", "Erfc"}
_VIEWS = {"Identity", "ViewOp", "SpecifyShape"}
_MOVES = {"Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "DimShuffle", "Reshape", "Alloc"}
_KINKS = {"Abs", "Sign", "Clip", "Maximum", "Minimum", "ScalarMaximum", "ScalarMinimum", "Max", "Min", "Mod"}
_KINKS |= {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "IntDiv", "SortOp", "Scan"}
_DEEPEST = 30


@dataclass(frozen=True, eq=False)
class Relation:
    """left = right, left > right or left >= right, in each element. ``text`` is the claim that it came from.

    If it ``is_count``, it has isolated values, so an equality has positive probability. Where the two sides
    meet, the difference of those that were written changes exp(``log_slope``) times as fast as theirs.
    """

    left: Any
    right: Any
    kind: str
    text: str
    is_count: bool = False
    log_slope: Any = None

    def mapped(self, change: Callable[[Any], Any]) -> "Relation":
        return replace(self, left=change(self.left), right=change(self.right))

    def holds(self) -> Any:
        if self.kind == "=":
            return abs(self.left - self.right) <= 1e-12 * abs(self.left)
        return self.left > self.right if self.kind == ">" else self.left >= self.right


def is_smooth(relation: Relation, model: pm.Model) -> bool:
    """Whether it has no step or kink, so that what its gradient shows at some points holds at all."""
    sides = rebuilt([relation.left, relation.right], _without_abs, {rv: rv for rv in model.basic_RVs})
    varying = set(variables_read(model, sides))
    for node in toposort(sides, blockers=model.basic_RVs):
        name = op_name(node.outputs[0])
        if not varying.isdisjoint(node.inputs) and name not in ("Shape", "Shape_i"):
            if name in _KINKS or not is_pytensors_own(node.op):
                return False
            varying.update(node.outputs)
    return all(hasattr(v, "dtype") and is_real(v) for v in varying)


def _without_abs(node: Any, inputs: Sequence[Any]) -> list[Any] | None:
    """|x|², as in a norm, has no kink."""
    if op_name(node.outputs[0]) == "Pow" and op_name(inputs[0]) == "Abs":
        power = pt.get_underlying_scalar_constant_value(inputs[1], raise_not_constant=False)
        if isinstance(power, np.ndarray | np.number) and power == 2:
            return [node.op(*inputs[0].owner.inputs, inputs[1])]
    return None


@dataclass(frozen=True)
class Simplifier:
    model: pm.Model
    points: Sequence[Point]

    def __call__(self, relation: Relation) -> Relation:
        """With vectors for sides."""
        places = np.arange(self._value(relation.left).size)
        left, right = (self._at(side, places, _DEEPEST) for side in (relation.left, relation.right))
        is_rising, log_slope = True, pt.zeros(len(places))
        for _ in range(_DEEPEST):
            if self._is_fixed(left):
                left, right, is_rising = right, left, not is_rising
            if self._is_fixed(left) or not (step := self._undone(left, right, relation.kind == "=")):
                break
            left, right, keeps_order, slope = step
            is_rising, log_slope = is_rising == keeps_order, log_slope + pt.log(abs(pt.as_tensor(slope)))
        left, right = (left, right) if is_rising else (right, left)
        return replace(relation, left=left, right=right, log_slope=log_slope)

    def _value(self, graph: Any) -> Any:
        return np.asarray(interpret([graph], self.points[0])[0])

    def _is_fixed(self, graph: Any) -> bool:
        return not variables_read(self.model, [graph])

    def _sign(self, graph: Any) -> int:
        """1 or -1 if it always has that sign, underflow aside; else 0."""
        values = np.concatenate([values_at([graph], point)[0].ravel() for point in self.points])
        is_zero = np.any(self._value(graph) == 0)
        return 0 if is_zero else int(np.any(values > 0)) - int(np.any(values < 0))

    def _at(self, graph: Any, places: Integers, depth: int) -> Any:
        """Those flat places of it, taken as early as they can be, so that its last Ops are elementwise."""
        node, name = graph.owner, op_name(graph)
        if node and depth and graph not in self.model.basic_RVs and not self._is_fixed(graph):
            if name in _VIEWS:
                return self._at(node.inputs[0], places, depth - 1)
            if isinstance(node.op, pt.elemwise.Elemwise) and len(node.outputs) == 1:
                shape, inputs = self._value(graph).shape, []
                # A graph that splits and joins again at each level would double in size with each.
                cost = 1 if sum(not self._is_fixed(v) for v in node.inputs) < 2 else _DEEPEST // 5
                for variable in node.inputs:
                    own = np.broadcast_to(self._numbered(variable), shape).ravel()[places]
                    inputs.append(self._at(variable, own, max(depth - cost, 0)))
                return node.op(*inputs)
            if name in _MOVES:
                inputs = [self._numbered(node.inputs[0]).astype(node.inputs[0].dtype)]
                moved = performer(node)(inputs + interpret(node.inputs[1:], self.points[0]))[0]
                return self._at(node.inputs[0], np.ravel(moved).astype(int)[places], depth - 1)
        return graph.flatten()[places]

    def _numbered(self, graph: Any) -> Integers:
        value = self._value(graph)
        return np.arange(value.size).reshape(value.shape)

    def _cancelled(self, left: Any, right: Any) -> tuple[Any, Any, bool, Any] | None:
        """As `_undone`, where both sides end in one link, or in the same shift or scaling."""
        name, inputs, others = op_name(left), left.owner.inputs, right.owner.inputs
        at = next(k for k, variable in enumerate(inputs) if not self._is_fixed(variable))
        if not (name in _INVERSES or name in ("Add", "Sub", "Mul") or (name, at) == ("TrueDiv", 0)):
            return None
        pairs = [pair for k, pair in enumerate(zip(inputs, others, strict=False)) if k != at]
        if len(inputs) != len(others) or not all(self._are_one_constant(*pair) for pair in pairs):
            return None
        own = inputs[at].type()
        output = left.owner.op(*inputs[:at], own, *inputs[at + 1 :])
        (slope,) = replaced([pt.grad(output.sum(), own)], {own: inputs[at]})
        sign = (-1 if name in _FALLING else 1) if name in _INVERSES else self._sign(slope)
        return (inputs[at], others[at], sign > 0, slope) if sign else None

    def _are_one_constant(self, a: Any, b: Any) -> bool:
        is_fixed = self._is_fixed(a) and self._is_fixed(b)
        return is_fixed and all(np.array_equal(*values_at([a, b], point)) for point in self.points[:2])

    def _undone(self, left: Any, right: Any, is_equality: bool) -> tuple[Any, Any, bool, Any] | None:
        """The sides without the last Op of ``left``; whether it keeps their order; and its slope."""
        name, inputs = op_name(left), left.owner.inputs
        if not self._is_fixed(right):
            return self._cancelled(left, right) if op_name(right) == name else None
        if name in _INVERSES:
            inverse = _INVERSES[name](right)
            return (
                (inputs[0], inverse, name not in _FALLING, 1.0)
                if np.isfinite(self._value(inverse)).all()
                else None
            )
        is_zero = not any(np.any(values_at([right], point)[0]) for point in self.points[:2])
        varying = [variable for variable in inputs if not self._is_fixed(variable)]
        if name == "Add" and len(varying) == 1:
            return varying[0], right - sum(v for v in inputs if v is not varying[0]), True, 1.0
        if name == "Sub" and self._is_fixed(inputs[0]):
            return inputs[1], inputs[0] - right, False, 1.0
        if name == "Sub" and (is_zero or len(varying) == 1):
            return inputs[0], inputs[1] if is_zero else right + inputs[1], True, 1.0
        if name in ("TrueDiv", "Reciprocal"):
            above, below = inputs if name == "TrueDiv" else (pt.ones(self._value(left).shape), inputs[0])
            if (sign := self._sign(below)) or is_equality:
                return above, right if is_zero else right * below, sign >= 0, 1 / below
        if name == "Mul" and len(inputs) == 2:
            for factor, other in sorted((inputs, inputs[::-1]), key=lambda pair: not self._is_fixed(pair[0])):
                if (is_zero or self._is_fixed(factor)) and (sign := self._sign(factor)):
                    return other, right if is_zero else right / factor, sign > 0, factor
        if name == "Sqr" or (name == "Pow" and self._is_fixed(inputs[1])):
            power = pt.as_tensor(2.0) if name == "Sqr" else inputs[1].astype("float64")
            if self._sign(inputs[0]) > 0 and self._sign(right) > 0 and (sign := self._sign(power)):
                return inputs[0], right ** (1 / power), sign > 0, 1.0
        return None
