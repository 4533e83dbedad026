"""`pz.Energy`, and a hand-written `pm.Flat` with a `pm.Potential`, under each sampler."""

import math

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import integrate, special, stats

import pymc_z as pz

# A right answer fails a check of this many standard errors, or at this level, about once in 10^5 seeds.
SIGMAS, LEVEL = 4.5, 1e-5
QUIET = {"random_seed": 0, "progressbar": False}

# support, energy, the distribution that it defines, log Z
SUPPORTS = {
    "real": ("real", lambda x: (x - 1) ** 2 / 8, stats.norm(1, 2), math.log(8 * math.pi) / 2),
    "positive": ("positive", lambda x: x - 2 * pm.math.log(x), stats.gamma(3), math.log(2)),
    "interval": ((2, 5), lambda x: x, stats.truncexpon(3, 2), math.log(math.exp(-2) - math.exp(-5))),
    "flat": ((2, 5), lambda x: 0, stats.uniform(2, 3), math.log(3)),
    "above": ((-3, None), lambda x: x, stats.expon(-3), 3),
    "below": ((-np.inf, 1), lambda x: -x, stats.weibull_max(1, 1), 1),
    "circle": ("circle", lambda x: -pm.math.cos(x), stats.vonmises(1), math.log(2 * math.pi * special.i0(1))),
}


def energy_model(*params, **options):
    with pm.Model() as model:
        pz.Energy("x", *params, **options)
    return model


def last_draws(model, name="x"):
    return pz.sample_chains(1, thin=20, tune=200, model=model, **QUIET).posterior[name][:, -1]


def assert_follows(values, distribution):
    assert stats.kstest(np.ravel(values), distribution.cdf).pvalue > LEVEL


def assert_mean(values, expected):
    """``values`` is shaped (chain, draw). The error is estimated, so the chains must have mixed."""
    values = np.asarray(values, float)
    ess = float(az.ess(values, method="mean"))
    assert ess > 50
    assert values.mean() == pytest.approx(expected, abs=SIGMAS * values.std() / np.sqrt(ess))


@pytest.mark.parametrize("name", SUPPORTS)
def test_draws_and_z_on_each_support(name):
    support, energy, distribution, log_z = SUPPORTS[name]
    model = energy_model(energy=energy, support=support)
    assert_follows(last_draws(model), distribution)
    assert pz.exact(model, progressbar=False).log_z == pytest.approx(log_z, abs=1e-6)


@pytest.fixture(scope="module")
def everything():
    """One model for all samplers, as PyMC compiles each model anew."""
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        pz.Energy("interval", support=(2, 5), energy=lambda x: x)
        rates = pm.Data("rates", [1.0, 4.0], dims="side")
        pz.Energy("positive", rates, energy=lambda x, r: (r * x).sum(), support="positive", dims="side")
        pz.Energy("well", energy=lambda x: (x**2 - 1) ** 2)
        pm.Potential("by_hand", -((pm.Flat("flat") - 1) ** 2) / 2)
    return model


SAMPLERS = {
    "NUTS": lambda: {"step": pm.NUTS(), "draws": 500, "tune": 300},
    "Metropolis": lambda: {"step": pm.Metropolis(blocked=True), "draws": 3000, "tune": 500},
    "MALA": lambda: {"step": pz.MALA(), "draws": 3000, "tune": 500},
    "nutpie": lambda: {"nuts_sampler": "nutpie"},
    "numpyro": lambda: {"nuts_sampler": "numpyro", "nuts_sampler_kwargs": {"chain_method": "vectorized"}},
}


@pytest.mark.parametrize(
    "sampler", [pytest.param(s, marks=[pytest.mark.slow] * (s != "NUTS")) for s in SAMPLERS]
)
def test_pymcs_samplers(everything, sampler):
    with everything:
        options = SAMPLERS[sampler]() | QUIET
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):  # only the step needs to be fast
            idata = pm.sample(chains=2, cores=1, compute_convergence_checks=False, **options)
    draws = idata.posterior
    assert_mean(draws["interval"], SUPPORTS["interval"][2].mean())
    assert_mean(draws["positive"].sel(side="right"), 1 / 4)
    assert_mean(draws["flat"], 1)
    mass, moment = (integrate.quad(lambda x, k=k: x**k * np.exp(-((x**2 - 1) ** 2)), 0, 5)[0] for k in (0, 1))
    assert_mean(np.abs(draws["well"]), moment / mass)
    assert "positive[left]" in az.summary(idata).index


