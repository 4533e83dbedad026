"""From the loss of one row to the losses of many."""

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace, vectorize_graph

from pymc_z.errors import InputError
from pymc_z.graph.flat_graphs import derivative
from pymc_z.models.supports import Support

EnergyOf = Callable[[Any], Any]


def as_rows(values: Any) -> Any:
    rows = pt.as_tensor_variable(getattr(values, "values", values)).astype("float64")
    if not rows.ndim:
        raise InputError("The first axis must hold the rows, so a single one is written [row].")
    return rows


def _scalar(value: Any) -> Any:
    if value.ndim:
        raise InputError(
            f"The energy of one configuration must be a scalar; it has shape {value.type.shape}. Add up its "
            "terms."
        )
    return value


def over_rows(loss: Callable[..., Any], *batches: Any) -> Any:
    """``loss`` of one row of each batch, for all rows."""
    singles = [batch.type.clone(shape=batch.type.shape[1:])() for batch in batches]
    losses = vectorize_graph(_scalar(loss(*singles)), dict(zip(singles, batches, strict=True)))
    return pt.broadcast_to(losses, batches[0].shape[:1])


def unconstrained(energy: EnergyOf, support: Support) -> EnergyOf:
    """The energy of the same distribution over u, where x = x(u) ranges over the support."""
    return lambda u: _scalar(energy(support.from_real(u))) - support.log_slope(u).sum()


def slope_at(energy: EnergyOf, point: Any) -> Any:
    """∇E at a point that is itself an expression."""
    x = point.type()
    return graph_replace(derivative(energy(x), x), {x: point}, strict=False)
