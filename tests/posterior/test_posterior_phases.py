"""Energies whose mass moves to another phase as θ moves, and posteriors of θ with a second mode."""

import itertools
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET
from posteriors import BARE, SHORT, Gridded, assert_moments
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz

slow = pytest.mark.slow


def tabled(model, axes, sd, observed, statistics, log_counts):
    """For an energy of -θ · statistics, with normal priors."""

    def pointwise(*theta):
        theta = np.array(theta)
        return observed @ theta - special.logsumexp(statistics @ theta + log_counts[:, None], axis=0)

    return Gridded(model, axes, lambda *theta: stats.norm.logpdf(theta, 0, sd).sum(axis=0), pointwise)


@cache
def triples(size=40):
    """Units that gain from each three that are on together, as ties do from triangles. All on is a phase."""

    def statistics(k):
        return [k, k * (k - 1) * (k - 2) / 6 / size]

    x, k = (np.arange(size) < 5).astype(int)[None], np.arange(size + 1)
    with pm.Model() as model:
        pz.Energy(
            "x",
            pm.Normal("a", 0, 2),
            pm.Normal("b", 0, 2),
            energy=lambda x, a, b: -a * x.sum() - b * statistics(x.sum())[1],
            support="binary",
            observed=x,
        )
    axes = {"a": np.linspace(-6, 2, 200), "b": np.linspace(-9, 3, 600)}
    log_counts = np.log(special.comb(size, k))
    return tabled(model, axes, 2, np.array([statistics(5)]), np.transpose(statistics(k)), log_counts)


@cache
def colours(size=60):
    """A mean-field Potts model, whose transition is of first order."""
    x = np.repeat(range(4), [20, 15, 14, 11])[None]

    def pairs(counts):
        return (counts**2).sum(axis=-1) / size / 2

    with pm.Model() as model:
        pz.Energy(
            "x",
            pm.Normal("J", 0, 3),
            energy=lambda x, J: -J * pairs(pt.eq(x, np.arange(4)[:, None]).sum(axis=1)),
            support=range(4),
            observed=x,
        )
    counts = np.array(
        [(*c, size - sum(c)) for c in itertools.product(range(size + 1), repeat=3) if sum(c) <= size]
    )
    log_counts = special.gammaln(size + 1) - special.gammaln(counts + 1).sum(axis=1)
    observed = np.array([[pairs(np.bincount(x[0]))]])
    return tabled(model, {"J": np.linspace(-12, 6, 300)}, 3, observed, pairs(counts)[:, None], log_counts)


@cache
def wells(rows=20):
    """In three dimensions, with a far well that holds next to nothing at the fit."""
    x = np.random.default_rng(0).normal(size=(rows, 3))
    x -= x.mean(axis=0)

    def energy(x, h):
        return (
            (x[1:] ** 2).sum() / 2 - pt.logaddexp(-(x[0] ** 2) / 2, -((x[0] - 100) ** 2) / 2 - 15) - h * x[0]
        )

    with pm.Model() as model:
        pz.Energy("x", pm.Normal("h"), energy=energy, observed=x)
    return Gridded(
        model,
        {"h": np.linspace(-1.5, 1.5, 3000)},
        stats.norm.logpdf,
        lambda h: (
            stats.norm.logpdf(x).sum(axis=1)[:, None]
            + h * x[:, :1]
            - h**2 / 2
            - np.logaddexp(0, 100 * h - 15)
        ),
    )


@pytest.mark.parametrize("case", [triples, *(pytest.param(c, marks=slow) for c in (wells, colours))])
def test_the_evidence_counts_a_phase_that_the_fit_does_not_show(case):
    evidence = pz.estimate_z(case().model, **QUIET)
    assert evidence.reliable
    assert abs(evidence.log_z - case().log_z) < 4 * evidence.se
    case().assert_sampled(evidence.idata)


@slow
def test_so_do_the_exchange_algorithm_and_its_log_likelihood():
    case = wells()
    idata = pz.sample_posterior(1000, model=case.model, **SHORT | {"posterior_predictive": False})
    assert idata.posterior.attrs["method"] == "exchange"
    case.assert_sampled(idata)
    expected = case.pointwise(*(idata.posterior[name].to_numpy()[0] for name in case.axes)).sum(axis=0)
    errors = idata.log_likelihood["x"].to_numpy()[0].sum(axis=1) - expected
    assert np.quantile(np.abs(errors), 0.9) < 4 * idata.log_likelihood.attrs["se"]


@slow
def test_where_each_row_has_its_own_z_a_missed_phase_is_reported():
    x, dose = np.random.default_rng(0).random((12, 40)) < 0.05, np.linspace(0.5, 1, 12)
    with pm.Model():
        pz.Energy(
            "x",
            pm.Normal("b", 0, 3) * dose,
            energy=lambda x, b: 3 * x.sum() - b * x[:20].sum() ** 6 / 20**5,
            support="binary",
            signature="()->(a)",
            observed=x.astype(int),
        )
        with flagged("missed_mass"):
            pz.sample_posterior(100, inner_steps=2, **SHORT | BARE | {"tune": 30})


ROWS = np.random.default_rng(0).normal(size=(30, 3))


def sampled_about(mean, **options):
    pz.Energy("x", mean, energy=lambda x, m: ((x - m) ** 2).sum() / 2, observed=ROWS)
    with flagged("other_mode"):
        return pz.sample_posterior(20, **SHORT | {"tune": 10} | options)


@slow
def test_a_second_mode_of_the_parameters_in_a_narrow_basin_is_reported():
    with pm.Model():
        a = pm.Uniform("a", 0, 10, initval=1)
        sampled_about((a - 1) * (1 - pt.exp(-(((a - 7) / 0.3) ** 2))), **BARE)


@pytest.fixture(scope="module")
def under_two_prior_modes():
    with pm.Model():
        centres = ROWS.mean() + np.array([-0.3, 0.3])
        return sampled_about(pm.NormalMixture("a", [0.5, 0.5], centres, 0.02, initval=0.3), cores=2)


def test_a_second_mode_of_the_prior_is_reported(under_two_prior_modes):
    assert "other_mode" in under_two_prior_modes.posterior.attrs["problem_codes"].split()


def test_a_doubted_trace_still_has_its_simulated_groups(under_two_prior_modes):
    idata = under_two_prior_modes
    means = idata.posterior["a"].to_numpy()[..., None, None]
    errors = (idata.log_likelihood["x"].to_numpy() - stats.norm.logpdf(ROWS, means).sum(axis=-1)).sum(axis=-1)
    assert abs(np.median(errors)) < 4 * idata.log_likelihood.attrs["se"]
    assert_moments((idata.posterior_predictive["x"].to_numpy() - means).reshape(2, -1), 0, 1)
