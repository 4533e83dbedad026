"""Numba does not check an array of indices, so one that is out of range would read or write any memory."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph import FunctionGraph
from pytensor.graph.basic import Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.type_other import NoneTypeT

from pymc_z import compat
from pymc_z.graph.compiler.ties import nodes_within
from pymc_z.graph.rebuilding import inlined, rebuilt

_in_range = CheckAndRaise(IndexError, "index out of range")


def with_indices_checked(outputs: Sequence[Any]) -> list[Any]:
    """A copy that raises IndexError instead."""
    return rebuilt(rebuilt(outputs, _opened), _checked)


def _has_an_index_array(node: Any) -> bool:
    name = type(getattr(node.op, "core_op", node.op)).__name__
    return name.startswith(("AdvancedSubtensor", "AdvancedIncSubtensor"))


def _holds_one(node: Any) -> bool:
    return any(map(_has_an_index_array, nodes_within(getattr(node.op, "inner_outputs", ()))))


def _opened(node: Any, inputs: list[Any]) -> list[Any] | None:
    return inlined(node, inputs) if _holds_one(node) else None


def _checked(node: Any, inputs: list[Any]) -> list[Any] | None:
    if isinstance(node.op, Scan) and _holds_one(node):
        op = compat.with_inner_graph(
            node.op, lambda own, outputs: FunctionGraph(own, with_indices_checked(outputs), clone=True)
        )
        return op.make_node(*inputs).outputs
    if not _has_an_index_array(node):
        return None
    op = getattr(node.op, "core_op", node.op)
    first, batch = (
        2 if hasattr(op, "set_instead_of_inc") else 1,
        0 if op is node.op else node.op.batch_ndim(node),
    )
    indices, axis = inputs[first:], batch
    for index in compat.index_tuple(op, inputs[first:]):
        kind = getattr(index, "dtype", "")
        if "int" in kind and not isinstance(index, Constant):
            length = inputs[0].shape[axis]
            indices[indices.index(index)] = _in_range(index, pt.all((index >= -length) & (index < length)))
        is_new_axis = index is None or isinstance(getattr(index, "type", None), NoneTypeT)
        axis += index.ndim - batch if kind == "bool" else not is_new_axis
    return node.op.make_node(*inputs[:first], *indices).outputs
