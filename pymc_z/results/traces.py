"""Put arrays into the form that ArviZ reads, and take them out again."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from pymc_z import compat
from pymc_z.errors import InputError, quoted
from pymc_z.results import bambi_traces

GENERALISED = "generalised"
"""The attribute that marks a posterior as one in which a loss stood in for the likelihood."""

_ATTRIBUTES = {"inference_library": "pymc_z", "inference_library_version": version("pymc_z")}


def dataset(
    arrays: Mapping[str, Any],
    model: pm.Model | None,
    leading: Sequence[str] = ("chain", "draw"),
    *,
    whole: bool = False,
) -> xr.Dataset:
    """The arrays, uncopied, under the model's dims and coords.

    Draws of a Bambi model are laid out as its own are and, unless ``whole``, lack what those lack.
    """
    of_model: Any = coords_and_dims_for_inferencedata(model) if model else ({}, {})
    labels, dims = of_model
    for dim, given in labels.items():
        if model and np.ndim(given) > 1:  # the tuples of a MultiIndex
            labels[dim] = [str(label) for label in model.coords[dim]]
    coords: dict[str, Any] = {}
    variables = {}
    for name, array in arrays.items():
        shape = np.shape(array)
        declared = dims.get(name) or [None] * (len(shape) - len(leading))
        axes = list(leading)
        for i, (dim, length) in enumerate(zip(declared, shape[len(leading) :], strict=False)):
            # After pm.set_data a dim's labels may no longer fit every variable that names it.
            known = labels.get(dim, coords.get(dim, range(length)))
            fits = dim and dim not in axes and len(known) == length
            axes.append(dim if fits else f"{name}_dim_{i}")
        for axis, length in zip(axes, shape, strict=True):
            coords[axis] = labels.get(axis, np.arange(length))
        variables[name] = axes, array
    group = xr.Dataset(variables, coords, attrs=dict(_ATTRIBUTES))
    return bambi_traces.written(group, model, whole) if model and "draw" in leading else group


def data_groups(model: pm.Model) -> dict[str, xr.Dataset]:
    groups = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    return {
        group: dataset({name: np.array(array) for name, array in arrays.items()}, model, leading=())
        for group, arrays in groups.items()
        if arrays
    }


def posterior_draws(
    trace: compat.Trace, model: pm.Model, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """Arrays shaped (chain, draw, *shape) for these variables, from a trace of this model and its data."""
    groups = compat.trace_groups(trace)
    if "posterior" not in groups:
        raise InputError(
            f"idata must be a trace with a posterior group, as pm.sample returns; got {type(trace).__name__}"
            + (f" with the groups {quoted(groups)}." if groups else ". ArviZ converts other formats.")
        )
    _require_same_data(groups, model)
    posterior = groups["posterior"]
    if posterior.attrs.get(GENERALISED):
        raise InputError(
            f"The trace is of a generalised posterior, by {posterior.attrs.get('method')!r}, whose "
            "normalising constant is no marginal likelihood. Leave idata= out, or sample by method='exact' "
            "or 'exchange'."
        )
    posterior = bambi_traces.read(posterior, model)
    if missing := [name for name in shapes if name not in posterior]:
        raise InputError(
            f"The trace has no draws of {quoted(missing)}. Pass the trace of this model, sampled without "
            "var_names= so that it keeps every free variable."
        )
    if not {"chain", "draw"} <= set(posterior.dims):
        raise InputError(
            "The trace's posterior needs both of its dims 'chain' and 'draw'. Pass it unstacked."
        )
    draws = {}
    for name, shape in shapes.items():
        array = posterior[name].transpose("chain", "draw", ...).to_numpy()
        if array.shape[2:] != shape:
            raise InputError(
                f"{name!r} has shape {array.shape[2:]} in the trace and {shape} in the model. "
                "Pass the trace of this model."
            )
        if np.isnan(array).any() or not array.shape[0] * array.shape[1]:
            raise InputError(
                f"The trace's draws of {name!r} are empty or contain NaN. Sample the model again."
            )
        draws[name] = array
    return draws


def _require_same_data(groups: Mapping[str, xr.Dataset], model: pm.Model) -> None:
    for group, ours in data_groups(model).items():
        for name in set(ours) & set(groups.get(group, ())):
            mine, theirs = ours[name].to_numpy().squeeze(), groups[group][name].to_numpy().squeeze()
            if mine.dtype.kind not in "biuf" or theirs.dtype.kind not in "biuf":
                continue
            if mine.shape != theirs.shape or not np.allclose(mine, theirs, rtol=1e-6, atol=0, equal_nan=True):
                raise InputError(
                    f"The trace was sampled with other data: its {name!r} differs from the model's. "
                    "Sample the model again, or restore its data with pm.set_data."
                )


def divergences(trace: compat.Trace) -> int:
    stats = compat.trace_groups(trace).get("sample_stats", xr.Dataset())
    return int(stats["diverging"].sum()) if "diverging" in stats else 0
