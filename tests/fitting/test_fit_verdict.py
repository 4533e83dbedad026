"""Fits that are wrong, and say so."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import assert_within, fit, linear_model, normal_model, quartic, regression_model
from scipy import stats
from verdicts import codes, flagged

import pymc_z as pz

rng = np.random.default_rng(0)
Y, TWO_MODES = rng.normal(size=300), rng.normal(np.repeat([-1.3, 0.7], [150, 350]), 0.22)
COVARIATES = np.column_stack([np.ones(Y.size), np.append(300, np.sin(np.arange(Y.size - 1)))])


@cache
def repeated_term():
    return linear_model(lambda x: [x, 2 * x, x**2], 3, Y)


@cache
def walled():
    with pm.Model() as model:
        mean = pm.Flat("mean")
        pz.Energy("x", energy=lambda x: pt.switch(x > 0, (x - mean) ** 2 / 2, np.inf), observed=np.abs(Y))
    return model


@cache
def outlying_row():
    return regression_model(COVARIATES, Y)


def assert_flagged(code, method, model, **options):
    with flagged(code):
        result = fit(method, model, **options)
    assert not result.reliable
    assert "NOT RELIABLE" in repr(result)
    return result


@pytest.fixture(scope="module")
def normal():
    return normal_model(Y)


@pytest.fixture(scope="module")
def cubic():
    return linear_model(lambda x: quartic(x)[:3], 3, np.random.default_rng(0).gamma(4, size=300) - 4)


def test_a_sound_fit_passes_the_search(normal):
    assert fit("score_matching", normal, check_density=True).reliable


def test_an_energy_with_no_finite_z(cubic):
    assert assert_flagged("infinite_z", "score_matching", cubic, check_density=True).converged


def test_chains_that_diverge():
    with pm.Model() as model:
        pz.Energy("x", pm.Flat("a"), energy=lambda x, a: a * pt.tanh(x) - x**2 / 2, observed=Y)
    assert_flagged("divergences", "pcd", model, max_steps=300)


def test_score_matching_that_misjudges_separated_modes():
    model = linear_model(quartic, 4, TWO_MODES)
    assert_flagged("misjudged_modes", "score_matching", model, check_density=True)
    assert fit("mle", model, check_density=True).reliable


def test_noise_that_is_too_easy_to_tell_from_the_data(normal):
    assert_flagged("easy_noise", pz.NCE(noise=stats.norm(30, 1), noise_ratio=1), normal)


@pytest.mark.parametrize(("method", "optimizer"), [("score_matching", "scipy"), ("nce", "adam")])
def test_too_few_steps(cubic, method, optimizer):
    result = assert_flagged("not_converged", method, cubic, optimizer=optimizer, max_steps=1)
    assert not result.converged


@pytest.mark.parametrize("method", ["score_matching", "mle"])
def test_parameters_that_the_data_cannot_tell_apart(method):
    result = assert_flagged("no_estimate", method, repeated_term())
    assert np.isinf(result.se["theta"]).tolist() == [True, True, False]


def test_a_parameter_that_runs_onto_its_bound_has_no_error_either():
    with pm.Model() as model:
        pz.Energy("x", pm.HalfFlat("rate"), energy=lambda x, rate: rate * x, observed=np.abs(Y))
    with pytest.warns(pz.ReliabilityWarning, match="support='positive'"):
        assert pz.fit(model=model, progressbar=False).se["rate"] == np.inf


def test_a_kink_is_refused_by_score_matching_alone():
    with pm.Model():
        pz.Energy("x", pm.HalfFlat("rate"), energy=lambda x, rate: rate * abs(x), observed=Y)
        with pytest.raises(pz.PymcZError, match="kink"):
            fit("score_matching")
        assert fit("mle").params["rate"] == pytest.approx(1 / np.abs(Y).mean(), rel=1e-4)


def test_a_jump_is_refused_by_denoising_too():
    with pytest.raises(pz.PymcZError, match="a jump"):
        fit("denoising_score_matching", linear_model(lambda x: [x**2, x > 0], 2, Y))


def test_a_wall_at_the_edge_of_the_data():
    assert_flagged("undeclared_bound", "score_matching", model := walled())
    assert_within(fit("mle", model), "mean", 0, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_z.ReliabilityWarning")
def test_the_weights_of_modes_on_a_circle_are_flagged_or_right():
    rng, fits = np.random.default_rng(0), []
    with pm.Model():
        odds, angles = pm.Normal("odds", 0, 10), pm.Data("angles", np.zeros(1000))
        pz.Energy(
            "a",
            energy=lambda a: -pt.logaddexp(odds + 9 * pt.cos(a), -9 * pt.cos(a)),
            support="circle",
            observed=angles,
        )
        for _ in range(10):
            pm.set_data({"angles": rng.vonmises(np.tile([0, np.pi], 500), 9)})
            fits.append(fit("score_matching"))
    assert any("few_rows" in codes(result) for result in fits)
    assert all(abs(result.params["odds"]) < 4 * result.se["odds"] for result in fits if result.reliable)


def test_a_slope_that_rests_on_one_row():
    (problem,) = assert_flagged("few_rows", "score_matching", model := outlying_row()).problems
    assert 1 <= round(problem.value, 1) < 2
    result = fit("mle", model)
    assert result.se["slope"][1] > 0.99 * result.params["sd"] * np.linalg.norm(np.linalg.pinv(COVARIATES)[1])


@pytest.mark.parametrize(
    ("model", "words"),
    [(repeated_term, "do not determine 'theta'"), (walled, "support="), (outlying_row, "For 'slope'")],
)
def test_the_wording_names_the_variable_or_the_remedy(model, words):
    with pytest.warns(pz.ReliabilityWarning, match=words):
        fit("score_matching", model())


def test_a_problem_with_errors_that_are_computed_late_joins_the_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr("pymc_z.fitting.optimiser.Optimiser.small", False)
    result = fit("score_matching", outlying_row(), optimizer="scipy")
    with flagged("few_rows"):
        assert result.se
    result.to_netcdf(tmp_path / "fit.nc")
    assert codes(result) == codes(pz.load(tmp_path / "fit.nc")) == {"few_rows"}
