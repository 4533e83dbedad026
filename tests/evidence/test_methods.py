"""Importance sampling, quadrature, users' references, and what every method shares."""

import dataclasses
import math

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.evidence.driver import OWN_REFERENCE

QUIET = {"random_seed": 1, "progressbar": False}
Y = np.array([0.3, -1.2, 0.8, 2.0])

with pm.Model() as WELL:
    pz.Energy("x", energy=lambda x: (x**2 - 1) ** 2)
WELL_LOG_Z = math.log(math.pi / 2 * math.exp(-0.5) * (special.iv(-0.25, 0.5) + special.iv(0.25, 0.5)))

with pm.Model() as CONJUGATE:
    tau = pm.Gamma("tau", 3, 2)
    pm.Normal("y", pm.Normal("mu", 0, tau=tau), tau=tau, observed=Y)
CONJUGATE_LOG_Z = stats.multivariate_t.logpdf(Y, shape=2 / 3 * (np.eye(4) + 1), df=6)

with pm.Model(coords={"site": list("abcd")}) as SITES:
    effect = pm.Normal("effect", dims="site")
    pm.Deterministic("twice", 2 * effect, dims="site")
    pm.Normal("y", effect, observed=Y, dims="site")
SITES_LOG_Z = stats.norm.logpdf(Y, 0, math.sqrt(2)).sum()


def assert_right(evidence, truth, se=0.03):
    assert evidence.reliable
    assert evidence.se < se
    assert abs(evidence.log_z - truth) < 4 * evidence.se


def energy(function, **options):
    with pm.Model() as model:
        pz.Energy("x", energy=function, **options)
    return model


def test_importance_sampling_with_a_fitted_reference():
    evidence = pz.importance(SITES, **QUIET)
    assert_right(evidence, SITES_LOG_Z)
    assert evidence.method == "importance"


def test_the_error_of_importance_sampling_is_the_theoretical_one():
    evidence = pz.importance(SITES, reference=stats.norm(Y / 2, 1), **QUIET)
    assert_right(evidence, SITES_LOG_Z)
    count = evidence.idata["weights"].sizes["particle"]
    second, third, fourth = ((2 ** (k / 2) / math.sqrt(k + 1)) ** 4 for k in (2, 3, 4))
    variance, spread = second - 1, fourth - 4 * second * third + 4 * second**3 - second**2
    assert abs(count / evidence.ess - 1 - variance) < 4 * math.sqrt(spread / count)
    assert evidence.se_parts["sampling"] ** 2 * (count - 1) == pytest.approx(count / evidence.ess - 1)
    # The rest of the error stands for mass that the draws may not have reached.
    assert evidence.se**2 * (count - 1) >= (count / evidence.ess - 1) * (1 - 1e-9)
    assert evidence.pareto_k < 0.5


def test_a_reference_that_is_too_narrow_is_flagged():
    with flagged("heavy_tail", "low_ess", "missed_mass"):
        evidence = pz.importance(SITES, reference=stats.norm(Y / 2, 0.2), target_se=0.1, **QUIET)
    assert not evidence.reliable
    assert evidence.pareto_k > 0.5
    assert all(problem.remedy.startswith(OWN_REFERENCE) for problem in evidence.problems)


@pytest.mark.parametrize("method", [pz.importance, pz.ais])
def test_a_reference_that_leaves_out_half_the_support_is_flagged(method):
    with flagged("missed_mass"):
        method(WELL, reference=stats.expon(), **QUIET)


REFERENCES = {
    "SciPy": (WELL, stats.t(4), WELL_LOG_Z),
    "PyMC": (WELL, pm.StudentT.dist(4), WELL_LOG_Z),
    "SciPy, multivariate": (SITES, stats.multivariate_t(Y / 2, df=5), SITES_LOG_Z),
    "PyMC, a mixture": (WELL, pm.NormalMixture.dist([0.5, 0.5], [-1, 1], 1), WELL_LOG_Z),
    "PyMC, multivariate": (SITES, pm.MvNormal.dist(Y / 2, np.eye(4)), SITES_LOG_Z),
    "PyMC, for each element": (SITES, pm.Normal.dist(Y / 2, 1), SITES_LOG_Z),
    "dict": (CONJUGATE, {"mu": stats.t(3), "tau": pm.Exponential.dist(1)}, CONJUGATE_LOG_Z),
    "wider than the support": (CONJUGATE, stats.multivariate_t([1, 0.4], df=3), CONJUGATE_LOG_Z),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, pz.importance) for name in REFERENCES),
        *(
            pytest.param(name, pz.ais, marks=[] if "SciPy" in name else pytest.mark.slow)
            for name in REFERENCES
        ),
    ],
)
def test_a_reference_of_the_users(name, method):
    model, reference, truth = REFERENCES[name]
    assert_right(method(model, reference=reference, **QUIET), truth)


