"""Refuse a statement to which the prior gives no definite probability or density."""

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
from pymc_z.graph.probes import space_of, values_at

_SHIFTS, _FACTORS, _DRAWS = (3.0, 1e4), (20.0, 1e4), 24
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


def hold_improper(truncation: Truncation, improper: Collection[str], text: str) -> None:
    """An improper variable may be behind a statement, if the statement's mass is the same at all its values.

    That mass is the mean of exp(potential) over the other priors. It is the same if each draw's term is.
    """
    model = truncation.model
    potentials = [p for p in model.potentials if given_in_prior(p) is not None]
    lineage = set(ancestors(potentials, blockers=model.observed_RVs))
    held = [rv for rv in model.free_RVs if rv in lineage and rv.name in improper]
    if not held:
        return
    example = space_of(model).example
    fixed = {rv: example[rv] for rv in model.basic_RVs if rv in model.observed_RVs or rv in held}
    fixed |= {
        rv: example[rv] for rv in model.free_RVs if prior_kinds.is_improper(rv) or prior_kinds.is_energy(rv)
    }
    if len(held) == len(lineage.intersection(model.free_RVs)):
        raise undefined(text, [rv.name for rv in held])

    def terms(given: dict[Any, Any]) -> Any:
        """None where the model overflows, as it does if the variable is a logarithm."""
        found = []
        for seed in range(_DRAWS):
            try:
                total, *sides = drawn(
                    [sum(potentials), *truncation.sides], given, np.random.default_rng(seed)
                )
            except (ArithmeticError, ValueError, NotImplementedError):
                return None
            if not all(np.isfinite(side).all() for side in sides):
                return None
            found.append(total)
        return np.array(found)

    usual, noise = terms(fixed), np.random.default_rng(0)
    for rv in held:
        is_positive, spread = bool(model.rvs_to_transforms[rv]), noise.uniform(0.5, 1, np.shape(example[rv]))
        for size in _FACTORS if is_positive else _SHIFTS:
            changes = [(size * spread) ** sign if is_positive else sign * size * spread for sign in (1, -1)]
            moved = [
                terms(fixed | {rv: np.asarray(example[rv] * c if is_positive else example[rv] + c)})
                for c in changes
            ]
            if usual is not None and size > _FACTORS[0] and any(own is None for own in moved):
                continue
            if usual is None or not all(
                own is not None and np.allclose(own, usual, _ROUNDING, _ROUNDING) for own in moved
            ):
                raise undefined(text, [rv.name])
    for potential in potentials:
        mark_as_prior(potential, [rv.name for rv in held])


def require_finite_density(truncation: Truncation, text: str) -> None:
    """A scale that can be 0 may pile up a difference's prior there without limit."""
    model, space = truncation.model, space_of(truncation.model)
    potentials = [p for p in model.potentials if given_in_prior(p) is not None]
    lineage, held = (
        set(ancestors(potentials, blockers=model.observed_RVs)),
        given_in_prior(truncation.potential) or (),
    )
    variables = [rv for rv in model.free_RVs if rv in lineage and rv.name not in held]
    if not (
        slots := [
            s
            for s in space.slots
            if s.variable in variables
            and (model.rvs_to_transforms[s.variable] or s.name.endswith("_unbounded"))
        ]
    ):
        return
    log_p = space.graphs.log_density(model, variables + potentials)

    def height(offset: Any) -> float:
        return float(values_at([log_p], space.pooling_inputs() | {space.graphs.x: space.initial + offset})[0])

    for slot in slots:
        whole = space.coordinates([slot.variable])
        axes = [np.arange(space.dim) == j for j in np.flatnonzero(whole)[:_MOST_AXES]]
        for direction in (
            sign * axis for axis in [whole, *axes[: len(axes) * (slot.size > 1)]] for sign in (-1, 1)
        ):
            near, far = height(_NEAR * direction), height(_FAR * direction)
            if far > near - _LEAST_FALL and far > height(0.0) - _FAR:
                raise InputError(
                    f"The prior's density at {text!r} is infinite, as {slot.name!r} can come so close to the "
                    "end of its range, so there is nothing to condition on. Test a small interval instead; or, "
                    "if that is a scale, test whether it is 0, or give it a prior that vanishes there, such as "
                    "pm.Gamma with alpha=2."
                )
