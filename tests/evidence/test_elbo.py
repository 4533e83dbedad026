"""The ELBO against closed forms, and approximations from pm.fit as references."""

import dataclasses
import math
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc import variational as vi
from scipy import integrate, special, stats
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.errors import InputError

QUIET = {"random_seed": 1, "progressbar": False}
rng = np.random.default_rng(0)
X = rng.normal(size=(20, 3)) + rng.normal(size=(20, 1))
Y = X @ [1.0, -1.0, 0.5] + rng.normal(size=20)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(3) / 4)
MEAN = COVARIANCE @ X.T @ Y
LOG_Z = stats.multivariate_normal(np.zeros(20), 4 * X @ X.T + np.eye(20)).logpdf(Y)
WIDTHS = np.array([0.2, 0.15, 0.25])


def regression(x=X, y=Y, **options):
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 2), pm.Normal("b", 0, 2, shape=2)
        pm.Normal("y", x[:, 0] * a + x[:, 1:] @ b, observed=y, **options)
    return model


MODEL = regression()
with pm.Model() as WELL:
    pz.Energy("x", energy=lambda x: (x**2 - 1) ** 2)


def closed_form(mean, covariance):
    """The rate and the distortion of a normal in the regression."""
    rate = (np.trace(covariance) + mean @ mean) / 8 - 1.5 - np.linalg.slogdet(covariance / 4)[1] / 2
    squares = np.sum((Y - X @ mean) ** 2) + np.trace(X @ covariance @ X.T)
    return rate, squares / 2 + 10 * math.log(2 * math.pi)


def assert_near(value, se, truth, most=0.1):
    assert se < most
    assert abs(value - truth) <= 4 * se + 1e-5


def assert_parts(bound, rate, distortion, most=0.1):
    assert bound.reliable
    assert_near(bound.rate, bound.rate_se, rate, most)
    assert_near(bound.distortion, bound.distortion_se, distortion, most)
    assert_near(bound.value, bound.se, -rate - distortion, most)


def unsoftened(sigma):
    return np.log(np.expm1(sigma))


def set_to(group, mean, factor):
    """Give a PyMC group these standard deviations, or this Cholesky factor."""
    factor = np.array(factor, float)
    group.shared_params["mu"].set_value(np.array(mean, float))
    if factor.ndim == 1:
        group.shared_params["rho"].set_value(unsoftened(factor))
    else:
        np.fill_diagonal(factor, unsoftened(np.diag(factor)))
        group.shared_params["L_tril"].set_value(factor[np.tril_indices(len(factor))])


def approximation(model, mean, factor):
    approx = (vi.MeanField if np.ndim(factor) == 1 else vi.FullRank)(model=model)
    set_to(approx.groups[0], mean, factor)
    return approx


@pytest.fixture(scope="module")
def mean_field():
    return approximation(MODEL, MEAN + 0.1, WIDTHS)


def test_a_reference_has_the_rate_distortion_and_gap_of_the_closed_form():
    reference = stats.multivariate_normal(MEAN + 0.1, 1.5 * COVARIANCE)
    bound = pz.elbo(MODEL, reference=reference, evidence=pz.estimate_z(MODEL, **QUIET), **QUIET)
    rate, distortion = closed_form(MEAN + 0.1, 1.5 * COVARIANCE)
    assert_parts(bound, rate, distortion)
    assert_near(bound.gap, bound.gap_se, LOG_Z + rate + distortion)
    assert not bound.notes


def test_the_errors_are_calibrated(mean_field):
    truth = -sum(closed_form(MEAN + 0.1, np.diag(WIDTHS**2)))
    bounds = [pz.elbo(mean_field, draws=1024, random_seed=seed, progressbar=False) for seed in range(30)]
    squares = sum(((bound.value - truth) / bound.se) ** 2 for bound in bounds)
    assert stats.chi2(30).ppf(1e-4) < squares < stats.chi2(30).isf(1e-4)


