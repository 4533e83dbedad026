"""Put pandas and xarray objects in the order of a model's dims and coords."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr
from pymc.distributions.shape_utils import convert_dims

from pymc_z.errors import InputError, quoted
from pymc_z.graph.labelled import graphs


@dataclass(frozen=True)
class Axis:
    """The names that an axis goes by, and each way in which its positions are labelled."""

    names: tuple[Any, ...] = ()
    labellings: tuple[Sequence[Any], ...] = ()

    @staticmethod
    def of(name: Any, labels: Any) -> "Axis":
        return Axis(() if name is None else (name,), () if labels is None else (tuple(labels),))

    def __or__(self, other: "Axis") -> "Axis":
        return Axis(self.names + other.names, self.labellings + other.labellings)

    def is_labelled_by(self, held: Any) -> bool:
        return any(sorted(_texts(held)) == sorted(_texts(labels)) for labels in self.labellings)

    def order(self, held: Any, strict: bool) -> list[int] | None:
        """Where each label is among those ``held``; or None, to go by position.

        Labels that agree in part are refused. So, if ``strict``, are those that do not agree at all.
        """
        names = _texts(held)
        for wanted in map(_texts, self.labellings):
            if names == wanted:
                return None
            if sorted(names) == sorted(wanted) and len(set(names)) == len(names):
                places = {name: place for place, name in enumerate(names)}
                return [places[label] for label in wanted]
        for labels in self.labellings:
            common, odd = set(names) & set(_texts(labels)), sorted(set(names) ^ set(_texts(labels)))
            if (common or strict) and not (is_a_count(held) or is_a_count(labels)):
                cause = f"{quoted(odd[:6])} is in one and not the other" if odd else "some are repeated"
                raise InputError(
                    f"The labels given and the model's {'agree only in part' if common else 'differ'}: "
                    f"{cause}. Rename or drop them, or pass an array to go by position."
                )
        return None


def _texts(labels: Any) -> list[str]:
    """A model holds some labels as text, and pandas gives each kind of date one spelling."""
    return [str(label) for label in pd.Index(list(labels), tupleize_cols=False)]


def is_a_count(labels: Any) -> bool:
    """Whether they are 0, 1, 2 and so on, as pandas labels what has no labels."""
    return _texts(labels) == _texts(range(len(labels)))


def is_labelled(data: Any) -> bool:
    return isinstance(data, pd.Series | pd.DataFrame | xr.DataArray | xr.Dataset)


def model_axes(model: pm.Model, dims: Any, count: int) -> list[Axis]:
    """The last ``count`` axes of something with these dims."""
    padded = [None] * count + list(dims or ())
    return [Axis.of(dim, model.coords.get(dim)) for dim in padded[len(padded) - count :]]


def held_axes(data: Any) -> list[Axis]:
    """All those of a labelled object."""
    if isinstance(data, xr.DataArray):
        return [Axis.of(dim, data.indexes.get(dim)) for dim in data.dims]
    return [Axis.of(None, labels) for labels in data.axes]


def as_array(data: Any, labels: Axis | None = None) -> Any:
    """A Dataset's variables become columns, or its only one the whole, unless that is one of ``labels``."""
    if not isinstance(data, xr.Dataset):
        return data
    if len(data) == 1 and not (labels and labels.is_labelled_by(list(data))):
        return next(iter(data.values()))
    if len({frozenset(variable.dims) for variable in data.values()}) != 1:
        raise InputError(
            f"The variables of a Dataset are read as columns, so they must share their dims; it holds "
            f"{quoted(map(str, data))}. Select the one that is meant, as in data['name']."
        )
    return data.to_dataarray().transpose(..., "variable")


def arranged(data: Any, axes: Sequence[Axis], *, strict: bool = True) -> Any:
    """With these as its last axes, and their labels in order. What is so already is itself returned."""
    data = as_array(data, axes[-1] if axes else None)
    if not is_labelled(data) or not axes:
        return data
    if isinstance(data, xr.DataArray):
        if data.ndim < len(axes):
            return data
        dims = _dims_for(data, axes)
        data = data if list(data.dims[-len(axes) :]) == dims else data.transpose(..., *dims)
        for dim, axis in zip(dims, axes, strict=True):
            if dim in data.indexes and (order := axis.order(data.indexes[dim], strict)) is not None:
                data = data.isel({dim: order})
        return data
    for place, axis in zip(reversed(range(data.ndim)), reversed(axes), strict=False):
        if (order := axis.order(data.axes[place], strict)) is not None:
            data = data.take(order, axis=place)
    return data


def _dims_for(data: xr.DataArray, axes: Sequence[Axis]) -> list[Any]:
    """For each axis, the dim with its name; failing that, with its labels; failing that, in its place."""
    left, dims = list(data.dims), {}
    for by_name in (True, False):
        for place, axis in reversed(list(enumerate(axes))):
            fits = [d for d in left if (d in axis.names if by_name else _has_labels(data, d, axis))]
            if fits and place not in dims:
                dims[place] = left.pop(left.index(fits[-1]))
    return [dims[place] if place in dims else left.pop() for place in reversed(range(len(axes)))][::-1]


def _has_labels(data: xr.DataArray, dim: Any, axis: Axis) -> bool:
    held = data.indexes.get(dim)
    lengths = map(len, axis.labellings)
    return held is not None and len(held) in lengths and not is_a_count(held) and axis.is_labelled_by(held)


def broadcastable(values: Any, axes: Sequence[Axis]) -> Any:
    """`arranged`, and with an axis of length 1 for each that a DataArray lacks, if it names the others."""
    if isinstance(values, xr.DataArray) and 0 < values.ndim < len(axes):
        lacking = [axis for axis in axes if not set(axis.names) & set(values.dims)]
        if len(lacking) + values.ndim == len(axes) and all(axis.names for axis in lacking):
            values = values.expand_dims([axis.names[0] for axis in lacking])
    return arranged(values, axes)


def in_order(data: Any, labels: Any) -> Any:
    """With its last axis in the order of these labels, if it has them."""
    return arranged(data, [Axis.of(None, labels)], strict=False)


def observed_in_order(observed: Any, dims: Any, labels: Any = None) -> Any:
    """Rows, in the order of ``dims`` and their coords, or of the units' ``labels``."""
    if graphs.is_labelled(observed):  # a pymc.dims.Data
        return observed.transpose(..., *(d for d in convert_dims(dims) or () if d in observed.dims)).values
    if not is_labelled(observed := as_array(observed)) or observed.ndim < 2:
        return observed
    model, dims = pm.modelcontext(None), (dims,) if isinstance(dims, str) else dims
    axes = model_axes(model, dims, observed.ndim - 1)
    if labels and observed.ndim == 2:
        axes = [Axis(axes[0].names, (labels,))]
    if isinstance(observed, xr.DataArray) and dims and len(dims) == observed.ndim:
        axes.insert(0, Axis.of(dims[0], None))
    return arranged(observed, axes, strict=False)
