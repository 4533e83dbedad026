"""Wrappers composed with components: with no data, log Z is 0, or the model is refused by name."""

import math
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from dear import slow
from scipy import stats

import pymc_z as pz
from pymc_z import compat

QUIET = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("ignore:No safe default transform")
normal, poisson = pm.Normal.dist, pm.Poisson.dist


def zero_sum(sigma=1):
    return pm.ZeroSumNormal.dist(sigma, shape=3)


def simplex(a=1.0):
    return pm.Dirichlet.dist(np.full(3, a))


def geometric(upper=10):
    """PyMC gives it a float dtype."""
    return pm.Truncated.dist(pm.Geometric.dist(0.3), upper=upper)


def mixture(*components):
    return pm.Mixture("x", [0.3, 0.7], components if len(components) > 1 else components[0])


def walk(start, step):
    return pm.RandomWalk("x", init_dist=start, innovation_dist=step, steps=1)


def custom(dist, *parameters, **options):
    return pm.CustomDist("x", *parameters, dist=dist, **options)


def built(recipe):
    with pm.Model() as model:
        recipe()
    return model


def assert_right(evidence, truth):
    assert evidence.reliable
    assert abs(evidence.log_z - truth) < 4 * evidence.se + 1e-8 < 0.12


QUICK = {
    "zero-sum mixture": lambda: mixture(zero_sum(), zero_sum(2)),
    "fractional bounds": lambda: pm.Truncated("x", poisson(3), lower=1.5, upper=6.5),
    "truncated far out": lambda: pm.Truncated("x", pm.Logistic.dist(), lower=10, upper=14),
}
SLOW = {
    "custom with a scale that can be negative": lambda: custom(
        lambda s, size: normal(0, s, size=size), pm.Normal("s", 2, 1)
    ),
    "nested zero-sum mixture": lambda: mixture(
        pm.Mixture.dist([0.5, 0.5], [zero_sum(), zero_sum(3)]), zero_sum()
    ),
    "mixture of simplexes": lambda: mixture(simplex(), simplex(3.0)),
    "mixture of truncated geometrics": lambda: mixture(geometric(), geometric(4)),
    "mixture with fractional bounds": lambda: mixture(pm.Truncated.dist(poisson(3), lower=1.5), poisson(9)),
    "an angle or a guess": lambda: mixture(pm.VonMises.dist(0, 2), pm.Uniform.dist(-np.pi, np.pi)),
    "a latent bound": lambda: pm.Truncated("x", poisson(pm.Gamma("m", 3, 1)), lower=pm.Uniform("u", 0, 3)),
    "a count truncated far out": lambda: pm.Truncated("x", poisson(3), lower=10, upper=14),
    "a count with a heavy tail": lambda: pm.Geometric("x", pm.Beta("p", 3, 3)),
    "truncated with a heavy tail": lambda: pm.Truncated("x", pm.Geometric.dist(pm.Beta("p", 3, 3)), lower=3),
    "truncated uniform": lambda: pm.Truncated("x", pm.DiscreteUniform.dist(-5, 9), lower=-2, upper=4),
    "zero-inflated": lambda: pm.ZeroInflatedBinomial("x", 0.5, 5, 0.5),
    "hurdle": lambda: pm.HurdlePoisson("x", 0.5, 4),
    "censored count": lambda: pm.Censored("x", poisson(3), lower=None, upper=5),
    "walk of truncated geometrics": lambda: walk(geometric(), geometric()),
    "walk with a scale that can be negative": lambda: walk(normal(), normal(0, pm.Normal("s", 1, 1))),
    "a diffusion that can be negative": lambda: pm.EulerMaruyama(
        "x", 1.0, lambda x, s: (0 * x, s * x), (1.0,), init_dist=normal(1, 0.5), steps=1, initval=np.ones(2)
    ),
    "custom truncated geometric": lambda: custom(lambda size: geometric()),
    "custom with fractional bounds": lambda: custom(lambda size: pm.Truncated.dist(poisson(3), lower=1.5)),
    "custom maximum": lambda: custom(lambda size: pt.max(normal(shape=5))),
    "custom boolean": lambda: custom(lambda size: normal(size=size) > 1),
}


@pytest.mark.parametrize("name", [*QUICK, *map(slow, SLOW)])
def test_a_wrapped_prior_has_mass_one(name):
    assert_right(pz.estimate_z(built((QUICK | SLOW)[name]), **QUIET), 0.0)


