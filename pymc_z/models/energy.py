"""`Energy`: a density known up to its normalising constant."""

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, shape_from_dims
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_z.errors import InputError, quoted
from pymc_z.graph import energy_ops
from pymc_z.graph.lowering import interpret
from pymc_z.models.supports import parse_support


def Energy(
    name: str,
    *params: Any,
    energy: Callable[..., Any],
    support: Any = "real",
    shape: Any = None,
    dims: Any = None,
    observed: Any = None,
    initval: Any = None,
) -> Any:
    """Add a variable with density exp(-energy(x, *params)) / Z to the model in context.

    Z is the integral of exp(-energy) over the support, in the coordinates that ``energy`` is given. The
    model gains the variable ``name`` and the potential ``f"{name}_energy"``.

    Parameters
    ----------
    name
        The variable's name.
    *params
        Numbers, arrays or `pm.Data`, passed on to ``energy`` as tensors.
    energy
        A function, written with `pm.math` or PyTensor, that returns the scalar energy of one
        configuration ``x`` of the given shape.
    support
        ``"real"``, ``"positive"``, ``"circle"`` (angles from -π to π) or ``(low, high)``, where either
        bound may be infinite. It applies to each element.
    shape, dims, initval
        As for any PyMC distribution.

    Examples
    --------
    >>> with pm.Model() as well:
    ...     x = pz.Energy("x", energy=lambda x: (x**2 - 1) ** 2)
    ...     idata = pm.sample()
    """
    model, domain = pm.modelcontext(None), parse_support(support)
    if observed is not None:
        raise InputError(f"The energy {name!r} is observed, which this release does not support yet.")
    if not callable(energy):
        raise InputError(f"energy must be a function, such as lambda x: x**2 / 2; got {energy!r}.")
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
    link = _link(model, model.name_for(name), energy, pm.Flat.dist(shape=shape).type(), params)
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


def _link(model: pm.Model, name: str, energy: Callable[..., Any], x: Any, params: tuple[Any, ...]) -> Any:
    """Trace the energy once, before the model changes. Variables that it closes over become parameters."""
    tensors = [pt.as_tensor_variable(getattr(param, "values", param)) for param in params]
    stand_ins = [tensor.type() for tensor in tensors]
    try:
        value = pt.as_tensor_variable(energy(x, *stand_ins))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise InputError(
            f"The energy of {name!r} failed on a symbolic x with {x.ndim} dimensions and {len(params)} "
            f"parameters: {error}. It must take (x, *params), use pm.math or pytensor.tensor in place of "
            "math, NumPy and `if`, and return a scalar. For a vector x, pass shape= or dims=."
        ) from error
    if value.ndim != 0:
        raise InputError(
            f"The energy of {name!r} must be a scalar, the energy of one whole configuration; it has shape "
            f"{value.type.shape}. Add up its terms, as in lambda x: (x**2).sum()."
        )
    named = set(model.root.basic_RVs + model.root.data_vars)
    captured = [variable for variable in ancestors([value], blockers=named) if variable in named]
    extras = [variable.type() for variable in captured]
    value = graph_replace(value, list(zip(captured, extras, strict=True)), strict=False)
    function = energy_ops.EnergyFunction(
        name, [x, *stand_ins, *extras], value.astype("float64"), observed=False
    )
    return function(*tensors, *captured)
