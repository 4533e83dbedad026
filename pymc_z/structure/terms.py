"""A log density as a sum of terms, split as finely as its graph allows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_z.structure.density import Density, Part, is_dense, op_name, own_scalar_name, varying

_REARRANGING = "DimShuffle", "Reshape", "SpecifyShape"
_DEEPEST = 64  # a recurrence that was written as a loop could otherwise exhaust the stack


class Term(NamedTuple):
    """Each of its elements is added to the log density."""

    graph: Any
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def reading(terms: Sequence[Term], parts: Sequence[Part]) -> list[Term]:
    """Those that depend on any of ``parts``."""
    reached = varying([term.graph for term in terms], [part.input for part in parts])
    return [term for term in terms if term.graph in reached]


def total_of(terms: Sequence[Term]) -> Any:
    return pt.stack([np.float64(0), *(term.graph.sum() for term in terms)]).sum()


def density_of(density: Density, terms: Sequence[Term]) -> Density:
    """With only these terms."""
    return Density(density.parts, total_of(terms), density.probe)


def terms_of(density: Density) -> list[Term]:
    return [term for term in _Splitter(density).split(density.log_p) if term.size]


def _times(terms: list[Term], factor: Any) -> list[Term]:
    return [Term(graph * factor, shape) for graph, shape in terms]


def _finest(*splits: list[Term]) -> list[Term]:
    return max(splits, key=lambda terms: sum(term.size for term in terms))


def _scalar(variable: Any) -> Any:
    return (variable.reshape(()) if variable.ndim else variable).astype("float64")


def _kind(node: Any) -> str:
    """A batched Op may broadcast its inputs, and a sparse one shares names with the dense."""
    is_plain = not hasattr(node.op, "core_op") or op_name(node) == "Dot"
    return op_name(node) if is_plain and is_dense(node.inputs[0]) and is_dense(node.outputs[0]) else ""


class _Splitter:
    def __init__(self, density: Density) -> None:
        self._value, self._varying = density.value, density.varying
        self._splits, self._depth = dict[Any, list[Term]](), 0

    def _size(self, variable: Any) -> int:
        return math.prod(np.shape(self._value(variable)))

    def _whole(self, variable: Any) -> list[Term]:
        return [Term(variable.astype("float64"), np.shape(self._value(variable)))]

    def _spread(self, variable: Any, over: Any) -> list[Term]:
        """Of an operand that is broadcast."""
        repeats = self._size(over) // max(self._size(variable), 1)
        return self.split(variable) if repeats == 1 else _times(self.split(variable), np.float64(repeats))

    def _failures(self, condition: Any) -> list[Term]:
        """-inf for each part of a condition that fails."""
        if not self._size(condition):
            return []
        if condition in self._varying and (node := condition.owner) and (kind := _kind(node)):
            parts = node.inputs[:1] if kind in _REARRANGING else node.inputs
            is_conjunction = own_scalar_name(node) == "AND" or kind in ("MakeVector", *_REARRANGING)
            if is_conjunction and all(part.dtype == "bool" for part in parts):
                return [term for part in parts for term in self._failures(part)]
        return [Term(pt.switch(condition, np.float64(0), -np.inf), np.shape(self._value(condition)))]

    def split(self, variable: Any) -> list[Term]:
        """Terms with the same sum as this variable's elements."""
        if not self._size(variable):
            return []
        if variable not in self._splits:
            self._depth += 1
            terms = self._split(variable) if self._depth <= _DEEPEST else self._whole(variable)
            self._depth -= 1
            # More terms than variables are copies, which double with each step of some recurrences.
            is_few = len(terms) <= _DEEPEST + 2 * len(self._varying)
            self._splits[variable] = terms if is_few else self._whole(variable)
        return self._splits[variable]

    def _split(self, variable: Any) -> list[Term]:
        node, whole = variable.owner, self._whole(variable)
        if (
            variable not in self._varying
            or node is None
            or variable.dtype not in ("float64", "float32", "int64")
        ):
            return whole
        name, kind, (first, *rest) = own_scalar_name(node), _kind(node), node.inputs
        if not kind:
            return whole
        if kind in _REARRANGING or name == "Identity" or (name == "Cast" and variable.dtype == "float64"):
            return self.split(first)
        if kind == "MakeVector" or (name == "Add" and kind == "Sum"):
            return [term for operand in node.inputs for term in self.split(operand)]
        if kind == "Dot" and self._size(variable) == 1 and is_dense(rest[0]):
            return [Term(first.astype("float64").ravel() * rest[0].ravel(), (self._size(first),))]
        if kind != "Elemwise":
            return whole
        if name == "Add":
            return [term for operand in node.inputs for term in self._spread(operand, variable)]
        if name == "Sub":
            return self._spread(first, variable) + _times(self._spread(rest[0], variable), -1.0)
        if name == "Neg":
            return _finest(whole, _times(self.split(first), -1.0))
        if name == "Switch" and self._is_a_check(*node.inputs):
            return self._spread(rest[0], variable) + self._failures(first)
        if name == "TrueDiv" and self._size(rest[0]) == 1:
            return _finest(whole, _times(self.split(first), 1 / _scalar(rest[0])))
        splits = [whole]
        for k, operand in enumerate(node.inputs if name == "Mul" else ()):
            others = [*node.inputs[:k], *node.inputs[k + 1 :]]
            if operand in self._varying and all(self._size(other) == 1 for other in others):
                splits.append(_times(self.split(operand), math.prod(map(_scalar, others))))
        return _finest(*splits)

    def _is_a_check(self, condition: Any, passed: Any, failed: Any) -> bool:
        """PyMC makes one of all the elements of a distribution's parameters."""
        is_single = self._size(condition) == 1 and condition.dtype == "bool"
        return is_single and failed not in self._varying and bool(np.all(self._value(failed) == -np.inf))
