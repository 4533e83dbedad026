"""A new family is one module, and needs only a field: this one defines a Potts chain."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET, Enumerated, assert_right, states
from fits import assert_within, fit
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

import pymc_z as pz
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.models.declaration import add_energy, as_parameter
from pymc_z.models.family import Family
from pymc_z.models.supports import parse_support
from pymc_z.montecarlo.discrete.field import Field
from pymc_z.runtime.random import fill_uniform

SIZE, LEVELS, COUPLING = 4, 3, 0.8


def agreements(x):
    return (x[1:] == x[:-1]).sum(axis=0)


@dataclass(eq=False)
class Chain(Field):
    coupling: float
    counts = np.full(SIZE, LEVELS)
    sweeps = 0

    def log_density(self, x):
        return self.coupling * agreements(x)

    def anneal(self, x, base, betas, random, backwards):
        gains, uniform = np.empty((betas.size - 1, x.shape[1])), np.empty(x.shape[1])
        for t, beta in enumerate(betas[1:]):
            gains[t] = (beta - betas[t]) * (self.log_density(x) - np.take_along_axis(base, x, 1).sum(axis=0))
            for i in range(SIZE)[:: -1 if backwards else 1]:
                near = sum(x[j] == np.arange(LEVELS)[:, None] for j in (i - 1, i + 1) if 0 <= j < SIZE)
                edges = softmax((1 - beta) * base[i, :, None] + beta * self.coupling * near, 0).cumsum(axis=0)
                fill_uniform(random, uniform)
                x[i] = np.sum(edges < uniform * edges[-1], axis=0)
            Chain.sweeps += 1
        return gains


class ChainFamily(Family):
    def field(self, parameters):
        return Chain(float(parameters[0]))


def chain(coupling, observed=None):
    def energy(x, J):
        return -J * pt.eq(x[1:], x[:-1]).sum()

    options = {"shape": SIZE, "dims": None, "observed": observed, "initval": None}
    tensors = [as_parameter("x", "J", coupling)]
    add_energy("x", tensors, energy, parse_support(range(LEVELS)), [False], ChainFamily(), **options)


@pytest.fixture(scope="module")
def truth():
    with pm.Model() as model:
        chain(COUPLING)
    every = states(SIZE, range(LEVELS))
    return Enumerated(model, every, COUPLING * agreements(every.T))


@pytest.fixture(scope="module")
def observed(truth):
    data = truth.draws(300)
    with pm.Model() as model:
        chain(pm.Flat("J"), data)

    def loss(J):
        return logsumexp(J * agreements(truth.x.T)) - J * agreements(data.T).mean()

    return model, data, minimize_scalar(loss)


def test_it_is_sampled_by_its_own_sweep(truth):
    before = Chain.sweeps
    truth.assert_drawn(pz.sample_chains(1, chains=2000, model=truth.model, **QUIET).posterior["x"][:, 0])
    assert Chain.sweeps > before


def test_its_z_is_summed_and_annealed(truth):
    assert pz.exact(truth.model, **QUIET).log_z == pytest.approx(truth.log_z)
    assert_right(pz.ais(truth.model, **QUIET), truth.log_z)


@pytest.mark.parametrize("method", ["mle", "pseudolikelihood", "pcd"])
def test_it_is_fitted(observed, method):
    model, data, best = observed
    assert_within(result := fit(method, model), "J", best.x, 1e-3 if method == "mle" else 1)
    assert result.log_likelihood(data).value == pytest.approx(-best.fun, abs=1 / len(data))


def test_its_missing_entries_are_filled(observed):
    model, _, best = observed
    filled = fit("mle", model).impute([[np.nan, 2, 0, 0]], fill="mean")
    assert filled[0, 0] == pytest.approx((1 + 2 * np.exp(best.x)) / (2 + np.exp(best.x)), abs=1e-5)


def test_its_likelihood_is_normalised(observed):
    model, data, best = observed
    normalised = pz.normalised_model(model)
    log_p = interpret([normalised.logp()], {normalised.value_vars[0]: np.asarray(best.x)})[0]
    assert log_p == pytest.approx(-len(data) * best.fun)
