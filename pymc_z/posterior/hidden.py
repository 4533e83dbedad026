"""Sample a model with a hidden field: summed out if it can be, and otherwise swept."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors

from pymc_z import compat
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.limits import of_skipped_checks
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import InputError, quoted
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.energy_ops import EnergyRV, hidden_energies, observed_energies
from pymc_z.graph.examples import shape_of
from pymc_z.graph.hidden import accounted_for, energy_of, narrowed, smallest_dtype
from pymc_z.graph.space import Space
from pymc_z.normalising import hidden as sums
from pymc_z.normalising.hidden import Marginal
from pymc_z.normalising.model import cost_of
from pymc_z.normalising.rules import MOST
from pymc_z.posterior.by_sums import checked
from pymc_z.posterior.hidden_step import HiddenField
from pymc_z.posterior.sampler import EXCHANGE_SHARE, Run, Sample, Sampler, pooled
from pymc_z.posterior.simulator import correlation_after
from pymc_z.results import traces
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched
from pymc_z.runtime.blocks import even_slices

_MOST_PARAMETERS, _MOST_BYTES, _NUMBERS_AT_ONCE = 50, 2**31, 2**21


def fields_of(model: pm.Model) -> list[Any]:
    """The hidden energies; or, with no Z(θ) in the model, a lone discrete energy that data depend on."""
    if (hidden := hidden_energies(model)) or observed_energies(model):
        return hidden
    causes = set(ancestors(model.observed_RVs))
    found = [rv for rv in model.free_RVs if isinstance(rv.owner.op, EnergyRV) and rv in causes]
    return found if len(found) == 1 and is_swept(found[0]) else []


def is_swept(rv: Any) -> bool:
    support = energy_of(rv).op.support
    return bool(support.step) and support.high < math.inf


def method_for(model: pm.Model, asked: str) -> str:
    if asked not in ("auto", "exact", "exchange"):
        raise InputError(
            f"method={asked!r} needs observed rows, and {quoted(rv.name for rv in fields_of(model))} is "
            "hidden. Leave method= out."
        )
    if not hidden_energies(model):
        return "exact"
    if asked != "auto":
        return asked
    can_exchange = len(hidden_energies(model) + observed_energies(model)) == 1
    return "exact" if cost_of(model) <= (sums.QUICK_FOR_A_FIELD if can_exchange else MOST) else "exchange"


def require_room(model: pm.Model, count: int) -> None:
    """``count`` draws of each field are kept while it is sampled."""
    for rv in filter(is_swept, fields_of(model)):
        energy = energy_of(rv).op
        size = math.prod(shape_of(rv)) * np.dtype(smallest_dtype(energy)).itemsize
        if count * size > _MOST_BYTES:
            raise InputError(
                f"The trace would hold {count * size / 2**30:.1f} GB of {rv.name!r}. Keep chains × (tune + "
                f"draws) within {_MOST_BYTES // size:,}."
            )


def _step(model: pm.Model, rv: Any, parameters: list[str], inner_steps: int | None) -> HiddenField:
    values = [model.rvs_to_values[model[name]] for name in [rv.name] * is_swept(rv) + parameters]
    options = {"family": energy_of(rv).op.family, "parameters": parameters, "inner_steps": inner_steps}
    with limits.compiling():
        return HiddenField(values, model=model, variable=rv.name, **options)


class _Density(Op):
    """A compiled log density and its gradient. PyTensor would take a minute to compile an elimination."""

    def __init__(self, function: Batched) -> None:
        self._function = function

    def make_node(self, x: Any) -> Apply:
        return Apply(self, [x], [pt.dscalar(), x.type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        height, gradient = self._function.on_columns(np.array(inputs[0][:, None], float))
        outputs[0][0], outputs[1][0] = np.array(height[0]), gradient[:, 0].astype(node.outputs[1].dtype)

    def L_op(self, inputs: Any, outputs: Any, slopes: Any) -> list[Any]:
        assert isinstance(slopes[1].type, DisconnectedType)
        return [slopes[0] * outputs[1]]

    pullback = L_op  # its name from PyTensor 3


def _collapsed(marginal: Marginal, sample: Sample, initvals: Any, rng: np.random.Generator) -> compat.Trace:
    """NUTS with the fields summed out, and then an exact draw of them at each of its draws."""
    model = marginal.space.model
    fields = [rv.name for rv in model.free_RVs if _is_a_field(rv)]
    # PyMC logs this name as the list of what NUTS moves.
    others = ", ".join(rv.name for rv in model.free_RVs if rv.name not in fields)
    name = f"{others}, with {' and '.join(fields)} summed out".replace("/", "|")
    with pm.Model(model=None) as outer:
        x = pm.Flat(name, shape=marginal.places.size, initval=marginal.start(None))
        pm.Potential("density", _Density(marginal.function)(x)[0])
    each = isinstance(initvals, list | tuple)
    starts = [{name: marginal.start(own)} for own in initvals] if each else {name: marginal.start(initvals)}
    # Machine code cannot go to another process, and the chains cost less than starting one.
    options = {"cores": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}, "nuts_sampler": "pymc"}
    groups = compat.trace_groups(sample(outer, starts, **options))
    for group in "posterior", "warmup_posterior":
        if group in groups:
            arrays = _completed(marginal, groups[group][name].to_numpy(), rng)
            groups[group] = traces.dataset(arrays, model).assign_attrs(groups[group].attrs)
    return compat.make_trace(groups | traces.data_groups(model))


def _completed(marginal: Marginal, draws: Floats, rng: np.random.Generator) -> dict[str, Any]:
    space, model = marginal.space, marginal.space.model
    variables = model.free_RVs + [slot.variable for slot in space.deterministics()]
    dtypes = {rv.name: smallest_dtype(energy_of(rv).op) for rv in model.free_RVs if _is_a_field(rv)}
    flat, parts = np.concatenate(draws), []
    with limits.lifted():
        for cut in even_slices(len(flat), max(_NUMBERS_AT_ONCE // space.dim, 1)):
            points = marginal.points(flat[cut])
            marginal.summed.draw_into(points, rng)
            natural = space.to_natural(points, variables)
            parts.append({name: v.astype(dtypes.get(name, v.dtype)) for name, v in natural.items()})
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: v.reshape(*draws.shape[:2], *v.shape[1:]) for name, v in arrays.items()}


def _is_a_field(rv: Any) -> bool:
    return isinstance(rv.owner.op, EnergyRV) and is_swept(rv)


def by_sums(given: pm.Model, sampler: Sampler) -> Run:
    fields = list(filter(is_swept, fields_of(given)))

    def sample(model: pm.Model, initvals: Any) -> compat.Trace:
        with limits.compiling():
            marginal = sums.marginal(model) if hidden_energies(given) else None
        if marginal:
            return _collapsed(marginal, sampler.sample, initvals, sampler.rng)
        for rv in fields:
            model = narrowed(model, rv.name)
        return sampler.sample(model, initvals, step=[_step(model, rv, [], None) for rv in fields])

    if hidden_energies(given):
        return checked(given, sampler, sample if fields else sampler.sample)
    return Run(sample(given, sampler.initvals), given)


def by_exchange(model: pm.Model, sampler: Sampler) -> Run:
    with sampler.working():
        rest, step = _exchange_step(model, sampler.inner_steps)
    with limits.share(EXCHANGE_SHARE):
        run = Run(sampler.sample(rest, sampler.initvals, step=step), rest)
    try:
        with sampler.working():
            run.attrs, run.problems = _inner_problems(step, run.trace, sampler.rng)
    except limits.LimitReached:
        run.problems += of_skipped_checks("The inner chains have not been checked.")
    return run


def _exchange_step(model: pm.Model, inner_steps: int | None) -> tuple[pm.Model, HiddenField]:
    """The model for PyMC's own steps, which lacks Z, and the step in it that needs none."""
    rv, *others = fields_of(model) + observed_energies(model)
    node = energy_of(rv)
    used = set(ancestors(model.replace_rvs_by_values(node.inputs)))
    parameters = [v for v in model.free_RVs if model.rvs_to_values[v] in used]
    if others:
        raise InputError(
            f"The exchange algorithm takes one energy with free parameters, and this model has "
            f"{quoted(v.name for v in (rv, *others))}. Join the hidden ones in one field, or fix the "
            "parameters of all but one."
        )
    if node.op.support.step and not is_swept(rv):
        raise InputError(
            f"The hidden counts {rv.name!r} have no end. Give them a support such as range(100)."
        )
    if discrete := [v.name for v in parameters if not is_real(v)]:
        raise InputError(
            f"The energy {rv.name!r} depends on {quoted(discrete)}, which is discrete, and only a Z that can "
            "be summed allows that. Use a continuous prior."
        )
    rest = accounted_for(model, [rv.name])
    rest = narrowed(rest, rv.name) if is_swept(rv) else rest
    size = Space(rest, integrable=False).coordinates([rest[v.name] for v in parameters]).sum()
    if size > _MOST_PARAMETERS:
        raise InputError(
            f"The hidden energy {rv.name!r} has {size:,} parameters, and a Z that cannot be summed allows at "
            f"most {_MOST_PARAMETERS}. Let its units share them, as with one coupling for all edges."
        )
    return rest, _step(rest, rv, [v.name for v in parameters], inner_steps)


