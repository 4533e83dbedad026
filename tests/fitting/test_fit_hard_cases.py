"""Data and energies on which a careless default gives a wrong estimate or too small an error."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import assert_within, fit, normal_model, regression_model
from scipy import stats

import pymc_z as pz

COVARIATE, NOISE = np.random.default_rng(0).normal(size=(2, 1000))


def test_denoising_blurs_by_the_residuals_and_not_by_the_whole_spread():
    model = regression_model(COVARIATE[:, None], 50 * COVARIATE + NOISE)
    assert_within(fit("denoising_score_matching", model), "sd", 1, 4)


def test_a_prior_keeps_its_weight_when_the_rows_are_predictable():
    with pm.Model():
        mean, y = pm.Normal("offset", 0, 0.02) + 20 * COVARIATE, 0.2 + 20 * COVARIATE + NOISE
        pz.Energy("y", mean, energy=lambda y, m: (y - m) ** 2 / 2, signature="()->()", observed=y)
        assert_within(fit("score_matching"), "offset", np.sum(0.2 + NOISE) / (1000 + 2500), 1)


@pytest.mark.parametrize("rows", [100_000, pytest.param(2_000_000, marks=pytest.mark.slow)])
def test_a_rare_group_in_large_sorted_data(rows):
    group, y = np.arange(rows) // 20 == 4000, np.random.default_rng(0).normal(size=rows)
    result = fit("score_matching", regression_model(np.column_stack([~group, group]) * 1.0, y))
    assert result.params["slope"][1] == pytest.approx(y[group].mean(), rel=1e-4)
    assert result.se["slope"][1] == pytest.approx(stats.sem(y[group], ddof=0), rel=1e-3)


def test_errors_on_very_different_scales():
    plain, huge = (fit("score_matching", normal_model(scale * NOISE)) for scale in (1, 1e12))
    assert huge.se == pytest.approx({name: 1e12 * se for name, se in plain.se.items()}, rel=1e-4)


def test_the_errors_of_cd_on_a_curved_ridge_are_no_smaller_than_the_likelihoods():
    with pm.Model():
        mean, sd = pm.Flat("mean"), pm.HalfFlat("sd")
        pz.Energy(
            "x", energy=lambda x: ((x - mean) / sd) ** 2 / 2, support="positive", observed=np.abs(NOISE)
        )
        assert fit("cd").se["mean"] > 0.85 * fit("mle").se["mean"]


def test_a_mixture_starts_from_more_than_one_place():
    with pm.Model():
        means, data = pm.Normal("means", 0, 50, shape=3), NOISE + np.resize([0, 8, 40], 1000)
        pz.Energy("x", energy=lambda x: -pt.logsumexp(-((x - means) ** 2) / 2), observed=data)
        result = fit("mle")
    assert np.abs(np.sort(result.params["means"]) - [0, 8, 40]).max() < 4 * result.se["means"].max() < 0.3


def test_nce_with_no_more_rows_than_columns():
    with pm.Model():
        precision = pm.Flat("precision")
        pz.Energy("x", energy=lambda x: precision * (x @ x) / 2, observed=NOISE[:100].reshape(10, 10))
        result = fit("nce")
    assert abs(result.log_z - 5 * np.log(2 * np.pi)) < 4 * result.log_z_se


def test_z_for_new_rows_counts_a_mode_that_they_miss():
    with pm.Model():
        mean, y = pm.Flat("slope") * pm.Data("covariate", COVARIATE), NOISE + np.resize([0, 60], 1000)
        pz.Energy(
            "y",
            mean,
            energy=lambda y, m: -pt.logaddexp(-((y - m) ** 2) / 2, -((y - m - 60) ** 2) / 2),
            signature="()->()",
            observed=y,
        )
        held_out = fit("score_matching").log_likelihood(NOISE[:5], given={"covariate": np.zeros(5)})
    np.testing.assert_allclose(held_out.pointwise, stats.norm.logpdf(NOISE[:5]) - np.log(2))
