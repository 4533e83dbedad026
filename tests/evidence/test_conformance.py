"""What every estimator must do: find closed forms, and ignore changes that leave Z alone."""

import math
from functools import cache

import known_models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_z as pz

SAMPLING = ["ais", "smc", "importance", "bridge", "estimate_z"]
# XLA compiles for seconds on each model, so the quick suite leaves most of these to test_jax.py.
SAMPLING += [pytest.param(f"{method} on jax", marks=pytest.mark.slow) for method in SAMPLING[:4]]
METHODS = [*SAMPLING, "exact"]
# Where each example is a new model, the quick suite takes one method of each family.
ONE_OF_EACH = [
    pytest.param(method, marks=pytest.mark.slow) if method in ("smc", "importance", "estimate_z") else method
    for method in METHODS
]
Y = np.array([0.9, -0.4, 2.1, 1.3, 0.2])
# A failure is a chance event as much as a property of its example, so shrinking it would only cost time.
seeded = settings(
    max_examples=3, derandomize=True, database=None, deadline=None, phases=[Phase.explicit, Phase.generate]
)
seeds = st.integers(0, 2**32 - 1)


def estimate(method, model, seed):
    options = {"model": model, "random_seed": seed, "progressbar": False}
    if method.endswith(" on jax"):
        method, options["backend"] = method.removesuffix(" on jax"), "jax"
    if method == "bridge":
        options["idata"] = pz.sample_chains(400, chains=8, tune=1000, target_accept=0.95, **options)
    return getattr(pz, method)(**options)


def assert_right(evidence, truth):
    """This file makes some 200 such comparisons, so 4.5 errors fail it by chance once in 700 runs."""
    assert evidence.reliable
    assert evidence.se <= 0.03
    assert abs(evidence.log_z - truth) < 4.5 * evidence.se + 1e-12 * abs(truth) + 1e-9


def quartic():
    pz.Energy("x", energy=lambda x: x**4)
    return math.log(2 * math.gamma(1.25))


def correlated_normal():
    precision = np.array([[2.0, -1.8], [-1.8, 2.0]])
    pz.Energy("x", energy=lambda x: x @ precision @ x / 2, shape=2)
    return math.log(2 * math.pi) - np.linalg.slogdet(precision)[1] / 2


def flat_and_potential():
    x = pm.HalfFlat("x")
    pm.Potential("kernel", 2.5 * pt.log(x) - 3 * x)
    return math.lgamma(3.5) - 3.5 * math.log(3)


def beta_bernoulli():
    pm.Bernoulli("y", pm.Beta("p", 0.5, 2), observed=Y > 0)
    return special.betaln(4.5, 3) - special.betaln(0.5, 2)


def normal_with_unknown_scale():
    sigma = pt.sqrt(pm.InverseGamma("variance", 3, 2))
    pm.Normal("y", pm.Normal("mu", 0, 2 * sigma), sigma, observed=Y)
    return stats.multivariate_t(shape=2 / 3 * (np.eye(5) + 4), df=6).logpdf(Y)


SMALL = [quartic, correlated_normal, flat_and_potential, beta_bernoulli, normal_with_unknown_scale]
LARGER = [known_models.regression, pytest.param(known_models.multinomial, marks=pytest.mark.slow)]
built = cache(known_models.build)


@pytest.mark.parametrize("method", SAMPLING)
@pytest.mark.parametrize("recipe", LARGER)
def test_a_larger_closed_form(method, recipe):
    model, truth = built(recipe)
    assert_right(estimate(method, model, seed=1), truth)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("recipe", SMALL)
def test_a_closed_form(method, recipe):
    model, truth = built(recipe)
    assert_right(estimate(method, model, seed=1), truth)


@cache
def gamma_energy():
    """E = u - 2 log u + c, where u = x / scale."""
    with pm.Model() as model:
        pz.Energy(
            "x",
            pm.Data("c", 0.0),
            pm.Data("scale", 1.0),
            energy=lambda x, c, scale: x / scale - 2 * pt.log(x / scale) + c,
            support="positive",
        )
    return model


@pytest.mark.parametrize("method", METHODS)
@seeded
@given(c=st.floats(-1e4, 1e4), seed=seeds)
@example(c=1e6, seed=0)
def test_adding_c_to_an_energy_lowers_log_z_by_c(method, c, seed):
    pm.set_data({"c": c, "scale": 1.0}, model=gamma_energy())
    assert_right(estimate(method, gamma_energy(), seed), math.log(2) - c)


