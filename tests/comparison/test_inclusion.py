"""`inclusion` against closed forms and quadrature, and what is done with its result."""

import itertools
import math
import warnings
from functools import cache
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from inclusion import (
    by_bin,
    conjugate,
    conjugate_log_z,
    correlated_case,
    log_bayes_factors,
    numbers_of,
    predictors,
    simulated,
)
from scipy import integrate, special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.errors import InputError

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
ERRORS = 4.5
RNG = np.random.default_rng(0)
X = predictors(40, 3, 0.5, RNG)
Y = X @ [3.0, 0.35, 0.0] + RNG.normal(size=40)
GROUP = np.repeat(range(10), 4)
LABELS = ["_age", "$x$ <b>", "dose"]


def assert_right(result, log_z):
    """``log_z`` is of every model, by its number."""
    assert result.reliable
    table, models = result.table, result.models
    assert np.all(np.abs(table["log_bf"] - log_bayes_factors(log_z)) < ERRORS * table["log_bf_se"])
    assert table["log_bf_se"].max() < 0.03
    # Of many models, the worst is further out.
    limit = stats.norm.isf(stats.norm.sf(ERRORS) / len(models))
    assert np.all(np.abs(models["log_z"] - log_z[numbers_of(result)]) < limit * models["se"])


def each_model(terms, log_z):
    return np.array([log_z(np.array(mask[::-1])) for mask in itertools.product([False, True], repeat=terms)])


def normal_log_z(y, *parts):
    return stats.multivariate_normal(cov=np.eye(len(y)) + sum(part @ part.T for part in parts)).logpdf(y)


def over_half_normal(log_z):
    grid = np.linspace(0, 6, 241)
    logs = np.array([log_z(scale) for scale in grid]) + stats.halfnorm.logpdf(grid)
    return logs.max() + math.log(integrate.simpson(np.exp(logs - logs.max()), x=grid))


@cache
def labelled():
    with pm.Model(coords={"predictor": LABELS}) as model:
        b = pm.Normal("b", 0, pm.Data("width", 2.0), dims="predictor")
        pm.Normal("y", pm.Deterministic("mu", pm.math.dot(X, b)), observed=Y)
    return model, pz.inclusion(model=model, **QUIET)


def test_every_model_and_term_with_known_noise():
    _, result = labelled()
    assert list(result.table.index) == [f"b[{label}]" for label in LABELS]
    assert_right(result, each_model(3, lambda mask: normal_log_z(Y, 2 * X[:, mask])))
    assert result.table["probability"].iloc[0] == 1
    assert result.table["log_bf"].iloc[0] > math.log(1e40)
    assert result.models["reliable"].all()
    assert result.models["probability"].sum() == pytest.approx(1)
    assert list(result.models) == list(pz.compare({"a": pz.Evidence(0, 0)}))


def test_averaged_draws_predict():
    model, result = labelled()
    posterior, mean = result.idata.posterior, np.zeros(3)
    for mask, probability in zip(result.included.to_numpy(), result.models["probability"], strict=True):
        own = X[:, mask]
        mean[mask] += probability * np.linalg.solve(own.T @ own + np.eye(mask.sum()) / 4, own.T @ Y)
    b = posterior["b"].to_numpy().reshape(-1, 3)
    assert np.all(np.abs(b.mean(axis=0) - mean) < ERRORS * b.std(axis=0) / math.sqrt(len(b) / 2))
    assert np.array_equal(b != 0, result.included.loc[result.idata.sample_stats["model"].to_numpy().ravel()])
    assert np.allclose(posterior["mu"].to_numpy().reshape(-1, 40), b @ X.T)
    assert len(az.summary(result.idata, var_names=["b"])) == 3
    y = pm.sample_posterior_predictive(result.idata, model=model, random_seed=1, progressbar=False)
    noise = y.posterior_predictive["y"].to_numpy().reshape(-1, 40) - b @ X.T
    assert abs(noise.std() - 1) < ERRORS / math.sqrt(2 * noise.size)


