"""A log density as a sum of terms, split as finely as its graph allows."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_z.graph.compiler.ties import scalar_name
from pymc_z.structure.density import Density, op_name


def terms_of(density: Density) -> list[Any]:
    """Vectors whose elements add up to the log density."""
    varying = density.varying

    def size(variable: Any) -> int:
        return int(np.size(density.value(variable)))

    def scalar(variable: Any) -> Any:
        return variable.reshape(()) if variable.ndim else variable

    def whole(variable: Any) -> list[tuple[Any, int]]:
        return [(variable.astype("float64").ravel(), size(variable))]

    def times(terms: list[tuple[Any, int]], factor: Any) -> list[tuple[Any, int]]:
        return [(term * factor, count) for term, count in terms]

    def spread(variable: Any, over: Any) -> list[tuple[Any, int]]:
        repeats = size(over) // max(size(variable), 1)
        return split(variable) if repeats == 1 else times(split(variable), float(repeats))

    def failures(condition: Any) -> list[tuple[Any, int]]:
        """-inf for each part of a condition that fails."""
        node = condition.owner
        if condition in varying and node and condition.dtype == "bool":
            if scalar_name(node) == "AND" or op_name(node) in ("MakeVector", "DimShuffle", "Reshape"):
                return [term for part in node.inputs if part.dtype == "bool" for term in failures(part)]
        return [(pt.switch(condition, np.float64(0), -np.inf).ravel(), size(condition))]

    def split(variable: Any) -> list[tuple[Any, int]]:
        node = variable.owner
        if variable not in varying or node is None or not variable.dtype.startswith(("float", "int64")):
            return whole(variable)
        name, operands, first = scalar_name(node), node.inputs, node.inputs[0]
        if op_name(node) in ("DimShuffle", "Reshape", "SpecifyShape") or name in ("Identity", "Cast"):
            keeps = variable.dtype == "float64" or first.dtype == variable.dtype
            return split(first) if keeps else whole(variable)
        if op_name(node) == "MakeVector" or (name == "Add" and op_name(node) != "Elemwise"):
            return [term for operand in operands for term in split(operand)]
        if op_name(node) == "Dot" and size(variable) == 1:
            return [((first.astype("float64").ravel() * operands[1].ravel()), size(first))]
        if op_name(node) != "Elemwise":
            return whole(variable)
        if name == "Add":
            return [term for operand in operands for term in spread(operand, variable)]
        if name == "Sub":
            return spread(first, variable) + times(spread(operands[1], variable), -1.0)
        if name == "Neg":
            return times(split(first), -1.0)
        if name == "Switch" and size(first) == 1 and operands[2] not in varying:
            if np.all(density.value(operands[2]) == -np.inf) and first.dtype == "bool":
                return spread(operands[1], variable) + failures(first)
        if name == "TrueDiv" and size(operands[1]) == 1:
            return _finer(times(split(first), 1.0 / scalar(operands[1]).astype("float64")), whole(variable))
        if name == "Mul":
            best = whole(variable)
            for k, operand in enumerate(operands):
                others = operands[:k] + operands[k + 1 :]
                if operand in varying and all(size(other) == 1 for other in others):
                    factor = pt.mul(np.float64(1), *map(scalar, others))
                    best = _finer(times(split(operand), factor), best)
            return best
        return whole(variable)

    return [pt.specify_shape(term, (count,)) for term, count in split(density.log_p) if count]


def _finer(one: list[tuple[Any, int]], other: list[tuple[Any, int]]) -> list[tuple[Any, int]]:
    return max(other, one, key=lambda terms: sum(count for _, count in terms))
