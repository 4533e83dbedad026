"""`pz.sample_chains`. The last draws of different chains are independent, which gives each test its error."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_z as pz

# A right answer fails a check of this many standard errors, or at this level, about once in 10^5 seeds.
SIGMAS, LEVEL = 4.5, 1e-5
KERNELS = ["ula", "mala", "hmc"]


def sample(model, draws=1, **options):
    """With no search for starts, which takes most of the time, unless ``initvals=None`` asks for one."""
    defaults = {"initvals": {}, "random_seed": 0, "progressbar": False}
    return pz.sample_chains(draws, model=model, **defaults | options)


def last(idata, name):
    return idata.posterior[name].to_numpy()[:, -1]


def assert_follows(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > LEVEL


def flat_with(energy):
    with pm.Model() as model:
        pm.Potential("energy", -energy(pm.Flat("x")))
    return model


@pytest.fixture(scope="module")
def normal():
    return flat_with(lambda x: x**2 / 2)


@pytest.fixture(scope="module")
def labelled():
    with pm.Model(coords={"town": ["Ely", "Rye", "Wem"]}) as model:
        mean = pm.Normal("mean", pm.Data("centre", [-1.0, 0.0, 5.0], dims="town"), 1, dims="town")
        pm.Normal("y", mean, 1, observed=[1.0, 2.0, 3.0], dims="town")
        pm.Deterministic("scaled", mean * pm.Gamma("rate", 3, 2), dims="town")
    return model


@pytest.mark.parametrize(("kernel", "variance"), [("ula", 4 / 3), ("mala", 1), ("hmc", 1)])
def test_variance_on_a_standard_normal_with_step_size_one(normal, kernel, variance):
    idata = sample(normal, kernel=kernel, chains=50_001, tune=60, step_size=1)
    x = last(idata, "x")
    assert np.mean(x**2) == pytest.approx(variance, abs=SIGMAS * variance * np.sqrt(2 / x.size))
    np.testing.assert_array_equal(idata.sample_stats["step_size"], 1)
    np.testing.assert_allclose(idata.sample_stats["lp"][:, -1], -(x**2) / 2)


@pytest.mark.parametrize("kernel", KERNELS)
def test_tuned_chains_find_the_posterior(labelled, kernel):
    idata = sample(labelled, kernel=kernel, thin=200, initvals=None if kernel == "hmc" else {})
    for town, mean in zip(last(idata, "mean").T, [0, 1, 4], strict=True):
        assert_follows(town, stats.norm(mean, 0.5**0.5))
    assert_follows(last(idata, "rate"), stats.gamma(3, scale=0.5))


@pytest.mark.parametrize("kernel", KERNELS)
def test_tuning_copes_with_scales_and_starts_far_apart(kernel):
    centre, sd = np.array([0.5, 100, -3e4]), np.array([1e-4, 1, 1e4])
    with pm.Model() as model:
        z = (pm.Flat("x", shape=3) - centre) / sd
        pm.Potential("logistic", -(pt.softplus(z) + pt.softplus(-z)).sum())
    for z in ((last(sample(model, kernel=kernel, thin=200), "x") - centre) / sd).T:
        assert_follows(z, stats.logistic)


@pytest.mark.parametrize(("kernel", "target"), [("mala", 0.574), ("mala", 0.9), ("hmc", 0.8)])
def test_acceptance_rate_is_the_chance_of_moving(labelled, kernel, target):
    idata = sample(labelled, 2, kernel=kernel, target_accept=target, chains=4000)
    moved = np.diff(idata.posterior["rate"])[:, 0] != 0
    chance = idata.sample_stats["acceptance_rate"].to_numpy()[:, 1]
    assert moved.mean() == pytest.approx(chance.mean(), abs=SIGMAS * 0.5 / np.sqrt(4000))
    assert target - 0.05 < chance.mean() < target + 0.1  # the longest steps are cut back after tuning


def test_divergences_are_recorded_and_rejected(normal):
    options = {"kernel": "hmc", "chains": 50, "tune": 0, "leapfrog_steps": 20, "initvals": {"x": 1}}
    unstable = sample(normal, 3, step_size=9, **options)  # the integrator is stable for √ε < 2
    assert unstable.sample_stats["diverging"].all()
    np.testing.assert_array_equal(unstable.posterior["x"], 1)
    assert not sample(normal, 3, step_size=1, **options).sample_stats["diverging"].any()


def test_the_trace_has_the_models_labels_and_suits_arviz(labelled):
    idata = sample(labelled, 50, chains=9)
    posterior = idata.posterior
    assert dict(posterior["scaled"].sizes) == {"chain": 9, "draw": 50, "town": 3}
    assert list(posterior["town"]) == ["Ely", "Rye", "Wem"]
    np.testing.assert_allclose(posterior["scaled"], posterior["mean"] * posterior["rate"])
    np.testing.assert_array_equal(idata.observed_data["y"], [1, 2, 3])
    np.testing.assert_array_equal(idata.constant_data["centre"].sel(town="Wem"), 5)
    assert {"mean[Ely]", "rate", "scaled[Wem]"} <= set(az.summary(idata).index)
    assert list(sample(labelled, chains=2, var_names=["scaled"]).posterior.data_vars) == ["scaled"]


def test_pymc_predicts_from_the_trace(labelled):
    idata = sample(labelled, chains=500)
    options = {"progressbar": False, "random_seed": 0, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    y = pm.sample_posterior_predictive(idata, labelled, **options).posterior_predictive["y"]
    assert_follows(y.sel(town="Wem").to_numpy().ravel(), stats.norm(4, 1.5**0.5))
    np.testing.assert_array_equal(sample(labelled, chains=500).sample_stats["lp"], idata.sample_stats["lp"])


@pytest.mark.parametrize("kernel", KERNELS)
def test_draws_depend_on_the_seed_and_not_on_the_cores(labelled, kernel):
    options = {"kernel": kernel, "chains": 1001, "tune": 50, "initvals": None if kernel == "hmc" else {}}
    serial, parallel, reseeded = (
        sample(labelled, 5, cores=cores, random_seed=seed, **options).posterior
        for cores, seed in ((1, 0), (2, 0), (1, 1))
    )
    np.testing.assert_array_equal(serial["mean"], parallel["mean"])
    assert not np.any(serial["mean"] == reseeded["mean"])
    assert np.unique(serial["rate"][:, -1]).size == 1001


@pytest.mark.parametrize("kernel", ["ula", "mala"])
def test_thinning_and_tuning_only_discard_draws(normal, kernel):
    options = {"kernel": kernel, "chains": 11, "step_size": 0.5}
    every = sample(normal, 17, tune=0, **options).posterior["x"]
    np.testing.assert_array_equal(sample(normal, 4, tune=5, thin=3, **options).posterior["x"], every[:, 7::3])


RATES, MEANS = np.array([0.1, 2.0, 30.0]), np.arange(9.0).reshape(3, 3)


@pytest.mark.parametrize(
    ("initvals", "rates", "means"),
    [
        ({"rate": RATES, "mean": MEANS}, RATES, MEANS),
        ({"rate": 2, "mean": MEANS[1]}, [2] * 3, [MEANS[1]] * 3),
        ([{"rate": r, "mean": m} for r, m in zip(RATES, MEANS, strict=True)], RATES, MEANS),
    ],
)
def test_initvals_are_in_the_users_coordinates(labelled, initvals, rates, means):
    idata = sample(labelled, kernel="ula", chains=3, tune=0, step_size=1e-20, initvals=initvals)
    np.testing.assert_allclose(last(idata, "rate"), rates, rtol=1e-8)
    np.testing.assert_allclose(last(idata, "mean"), means, atol=1e-8)


def test_a_start_is_found_away_from_the_initial_point():
    model = flat_with(lambda x: pt.switch(x > 5, x, np.inf))
    assert_follows(last(sample(model, kernel="mala", thin=200, initvals=None), "x"), stats.expon(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_size": 0}, "step_size must be a positive.*Try"),
        ({"step_size": -1.0}, "step_size must be a positive.*Try"),
        ({"kernel": "nuts"}, "kernel must be one of 'ula'"),
        ({"chains": 0}, "chains must be an integer of at least 1"),
        ({"draws": 1.5}, "draws must be an integer"),
        ({"tune": -1}, "tune must be an integer of at least 0"),
        ({"cores": 0}, "cores must be an integer"),
        ({"target_accept": 1}, "target_accept must be a number between 0 and 1"),
        ({"kernel": "ula", "leapfrog_steps": 3}, "leapfrog_steps belongs to"),
        ({"random_seed": "one"}, "random_seed must be"),
        ({"var_names": ["y"]}, "var_names must list some of 'mean'"),
        ({"initvals": {"sigma": 1}}, "'sigma', which is not one of the free variables"),
        ({"initvals": {"mean": np.zeros(4)}}, r"shape \(3,\), or \(1000, 3\)"),
        ({"initvals": {"rate": -1}}, "initvals.*'rate' strictly inside the support"),
        ({"chains": 10**6, "draws": 10**6}, "GB of memory.*thin="),
        ({"kernel": "ula", "step_size": 5}, r"exploded with step_size=5\b.*smaller.*MALA"),
    ],
)
def test_bad_arguments_name_the_cause_and_the_fix(labelled, options, message):
    with pytest.raises(pz.PymcZError, match=message):
        sample(labelled, **options)


@pytest.mark.parametrize("energy", [lambda x: pt.log(-1 - x**2), lambda x: x + np.inf])
def test_no_finite_density_at_any_start(energy):
    with pytest.raises(pz.PymcZError, match=r"no finite density at any start.*initvals"):
        sample(flat_with(energy), initvals=None)


def test_models_that_cannot_be_sampled_are_refused():
    with pytest.raises(pz.PymcZError, match="pass model="):
        sample(None)
    with pm.Model():
        with pytest.raises(pz.PymcZError, match="no free variables"):
            sample(None)
        pm.Poisson("count", 3)
        with pytest.raises(pz.PymcZError, match=r"'count' is discrete.*pm.sample"):
            sample(None)