def test_names_stay_text_in_the_wording():
    _, result = labelled()
    assert all(f"b[{label}]" in text for label in LABELS for text in (repr(result), result.report()))
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    ax = pz.plot_inclusion(result)
    ax.figure.canvas.draw()
    assert {label.get_text() for label in ax.get_yticklabels()} == set(result.table.index)
    plt.close("all")
    with pytest.raises(InputError, match=r"pz\.inclusion"):
        pz.plot_inclusion(result.table)


def test_it_saves_and_loads(tmp_path):
    _, result = labelled()
    result.to_netcdf(tmp_path / "terms.nc")
    loaded = pz.load(tmp_path / "terms.nc")
    for name in "table", "models", "included":
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))
    assert (repr(loaded), loaded.report()) == (repr(result), result.report())
    assert loaded.idata.posterior["b"].equals(result.idata.posterior["b"])
    with pytest.raises(AttributeError):
        loaded.table = None


def test_a_stored_file_opens():
    stored = pz.load(Path(__file__).parents[1] / "stored/inclusion_v3.nc")
    assert list(stored.table.index) == ["b"]
    assert stored.table["log_bf"].item() == pytest.approx(1 - math.log(2) / 2, abs=0.03)


def test_a_seed_gives_one_result_on_any_cores():
    model, result = labelled()
    again = pz.inclusion(["b"], model=model, **QUIET | {"cores": 2})
    assert again.table.equals(result.table)
    assert again.idata.posterior["b"].equals(result.idata.posterior["b"])


def test_elements_groups_and_prior_probabilities():
    model, _ = labelled()
    terms = {"age": "b[_age]", "rest": ["b[1]", "b['dose']"]}
    result = pz.inclusion(terms, prior_probability={"age": 0.2}, model=model, **QUIET)
    log_z = each_model(2, lambda mask: normal_log_z(Y, 2 * X[:, mask[[0, 1, 1]]]))
    weights = log_z + np.log([0.8, 0.2, 0.8, 0.2])
    truth = log_bayes_factors(weights) - [math.log(0.25), 0]
    assert np.all(np.abs(result.table["log_bf"] - truth) < ERRORS * result.table["log_bf_se"])
    assert list(result.table["prior_probability"]) == pytest.approx([0.2, 0.5])


def test_unknown_noise_and_correlated_terms():
    x, y = correlated_case(8, seed=0)
    assert_right(pz.inclusion(["b"], model=conjugate(x, y, 3.0), **QUIET), conjugate_log_z(x, y, 3.0))


