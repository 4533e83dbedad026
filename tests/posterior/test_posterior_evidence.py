"""The evidence of models with parameters inside an energy."""

import numpy as np
import posteriors
import pymc as pm
import pytest
from fields import QUIET, assert_right
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["angles", "spins", *(pytest.param(n, marks=slow) for n in ("waits", "counts"))]
)
def test_with_z_summed_inside(name):
    case = getattr(posteriors, name)()
    evidence = pz.estimate_z(case.model, **QUIET)
    assert evidence.reliable
    assert evidence.log_z == pytest.approx(case.log_z, abs=2e-3)  # the nodes aim for 0.001


@pytest.mark.parametrize(
    "name", ["spins", "vectors", *(pytest.param(n, marks=slow) for n in ("angles", "counts", "lattice"))]
)
def test_with_z_estimated(name):
    case = getattr(posteriors, name)()
    evidence = pz.estimate_z(case.model, normaliser="estimated", **QUIET)
    assert_right(evidence, case.log_z)
    assert "was estimated" in evidence.notes[0]
    assert min(evidence.se_parts["normaliser"], evidence.se_parts["sampling"]) > 0
    assert "unspecified" not in evidence.se_parts
    case.assert_sampled(evidence.idata)


@pytest.fixture(scope="module")
def imprecise():
    with flagged("imprecise"):
        return pz.estimate_z(posteriors.vectors().model, target_se=0.005, max_evaluations=10**6, **QUIET)


@slow
def test_the_rows_multiply_the_error_of_z(imprecise):
    assert abs(imprecise.log_z - posteriors.vectors().log_z) < 4 * imprecise.se
    assert imprecise.se_parts["normaliser"] > imprecise.se / 2


@slow
def test_the_wording_blames_the_rows(imprecise):
    assert any("Each of the 15 rows" in problem.remedy for problem in imprecise.problems)


@slow
def test_an_energy_is_compared_with_its_ordinary_twin():
    x = np.random.default_rng(0).normal(1, 1, (12, 3))
    models = {"energy": pm.Model(), "ordinary": pm.Model()}
    with models["energy"]:
        pz.Energy(
            "x", pm.Normal("mean", pm.Normal("top")), energy=lambda x, m: ((x - m) ** 2).sum() / 2, observed=x
        )
    with models["ordinary"]:
        pm.Normal("x", pm.Normal("mean", 0, np.sqrt(2)), observed=x)
    found = {name: pz.estimate_z(model, **QUIET) for name, model in models.items()}
    assert_right(found["energy"], stats.multivariate_normal(cov=np.eye(36) + 2).logpdf(x.ravel()))
    table = pz.compare(found)
    assert -table["log_bf"].iloc[1] < 4 * table["log_bf_se"].iloc[1]


@slow
def test_a_symmetry_that_hides_a_mode_is_reported():
    with pm.Model():
        x = np.random.default_rng(0).normal(size=(10, 3))
        pz.Energy("x", pm.Normal("a", initval=1), energy=lambda x, a: ((a * x) ** 2).sum() / 2, observed=x)
        with flagged("other_mode"):
            pz.estimate_z(target_se=0.1, **QUIET)


def test_an_improper_prior_is_refused_at_once():
    with pm.Model():
        pz.Energy("x", pm.HalfFlat("a"), energy=lambda x, a: a * (x**2).sum(), observed=np.eye(3))
        with pytest.raises(pz.PymcZError, match="'a' is improper"):
            pz.estimate_z()
        with pytest.raises(pz.PymcZError, match=r"cannot be summed.*pz\.estimate_z"):
            pz.ais()


@slow
def test_a_positive_support_has_its_jacobian():
    y = np.random.default_rng(0).exponential(5, (10, 3))
    with pm.Model():
        pz.Energy(
            "y", pm.Exponential("t", 1), energy=lambda y, t: t * y.sum(), support="positive", observed=y
        )
        assert_right(pz.estimate_z(**QUIET), special.gammaln(31) - 31 * np.log(1 + y.sum()))


@slow
def test_one_continuous_observation():
    y = np.random.default_rng(0).normal(0, 3, (1, 20))
    with pm.Model():
        pz.Energy("y", pm.Gamma("t", 2, 10), energy=lambda y, t: t * (y**2).sum() / 2, observed=y)
        assert_right(pz.estimate_z(**QUIET), stats.multivariate_t(shape=5 * np.eye(20), df=4).logpdf(y[0]))


@slow
def test_a_mode_of_the_energy_far_from_the_data():
    y, h = 1 + np.random.default_rng(0).normal(size=30) / np.sqrt(800), np.linspace(-4, 12, 800)[:, None]
    with pm.Model():
        pz.Energy("y", pm.Normal("h", 0, 2), energy=lambda y, h: 100 * (y**2 - 1) ** 2 - h * y, observed=y)
        x = np.linspace(-2, 2, 2001)
        log_z = special.logsumexp(h * x - 100 * (x**2 - 1) ** 2, axis=1) + np.log(x[1] - x[0])
        heights = (
            np.sum(h * y - 100 * (y**2 - 1) ** 2, axis=1) - 30 * log_z + stats.norm.logpdf(h[:, 0], 0, 2)
        )
        expected = special.logsumexp(heights) + np.log(16 / 799)
        assert_right(pz.estimate_z(**QUIET), expected)
        estimated = pz.estimate_z(normaliser="estimated", target_se=0.2, **QUIET)
    assert estimated.reliable
    assert abs(estimated.log_z - expected) < 4 * estimated.se


@slow
def test_parameters_with_no_finite_z_are_left_out_or_reported():
    y, b = np.random.default_rng(0).normal(size=100), (np.arange(400)[:, None] + 0.5) * 0.012 / 400
    with pm.Model():
        pz.Energy("y", pm.Normal("b", 0, 0.002), energy=lambda y, b: y**2 / 2 + b * y**4, observed=y)
        x = np.linspace(-10, 10, 401)
        log_z = special.logsumexp(-(x**2) / 2 - b * x**4, axis=1) + np.log(0.05)
        heights = -np.sum(y**2 / 2 + b * y**4, axis=1) - 100 * log_z + stats.norm.logpdf(b[:, 0], 0, 0.002)
        expected = special.logsumexp(heights) + np.log(0.012 / 400)
        assert pz.estimate_z(**QUIET).log_z == pytest.approx(expected, abs=2e-3)  # the nodes aim for 0.001
        with flagged("infinite_z"):
            pz.estimate_z(normaliser="estimated", target_se=0.2, **QUIET)


@slow
def test_swapped_labels_are_reported():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(40, 3)) + rng.choice([-1.0, 2.5], (40, 1)) * [1, 0, 0]

    def energy(y, a, b):
        return (y[1:] ** 2).sum() / 2 - pm.math.logaddexp(-((y[0] - a) ** 2) / 2, -((y[0] - b) ** 2) / 2)

    with pm.Model():
        pz.Energy("y", pm.Normal("a", 0, 3), pm.Normal("b", 0, 3), energy=energy, observed=y)
        with flagged("other_mode"):
            pz.sample_posterior(20, **posteriors.SHORT | posteriors.BARE | {"tune": 10})
