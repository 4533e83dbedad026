"""The rate–distortion curve against closed forms and quadrature, its verdict, and its plot."""

import math
import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from matplotlib import pyplot as plt
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.errors import InputError

QUIET = {"random_seed": 1, "progressbar": False}
rng = np.random.default_rng(0)
X = rng.normal(size=(20, 3)) + rng.normal(size=(20, 1))
Y = X @ [1.0, -1.0, 0.5] + rng.normal(size=20)
with pm.Model() as MODEL:
    pm.Normal("y", X @ pm.Normal("b", 0, 2, shape=3), observed=Y)


def closed_form(beta):
    covariance = np.linalg.inv(beta * X.T @ X + np.eye(3) / 4)
    mean = beta * covariance @ X.T @ Y
    rate = (np.trace(covariance) + mean @ mean) / 8 - 1.5 - np.linalg.slogdet(covariance / 4)[1] / 2
    squares = np.sum((Y - X @ mean) ** 2) + np.trace(X @ covariance @ X.T)
    return rate, squares / 2 + 10 * math.log(2 * math.pi)


def on_a_grid(log_prior, log_likelihood):
    def exact(beta):
        log_p = special.log_softmax(log_prior) + beta * log_likelihood
        distortion = -np.sum(special.softmax(log_p) * log_likelihood)
        return -special.logsumexp(log_p) - beta * distortion, distortion

    return exact


def assert_right(curve, exact):
    assert curve.reliable
    assert curve.table["log_z_se"].max() <= 0.05
    for beta, row in curve.table.iterrows():
        rate, distortion = exact(beta)
        for name, truth in {
            "rate": rate,
            "distortion": distortion,
            "log_z": -rate - beta * distortion,
        }.items():
            assert abs(row[name] - truth) <= 4.5 * row[f"{name}_se"] + 1e-9, (beta, name)


@pytest.fixture(scope="module")
def curve():
    return pz.rate_distortion(MODEL, **QUIET)


def test_the_default_curve_of_a_regression_is_its_closed_form(curve):
    assert_right(curve, closed_form)
    assert closed_form(curve.table.index[0])[0] < 0.5
    assert list(curve.table.index[-3:]) == [1, 2**0.5, 2]
    assert "β = 1: rate" in repr(curve)


@pytest.mark.parametrize("betas", [[10, 0, 0.01, 0.01], [0], 0.5])
def test_betas_of_the_users(betas):
    curve = pz.rate_distortion(MODEL, betas=betas, **QUIET)
    assert list(curve.table.index) == list(np.unique(betas))
    assert_right(curve, closed_form)


def test_a_seed_gives_the_same_curve_on_any_number_of_cores():
    one, two = (pz.rate_distortion(MODEL, betas=[0.3, 0.5], cores=cores, **QUIET).table for cores in (1, 2))
    assert one.equals(two)


