"""Find the operations whose last bit matters.

A floor or a comparison turns a rounding error into a whole step. A continuous variable meets a step with
probability zero, but integers and data land on one all the time, as in floor(log(8) / log(2)).
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort

_ROUNDINGS = {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "IntDiv", "Mod"}
_COMPARISONS = {"LT", "LE", "GT", "GE", "EQ", "NEQ", "Sign"}
# Every integer's transform rounds one of these, and their only rational value, at 0, comes out right.
_IN_TRANSFORMS = {"Exp", "Sigmoid"}


def scalar_name(node: Any) -> str:
    return type(getattr(node.op, "scalar_op", node.op)).__name__


def is_real(variable: Any) -> bool:
    return getattr(variable, "dtype", "").startswith("float")


def nodes_within(outputs: Sequence[Any], blockers: Sequence[Any] = ()) -> Iterator[Any]:
    """Those of inner graphs too."""
    for node in toposort(outputs, blockers=blockers):
        yield node
        yield from nodes_within(getattr(node.op, "inner_outputs", ()))


def _rounds(node: Any) -> bool:
    if hasattr(node.op, "inner_outputs"):
        return any(map(_rounds, toposort(node.op.inner_outputs)))
    name = scalar_name(node)
    return name in _ROUNDINGS or (name == "Cast" and is_real(node.inputs[0]) and not is_real(node.outputs[0]))


def _compares(node: Any) -> bool:
    infinite = (isinstance(variable, Constant) and np.isinf(variable.data).all() for variable in node.inputs)
    return scalar_name(node) in _COMPARISONS and not any(infinite)


def exact_nodes(outputs: Sequence[Any], varying: Sequence[Any]) -> set[Any]:
    """The nodes that must round as NumPy does, given the inputs that vary between particles."""
    nodes, continuous = list(toposort(outputs, blockers=varying)), set(filter(is_real, varying))
    for node in nodes:
        if not continuous.isdisjoint(node.inputs) and scalar_name(node) not in _ROUNDINGS - {"Mod"}:
            continuous.update(filter(is_real, node.outputs))
    rounded: set[Any] = set()
    compared: set[Any] = set()
    exact = set()
    for node in reversed(nodes):
        name = scalar_name(node)
        if is_rounded := _rounds(node) or not rounded.isdisjoint(node.outputs):
            rounded.update(node.inputs)
        if is_rounded or _compares(node) or not compared.isdisjoint(node.outputs):
            compared.update(node.inputs)
            feeds_a_rounding = is_rounded and name not in _IN_TRANSFORMS
            if continuous.isdisjoint(node.outputs) or name == "TrueDiv" or feeds_a_rounding:
                exact.add(node)
    return exact
