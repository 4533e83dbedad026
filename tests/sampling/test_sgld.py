"""SGLD on minibatches, against a conjugate posterior."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_z as pz

rng = np.random.default_rng(0)
X = rng.normal(size=2000) * 3
Y = 0.5 * X + rng.normal(size=2000)
PRECISION = 1 + X @ X


def regression(batch_size):
    with pm.Model() as model:
        x, y = pm.Minibatch(X, Y, batch_size=batch_size)
        pm.Normal("y", pm.Normal("slope") * x, observed=y, total_size=len(Y))
    return model


def sample(draws, step, **options):
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(draws, step=step, **{"chains": 1, "cores": 1, "random_seed": 1} | quiet | options)


@pytest.mark.parametrize("batch_size", [pytest.param(10, marks=pytest.mark.slow), 200])
def test_the_mean_and_variance_of_a_conjugate_posterior(batch_size):
    with regression(batch_size):
        idata = sample(20_000, pz.SGLD(decay_steps=5000))
    z = (idata.posterior["slope"].to_numpy() - X @ Y / PRECISION) * np.sqrt(PRECISION)
    assert abs(z.mean()) < 4 / np.sqrt(az.ess(z, method="mean"))
    error = np.sqrt(2 / az.ess(z**2, method="mean"))
    assert abs(np.mean(z**2) - 1) < 4 * error < 0.25


@pytest.fixture(scope="module")
def model():
    return regression(50)


def test_the_step_decays_as_stated(model):
    with model:
        idata = sample(50, pz.SGLD(step_size=1e-5, decay=0.6, decay_steps=10), tune=5)
    expected = 1e-5 * (1 + np.arange(5, 55) / 10) ** -0.6
    np.testing.assert_allclose(idata.sample_stats["step_size"][0], expected)


@pytest.mark.slow
def test_the_draws_are_the_same_on_two_cores(model):
    with model:
        one, two = (sample(20, pz.SGLD(), tune=5, chains=2, cores=cores).posterior for cores in (1, 2))
    np.testing.assert_array_equal(one["slope"], two["slope"])


def test_a_step_that_is_too_large(model):
    with model, pytest.raises(pz.PymcZError, match=r"exploded with step_size=0\.1"):
        sample(50, pz.SGLD(step_size=0.1))


@pytest.mark.parametrize("options", [{"step_size": 0}, {"decay": 2}, {"decay_steps": -1}], ids=str)
def test_bad_options(model, options):
    with pytest.raises(pz.PymcZError, match=next(iter(options))):
        pz.SGLD(model=model, **options)


def test_a_minibatch_whose_scale_is_not_declared():
    with pm.Model():
        pm.Normal("y", pm.Normal("mean"), observed=pm.Minibatch(Y, batch_size=10))
        with pytest.raises(pz.PymcZError, match="total_size="):
            pz.SGLD()
    with pm.Model():
        pm.Potential("y", -100 * ((pm.Minibatch(Y, batch_size=10) - pm.Normal("mean")) ** 2).sum())
        for call in (pz.SGLD, pz.estimate_z):
            with pytest.raises(pz.PymcZError, match=r"potential 'y' uses a pm\.Minibatch"):
                call()
