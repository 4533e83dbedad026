"""Numba does not check an array of indices, so one that is out of range would read or write any memory."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph import FunctionGraph
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.type_other import NoneTypeT

from pymc_z import compat

_in_range = CheckAndRaise(IndexError, "index out of range")


def with_indices_checked(inputs: Sequence[Any], outputs: Sequence[Any]) -> FunctionGraph:
    """A copy, with the same inputs, that raises IndexError instead."""
    roots = [v for v in graph_inputs(outputs) if not isinstance(v, Constant) and v not in inputs]
    graph = FunctionGraph([*inputs, *roots], list(outputs), clone=True, copy_inputs=False)
    for node in graph.toposort():
        if isinstance(node.op, Scan):
            checked = compat.with_inner_graph(node.op, with_indices_checked).make_node(*node.inputs)
            graph.replace_all(zip(node.outputs, checked.outputs, strict=True))
        elif type(node.op).__name__.startswith(("AdvancedSubtensor", "AdvancedIncSubtensor")):
            _check(graph, node)
    return graph


def _check(graph: FunctionGraph, node: Any) -> None:
    first, axis = 2 if hasattr(node.op, "set_instead_of_inc") else 1, 0
    for index in compat.index_tuple(node.op, node.inputs[first:]):
        kind = getattr(index, "dtype", "")
        if "int" in kind and not isinstance(index, Constant):
            length = node.inputs[0].shape[axis]
            checked = _in_range(index, pt.all((index >= -length) & (index < length)))
            graph.change_node_input(node, node.inputs.index(index, first), checked)
        is_new_axis = index is None or isinstance(getattr(index, "type", None), NoneTypeT)
        axis += index.ndim if kind == "bool" else not is_new_axis
