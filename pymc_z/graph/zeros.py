"""Follow zeros through a model's graph, to see which scales vanish and which variables nothing then reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_z.graph.compiler.lowering import drawn, performer
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.priors.wrappers import op_name
from pymc_z.graph.probes import Point
from pymc_z.runtime.arrays import Flags

_KEEPING = {"Neg", "Abs", "Sqr", "Sqrt", "Cast", "Identity", "ViewOp", "SpecifyShape", "TrueDiv"}
# On arrays of 0 and 1, these give 0 just where they would whatever the 1s stood for.
_OF_ALL = {"Add", "Mul", "Dot", "Sum", "MakeVector", "Join", "DimShuffle", "Reshape", "Alloc", "CumOp"}
_OF_ALL |= {"Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "StructuredDot"}


class Zeros:
    """Where each graph is 0 for all values of the free variables, once some are `known` to be."""

    def __init__(self, model: pm.Model, example: Point) -> None:
        self._random, self._example = set(model.basic_RVs), example
        self._known: dict[Any, Flags] = {}
        self._found: dict[Any, Flags | None] = {}

    def know(self, rv: Any, where: Flags) -> None:
        if where.any():
            self._known[rv], self._found = where, {}

    def of(self, graph: Any) -> Flags | None:
        """None if it has no zero that owes anything to those known."""
        stack = [graph]
        while stack:  # graphs may be deeper than Python's stack
            if (top := stack[-1]) in self._found:
                stack.pop()
            elif top.owner is None or top in self._random:
                self._found[top] = self._known.get(top)
            elif missing := [v for v in top.owner.inputs if v not in self._found]:
                stack += missing
            else:
                where = (
                    self._through(top) if any(self._found[v] is not None for v in top.owner.inputs) else None
                )
                self._found[top] = where if where is not None and where.any() else None
        return self._found[graph]

    def _value(self, graph: Any) -> Any:
        return drawn([graph], self._example, np.random.default_rng(0))[0]

    def _through(self, graph: Any) -> Flags | None:
        node, name = graph.owner, op_name(graph)
        if name == "Blockwise":
            name = type(node.op.core_op).__name__
        first, last = self._found[node.inputs[0]], node.inputs[-1]
        is_power = name == "Pow" and not self._random.intersection(ancestors([last]))
        if name in _KEEPING or (is_power and np.all(self._value(last) > 0)):
            return None if first is None else np.broadcast_to(first, np.shape(self._value(graph)))
        if name not in _OF_ALL:
            return None
        inputs = []
        for variable in node.inputs:
            value, where = self._value(variable), self._found[variable]
            if not isinstance(variable.type, pt.TensorType) and hasattr(value, "nnz"):
                value = abs(value)
            elif name in ("Add", "Mul", "Dot") or (
                isinstance(variable.type, pt.TensorType) and is_real(variable)
            ):
                where = value == 0 if isinstance(variable, Constant) else where
                value = (np.ones(np.shape(value)) if where is None else ~where).astype(variable.dtype)
            elif name not in ("Alloc", "Reshape") and self._random.intersection(ancestors([variable])):
                # An index that varies may pick any element.
                is_zero = "Subtensor" in name and first is not None and first.all()
                return np.full(np.shape(self._value(graph)), is_zero)
            inputs.append(np.asarray(value) if isinstance(variable.type, pt.TensorType) else value)
        return np.asarray(performer(node)(inputs)[0]) == 0

    def is_all(self, graph: Any) -> bool:
        where = self.of(graph) if self._known else None
        return where is not None and bool(where.all())

    def live(self, graphs: Iterable[Any], ends: Iterable[Any] = ()) -> set[Any]:
        """The ancestors on whose values these graphs depend, as far as ``ends``."""
        stack, found, ends = list(graphs), set[Any](), set(ends)
        while stack:
            if (top := stack.pop()) not in found:
                found.add(top)
                stack += top.owner.inputs if top.owner and top not in ends and not self.is_all(top) else []
        return found
