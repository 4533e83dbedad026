"""A result is reliable only if the search has finished and moved draws stay within the run's reach."""

import math
import warnings
from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import treacherous_models as models
from known_models import build, log_integral
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.evidence.exploration import explore, require_finite_mass
from pymc_z.evidence.integrand import integrand_of
from pymc_z.graph.space import Space
from pymc_z.montecarlo.mcmc.walks import far_walk
from pymc_z.montecarlo.mode_search import rugged
from pymc_z.montecarlo.mode_search.modes import Modes
from pymc_z.montecarlo.references.mixture import Component

QUIET = {"random_seed": 0, "progressbar": False}


def assert_right(evidence, truth):
    assert evidence.reliable
    assert evidence.se < 0.03
    assert abs(evidence.log_z - truth) < 4 * evidence.se


def unwarned(method, model, **options):
    with warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
        return getattr(pz, method)(model, allow_improper=True, **QUIET | options)


def integrand_for(model):
    return integrand_of(Space(model, integrable=True))


@pytest.mark.parametrize("place", [[2.0, 0.0], [1.2, 1.6]])
def test_copies_of_one_draw_do_not_make_a_thin_ring_look_infinite(place):
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: 3 * pt.log1p(((x @ x - 4) / 1e-3) ** 2), shape=2)
    with pm.Model() as flat:
        pz.Energy("x", energy=lambda x: pt.log1p(x @ x) / 2, shape=2)
    copies, rng = np.tile(place, (64, 1)), np.random.default_rng(0)
    require_finite_mass(integrand_for(model), copies, rng)
    with pytest.raises(pz.PymcZError, match="no finite Z"):
        require_finite_mass(integrand_for(flat), copies, rng)


@pytest.mark.parametrize("seed", range(3))
def test_tempered_draws_on_one_of_many_rival_peaks_do_not_finish_the_search(seed):
    """Phases from noiseless sums of them. Every cosine is 1 at the true ones, whose basin is a sliver."""
    rng = np.random.default_rng(1)
    sums, phases = rng.integers(-1, 2, (34, 14)).astype(float), rng.uniform(1, 5, 14)
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 2 * np.pi, shape=14)
        pm.Potential("likelihood", 5 * pt.cos(sums @ x - sums @ phases).sum())
    integrand = integrand_for(model)
    found = explore(integrand, np.random.default_rng(seed), None)
    top, *seen = integrand.target.density.log_density(
        np.vstack([special.logit(phases / (2 * np.pi)), *(peak.centre for peak in found.modes.peaks)])
    )
    assert found.unfinished or max(seen) > top - 5


def test_evened_modes_keep_their_masses_and_lose_a_lone_heavy_draw():
    peak, labels = Component(1.0, 5.0, np.zeros(1), np.ones(1)), np.repeat([0, 1, 2], 100)
    log_weights = np.where(labels == 2, -np.inf, 0.0)
    log_weights[0] = math.log(901)
    evened = Modes([peak] * 3, np.ones(3, int), np.zeros((300, 1)), labels, log_weights).evened()
    np.testing.assert_allclose(np.exp(evened.log_weights), np.repeat([10, 1, 0], 100))


def test_an_interval_among_many_is_found_by_trying_them_all():
    model, truth = build(partial(models.outbreak, days=150, length=2, peak=18.0))
    assert_right(pz.estimate_z(model, **QUIET), truth)


@pytest.mark.slow
def test_one_good_value_on_level_ground_is_found():
    with pm.Model() as model:
        first, second = (pm.DiscreteUniform(name, 0, 499) for name in "ab")
        pm.Normal("y", pm.Normal("m") + 9 * (pt.eq(first, 123) & pt.eq(second, 45)), observed=9.0)
    each = stats.norm.logpdf([9, 0], 0, math.sqrt(2)) + np.log([500**2 - 1, 1]) - 2 * math.log(500)
    assert_right(pz.estimate_z(model, **QUIET), special.logsumexp(each))


@pytest.mark.slow
def test_a_frequency_among_thousands_of_peaks_is_found():
    model, truth = build(models.frequency)
    assert_right(pz.estimate_z(model, **QUIET), truth)


def test_a_broad_peak_does_not_end_the_search_for_a_narrow_one():
    rng = np.random.default_rng(0)
    time = rng.uniform(0, 1000, 40)
    y = np.sin(2 * np.pi * time / 300) + 1.5 * np.sin(2 * np.pi * time / 1.37)
    with pm.Model() as model:
        pm.Normal("y", pt.sin(2 * np.pi * time / pm.Uniform("period", 1, 500)), 0.5, observed=y)
    found = explore(integrand_for(model), rng)
    heaviest = found.modes.peaks[found.modes.log_masses.argmax()]
    assert 1 + 499 * special.expit(heaviest.centre) == pytest.approx(1.37, abs=1e-3)


@cache
def unfinished_search(method):
    """The result on a model with countless peaks, and the problems that it warned of."""
    options = (
        {"idata": unfinished_search("importance")[0].idata}
        if method == "bridge"
        else {"max_evaluations": 10**6}
    )
    with pytest.MonkeyPatch.context() as patch, flagged("unfinished_search") as problems:
        patch.setattr(rugged, "_MOST_SCANNED", 1)
        return getattr(pz, method)(countless_peaks(), **QUIET, **options), problems


