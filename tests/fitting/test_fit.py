"""Estimates and their errors, against closed forms."""

import fit_coverage
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import METHODS, assert_within, fit, linear_model, normal_model, regression_model
from scipy import special, stats

import pymc_z as pz

Y = np.random.default_rng(0).normal(3, 2, 500)
CENTRED = Y - Y.mean()


@pytest.fixture(scope="module")
def normal():
    return normal_model(Y)


@pytest.fixture(scope="module")
def exact(normal):
    return fit("mle", normal)


@pytest.mark.parametrize("method", ["score_matching", "sliced_score_matching", "mle"])
def test_on_a_normal_the_estimates_and_errors_are_those_of_maximum_likelihood(normal, method):
    result = fit(method, normal)
    assert (result.method, result.converged, result.problems, result.log_z) == (method, True, (), None)
    assert [result.params["mean"], result.params["sd"]] == pytest.approx([Y.mean(), Y.std()], rel=1e-6)
    expected = np.array([Y.std(), (CENTRED**2).std() / (2 * Y.std())]) / np.sqrt(Y.size - 2)
    assert [result.se["mean"], result.se["sd"]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", ["denoising_score_matching", "nce", "cd", "pcd"])
def test_the_random_methods_land_beside_maximum_likelihood(normal, exact, method):
    result = fit(method, normal)
    for name in result.params:
        assert_within(exact, name, result.params[name], 1)
        # An efficiency of at least a half, and no better than the bound, to within the errors' own error.
        assert 0.85 < result.se[name] / exact.se[name] < np.sqrt(2)


def test_nce_recovers_log_z(normal):
    result = fit("nce", normal)
    assert abs(result.log_z - np.log(2 * np.sqrt(2 * np.pi))) < 4 * result.log_z_se
    assert result.log_z_se == pytest.approx(result.se["sd"] / result.params["sd"], rel=0.1)


@pytest.mark.parametrize(
    ("noise", "ratio"),
    [(stats.norm(2, 4), 0.5), (pm.Normal.dist(2, 4), 7.5), (stats.Normal(mu=2, sigma=4), 1)],
    ids=["frozen SciPy", "PyMC", "new SciPy"],
)
def test_nce_with_given_noise_and_any_ratio(normal, exact, noise, ratio):
    result = fit(pz.NCE(noise=noise, noise_ratio=ratio), normal)
    assert_within(result, "mean", 3, 4)
    assert_within(result, "sd", 2, 4)
    assert abs(result.log_z - np.log(2 * np.sqrt(2 * np.pi))) < 4 * result.log_z_se
    assert result.se["mean"] > exact.se["mean"]


@pytest.mark.parametrize("sigma", [1.5, [0.5, 1, 3]], ids=["one level", "a ladder"])
def test_denoising_fits_the_blurred_density(normal, sigma):
    squares = np.square(sigma)
    result = fit(pz.DenoisingScoreMatching(sigma=sigma), normal)
    assert_within(result, "sd", np.sqrt(Y.var() + np.sum(squares**2) / np.sum(squares)), 1)


@pytest.mark.parametrize("method", ["score_matching", "nce"])
def test_adam_ends_where_scipy_does(normal, method):
    result = fit(method, normal, optimizer="adam", batch_size=100)
    assert result.converged
    assert_within(result, "mean", Y.mean(), 1)
    assert_within(result, "sd", Y.std(), 1)


@pytest.mark.parametrize("method", ["nce", pytest.param("pcd", marks=pytest.mark.slow)])
def test_a_seed_gives_the_same_fit_on_any_number_of_cores(normal, method):
    one, two = (fit(method, normal, cores=cores) for cores in (1, 2))
    assert (one.params, one.se) == (two.params, two.se)


def test_a_prior_is_a_penalty_with_no_jacobian():
    with pm.Model():
        precision = pm.Gamma("precision", 30, 10)
        pz.Energy("x", precision, energy=lambda x, p: p * x**2 / 2, observed=CENTRED)
        mode = (29 + Y.size / 2) / (10 + np.sum(CENTRED**2) / 2)
        assert fit("mle").params["precision"] == pytest.approx(mode, rel=1e-6)


@pytest.mark.parametrize("method", ["score_matching", "nce", "mle"])
def test_rescaling_a_feature_only_rescales_its_coefficient(method):
    with pm.Model():
        theta, scale = pm.Flat("theta", shape=2), pm.Data("scale", 1.0)
        pz.Energy("x", energy=lambda x: theta[0] * x + theta[1] * scale * x**2, observed=Y)
        plain = fit(method)
        pm.set_data({"scale": 1e6})
        scaled = fit(method)
    np.testing.assert_allclose(scaled.params["theta"] * [1, 1e6], plain.params["theta"], rtol=1e-5)
    np.testing.assert_allclose(scaled.se["theta"] * [1, 1e6], plain.se["theta"], rtol=1e-3)


SUPPORTS = {
    "positive": ("positive", stats.expon(scale=1 / 3), lambda x: [-x], [3]),
    "interval": ((1, 5), stats.beta(1.5, 1, 1, 4), lambda x: [pt.log(x - 1), pt.log(5 - x)], [0.5, 0]),
    "circle": ("circle", stats.vonmises(2, np.pi), lambda a: [pt.cos(a), pt.sin(a)], [-2, 0]),
}


@pytest.fixture(scope="module", params=SUPPORTS)
def bounded(request):
    support, truth, features, theta = SUPPORTS[request.param]
    return linear_model(features, len(theta), truth.rvs(2000, random_state=0), support=support), theta


@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=[pytest.mark.slow] * (m[:2] in ("sl", "cd", "pc"))) for m in METHODS]
)
def test_on_bounded_and_circular_supports(bounded, method):
    result = fit(method, bounded[0])
    assert_within(result, "theta", bounded[1], 4)
    assert np.all(result.se["theta"] < 0.15)


