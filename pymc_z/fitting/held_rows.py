"""New rows as users hold them: read in the order of the model's labels, and handed back with their own."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_z.errors import InputError
from pymc_z.fitting.problem import FitProblem
from pymc_z.models.labels import Axis, arranged, held_axes, is_a_count, is_labelled, model_axes


def shape_of(data: Any) -> tuple[int, ...] | None:
    """None for what is no array, which `read_rows` then explains."""
    try:
        return np.shape(data)
    except (TypeError, ValueError):
        return None


def axes_for(problem: FitProblem, data: Any) -> list[Axis]:
    """Those of a row: the model's and, where it has no labels, those of ``data``."""
    axes = problem.axes
    if not is_labelled(data) or not axes or (data := arranged(data, axes)).ndim < len(axes):
        return axes
    own = held_axes(data)[-len(axes) :]
    return [axis if axis.labellings else axis | held for axis, held in zip(axes, own, strict=True)]


def covariates_in_order(problem: FitProblem, variable: Any, value: Any, rows: Any) -> Any:
    """A new value for a `pm.Data`, in the order of its dims and, if it varies by row, of the new ``rows``."""
    if not is_labelled(value):
        return value
    axes = model_axes(problem.model, problem.model.named_vars_to_dims.get(variable.name), variable.ndim)
    of_a_row = {name for axis in problem.axes for name in axis.names}
    by_row = len(problem.parameters.data.get(variable, ())) == problem.n
    if not (axes and by_row) or of_a_row & set(axes[0].names):
        return arranged(value, axes)
    rows = problem.arranged(rows)
    held = held_axes(rows)[0] if is_labelled(rows) and rows.ndim > len(problem.shape) else Axis()
    value = arranged(value, [Axis(axes[0].names + held.names), *axes[1:]])
    own = held_axes(value)[0].labellings if value.ndim == variable.ndim else ()
    if not own or not held.is_labelled_by(own[0]) or (order := held.order(own[0], strict=True)) is None:
        return value
    if is_a_count(own[0]) or is_a_count(held.labellings[0]):
        raise InputError(
            f"The rows and given[{variable.name!r}] have the same index in different orders, and one is 0, "
            "1, 2 and so on, which may be no label at all. Put them in one order, or pass an array to go by "
            "position."
        )
    return value[order] if isinstance(value, xr.DataArray) else value.take(order)


def like(data: Any, ordered: Any, values: Any) -> Any:
    """``values``, which lie as those of ``ordered`` do, with the labels and the order of ``data``."""
    if isinstance(data, pd.DataFrame):
        return pd.DataFrame(values, ordered.index, ordered.columns).reindex_like(data)
    if isinstance(data, pd.Series):
        return pd.Series(values, ordered.index, name=data.name).reindex_like(data)
    if isinstance(data, xr.DataArray):
        array = ordered.copy(data=values)
        return array if ordered is data else array.transpose(*data.dims).reindex_like(data)
    if isinstance(data, xr.Dataset):
        array = ordered.copy(data=values)
        parts = array.to_dataset("variable") if "variable" in array.dims else array.to_dataset()
        laid_out = {name: parts[name].transpose(*old.dims).reindex_like(old) for name, old in data.items()}
        return data.assign(laid_out)
    return values