def test_a_hierarchy_changes_its_coordinates_on_the_way():
    y = np.array([-3.0, 0.5, 2.0, 4.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", 0, pm.HalfNormal("s", 2), shape=4), 0.5, observed=y)
    s = (np.arange(4000)[:, None] + 0.5) / 250

    def exact(beta):
        kept = 1 / (1 + 4 * beta * s**2)
        constant = math.log(2 * math.pi / 4) / 2
        log_p = special.log_softmax(-(s[:, 0] ** 2) / 8)
        log_p += np.sum(np.log(kept) / 2 - beta * (2 * kept * y**2 + constant), axis=1)
        distortion = special.softmax(log_p) @ np.sum(2 * ((kept * y) ** 2 + kept * s**2) + constant, axis=1)
        return -special.logsumexp(log_p) - beta * distortion, distortion

    assert_right(pz.rate_distortion(model, betas=[0, 0.01, 0.1, 1], **QUIET), exact)


def test_a_prior_that_has_no_draws_and_a_likelihood_that_is_a_potential():
    with pm.Model() as model:
        x = pz.Energy("x", energy=lambda x: (x**2 - 1) ** 2)
        pm.Potential("fit", -2 * (x - 0.5) ** 2)
    with pytest.raises(InputError, match="'x' has no proper"):
        pz.rate_distortion(model, **QUIET)
    x = np.linspace(-4, 4, 2001)
    curve = pz.rate_distortion(model, prior=["x"], **QUIET)
    assert_right(curve, on_a_grid(-((x**2 - 1) ** 2), -2 * (x - 0.5) ** 2))


def test_an_integer():
    with pm.Model() as model:
        pm.Normal("y", pm.Binomial("k", 10, 0.3), observed=7.0)
    k = np.arange(11)
    exact = on_a_grid(stats.binom(10, 0.3).logpmf(k), stats.norm.logpdf(7 - k))
    assert_right(pz.rate_distortion(model, betas=[0, 0.2, 1], **QUIET), exact)


@pytest.fixture(scope="module")
def infinite_at_the_prior():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfNormal("s"), observed=Y)
    with flagged("heavy_tail"):
        return pz.rate_distortion(model, betas=[0, 0.05], **QUIET)


def test_an_infinite_distortion_at_the_prior_is_flagged(infinite_at_the_prior):
    assert not infinite_at_the_prior.reliable


def test_a_phase_transition_is_flagged():
    with pm.Model() as model:
        x = pm.Normal("x", shape=10)
        pm.Potential("fit", pt.logaddexp(-pt.sum(x**2) / 2, 35 - pt.sum((x - 0.3) ** 2) / 0.002))
    with flagged("missed_mass", "disagreement"):
        assert "NOT RELIABLE" in repr(pz.rate_distortion(model, betas=[0.1, 1], **QUIET))


@pytest.fixture(scope="module")
def starved():
    with flagged("low_ess", "imprecise"):
        return pz.rate_distortion(MODEL, betas=[0.01, 0.5, 1], max_evaluations=100_000, **QUIET)


def test_too_small_a_budget_is_flagged_once_for_each_check(starved):
    assert len(starved.problems) == len({problem.code for problem in starved.problems})


def test_the_wording_names_the_beta_and_the_remedy(infinite_at_the_prior, starved):
    assert re.search(r"At β = 0: .* can be infinite", " ".join(infinite_at_the_prior.problems))
    assert "Pass max_evaluations=" in " ".join(starved.problems)


def test_bad_input_is_refused():
    for betas in ([], [-1, 1], [np.nan], [[1, 2]], "many"):
        with pytest.raises(InputError, match="betas must be"):
            pz.rate_distortion(MODEL, betas=betas)
    with pm.Model():
        pm.Normal("x")
        with pytest.raises(InputError, match="no likelihood"):
            pz.rate_distortion()
        pm.Normal("y", pm.Flat("loose"), observed=1.0)
        with pytest.raises(InputError, match="'loose' has no proper"):
            pz.rate_distortion()


def test_the_plot_marks_bounds_under_plain_labels(curve):
    bound, label = pz.elbo(MODEL, reference=stats.norm(0, 0.3), **QUIET), r"_cost $\bad$"
    ax = pz.plot_rate_distortion(curve, points={label: bound})
    ax.figure.canvas.draw()
    assert label in [text.get_text() for text in ax.get_legend().get_texts()]
    drawn = [container.lines[0].get_xydata() for container in ax.containers]
    assert drawn[0] == pytest.approx(curve.table[["rate", "distortion"]].to_numpy())
    assert drawn[1][0] == pytest.approx([bound.rate, bound.distortion])
    assert pz.plot_rate_distortion(curve, points=bound, ax=ax) is ax
    plt.close(ax.figure)
    with pytest.raises(InputError, match="needs the result"):
        pz.plot_rate_distortion(bound)
    with pytest.raises(InputError, match="points must be"):
        pz.plot_rate_distortion(curve, points=[1.0])