def test_a_reference_on_a_simplex_and_on_integers():
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[2, 3, 5])
        pm.Binomial("seen", pm.Poisson("n", 3, initval=5), 0.5, observed=1)
    truth = stats.poisson.logpmf(1, 1.5) - math.log(66)
    for p, n in [
        (pm.Dirichlet.dist([2.0, 2, 3]), stats.poisson(3)),
        (stats.dirichlet([2, 2, 3]), pm.Poisson.dist(3)),
    ]:
        assert_right(pz.importance(model, reference={"p": p, "n": n}, **QUIET), truth)


def test_a_reference_for_an_angle_may_overshoot_the_circle():
    model = energy(pm.math.cos, support="circle")
    for reference in (stats.norm(0, 4), stats.vonmises(0.5, loc=3), stats.uniform(-math.pi, 2 * math.pi)):
        assert_right(
            pz.importance(model, reference=reference, **QUIET), math.log(2 * math.pi * special.i0(1))
        )


@pytest.mark.parametrize(
    ("model", "reference", "cause"),
    [
        (WELL, "normal", "frozen SciPy distribution"),
        (WELL, stats.poisson(2), "must be continuous"),
        (WELL, stats.multivariate_normal(np.zeros(2)), "shape"),
        (WELL, pm.Flat.dist(), "'x'"),
        (WELL, stats.norm(np.zeros(3)), "shape"),
        (WELL, pm.Normal.dist(np.zeros(3)), "shape"),
        (WELL, pm.Censored.dist(pm.Normal.dist(), -1, 1), "normalised"),
        (WELL, pm.Normal.dist(pm.Normal.dist()), "random"),
        (SITES, pm.CAR.dist(np.zeros(4), 1 - np.eye(4), 0.5, 1.0), "normalised"),
        (CONJUGATE, {"mu": stats.norm()}, "exactly the keys 'tau', 'mu'"),
        (CONJUGATE, {"mu": stats.norm(), "tau": stats.uniform(-2, 1)}, "outside the model's support"),
    ],
)
def test_a_reference_that_cannot_be_used_is_refused(model, reference, cause):
    with pytest.raises(pz.PymcZError, match=cause):
        pz.importance(model, reference=reference, **QUIET)


def banana(x):
    return x[0] ** 2 / 8 + (x[1] - x[0] ** 2) ** 2 / 2


def spike_and_slab(x):
    return -pm.math.logaddexp(-(x**2) / 2, -(((x - 2) / 0.01) ** 2) / 2 + math.log(100))


INTEGRALS = {
    "double well": (lambda: WELL, WELL_LOG_Z),
    "conjugate": (lambda: CONJUGATE, CONJUGATE_LOG_Z),
    "Cauchy": (lambda: energy(lambda x: pm.math.log(1 + x**2)), math.log(math.pi)),
    "kink": (lambda: energy(lambda x: abs(x - 1000) * 50), math.log(2 / 50)),
    "pole": (lambda: energy(lambda x: x + pm.math.log(x) / 2, support="positive"), math.log(math.pi) / 2),
    "spike": (lambda: energy(spike_and_slab), math.log(2 * math.sqrt(2 * math.pi))),
    "banana": (lambda: energy(banana, shape=2), math.log(4 * math.pi)),
}


@pytest.mark.parametrize("name", INTEGRALS)
def test_quadrature(name):
    model, truth = INTEGRALS[name]
    evidence = pz.exact(model(), progressbar=False)
    assert_right(evidence, truth, se=1e-4)
    assert evidence.method == "exact"


def test_quadrature_refuses_more_dimensions_and_integers():
    with pytest.raises(pz.PymcZError, match=r"this model has 4\. Use pz\.ais"):
        pz.exact(SITES, progressbar=False)
    with pm.Model():
        pm.Poisson("n", 3)
        with pytest.raises(pz.PymcZError, match="'n' is discrete"):
            pz.exact(progressbar=False)


