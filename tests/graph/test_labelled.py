"""Models written with pymc.dims, against PyMC's own density, their ordinary spelling and closed forms."""

import gc
import math
import warnings
import weakref

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from dear import slow, slow_but
from scipy import special, stats

import pymc_z as pz
from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.labelled.graphs import has_labels
from pymc_z.graph.priors.audit import audit
from pymc_z.graph.space import Space, model_in_use

with warnings.catch_warnings(action="ignore"):  # PyMC 5 calls it experimental
    import pymc.dims as pmd
    from pymc.dims.distributions import transforms

QUIET = {"random_seed": 1, "progressbar": False}
ONE_CHAIN = QUIET | {"chains": 1, "cores": 1, "compute_convergence_checks": False}
COORDS = {"site": ["north", "south", "west"], "side": ["left", "right"], "other": ["left", "right"]}
Y = np.array([[0.3, -1.2], [0.8, 2.0], [-0.4, 0.1]])
ROW_LOG_Z = stats.norm.logpdf(Y, 0, math.sqrt(2))


def by(values, *dims):
    return pmd.as_xtensor(np.asarray(values), dims=dims)


def dist(name):
    return getattr(pmd, name, None) or pytest.skip(f"this PyMC has no pymc.dims.{name}")


def built(recipe):
    with pm.Model(coords=COORDS) as model:
        recipe()
    return model


def assert_right(evidence, truth):
    assert evidence.reliable
    assert abs(evidence.log_z - truth) < 4.5 * evidence.se + 1e-8 < 0.15


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / math.sqrt(az.ess(draws, method="mean"))


@pytensor.config.change_flags(mode="FAST_COMPILE", cxx="")
def assert_same_density(model):
    """At PyMC's own transformed values, which is what lets its samplers and approximations be used."""
    twin, rng = model_in_use(model), np.random.default_rng(0)
    assert not has_labels([twin.logp(), *twin.named_vars.values()])
    assert [v.name for v in twin.value_vars] == [v.name for v in model.value_vars]
    space = Space(twin, integrable=False)
    x = (
        np.where(np.isfinite(space.initial), space.initial, 0)
        + rng.uniform(0, 0.3, space.dim) * ~space.discrete
    )
    point = {twin.rvs_to_values[s.variable].name: s.cut_from(x).astype(s.variable.dtype) for s in space.slots}
    (ours,) = interpret([twin.logp()], {v: np.asarray(point[v.name]) for v in twin.value_vars})
    assert np.isfinite(ours)
    assert ours == pytest.approx(model.compile_logp()(point), rel=1e-6)  # some constants are single


def assert_known_to_have_mass_one(model):
    found = audit(Space(model_in_use(model), integrable=True), None, False)
    assert (found.factors, found.log_masses, found.improper) == ([], {}, [])


def means():
    """The parameter's dim comes first, which makes x a transposition; and the data are transposed too."""
    x = pmd.Normal("x", by(np.zeros(3), "site"), dims=("site", "side"))
    pmd.Deterministic("gap", x.isel(side=0) - x.isel(side=1))
    pmd.Normal("y", x, observed=pmd.Data("seen", Y.T, dims=("side", "site")), dims=("site", "side"))


