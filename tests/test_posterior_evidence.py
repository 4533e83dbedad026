"""The evidence of models with parameters inside an energy."""

import numpy as np
import posteriors
import pymc as pm
import pytest
from fields import QUIET, assert_right
from scipy import stats

import pymc_z as pz


@pytest.mark.parametrize("name", ["angles", "waits", "counts", "spins"])
def test_with_z_summed_inside(name):
    case = getattr(posteriors, name)()
    evidence = pz.estimate_z(case.model, **QUIET)
    assert evidence.reliable
    assert evidence.log_z == pytest.approx(case.log_z, abs=2e-3)  # the nodes aim for 0.001


@pytest.mark.parametrize("name", ["angles", "counts", "spins", "vectors", "lattice"])
def test_with_z_estimated(name):
    case = getattr(posteriors, name)()
    evidence = pz.estimate_z(case.model, normaliser="estimated", **QUIET)
    assert_right(evidence, case.log_z)
    assert "was estimated" in evidence.notes[0]
    case.assert_sampled(evidence.idata)


def test_the_rows_multiply_the_error_of_z():
    case = posteriors.vectors()
    with pytest.warns(pz.ReliabilityWarning, match="Each of the 15 rows"):
        evidence = pz.estimate_z(case.model, target_se=0.005, max_evaluations=10**6, **QUIET)
    assert abs(evidence.log_z - case.log_z) < 4 * evidence.se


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


def test_a_symmetry_that_hides_a_mode_is_reported():
    with pm.Model():
        x = np.random.default_rng(0).normal(size=(10, 3))
        pz.Energy("x", pm.Normal("a", initval=1), energy=lambda x, a: ((a * x) ** 2).sum() / 2, observed=x)
        with pytest.warns(pz.ReliabilityWarning, match="another sign or order"):
            pz.estimate_z(target_se=0.1, **QUIET)


def test_an_improper_prior_is_refused_at_once():
    with pm.Model():
        pz.Energy("x", pm.HalfFlat("a"), energy=lambda x, a: a * (x**2).sum(), observed=np.eye(3))
        with pytest.raises(pz.PymcZError, match="'a' is improper"):
            pz.estimate_z()
        with pytest.raises(pz.PymcZError, match=r"cannot be summed.*pz\.estimate_z"):
            pz.ais()