@pytest.mark.parametrize("method", [pm.NUTS, pm.Metropolis, pz.MALA])
def test_pymcs_samplers_cross_the_seam_of_the_circle(method):
    model = energy_model(energy=lambda x: 8 * pm.math.cos(x), support="circle", initval=3)
    with model, pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        x = pm.sample(1000, tune=200, step=method(), chains=1, **QUIET).posterior["x"]
    assert np.abs(x).max() <= np.pi
    assert_mean(x > 0, 0.5)
    assert_mean(np.cos(x), -special.i1(8) / special.i0(8))


@pytest.mark.parametrize("shape", [3, (2, 3)])
def test_the_energy_sees_one_whole_configuration(shape):
    means = np.arange(np.prod(shape), dtype=float).reshape(shape)
    model = energy_model(means, 2, energy=lambda x, m, sd: (((x - m) / sd) ** 2).sum() / 2, shape=shape)
    assert_follows(last_draws(model) - means, stats.norm(0, 2))


def test_a_pandas_series_is_a_parameter():
    model = energy_model(pd.Series([3.0, 3.0]), energy=lambda x, m: ((x - m) ** 2).sum() / 2, shape=2)
    assert_follows(last_draws(model), stats.norm(3))


@pytest.mark.parametrize("passed", [True, False])
def test_data_may_be_passed_or_closed_over_and_may_change_shape(passed):
    with pm.Model(coords={"site": range(2)}) as model:
        data = pm.Data("data", [1.0, 2.0], dims="site")
        params = [data] if passed else []
        pz.Energy("x", *params, energy=lambda x, m=data: ((x - m) ** 2).sum() / 2, dims="site")
        assert_follows(last_draws(model) - np.array([1, 2]), stats.norm)
        pm.set_data({"data": [-5.0, 0.0, 5.0]}, coords={"site": list("abc")})
    x = last_draws(model)
    assert list(x["site"]) == list("abc")
    assert_follows(x - np.array([-5, 0, 5]), stats.norm)


def test_an_energy_is_a_prior_for_data():
    with pm.Model() as model:
        pm.Normal("y", pz.Energy("x", energy=lambda x: x**2 / 2), observed=2.0)
    assert_follows(last_draws(model), stats.norm(1, 0.5**0.5))


def test_an_energy_in_a_nested_model():
    with pm.Model() as model, pm.Model("inner"):
        pz.Energy("x", energy=lambda x: x**2 / 2)
    assert_follows(last_draws(model, "inner::x"), stats.norm)


def test_free_parameters_are_refused_until_they_are_fixed():
    with pm.Model() as model:
        pz.Energy("x", pm.Normal("mean"), energy=lambda x, mean: (x - mean) ** 2 / 2)
        for run in (pm.sample, pm.find_MAP, pz.sample_chains):
            with pytest.raises(pz.PymcZError, match=r"'x' has parameters that are free.*pz.sample_posterior"):
                run(progressbar=False)
    assert_follows(last_draws(pm.do(model, {"mean": 4.0})), stats.norm(4))


def test_prior_predictive_sampling_names_the_samplers_to_use():
    with energy_model(energy=lambda x: x**2), pytest.raises(pz.PymcZError, match=r"pm.sample or pz"):
        pm.sample_prior_predictive(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 3}, r"must be a scalar.*shape \(3,\).*\.sum\(\)"),
        ({"shape": 0}, "has no elements"),
        ({"shape": -1}, "at least 1"),
        ({"dims": "nowhere"}, "nowhere.*coords="),
        ({"support": (1, 1)}, "is empty.*low < high"),
        ({"support": (2, 1)}, "is empty.*low < high"),
        ({"support": (0, np.nan)}, "low < high"),
        ({"support": "reals"}, "support must be one of 'real'"),
        ({"support": [0, 1, 2]}, "a range such as"),
        ({"energy": 3.0}, "energy must be a function"),
        ({"energy": lambda x: None}, "return a scalar"),
        ({"energy": lambda x: math.cos(x)}, "use pm.math"),
        ({"energy": lambda x: x if x > 0 else -x}, "use pm.math"),
        ({"energy": lambda x: x[0] + x[1]}, "pass shape="),
        ({"energy": lambda x, a: a * x}, r"must take \(x, \*params\)"),
        ({"energy": lambda x: x["height"], "shape": 2}, "indexed by position"),
        ({"observed": [np.nan]}, "Every entry .* is missing"),
    ],
)
def test_bad_arguments_name_the_cause_and_leave_the_model_as_it_was(options, message):
    with pm.Model() as model, pytest.raises(pz.PymcZError, match=message):
        pz.Energy("x", **{"energy": lambda x: x**2} | options)
    assert not model.named_vars