MEANS = built(means)
SCALES = [0.5, 1.0, 2.0]
SCALAR = {
    "Normal": lambda s: {"mu": s, "sigma": 2.0},
    "HalfNormal": lambda s: {"sigma": s},
    "TruncatedNormal": lambda s: {"mu": s, "lower": 0.0},
    "Uniform": lambda s: {"lower": -1.0, "upper": s},
    "Triangular": lambda s: {"lower": -1.0, "c": 0.0, "upper": s},
    "LogNormal": lambda s: {"sigma": s},
    "Logistic": lambda s: {"mu": 0.0, "s": s},
    "StudentT": lambda s: {"nu": 4.0, "sigma": s},
    "HalfStudentT": lambda s: {"nu": 4.0, "sigma": s.sum()},
    "Cauchy": lambda s: {"alpha": 0.0, "beta": s},
    "HalfCauchy": lambda s: {"beta": s.sum()},  # PyMC 5 builds these two only from scalars
    "VonMises": lambda s: {"mu": 0.0, "kappa": s},
    "Beta": lambda s: {"alpha": s, "beta": 2.0},
    "Kumaraswamy": lambda s: {"a": s, "b": 2.0},
    "Laplace": lambda s: {"b": s},
    "Exponential": lambda s: {"lam": s},
    "Gamma": lambda s: {"alpha": 2.0, "beta": s},
    "InverseGamma": lambda s: {"alpha": 3.0, "beta": s},
    "Gumbel": lambda s: {"mu": 0.0, "beta": s},
    "Wald": lambda s: {"mu": s, "lam": 1.0},
    "Weibull": lambda s: {"alpha": 2.0, "beta": s},
    "Pareto": lambda s: {"alpha": 3.0, "m": s},
    "Poisson": lambda s: {"mu": s},
    "NegativeBinomial": lambda s: {"mu": s, "alpha": 2.0},
    "Bernoulli": lambda s: {"logit_p": s},
    "Binomial": lambda s: {"n": 5, "logit_p": s},
    "BetaBinomial": lambda s: {"n": 5, "alpha": s, "beta": 2.0},
    "Geometric": lambda s: {"p": s / 4},
    "HyperGeometric": lambda s: {"N": 10, "k": 4, "n": 3},
    "DiracDelta": lambda s: {"c": (2 * s).astype("int64")},
}


@pytest.mark.parametrize("name", slow_but(list(SCALAR), "Uniform", "HalfCauchy"))
def test_each_scalar_distribution(name):
    model = built(lambda: dist(name)("x", **SCALAR[name](by(SCALES, "site")), dims=("site", "side")))
    assert_same_density(model)
    assert_known_to_have_mass_one(model)


def simplex(*dims):
    return pmd.Dirichlet("x", by([1.0, 2, 3], "site"), core_dims="site", dims=dims)


def correlated(*dims):
    covariance = by([[1, 0.5], [0.5, 2]], "side", "other")
    return pmd.MvNormal("x", by([0.0, 1], "side"), covariance, core_dims=("side", "other"), dims=dims)


VECTOR = {
    "simplex last": lambda: simplex("side", "site"),
    "simplex first": lambda: simplex("site", "side"),
    "simplex between": lambda: simplex("side", "site", "other"),
    "correlated last": lambda: correlated("site", "side"),
    "correlated first": lambda: correlated("side", "site"),
    "zero sum": lambda: pmd.ZeroSumNormal("x", pmd.HalfNormal("s"), core_dims="site", dims=("side", "site")),
    "zero sum first": lambda: pmd.ZeroSumNormal("x", core_dims="site", dims=("site", "side")),
    "zero sums": lambda: pmd.ZeroSumNormal("x", core_dims=("side", "site"), dims=("site", "other", "side")),
    "labels": lambda: pmd.Categorical("k", simplex("site", "side"), core_dims="site", dims=("side", "other")),
}


@pytest.mark.parametrize("name", slow_but(list(VECTOR), "simplex between", "correlated first", "zero sum"))
def test_vector_distributions_on_any_axis(name):
    model = built(VECTOR[name])
    assert_same_density(model)
    assert_known_to_have_mass_one(model)


@pytest.mark.slow
def test_a_simplex_on_its_first_axis():
    counts = np.array([[4, 0], [1, 2], [0, 5]])
    model = built(
        lambda: pmd.Potential("fit", by(counts, "site", "side") * pmd.math.log(simplex("site", "side")))
    )
    evidence, prior = pz.estimate_z(model, **QUIET), np.array([[1], [2], [3]])
    log_beta = lambda a: special.gammaln(a).sum(0) - special.gammaln(a.sum(0))  # noqa: E731
    assert_right(evidence, np.sum(log_beta(prior + counts) - log_beta(prior)))
    np.testing.assert_allclose(evidence.idata["posterior"]["x"].sum("site"), 1)