@pytest.fixture(scope="module")
def precision_matrix():
    rng = np.random.default_rng(0)
    data, pairs = rng.normal(size=(1000, 4)) @ (np.eye(4) + 0.4 * np.eye(4, k=1)), np.triu_indices(4)
    model = linear_model(lambda x: [-x[i] * x[j] for i, j in zip(*pairs, strict=True)], 10, data)
    return model, (np.linalg.inv(data.T @ data / len(data)) * (1 - np.eye(4) / 2))[pairs]


def test_score_matching_gives_the_sample_precision_matrix(precision_matrix):
    model, expected = precision_matrix
    np.testing.assert_allclose(fit("score_matching", model).params["theta"], expected, atol=1e-6)


@pytest.mark.parametrize("method", ["sliced_score_matching", "nce", "pcd", "mle"])
def test_beyond_two_dimensions(precision_matrix, method):
    model, expected = precision_matrix
    result = fit(method, model)
    assert_within(result, "theta", expected, 1)
    assert np.all(result.se["theta"] < 0.1)


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    covariates = np.column_stack([np.ones(400), rng.normal(size=400)])
    y = covariates @ [1, -2] + rng.normal(0, 0.5, 400)
    slope = np.linalg.lstsq(covariates, y)[0]
    return regression_model(covariates, y), covariates, slope, y - covariates @ slope


@pytest.mark.parametrize("method", ["score_matching", "mle"])
def test_parameters_that_vary_by_row_give_least_squares_and_whites_errors(regression, method):
    model, covariates, slope, residuals = regression
    result = fit(method, model)
    np.testing.assert_allclose(result.params["slope"], slope, rtol=1e-6)
    assert result.params["sd"] == pytest.approx(residuals.std(), rel=1e-6)
    white = np.linalg.norm(np.linalg.pinv(covariates) * residuals, axis=1) * np.sqrt(400 / 397)
    np.testing.assert_allclose(result.se["slope"], white, rtol=1e-3)


@pytest.mark.parametrize("method", ["nce", pytest.param("pcd", marks=pytest.mark.slow)])
def test_random_methods_with_a_z_for_each_row(regression, method):
    result = fit(method, regression[0])
    assert_within(result, "slope", regression[2], 1)
    assert result.log_z is None


def test_the_log_likelihood_of_rows_with_new_covariates(regression):
    model, _, slope, residuals = regression
    new, y = np.array([[1, 0.3], [1, -1], [1, 2]]), [0.0, 3.5, -3.0]
    fitted = fit("mle", model)
    result = fitted.log_likelihood(y, given={"covariates": new})
    np.testing.assert_allclose(
        result.pointwise, stats.norm(new @ slope, residuals.std()).logpdf(y), atol=1e-5
    )
    with pytest.raises(pz.PymcZError, match="400 rows where the data have 3"):
        fitted.log_likelihood(y, given={})
    with pytest.raises(pz.PymcZError, match="Pass their own covariates"):
        fitted.log_likelihood(residuals)


