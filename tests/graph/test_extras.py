"""pymc-extras' marginalised and state-space models, against sums and filters of our own."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from applied_answers import by_grid, filtered, half_normal, normal
from scipy import special, stats

import pymc_z as pz

pmx = pytest.importorskip("pymc_extras")

QUIET = {"random_seed": 1, "progressbar": False}
Y = np.random.default_rng(0).normal([0, 0, 0, 2, 2, 2, 2, 0, 0, 2])


def assert_right(evidence, answer):
    truth, error = answer
    assert evidence.reliable
    assert abs(evidence.log_z - truth) < 4.5 * evidence.se + error + 1e-6 < 0.15  # 1e-6 covers their jitter


def mixture():
    with pm.Model() as model:
        label = pm.Bernoulli("label", pm.Beta("share", 2, 2), shape=Y.size)
        pm.Normal("y", pm.Normal("gap", 1, 1) * label, 1, observed=Y)

    def log_f(u, gap):
        share = special.expit(u)
        rows = share * np.exp(normal(Y[:, None], gap)) + (1 - share) * np.exp(normal(Y[:, None]))
        return np.log(rows).sum(axis=0) + np.log(6 * (share * (1 - share)) ** 2) + normal(gap, 1)

    return pmx.marginalize(model, ["label"]), by_grid(log_f, [0, 2], 64)


def test_labels_that_are_summed_out():
    model, answer = mixture()
    evidence = pz.estimate_z(model, **QUIET)
    assert_right(evidence, answer)
    assert set(evidence.idata["posterior"].data_vars) == {"share", "gap"}


@pytest.mark.slow
def test_a_trace_of_a_marginalised_model():
    model, answer = mixture()
    assert_right(pz.bridge(model, idata=pm.sample(model=model, chains=2, cores=1, **QUIET), **QUIET), answer)


def test_a_label_shared_by_two_likelihoods():
    with pm.Model() as model:
        k, m = pm.Categorical("k", [0.2, 0.3, 0.5]), pm.Normal("m")
        pm.Normal("y", m + k, 1, observed=Y)
        pm.Poisson("n", 1 + k, observed=3)
    fits = [stats.multivariate_normal(cov=1 + np.eye(Y.size)).logpdf(Y - k) for k in range(3)]
    terms = fits + stats.poisson.logpmf(3, [1, 2, 3])
    truth = special.logsumexp(terms, b=[0.2, 0.3, 0.5])
    assert_right(pz.estimate_z(pmx.marginalize(model, ["k"]), **QUIET), (truth, 0))


def test_a_label_of_a_latent_variable():
    """What is left is a prior that is a mixture, with a transform."""
    with pm.Model() as model:
        k = pm.Bernoulli("k", 0.3)
        pm.Poisson("n", pm.Gamma("rate", 2 + 4 * k, 1), observed=5)
    truth = math.log(stats.nbinom.pmf(5, [2, 6], 0.5) @ [0.7, 0.3])
    assert_right(pz.estimate_z(pmx.marginalize(model, ["k"]), **QUIET), (truth, 0))


def test_a_label_shared_by_latent_and_observed_variables():
    with pm.Model() as model:
        k = pm.Bernoulli("k", 0.3)
        pm.Normal("y", pm.Normal("a", 2 * k) + pm.Normal("b", -k), 1, observed=1.5)
        pm.Poisson("n", 1 + k, observed=3)
    truth = math.log(stats.norm.pdf(1.5, [0, 1], 3**0.5) * stats.poisson.pmf(3, [1, 2]) @ [0.7, 0.3])
    assert_right(pz.estimate_z(marginal := pmx.marginalize(model, ["k"]), **QUIET), (truth, 0))
    with pytest.raises(pz.PymcZError, match="before marginalize"):  # prior and likelihood are one term
        pz.rate_distortion(marginal, **QUIET)


@pytest.mark.slow
def test_a_label_of_a_latent_count():
    with pm.Model() as model:
        count = pm.Categorical(
            "count", pt.as_tensor([[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]])[pm.Bernoulli("k", 0.3)]
        )
        pm.Normal("y", pt.as_tensor([-1.0, 0, 2])[count], 1, observed=1.0)
    truth = math.log(stats.norm.pdf(1, [-1, 0, 2]) @ [0.45, 0.24, 0.31])
    assert_right(pz.estimate_z(pmx.marginalize(model, ["k"]), **QUIET), (truth, 0))


@pytest.mark.skipif(not hasattr(pmx, "marginal"), reason="this pymc-extras has no Laplace marginals")
def test_an_approximate_marginal_is_refused():
    with pm.Model() as model:
        field = pm.MvNormal("field", pm.Normal("m") * np.ones(2), tau=np.eye(2))
        pm.Poisson("y", pt.exp(field), observed=[1, 4])
    with pytest.raises(pz.PymcZError, match="approximation"):
        pz.estimate_z(pmx.marginalize(model, laplace_approx={"field": pt.eye(2)}), **QUIET)


def test_a_marginalised_prior_that_a_transform_cuts():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Bernoulli("k", 0.5), transform=pm.distributions.transforms.log)
        pm.Normal("y", x, 1, observed=0.7)
    means = np.array([0, 1])
    kept = stats.norm.pdf(0.7, means, 2**0.5) @ stats.norm.cdf((0.7 + means) / 2**0.5)
    truth = math.log(kept / stats.norm.cdf(means).sum())
    assert_right(pz.estimate_z(pmx.marginalize(model, ["k"]), **QUIET), (truth, 0))


def test_a_marginalised_prior_that_has_atoms():
    with pm.Model() as model:
        x = pm.Censored("x", pm.Normal.dist(pm.Bernoulli("k", 0.5)), lower=0)
        pm.Normal("y", x, 1, observed=0.7)
    with pytest.raises(pz.PymcZError, match="single points"):
        pz.estimate_z(pmx.marginalize(model, ["k"]), **QUIET)


def chain(steps):
    with pm.Model() as model:
        stay, first = pm.Beta("stay", 4, 2), pm.Categorical.dist([0.5, 0.5])
        moves = stay * np.eye(2) + (1 - stay) * (1 - np.eye(2))
        state = pmx.DiscreteMarkovChain("state", P=moves, init_dist=first, shape=steps)
        pm.Normal("y", pm.Normal("gap", 1, 1) * state, 1, observed=Y[:steps])

    def log_f(u, gap):
        stay = special.expit(u)[:, None]
        likelihoods = np.exp(normal(Y[:steps, None, None], np.outer(gap, [0, 1])))
        fit = filtered(np.full(2, 0.5), lambda b: stay * b + (1 - stay) * b[:, ::-1], likelihoods)
        return fit + np.log(20 * stay**4 * (1 - stay) ** 2)[:, 0] + normal(gap, 1)

    return model, by_grid(log_f, [1, 2], 64)


@pytest.mark.slow
def test_a_chain_that_is_summed_out():
    model, answer = chain(Y.size)
    assert_right(pz.estimate_z(pmx.marginalize(model, ["state"]), **QUIET), answer)


@pytest.mark.slow
def test_a_chain_that_is_left_in():
    model, answer = chain(5)
    assert_right(pz.estimate_z(model, **QUIET), answer)


def kalman(y, rho, step, noise):
    """Of one state that starts as a standard normal, skipping what is missing."""
    mean, variance, total = 0.0, 1.0, 0.0
    for value in y:
        if not np.isnan(value):
            spread = variance + noise**2
            total = total + normal(value, mean, np.sqrt(spread))
            mean, variance = mean + variance / spread * (value - mean), variance * noise**2 / spread
        mean, variance = rho * mean, rho**2 * variance + step**2
    return total


def series(gaps):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.5, 30).cumsum(), 0.5)
    y[gaps] = np.nan
    return y


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No time index", "ignore:Provided data contains missing")
def test_a_local_level_with_gaps():
    from pymc_extras.statespace import structural

    level = structural.LevelTrend(order=1, name="level") + structural.MeasurementError(name="noise")
    space, y = level.build(verbose=False), series([4, 5, 17])
    with pm.Model(coords=space.coords) as model:
        pm.Deterministic("P0", pt.eye(1))
        pm.Deterministic("initial_level", pt.zeros(1))
        pm.LogNormal("sigma_level", -1, 0.5, shape=1)
        pm.LogNormal("sigma_noise", -1, 0.5)
        space.build_statespace_graph(y[:, None])

    def log_f(step, noise):
        return kalman(y, 1, np.exp(step), np.exp(noise)) + normal(step, -1, 0.5) + normal(noise, -1, 0.5)

    assert_right(pz.estimate_z(model, **QUIET), by_grid(log_f, [-1, -1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No time index")
def test_an_autoregression_from_its_stationary_law():
    space, y = pmx.statespace.BayesianSARIMAX(order=(1, 0, 0), verbose=False), np.diff(series([]))
    with pm.Model(coords=space.coords) as model:
        pm.Uniform("ar_params", -1, 1, shape=1)
        pm.HalfNormal("sigma_state", 1)
        space.build_statespace_graph(y[:, None])

    def log_f(angle, step):
        rho, sd = np.tanh(angle), np.exp(step)
        fit = normal(y[0], 0, sd * np.cosh(angle)) + normal(y[1:, None], rho * y[:-1, None], sd).sum(axis=0)
        return fit - np.log(2 * np.cosh(angle) ** 2) + half_normal(step)

    assert_right(pz.estimate_z(model, **QUIET), by_grid(log_f, [0, 0]))