@pytest.mark.parametrize("form", ["centred", pytest.param("deterministic", marks=pytest.mark.slow)])
def test_elements_with_a_hierarchical_scale(form):
    with pm.Model():
        tau = pm.HalfNormal("tau")
        if form == "centred":
            b = pm.Normal("b", 0, tau, shape=3)
        else:
            b = pm.Deterministic("b", tau * pm.Normal("z", shape=3))
        pm.Normal("y", pm.math.dot(X, b), observed=Y - 2.5 * X[:, 0])
        result = pz.inclusion("b", **QUIET)
    y = Y - 2.5 * X[:, 0]
    assert_right(
        result, each_model(3, lambda m: over_half_normal(lambda tau: normal_log_z(y, tau * X[:, m])))
    )


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_scale_takes_its_random_effects(centred):
    y = Y - 3 * X[:, 0] + np.random.default_rng(1).normal(0, 0.7, 10)[GROUP]
    with pm.Model():
        tau, mean = pm.HalfNormal("tau"), pm.Normal("mean")
        u = pm.Normal("u", mean, tau, shape=10) if centred else mean + tau * pm.Normal("z", shape=10)
        pm.Normal("y", u[GROUP] + pm.Normal("b") * X[:, 1], observed=y)
        result = pz.inclusion(["b", "tau"], **QUIET)

    def log_z(mask):
        fixed = np.ones((40, 1)), X[:, [1]] * mask[0]
        return over_half_normal(lambda tau: normal_log_z(y, *fixed, mask[1] * tau * np.eye(10)[GROUP]))

    assert_right(result, each_model(2, log_z))
    if centred:
        draws = result.idata.posterior
        assert ((draws["u"] == draws["mean"]) == (draws["tau"] == 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["correlated", "zero-sum"])
def test_a_joint_normal_prior_is_conditioned(prior):
    y, mean = Y - 2.7 * X[:, 0], np.array([0.3, 0.0, -0.2]) * (prior == "correlated")
    covariance = 40 * np.linalg.inv(X.T @ X) if prior == "correlated" else np.eye(3) - 1 / 3
    with pm.Model():
        tau = pm.HalfNormal("tau")
        if prior == "correlated":
            b = pm.MvNormal("b", mean, tau**2 * covariance)
        else:
            b = pm.ZeroSumNormal("b", tau, shape=3)
        pm.Normal("y", pm.math.dot(X, b), observed=y)
        result = pz.inclusion("b", **QUIET)

    def log_z(mask):
        gain = covariance[:, ~mask] @ np.linalg.pinv(covariance[np.ix_(~mask, ~mask)], rcond=1e-10)
        rest, left = y - X @ (mean - gain @ mean[~mask]), X @ (covariance - gain @ covariance[~mask]) @ X.T
        return over_half_normal(
            lambda tau: stats.multivariate_normal(cov=np.eye(40) + tau**2 * left).logpdf(rest)
        )

    assert_right(result, each_model(3, log_z))


def test_terms_that_cannot_be_0_alone():
    with pm.Model():
        b = pm.MvStudentT("b", 4, mu=np.zeros(3), scale=np.eye(3))
        pm.Normal("y", pm.math.dot(X, b), pm.HalfNormal("sigma"), observed=Y)
        with pytest.raises(InputError, match="Make it one term"):
            pz.inclusion("b", **QUIET)
        with pytest.raises(InputError, match="no evidence with 'sigma' at 0"):
            pz.inclusion("sigma", **QUIET)


def test_a_shared_improper_prior():
    """The paired t test on Cushny and Peebles's data, with the priors of R's BayesFactor."""
    differences = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]
    with pm.Model():
        sigma = pm.math.exp(pm.Flat("log_variance") / 2)
        pm.Normal("y", pm.Cauchy("effect", 0, sigma * 2**-0.5), sigma, observed=differences)
        with pytest.raises(InputError, match="allow_improper"):
            pz.inclusion("effect", **QUIET)
        with pytest.raises(InputError, match="proper prior"):
            pz.inclusion("log_variance", allow_improper=True, **QUIET)
        row = pz.inclusion("effect", allow_improper=True, **QUIET).table.loc["effect"]
    assert abs(row["log_bf"] - math.log(17.259)) < ERRORS * row["log_bf_se"] + 0.0005 / 17.259  # its rounding


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["b[1] = 0", "tau = 0", "c[0] = 0"])
def test_it_agrees_with_hypothesis(statement):
    with pm.Model():
        b = pm.Normal("b", 0, pm.HalfNormal("tau"), shape=2)
        c = pm.MvNormal("c", np.zeros(2), [[1, 0.8], [0.8, 1]])
        mean = pm.math.dot(X[:, :2], b) + c[0] * X[:, 2] + c[1]
        pm.Normal("y", mean, observed=Y - 2.7 * X[:, 0])
        row = pz.inclusion(statement.split()[0], **QUIET).table.iloc[0]
        null = pz.hypothesis(statement, **QUIET)
    assert abs(row["log_bf"] + null.log_bf) < ERRORS * math.hypot(row["log_bf_se"], null.se)