def test_the_tightened_bound_is_that_of_a_plain_simulation():
    q, posterior = (stats.multivariate_normal(MEAN, factor * COVARIANCE) for factor in (4, 1))
    bound = pz.elbo(MODEL, reference=q, **QUIET)
    assert list(bound.tightened.index) == [2**power for power in range(9)]
    assert tuple(bound.tightened.loc[1]) == pytest.approx((bound.value, bound.se))
    x = q.rvs(2**18, random_state=0)
    for k, (value, se) in bound.tightened.iterrows():
        means = special.logsumexp((posterior.logpdf(x) - q.logpdf(x)).reshape(-1, k), axis=1, b=1 / k)
        assert_near(value, math.hypot(se, stats.sem(means)), LOG_Z + means.mean())


def test_the_default_normal_closes_the_gap_of_a_normal_posterior():
    assert_parts(pz.elbo(MODEL, **QUIET), *closed_form(MEAN, COVARIANCE))


def test_a_bare_energy_has_a_bound_and_no_rate():
    bound = pz.elbo(WELL, reference=stats.norm(), **QUIET)
    assert_near(bound.value, bound.se, stats.norm().entropy() - 2, 0.2)
    assert (bound.rate, bound.rate_se, bound.distortion, bound.distortion_se, bound.gap) == (None,) * 5
    variance = (2 + math.sqrt(10)) / 6  # of the best normal centred between the wells
    best = stats.norm(0, variance**0.5).entropy() - (3 * variance**2 - 2 * variance + 1)
    fitted = pz.elbo(WELL, **QUIET)
    assert best - 4 * fitted.se < fitted.value < 0.68


def test_a_quartic_well_is_not_mistaken_for_a_heavy_tail():
    assert all(pz.elbo(WELL, random_seed=seed, progressbar=False).reliable for seed in range(5))


def test_a_flat_prior_needs_its_flag_and_has_no_rate():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("x"), observed=1.0)
    with pytest.raises(InputError, match="improper"):
        pz.elbo(model, **QUIET)
    bound = pz.elbo(model, reference=stats.norm(1), allow_improper=True, **QUIET)
    assert bound.value == pytest.approx(0, abs=1e-9)
    assert bound.rate is None


def test_a_named_potential_moves_from_the_distortion_to_the_rate():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("positive", pt.switch(x > 0, 0, -np.inf))
        pm.Normal("y", x, observed=0.0)
    distortion = (1 + math.log(2 * math.pi)) / 2
    assert_parts(pz.elbo(model, reference=stats.halfnorm(), prior=[], **QUIET), math.log(2), distortion)
    assert_parts(pz.elbo(model, reference=stats.halfnorm(), prior=["positive"], **QUIET), 0, distortion)
    evidence = pz.exact(model, prior=["positive"])
    with flagged("disagreement") as problems:
        pz.elbo(model, reference=stats.halfnorm(), evidence=evidence, prior=[], **QUIET)
    assert [problem.value for problem in problems] == pytest.approx([math.log(2)], abs=0.01)
    with flagged("zero_density"):
        bound = pz.elbo(model, reference=stats.norm(), prior=[], **QUIET)
    assert (bound.value, bound.distortion) == (-np.inf, np.inf)
    assert "ELBO = -inf, NOT RELIABLE" in repr(bound)


def test_an_energy_under_data_is_a_prior_even_if_discrete():
    with pm.Model() as model:
        pm.Normal("y", pz.Energy("s", energy=lambda s: -s, support="binary"), observed=0.0)
    rate = stats.entropy([0.7, 0.3], special.softmax([0, 1]))
    bound = pz.elbo(model, reference=stats.bernoulli(0.3), **QUIET)
    assert_parts(bound, rate, (0.3 + math.log(2 * math.pi)) / 2)


def test_a_reference_with_too_heavy_a_tail_is_flagged():
    with flagged("heavy_tail"):
        assert not pz.elbo(WELL, reference=stats.t(4), **QUIET).reliable


@pytest.mark.parametrize(
    ("evidence", "code"),
    [
        (lambda: pz.Evidence(LOG_Z - 5, 0.01), "disagreement"),
        (lambda: pz.Evidence(LOG_Z, 0.01, problems=("<b>Lost.",)), "unspecified"),
        (lambda: pz.Evidence(LOG_Z, 0.01, reliable=False), "unspecified"),
        (lambda: pz.Evidence(LOG_Z, 0.01, problems=(pz.Problem("low_ess", "Few."),)), "low_ess"),
        (lambda: pz.importance(regression(y=Y / 2), **QUIET), "different_data"),
    ],
)
def test_an_evidence_that_does_not_fit_is_a_problem(mean_field, evidence, code):
    with flagged(code):
        bound = pz.elbo(mean_field, evidence=evidence(), **QUIET)
    assert codes(bound) == {code}
    assert "<b>" not in bound._repr_html_()


