"""Refuse a statement to which the prior gives no definite probability or density."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pymc_z.comparison.hypothesis.truncation import Truncation
from pymc_z.errors import InputError, quoted
from pymc_z.evidence.driver import MAX_EVALUATIONS, Effort
from pymc_z.evidence.prior_mass import correction_for
from pymc_z.graph.compiler.lowering import drawn
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.audit import Audit, audit
from pymc_z.graph.priors.potentials import given_in_prior, mark_as_prior
from pymc_z.graph.probes import Point, space_of, values_at
from pymc_z.runtime.arrays import Floats

_MOVES, _DRAWS = (8.0, 1e4), 24
_ROUNDING = 1e-5
_NEAR, _FAR, _LEAST_FALL = 10.0, 20.0, 0.5  # a density that falls by less between them has no end in sight
_MOST_AXES = 32


def improper_names(model: pm.Model, prior: Any) -> set[str]:
    """The flat variables, unless the potentials that ``prior`` names give them a finite mass."""
    flat = {rv.name for rv in model.free_RVs if prior_kinds.is_improper(rv)}
    if prior is None:
        return flat
    space, effort = space_of(model), Effort(1.0, MAX_EVALUATIONS)
    for factor in audit(space, prior, allow_improper=True).factors:
        if flat & (names := {rv.name for rv in factor.variables}):
            mass = correction_for(space, Audit(factors=[factor]), True, effort, np.random.default_rng(0))
            flat = flat | names if mass.improper_dimensions else flat - names
    return flat


def undefined(text: str, names: Collection[str]) -> InputError:
    return InputError(
        f"The prior probability of {text!r} rests on {quoted(names)}, whose prior is improper, so it is not "
        "defined. Give that a proper prior; or make the statement of a standardised effect; or, if a "
        "pm.Potential is its prior, name that in prior=."
    )


def _marked(model: pm.Model) -> tuple[list[Any], list[Any]]:
    """The statement's potentials, and the free variables behind them."""
    potentials = [p for p in model.potentials if given_in_prior(p) is not None]
    lineage = set(ancestors(potentials, blockers=model.observed_RVs))
    return potentials, [rv for rv in model.free_RVs if rv in lineage]


def hold_improper(truncation: Truncation, improper: Collection[str], text: str) -> None:
    """An improper variable may be behind a statement, if the statement's mass is the same at all its values.

    That mass is the mean of exp(potential) over the other priors. It is the same if each draw's term is.
    """
    model, (potentials, lineage) = truncation.model, _marked(truncation.model)
    if not (held := [rv for rv in lineage if rv.name in improper]):
        return
    example, graphs = space_of(model).example, [sum(potentials), *truncation.sides]
    undrawn = [rv for rv in lineage if prior_kinds.is_improper(rv) or prior_kinds.is_energy(rv)]
    fixed = {rv: example[rv] for rv in model.observed_RVs + held + undrawn}
    if held == lineage or (usual := _terms(graphs, fixed)) is None:
        raise undefined(text, [rv.name for rv in held])
    for rv in held:
        # Its elements move apart as well as together.
        spread = np.random.default_rng(0).uniform(0.5, 1, np.shape(example[rv]))
        for size in _MOVES:
            step, start = size * spread, example[rv]
            values = (
                (start * step, start / step) if model.rvs_to_transforms[rv] else (start + step, start - step)
            )
            moved = [_terms(graphs, fixed | {rv: np.asarray(value)}) for value in values]
            if size > _MOVES[0] and any(own is None for own in moved):
                continue  # the model overflows, as it does if the variable is a logarithm
            if any(own is None or not np.allclose(own, usual, _ROUNDING, _ROUNDING) for own in moved):
                raise undefined(text, [rv.name])
    for potential in potentials:
        mark_as_prior(potential, [rv.name for rv in held])


def _terms(graphs: list[Any], given: Point) -> Floats | None:
    """Draws of the first graph, from the same random numbers each time; None unless the others are finite."""
    try:
        draws = [drawn(graphs, given, np.random.default_rng(seed)) for seed in range(_DRAWS)]
    except (ArithmeticError, ValueError, NotImplementedError):
        return None
    is_finite = all(np.isfinite(side).all() for draw in draws for side in draw[1:])
    return np.array([draw[0] for draw in draws]) if is_finite else None


def require_finite_density(truncation: Truncation, improper: Collection[str], text: str) -> None:
    """A scale that can be 0 may pile up a difference's prior there without limit."""
    model, space = truncation.model, space_of(truncation.model)
    potentials, lineage = _marked(model)
    variables = [rv for rv in lineage if rv.name not in improper]
    if not (bounded := [rv for rv in variables if model.rvs_to_transforms[rv] or rv in truncation.unbounded]):
        return
    log_p = space.graphs.log_density(model, variables + potentials)

    def height(offset: Any) -> float:
        return float(values_at([log_p], space.pooling_inputs() | {space.graphs.x: space.initial + offset})[0])

    least = height(0.0) - _FAR
    for rv in bounded:
        places = np.flatnonzero(whole := space.coordinates([rv]))
        axes = [np.arange(space.dim) == j for j in places[:_MOST_AXES] if places.size > 1]
        for sign, axis in itertools.product((-1, 1), [whole, *axes]):
            if height(sign * _FAR * axis) > max(height(sign * _NEAR * axis) - _LEAST_FALL, least):
                raise InputError(
                    f"The prior's density at {text!r} is infinite, as {rv.name!r} can come so close to the "
                    "end of its range, so there is nothing to condition on. Test a small interval instead; "
                    "or, if that is a scale, test whether it is 0, or give it a prior that vanishes there, "
                    "such as pm.Gamma with alpha=2."
                )
