"""The ordinary twin of a model that uses `pymc.dims`: the same names, axes, coords, data and density."""

from copy import copy
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort

from pymc_z.graph.cache import cache_for
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.labelled.graphs import Lowering, has_labels, is_labelled
from pymc_z.graph.labelled.transforms import ordinary_transform


def ordinary_model(model: pm.Model) -> pm.Model:
    """The model itself if it has no labelled tensor. A twin follows `pm.set_data` on the original."""
    if not has_labels([*model.named_vars.values(), *model.rvs_to_values.values()]):
        return model
    return cache_for(model).for_structure("ordinary", lambda: _twin(model))


def _named_counterparts(model: pm.Model) -> Lowering:
    lowering, random, named = Lowering(), set(model.basic_RVs), set(model.named_vars.values())
    # Parents first, so that each graph ends at their counterparts.
    for old in (v for node in toposort(list(model.named_vars.values())) for v in node.outputs if v in named):
        if is_labelled(old) and old in random:
            new = lowering.distribution(old)
        elif (new := lowering.of(old)) is old:
            continue
        elif old not in random:
            new = new.copy()  # as taking labels off may leave another variable itself
        new.name, new.tag, lowering.known[old] = old.name, copy(old.tag), new
    return lowering


def _observations(value: Any) -> Any:
    """Data that were only transposed or cast are one constant again."""
    fixed = value.owner and all(isinstance(v, Constant) for v in graph_inputs([value]))
    return pt.constant(interpret([value])[0]) if fixed else value


def _twin(model: pm.Model) -> pm.Model:
    counterpart = _named_counterparts(model).of
    twin = pm.Model(model=None, check_bounds=model.check_bounds)
    twin._coords, twin._dim_lengths = model._coords, model._dim_lengths  # pm.set_data changes them in place
    for role in "free_RVs", "observed_RVs", "potentials", "deterministics", "data_vars":
        getattr(twin, role).extend([counterpart(old) for old in getattr(model, role)])
    for name, old in model.named_vars.items():
        twin.add_named_variable(counterpart(old), dims=model.named_vars_to_dims.get(name))
    for old in model.free_RVs:
        rv, transform, value = counterpart(old), model.rvs_to_transforms[old], model.rvs_to_values[old]
        if is_labelled(old):
            transform, value = ordinary_transform(transform, old, rv), None
        twin.create_value_var(rv, transform=transform, default_transform=None, value_var=value)
        initval = model.rvs_to_initial_values[old]
        twin.rvs_to_initial_values[rv] = counterpart(initval) if isinstance(initval, Variable) else initval
    for old in model.observed_RVs:
        rv, value = counterpart(old), _observations(counterpart(model.rvs_to_values[old]))
        twin.create_value_var(rv, transform=None, default_transform=None, value_var=value)
        if rv is not old:
            rv.tag.observations = value
    return twin