def test_thousands_of_dimensions_need_little_memory():
    y = rng.normal(size=(300, 8))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", shape=y.shape), observed=y)
    tracemalloc.start()
    try:
        bound = pz.elbo(model, reference=pm.Normal.dist(y / 2, 0.8), draws=4096, cores=1, **QUIET)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4096 * y.size * 8  # less than the draws themselves
    squares = (y**2 / 4 + 0.64) / 2
    assert_parts(bound, np.sum(squares - 0.5 - math.log(0.8)), np.sum(squares + math.log(2 * math.pi) / 2), 1)


def test_a_fit_brings_its_own_model_and_a_seed_fixes_the_result():
    approx = pm.fit(20, model=MODEL, compile_kwargs={"mode": "FAST_COMPILE"}, **QUIET)
    bound = pz.elbo(approx, cores=1, **QUIET)
    mean, rho = (approx.groups[0].shared_params[name].get_value() for name in ("mu", "rho"))
    assert_parts(bound, *closed_form(mean, np.diag(np.logaddexp(0, rho) ** 2)), most=1)
    assert pz.elbo(reference=approx, cores=2, **QUIET).value == bound.value
    assert pickle.loads(pickle.dumps(bound)).value == bound.value
    with pytest.raises(dataclasses.FrozenInstanceError):
        bound.value = 0.0


def test_groups_in_another_order_than_the_models():
    factor = np.linalg.cholesky(COVARIANCE[np.ix_([1, 2, 0], [1, 2, 0])])
    set_to(both := vi.Group([MODEL["b"], MODEL["a"]], vfam="fr", model=MODEL), MEAN[[1, 2, 0]], factor)
    assert pz.elbo(vi.Approximation([both], model=MODEL), **QUIET).value == pytest.approx(LOG_Z, abs=1e-8)
    set_to(b := vi.Group([MODEL["b"]], vfam="fr", model=MODEL), MEAN[1:], factor[:2, :2])
    set_to(a := vi.Group([MODEL["a"]], vfam="mf", model=MODEL), MEAN[:1], [0.2])
    covariance = COVARIANCE.copy()
    covariance[0, :] = covariance[:, 0] = [0.04, 0, 0]
    assert_parts(pz.elbo(vi.Approximation([b, a], model=MODEL), **QUIET), *closed_form(MEAN, covariance))


def test_an_approximation_on_minibatches_is_judged_on_all_the_rows():
    model = regression(*pm.Minibatch(X, Y, batch_size=5), total_size=20)
    assert_parts(pz.elbo(approximation(model, MEAN, WIDTHS), **QUIET), *closed_form(MEAN, np.diag(WIDTHS**2)))


def test_a_hierarchy_a_simplex_and_an_ordering_agree_with_the_density_written_out():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", 0, pm.HalfNormal("s"), shape=3), observed=[1, -2, 3])
        pm.Multinomial("n", 6, pm.Dirichlet("w", np.ones(3)), observed=[1, 2, 3])
        pm.Normal("o", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1])
    mean, sd = np.array([0.3, 0.7, -1.3, 2, -0.3, 0.1, -0.5, -0.2]), np.array([5, 8, 8, 8, 4, 4, 7, 5]) / 10
    approx, v = approximation(model, mean, sd), np.random.default_rng(0).normal(mean, sd, (100_000, 8))
    s, t, o = np.exp(v[:, :1]), v[:, 1:4], np.column_stack([v[:, 6], v[:, 6] + np.exp(v[:, 7])])
    log_w = special.log_softmax(np.column_stack([v[:, 4:6], -v[:, 4:6].sum(axis=1)]), axis=1)
    log_jacobians = [v[:, :1], v[:, 7:], log_w, np.full(s.shape, math.log(3))]
    normals = [stats.norm.logpdf(t, 0, s), stats.norm.logpdf([1, -2, 3], t), stats.norm.logpdf(o)]
    terms = [
        *log_jacobians,
        *normals,
        stats.halfnorm.logpdf(s),
        log_w * [1, 2, 3],
        -stats.norm(mean, sd).logpdf(v),
    ]
    plain = np.hstack(terms).sum(axis=1) + math.log(60 * 2 * 2)  # the multinomial, Dirichlet and ordering
    bound = pz.elbo(approx, **QUIET)
    assert_near(bound.value, math.hypot(bound.se, stats.sem(plain)), plain.mean())

    def given_scale(s):
        return stats.halfnorm.pdf(s) * stats.norm(0, math.hypot(1, s)).pdf([1, -2, 3]).prod()

    evidence = pz.ais(model, reference=approx, **QUIET)
    assert_near(evidence.log_z, evidence.se, math.log(integrate.quad(given_scale, 0, 12)[0] / 28))