def test_the_log_likelihood_on_a_bounded_support():
    data = np.random.default_rng(0).gamma(3, 2, 300)
    result = fit("mle", linear_model(lambda x: [pt.log(x), -x], 2, data, support="positive"))
    power, rate = result.params["theta"]
    assert special.digamma(power + 1) - np.log(rate) == pytest.approx(np.log(data).mean(), rel=1e-6)
    held_out = result.log_likelihood([1, 5, 20], progressbar=False)
    np.testing.assert_allclose(held_out.pointwise, stats.gamma(power + 1, scale=1 / rate).logpdf([1, 5, 20]))
    assert held_out.reliable


def test_the_log_likelihood_carries_the_error_of_z(precision_matrix):
    result = fit("score_matching", precision_matrix[0])
    upper = np.zeros((4, 4))
    upper[np.triu_indices(4)] = result.params["theta"]
    rows = np.random.default_rng(1).normal(size=(20, 4))
    held_out = result.log_likelihood(rows, random_seed=1, progressbar=False)
    expected = stats.multivariate_normal(cov=np.linalg.inv(upper + upper.T)).logpdf(rows).mean()
    assert 0 < abs(held_out.value - expected) < 4 * held_out.se < 0.1


def test_the_fitted_model_can_be_sampled(exact):
    idata = pz.sample_chains(1, chains=4000, model=exact.model, random_seed=1, progressbar=False)
    assert (
        stats.kstest(idata.posterior["x"].to_numpy().ravel(), stats.norm(Y.mean(), Y.std()).cdf).pvalue > 1e-4
    )


def test_constrained_parameters_keep_their_constraints():
    rng = np.random.default_rng(0)
    data = rng.normal(rng.choice([-1.0, 2.0], 1000, p=[0.3, 0.7]))
    with pm.Model():
        weights = pm.Dirichlet("weights", np.ones(2))
        pz.Energy(
            "x", energy=lambda x: -pt.logsumexp(pt.log(weights) - (x - [-1, 2]) ** 2 / 2), observed=data
        )
        result = fit("mle")
    assert result.params["weights"].sum() == pytest.approx(1)
    assert result.se["weights"][0] == pytest.approx(result.se["weights"][1])
    assert_within(result, "weights", [0.3, 0.7], 4)


@pytest.mark.slow
def test_an_energy_outside_the_fast_compiler():
    with pm.Model():
        width = pm.HalfFlat("width")
        pz.Energy(
            "x", width, energy=lambda x, w: pt.sort(pt.stack([x**2, 0 * x]))[1] / w**2 / 2, observed=CENTRED
        )
        assert fit("mle").params["width"] == pytest.approx(Y.std(), rel=1e-5)


@pytest.mark.slow
def test_a_network_learns_a_ring_and_pays_for_no_errors():
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 3000), rng.normal(1, 0.15, 3000)
    data = (radius * [np.cos(angle), np.sin(angle)]).T
    with pm.Model():
        w, b, v = (pm.Normal(name, 0, 3, shape=s) for name, s in {"w": (2, 32), "b": 32, "v": 32}.items())
        pz.Energy("x", energy=lambda x: pt.tanh(x @ w + b) @ v + x @ x, observed=data[:2000])
        result = fit("nce")
    assert "_errors" not in vars(result)
    truth = stats.norm(1, 0.15).logpdf(radius) - np.log(2 * np.pi * radius)
    shortfall = truth[2000:] - result.log_likelihood(data[2000:], progressbar=False).pointwise
    # Fitting k parameters to n rows costs about k / 2n in each new row.
    assert shortfall.mean() < 128 / 4000 + 4 * stats.sem(shortfall)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["score_matching", "nce"])
@pytest.mark.parametrize("family", ["quartic", "gamma"])
def test_intervals_cover_the_truth(family, method):
    assert 0.91 <= np.mean(fit_coverage.measure(family, method, 200)["z"].abs() < 1.96) <= 0.98