def test_a_hierarchy_is_read_as_its_ordinary_spelling():
    rng = np.random.default_rng(0)
    site, x, y = rng.integers(3, size=20), rng.normal(size=(20, 2)), rng.normal(size=20)
    with pm.Model(coords=COORDS | {"row": range(20)}) as labelled:
        a = pmd.Normal("a", pm.Normal("mu"), pmd.HalfNormal("tau"), dims="site", initval=np.ones(3))
        mean = a.isel(site=by(site, "row")) + by(x, "row", "side").dot(pmd.Normal("b", dims="side"))
        pm.Normal("y", mean.values, 1, observed=y)
    with pm.Model(coords=COORDS) as plain:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), dims="site", initval=np.ones(3))
        pm.Normal("y", a[site] + x @ pm.Normal("b", dims="side"), 1, observed=y)
    ours, theirs = (Space(model_in_use(model), integrable=True) for model in (labelled, plain))
    assert ours.names == theirs.names
    np.testing.assert_array_equal(ours.pooled, theirs.pooled)
    np.testing.assert_allclose(ours.initial, theirs.initial)
    points = rng.normal(size=(8, ours.dim))
    for mine, other in zip(ours.target().density(points), theirs.target().density(points), strict=True):
        np.testing.assert_allclose(mine, other)


def test_draws_keep_their_dims_and_the_model_is_left_alone():
    before = MEANS["x"].owner
    evidence = pz.estimate_z(MEANS, **QUIET)
    assert_right(evidence, ROW_LOG_Z.sum())
    posterior = evidence.idata["posterior"]
    assert posterior["x"].dims == ("chain", "draw", "site", "side")
    assert_mean(posterior["x"].sel(site="south", side="right"), Y[1, 1] / 2)
    assert_mean(posterior["gap"].sel(site="north"), (Y[0, 0] - Y[0, 1]) / 2)
    assert MEANS["x"].owner is before


def test_a_trace_from_pymc(python_backend):
    trace = pm.sample(500, tune=200, model=MEANS, step=pz.MALA(model=MEANS), **ONE_CHAIN | {"chains": 2})
    assert_mean(trace.posterior["x"].sel(site="south", side="right"), Y[1, 1] / 2)
    assert_right(pz.bridge(MEANS, idata=trace, **QUIET), ROW_LOG_Z.sum())


def test_new_data_reach_the_twin_and_it_goes_with_its_model():
    model = built(means)
    twin = model_in_use(model)
    pz.importance(model, **QUIET)
    pm.set_data({"seen": 2 * Y.T}, model=model)
    assert model_in_use(model) is twin
    assert_right(pz.importance(model, **QUIET), stats.norm.logpdf(2 * Y, 0, math.sqrt(2)).sum())
    reference = weakref.ref(twin)
    del model, twin
    gc.collect()
    gc.collect()  # the first frees the model, whose cache held the twin
    assert reference() is None


@pytest.mark.slow
def test_a_dim_may_change_its_length():
    with pm.Model(coords={"row": range(2)}) as model:
        pmd.Normal("y", pmd.Normal("x", dims="row"), observed=pmd.Data("seen", Y[0], dims="row"))
    model_in_use(model)
    pm.set_data({"seen": Y[:, 0]}, coords={"row": list("abc")}, model=model)
    rows = pz.estimate_rows(model, **QUIET)
    assert np.all(np.abs(rows.log_z - ROW_LOG_Z[:, 0]) < 4.5 * rows.se + 1e-8)
    assert list(rows.summary().index) == list("abc")


class Softplus(transforms.DimTransform):
    name = "softplus"

    def forward(self, value, *inputs):
        return pmd.math.log(pmd.math.expm1(value))

    def backward(self, value, *inputs):
        return pmd.math.softplus(value)

    def log_jac_det(self, value, *inputs):
        return -pmd.math.softplus(-value)


@pytest.mark.parametrize(
    ("transform", "low", "high"),
    [
        (transforms.log_transform, 0, np.inf),
        slow(Softplus(), 0, np.inf),
        slow(transforms.IntervalTransform(-1.0, 1.0), -1, 1),
    ],
)
def test_a_prior_that_a_transform_cuts_is_normalised(transform, low, high):
    model = built(lambda: pmd.Normal("y", pmd.Normal("x", transform=transform), observed=0.7))
    assert_same_density(model)
    kept = np.diff(stats.norm.cdf([low, high], 0.35, 0.5**0.5)) / np.diff(stats.norm.cdf([low, high]))
    assert_right(pz.estimate_z(model, **QUIET), stats.norm.logpdf(0.7, 0, 2**0.5) + math.log(kept[0]))


def test_a_transform_of_the_users():
    assert_same_density(built(lambda: pmd.HalfNormal("x", dims="site", default_transform=Softplus())))

    class Shifted(Softplus):
        def backward(self, value, *inputs):
            return super().backward(value) + inputs[-1]

    with pytest.raises(pz.PymcZError, match="reads the parameters"):
        pz.estimate_z(built(lambda: pmd.Normal("x", transform=Shifted())), **QUIET)