def test_a_model_with_labelled_tensors_is_left_as_it_was():
    with warnings.catch_warnings(action="ignore"):
        import pymc.dims as pmd
    with pm.Model(coords={"row": range(40), "predictor": LABELS}) as model:
        x, y = pmd.Data("x", X, dims=("row", "predictor")), pmd.Data("outcome", Y, dims=("row",))
        pmd.Normal("y", x.dot(pmd.Normal("b", 0, 2, dims=("predictor",))), observed=y)
    before = dict(model.named_vars), model.point_logps()
    result = pz.inclusion("b[dose]", model=model, **QUIET)
    assert_right(result, each_model(1, lambda mask: normal_log_z(Y, 2 * X[:, [True, True, *mask]])))
    assert before == (dict(model.named_vars), model.point_logps())


@pytest.mark.slow
def test_heavy_tailed_priors():
    y, grid = Y - 3 * X[:, 0], np.linspace(-2, 2, 401)
    with pm.Model():
        pm.Normal("y", pm.math.dot(X[:, 1:], pm.Cauchy("b", 0, 0.3, shape=2)), observed=y)
        result = pz.inclusion("b", **QUIET)

    def log_z(mask):
        b = np.stack(np.meshgrid(*(grid if on else [0.0] for on in mask)), axis=-1).reshape(-1, 2)
        log_prior = (stats.cauchy.logpdf(b, 0, 0.3) + math.log(0.01)) @ mask
        return special.logsumexp(stats.norm.logpdf(y - b @ X[:, 1:].T).sum(axis=1) + log_prior)

    assert_right(result, each_model(2, log_z))


def test_a_second_mode_of_the_model_without_a_term_is_not_missed():
    x = np.arange(20) % 2
    y = 10 * x + (1 - 2 * x) * np.repeat(Y[:10] / 6, 2)
    with pm.Model():
        pm.Cauchy("y", pm.Normal("a", 5, 20) + pm.Normal("b", 0, 20) * x, 0.5, observed=y)
        result = pz.inclusion(["b"], **QUIET)
    grid = np.arange(-5, 15, 0.02)
    low, high = (stats.cauchy.logpdf(y[x == k], grid[:, None], 0.5).sum(axis=1) for k in (0, 1))
    low += stats.norm.logpdf(grid, 5, 20) + math.log(0.02)
    slopes = stats.norm.logpdf(grid - grid[:, None], 0, 20) + math.log(0.02)
    assert_right(result, np.array([special.logsumexp(z) for z in (low + high, low[:, None] + high + slopes)]))


def test_a_non_centred_term_that_the_data_fix():
    y = Y + 30 * X[:, 0]
    with pm.Model(coords={"term": LABELS}):
        tau = pm.HalfNormal("tau")
        b = pm.Deterministic("b", tau * pm.Normal("z", 0, 10, dims="term"), dims="term")
        pm.Normal("y", pm.math.dot(X, b), observed=y)
        result = pz.inclusion("b", **QUIET)
    assert_right(
        result, each_model(3, lambda m: over_half_normal(lambda tau: normal_log_z(y, 10 * tau * X[:, m])))
    )
    draws = result.idata.posterior
    assert list(draws) == ["tau", "z", "b"]
    assert np.allclose(draws["b"], draws["tau"] * draws["z"])


def test_a_second_mode_is_not_missed():
    y = 4 + X[:, 1] * 0.3 + np.random.default_rng(2).normal(size=40)
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 2) ** 2 + pm.Normal("b") * X[:, 1], observed=y)
        result = pz.inclusion(["a", "b"], **QUIET)
    grid = np.linspace(-4, 4, 4001)

    def log_z(mask):
        noise = stats.multivariate_normal(cov=np.eye(40) + mask[1] * np.outer(X[:, 1], X[:, 1]))
        logs = noise.logpdf(y - grid[:, None] ** 2) + stats.norm.logpdf(grid, 0, 2)
        return special.logsumexp(logs) + math.log(0.002) if mask[0] else noise.logpdf(y)

    assert_right(result, each_model(2, log_z))


