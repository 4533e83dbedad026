"""Between the variables of a Bambi model's twin and a posterior as `bambi.Model.fit` returns it."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_z.errors import InputError
from pymc_z.graph.formulas import Formula, formula_of

_INTERFACE = "modeling_interface"


def written(posterior: xr.Dataset, model: pm.Model, whole: bool) -> xr.Dataset:
    """Bambi's `predict` reads some arrays by position: dims in the model's order, and then the groups'."""
    if (formula := formula_of(model)) is None or not formula.priors["known"]:
        return posterior
    # What `read` could not work out again stays, as where a term has been fixed.
    sources = formula.offsets | {formula.centred[name]: [name, *own] for name, own in formula.means.items()}
    hidden = [name for name in formula.hidden if all(own in posterior for own in sources.get(name, ()))]
    shown = [name for name in posterior if whole or name not in hidden]
    posterior = posterior[sorted(shown, key=lambda name: name not in formula.means)]
    dims = [dim for dim in model.coords if dim in posterior.dims]
    order = sorted(dims, key=lambda dim: dim.endswith("__factor_dim"))
    return posterior.transpose("chain", "draw", ..., *order).assign_attrs({_INTERFACE: "bambi"})


def read(posterior: xr.Dataset, model: pm.Model) -> xr.Dataset:
    """With the centred intercepts and the offsets, and with each variable's dims in the model's order."""
    if (formula := formula_of(model)) is None:
        return posterior
    posterior = _in_order(posterior, model)
    # A sampler that was run on backend.model itself leaves the intercept centred.
    as_sampled = "inference_library" in posterior.attrs and _INTERFACE not in posterior.attrs
    for name, centred in formula.centred.items():
        if centred in posterior or name not in posterior:
            continue
        if as_sampled:
            posterior[centred] = posterior[name]
        elif name not in formula.means:
            raise InputError(
                "Bambi changes the intercept in its traces, and this PyMC model has lost the Bambi model "
                "that could undo that. Pass the bambi.Model itself as model=."
            )
        else:
            posterior[centred] = _centred(posterior, name, formula)
    for offset, (term, scale) in formula.offsets.items():
        if offset not in posterior and term in posterior and scale in posterior:
            posterior[offset] = posterior[term] / posterior[scale]
    return posterior


def _in_order(posterior: xr.Dataset, model: pm.Model) -> xr.Dataset:
    posterior = posterior.copy()
    for name, dims in model.named_vars_to_dims.items():
        if name not in posterior or not set(dims) <= set(posterior[name].dims):
            continue
        posterior[name] = posterior[name].transpose(..., *dims)
    return posterior


def _centred(posterior: xr.Dataset, name: str, formula: Formula) -> xr.DataArray:
    intercept = posterior[name]
    for term, means in formula.means[name].items():
        columns = [d for d in posterior[term].dims if d not in intercept.dims] if term in posterior else None
        if columns is None or np.prod([posterior.sizes[dim] for dim in columns]) != len(means):
            raise InputError(
                f"The trace has no draws of {term!r}, or none of its shape. Pass the trace of this model."
            )
        weights = xr.DataArray(means if columns else means[0], dims=columns)
        intercept = intercept + (weights * posterior[term]).sum(columns, skipna=False)
    return intercept
