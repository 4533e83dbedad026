"""A model with data and nothing free."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_z as pz


def test_its_evidence_is_its_likelihood_and_it_can_be_averaged():
    y, options = [0.3, -0.2, 1.1], {"random_seed": 0, "progressbar": False}
    with pm.Model():
        pm.Normal("y", observed=y)
        null = pz.estimate_z(**options)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), observed=y)
        full = pz.estimate_z(**options)
    assert null.log_z == pytest.approx(stats.norm.logpdf(y).sum(), abs=1e-8)
    share = pz.compare({"null": null, "full": full}).loc["null", "probability"]
    mu = pz.average({"null": null, "full": full}, absent={"mu": 0}, random_seed=0).posterior["mu"]
    assert abs((mu == 0).mean() - share) < 4 * (share * (1 - share) / mu.size) ** 0.5


Y, QUIET = np.array([0.3, -0.2, 1.1]), {"random_seed": 0, "progressbar": False}


def shifted():
    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("unused", 2 * pm.Data("mu", 0.25)), observed=Y)
    return model


@pytest.mark.parametrize("call", [pz.estimate_z, pz.exact, pz.ais, pz.importance])
def test_every_estimator_takes_it(call):
    found = call(shifted(), **({} if call is pz.exact else QUIET))
    assert abs(found.log_z - stats.norm(0.5).logpdf(Y).sum()) < 4 * found.se + 1e-8
    assert {name: x.mean() for name, x in found.idata.posterior.items()} == {"unused": 0.5}


def test_it_has_a_lower_bound_and_a_sweep():
    bound, values = pz.elbo(shifted(), **QUIET), np.linspace(-1, 1, 5)
    assert abs(bound.value - stats.norm(0.5).logpdf(Y).sum()) < 4 * bound.se + 1e-3
    table = pz.sweep("mu", values, model=shifted(), **QUIET).table
    expected = stats.norm(2 * values[:, None]).logpdf(Y).sum(axis=1)
    assert np.all(abs(table["log_z"] - expected) < 4 * table["se"] + 1e-8)


def test_an_energy_with_fixed_parameters_is_normalised():
    with pm.Model():
        pz.Ising("s", 0, 0.4, observed=[[1, 1], [1, -1], [-1, -1]])
        assert pz.estimate_z(**QUIET).log_z == pytest.approx(0.4 - 3 * np.log(4 * np.cosh(0.4)), abs=1e-8)


@pytest.mark.parametrize("bad", [{"target_se": -1}, {"prior": ["z"]}, {"normaliser": "no"}, {"idata": "no"}])
def test_its_options_are_checked(bad):
    with pytest.raises(pz.PymcZError):
        pz.estimate_z(shifted(), **bad)
