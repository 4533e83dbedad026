"""`Energy`: a density known up to its normalising constant."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, shape_from_dims
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_z.errors import InputError, quoted
from pymc_z.graph import energy_ops
from pymc_z.graph.lowering import interpret
from pymc_z.models.rows import read_rows, rows_in_signature
from pymc_z.models.supports import Support, parse_support


def Energy(
    name: str,
    *params: Any,
    energy: Callable[..., Any],
    support: Any = "real",
    shape: Any = None,
    dims: Any = None,
    observed: Any = None,
    signature: str | None = None,
    initval: Any = None,
) -> Any:
    """Add a variable with density exp(-energy(x, *params)) / Z to the model in context.

    Z is the integral of exp(-energy) over the support, in the coordinates that ``energy`` is given. The
    model gains the variable ``name`` and, unless it is observed, the potential ``f"{name}_energy"``.

    Parameters
    ----------
    name
        The variable's name.
    *params
        Numbers, arrays or `pm.Data`, passed on to ``energy`` as tensors. With ``observed``, also free
        variables, for `fit` to estimate.
    energy
        A function, written with `pm.math` or PyTensor, that returns the scalar energy of one
        configuration ``x`` of the given shape.
    support
        ``"real"``, ``"positive"``, ``"circle"`` (angles from -π to π) or ``(low, high)``, where either
        bound may be infinite. It applies to each element.
    shape, dims, initval
        As for any PyMC distribution.
    observed
        Data whose first axis holds independent rows: an array, a list, a pandas or xarray object, or
        `pm.Data`. Angles are in radians, from -2π to 2π.
    signature
        With ``observed``, the axes that each parameter has for one row, and those of a row, as in
        ``"(),(k)->()"``. A parameter with one axis more varies by row. By default all rows share all.

    Examples
    --------
    >>> with pm.Model() as well:
    ...     x = pz.Energy("x", energy=lambda x: (x**2 - 1) ** 2)
    ...     idata = pm.sample()
    >>> with pm.Model():
    ...     mean = covariates @ pm.Flat("slope", shape=3)
    ...     pz.Energy("y", mean, energy=lambda y, m: (y - m) ** 4, signature="()->()", observed=y)
    ...     fit = pz.fit("mle")
    """
    model, domain = pm.modelcontext(None), parse_support(support)
    if not callable(energy):
        raise InputError(f"energy must be a function, such as lambda x: x**2 / 2; got {energy!r}.")
    tensors = [pt.as_tensor_variable(getattr(param, "values", param)) for param in params]
    if observed is not None:
        return _observed(model, name, energy, domain, tensors, observed, signature, shape, dims)
    if shape is None and dims is not None:
        if unknown := [dim for dim in convert_dims(dims) if dim not in model.dim_lengths]:
            raise InputError(
                f"The model has no dim {quoted(unknown)}. Declare it in pm.Model(coords=), or pass shape=."
            )
        shape = shape_from_dims(convert_dims(dims), model)
    if (interpret([pt.as_tensor(() if shape is None else shape, dtype="int64")])[0] < 1).any():
        raise InputError(
            f"The energy {name!r} has no elements: every length in its shape must be at least 1."
        )
    link = _link(model, name, energy, domain, pm.Flat.dist(shape=shape).type(), tensors, None)
    if model.name_for(energy_ops.potential_name(name)) in model.named_vars and name not in model:
        raise InputError(
            f"The energy {name!r} needs the name {energy_ops.potential_name(name)!r}, which is taken."
        )
    x = energy_ops.Energy(
        name,
        domain.low,
        domain.high,
        link,
        shape=shape,
        dims=dims,
        initval=initval,
        default_transform=domain.transform,
    )
    energy_ops.mark(pm.Potential(energy_ops.potential_name(name), -link.owner.op.at(x, *link.owner.inputs)))
    return x


def _observed(
    model: pm.Model,
    name: str,
    energy: Callable[..., Any],
    domain: Support,
    tensors: list[Any],
    observed: Any,
    signature: str | None,
    shape: Any,
    dims: Any,
) -> Any:
    symbolic = isinstance(observed, pt.TensorVariable)
    if symbolic and any(v.owner and isinstance(v.owner.op, RNGConsumerOp) for v in ancestors([observed])):
        raise InputError(
            f"The data of {name!r} are random, as a pm.Minibatch is. Give all the rows: pz.fit draws its own "
            "minibatches."
        )
    rows = read_rows(name, interpret([observed])[0] if symbolic else observed, domain)
    if shape is not None:
        wanted = tuple(np.ravel(interpret([pt.as_tensor(shape, dtype="int64")])[0]).tolist())
        if wanted not in (rows.shape, rows.shape[1:]):
            raise InputError(
                f"The data of {name!r} have shape {rows.shape}, and shape={wanted} asks for rows along the "
                "first axis with that shape each. Transpose or reshape the data, or leave shape= out."
            )
    by_row = rows_in_signature(name, signature, tensors, rows.shape)
    link = _link(model, name, energy, domain, pt.tensor(shape=rows.shape[1:]), tensors, by_row)
    if dims is not None and len(dims := convert_dims(dims)) == rows.ndim - 1:
        dims = (f"{name}_row", *dims)
    data = observed if symbolic else rows
    return energy_ops.Energy(name, domain.low, domain.high, link, observed=data, shape=data.shape, dims=dims)


def _link(
    model: pm.Model,
    name: str,
    energy: Callable[..., Any],
    domain: Support,
    x: Any,
    tensors: list[Any],
    by_row: list[bool] | None,
) -> Any:
    """Trace the energy once, before the model changes. Variables that it closes over become parameters."""
    name, axes = model.name_for(name), by_row or [False] * len(tensors)
    stand_ins = [
        t.type.clone(shape=t.type.shape[int(axis) :])() for t, axis in zip(tensors, axes, strict=True)
    ]
    try:
        value = pt.as_tensor_variable(energy(x, *stand_ins))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise InputError(
            f"The energy of {name!r} failed on a symbolic x with {x.ndim} dimensions and {len(tensors)} "
            f"parameters: {error}. It must take (x, *params), use pm.math or pytensor.tensor in place of "
            "math, NumPy and `if`, and return a scalar. For a vector x, pass shape= or dims=."
        ) from error
    if value.ndim != 0:
        raise InputError(
            f"The energy of {name!r} must be a scalar, the energy of one whole configuration; it has shape "
            f"{value.type.shape}. Add up its terms, as in lambda x: (x**2).sum()."
            + (
                ""
                if by_row is None
                else ' If a parameter varies by row, declare it, as in signature="()->()".'
            )
        )
    named = set(model.root.basic_RVs + model.root.data_vars)
    captured = [variable for variable in ancestors([value], blockers=named) if variable in named]
    extras = [variable.type() for variable in captured]
    value = graph_replace(value, list(zip(captured, extras, strict=True)), strict=False)
    by_row = None if by_row is None else by_row + [False] * len(extras)
    function = energy_ops.EnergyFunction(
        name, [x, *stand_ins, *extras], value.astype("float64"), domain, by_row
    )
    return function(*tensors, *captured)