def test_priors_are_refused_as_ordinary_ones_are():
    with pytest.raises(pz.PymcZError, match="improper"):
        pz.estimate_z(built(lambda: pmd.Normal("y", pmd.Flat("x"), observed=1.0)), **QUIET)
    with pytest.raises(pz.PymcZError, match="single points"):
        pz.estimate_z(built(lambda: censored("x", 0.0)), **QUIET)


def test_a_scan_takes_the_values_of_a_labelled_variable():
    def recipe(closed_over):
        x, options = pmd.Normal("x", dims="site"), {"sequences": pt.arange(3), "return_updates": False}
        if closed_over:
            steps = pytensor.scan(lambda i: x.values[i], **options)
        else:
            steps = pytensor.scan(lambda i, values: values[i], non_sequences=x.values, **options)
        pm.Normal("y", steps, observed=Y[:, 0])

    assert_same_density(built(lambda: recipe(False)))
    with pytest.raises(pz.PymcZError, match="Scan cannot take"):
        pz.estimate_z(built(lambda: recipe(True)), **QUIET)


@pytest.mark.slow
def test_operations_on_labels():
    def recipe():
        x = pmd.Normal("x", dims=("site", "side"))
        joined = pmd.concat([x.isel(site=slice(0, 2)), x.isel(site=[0])], dim="site").cumsum("site")
        turned = pmd.math.softmax(x[:1].set(0.0), dim="side").rename(side="other")
        pmd.Potential("all", -(joined * turned).stack({"cell": ("side", "other")}).var("cell"))
        pmd.Deterministic("same", x)
        pm.Deterministic("bare", x.values)

    assert_same_density(model := built(recipe))
    assert [v.name for v in model_in_use(model).unobserved_RVs] == ["x", "same", "bare"]


def censored(name, mean, **options):
    normal = pmd.Normal.dist(mean)
    return dist("Censored")(name, normal, lower=by([-1.0, -1.2], "side"), dims=("site", "side"), **options)


def test_censored_data():
    model = built(lambda: censored("y", pmd.Normal("x", dims="site"), observed=by(Y, "site", "side")))
    assert_same_density(model)


def test_a_constraint_is_named_by_its_variable():
    with pm.Model() as model:
        x = pmd.Normal("x")
        positive = pmd.Potential("positive", pmd.math.where(x > 0, 0, -np.inf))
        pmd.Normal("y", x, observed=1.0)
    truth = stats.norm.logpdf(1, 0, 2**0.5) + stats.norm.logcdf(0.5**0.5) + math.log(2)
    assert_right(pz.estimate_z(model, prior=[positive], **QUIET), truth)


def test_a_custom_density_is_normalised_and_traced_afresh():
    precision = [1.0]

    def log_p(value, centre):
        return -precision[0] * (value - centre) ** 2 / 2

    with pm.Model(coords=COORDS) as model:
        x = dist("CustomDist")("x", by(np.zeros(3), "site"), logp=log_p, dims=("side", "site"))
        pmd.Normal("y", x, observed=by(Y, "site", "side"))
    assert_same_density(model)
    assert_right(pz.importance(model, **QUIET), ROW_LOG_Z.sum())
    precision[0] = 4.0
    assert_same_density(model)


def test_a_custom_graph():
    def shifted(centre, extra_dims):
        return centre + pmd.Normal.dist(dim_lengths=extra_dims | centre.sizes)

    def clipped(centre, extra_dims):
        return shifted(centre, extra_dims).clip(0, 5)

    def recipe(graph):
        return lambda: dist("CustomDist")(
            "x", pmd.Normal("m", dims="site"), dist=graph, dims=("side", "site")
        )

    assert_same_density(built(recipe(shifted)))
    with pytest.raises(pz.PymcZError, match="single points"):
        pz.estimate_z(built(recipe(clipped)), **QUIET)


