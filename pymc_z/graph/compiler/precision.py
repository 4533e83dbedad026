"""Evaluate a density's constants in double precision.

PyTensor stores a literal such as 2 or 0.5 in the smallest type that holds it, and takes its logarithm in
single precision. A sampler never notices, but log Z gains an error of about 1e-7 for each row of data.
"""

from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum


def _is_narrow(variable: Any) -> bool:
    return getattr(variable, "dtype", None) in ("float16", "float32")


def in_double_precision(graph: Any) -> Any:
    """The same graph, with its elementwise arithmetic and its sums in float64."""
    new: dict[Any, Any] = {}
    for node in toposort([graph]):
        op, inputs = node.op, [new.get(variable, variable) for variable in node.inputs]
        narrow = _is_narrow(node.outputs[0])
        if isinstance(op, Elemwise) and narrow and not isinstance(op.scalar_op, ps.Cast):
            outputs = op.make_node(*(v if v.dtype == "bool" else v.astype("float64") for v in inputs)).outputs
        elif inputs == node.inputs:
            continue
        elif isinstance(op, Sum) and narrow:
            outputs = [pt.sum(inputs[0], axis=op.axis, dtype="float64")]
        elif isinstance(op, Elemwise | DimShuffle | CheckAndRaise):
            outputs = op.make_node(*inputs).outputs
        else:  # any other Op may be bound to the types it was built with
            pairs = zip(inputs, node.inputs, strict=True)
            inputs = [v.astype(old.dtype) if _is_narrow(old) else v for v, old in pairs]
            outputs = node.clone_with_new_inputs(inputs).outputs
        new.update(zip(node.outputs, outputs, strict=True))
    return new.get(graph, graph)
