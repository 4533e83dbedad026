"""A constraint beside data may be prior or data, and the result says so until prior= settles it."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.graph.priors.audit import audit
from pymc_z.graph.space import Space

QUIET = {"random_seed": 1, "progressbar": False}
Y = np.array([-0.5, 0.2, 1.0])


def model_with(*potentials, observed=True, prior=lambda: pm.Normal("mu", shape=3)):
    with pm.Model() as model:
        mu = prior()
        for name, potential in zip(["order", "other"], potentials, strict=False):
            pm.Potential(name, potential(mu))
        if observed:
            pm.Normal("y", mu, observed=Y)
    return model


def problems(model, prior=None):
    return audit(Space(model, integrable=True), prior, True).problems


def rising(mu):
    return pt.switch((mu[0] < mu[1]) & (mu[1] < mu[2]), 0, -np.inf)


def likelihood(mu):
    return -((Y - mu) ** 2) / 2


CONSTRAINTS = {
    "the log of a boolean": lambda mu: pt.log(mu[0] < mu[1]),
    "a vector, plus a constant": lambda mu: pt.where(pt.diff(mu) > 0, 1.7, -np.inf),
    "a large penalty": lambda mu: -1e10 * (mu < 0).sum() + 0.1,
    "a uniform density": lambda mu: pm.logp(pm.Uniform.dist(-1, 1), mu[0]),
    "a check": lambda mu: pm.distributions.dist_math.check_parameters(pt.zeros(()), mu[0] > 0),
    "seldom broken": lambda mu: pt.switch(mu[0] < 4, 0, -np.inf),
    "seldom met": lambda mu: pt.switch(pt.all(abs(mu - 3) < 0.01), 0, -np.inf),
}
OTHERS = {
    "smooth": likelihood,
    "steep": lambda mu: 1e12 * likelihood(mu),
    "a step": lambda mu: pt.switch(mu[0] > 2, math.log(0.9), math.log(0.1)),
    "a likelihood with a support": lambda mu: pt.switch(mu[0] > 1, -3 * pt.log(abs(mu[0])), -np.inf),
    "a constant": lambda mu: 0 * mu + 2,
}


@pytest.mark.parametrize("name", [*CONSTRAINTS, *OTHERS])
def test_a_constraint_is_told_by_its_values(name):
    expected = {"ambiguous_constraint"} if name in CONSTRAINTS else set()
    assert codes(problems(model_with((CONSTRAINTS | OTHERS)[name]))) == expected


def test_each_reading_of_a_bound_has_its_own_answer():
    model = model_with(lambda mu: pt.log(mu > 0), prior=lambda: pm.Normal("mu", initval=1))
    as_data = stats.multivariate_normal.logpdf(Y, cov=np.eye(3) + 1) + stats.norm.logcdf(Y.sum() / 2)
    for prior, truth in ([], as_data), (["order"], as_data + math.log(2)):
        evidence = pz.estimate_z(model, prior=prior, **QUIET)
        assert abs(evidence.log_z - truth) < 4 * evidence.se + 1e-8 < 0.12


@pytest.mark.slow
def test_each_reading_has_its_own_answer():
    model, free = model_with(rising), stats.norm.logpdf(Y, 0, math.sqrt(2)).sum()
    gaps = stats.multivariate_normal(-np.diff(Y) / 2, [[1, -0.5], [-0.5, 1]])
    as_data = free + math.log(gaps.cdf([0, 0]))
    with flagged("ambiguous_constraint"):
        assert not pz.estimate_z(model, **QUIET).reliable
    for prior, truth in ([], as_data), (["order"], as_data + math.log(6)):
        evidence = pz.estimate_z(model, prior=prior, **QUIET)
        assert abs(evidence.log_z - truth) < 4 * evidence.se < 0.12
    assert pz.bayes_factor(evidence, pz.estimate_z(model, prior=[], **QUIET)).reliable


@pytest.mark.parametrize(
    "call", ["exact", "importance", "elbo", pytest.param("rate_distortion", marks=pytest.mark.slow)]
)
def test_every_call_that_takes_prior_says_so(call):
    model = model_with(lambda mu: pt.log(mu > 0), prior=lambda: pm.Normal("mu", initval=1))
    with flagged("ambiguous_constraint"):
        assert not getattr(pz, call)(model, **QUIET).reliable


def test_the_wording_names_the_constraints_and_both_spellings():
    (one,), (two,) = problems(model_with(rising)), problems(model_with(rising, lambda mu: pt.log(mu[0] > 0)))
    assert "'order' is a constraint" in one.cause
    assert 'prior=["order"]' in one.remedy
    assert "prior=[]" in one.remedy
    assert 'prior=["order", "other"]' in two.remedy


def test_any_list_settles_several_constraints():
    model = model_with(rising, lambda mu: pt.log(mu[0] > 0))
    settled = audit(Space(model, integrable=True), ["order"], False)
    assert not settled.problems
    assert "'other' was counted as data" in settled.notes[0]


def test_a_constraint_on_integers():
    assert problems(model_with(rising, prior=lambda: pm.Poisson("mu", 3, shape=3)))


def test_a_likelihood_written_as_a_potential_is_data_too():
    assert problems(model_with(rising, likelihood, observed=False))


@pytest.mark.parametrize(
    ("energy", "prior"),
    [
        (likelihood, lambda: pm.Flat("mu", shape=3)),
        (likelihood, lambda: pz.Energy("mu", energy=lambda x: (x**2).sum(), shape=3)),
        (lambda mu: -(mu**4), lambda: pm.Normal("mu", shape=3)),
    ],
)
def test_a_model_without_data_is_not_ambiguous(energy, prior):
    assert not problems(model_with(rising, energy, observed=False, prior=prior))


@pytest.mark.parametrize("size", [6, 7, 12])
def test_a_constraint_that_few_draws_meet_is_still_one(size):
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=size)
        pm.Potential("order", pt.switch(pt.all(mu[:-1] < mu[1:]), 0, -np.inf))
        pm.Normal("y", mu, observed=np.zeros(size))
    assert problems(model)
