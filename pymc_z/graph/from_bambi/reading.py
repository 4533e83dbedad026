"""Read a `bambi.Model`, and the PyMC model that it built, into a `Formula`."""

import itertools
from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.op import RandomVariable

from pymc_z import compat
from pymc_z.errors import quoted
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.formulas import Formula, FormulaTerm
from pymc_z.graph.priors.wrappers import op_name

_MOST_SUBSETS = 1024
_NOTED_WIDENING = 2.0


def read_formula(model: pm.Model, spec: Any) -> Formula:
    """``spec`` is None if the `bambi.Model` is gone."""
    if spec is None:
        return _without_spec(model)
    components = [c for c in compat.bambi_parameters(spec).values() if hasattr(c, "terms")]
    means = {
        _label(c.intercept_term): {
            _label(term): np.atleast_1d(term.data.mean(axis=0, dtype=float)).tolist()
            for term in c.common_terms.values()
        }
        for c in components
        if spec.center_predictors and c.intercept_term and c.common_terms
    }
    centred, offsets = {name: _unused(f"{name}_centred", model) for name in means}, _offsets(model)
    hidden = [*centred.values(), *offsets, *map(_label, components)]
    terms = [term for component in components for term in _terms(component, model)]
    priors = _priors(model, spec)
    return Formula(terms, centred, means, offsets, hidden, priors, _notes(spec, priors["automatic"]))


def bambi_terms(spec: Any, kind: str) -> list[Any]:
    """Those of every component, such as its ``"common_terms"``."""
    return [term for c in compat.bambi_parameters(spec).values() for term in getattr(c, kind, {}).values()]


def _label(part: Any) -> str:
    return part.alias or part.name


def _unused(name: str, model: pm.Model) -> str:
    return _unused(f"{name}_", model) if name in model.named_vars else name


def _offsets(model: pm.Model) -> dict[str, list[str]]:
    """Bambi writes a non-centred term as the product of its offset and its scale."""
    found, named = {}, set(model.named_vars.values())
    for term in model.deterministics:
        parents = [v.name for v in ancestors([term], named - {term}) if v in named and v is not term]
        if (offset := f"{term.name}_offset") in parents and len(parents) == 2:
            found[offset] = [term.name, *(name for name in parents if name != offset)]
    return found


def _terms(component: Any, model: pm.Model) -> Iterator[FormulaTerm]:
    terms = (component.common_terms | component.hsgp_terms | component.group_specific_terms).values()
    factors = {_label(term): _factors(term.term) for term in terms}
    free = {rv.name for rv in model.free_RVs}
    for term in terms:
        name = _label(term)
        switch = next((own for own in _switches(term, component, model) if own in free), name)
        yield FormulaTerm(name, switch, tuple(other for other in factors if factors[other] < factors[name]))


def _factors(term: Any) -> set[str]:
    """Of a term of the formulae package. Those of x|g are x and |g."""
    if hasattr(term, "factor"):
        return _factors(term.expr) | {f"|{term.factor.name}"}
    return {part.name for part in getattr(term, "components", ())}


def _switches(term: Any, component: Any, model: pm.Model) -> list[str]:
    """Variables that remove the term when they are 0, if the model has them. A scale takes most with it."""
    name = _label(term)
    if term in component.hsgp_terms.values():
        return [f"{name}_sigma", f"{name}_weights_raw", f"{name}_weights"]
    if term in component.common_terms.values():
        return [name, f"{name}_tau"]  # the second is a horseshoe's
    location = term.prior.args.get("mu", 0)
    about_zero = model[name] in model.deterministics or not (hasattr(location, "args") or np.any(location))
    return [_scale_of(term)] * about_zero + [name, f"{name}_offset"]


def _scale_of(term: Any) -> str:
    return f"{_label(term)}_{term.hyperprior_alias.get('sigma', 'sigma')}"


def _described(rv: Any) -> list[Any] | None:
    """The name and the parameters of a prior, if those are numbers."""
    op = rv.owner.op
    if not (isinstance(op, RandomVariable) or getattr(op, "extended_signature", None)):
        return None
    parameters = list(op.dist_params(rv.owner))
    if not all(isinstance(v, Constant) for v in graph_inputs(parameters)):
        return None
    return [op_name(rv).removesuffix("RV"), *(np.ravel(value).tolist() for value in interpret(parameters))]


def _record(model: pm.Model, names: dict[str, str], automatic: set[str]) -> dict[str, Any]:
    """``names`` takes a variable's name to the one that it would have with no alias."""
    known = {names.get(rv.name, rv.name): _described(rv) for rv in model.free_RVs}
    return {
        "variables": sorted(known),
        "automatic": {name: prior for name, prior in known.items() if prior and name in automatic},
        "improper": sorted(name for name, prior in known.items() if prior and prior[0].endswith("Flat")),
    }


