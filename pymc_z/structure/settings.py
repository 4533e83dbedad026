"""Terms at many settings of their labels, as one graph of the other variables.

Whatever depends on the labels alone is computed here, so the graph is small and its indices are constants.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.elemwise import CAReduce

from pymc_z import compat
from pymc_z.errors import quiet
from pymc_z.graph.compiler.lowering import performer
from pymc_z.graph.compiler.tensor_ops import BATCHED
from pymc_z.graph.compiler.ties import is_real
from pymc_z.runtime.arrays import Floats
from pymc_z.structure.density import (
    CHECKING,
    PLACING,
    TAKING,
    UNDEFINED,
    Density,
    Part,
    downstream,
    is_dense,
    op_name,
    own_scalar_name,
    taken,
    varying,
)
from pymc_z.structure.terms import Term, density_of

MOST_NUMBERS = 2**24  # in one array, over all settings
_VECTORISED = {"DimShuffle", "Softmax", "LogSoftmax", "CumOp", "ExtractDiag", "Argmax", *BATCHED}
_NO_SLOPE_TO_MULTIPLY = "Add", "Sub", "Neg", "Switch", "Second", "Cast", "Identity"


def at_settings(
    density: Density, terms: Sequence[Term], settings: dict[Part, Floats]
) -> list[Floats | Any] | None:
    """Each term with a row for each setting: a graph, or an array if it reads nothing but the labels.

    None if an Op fails at some setting, or might: its error would be charged to all the others.
    """
    batch = _Batch(density_of(density, terms), settings)
    if not all(map(batch.take, downstream([term.graph for term in terms], list(batch.values)))):
        return None
    rows = [batch.graphs[t.graph] if t.graph in batch.graphs else batch.array(t.graph) for t in terms]
    return [own.reshape((batch.count, term.size)) for own, term in zip(rows, terms, strict=True)]


class _Batch:
    """``values`` are at the probe, for each setting. ``graphs`` are for what also reads other variables."""

    def __init__(self, density: Density, settings: dict[Part, Floats]) -> None:
        self.values: dict[Any, Any] = {part.input: list(rows) for part, rows in settings.items()}
        self.graphs: dict[Any, Any] = {}
        self.count, self._value = len(next(iter(settings.values()))), density.value
        self._free = varying([density.log_p], [p.input for p in density.parts if p not in settings])

    def array(self, variable: Any) -> Any:
        return np.array(self.values[variable], variable.dtype)

    def _shape(self, variable: Any) -> tuple[int, ...]:
        return np.shape(self._value(variable))

    def _each(self, variables: Sequence[Any]) -> list[list[Any]]:
        columns = [self.values.get(v) or [self._value(v)] * self.count for v in variables]
        return [[column[k] for column in columns] for k in range(self.count)]

    def take(self, node: Any) -> bool:
        """Whether this node, which reads the labels, could be added."""
        if any(is_dense(v) and self.count * math.prod(self._shape(v)) > MOST_NUMBERS for v in node.outputs):
            return False
        try:
            with quiet():
                results = list(map(performer(node), self._each(node.inputs)))
        except UNDEFINED:
            return False
        self.values |= dict(zip(node.outputs, map(list, zip(*results, strict=True)), strict=True))
        if any(is_dense(v) and {*map(np.shape, self.values[v])} != {self._shape(v)} for v in node.outputs):
            return False
        if self._free.isdisjoint(node.inputs):
            return True
        if (graphs := self._graphs_of(node)) is not None:
            self.graphs |= dict(zip(node.outputs, graphs, strict=True))
        return graphs is not None

    def _operand(self, variable: Any) -> Any:
        """With an axis for the settings only if it reads the labels."""
        if variable in self.graphs:
            return self.graphs[variable]
        if variable in self.values:
            return pt.constant(self.array(variable))
        return variable if variable in self._free else pt.constant(np.asarray(self._value(variable)))

    def _spread(self, variable: Any, shape: tuple[int, ...]) -> Any:
        own = self._operand(variable)
        if variable in self.values:
            own = pt.expand_dims(own, tuple(range(1, 1 + len(shape) - variable.ndim)))
        return pt.broadcast_to(own, (self.count, *shape))

    def _graphs_of(self, node: Any) -> Sequence[Any] | None:
        name, first, out = op_name(node), node.inputs[0], node.outputs[0]
        if not (name and is_dense(first) and all(map(is_dense, node.outputs))):
            return None
        is_batched = hasattr(node.op, "core_op")
        if not is_batched and name in TAKING + PLACING:
            return self._indexed(node)
        if not is_batched and name in ("Reshape", "SpecifyShape", *CHECKING):
            same = self._spread(first, self._shape(first)).reshape((self.count, *self._shape(out)))
            return [same] if self._free.isdisjoint(node.inputs[1:]) else None
        if not all(map(is_dense, node.inputs)):
            return None
        if not is_batched and name == "Alloc":
            return [self._spread(first, self._shape(out))]
        if not is_batched and name == "MakeVector":
            return [pt.stack([self._spread(v, ()) for v in node.inputs], axis=1)]
        if not is_batched and name == "Join":
            axis, *pieces = (node.op.axis, *node.inputs) if hasattr(node.op, "axis") else node.inputs
            axis = int(self._value(axis) if is_dense(axis) else axis) % out.ndim
            return [pt.concatenate([self._spread(v, self._shape(v)) for v in pieces], axis + 1)]
        if name == "Elemwise":
            return self._elementwise(node)
        if not (name in _VECTORISED or is_batched or isinstance(node.op, CAReduce)):
            return None
        operands = list(map(self._operand, node.inputs))
        stand_ins = [pt.tensor(dtype=v.dtype, shape=self._shape(v)) for v in node.inputs]
        single = node.op.make_node(*stand_ins).outputs
        return vectorize_graph(single, dict(zip(stand_ins, operands, strict=True)))

    def _elementwise(self, node: Any) -> Sequence[Any]:
        """A setting that is impossible has no weight, but 0 times the slope of its log 0 would be NaN."""
        operands, name = [self._operand(variable) for variable in node.inputs], own_scalar_name(node)
        outputs, values = node.op.make_node(*operands).outputs, self.array(node.outputs[0])
        is_steep = name == "Sqrt" or (name == "Pow" and not values.all())
        if name in _NO_SLOPE_TO_MULTIPLY or not (is_steep or not np.isfinite(values).all()):
            return outputs
        size = abs(disconnected_grad(outputs[0]))
        is_plain = (size < np.inf) & (size > 0) if is_steep else size < np.inf
        guarded = [
            pt.switch(is_plain, own, disconnected_grad(own)) if v in self._free and is_real(v) else own
            for v, own in zip(node.inputs, operands, strict=True)
        ]
        return node.op.make_node(*guarded).outputs

    def _indexed(self, node: Any) -> Sequence[Any] | None:
        """By one index into the flattened array."""
        first, is_taking = node.inputs[0], op_name(node) in TAKING
        indices, shape = node.inputs[1 if is_taking else 2 :], self._shape(first)
        if not self._free.isdisjoint(indices) or getattr(node.op, "ignore_duplicates", False):
            return None
        whole = np.arange(math.prod(shape)).reshape(shape)
        is_shared = is_taking and first not in self.values
        places = np.array(
            [
                whole[compat.index_tuple(node.op, own)] + (0 if is_shared else k * whole.size)
                for k, own in enumerate(self._each(indices))
            ]
        )
        if is_taking:
            return [taken(self._operand(first).ravel(), places).reshape(places.shape)]
        if node.inputs[1].ndim >= places.ndim:
            return None
        place = pt.set_subtensor if node.op.set_instead_of_inc else pt.inc_subtensor
        new = self._spread(node.inputs[1], places.shape[1:]).ravel()
        old = taken(self._spread(first, shape).ravel(), places)
        return [place(old, new).reshape((self.count, *shape))]
