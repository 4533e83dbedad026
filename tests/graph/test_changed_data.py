"""Every call sees the present value of data that a function of the user's closes over."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.transforms import IntervalTransform
from scipy import stats

import pymc_z as pz

QUIET = {"random_seed": 0, "progressbar": False}
Y = np.random.default_rng(0).normal(size=200)


def normal_logp(value, mean):
    return pm.logp(pm.Normal.dist(mean), value)


def in_a_logp(m, c):
    pm.CustomDist("y", m, logp=lambda y, m: normal_logp(y, m + c), observed=1.0)


def in_a_component(m, c):
    component = pm.CustomDist.dist(m, logp=lambda y, m: normal_logp(y, m + c))
    pm.Mixture("y", [0.5, 0.5], [component, pm.Normal.dist(1e3)], observed=1.0)
    pm.Potential("whole", pt.log(pt.constant(2.0, dtype="float64")))


def read_when_traced(m, c):
    pm.CustomDist("y", m, logp=lambda y, m: normal_logp(y, m + c.get_value()), observed=1.0)


def in_a_potential(m, c):
    pm.Potential("y", normal_logp(1.0, m + c))


def as_data(value):
    return pm.Data("c", value)


@pytest.mark.parametrize(
    ("likelihood", "holder"),
    [
        (in_a_logp, as_data),
        (in_a_logp, pytensor.shared),
        (in_a_component, pytensor.shared),
        (read_when_traced, pytensor.shared),
        (in_a_potential, pytensor.shared),
    ],
)
def test_log_z_follows_the_data(likelihood, holder):
    with pm.Model() as model:
        likelihood(pm.Normal("m"), c := holder(0.0))
    for value in 0.0, 4.0:
        c.set_value(value)
        expected = stats.norm.logpdf(1.0, value, 2**0.5)
        assert pz.estimate_z(model, **QUIET).log_z == pytest.approx(expected, abs=1e-6)


def test_chains_follow_a_transforms_bound_and_an_initval():
    low, start = pytensor.shared(0.0), pytensor.shared(1.0)
    with pm.Model() as model:
        bound = IntervalTransform(lambda *_: (low.get_value(), None))
        pm.Potential("energy", -pm.Flat("x", default_transform=bound, initval=start + 0))
    for value in 0.0, 50.0:
        low.set_value(value)
        start.set_value(value + 1)
        x = pz.sample_chains(1, model=model, **QUIET).posterior["x"]
        assert stats.kstest(np.ravel(x), stats.expon(value).cdf).pvalue > 1e-5


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    with pm.Model() as model:
        in_a_logp(pm.Normal("m"), c := as_data(0.0))
    pz.ais(model, checkpoint=tmp_path / "run", **QUIET)
    c.set_value(1.0)
    with pytest.raises(pz.PymcZError, match="model or data"):
        pz.ais(model, checkpoint=tmp_path / "run", **QUIET)


def shifted(holder):
    with pm.Model() as model:
        c = holder(0.0)
        pz.Energy("y", pm.Normal("m", 0, 10), energy=lambda y, m: (y - m - c) ** 2 / 2, observed=Y)
    return model, c


@pytest.mark.parametrize("holder", [as_data, pytensor.shared])
def test_a_fit_follows_what_its_energy_closes_over(holder):
    model, c = shifted(holder)
    for value in 0.0, 3.0:
        c.set_value(value)
        fit = pz.fit("score_matching", model=model, check_density=False, **QUIET)
        assert fit.params["m"] == pytest.approx(Y.mean() - value, abs=1e-3)


@pytest.mark.slow
def test_the_evidence_of_an_observed_energy_follows_what_it_closes_over():
    model, c = shifted(pytensor.shared)
    for value in 0.0, 3.0:
        c.set_value(value)
        evidence = pz.estimate_z(model, **QUIET)
        expected = stats.multivariate_normal(np.full(Y.size, value), np.eye(Y.size) + 100).logpdf(Y)
        assert evidence.log_z == pytest.approx(expected, abs=4.5 * evidence.se + 1e-4)


def test_a_free_energy_follows_what_it_closes_over():
    with pm.Model() as model:
        c = pytensor.shared(1.0)
        pz.Energy("s", energy=lambda s: -c * s.sum(), support="spin", shape=3)
    for value in 1.0, 2.0:
        c.set_value(value)
        assert pz.estimate_z(model, **QUIET).log_z == pytest.approx(3 * np.log(2 * np.cosh(value)))
