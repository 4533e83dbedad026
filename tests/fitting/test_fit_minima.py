"""Losses with several minima: a fit finds the lowest, or says that it may not have."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import assert_within, fit, linear_model
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.fitting.minima import multistart, stalls
from pymc_z.fitting.optimiser import Optimiser

slow = pytest.mark.slow


def draws_of(energy, reach, count=2000):
    """By inverting the distribution function on a grid."""
    grid = np.linspace(-reach, reach, 200_001)
    mass = np.cumsum(np.exp(-energy(grid)))
    return np.interp(np.random.default_rng(0).random(count), mass / mass[-1], grid)


def sinusoid(frequency, sd, amplitude=1.0, prior=lambda name: pm.HalfNormal(name, 5)):
    data = draws_of(lambda x: (x / sd) ** 2 / 2 + amplitude * np.sin(frequency * x), 8 * sd)
    with pm.Model() as model:
        a, w = pm.Flat("a"), prior("w")
        pz.Energy("x", energy=lambda x: (x / sd) ** 2 / 2 + a * pt.sin(w * x), observed=data)
    return model


@cache
def two_clusters(near):
    """A Cauchy's location has a minimum at each, and the model's initial point is at the first."""
    data = np.random.default_rng(0).normal(np.repeat([0, 50], [near, 1000 - near]))
    with pm.Model() as model:
        pz.Energy("x", pm.Flat("centre"), energy=lambda x, c: pt.log1p((x - c) ** 2), observed=data)
    return model


@pytest.mark.parametrize(
    ("method", "frequency", "sd"),
    [
        ("score_matching", 3, 10),
        pytest.param("mle", 7, 2, marks=slow),
        pytest.param("nce", 0.6, 20, marks=slow),
        pytest.param("pcd", 3, 5, marks=slow),
    ],
)
def test_a_frequency_is_found_among_its_side_lobes(method, frequency, sd):
    result = fit(method, sinusoid(frequency, sd))
    assert result.reliable
    assert_within(result, "w", frequency, 4)


@slow
def test_a_better_minimum_than_that_of_initvals_is_found_on_their_side_of_a_symmetry():
    result = fit("score_matching", sinusoid(3, 10, prior=pm.Flat), initvals={"a": 1, "w": 2.7})
    assert_within(result, "w", 3, 4)


@pytest.mark.parametrize("method", ["mle", "nce"])
def test_a_location_with_heavy_tails_goes_to_the_larger_cluster(method):
    result = fit(method, two_clusters(300))
    assert result.reliable
    assert abs(result.params["centre"] - 50) < 10


def test_minima_that_the_data_cannot_choose_between_are_reported():
    with flagged("other_mode"):
        assert not fit("mle", two_clusters(500)).reliable


def test_the_wording_names_the_variable_whose_minima_tie():
    with pytest.warns(pz.ReliabilityWarning, match="separate minima.*'centre' near"):
        fit("mle", two_clusters(500))


@slow
def test_a_frequency_that_is_only_noise_is_reported():
    with flagged("other_mode", "unfinished_search"):
        fit("score_matching", sinusoid(3, 3, amplitude=0, prior=pm.Flat))


def test_a_minimum_that_only_one_start_reached_is_reported(monkeypatch):
    monkeypatch.setattr(multistart, "_MOST_EVALUATIONS", 1)
    model = two_clusters(300)
    with flagged("unfinished_search"):
        fit("mle", model)


def test_swapped_labels_are_no_rival_and_a_spike_on_tied_rows_is_no_answer():
    rng = np.random.default_rng(0)
    data = rng.normal(rng.choice([100, 112], 600), 2).round()
    with pm.Model():
        mean, sd = pm.Normal("mean", 100, 50, shape=2), pm.HalfFlat("sd", shape=2)
        pz.Energy(
            "x", energy=lambda x: -pt.logsumexp(-(((x - mean) / sd) ** 2) / 2 - pt.log(sd)), observed=data
        )
        result = fit("mle")
    assert result.reliable
    assert np.abs(np.sort(result.params["mean"]) - [100, 112]).max() < 4 * result.se["mean"].max() < 1
    assert_within(result, "sd", 2, 4)


@slow
def test_a_discrete_energy():
    levels = np.arange(40)
    data = np.random.default_rng(0).choice(levels, 1000, p=special.softmax(-np.cos(2.2 * levels)))
    with pm.Model():
        a, w = pm.Flat("a"), pm.Uniform("w", 0, np.pi)
        pz.Energy("k", energy=lambda k: a * pt.cos(w * k), support=range(40), observed=data)
        result = fit("mle")
    assert result.reliable
    assert_within(result, "w", 2.2, 4)


def test_a_convex_loss_is_not_searched(monkeypatch):
    monkeypatch.delattr(multistart.Multistart, "run")
    assert fit(
        "nce", linear_model(lambda x: [x, x**2], 2, np.random.default_rng(0).normal(size=100))
    ).reliable


def test_nor_is_one_that_is_convex_in_a_positive_variable(monkeypatch):
    monkeypatch.delattr(multistart.Multistart, "run")
    data = np.random.default_rng(0).normal(size=100)
    with pm.Model():
        pz.Energy("x", pm.HalfFlat("precision"), energy=lambda x, p: p * x**2 / 2, observed=data)
        assert fit("mle").params["precision"] == pytest.approx(1 / np.mean(data**2), rel=1e-6)


def moons(count, rng):
    angle, side = rng.uniform(0, np.pi, count), rng.choice([-1, 1], (count, 1))
    arcs = side * np.column_stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25])
    return (arcs + rng.normal(0, 0.1, (count, 2))) / SPREADS


SPREADS = np.array([0.87, 0.5])


def log_density_of_moons(x):
    angle = (np.arange(400) + 0.5) * np.pi / 400
    arc = np.column_stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25])
    terms = stats.norm(np.vstack([arc, -arc]), 0.1).logpdf((x * SPREADS)[:, None]).sum(axis=2)
    return special.logsumexp(terms, axis=1) + np.log(SPREADS.prod() / 800)


def network(data):
    with pm.Model() as model:
        w, b, v = (pm.Normal(name, 0, 3, shape=s) for name, s in {"w": (2, 32), "b": 32, "v": 32}.items())
        pz.Energy("x", energy=lambda x: pt.softplus(x @ w + b) @ v + x @ x / 2, observed=data)
    return model


@slow
def test_a_network_does_not_stop_on_a_plateau():
    rng = np.random.default_rng(0)
    result, test = fit("nce", network(moons(2000, rng))), moons(2000, rng)
    shortfall = log_density_of_moons(test) - result.log_likelihood(test, progressbar=False).pointwise
    # Fitting k parameters to n rows costs about k / 2n in each new row.
    assert shortfall.mean() < 128 / 4000 + 4 * stats.sem(shortfall)


def test_adam_that_only_seems_to_settle_is_reported(monkeypatch):
    monkeypatch.setattr(multistart, "_MOST_WORK", 0)  # no search, as in many dimensions
    monkeypatch.setattr(stalls, "_RUNS", 1)
    monkeypatch.setattr(stalls, "_ROUNDS", 1)
    monkeypatch.setattr(Optimiser, "by_adam", lambda self, loss, theta, **_: (theta, True))
    with flagged("not_converged") as problems:
        fit("nce", network(moons(1000, np.random.default_rng(0))))
    assert problems[0].value > problems[0].limit  # the loss still fell by this much
