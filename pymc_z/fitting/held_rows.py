"""New rows as users hold them: read in the order of the model's labels, and handed back with their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_z.fitting.problem import Problem
from pymc_z.models.rows import in_order

Axes = Mapping[Any, Sequence[Any] | None]
"""The labels along each named axis of a row."""


def axes_of(problem: Problem, data: Any) -> Axes:
    """The model's or, where it has no labels, those of a table's columns."""
    model, count = problem.model, len(problem.shape)
    dims = tuple(model.named_vars_to_dims.get(problem.name) or ())[-count:] if count else ()
    axes = {dim: model.coords.get(dim) for dim in dims if dim}
    if count == 1 and not any(axes.values()) and isinstance(data, pd.Series | pd.DataFrame):
        return {next(iter(axes), None): list(data.axes[-1])}
    return axes if len(axes) == count else {}


def is_labelled(data: Any) -> bool:
    return isinstance(data, pd.Series | pd.DataFrame | xr.DataArray)


def shape_of(data: Any) -> tuple[int, ...] | None:
    """None for what is no array, which `read_rows` then explains."""
    try:
        return np.shape(data)
    except (TypeError, ValueError):
        return None


def arranged(data: Any, axes: Axes) -> Any:
    """With its axes and labels in this order. What is in order, or has no labels, is itself returned."""
    if isinstance(data, xr.DataArray):
        if set(axes) <= set(data.dims) and data.dims[data.ndim - len(axes) :] != tuple(axes):
            data = data.transpose(..., *axes)
        for dim in set(axes) & set(data.indexes):
            if (order := _order(data.indexes[dim], axes[dim])) is not None:
                data = data.isel({dim: order})
    elif isinstance(data, pd.Series | pd.DataFrame) and len(axes) == 1:
        order = _order(data.axes[-1], *axes.values())
        return data if order is None else data.take(order, axis=data.ndim - 1)
    return data


def over_a_row(values: Any, axes: Axes) -> Any:
    """`arranged`, and ready to broadcast to a row: by its axes' names, if it has them."""
    if isinstance(values, xr.DataArray) and set(values.dims) < set(axes):
        values = values.expand_dims([dim for dim in axes if dim not in values.dims])
    return arranged(values, axes)


def _order(held: pd.Index, labels: Any) -> Any:
    places = pd.DataFrame([range(len(held))], columns=held)
    ordered = in_order(places, labels)
    return None if ordered is places else ordered.to_numpy()[0]


def like(data: Any, ordered: Any, values: Any) -> Any:
    """``values``, which lie as those of ``ordered`` do, with the labels and the order of ``data``."""
    if isinstance(data, pd.DataFrame):
        table = pd.DataFrame(values, data.index, ordered.columns)
        return table if ordered is data else table[data.columns]
    if isinstance(data, pd.Series):
        series = pd.Series(values, ordered.index, name=data.name)
        return series if ordered is data else series[data.index]
    if isinstance(data, xr.DataArray):
        array = ordered.copy(data=values)
        return array if ordered is data else array.transpose(*data.dims).reindex_like(data)
    return values
