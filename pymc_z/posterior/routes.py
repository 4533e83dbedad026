"""Which route `sample_posterior` takes."""

import pymc as pm

from pymc_z.errors import InputError
from pymc_z.normalising import model as exact
from pymc_z.normalising import rules
from pymc_z.posterior import by_exchange, by_statistics, by_sums, generalised, hidden
from pymc_z.posterior.centre import problem_of
from pymc_z.posterior.reweighted import family_of
from pymc_z.posterior.sampler import Run, Sampler

LOSSES = "pseudolikelihood", "score_matching"
METHODS = "auto", "exact", "reweighting", "exchange", *LOSSES
_MOST_FOR_EXCHANGE = 50


def method_for(model: pm.Model, asked: str) -> str:
    if hidden.fields_of(model):
        return hidden.method_for(model, asked)
    exact.first_rules(model)  # it refuses a model with no observed energy
    return _chosen(model) if asked == "auto" else asked


def _chosen(model: pm.Model) -> str:
    if exact.is_summed(model):
        return "exact"
    if method := by_statistics.method_for(model):
        return method
    try:
        problem = problem_of(model, takes_gaps=True)
    except InputError:
        # A discrete variable gets Metropolis steps, each of whose elements costs a whole sum.
        if exact.cost_of(model) <= rules.MOST / (64 if model.discrete_value_vars else 1):
            return "exact"
        raise
    # To simulate one unit is to sum its Z, so exchange would cost as much a step, and have no gradient.
    if problem.support.step and problem.dim == 1 and exact.cost_of(model) <= rules.MOST:
        return "exact"
    if problem.parameters.moving.sum() <= _MOST_FOR_EXCHANGE:
        return "exchange"
    if exact.cost_of(model) <= rules.MOST / 16:
        return "exact"
    return "pseudolikelihood" if problem.support.step else "score_matching"


def run(model: pm.Model, method: str, sampler: Sampler) -> Run:
    if hidden.fields_of(model):
        return hidden.by_sums(model, sampler) if method == "exact" else hidden.by_exchange(model, sampler)
    if method == "exact":
        return by_sums.run(model, sampler)
    if method == "reweighting":
        return by_statistics.by_reweighting(model, sampler)
    if method in LOSSES:
        return generalised.run(model, method, sampler)
    return by_statistics.by_exchange(model, sampler) if family_of(model) else by_exchange.run(model, sampler)
