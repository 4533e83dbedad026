"""A log density as a graph with an input for each variable, and with every shape known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pymc_z import compat
from pymc_z.errors import quiet
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret, value_of
from pymc_z.graph.rebuilding import inlined, rebuilt
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.locking import cached_property

TAKING = "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"
PLACING = "IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"
CHECKING = "CheckAndRaise", "Assert", "CheckParameterValue"
_SHAPES = "Shape", "Shape_i"
_SIZED_FROM_INPUT = dict.fromkeys(("Nonzero", "Unique", "ARange", "AllocEmpty", "Eye", "Tri"), 0)
_SIZED_FROM_INPUT |= dict.fromkeys(("Alloc", "Repeat", "Reshape", "Split"), 1)
_SCATTERED_POINTS, _MOST_OPERANDS = 4, 24
UNDEFINED = ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError
"""By these an Op says that it has no value at a point, as where a check fails or an index is too large."""


@dataclass(frozen=True, eq=False)
class Part:
    """A variable: its ``input``, its ``places`` in the flat vector, and its `Dequantisation` levels."""

    name: str
    input: Any
    places: Integers
    levels: Floats
    transformed: bool

    @property
    def size(self) -> int:
        return self.places.size

    @property
    def is_real(self) -> bool:
        return not self.levels.any()

    @property
    def is_finite(self) -> bool:
        """Whether it has finitely many values."""
        return bool(np.all((self.levels > 0) & (self.levels < np.inf)))


def places_of(parts: Sequence[Part]) -> Integers:
    return np.concatenate([np.zeros(0, np.int64), *(part.places for part in parts)])


def op_name(node: Any) -> str:
    """That of the core of a batched Op. A user's Op, which may share one of PyTensor's names, has none."""
    op = getattr(node.op, "core_op", node.op)
    return type(op).__name__ if type(op).__module__.startswith(("pytensor.", "pymc.")) else ""


def own_scalar_name(node: Any) -> str:
    """That of PyTensor's own elementwise operation or reduction. Any other Op has none."""
    kind = type(getattr(node.op, "scalar_op", None))
    return kind.__name__ if op_name(node) and kind.__module__.startswith("pytensor.") else ""


def is_dense(variable: Any) -> bool:
    """A sparse matrix's type is a kind of tensor's too."""
    return type(getattr(variable, "type", None)) is pt.TensorType


def taken(vector: Any, places: Integers) -> Any:
    """A vector of these elements. PyTensor would read a NumPy index one element at a time."""
    return vector[pt.constant(places.ravel())]


def evaluated(outputs: Sequence[Any], given: dict[Any, Any]) -> list[Any] | None:
    """By PyTensor's own Python code. None if an Op has no value there."""
    try:
        with quiet():
            return interpret(outputs, given)
    except UNDEFINED:
        return None


def varying(outputs: Sequence[Any], inputs: Sequence[Any]) -> set[Any]:
    """``inputs``, and the variables whose values depend on them."""
    return {*inputs, *(variable for node in downstream(outputs, inputs) for variable in node.outputs)}


