"""Put an energy into the model in context: its variable, its data, its labels and its potential."""

from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, shape_from_dims
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_z.errors import InputError, quiet, quoted
from pymc_z.graph import energy_ops
from pymc_z.graph.closures import is_data
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.examples import example_of, shape_of
from pymc_z.graph.labelled import graphs as labelled
from pymc_z.models.family import Family
from pymc_z.models.labels import held_axes, is_labelled, observed_in_order
from pymc_z.models.rows import ONE_ROW, read_rows, rows_in_signature
from pymc_z.models.supports import Support, parse_support
from pymc_z.runtime.arrays import Floats

_FEWEST_ROWS_IN_A_REGRESSION = 16  # fewer may match a mixture's components by chance


def as_parameter(name: str, label: str, value: Any) -> Any:
    """A tensor of doubles, for a model whose parameters have fixed meanings."""
    value = value.values if labelled.is_labelled(value) else value
    if isinstance(value, pt.TensorVariable):
        return value.astype("float64")
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{label} of {name!r} must be numbers or a PyMC variable: {error}.") from error
    if not np.isfinite(array).all():
        raise InputError(f"{label} of {name!r} must be finite. For a hard constraint, use a large value.")
    return pt.constant(array)


def _lengths(shape: Any) -> tuple[int, ...]:
    return tuple(np.ravel(interpret([pt.as_tensor(shape, dtype="int64")])[0]).tolist())


def _shape_of_dims(model: pm.Model, dims: Any) -> Any:
    if unknown := [dim for dim in convert_dims(dims) if dim not in model.dim_lengths]:
        raise InputError(
            f"The model has no dim {quoted(unknown)}. Declare it in pm.Model(coords=), or pass shape=."
        )
    return shape_from_dims(convert_dims(dims), model)


def _values_of(name: str, observed: Any) -> Any:
    if not isinstance(observed, pt.TensorVariable):
        return observed
    if any(v.owner and isinstance(v.owner.op, RNGConsumerOp) for v in ancestors([observed])):
        raise InputError(
            f"The data of {name!r} are random, as a pm.Minibatch is. Give all the rows: pz.fit draws its own "
            "minibatches."
        )
    return interpret([labelled.ordinary(observed)])[0]


def declared_shape(
    name: str, shape: Any, dims: Any, observed: Any, units: int | None = None
) -> tuple[int, ...] | None:
    """That of one configuration, where these arguments tell it. A graph may tell its number of ``units``."""
    if observed is not None:
        observed = observed_in_order(observed, dims)
        rows = read_rows(name, _values_of(name, observed), parse_support("real"), gaps=True)
        if rows.ndim == 1 or (len(rows) > 1 and rows.size == units):
            raise InputError(
                f"The data of {name!r} must be shaped (rows, units); they have shape {rows.shape}. {ONE_ROW}"
            )
        _require_shape(name, rows, shape)
        return rows.shape[1:]
    if shape is None and dims is not None:
        shape = _shape_of_dims(pm.modelcontext(None), dims)
    return None if shape is None else _lengths(shape)


def _require_shape(name: str, rows: Floats, shape: Any) -> None:
    if shape is not None and (wanted := _lengths(shape)) not in (rows.shape, rows.shape[1:]):
        raise InputError(
            f"The data of {name!r} have shape {rows.shape}, and shape={wanted} asks for rows along the "
            "first axis with that shape each. Transpose or reshape the data, or leave shape= out."
        )