@pytest.mark.slow
def test_a_discrete_variable():
    with pm.Model():
        shift = pm.Bernoulli("shift", 0.3)
        pm.Normal("y", 0.2 * shift + pm.math.dot(X[:, :2], pm.Normal("b", shape=2)), observed=Y)
        result = pz.inclusion("b", **QUIET)

    def log_z(mask):
        return special.logsumexp([normal_log_z(Y - s, X[:, :2][:, mask]) for s in (0, 0.2)], b=[0.7, 0.3])

    assert_right(result, each_model(2, log_z))


@pytest.mark.slow
def test_a_prior_whose_mass_changes_with_the_terms():
    y = Y - 3 * X[:, 0]
    with pm.Model():
        b = pm.Normal("b")
        pm.Potential("positive", pm.math.switch(b >= 0, 0, -np.inf))
        pm.Normal("y", pm.Normal("a") * X[:, 2] + b * X[:, 1], observed=y)
        result = pz.inclusion(["b"], prior=["positive"], **QUIET)
    log_z = [
        over_half_normal(lambda b, on=on: normal_log_z(y - on * b * X[:, 1], X[:, [2]])) for on in (0, 1)
    ]
    assert_right(result, np.array(log_z))


@pytest.mark.slow
def test_a_search_of_a_model_against_its_closed_form():
    x, y = correlated_case(18, seed=1)
    result = pz.inclusion("b", model=conjugate(x, y, 3.0), **QUIET)
    assert (result.method, result.reliable) == ("search", True)
    gaps = result.table["log_bf"] - log_bayes_factors(conjugate_log_z(x, y, 3.0))
    assert np.all(np.abs(gaps) < ERRORS * result.table["log_bf_se"])


@pytest.mark.slow
def test_model_probabilities_are_calibrated():
    for _, counts in by_bin(*simulated(50)):
        assert abs(counts["true"] - counts["expected true"]) < ERRORS * counts["sd"]


def test_a_limit_leaves_a_flagged_result_or_an_error():
    model, _ = labelled()
    with pytest.raises(pz.PymcZError, match="max_evaluations"):
        pz.inclusion(model=model, max_evaluations=10, **QUIET)
    with flagged("out_of_evaluations"):
        result = pz.inclusion(model=model, target_se=1e-4, max_evaluations=2_000_000, **QUIET)
    assert [p.remedy for p in result.problems if p.code == "out_of_evaluations"] == ["Raise max_evaluations."]
    assert result.report().startswith("This result is not reliable")


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        (None, {}, "candidates are 'a', 'c', 'b'"),
        ([], {}, "empty"),
        (["beta"], {}, "Its names are 'a'"),
        (["y"], {}, "no variable or term 'y'"),
        (["b[weight]"], {}, "Its labels are '_age'"),
        (["b[3]"], {}, "no element '3'"),
        (["b", "b[dose]"], {}, "overlap"),
        ([3], {}, "must be names"),
        (["many"], {}, "up to 64 terms"),
        (["b"], {"prior_probability": 1}, "between 0 and 1"),
        (["b"], {"prior_probability": {"a": 0.1}}, "the terms are"),
        (["b"], {"target_se": 0}, "target_se"),
    ],
)
def test_bad_input(terms, options, message):
    with pm.Model(coords={"predictor": LABELS}):
        mean = pm.Normal("a") + pm.Normal("c") + pm.math.dot(X, pm.Normal("b", dims="predictor"))
        pm.Normal("y", mean + pm.Normal("many", shape=65).sum(), pm.HalfNormal("sigma"), observed=Y)
        with pytest.raises(InputError, match=message):
            pz.inclusion(terms, **options, **QUIET)
