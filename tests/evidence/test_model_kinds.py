"""log Z of many kinds of model, among them those that need the Numba fallback, against closed forms."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch import numba_funcify
from scipy import integrate, special, stats

import pymc_z as pz
from pymc_z.graph.space import Space

SIGMAS = 4.5
QUIET = {"random_seed": 0, "progressbar": False}
Y = np.array([0.3, 1.1, 1.9, 0.8, -0.4, 0.2, 1.5, 2.2])


def assert_log_z(evidence, expected):
    assert evidence.reliable
    assert evidence.se < 0.03
    assert evidence.log_z == pytest.approx(expected, abs=SIGMAS * evidence.se + 1e-6)


def log_integral(log_density, low, high):
    grid = np.linspace(low, high, 403)[1:-1]
    peak = max(map(log_density, grid))
    return peak + np.log(integrate.quad(lambda x: np.exp(log_density(x) - peak), low, high)[0])


def common_mean(y):
    """log Z of y ~ Normal(m, 1) with m ~ Normal(0, 1)."""
    return stats.multivariate_normal(cov=np.eye(len(y)) + 1).logpdf(y)


def fallback_density(model, route="Numba loop"):
    density = Space(model, integrable=True).target().density
    assert density.route == route
    return density


@pytest.mark.slow
def test_an_index_far_out_of_range_in_the_numba_loop_is_no_density():
    with pm.Model() as model:
        table = pt.sort(pm.Normal("x", shape=(2, 3)))
        pm.Potential("p", table[:, pm.Poisson("k", 1, shape=2)].sum())
    x = np.zeros((3, 8))
    x[:, -1] = np.log([2.5, 3.5, 1e12])
    assert list(np.isfinite(fallback_density(model).log_density(x))) == [True, False, False]


class BlackBox(Op):
    """A log likelihood in plain Python, with no gradient."""

    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def __init__(self, function):
        self.function = function

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(self.function(float(inputs[0])), float)


def black_box_model(function):
    with pm.Model() as model:
        pm.Potential("likelihood", BlackBox(function)(pm.Normal("m")))
    return model


def normal_likelihood(m):
    return -0.5 * ((Y - m) ** 2 + np.log(2 * np.pi)).sum()


def test_a_black_box_without_a_gradient():
    model = black_box_model(normal_likelihood)
    assert_log_z(pz.ais(model, **QUIET), common_mean(Y))
    for sampler in (pz.sample_chains, pz.MALA):
        with pytest.raises(pz.PymcZError, match=r"no gradient.*pm.Metropolis"):
            sampler(model=model)


@pytest.mark.parametrize(("error", "beyond"), [(ValueError, -np.inf), (KeyError, 1)])
def test_a_broken_black_box_gives_its_own_error(error, beyond):
    def broken(m):
        if not m < beyond:
            raise error("the user's own")
        return 0.0

    with pytest.raises(error, match="the user's own"):
        pz.ais(black_box_model(broken), **QUIET)


def test_a_black_box_that_fails_on_one_particle_spoils_no_other():
    def fragile(m):
        if m > -1:
            raise ArithmeticError
        return normal_likelihood(m)

    x = np.array([-2.0, 1.0, -3.0])
    expected = [stats.norm.logpdf(m) + normal_likelihood(m) if m < -1 else np.nan for m in x]
    np.testing.assert_allclose(fallback_density(black_box_model(fragile))(x[:, None])[0], expected)


def test_a_black_box_can_be_interrupted():
    def interrupted(m):
        if m > 5:
            raise KeyboardInterrupt
        return 0.0

    density = fallback_density(black_box_model(interrupted))
    with pytest.raises(KeyboardInterrupt):
        density(np.array([[6.0]]))


def test_an_op_that_numba_cannot_compile():
    class Refused(BlackBox):
        pass

    @numba_funcify.register(Refused)
    def refuse(op, **options):
        raise NotImplementedError

    with pm.Model() as model:
        pm.Potential("likelihood", Refused(normal_likelihood)(pm.Flat("m")))
    with pytensor.config.change_flags(cxx=""):
        values = fallback_density(model, "Python loop")(Y[:, None])[0]
    np.testing.assert_allclose(values, stats.norm.logpdf(Y, Y[:, None]).sum(axis=1))


def test_scan():
    with pm.Model() as model:
        data, start = pm.Data("data", Y), pm.Normal("start")
        decay = lambda y, level, drift: 0.8 * level + drift  # noqa: E731
        levels = pytensor.scan(decay, data, start, pm.Normal("drift"), return_updates=False)
        pm.Normal("y", levels, observed=data)
    for y in (Y, Y[:5] + 1):
        pm.set_data({"data": y}, model)
        powers = 0.8 ** np.arange(1, len(y) + 1)
        design = np.c_[powers, (1 - powers) / 0.2]
        marginal = stats.multivariate_normal(cov=np.eye(len(y)) + design @ design.T)
        assert_log_z(pz.ais(model, **QUIET), marginal.logpdf(y))
        x = np.random.default_rng(0).normal(size=(5, 2))
        density = Space(model, integrable=True).target().density
        np.testing.assert_allclose(density(x)[1], (y - x @ design.T) @ design - x)


@pytest.mark.parametrize("rows", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_gaussian_process(rows):
    t = np.linspace(0, 10, rows)
    y = np.sin(t) + np.random.default_rng(0).normal(0, 0.5, rows)
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.Gamma("length", 4, 2))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", t[:, None], y, sigma=0.5, jitter=0.0)

    def log_density(length):
        covariance = np.exp(-0.5 * ((t[:, None] - t) / length) ** 2) + 0.25 * np.eye(rows)
        return stats.gamma.logpdf(length, 4, scale=0.5) + stats.multivariate_normal.logpdf(y, cov=covariance)

    assert Space(model, integrable=True).target().density.route == "lanes"
    assert_log_z(pz.ais(model, **QUIET), log_integral(log_density, 0, 15))


def test_lkj():
    rows = Y.reshape(4, 2) - 1
    with pm.Model() as model:
        factor, _, _ = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.5))
        pm.MvNormal("y", chol=factor, observed=rows)
    # Gauss's rules: Hermite for the log of each scale, Legendre for the correlation.
    (z, z_weights), (r, r_weights) = special.roots_hermitenorm(60), special.roots_legendre(200)
    s, t, rho = np.meshgrid(np.exp(z / 2), np.exp(z / 2), r, indexing="ij")
    likelihood = 1.0
    for u, v in rows:
        likelihood *= stats.norm.pdf(u, 0, s) * stats.norm.pdf(v, rho * t * u / s, t * np.sqrt(1 - rho**2))
    z_weights, r_weights = z_weights / z_weights.sum(), r_weights * 0.75 * (1 - r**2)
    expected = np.log(np.einsum("ijk,i,j,k", likelihood, z_weights, z_weights, r_weights))
    assert_log_z(pz.estimate_z(model, **QUIET), expected)


@pytest.mark.parametrize("labels", ["summed out", pytest.param("latent", marks=pytest.mark.slow)])
def test_mixture(labels):
    y = np.array([-2.5, -1.8, 0.2, 2.0, 2.4, 3.1])
    with pm.Model() as model:
        weights, means = pm.Dirichlet("w", np.ones(2)), pm.Normal("m", 0, 3, shape=2)
        if labels == "latent":
            pm.Normal("y", means[pm.Categorical("z", weights, shape=len(y))], observed=y)
        else:
            pm.NormalMixture("y", weights, means, 1, observed=y)
    terms = []
    for z in map(np.array, np.ndindex(*[2] * len(y))):
        given = stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + 9 * (z[:, None] == z))
        terms.append(special.betaln(1 + z.sum(), 1 + len(y) - z.sum()) + given)
    assert_log_z(pz.estimate_z(model, **QUIET), special.logsumexp(terms))


def test_imputed_data():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Normal("y", pm.Normal("m"), observed=np.where(Y > 1.2, np.nan, Y))
    assert_log_z(pz.estimate_z(model, **QUIET), common_mean(Y[Y <= 1.2]))


def test_a_missing_value_does_not_restore_the_volume_that_a_likelihood_loses():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Normal("y", 0, pm.Normal("s", 0.5), observed=np.append(Y, np.nan))
    z, _ = integrate.quad(lambda s: stats.norm.pdf(s, 0.5) * stats.norm.pdf(Y, 0, s).prod() * 1e6, 0, 12)
    assert_log_z(pz.estimate_z(model, **QUIET), np.log(z / 1e6))


def custom_normal(name, mu, cov, observed):
    def logp(value, mu):
        return pm.logp(pm.MvNormal.dist(mu, cov), value)

    pm.CustomDist(name, mu, logp=logp, signature="(n)->(n)", observed=observed)


@pytest.mark.parametrize("normal", [pm.MvNormal, custom_normal])
def test_imputed_data_in_a_multivariate_likelihood(normal):
    cov = np.array([[1, 0.5], [0.5, 1]])
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        normal("y", pm.Normal("m") * np.ones(2), cov, observed=np.array([[1, np.nan], [0.3, 0.2]]))
    seen = (np.kron(np.eye(2), cov) + 1)[np.ix_([0, 2, 3], [0, 2, 3])]
    assert_log_z(pz.estimate_z(model, **QUIET), stats.multivariate_normal(cov=seen).logpdf([1, 0.3, 0.2]))


def test_missing_parts_of_a_simplex_are_refused():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Dirichlet("y", [2.0, 3, 4], observed=np.array([[0.2, np.nan, np.nan], [0.3, 0.3, 0.4]]))
    with pytest.raises(pz.PymcZError, match=r"'y_unobserved' lies on a constrained set.*Drop the rows"):
        pz.estimate_z(model, **QUIET)


def test_bambi():
    import bambi

    data = pd.DataFrame({"y": Y, "x": np.linspace(-1, 1, 8), "g": list("abcdabcd")})
    unit = bambi.Prior("Normal", mu=0, sigma=1)
    by_group = bambi.Prior("Normal", mu=0, sigma=bambi.Prior("HalfNormal", sigma=1))
    priors = {"Intercept": unit, "x": unit, "1|g": by_group, "sigma": 0.7}
    formula = bambi.Model("y ~ x + (1|g)", data, priors=priors)
    formula.build()
    x, g = data["x"].to_numpy(), np.arange(8) % 4

    def log_density(sd):
        covariance = 0.49 * np.eye(8) + 1 + np.outer(x, x) + sd**2 * (g[:, None] == g)
        return stats.halfnorm.logpdf(sd) + stats.multivariate_normal.logpdf(Y, cov=covariance)

    assert_log_z(pz.estimate_z(formula.backend.model, **QUIET), log_integral(log_density, 0, 8))


def test_an_indicator_whose_better_value_tempering_loses():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 5))
    y = design @ np.full(5, 0.4) + rng.normal(0, 0.5, 100)
    with pm.Model() as model:
        mean = pm.Bernoulli("on", 0.5) * (design @ pm.Normal("b", 0, 10, shape=5))
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=y)
    variances, axes = np.linalg.eigh(100 * design @ design.T)

    def log_density(s):
        either = [stats.norm(0, np.sqrt(on * variances + s**2)).logpdf(y @ axes).sum() for on in (0, 1)]
        return np.logaddexp(*either) - np.log(2) + stats.halfnorm.logpdf(s)

    evidence = pz.ais(model, **QUIET)
    assert_log_z(evidence, expected := log_integral(log_density, 0.1, 2))
    assert evidence.bounds[0] < expected < evidence.bounds[1]


@pytest.mark.parametrize(
    "beside", ["discrete variables", pytest.param("a black box", marks=pytest.mark.slow)]
)
def test_a_narrow_mode_is_still_found_beside(beside):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, shape=8)
        pm.Potential(
            "modes", pt.logaddexp(*(pm.logp(pm.Normal.dist(*m), x).sum() for m in [(2, 1), (-2, 0.1)]))
        )
        if beside == "discrete variables":
            pm.Poisson("count", 300), pm.Bernoulli("coins", 0.3, shape=6)
        else:
            pm.Potential("box", BlackBox(lambda m: 0.0)(x[0]))
    assert_log_z(pz.ais(model, **QUIET), np.logaddexp(*(8 * stats.norm.logpdf(2, 0, np.sqrt([10, 9.01])))))


def test_a_very_vague_prior_on_a_precision():
    with pm.Model() as model:
        precision = pm.Gamma("precision", 0.001, 0.001)
        pm.Normal("y", pm.Normal("m", tau=precision * 1e-4), tau=precision, observed=Y)
    assert_log_z(
        pz.estimate_z(model, **QUIET), stats.multivariate_t(shape=np.eye(8) + 1e4, df=0.002).logpdf(Y)
    )


def test_the_result_says_when_part_of_a_model_ran_slowly():
    with pm.Model():
        pm.Normal("y", pt.sort(pm.Normal("x", shape=2))[0], observed=0.5)
        evidence = pz.importance(random_seed=1, progressbar=False)
    assert any("slower Numba loop" in note for note in evidence.notes)
