"""A model as prior × likelihood, which is what a rate and a distortion are measured on."""

import math
from dataclasses import dataclass
from typing import Any

from pymc_z.evidence.job import Job
from pymc_z.graph.priors import prior_kinds


@dataclass(frozen=True, eq=False)
class Split:
    """The model's terms, and what to add to the log of each part to normalise it."""

    prior: list[Any]
    likelihood: list[Any]
    prior_shift: float
    likelihood_shift: float


def imputed_jointly(job: Job) -> list[str]:
    return [rv.name for rv in job.prior_space.model.free_RVs if prior_kinds.is_imputed_jointly(rv)]


def without_a_prior(job: Job) -> list[str]:
    """The free variables that have no prior of mass 1: flat ones, and energies that keep their own mass."""
    if imputed := imputed_jointly(job):
        return imputed
    model, example = job.prior_space.model, job.prior_space.example
    normalised = {rv for factor in job.audit.factors for rv in factor.variables}

    def is_loose(rv: Any) -> bool:
        in_parts = prior_kinds.icar_log_masses(rv, model, [example]) == [math.inf]
        return in_parts or prior_kinds.is_energy(rv) or prior_kinds.is_improper(rv)

    if loose := [rv.name for rv in model.free_RVs if rv not in normalised and is_loose(rv)]:
        return loose
    return [rv.name for rv in model.free_RVs if rv in normalised and job.correction.improper_dimensions]


def split_of(job: Job) -> Split:
    """A potential is part of the prior if it was normalised with it, and otherwise of the likelihood."""
    model = job.prior_space.model
    normalised = {term for factor in job.audit.factors for term in factor.terms}
    prior = model.free_RVs + [term for term in model.potentials if term in normalised]
    likelihood = model.observed_RVs + [term for term in model.potentials if term not in normalised]
    shift = -sum(job.audit.log_masses.get(rv.name, 0.0) for rv in model.observed_RVs)
    return Split(list(prior), list(likelihood), job.correction.value - shift, shift)