def add_energy(
    name: str,
    tensors: list[Any],
    energy: Callable[..., Any],
    domain: Support,
    signature: str | list[bool] | None,
    family: Family | None = None,
    labels: list[Any] | None = None,
    *,
    shape: Any,
    dims: Any,
    observed: Any,
    initval: Any,
) -> Any:
    """``signature`` may be a flag for each parameter that varies by row. ``labels`` name a vector's units.

    The fast paths of a ``family`` are used unless a parameter varies by row.
    """
    model, kind = pm.modelcontext(None), energy_ops.DiscreteEnergy if domain.step else energy_ops.Energy
    dtype, dims = kind.rv_op.dtype.replace("floatX", pytensor.config.floatX), convert_dims(dims)
    if observed is not None:
        observed = observed_in_order(observed, dims, labels)
        if isinstance(observed, pd.DataFrame):
            named = not observed.columns.equals(pd.RangeIndex(observed.shape[1]))
            labels = list(observed.columns) if named else labels
        rows = read_rows(name, _values_of(name, observed), domain, gaps=True)
        if np.isnan(rows).all():
            raise InputError(f"Every entry of the data of {name!r} is missing. Leave observed= out.")
        _require_shape(name, rows, shape)
        flagged = isinstance(signature, list)
        by_row: Any = signature if flagged else rows_in_signature(name, signature, tensors, rows.shape)
        x = pt.tensor(shape=rows.shape[1:], dtype=dtype)
        link = _link(model, name, energy, domain, x, tensors, by_row, None if any(by_row) else family)
        if family is None and rows.ndim > 1 and not any(by_row):
            _require_indices_in_range(model, name, link, rows)
        if signature is None and rows.ndim == 1 and len(rows) >= _FEWEST_ROWS_IN_A_REGRESSION:
            _require_no_sum_over_rows(model, name, link, rows)
        dims = _labelled(model, name, dims, labels if rows.ndim == 2 else None)
        if dims is not None and len(dims) == rows.ndim - 1:
            dims = (f"{name}_row", *dims)
        data = observed if isinstance(observed, pt.TensorVariable) else rows
        if np.isnan(rows).any():  # as a tensor, which PyMC does not impute
            kind, data = energy_ops.IncompleteEnergy if domain.step else kind, pt.as_tensor(data)
        elif domain.step:
            data = data.astype(dtype)
        variable = kind(name, domain.low, domain.high, link, observed=data, shape=data.shape, dims=dims)
        if is_labelled(observed):  # new rows are matched to these
            variable.tag.axes = held_axes(observed)[1:]
        return variable
    shape = _shape_of_dims(model, dims) if shape is None and dims is not None else shape
    if min(lengths := _lengths(() if shape is None else shape), default=1) < 1:
        raise InputError(
            f"The energy {name!r} has no elements: every length in its shape must be at least 1."
        )
    x = pm.Flat.dist(shape=shape).type.clone(dtype=dtype)()
    link = _link(model, name, energy, domain, x, tensors, None, family)
    potential = energy_ops.potential_name(name)
    if model.name_for(potential) in model.named_vars and name not in model:
        raise InputError(f"The energy {name!r} needs the name {potential!r}, which is taken.")
    dims = _labelled(model, name, dims, labels if len(lengths) == 1 else None)
    options = {} if domain.step else {"default_transform": domain.transform}
    x = kind(name, domain.low, domain.high, link, shape=shape, dims=dims, initval=initval, **options)
    # PyMC's own steps propose integers outside the support, which must not be used as indices.
    inside = domain.clipped(x) if domain.step else x
    value = link.owner.op.at(inside, *link.owner.inputs)
    energy_ops.mark(pm.Potential(potential, -value))
    return x


def _require_no_sum_over_rows(model: pm.Model, name: str, link: Any, rows: Floats) -> None:
    """A regression's terms, if added up, make a valid energy, but one in which each row gets all of them."""
    energy, tensors = link.owner.op, link.owner.inputs
    places = [i for i, tensor in enumerate(tensors) if tensor.ndim == 1 and shape_of(tensor) == rows.shape]
    if not places:
        return
    x, trial = np.nanmax(rows).astype(energy.inputs[0].dtype), np.linspace(0.2, 0.9, len(rows))

    def at(values: Floats) -> Any:
        given = [pt.constant(values.astype(t.dtype)) if i in places else t for i, t in enumerate(tensors)]
        return example_of(energy.at(pt.constant(x), *given), model)

    pools = False
    with suppress(ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError), quiet():
        pools = np.isclose(at(trial), at(np.roll(trial, 1)), 1e-9, 0) and at(trial) != at(trial / 2)
    if pools:
        raise InputError(
            f"A parameter of {name!r} has an element for each of the {len(rows):,} rows, and the energy of "
            "one row pools them all. For a regression, take out the sum, pass the parameters as arguments, "
            'and give a "()" for each, as in signature="(),()->()" for two. If each row does depend on them '
            'all, say so with "(n)" in the signature.'
        )