REFUSED = {
    "a plane and a volume": (
        lambda: mixture(zero_sum(), pm.MvNormal.dist(np.zeros(3), np.eye(3))),
        "constrained",
    ),
    "a plane and a simplex": (lambda: mixture(zero_sum(), simplex()), "constrained"),
    "zero-sum walk": (lambda: walk(zero_sum(), zero_sum()), "constrained"),
    "zero-sum start": (lambda: pm.AR("x", [0.2] * 3, init_dist=zero_sum(), steps=2), "constrained"),
    "custom simplex": (lambda: custom(lambda size: simplex(), signature="->(n)"), "constrained"),
    "a count or a real": (lambda: mixture(geometric(), normal()), "single points"),
    "a walk from a count": (lambda: walk(poisson(2), normal()), "single points"),
    "censored between counts": (lambda: pm.Censored("x", poisson(3), lower=1.5, upper=5.5), "single points"),
    "a spike": (
        lambda: custom(lambda on, size: pt.switch(on, normal(size=size), 0.0), pm.Bernoulli("on", 0.5)),
        "single points",
    ),
    "batched intervals": (lambda: mixture(pm.Uniform.dist([0, 2], [1, 3])), "as a list"),
    "observed between counts": (
        lambda: pm.Censored("x", poisson(pm.Gamma("m", 3, 1)), lower=None, upper=5.5, observed=5.5),
        "whole numbers",
    ),
    "an observed count or real": (
        lambda: pm.Mixture("x", pm.Dirichlet("w", [1, 1]), [geometric(), normal()], observed=1.5),
        "normalising constant",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_sum_or_integral_covers_is_refused(name):
    recipe, cause = REFUSED[name]
    with pytest.raises(pz.PymcZError, match=cause) as error:
        pz.estimate_z(built(recipe), **QUIET)
    assert "'x'" in str(error.value)


@cache
def under_a_truncated_geometric(y):
    with pm.Model() as model:
        k = pm.Truncated("k", pm.Geometric.dist(0.3), upper=10, shape=np.shape(y))
        pm.Normal("y", pm.Deterministic("half", k / 2) * 2, 0.3, observed=np.array(y))
    k = np.arange(1, 11)
    shares = stats.geom.pmf(k, 0.3) / stats.geom.cdf(10, 0.3)
    return model, np.log(stats.norm.pdf(np.array(y)[..., None], k, 0.3) @ shares)


@pytest.mark.parametrize("method", ["estimate_z", "exact", "ais", "importance"])
def test_a_count_with_a_float_dtype_is_summed(method):
    model, truth = under_a_truncated_geometric(2.5)
    evidence = getattr(pz, method)(model, **QUIET)
    assert_right(evidence, truth)
    assert model["k"].dtype == "float64"
    if posterior := compat.trace_groups(evidence.idata).get("posterior"):
        assert posterior["k"].dtype == "int64"


def test_the_other_calls_know_it_as_a_count_too():
    model, truth = under_a_truncated_geometric((2.5, 7.0))
    np.testing.assert_allclose(pz.estimate_rows(model, **QUIET).log_z, truth, atol=1e-8)
    bound = pz.elbo(model, reference=stats.boltzmann(-math.log(0.7), 10, loc=1), **QUIET)
    assert bound.rate == pytest.approx(0, abs=1e-8)
    trace = compat.make_trace({"posterior": pz.results.traces.dataset({"k": np.full((2, 50, 2), 2.4)}, None)})
    with pytest.raises(pz.PymcZError, match="'k' with a float dtype"):
        pz.bridge(model, idata=trace, **QUIET)
    with pytest.raises(pz.PymcZError, match="'k' is discrete"):
        pz.sample_chains(model=model, **QUIET)


def test_counts_censored_at_whole_numbers_are_not_refused():
    y = np.array([2, 5])
    with pm.Model() as model:
        upper = pt.switch(pm.Data("censored", [0, 1]), y, np.inf)
        pm.Censored("y", poisson(pm.Gamma("m", 3, 1)), lower=None, upper=upper, observed=y)
    truth = stats.nbinom.logpmf(2, 3, 1 / 2) + stats.nbinom.logsf(4, 5, 2 / 3)
    assert_right(pz.exact(model, **QUIET), truth)


def test_data_under_a_zero_sum_mixture():
    y = np.array([1.0, -2.0, 0.5])
    model = built(lambda: pm.Normal("y", mixture(zero_sum(), zero_sum(2)), observed=y))
    each = [stats.multivariate_normal.pdf(y, cov=np.eye(3) + v * (np.eye(3) - 1 / 3)) for v in (1, 4)]
    assert_right(pz.estimate_z(model, **QUIET), math.log(np.dot([0.3, 0.7], each)))


def test_observed_counts_between_fractional_bounds():
    y, means = np.array([2, 5, 3]), np.linspace(1e-3, 40, 20001)
    with pm.Model() as model:
        pm.Truncated("y", poisson(pm.Gamma("m", 3, 1)), lower=pm.Data("lower", 1.5), upper=6.5, observed=y)
    for lower in 1.5, 0.5:
        pm.set_data({"lower": lower}, model=model)
        inside = stats.poisson.pmf(np.arange(math.ceil(lower), 7)[:, None], means).sum(axis=0)
        joint = (stats.poisson.pmf(y[:, None], means) / inside).prod(axis=0) * stats.gamma.pdf(means, 3)
        assert pz.exact(model, **QUIET).log_z == pytest.approx(math.log(np.trapezoid(joint, means)), abs=1e-6)