@cache
def countless_peaks():
    time, y = np.random.default_rng(0).uniform(0, 100, 20), np.random.default_rng(1).normal(size=20)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 0.3) * pt.sin(pm.Uniform("w", 0, 1e5) * time), observed=y)
    return model


@pytest.mark.parametrize("method", [pytest.param("ais", marks=pytest.mark.slow), "importance", "bridge"])
def test_a_search_that_still_finds_new_peaks_is_flagged(method):
    assert not unfinished_search(method)[0].reliable


def test_the_wording_of_an_unfinished_search_names_the_variable():
    (problem,) = (p for p in unfinished_search("importance")[1] if p.code == "unfinished_search")
    assert "'w'" in problem.cause


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_an_interval_among_millions_is_right_or_flagged(continuous):
    model, truth = build(partial(models.outbreak, continuous=continuous))
    evidence = unwarned("estimate_z", model, max_evaluations=10**7)
    assert not evidence.reliable or abs(evidence.log_z - truth) < 4 * evidence.se


@pytest.mark.slow
def test_a_search_that_agrees_on_noise_has_not_finished():
    integrand = integrand_for(build(partial(models.outbreak, peak=3.0))[0])
    assert all(explore(integrand, np.random.default_rng(seed)).unfinished for seed in range(5))


@pytest.mark.slow
def test_the_modes_next_to_the_best_are_counted():
    model, truth = build(models.conflict)
    assert_right(pz.ais(model, **QUIET), truth)


@pytest.mark.slow
def test_a_thousand_unequal_modes_are_no_false_alarm():
    tilts = np.linspace(0.1, 1, 10)
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: (4 * (x**2 - 1) ** 2 + tilts * x).sum(), shape=10)
    truth = sum(log_integral(lambda x, tilt=tilt: -4 * (x**2 - 1) ** 2 - tilt * x, (-3, 3)) for tilt in tilts)
    assert_right(pz.ais(model, **QUIET), truth)


def test_a_search_of_mixture_priors_ends():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 10))
    with pm.Model() as model:
        b = pm.NormalMixture("b", [0.5, 0.5], [0, 0], [0.05, 2], shape=10)
        pm.Normal("y", x @ b, observed=x @ rng.normal(0, 0.5, 10) + rng.normal(size=40))
    assert not explore(integrand_for(model), rng).unfinished


def test_a_walk_leaves_half_of_a_thin_ridge_and_keeps_the_density():
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: x[0] ** 2 / 2 + (x[1] - x[0] ** 2) ** 2 / 2e-4, shape=2)
    rng, target = np.random.default_rng(0), integrand_for(model).target
    along = np.abs(rng.normal(size=512))
    x = far_walk(target, [], np.column_stack([along, along**2 + rng.normal(0, 0.01, 512)]), 1e7, rng)
    assert abs(np.mean(x[:, 0] < 0) - 0.5) < 4 * 0.5 / math.sqrt(512)
    assert stats.kstest((x[:, 1] - x[:, 0] ** 2) / 0.01, "norm").pvalue > 1e-4


def test_a_walk_keeps_the_shares_of_modes_that_no_peak_stands_for():
    def energy(x):
        return -pt.logaddexp(math.log(0.8) - x**2 / 2, math.log(0.2 / 0.5) - (x - 30) ** 2 / 0.5).sum()

    with pm.Model() as model:
        pz.Energy("x", energy=energy, shape=4)
    rng, target = np.random.default_rng(0), integrand_for(model).target
    peaks = [
        Component(1.0, 10.0, np.full(4, at), np.full(4, width)) for at, width in [(0.0, 1.0), (30.0, 0.5)]
    ]
    x = rng.normal(size=(2048, 4))
    for _ in range(3):
        x = far_walk(target, peaks, x, 1e4, rng)
    assert abs(np.mean(x > 15) - 0.2) < 4 * math.sqrt(0.2 * 0.8 / x.size)


@pytest.mark.parametrize(
    ("method", "t"),
    [
        ("importance", 300),
        *(pytest.param("ais", t, marks=pytest.mark.slow) for t in (300, 3162)),
    ],
)
def test_a_long_ridge_is_right_or_flagged(method, t):
    model, truth = build(partial(models.vast_t, t))
    evidence = unwarned(method, model, **({"max_evaluations": 10**6} if method == "importance" else {}))
    assert not evidence.reliable or abs(evidence.log_z - truth) < 4 * evidence.se + 1e-6


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dim", "slope"), [(3, 0.0), (10, 0.0), (3, 1.0)])
def test_a_quadratic_with_a_flat_direction_is_refused(dim, slope, seed):
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: (x**2).sum() / 2 - x[0] * x[1] + slope * x[0], shape=dim)
    with pytest.raises(pz.PymcZError, match="no finite Z"):
        pz.estimate_z(model, random_seed=seed, progressbar=False)


def test_a_quadratic_that_is_nearly_flat_is_not():
    with pm.Model() as model:
        pz.Energy("x", energy=lambda x: (x**2).sum() / 2 - 0.999999 * x[0] * x[1], shape=3)
    assert_right(pz.estimate_z(model, **QUIET), 1.5 * math.log(2 * math.pi) - math.log(1 - 0.999999**2) / 2)