def downstream(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The nodes whose values depend on ``inputs``, in order. A shape does not."""
    reached, nodes = set(inputs), []
    for node in toposort(outputs):
        if not reached.isdisjoint(node.inputs) and op_name(node) not in _SHAPES:
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def joined(inputs: Sequence[Any], graphs: Sequence[Any], x: Any, start: int = 0) -> list[Any]:
    """``graphs``, with ``inputs`` cut one after another from the vector ``x``."""
    ends = np.cumsum([start, *(v.type.shape[0] for v in inputs)]).tolist()
    cuts = {v: v.type.filter_variable(x[a:b]) for v, a, b in zip(inputs, ends, ends[1:], strict=False)}
    return clone_replace(list(graphs), cuts)


@dataclass(frozen=True, eq=False)
class Density:
    """``probe`` is a flat vector of the whole model, of which ``parts`` may be only some."""

    parts: list[Part]
    log_p: Any
    probe: Floats

    def given(self, x: Floats) -> dict[Any, Any]:
        return {part.input: x[part.places] for part in self.parts}

    def at(self, x: Floats) -> float:
        """NaN where it is not defined."""
        values = evaluated([self.log_p], self.given(x))
        return float(values[0]) if values else np.nan

    def values_at(self, x: Floats) -> dict[Any, Any] | None:
        """Of all the variables in the graph, if it is defined there."""
        variables = [variable for node in toposort([self.log_p]) for variable in node.outputs]
        values = evaluated(variables, given := self.given(x))
        return None if values is None else given | dict(zip(variables, values, strict=True))

    @cached_property
    def _values(self) -> dict[Any, Any] | None:
        return self.values_at(self.probe)

    @property
    def is_defined(self) -> bool:
        """At the probe, from which shapes and data are read."""
        return self._values is not None

    @cached_property
    def varying(self) -> set[Any]:
        """The variables of the graph that are no matter of the data alone."""
        return varying([self.log_p], [part.input for part in self.parts])

    def value(self, variable: Any) -> Any:
        """Of any variable in the graph, at the probe."""
        return value_of(variable, self._values or {})

    def compiled(self, value: Any, vector: Any, parts: Sequence[Part], outputs: int) -> Batched:
        """Of these ``parts``, one after another."""
        probe = self.probe[places_of(parts)]
        x = pt.tensor("x", shape=probe.shape, dtype="float64")
        graphs = joined([part.input for part in parts], [value, vector], x)
        return GraphFunction(x, *graphs).bind(probe, outputs)


def _in_short_sums(node: Any, inputs: list[Any]) -> list[Any] | None:
    """PyTensor's Python code cannot take the long sums that its rewrites make of variables in a loop."""
    if len(inputs) <= _MOST_OPERANDS or own_scalar_name(node) not in ("Add", "Mul", "AND", "OR"):
        return None
    while len(inputs) > _MOST_OPERANDS:
        inputs = [*inputs[_MOST_OPERANDS:], node.op(*inputs[:_MOST_OPERANDS])]
    return [node.op(*inputs).astype(node.outputs[0].dtype)]


def read(space: Space) -> Density | None:
    """None if a shape in the graph depends on a variable's value, or if none can be read at the probe."""
    inputs, log_p = space.by_variable()
    (log_p,) = rebuilt(rebuilt([log_p], inlined), _in_short_sums)
    changing = varying([log_p], inputs)
    if any(not changing.isdisjoint(_sizing_inputs(node)) for node in downstream([log_p], inputs)):
        return None
    levels, transforms, parts = space.bins().levels, space.model.rvs_to_transforms, []
    for slot, variable in zip(space.slots, inputs, strict=True):
        places = np.arange(space.dim)[slot.span]
        parts.append(Part(slot.name, variable, places, levels[places], bool(transforms[slot.variable])))
    probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
    as_given = Density(parts, log_p, probe)
    if not (as_given.is_defined and _users_ops_keep_their_shapes(as_given)):
        return None

    def known_shapes(node: Any, _: list[Any]) -> list[Any] | None:
        is_shape = op_name(node) in _SHAPES
        return [pt.constant(as_given.value(node.outputs[0]), dtype="int64")] if is_shape else None

    empty = {part.input: pt.constant(np.zeros(0)) for part in parts if not part.size}
    return Density([part for part in parts if part.size], rebuilt([log_p], known_shapes, empty)[0], probe)


def _users_ops_keep_their_shapes(density: Density) -> bool:
    """Their code cannot be read, so it is tried."""
    nodes = downstream([density.log_p], [part.input for part in density.parts])
    unknown = [v for node in nodes if not op_name(node) for v in node.outputs if is_dense(v)]
    unknown, rng = [v for v in unknown if None in v.type.shape], np.random.default_rng(0)
    shapes = [np.shape(density.value(variable)) for variable in unknown]
    for _ in range(_SCATTERED_POINTS if unknown else 0):
        values = evaluated(unknown, density.given(density.probe + rng.normal(size=density.probe.size)))
        if values and list(map(np.shape, values)) != shapes:
            return False
    return True


def _sizing_inputs(node: Any) -> list[Any]:
    """Those whose values set the shape of its result."""
    if (name := op_name(node)) in _SIZED_FROM_INPUT:
        return list(node.inputs[_SIZED_FROM_INPUT[name] :])
    if isinstance(node.op, Scan):
        return list(node.inputs if node.op.info.as_while else node.inputs[:1])
    if name not in TAKING + PLACING:
        return []
    op = getattr(node.op, "core_op", node.op)
    index = compat.index_tuple(op, node.inputs[1 if name in TAKING else 2 :])
    bounds = [
        end for entry in index if isinstance(entry, slice) for end in (entry.start, entry.stop, entry.step)
    ]
    masks = [entry for entry in index if getattr(entry, "dtype", None) == "bool"]
    return (
        bounds + masks + [entry for entry in index if type(getattr(entry, "type", 0)).__name__ == "SliceType"]
    )


def work(outputs: Sequence[Any], given: dict[Any, Any]) -> float:
    """The numbers that computing ``outputs`` from what is ``given`` reads. A loop counts as too many."""
    reached, random, read = set(given), set[Any](), list(outputs)
    for node in toposort(outputs, blockers=list(given)):
        # Such as a mixture's component, which stands for a distribution and is never drawn.
        if any(isinstance(variable.type, RandomType) or variable in random for variable in node.inputs):
            random.update(node.outputs)
        if not reached.isdisjoint(node.inputs):
            if isinstance(node.op, Scan):
                return np.inf
            reached.update(node.outputs)
            read += node.inputs
    arrays = [
        variable for variable in read if isinstance(variable.type, pt.TensorType) and variable not in random
    ]
    values = evaluated(arrays, given)
    return np.inf if values is None else float(sum(map(np.size, values)))