@cache
def rescaled_regression():
    with pm.Model() as model:
        unit = pm.Data("unit", 1.0)
        slope = pm.Normal("slope", 0, 2 * unit) / unit
        pm.Normal("y", pm.Normal("level") + slope * np.arange(5), 1, observed=Y)
    covariance = np.eye(5) + 1 + 4 * np.outer(np.arange(5), np.arange(5))
    return model, stats.multivariate_normal(cov=covariance).logpdf(Y)


@pytest.mark.parametrize("method", METHODS)
@seeded
@given(unit=st.floats(-6, 6).map(lambda power: 10**power), seed=seeds)
@example(unit=1e6, seed=0)
@example(unit=1e-6, seed=0)
def test_rescaling_a_variable_changes_nothing(method, unit, seed):
    model, truth = rescaled_regression()
    pm.set_data({"unit": unit}, model=model)
    assert_right(estimate(method, model, seed), truth)


@cache
def rescaled_well():
    """No prior tells its scale. The last term is the Jacobian, which keeps Z the same."""
    with pm.Model() as model:
        unit = pm.Data("unit", 1.0)
        pz.Energy("x", unit, energy=lambda x, unit: (x / unit) ** 4 + pt.log(unit))
    return model


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_rescaling_an_energy_changes_nothing(method, unit):
    pm.set_data({"unit": unit}, model=rescaled_well())
    assert_right(estimate(method, rescaled_well(), seed=1), math.log(2 * math.gamma(1.25)))


PARTS = {
    "mean": lambda: pm.Normal("y", pm.Normal("mean"), 1, observed=Y),
    "rate": lambda: pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=3),
    "shares": lambda: pm.Multinomial("votes", 10, pm.Dirichlet("shares", np.ones(3)), observed=[2, 3, 5]),
}
LOG_Z_OF_PARTS = {
    "mean": stats.multivariate_normal(cov=np.eye(5) + 1).logpdf(Y),
    "rate": stats.nbinom.logpmf(3, 2, 0.5),
    "shares": -math.log(66),
}


@cache
def in_order(*names):
    with pm.Model() as model:
        for name in names:
            PARTS[name]()
    return model


@pytest.mark.parametrize("method", ONE_OF_EACH)
@seeded
@given(order=st.permutations(list(PARTS)), seed=seeds)
def test_reordering_variables_changes_nothing(method, order, seed):
    names = [name for name in order if method != "exact" or name != "shares"]
    assert_right(estimate(method, in_order(*names), seed), sum(map(LOG_Z_OF_PARTS.get, names)))


@cache
def hierarchy(centred, groups):
    with pm.Model() as model:
        tau, y = pm.LogNormal("tau", 0, 0.4), pm.Data("y", np.zeros(groups))
        theta = pm.Normal("theta", 0, tau, shape=groups) if centred else tau * pm.Normal("z", shape=groups)
        pm.Normal("observed", theta, 1, observed=y)
    return model


@pytest.mark.parametrize("method", ONE_OF_EACH)
@seeded
@given(y=st.lists(st.floats(-3, 3), min_size=4, max_size=4), seed=seeds)
def test_centring_a_hierarchy_changes_nothing(method, y, seed):
    y = np.array(y[:1] if method == "exact" else y)

    def log_f(u):
        noise = np.sqrt(1 + np.exp(2 * u))
        return stats.norm.logpdf(u, 0, 0.4) + stats.norm.logpdf(y[:, None], 0, noise).sum(axis=0)

    for centred in (True, False):
        pm.set_data({"y": y}, model=hierarchy(centred, y.size))
        evidence = estimate(method, hierarchy(centred, y.size), seed)
        assert_right(evidence, known_models.log_integral(log_f, (-5, 5)))


QUICK = "double_well", "unequal_modes", "distant_modes", "ball", "eight_schools", "coal"


@pytest.mark.parametrize("method", ["ais", "smc"])
@pytest.mark.parametrize(
    "recipe",
    [
        recipe if recipe.__name__ in QUICK else pytest.param(recipe, marks=pytest.mark.slow)
        for recipe in known_models.MODELS
    ],
)
def test_a_hard_model(recipe, method):
    model, truth = built(recipe)
    assert_right(estimate(method, model, seed=1), truth)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, "pima", "galaxies"])
def test_annealing_a_hard_model_on_jax(name):
    model, truth = built(getattr(known_models, name))
    assert_right(estimate("ais on jax", model, seed=1), truth)
