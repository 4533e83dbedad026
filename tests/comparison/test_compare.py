"""Tables of models, Bayes factors, and how results read."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from verdicts import codes, flagged

import pymc_z as pz

Y = np.array([1, 0, 3, 2])
RESULTS = {
    "poor": pz.Evidence(-1003.0, 0.04),
    "best": pz.Evidence(-1000.0, 0.03),
    "fair": pz.Evidence(-1001.0, 0.0),
}
HEAVY = pz.Problem("heavy_tail", "The weights have a heavy tail.", "Run for longer.", 0.9, 0.7)
DOUBTED = pz.Evidence(-1002.0, 0.5, problems=(HEAVY,))


def normal_mean(*parts, scale=1.0):
    with pm.Model():
        mean = pm.Normal("mean", 0, scale)
        for i, part in enumerate(parts):
            pm.Normal(f"y{len(parts)}{i}", mean, observed=part() if callable(part) else part)
        return pz.exact(progressbar=False)


@pytest.fixture(scope="module")
def narrow():
    return normal_mean(Y)


def test_the_table():
    table, odds = pz.compare(RESULTS), np.exp([0, -1, -3])
    assert list(table.index) == ["best", "fair", "poor"]
    assert list(table) == ["log_z", "se", "log_bf", "log_bf_se", "probability", "reliable", "bf"]
    np.testing.assert_allclose(table["bf"], odds)
    expected = [[-1000, -1001, -1003], [0.03, 0, 0.04], [0, -1, -3], [0, 0.03, 0.05], odds / odds.sum()]
    np.testing.assert_allclose(table.iloc[:, :5].T, expected)
    assert table["reliable"].all()


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_prior_probabilities_weigh_the_models(kind):
    table = pz.compare(RESULTS, prior_probabilities=kind({"fair": 10, "best": 1, "poor": 1}))
    odds = np.exp([-1, 0, -3]) * [10, 1, 1]
    assert list(table.index) == ["fair", "best", "poor"]
    np.testing.assert_allclose(table["probability"], odds / odds.sum())
    np.testing.assert_allclose(table["log_bf"], [0, 1, -2])


def test_a_bayes_factor_of_two_models(narrow):
    factor = pz.bayes_factor(narrow, normal_mean(Y, scale=10.0))
    first, second = (stats.multivariate_normal.logpdf(Y, cov=np.eye(4) + v) for v in (1, 100))
    assert abs(factor.log_bf - (first - second)) < 4 * factor.se < 1e-6
    assert factor.reliable


def test_verdicts_are_carried():
    with flagged("heavy_tail"):
        table = pz.compare({**RESULTS, "doubted": DOUBTED})
    assert table["reliable"].to_dict() == {"best": True, "fair": True, "doubted": False, "poor": True}
    with flagged("heavy_tail"):
        factor = pz.bayes_factor(RESULTS["best"], DOUBTED)
    assert not factor.reliable
    assert "NOT RELIABLE" in repr(factor)
    for (problem,) in table.attrs["problems"], factor.problems:
        assert (problem.code, problem.remedy, problem.value, problem.limit) == (
            "heavy_tail",
            HEAVY.remedy,
            0.9,
            0.7,
        )


def test_the_wording_names_the_models(narrow):
    with pytest.warns(pz.ReliabilityWarning, match=r"'doubted' is not reliable.*heavy tail"):
        pz.compare({**RESULTS, "doubted": DOUBTED})
    with pytest.warns(pz.ReliabilityWarning, match=r"different data \('a' against 'b'\)"):
        pz.compare({"a": narrow, "b": normal_mean(Y + 1)})


def test_a_failed_estimate_comes_last_and_spoils_no_other():
    failed = pz.Evidence(math.nan, math.inf)
    with flagged("unspecified"):
        table = pz.compare({"failed": failed, **RESULTS})
    pd.testing.assert_frame_equal(table.iloc[:3], pz.compare(RESULTS))
    assert math.isnan(table.loc["failed", "probability"])
    with flagged("unspecified"):
        alone = pz.compare({"failed": failed})
    assert alone["probability"].isna().all()


@pytest.mark.parametrize("other", [Y + 1, Y[:3], Y / 10], ids=["shifted", "fewer", "rescaled"])
def test_different_data_are_warned_of(narrow, other):
    other = normal_mean(other)
    with flagged("different_data"):
        table = pz.compare({"a": narrow, "b": other})
    assert codes(table.attrs["problems"]) == {"different_data"}
    assert not table["reliable"].any()
    with flagged("different_data"):
        assert not pz.bayes_factor(narrow, other).reliable


@pytest.mark.parametrize(
    "parts",
    [[Y[::-1].astype("float32")], [Y[:1], pd.Series(Y[1:])], [lambda: pm.Data("held", Y.reshape(2, 2))]],
    ids=["reversed", "split", "shared"],
)
def test_the_same_data_held_differently_are_not(narrow, parts):
    factor = pz.bayes_factor(narrow, normal_mean(*parts))
    assert factor.reliable
    assert abs(factor.log_bf) < 4 * factor.se


def test_a_probability_over_a_density_is_no_bayes_factor(tmp_path):
    def evidence(likelihood):
        with pm.Model():
            likelihood(pm.Gamma("rate", 2, 1), observed=[0, 3, 1, 2])
            return pz.exact(progressbar=False)

    def of_counts(value, rate):
        return pm.logp(pm.Poisson.dist(rate), value)

    poisson, normal = evidence(partial(pm.Poisson, "y")), evidence(partial(pm.Normal, "y"))
    normal.to_netcdf(tmp_path / "normal.nc")
    for pair in (poisson, normal), (pz.load(tmp_path / "normal.nc"), poisson):
        with pytest.warns(pz.ReliabilityWarning, match="a probability and the other a density"):
            assert not pz.bayes_factor(*pair).reliable
    assert pz.bayes_factor(poisson, evidence(partial(pm.CustomDist, "y", logp=of_counts))).reliable


def test_discrete_rows_with_gaps_are_not_taken_for_a_density():
    with pm.Model():
        rows = np.array([[1, -1], [np.nan, 1], [1, 1]])
        pz.Ising("s", pm.Normal("h") * np.ones(2), np.zeros(1), observed=rows)
        assert pz.exact(progressbar=False).idata["observed_data"]["s"].attrs["discrete"] == 1


def test_an_improper_prior_that_is_not_shared_is_warned_of(narrow):
    def flat(sigma):
        with pm.Model():
            pm.Normal("y", pm.Flat("mean"), sigma, observed=Y)
            return pz.exact(allow_improper=True, progressbar=False)

    improper = flat(1)
    assert pz.bayes_factor(improper, flat(2)).reliable
    with flagged("improper_prior"):
        assert not pz.bayes_factor(improper, narrow).reliable


@pytest.mark.parametrize(
    ("evidences", "priors", "cause"),
    [
        ({}, None, "needs a dict"),
        (list(RESULTS.values()), None, "needs a dict"),
        ({"a": -3.0}, None, "'a' must be an Evidence"),
        (RESULTS, {"best": 1}, "exactly the keys"),
        (RESULTS, [0.2, 0.3, 0.5], "exactly the keys"),
        (RESULTS, {"best": 1, "fair": 1, "poor": -1}, r"prior_probabilities\['poor'\]"),
    ],
)
def test_bad_arguments(evidences, priors, cause):
    with pytest.raises(pz.PymcZError, match=cause):
        pz.compare(evidences, prior_probabilities=priors)


@pytest.mark.parametrize(
    ("log_z", "se", "text"),
    [
        (0.67993, 0.0021, "0.680 ± 0.002"),
        (-1061.31043, 0.0172, "-1061.310 ± 0.017"),
        (-226.81, 2.44, "-226.8 ± 2.4"),
        (0.6799262, 1e-10, "0.679926 ± 1e-10"),
        (-1e-13, 1e-10, "0.000000 ± 1e-10"),
    ],
)
def test_a_result_is_rounded_to_its_error(log_z, se, text):
    assert repr(pz.Evidence(log_z, se, method="ais")) == f"log Z = {text}, reliable (ais)"


def test_reprs_give_the_verdict_and_its_causes():
    assert repr(DOUBTED).splitlines() == [
        "log Z = -1002.00 ± 0.50, NOT RELIABLE (given)",
        "  Problem: The weights have a heavy tail. Run for longer.",
    ]
    assert (
        repr(pz.bayes_factor(RESULTS["best"], RESULTS["poor"]))
        == 'Bayes factor = 20.1 for "a" over "b", reliable\n  log Bayes factor = 3.000 ± 0.050'
    )


def test_users_text_stays_text_in_html():
    evidence = pz.Evidence(0.0, 0.1, problems=("'<b>x</b>' drifts.",), notes=("a < b & c",), method="<i>")
    html = evidence._repr_html_() + pz.compare({"<b>first</b>": RESULTS["best"]})._repr_html_()
    assert "<b>" not in html
    assert "<i>" not in html
    assert "&lt;b&gt;x&lt;/b&gt;" in html
    assert "a &lt; b &amp; c" in html
