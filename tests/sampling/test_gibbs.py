"""Gibbs sweeps, against enumeration."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import KINDS, QUIET, Enumerated, small, states
from lattices import torus
from scipy import stats
from scipy.special import expit

import pymc_z as pz
from pymc_z.diagnostics.statistics import effective_draws
from pymc_z.montecarlo.discrete.bernoulli import draw_bernoulli
from pymc_z.runtime.random import streams

SERIAL = {"cores": 1, "chains": 2, "compute_convergence_checks": False, **QUIET}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bernoulli_draws_follow_their_log_odds(dtype):
    log_odds, count = np.array([-np.inf, -200, -9, -2.5, -0.3, 0, 0.01, 1, 7, 1e30]), 2**20
    values = np.repeat(log_odds, count).astype(dtype)
    draw_bernoulli(values, streams(np.random.default_rng(0)))
    p, draws = expit(log_odds), values.reshape(-1, count)
    assert np.all(np.abs(draws.mean(axis=1) - p) <= 4 * np.sqrt(p * (1 - p) / count))
    for lag in (1, 2, 16, 128):
        assert abs(np.corrcoef(draws[5, lag:], draws[5, :-lag])[0, 1]) < 4 / np.sqrt(count)


@pytest.mark.parametrize(
    ("kind", "general"), [*((k, g) for k in KINDS for g in (False, True)), ("potts", True)]
)
def test_many_chains_match_enumeration(kind, general):
    case = small(kind, general, size=6)
    idata = pz.sample_chains(1, kernel="gibbs", chains=20_000, tune=60, model=case.model, **QUIET)
    x = idata.posterior["x"].to_numpy()[:, 0]
    case.assert_drawn(x)
    heights = np.log(case.p[np.argmax((x[:5, None] == case.x).all(axis=2), axis=1)]) + case.log_z
    np.testing.assert_allclose(idata.sample_stats["lp"][:5, 0], heights, atol=1e-9)


def test_a_huge_coupling_leaves_the_weak_terms_beside_it():
    s = states(3, (-1, 1))
    with pm.Model() as model:
        pz.Ising("x", [1e8, 0.3, 0.1], [-0.4, 1e8, 0.2])
    case = Enumerated(model, s, np.where((s[:, 0] == 1) & (s[:, 2] == 1), 0.1 * s[:, 1], -np.inf))
    draws = pz.sample_chains(1, chains=20_000, tune=5, initvals={"x": 1}, model=model, **QUIET)
    case.assert_drawn(draws.posterior["x"][:, 0])


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    assert abs(draws.mean() - expected) < 4 * draws.std() / np.sqrt(effective_draws(draws))


@pytest.mark.parametrize(
    ("kind", "step"), [("spin", pz.Gibbs), ("rbm", pz.Gibbs), ("potts", pz.Gibbs), ("spin", None)]
)
def test_in_pm_sample(kind, step):
    case = small(kind, size=3)
    with case.model:
        x = pm.sample(2000, tune=100, step=step and step(), **SERIAL).posterior["x"].to_numpy()
    assert_mean(x[..., 0], case.p @ case.x[:, 0])
    assert_mean(x[..., 1] * x[..., 2], case.p @ (case.x[:, 1] * case.x[:, 2]))


@pytest.mark.usefixtures("python_backend")
def test_beside_a_continuous_variable_that_it_is_coupled_to():
    with pm.Model():
        s, mean = pz.Ising("s", 0.2, 0.5, shape=2), pm.Normal("mean")
        pm.Normal("y", mean + s.sum(), observed=1.5)
        posterior = pm.sample(3000, tune=300, step=[pz.Gibbs(), pz.MALA()], **SERIAL).posterior
    x = states(2, (-1, 1))
    p = np.exp(0.2 * x.sum(axis=1) + 0.5 * x.prod(axis=1)) * stats.norm.pdf(1.5, x.sum(axis=1), np.sqrt(2))
    assert_mean(posterior["s"][..., 0], p @ x[:, 0] / p.sum())
    assert_mean(posterior["mean"], p @ (1.5 - x.sum(axis=1)) / 2 / p.sum())


def test_pymcs_own_discrete_variables_and_deterministics():
    with pm.Model():
        a, b = pm.Bernoulli("a", 0.3), pm.DiscreteUniform("b", 2, 4)
        pm.Potential("tie", 0.7 * a * b)
        pm.Deterministic("total", a + b)
        posterior = pz.sample_chains(1, chains=20_000, tune=20, **QUIET).posterior
    x = np.array([(a, b) for a in (0, 1) for b in (2, 3, 4)])
    case = Enumerated(None, x, np.log(np.where(x[:, 0], 0.3, 0.7)) + 0.7 * x.prod(axis=1))
    case.assert_drawn(np.hstack([posterior["a"], posterior["b"]]))
    np.testing.assert_array_equal(posterior["total"], posterior["a"] + posterior["b"])


def test_cold_chains_scatter_over_both_phases_unless_given_a_start():
    with pm.Model():
        pz.Ising("s", 0, 1.0, edges=torus(6), shape=(6, 6))
        many = pz.sample_chains(1, chains=200, tune=200, **QUIET).posterior["s"]
        few = pm.sample(2, tune=2, step=pz.Gibbs(), **SERIAL | {"chains": 16}).posterior["s"]
        started = pz.sample_chains(1, chains=200, initvals={"s": -1}, **QUIET).posterior["s"]
    assert many.shape == (200, 1, 6, 6)
    assert abs(many.mean()) < 4 / np.sqrt(200)
    assert abs(few.mean()) < 0.8
    assert started.mean() < -0.99


def test_a_seed_gives_the_same_draws_on_any_cores_and_processes():
    with small("spin").model:
        one, two = (pz.sample_chains(3, chains=3000, tune=4, cores=n, **QUIET).posterior["x"] for n in (1, 2))
        np.testing.assert_array_equal(one, two)
        one, two = (
            pm.sample(5, tune=5, step=pz.Gibbs(), **SERIAL | {"cores": n}).posterior["x"] for n in (1, 2)
        )
        np.testing.assert_array_equal(one, two)


def test_a_hard_constraint_is_never_broken():
    with pm.Model():
        pz.Energy(
            "x", energy=lambda x: pt.switch((x[1:] * x[:-1]).any(), np.inf, 0), support="binary", shape=40
        )
        x = pz.sample_chains(2, chains=50, tune=20, **QUIET).posterior["x"].to_numpy()
    assert x.any()
    assert not (x[..., 1:] * x[..., :-1]).any()


def test_what_gibbs_cannot_do_is_refused():
    with small("spin").model:
        for options, message in [
            ({"initvals": {"x": 0}}, "outside its support"),
            ({"step_size": 0.1}, "no step_size"),
            ({"kernel": "mala"}, "kernel='gibbs'"),
        ]:
            with pytest.raises(pz.PymcZError, match=message):
                pz.sample_chains(**options)
    with pm.Model():
        pm.Normal("y")
        with pytest.raises(pz.PymcZError, match=r"'y' is .* continuous"):
            pz.Gibbs()
