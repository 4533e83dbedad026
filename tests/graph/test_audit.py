"""Every prior is normalised, with the correction reported, or is refused by name."""

import math
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from dear import slow
from pymc.distributions import transforms
from scipy import integrate, stats

import pymc_z as pz
from pymc_z.compat import LKJ_IS_NORMALISED

RING = np.roll(np.eye(4, dtype=int), 1, axis=0) + np.roll(np.eye(4, dtype=int), -1, axis=0)
RING[0, 2] = RING[2, 0] = 1
DEGREES = RING.sum(axis=0)
Y = np.array([0.3, -1.2, 0.8, 2.0])


def estimate(recipe, **options):
    with pm.Model() as model:
        recipe()
    return pz.estimate_z(model, random_seed=1, progressbar=False, **options)


def assert_right(evidence, truth):
    assert evidence.reliable
    assert evidence.se < 0.03
    assert abs(evidence.log_z - truth) < 4 * evidence.se + 1e-8


def ordered(mu, sigma=1, shape=2, family=pm.Normal):
    start = np.broadcast_to(np.arange(1.0, np.ravel(shape)[-1] + 1), shape)
    return family("x", mu, sigma, shape=shape, transform=transforms.ordered, initval=start)


def icar_log_mass(sigma):
    """Of exp(-Σ (xᵢ - xⱼ)² / 2σ²) times the normal density, of scale n/1000, that holds Σ x near 0."""
    n, soft = len(RING), len(RING) / 1000
    precision = (np.diag(DEGREES) - RING) / sigma**2 + 1 / soft**2
    return (n - 1) / 2 * math.log(2 * math.pi) - np.linalg.slogdet(precision)[1] / 2 - math.log(soft)


def lkj(eta):
    return 0.0 if LKJ_IS_NORMALISED else {1: math.log(4), 2: math.log(16 / 9)}[eta]


def cholesky(sd_dist):
    return pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=sd_dist, compute_corr=False)


MASSES = {
    "ordered": (lambda: ordered(0, shape=3), -math.log(6)),
    "ordered rows": (lambda: ordered(np.array([[0.0], [5.0]]), shape=(2, 2)), -2 * math.log(2)),
    "ordered and positive": (lambda: ordered(2, family=pm.Gamma), -math.log(2)),
    "ordered about a parent": (lambda: ordered(pm.Normal("m")), -math.log(2)),
    "ordered with unequal means": (lambda: ordered([-1, 1]), stats.norm.logcdf(math.sqrt(2))),
    "ordered with unequal means about a parent": (
        lambda: ordered(pm.Normal("m") + np.array([-1, 1])),
        stats.norm.logcdf(math.sqrt(2)),
    ),
    "log transform": (lambda: pm.Normal("x", transform=transforms.log, initval=1), -math.log(2)),
    "log transform under a scale": (
        lambda: pm.Normal("x", 0, pm.LogNormal("s", 0, 0.5), transform=transforms.log, initval=1),
        -math.log(2),
    ),
    "interval transform": (
        lambda: pm.Normal("x", transform=transforms.Interval(-1, 1)),
        math.log(math.erf(math.sqrt(0.5))),
    ),
    "narrower interval than the default": (
        lambda: pm.Uniform("x", 0, 4, default_transform=transforms.Interval(1, 2), initval=1.5),
        -math.log(4),
    ),
    "circular transform": (
        lambda: pm.Normal("x", 0, 3, transform=transforms.circular),
        math.log(2 * stats.norm.cdf(math.pi / 3) - 1),
    ),
    "LKJCorr, eta 1": (lambda: pm.LKJCorr("x", n=2, eta=1), lkj(1)),
    "LKJCorr, eta 2": (lambda: pm.LKJCorr("x", n=2, eta=2), lkj(2)),
    "LKJCholeskyCov": (lambda: cholesky(pm.Exponential.dist(1)), lkj(2)),
    "LKJCholeskyCov with negative scales": (lambda: cholesky(pm.Normal.dist()), lkj(2) - math.log(4)),
    "CAR": (
        lambda: pm.CAR("x", np.zeros(4), RING, 0.5, 2.0),
        2 * math.log(2 * math.pi) - np.log(DEGREES).sum() / 2,
    ),
    "ICAR": (lambda: pm.ICAR("x", RING, sigma=2.0), icar_log_mass(2.0)),
    "a scale that can be negative": (lambda: pm.Normal("x", 0, pm.Normal("s", 1, 1)), stats.norm.logcdf(1)),
    "a scale that can be switched off": (
        lambda: pm.Normal("x", 0, pm.Bernoulli("on", 0.7) * pm.LogNormal("s")),
        math.log(0.7),
    ),
    "bounds that can cross": (
        lambda: pm.DiscreteUniform("x", 1, pm.Poisson("n", 1.5)),
        stats.poisson.logsf(0, 1.5),
    ),
    "a density of the user's": (
        lambda: pm.CustomDist("x", logp=lambda x: -(x**2) / 2),
        math.log(2 * math.pi) / 2,
    ),
}