def _require_indices_in_range(model: pm.Model, name: str, link: Any, rows: Floats) -> None:
    """A formula that flattens x takes any shape, until it indexes past the end."""
    energy = link.owner.op
    row = np.where(np.isnan(rows[0]), np.nanmin(rows), rows[0]).astype(energy.inputs[0].dtype)
    try:
        with suppress(ArithmeticError, AssertionError, RuntimeError, ValueError), quiet():
            example_of(energy.at(pt.constant(row), *link.owner.inputs), model)
    except IndexError as error:
        raise InputError(
            f"The energy of {name!r} failed on the first row, of shape {row.shape}: {error}. {ONE_ROW}"
        ) from error


def _labelled(model: pm.Model, name: str, dims: Any, labels: list[Any] | None) -> Any:
    """The dims, after giving the last of them these labels if it has none."""
    if labels is None or len(set(labels)) < len(labels):
        return dims
    dims = dims or (f"{name}_unit",)
    if dims[-1] is not None and dims[-1] not in model.dim_lengths:
        plain = all(isinstance(label, Integral) for label in labels)
        model.add_coord(dims[-1], labels if plain else [str(label) for label in labels])
    return dims


def _link(
    model: pm.Model,
    name: str,
    energy: Callable[..., Any],
    domain: Support,
    x: Any,
    tensors: list[Any],
    by_row: list[bool] | None,
    family: Family | None,
) -> Any:
    """Trace the energy once, before the model changes. Variables that it closes over become parameters."""
    name, axes = model.name_for(name), by_row or [False] * len(tensors)
    stand_ins = [t.type.clone(shape=t.type.shape[axis:])() for t, axis in zip(tensors, axes, strict=True)]
    try:
        value = energy(x, *stand_ins)
        value = pt.as_tensor_variable(value.values if labelled.is_labelled(value) else value)
    # PyTensor recurses without end on x["name"].
    except (TypeError, ValueError, IndexError, NotImplementedError, RecursionError) as error:
        raise InputError(
            f"The energy of {name!r} failed on a symbolic x with {x.ndim} dimensions and {len(tensors)} "
            f"parameters: {error}. It must take (x, *params), use pm.math or pytensor.tensor in place of "
            "math, NumPy and `if`, and return a scalar. Its x is a single row, indexed by position. "
            + ("For a vector x, pass shape= or dims=." if by_row is None else ONE_ROW)
        ) from error
    if value.ndim != 0:
        fix = "Add up its terms, as in lambda x: (x**2).sum()."
        if by_row is not None and x.ndim == 0:  # a sum would give each row the parameters of all the rows
            signature = ",".join(["()"] * max(len(tensors), 1)) + "->()"
            fix = (
                "If a parameter varies by row, as in a regression, pass it as an argument, with "
                f'signature="{signature}", and add no sum. '
                "If all rows share its elements, add up their terms."
            )
        elif by_row is not None:
            fix += " If a parameter varies by row, declare it with signature=."
        raise InputError(
            f"The energy of {name!r} must be a scalar, the energy of one whole configuration; it has shape "
            f"{value.type.shape}. {fix}"
        )
    value, named = labelled.cut_at_labels(value, set(model.root.basic_RVs + model.root.data_vars))
    captured = [v for v in ancestors([value], blockers=named) if v in named or is_data(v)]
    extras = [variable.type() for variable in captured]
    value = graph_replace(value, list(zip(captured, extras, strict=True)), strict=False)
    by_row = None if by_row is None else by_row + [False] * len(extras)
    inputs = [x, *stand_ins, *extras]
    function = energy_ops.EnergyFunction(name, inputs, value.astype("float64"), domain, by_row, family)
    return function(*tensors, *captured)
