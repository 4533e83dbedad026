"""Copy a graph node by node, by a rule."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import toposort

Rule = Callable[[Any, list[Any]], Sequence[Any] | None]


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


def inlined(node: Any, inputs: list[Any]) -> list[Any] | None:
    """The rule that puts each `OpFromGraph`'s own nodes in its place."""
    if not isinstance(op := node.op, OpFromGraph):
        return None
    return rebuilt(op.inner_outputs, inlined, dict(zip(op.inner_inputs, inputs, strict=True)))