def _inner_problems(
    step: HiddenField, trace: compat.Trace, rng: np.random.Generator
) -> tuple[dict[str, Any], list[Problem]]:
    """The inner chains' length, and the most correlation left, 5% from each end of θ's longest axis."""
    groups, engine = compat.trace_groups(trace), step.engine
    if not engine.moving.any():  # the parameters are observed variables, so nothing was simulated
        return {}, []
    prior, space, steps = engine.prior, engine.prior.space, int(groups["sample_stats"]["inner_steps"].min())
    draws = pooled(trace, space.model)
    names = dict.fromkeys(np.array(space.names)[engine.moving])
    thetas: Floats = np.hstack([draws[name].reshape(len(draws[name]), -1) for name in names])
    along = (thetas - thetas.mean(axis=0)) / (thetas.std(axis=0) + 1e-300)
    order, cut = np.argsort(along @ np.linalg.svd(along, full_matrices=False)[2][0]), len(thetas) // 20
    points = space.from_natural({name: v[order[[cut, -1 - cut]]] for name, v in draws.items()}, None)
    prior.tune(points.mean(axis=0), rng)
    measured = [prior.measured(point, engine.moving, rng)[0] for point in points]
    worst, needed = (
        max(correlation_after(steps, each) for each in measured),
        max(2 * max(map(max, measured)), 2 * steps),
    )
    attrs = {"inner_steps": steps, "inner_correlation": worst}
    if worst - prior.noise <= thresholds.INNER_CORRELATION:
        return attrs, []
    cause = (
        f"The inner chains are too short: after {steps:,} steps the simulated field keeps a correlation of "
        f"{worst:.2f} with its start, so the posterior is too wide and may be shifted."
    )
    stuck = "They hardly mix at any length, as between two phases. Keep the priors from such values."
    remedy = f"Pass inner_steps={needed}." if needed < prior.longest else stuck
    return attrs, [Problem("short_inner_chains", cause, remedy, worst, thresholds.INNER_CORRELATION)]