@pytest.mark.parametrize("factor", [[2.5, 1.0], [[2.5, 0.0], [0.6, 0.8]]])
def test_the_approximation_of_an_angle_wraps_round_the_circle(factor):
    with pm.Model() as model:
        pm.VonMises("angle", 3.0, 0.5)
        pm.Normal("x")
    approx = approximation(model, [9.0, 0.0], factor)
    covariance = np.diag(np.square(factor)) if np.ndim(factor) == 1 else np.dot(factor, np.transpose(factor))
    angle, x = np.meshgrid(np.arange(64) / 64 * 2 * math.pi, np.arange(-7, 7, 0.1))
    normal = stats.multivariate_normal([9, 0], covariance)
    q = sum(normal.pdf(np.dstack([angle + 2 * math.pi * turn, x])) for turn in range(-5, 8))
    log_p = stats.vonmises(0.5, loc=3).logpdf(angle) + stats.norm.logpdf(x)
    assert_parts(pz.elbo(approx, **QUIET), np.sum(q * (np.log(q) - log_p)) * 0.1 * 2 * math.pi / 64, 0)


def test_an_approximation_serves_every_estimator():
    approx = approximation(MODEL, MEAN, 1.3 * np.linalg.cholesky(COVARIANCE))
    draws = stats.multivariate_normal(MEAN, COVARIANCE).rvs((4, 500), random_state=0)
    posterior = pz.results.traces.dataset({"a": draws[..., 0], "b": draws[..., 1:]}, MODEL)
    trace = pz.compat.make_trace({"posterior": posterior})
    for method in (pz.ais, pz.importance, pz.bridge, pz.estimate_z):
        evidence = method(MODEL, idata=trace, reference=approx, **QUIET)
        assert_near(evidence.log_z, evidence.se, LOG_Z)


@pytest.mark.slow
def test_an_approximation_reaches_the_workers():
    options = QUIET | {"reference": approximation(MODEL, MEAN, 1.3 * np.linalg.cholesky(COVARIANCE))}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pz.importance(MODEL, executor=pool, **options).log_z == pz.importance(MODEL, **options).log_z


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda approx: pz.elbo(vi.Empirical(size=10, model=MODEL)), "no known density"),
        (lambda approx: pz.ais(MODEL, reference=pm.SVGD(model=MODEL)), "no known density"),
        (lambda approx: pz.importance(WELL, reference=approx), "another model"),
        (lambda approx: pz.elbo(approximation(MODEL, [np.nan, 0, 0], WIDTHS)), "diverged"),
        (lambda approx: pz.elbo(approx, reference=approx), "Leave reference= out"),
        (lambda approx: pz.elbo(approx, draws=10), "draws must be"),
        (lambda approx: pz.elbo(approx, evidence=-3.0), "must be an Evidence"),
        (lambda approx: pz.elbo(), "No model"),
    ],
)
def test_bad_input_is_refused(mean_field, call, cause):
    with pytest.raises(InputError, match=cause):
        call(mean_field)


def test_missing_values_of_a_multivariate_likelihood_have_no_rate():
    with pm.Model():
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.MvNormal("y", np.zeros(2), [[1, 0.5], [0.5, 2]], observed=np.array([1, np.nan]))
        bound = pz.elbo(reference=stats.norm(0.5, 1.75**0.5), random_seed=1, progressbar=False)
        with pytest.raises(InputError, match=r"missing values 'y_unobserved'.*marginal"):
            pz.rate_distortion(progressbar=False)
    assert bound.value == pytest.approx(stats.norm.logpdf(1))
    assert (bound.rate, bound.distortion) == (None, None)