def _priors(model: pm.Model, spec: Any) -> dict[str, Any]:
    constants = [c for c in compat.bambi_parameters(spec).values() if not hasattr(c, "terms")]
    parts = {_label(part): (part.name, part) for part in constants + bambi_terms(spec, "terms")}
    for term in bambi_terms(spec, "group_specific_terms"):
        parts[_scale_of(term)] = f"{term.name}_sigma", term
    flagged = {name for name, part in parts.values() if getattr(part.prior, "auto_scale", False)}
    record = _record(model, {label: name for label, (name, _) in parts.items()}, flagged | _frozen(spec))
    return record | {"known": True}


def _frozen(spec: Any) -> set[str]:
    """The automatic priors that `set_priors` left as they were. It marks those too as the user's own.

    So they are told by their values. An intercept's depends on which slopes' priors were automatic at first.
    """
    if not (spec.auto_scale and spec._added_priors):
        return set()
    from bambi.defaults import get_default_prior
    from bambi.priors import PriorScaler

    scaler = PriorScaler(spec)
    parent, given = scaler.parent_component, spec._added_priors["priors"] or {}
    named = {*given, *given.get(parent.name, ())}

    def is_default(term: Any, kind: str) -> bool:
        fresh = copy(term)
        fresh.prior = get_default_prior(kind)
        try:
            getattr(scaler, f"scale_{kind}")(fresh)
        except ValueError:  # Bambi has no automatic prior for some terms, such as a logistic model's spline
            return False
        return term.name not in named and _are_equal(fresh.prior, term.prior)

    found = {name for name, term in parent.common_terms.items() if is_default(term, "common")}
    slopes, others = scaler.priors, [name for name in parent.common_terms if name not in found]
    subsets = (subset for size in range(len(others)) for subset in itertools.combinations(others, size))
    kept = set(found)
    for subset in [others, *itertools.islice(subsets, _MOST_SUBSETS)]:
        scaler.priors = {name: prior for name, prior in slopes.items() if name in kept or name in subset}
        if parent.intercept_term and is_default(parent.intercept_term, "intercept"):
            found.add(parent.intercept_term.name)
        groups = parent.group_specific_terms.items()
        found |= {f"{name}_sigma" for name, term in groups if is_default(term, "group_specific")}
    return found


def _are_equal(default: Any, prior: Any) -> bool:
    """Of two `bambi.Prior`s, or of their arguments. Building may have repeated a column of those."""
    if hasattr(default, "args") != hasattr(prior, "args"):
        return False
    if hasattr(default, "args"):
        alike = default.name == prior.name and default.args.keys() == prior.args.keys()
        return alike and all(_are_equal(default.args[key], prior.args[key]) for key in default.args)
    values = np.transpose(prior) if isinstance(prior, np.ndarray) else np.array(np.nan)
    return values.shape[-1:] == np.shape(default) and np.allclose(values, default, rtol=1e-9, atol=0)


def _notes(spec: Any, automatic: dict[str, Any]) -> list[str]:
    """A group's scale is tested against 0, so there a needless width does not cancel."""
    parent = compat.bambi_parameters(spec)[spec.family.likelihood.parent]
    groups = [term for term in parent.group_specific_terms.values() if term.kind == "intercept"]
    widened = [term for term in groups if f"{term.name}_sigma" in automatic]
    if not (widened and spec.auto_scale):
        return []
    factor = automatic[f"{widened[0].name}_sigma"][-1][0] / (spec.scaler.STD * spec.scaler.response_std)
    note = (
        f"Bambi made the prior of {quoted(map(_scale_of, widened))} {factor:,.0f} times as wide because the "
        "predictors' means are far from 0, which counts against that term. To test it, centre the predictors "
        "or choose its prior."
    )
    return [note] if factor >= _NOTED_WIDENING else []


def _without_spec(model: pm.Model) -> Formula:
    """The predictors' means are lost, and any prior may be automatic."""
    arrays = [v.data for v in graph_inputs(model.observed_RVs) if isinstance(v, Constant)]
    designs = [array for array in arrays if np.ndim(array) == 2 and array.dtype.kind == "f" and array.any()]
    is_centred = any(np.all(np.abs(array.mean(axis=0)) <= 1e-6 * array.std(axis=0)) for array in designs)
    names = [rv.name for rv in model.free_RVs]
    centred = {n: _unused(f"{n}_centred", model) for n in names if is_centred and n.endswith("Intercept")}
    note = (
        "This PyMC model has lost the Bambi model that built it, so its intercept is that of the centred "
        "predictors. For draws that Bambi can use, pass the bambi.Model itself."
    )
    return Formula(
        centred=centred,
        offsets=_offsets(model),
        priors=_record(model, {}, set(names)) | {"known": False},
        notes=[note] * is_centred,
    )
