"""A log density as a graph with an input for each variable, and with every shape known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pymc_z import compat
from pymc_z.errors import quiet
from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.compiler.lowering import interpret, value_of
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.locking import cached_property

TAKING = "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"
PLACING = "IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"
_SHAPES = "Shape", "Shape_i"
Rule = Callable[[Any, list[Any]], Sequence[Any] | None]
_SIZED_BY_VALUES = {"Nonzero": 0, "Unique": 0, "ARange": 0, "Alloc": 1, "Repeat": 1, "Reshape": 1, "Split": 1}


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
        """By PyTensor's own Python code."""
        with quiet():
            return float(interpret([self.log_p], self.given(x))[0])

    @cached_property
    def _values(self) -> dict[Any, Any]:
        variables = [variable for node in toposort([self.log_p]) for variable in node.outputs]
        with quiet():
            values = interpret(variables, given := self.given(self.probe))
        return given | dict(zip(variables, values, strict=True))

    @cached_property
    def varying(self) -> set[Any]:
        """The variables of the graph that are no matter of the data alone."""
        return varying([self.log_p], [part.input for part in self.parts])

    def value(self, variable: Any) -> Any:
        """Of any variable in the graph, at the probe."""
        return value_of(variable, self._values)

    def compiled(self, value: Any, vector: Any, parts: Sequence[Part], outputs: int) -> Batched:
        """Of these ``parts``, one after another."""
        probe = self.probe[places_of(parts)]
        x = pt.tensor("x", shape=probe.shape, dtype="float64")
        graphs = joined([part.input for part in parts], [value, vector], x)
        return GraphFunction(x, *graphs).bind(probe, outputs)


def rebuilt(outputs: Sequence[Any], rule: Rule, given: dict[Any, Any] | None = None) -> list[Any]:
    """A copy in which ``rule(node, its new inputs)`` gives each node's outputs, or None to keep its Op."""
    copies = dict(given or {})
    for node in toposort(outputs, blockers=list(copies)):
        inputs = [copies.get(variable, variable) for variable in node.inputs]
        if (results := rule(node, inputs)) is None:
            is_changed = given or any(new is not old for new, old in zip(inputs, node.inputs, strict=True))
            results = node.op.make_node(*inputs).outputs if is_changed else node.outputs
        copies |= dict(zip(node.outputs, results, strict=True))
    return [copies.get(output, output) for output in outputs]


def _inlined(node: Any, inputs: list[Any]) -> list[Any] | None:
    if not isinstance(op := node.op, OpFromGraph):
        return None
    return rebuilt(op.inner_outputs, _inlined, dict(zip(op.inner_inputs, inputs, strict=True)))


def read(space: Space) -> Density | None:
    """None if a shape in the graph depends on a variable's value."""
    inputs, log_p = space.by_variable()
    (log_p,) = rebuilt([log_p], _inlined)
    changing = varying([log_p], inputs)
    if any(not changing.isdisjoint(_sizing_inputs(node)) for node in downstream([log_p], inputs)):
        return None
    levels, transforms, parts = space.bins().levels, space.model.rvs_to_transforms, []
    for slot, variable in zip(space.slots, inputs, strict=True):
        places = np.arange(space.dim)[slot.span]
        parts.append(Part(slot.name, variable, places, levels[places], bool(transforms[slot.variable])))
    probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
    value = Density(parts, log_p, probe).value

    def known_shapes(node: Any, _: list[Any]) -> list[Any] | None:
        return [pt.constant(value(node.outputs[0]), dtype="int64")] if op_name(node) in _SHAPES else None

    return Density(parts, rebuilt([log_p], known_shapes)[0], probe)


def _sizing_inputs(node: Any) -> list[Any]:
    """Those whose values set the shape of its result."""
    if (name := op_name(node)) in _SIZED_BY_VALUES:
        return list(node.inputs[_SIZED_BY_VALUES[name] :])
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
    with quiet():
        return float(sum(map(np.size, interpret(arrays, given))))
