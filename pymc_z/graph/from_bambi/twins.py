"""The PyMC twin of a Bambi model: the same density, with names that mean what they do in `Model.fit`.

Bambi's PyMC model calls the intercept of the centred predictors "Intercept", and its traces give that name
to the uncentred one. In the twin the first is "Intercept_centred", and the second a deterministic.
"""

import gc
import sys
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import fgraph_from_model

from pymc_z import compat
from pymc_z.graph.copies import model_from, without_initvals
from pymc_z.graph.digests import digest
from pymc_z.graph.formulas import Formula, formula_of, remember
from pymc_z.graph.from_bambi.reading import bambi_terms, read_formula

_twins: WeakKeyDictionary[Any, tuple[Any, pm.Model]] = WeakKeyDictionary()


def is_bambi_model(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def is_built_by_bambi(model: pm.Model) -> bool:
    """Whether it is a ``backend.model``, or a copy of one."""
    dims = (model.named_vars_to_dims.get(rv.name) or () for rv in model.observed_RVs)
    return "bambi" in sys.modules and any("__obs__" in own for own in dims) and not formula_of(model)


def twin_of(model: Any) -> pm.Model:
    """Of a `bambi.Model` or its ``backend.model``. It is one object for as long as the density stays."""
    source = compat.mended(_built(model) if is_bambi_model(model) else model)
    state = _state(source)
    if model not in _twins or _twins[model][0] != state:
        _twins[model] = state, _twin(source, model if is_bambi_model(model) else _owner(model))
    return _twins[model][1]


def _built(spec: Any) -> pm.Model:
    """The model that ``spec.fit()`` would sample. An unbuilt ``spec`` stays unbuilt."""
    if spec.built:
        return spec.backend.model
    # For a categorical response, building widens the arguments of the priors in place.
    priors = [term.prior for term in bambi_terms(spec, "common_terms")]
    arguments = [dict(prior.args) for prior in priors]
    try:
        with pm.Model(model=None) as model:  # or Bambi would add its variables to a model in context
            copy(spec).build()
    finally:
        for prior, own in zip(priors, arguments, strict=True):
            prior.args.update(own)
    return model


def _state(model: pm.Model) -> tuple[Any, ...]:
    graphs = [*model.named_vars.values(), *model.rvs_to_values.values()]
    starts = [np.asarray(start).tolist() for start in model.rvs_to_initial_values.values()]
    return digest(graphs), list(model.named_vars), dict(model.coords), starts


def _owner(model: pm.Model) -> Any:
    """The live `bambi.Model` of a ``backend.model``, which holds no reference to it; or None."""
    kind = sys.modules["bambi"].backend.PyMCModel
    gc.collect()  # so that the answer does not depend on when the collector last ran
    backends = (held for held in gc.get_objects() if type(held) is kind and held.model is model)
    return next((held.spec for held in backends if held.spec.built and held.spec.backend is held), None)


def _twin(source: pm.Model, spec: Any) -> pm.Model:
    twin = model_from(without_initvals(fgraph_from_model, source)[0], source)
    places = {name: place for place, name in enumerate(source.named_vars)}
    for variables in twin.free_RVs, twin.deterministics:  # the copy has them in the graph's order
        variables.sort(key=lambda variable: places[variable.name])
    formula = read_formula(source, spec)
    for name, centred in formula.centred.items():
        _rename(twin, name, centred)
    for name in formula.means:
        _add_intercept(twin, name, formula)
    remember(twin, formula)
    return twin


def _rename(model: pm.Model, old: str, new: str) -> None:
    variable, dims = model.named_vars.pop(old), model.named_vars_to_dims.pop(old, None)
    variable.name = new
    if (value := model.rvs_to_values.get(variable)) is not None:
        value.name = new + value.name.removeprefix(old)
    model.add_named_variable(variable, dims)


def _add_intercept(model: pm.Model, name: str, formula: Formula) -> None:
    intercept = centred = model[formula.centred[name]]
    for term, means in formula.means[name].items():
        # A term of several columns has them on its first axis.
        if model[term].ndim > centred.ndim:
            intercept = intercept - pt.dot(np.array(means), model[term])
        else:
            intercept = intercept - np.float64(means[0]) * model[term]
    pm.Deterministic(name, intercept, model=model, dims=model.named_vars_to_dims.get(centred.name))