SLOW = {
    "ordered rows",
    "ordered with unequal means about a parent",
    "log transform under a scale",
    "LKJCorr, eta 1",
    "LKJCholeskyCov",
    "LKJCholeskyCov with negative scales",
    "a scale that can be negative",
    "bounds that can cross",
    "StickBreakingWeights",
    "two change points",
    "mass at the limits of floating point",
    "ordered under unequal means",
}


def cases(table):
    return [slow(name) if name in SLOW else name for name in table]


@pytest.mark.parametrize("name", cases(MASSES))
def test_a_prior_of_another_mass_is_normalised(name):
    recipe, log_mass = MASSES[name]
    evidence = estimate(recipe)
    assert_right(evidence, 0.0)
    assert abs(evidence.correction + log_mass) < 4 * evidence.se + 1e-8
    assert any("'x' has log mass" in note for note in evidence.notes) == (log_mass != 0)


def imputed():
    with warnings.catch_warnings(action="ignore"):
        pm.Normal("y", pm.Normal("m"), 1, observed=np.array([0.5, np.nan]))


RIGHT = {
    "Dirichlet": (lambda: pm.Dirichlet("x", [1.0, 2, 3]), 0.0),
    "StickBreakingWeights": (lambda: pm.StickBreakingWeights("x", 2.0, 3), 0.0),
    "ZeroSumNormal": (lambda: pm.ZeroSumNormal("x", 2.0, shape=4), 0.0),
    "Truncated": (lambda: pm.Truncated("x", pm.Logistic.dist(pm.Normal("m"), 1), lower=0.5, upper=3), 0.0),
    "mixture": (lambda: pm.NormalMixture("x", [0.3, 0.7], [-3, 3], 1), 0.0),
    "VonMises": (lambda: pm.VonMises("x", 3, 1), 0.0),
    "VonMises with no transform": (lambda: pm.VonMises("x", 3, 1, default_transform=None), 0.0),
    "HalfNormal with no transform": (lambda: pm.HalfNormal("x", default_transform=None), 0.0),
    "two change points": (lambda: pm.DiscreteUniform("x", pm.DiscreteUniform("first", 0, 10), 10), 0.0),
    "mass at the limits of floating point": (lambda: pm.Kumaraswamy("x", 0.2, 0.2), 0.0),
    "imputed data": (imputed, stats.norm.logpdf(0.5, 0, math.sqrt(2))),
    "censored data": (
        lambda: pm.Censored("y", pm.Normal.dist(pm.Normal("m"), 1), lower=None, upper=1, observed=1.0),
        stats.norm.logsf(1, 0, math.sqrt(2)),
    ),
}


@pytest.mark.parametrize("name", cases(RIGHT))
def test_a_prior_of_mass_one_is_left_alone(name):
    recipe, truth = RIGHT[name]
    evidence = estimate(recipe)
    assert_right(evidence, truth)
    assert evidence.correction == 0
    assert not evidence.notes


def with_data(x):
    pm.Normal("y", x, 1, observed=Y)


