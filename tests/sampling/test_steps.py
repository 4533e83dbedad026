"""`pz.ULA` and `pz.MALA` inside `pm.sample`."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_z as pz

SIGMAS = 4.5

pytestmark = pytest.mark.usefixtures("python_backend")


def sample(draws, step, **options):
    defaults = {"tune": 500, "chains": 2, "cores": 1, "random_seed": 0}
    return pm.sample(
        draws, step=step, progressbar=False, compute_convergence_checks=False, **defaults | options
    )


def assert_mean(values, expected):
    """``values`` is shaped (chain, draw). The error is estimated, so the chains must have mixed."""
    values = np.asarray(values, float)
    ess = float(az.ess(values, method="mean"))
    assert ess > 100
    assert values.mean() == pytest.approx(expected, abs=SIGMAS * values.std() / np.sqrt(ess))


@pytest.fixture(scope="module")
def normal():
    with pm.Model() as model:
        x = pm.Flat("x")
        pm.Potential("energy", -(x**2) / 2)
    return model


@pytest.fixture(scope="module")
def three():
    with pm.Model() as model:
        pm.Normal("a", -5, 1)
        pm.Gamma("b", 3, 2, shape=2)
        pm.Normal("c", 10, 2)
    return model


@pytest.mark.parametrize(("method", "variance"), [(pz.ULA, 4 / 3), (pz.MALA, 1)])
def test_variance_on_a_standard_normal_with_step_size_one(normal, method, variance):
    with normal:
        idata = sample(5000, method(step_size=1), tune=50)
    assert_mean(idata.posterior["x"] ** 2, variance)
    np.testing.assert_array_equal(idata.sample_stats["step_size"], 1)
    np.testing.assert_allclose(idata.sample_stats["lp"], -(idata.posterior["x"] ** 2) / 2)
    assert list(az.summary(idata).index) == ["x"]


def test_acceptance_rate_is_the_chance_of_moving(normal):
    with normal:
        idata = sample(2000, pz.MALA(step_size=3), tune=0)
    moved = np.diff(idata.posterior["x"]) != 0
    assert_mean(idata.sample_stats["acceptance_rate"][:, 1:] - moved, 0)


def test_variables_in_another_order_than_the_models(three):
    with three:
        draws = sample(1500, pz.MALA([three["c"], three["b"], three["a"]])).posterior
    assert_mean(draws["a"], -5)
    assert_mean(draws["b"][..., 1], 1.5)
    assert_mean(draws["c"], 10)


def test_a_step_for_each_variable(three):
    with three:
        steps = [pz.ULA(three["c"], step_size=4), pz.MALA([three["a"], three["b"]], blocked=False)]
        draws = sample(1500, steps, tune=200).posterior
    assert_mean(draws["a"], -5)
    assert_mean(draws["b"][..., 0], 1.5)
    assert_mean((draws["c"] - 10) ** 2, 4 * 4 / 3)


@pytest.mark.slow
def test_beside_steps_that_pymc_assigns():
    with pm.Model():
        on = pm.Bernoulli("on", 0.3)
        x = pm.Normal("x", pm.Normal("m") + on)
        pm.Normal("y", x, observed=2.0)
        draws = sample(2000, pz.MALA(x), tune=200).posterior
    weights = np.array([0.7, 0.3]) * stats.norm.pdf(2, [0, 1], np.sqrt(3))
    chance = weights[1] / weights.sum()
    assert_mean(draws["on"], chance)
    assert_mean(draws["x"], (chance + 2 * 2) / 3)


@pytest.mark.parametrize("method", [pz.ULA, pz.MALA])
def test_draws_depend_on_the_seed_and_not_on_the_cores(three, method):
    with three:
        step = method()
        runs = [
            sample(20, step, tune=40, cores=cores, random_seed=seed)
            for cores, seed in ((1, 0), (2, 0), (1, 1))
        ]
    serial, parallel, reseeded = (run.posterior["b"].to_numpy() for run in runs)
    np.testing.assert_array_equal(serial, parallel)
    assert not np.array_equal(serial, reseeded)
    assert not np.array_equal(serial[0], serial[1])


def test_adaptation_to_scales_a_million_apart():
    sd = np.array([1e-3, 1, 1e3])
    with pm.Model():
        pm.Logistic("x", 5 * sd, sd)
        idata = sample(2000, pz.MALA(), tune=1000, initvals={"x": np.zeros(3)})
    for i in range(3):
        assert_mean((idata.posterior["x"][..., i] / sd[i] - 5) ** 2, np.pi**2 / 3)
    assert np.ptp(idata.sample_stats["step_size"].to_numpy(), axis=1).max() == 0


def test_a_step_follows_new_data():
    with pm.Model():
        pm.Normal("x", pm.Data("mean", 0.0))
        step = pz.MALA(step_size=1)
        pm.set_data({"mean": 3.0})
        assert_mean(sample(500, step, tune=50).posterior["x"], 3)


@pytest.mark.parametrize("cores", [1, 2])
def test_an_exploding_ula_chain_is_an_error(normal, cores):
    with normal, pytest.raises(Exception, match=r"step_size=5\b.*smaller.*MALA"):
        sample(200, pz.ULA(step_size=5), cores=cores)


@pytest.mark.parametrize("method", [pz.ULA, pz.MALA])
@pytest.mark.parametrize("step_size", [0, -0.1, np.inf, np.nan, "0.1"])
def test_step_size_must_be_positive(normal, method, step_size):
    with pytest.raises(pz.PymcZError, match=r"step_size must be a positive.*Try step_size="):
        method(step_size=step_size, model=normal)


def test_a_discrete_variable_is_refused():
    with pm.Model():
        count = pm.Poisson("count", pm.Exponential("rate", 1))
        with pytest.raises(pz.PymcZError, match="'count' is discrete"):
            pz.MALA([count])