@pytest.mark.slow
def test_chains_bounds_and_curves():
    trace = pz.sample_chains(400, chains=4, model=MEANS, initvals={MEANS["x"]: Y}, **QUIET)
    assert_mean(trace.posterior["x"].sel(site="south", side="right"), Y[1, 1] / 2)
    assert_right(pz.estimate_z(MEANS, idata=trace, **QUIET), ROW_LOG_Z.sum())
    assert_right(pz.ais(MEANS, reference={MEANS["x"]: stats.norm()}, **QUIET), ROW_LOG_Z.sum())
    approximation = pm.fit(10, model=MEANS, **QUIET)
    bound = pz.elbo(approximation, **QUIET)
    mean, sd = approximation.mean.eval(), approximation.std.eval()
    divergence = np.sum(sd**2 + (mean - Y.ravel() / 2) ** 2 - 0.5 - np.log(math.sqrt(2) * sd))
    assert abs(bound.value - (ROW_LOG_Z.sum() - divergence)) < 4.5 * bound.se
    assert pz.rate_distortion(MEANS, **QUIET).reliable


@pytest.mark.slow
def test_a_trace_from_nuts():
    trace = pm.sample(model=MEANS, **QUIET, chains=2, cores=1)
    assert_right(evidence := pz.estimate_z(MEANS, idata=trace, **QUIET), ROW_LOG_Z.sum())
    assert evidence.method == "bridge"


@pytest.mark.slow
def test_steps_take_labelled_variables():
    with pm.Model(coords=COORDS):
        k = pmd.Categorical("k", by([0.2, 0.3, 0.5], "site"), core_dims="site", dims="side")
        x = pmd.Normal("x", k)
        draws = pm.sample(3000, tune=300, step=[pz.Gibbs(), pz.MALA([x])], **ONE_CHAIN).posterior
    assert_mean(draws["x"].sel(side="left"), 1.3)
    data = np.random.default_rng(0).normal(3, 1, 300)
    with pm.Model():
        pm.Normal("y", pmd.Normal("m").values, observed=pm.Minibatch(data, batch_size=50), total_size=300)
        assert_mean(pm.sample(2000, step=pz.SGLD(), **ONE_CHAIN).posterior["m"], data.sum() / 301)


def test_an_energy_may_close_over_labelled_variables():
    with pm.Model(coords=COORDS) as model:
        scale = pmd.Data("scale", np.array(SCALES), dims="site")
        pz.Energy("x", energy=lambda x: ((pmd.as_xtensor(x, dims=("site",)) / scale) ** 2).sum() / 2, shape=3)
    pm.set_data({"scale": np.full(3, 2.0)}, model=model)
    assert_right(pz.importance(model, **QUIET), 1.5 * math.log(8 * math.pi))


def test_couplings_may_be_labelled():
    with pm.Model(coords=COORDS) as model:
        couplings = pmd.Data("couplings", 1 - np.eye(2), dims=("side", "other"))
        pz.Ising("s", h=by([0.3, 0.3], "side"), J=0.4 * couplings)
    assert_right(pz.exact(model, **QUIET), special.logsumexp([1.0, -0.4, -0.4, -0.2]))


@pytest.mark.slow
def test_fits_and_posteriors_of_an_observed_energy(tmp_path):
    data = np.random.default_rng(0).normal([1, 2], 1, (100, 2))
    with pm.Model(coords=COORDS | {"row": range(100)}) as model:
        seen, m = pmd.Data("seen", data.T, dims=("side", "row")), pmd.Normal("m", 0, 100, dims="side")
        pz.Energy("y", m, energy=lambda y, m: pt.sum((y - m) ** 2) / 2, observed=seen, dims=("row", "side"))
    result = pz.fit("score_matching", model=model, **QUIET)
    np.testing.assert_allclose(result.params["m"], data.mean(axis=0), atol=1e-3)
    result.to_netcdf(tmp_path / "fit.nc")
    assert pz.load(tmp_path / "fit.nc", model=model).log_likelihood(data).value == pytest.approx(
        stats.norm.logpdf(data, data.mean(axis=0)).sum(axis=1).mean(), abs=1e-3
    )
    assert isinstance(pz.normalised_model(model)["m"], pt.TensorVariable)
    truth = stats.multivariate_normal(cov=1e4 + np.eye(100)).logpdf(data.T).sum()
    assert_right(pz.estimate_z(model, **QUIET), truth)
    draws = pz.sample_posterior(model=model, **QUIET).posterior["m"]
    assert_mean(draws.sel(side="right"), data[:, 1].mean())
