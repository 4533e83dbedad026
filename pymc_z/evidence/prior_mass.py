"""Estimate the masses that the audit could not give in closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.errors import SamplingError, quoted
from pymc_z.evidence import discrete
from pymc_z.evidence.driver import Effort
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exact.series import by_series
from pymc_z.evidence.exploration import InfiniteMassError
from pymc_z.evidence.integrand import integrand_of
from pymc_z.evidence.selection import best_estimate
from pymc_z.evidence.stopped import unchecked
from pymc_z.graph.discrete import first_counts, has_discrete_energies_alone, is_discrete_energy, units_of
from pymc_z.graph.priors.audit import Audit, Factor, improper_prior, varying_mass
from pymc_z.graph.priors.potentials import given_in_prior
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.graph.space import Space
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.results.evidence import with_error
from pymc_z.runtime import limits, so_far
from pymc_z.runtime.arrays import Floats

_PARENT_VALUES = 4
_DISCRETE_STATES = 12
_MOST_SPENT = 0.5  # of the call's limits


@dataclass
class Correction:
    """What to add to the plain log integral."""

    value: float = 0.0
    se: float = 0.0
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    improper_dimensions: int = 0

    def divide_by(self, label: str, log_mass: float, se: float) -> None:
        self.value, self.se = self.value - log_mass, math.hypot(self.se, se)
        figure = with_error(log_mass, se) if se else f"{log_mass:.4f}"
        self.notes.append(
            f"The density of {label} has log mass {figure}, which was subtracted to normalise it."
        )

    def leave(self, label: str, dimensions: int) -> None:
        self.improper_dimensions += dimensions
        self.notes.append(
            f"The improper prior of {label} was left as it is, so log Z can be compared only between models "
            "that share it."
        )


def correction_for(
    space: Space, audit: Audit, allow_improper: bool, effort: Effort, rng: np.random.Generator
) -> Correction:
    correction = Correction(problems=list(audit.problems), notes=list(audit.notes))
    for name, log_mass in audit.log_masses.items():
        correction.divide_by(repr(name), log_mass, 0.0)
    if audit.improper:
        correction.leave(quoted(audit.improper), sum(name in audit.improper for name in space.names))
    # Together the masses take a small part of the error allowed.
    each = effort.aiming_at(effort.target_se / 3 / math.sqrt(max(len(audit.factors), 1)))
    for factor in audit.factors:
        # A hypothesis's mass enters its Bayes factor in full, so it gets whatever precision is nearly free.
        own = replace(each, generous=any(given_in_prior(term) is not None for term in factor.terms))
        try:
            mass = _within_limits(partial(_mass, space, factor, own, rng), _MOST_SPENT / len(audit.factors))
        except InfiniteMassError as error:
            if not allow_improper:
                raise improper_prior(factor.label) from error
            correction.leave(factor.label, int(space.coordinates(factor.variables).sum()))
            continue
        correction.divide_by(factor.label, mass.log_z, mass.se)
        context = f"In the mass of the prior of {factor.label}:"
        correction.problems += [problem.within(context) for problem in mass.problems]
    return correction


def _within_limits(find: Callable[[], Estimate], share: float) -> Estimate:
    with so_far.aside() as record:
        try:
            with limits.share(share):
                return find()
        except limits.LimitReached:
            if record.best is None:
                raise
            return unchecked(record.best)


def _mass(space: Space, factor: Factor, effort: Effort, rng: np.random.Generator) -> Estimate:
    if factor.variables and not factor.parents and all(map(is_discrete_energy, factor.variables)):
        plain = Space(space.model, integrable=False)
        if has_discrete_energies_alone(space, factor.variables):
            return discrete.best_estimate(units_of(plain, factor.variables, factor.terms).field, effort, rng)
        # An infinite mass is left to the search below, which says so.
        if head := first_counts(plain, factor.variables, factor.terms):
            estimate, total = by_series(head)
            if total.tail < math.inf:
                return estimate
    whole, free = integrand_of(space, factor.terms), space.coordinates(factor.variables)
    if not free.any():
        return Estimate("exact", float(whole.target.density(space.initial[None])[0][0]), SeParts())
    if not factor.parents:
        return best_estimate(whole.restricted(free, space.initial), effort, rng)
    masses, empty = [], False
    for point in [*_parent_values(space, whole, rng), *_discrete_states(space, factor)]:
        try:
            masses.append(best_estimate(whole.restricted(free, point), effort, rng))
        except InfiniteMassError:
            raise
        except SamplingError:
            # With no density at parents that their own priors allow, the mass there is 0.
            empty |= bool(np.isfinite(space.target(factor.parents).density.log_density(point[None])[0]))
    if empty and masses:
        raise varying_mass(factor, [-math.inf, *(mass.log_z for mass in masses)])
    sound = [mass for mass in masses if not mass.problems]
    if len(sound) < 2:
        cause = "It could not be checked that this mass is the same at all values of its parents."
        first = masses[0] if masses else Estimate("exact", 0.0, SeParts())
        unchecked = Problem("unchecked_prior", cause, "Name it in prior=.")
        return replace(first, problems=[unchecked, *first.problems])
    values, errors = np.array([[mass.log_z, max(mass.se, 1e-9)] for mass in sound]).T
    mean = float(np.average(values, weights=errors**-2))
    if np.any(np.abs(values - mean) > thresholds.DISAGREEMENT * errors + thresholds.VARYING_MASS):
        raise varying_mass(factor, values)
    return Estimate(sound[0].method, mean, SeParts(sampling=np.sum(errors**-2) ** -0.5 + values.std() / 2))


def _parent_values(space: Space, whole: Integrand, rng: np.random.Generator) -> Floats:
    """Points spread over the prior, with each coordinate on both sides of its centre."""
    unknown = np.isnan(prior_draws(space)).all(axis=0) | np.isnan(whole.scale)
    centre, scale = np.where(unknown, space.initial, whole.centre), np.where(unknown, 1.0, whole.scale)
    scale = np.where(whole.transformed, np.minimum(scale, 2.0), scale)
    offsets = np.repeat(np.linspace(-1.2, 1.2, _PARENT_VALUES)[:, None], space.dim, axis=1)
    return centre + scale * rng.permuted(offsets, axis=0)


def _discrete_states(space: Space, factor: Factor) -> Floats:
    """Draws of the prior that differ in the discrete parents, as one state may change the mass alone."""
    parents = [parent for parent in factor.parents if np.dtype(parent.dtype).kind != "f"]
    x = np.where(np.isnan(prior_draws(space)), space.initial, prior_draws(space))
    if not parents:
        return x[:0]
    states = space.natural_function(parents)[0](x)[1]
    return x[np.unique(states, axis=0, return_index=True)[1][:_DISCRETE_STATES]]