REFUSED = {
    "Flat": (lambda: with_data(pm.Flat("x")), "improper"),
    "HalfFlat": (lambda: with_data(pm.HalfFlat("x")), "improper"),
    "a walk from a flat start": (
        lambda: with_data(pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=3)),
        "improper",
    ),
    "ICAR on islands": (lambda: with_data(pm.ICAR("x", np.kron(np.eye(2), [[0, 1], [1, 0]]))), "improper"),
    "a flat density of the user's": (lambda: with_data(pm.CustomDist("x", logp=pt.zeros_like)), "improper"),
    "a flat energy": (lambda: with_data(pz.Energy("x", energy=pt.zeros_like)), "improper"),
    "Censored": (lambda: pm.Censored("x", pm.Normal.dist(), lower=0, upper=None), "single points"),
    "hurdle": (lambda: pm.HurdleGamma("x", 0.5, alpha=2, beta=1), "single points"),
    "a clipped draw": (
        lambda: pm.CustomDist("x", dist=lambda size: pt.clip(pm.Normal.dist(size=size), 0, 1)),
        "single points",
    ),
    "ICAR under a scale": (lambda: pm.ICAR("x", RING, sigma=pm.HalfNormal("s")), "changes with 's'"),
    "log transform under a mean": (
        lambda: pm.Normal("x", pm.Normal("m"), transform=transforms.log, initval=1),
        "changes with 'm'",
    ),
    "ordered under unequal means": (lambda: ordered(pm.Normal("m", shape=2)), "changes with 'm'"),
    "a simplex with no transform": (
        lambda: pm.Dirichlet("x", np.ones(3), default_transform=None),
        "constrained set",
    ),
    "total_size": (lambda: pm.Normal("x", pm.Normal("m"), observed=Y, total_size=40), "total_size"),
    "observed ICAR": (lambda: pm.ICAR("x", RING, pm.HalfNormal("s"), observed=Y - Y.mean()), "constant"),
}


@pytest.mark.parametrize("name", cases(REFUSED))
def test_what_cannot_be_normalised_is_refused_by_name(name):
    recipe, cause = REFUSED[name]
    with pytest.raises(pz.PymcZError, match=cause) as error:
        estimate(recipe)
    assert "'x'" in str(error.value)


def under_a_normal_mean(variance):
    return stats.multivariate_normal.logpdf(Y, cov=np.eye(len(Y)) + variance)


@pytest.mark.parametrize("prior", [pm.Flat, lambda name: pz.Energy(name, energy=pt.zeros_like)])
def test_an_improper_prior_can_be_allowed(prior):
    evidence = estimate(lambda: with_data(prior("x")), allow_improper=True)
    truth = stats.norm.logpdf(Y, Y.mean()).sum() + math.log(2 * math.pi / len(Y)) / 2
    assert_right(evidence, truth)
    assert "improper prior of 'x'" in evidence.notes[0]


def test_flat_with_a_potential_and_no_data_is_an_energy():
    evidence = estimate(lambda: pm.Potential("well", -(pm.Flat("x") ** 2) / 2))
    assert_right(evidence, math.log(2 * math.pi) / 2)
    assert not evidence.notes


def test_a_potential_named_as_a_prior_makes_a_flat_variable_proper():
    def recipe():
        x = pm.Flat("x")
        pm.Potential("shape", -(x**2) / 8)
        with_data(x)

    evidence = estimate(recipe, prior=["shape"])
    assert_right(evidence, under_a_normal_mean(4))
    assert "'shape'" in evidence.notes[0]


def test_potentials_that_share_a_variable_are_normalised_together():
    def recipe():
        x = pm.Normal("x")
        pm.Potential("first", -(x**2) / 2)
        pm.Potential("second", -(x**2))
        with_data(x)

    assert_right(estimate(recipe, prior=["first", "second"]), under_a_normal_mean(1 / 4))


def test_naming_a_variable_normalises_it_with_its_parents():
    def recipe():
        pm.Normal("y", pm.Normal("x", pm.Normal("m"), transform=transforms.log, initval=1), 1, observed=1.0)

    mass, _ = integrate.quad(lambda x: 2 * stats.norm.pdf(x, 0, math.sqrt(2)) * stats.norm.pdf(1, x), 0, 20)
    assert_right(estimate(recipe, prior="x"), math.log(mass))