def test_the_front_door_chooses_by_dimension_and_uses_the_model_in_context():
    with WELL:
        assert pz.estimate_z(**QUIET).method == "exact"
    with SITES:
        assert pz.estimate_z(**QUIET).method == "ais"


@pytest.fixture(scope="module")
def trace():
    return pz.sample_chains(1000, chains=4, model=SITES, **QUIET)


@pytest.mark.parametrize("with_trace", [False, True])
def test_bounds_bracket_the_truth(with_trace, trace):
    lower, upper = pz.ais(SITES, idata=trace if with_trace else None, **QUIET).bounds
    assert lower < SITES_LOG_Z < upper < lower + 0.5


def test_bounds_carry_the_correction():
    with pm.Model():
        pm.Normal("x", shape=3, transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1])
        lower, upper = pz.ais(**QUIET).bounds
    assert lower < 0 < upper < lower + 0.5


@pytest.mark.parametrize("method", ["ais", "importance", "bridge", "exact"])
def test_a_seed_gives_one_result_on_any_number_of_cores(method, trace):
    model, options = CONJUGATE if method == "exact" else SITES, {"idata": trace} if method == "bridge" else {}
    one, two = (getattr(pz, method)(model, cores=cores, **options, **QUIET) for cores in (1, 2))
    assert (one.log_z, one.se) == (two.log_z, two.se)


@pytest.mark.parametrize("method", [pz.ais, pz.importance])
def test_the_posterior_draws_are_right_and_arviz_reads_them(method):
    evidence = method(SITES, **QUIET)
    posterior = evidence.idata["posterior"]
    assert list(az.summary(evidence.idata, var_names="effect").index) == [
        f"effect[{site}]" for site in "abcd"
    ]
    np.testing.assert_allclose(posterior["twice"], 2 * posterior["effect"])
    z = (posterior["effect"].to_numpy() - Y / 2) / math.sqrt(0.5)
    inverse_size = 1 / evidence.ess + 1 / z[..., 0].size
    assert np.abs(z.mean(axis=(0, 1))).max() < 4 * math.sqrt(inverse_size)
    assert np.abs(np.mean(z**2, axis=(0, 1)) - 1).max() < 4 * math.sqrt(2 * inverse_size)


def test_quadrature_makes_posterior_draws_too():
    x = pz.exact(WELL, progressbar=False).idata["posterior"]["x"].to_numpy()
    share = integrate.quad(lambda x: math.exp(-((x**2 - 1) ** 2) - WELL_LOG_Z), -0.5, 0.5)[0]
    assert abs(np.mean(np.abs(x) < 0.5) - share) < 4 * math.sqrt(2 * share * (1 - share) / x.size)


def test_new_data_give_a_new_answer_and_leave_the_old_result_alone():
    with pm.Model():
        pm.Normal("y", pm.Normal("m"), observed=pm.Data("values", [1.0]))
        first = pz.estimate_z(**QUIET)
        pm.set_data({"values": Y})
        assert_right(pz.estimate_z(**QUIET), stats.multivariate_normal.logpdf(Y, cov=np.eye(4) + 1))
    assert_right(first, stats.norm.logpdf(1, 0, math.sqrt(2)))
    assert first.idata["observed_data"]["y"].to_numpy().tolist() == [1.0]
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.log_z = 0.0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target_se", 0),
        ("target_se", "small"),
        ("max_evaluations", -1),
        ("cores", 0),
        ("allow_improper", "x"),
        ("random_seed", "seed"),
    ],
)
@pytest.mark.parametrize("method", [pz.estimate_z, pz.ais, pz.importance])
def test_a_bad_argument_is_named(method, name, value):
    with pytest.raises(pz.PymcZError, match=name):
        method(WELL, **{**QUIET, name: value})


def test_a_missing_model_and_a_trace_in_its_place_are_explained(trace):
    with pytest.raises(pz.PymcZError, match="No model was given"):
        pz.estimate_z()
    with pytest.raises(pz.PymcZError, match="Pass a trace as idata="):
        pz.estimate_z(trace)
    with pytest.raises(pz.PymcZError, match="proposal must be one of"):
        pz.bridge(SITES, idata=trace, proposal="warp2")