@pytest.mark.parametrize("prior", [["nothing"], "y", [3]])
def test_an_unknown_name_in_prior_is_refused(prior):
    with pytest.raises(pz.PymcZError, match=r"prior= names.*'x'"):
        estimate(lambda: with_data(pm.Normal("x")), prior=prior)


def test_an_energy_that_data_depend_on_is_a_prior():
    evidence = estimate(lambda: with_data(pz.Energy("x", energy=lambda x: x**2 / 8 + 5)))
    assert_right(evidence, under_a_normal_mean(4))
    assert evidence.correction == pytest.approx(5 - math.log(8 * math.pi) / 2)


def test_an_energy_that_no_data_depend_on_keeps_its_mass():
    def recipe():
        pz.Energy("x", energy=lambda x: x**2 / 8 + 5)
        with_data(pm.Normal("m"))

    evidence = estimate(recipe)
    assert_right(evidence, under_a_normal_mean(1) - 5 + math.log(8 * math.pi) / 2)
    assert evidence.correction == 0


def test_a_minibatch_stands_for_all_of_its_data():
    def recipe():
        pm.Normal("y", pm.Normal("m", initval=1), observed=pm.Minibatch(Y, batch_size=2), total_size=len(Y))

    evidence = estimate(recipe)
    assert_right(evidence, under_a_normal_mean(1))
    assert "Minibatch" in evidence.notes[0]


def test_a_total_size_that_is_the_size_of_the_data_changes_nothing():
    evidence = estimate(lambda: pm.Normal("y", pm.Normal("m"), observed=Y, total_size=len(Y)))
    assert_right(evidence, under_a_normal_mean(1))


def test_an_observed_car_gets_its_constant():
    evidence = estimate(lambda: pm.CAR("y", pm.Normal("m") * np.ones(4), RING, 0.5, 2.0, observed=Y))
    covariance = np.linalg.inv(2.0 * (np.diag(DEGREES) - 0.5 * RING)) + 1
    assert_right(evidence, stats.multivariate_normal.logpdf(Y, cov=covariance))


@pytest.mark.slow
def test_an_ordering_whose_mass_changes_in_a_rare_state_is_refused():
    means = pt.as_tensor([[0.0, 0], [0, 0], [-2, 2], [-2, 2]])
    with pytest.raises(pz.PymcZError, match=r"'x' is not 1, and changes with 'z'"):
        estimate(lambda: ordered(means[pm.Categorical("z", [0.8, 0.1, 0.05, 0.05])]))


def test_an_ordered_angle_is_refused():
    with pytest.raises(pz.PymcZError, match="'x' is an angle"):
        estimate(lambda: ordered(0, family=pm.VonMises))


@pytest.mark.slow
def test_a_vague_log_scale_is_not_taken_for_one_out_of_range():
    evidence = estimate(
        lambda: pm.Normal("y", pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 200)), shape=4), 0.01, observed=Y)
    )
    assert evidence.correction == 0


def test_a_likelihood_written_as_a_potential_gets_a_note():
    def under(prior):
        return lambda: pm.Potential("likelihood", pm.logp(pm.Normal.dist(prior(), 1), pm.Data("y", 1.0)))

    energy = under(lambda: pz.Energy("x", energy=lambda x: x**2 / 2))
    assert "prior=['x']" in estimate(energy).notes[0]
    assert_right(estimate(energy, prior=["x"]), stats.norm.logpdf(1, 0, math.sqrt(2)))
    assert "improper" in estimate(under(lambda: pm.Flat("x"))).notes[0]


@pytest.mark.parametrize(("change", "cause"), [(pm.do, "no longer a free"), (pm.observe, "is observed")])
def test_an_energy_that_was_given_a_value_is_refused(change, cause):
    with pm.Model() as model:
        with_data(pm.Normal("m", pz.Energy("x", energy=lambda x: x**2 / 2)))
    with pytest.raises(pz.PymcZError, match=cause):
        pz.estimate_z(change(model, {"x": 2.0}), progressbar=False)


def test_a_model_in_single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        evidence = estimate(lambda: pm.Normal("x", 100, pm.HalfNormal("s", 0.01)))
    assert abs(evidence.log_z) < 4 * evidence.se + 1e-6  # the density's constants are rounded to 1e-7
