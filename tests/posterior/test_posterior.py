"""`sample_posterior` and `normalised_model`, against grids over the parameters."""

import re
import warnings

import arviz as az
import numpy as np
import posteriors
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET, ising_to_fit, small, states
from fits import fit
from posteriors import BARE, SHORT, assert_moments
from scipy import special, stats
from verdicts import flagged

import pymc_z as pz
from pymc_z.graph.compiler.lowering import drawn, interpret

slow = pytest.mark.slow


def log_likelihood(model, **point):
    rv = model.observed_RVs[0]
    graph = pm.logp(rv, model.rvs_to_values[rv])
    return interpret([graph], {model[name]: np.asarray(value, float) for name, value in point.items()})[0]


@pytest.mark.parametrize("name", ["angles", "waits", "counts", "spins"])
def test_the_normalised_likelihood_is_the_true_one(name):
    case = getattr(posteriors, name)()
    model, point = pz.normalised_model(case.model), [values[[np.argmax(case.p)]] for values in case.points]
    found = log_likelihood(model, **{key: value[0] for key, value in zip(case.axes, point, strict=True)})
    assert np.abs(found - case.pointwise(*point)[:, 0]).sum() < 1e-3
    with pytest.raises(pz.PymcZError, match=r"pz\.sample_posterior"):
        case.model.logp()


def test_the_likelihood_vanishes_where_z_is_infinite():
    assert np.all(log_likelihood(pz.normalised_model(posteriors.waits().model), shape=2, rate=-0.1) < -100)


@pytest.mark.parametrize(
    ("kind", "general", "size"),
    [("rbm", False, 2), ("rbm", False, 5), ("potts", True, 3), ("binary", False, 5)],
)
def test_each_sum_over_states_and_its_draws(kind, general, size):
    case = small(kind, general, size)
    node = case.model["x"].owner.inputs[-1]
    while not hasattr(node.owner.op, "family"):
        node = node.owner.inputs[0]
    data, values = case.draws(4000), [value.data for value in node.owner.inputs]
    with pm.Model():
        one = pm.Flat("one")
        if kind == "potts":
            pz.Energy(
                "x", one, energy=lambda x, one: one * node.owner.op.at(x), support=range(3), observed=data
            )
        elif kind == "rbm":
            pz.RBM("x", one * values[0], *values[1:], observed=data)
        else:
            pz.Ising("x", one * values[0], values[1], support=kind, observed=data)
        model = pz.normalised_model()
    places = np.argmax((data[:, None] == case.x).all(axis=2), axis=1)
    np.testing.assert_allclose(log_likelihood(model, one=1), np.log(case.p[places]), atol=1e-10)
    case.assert_drawn(drawn([model["x"]], {model["one"]: np.ones(())}, np.random.default_rng(0))[0])


@slow
def test_a_narrow_regression_gets_finer_nodes_and_pymcs_own_tools_work():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=30)
    y = 5 * dose + 0.2 * rng.normal(size=30)
    with pm.Model():
        mean, sd = pm.Flat("slope") * dose, pm.HalfFlat("sd")
        pz.Energy(
            "y", mean, sd, energy=lambda y, m, s: ((y - m) / s) ** 2 / 2, signature="(),()->()", observed=y
        )
        model = pz.normalised_model()
    slope = dose @ y / (dose @ dose)
    found = pm.find_MAP(model=model, progressbar=False)
    np.testing.assert_allclose(
        [found["slope"], found["sd"]], [slope, np.sqrt(np.mean((y - slope * dose) ** 2))], rtol=1e-3
    )


@pytest.mark.parametrize(
    "name", ["counts", *(pytest.param(n, marks=slow) for n in ("angles", "waits", "spins"))]
)
def test_nuts_on_the_exact_likelihood_with_what_arviz_needs(name):
    case = getattr(posteriors, name)()
    idata = pz.sample_posterior(model=case.model, **SHORT)
    assert (idata.posterior.attrs["method"], idata.posterior.attrs["generalised"]) == ("exact", 0)
    assert idata.posterior.attrs["problems"] == idata.posterior.attrs["problem_codes"] == ""
    case.assert_sampled(idata)
    expected = case.pointwise(*(idata.posterior[key].to_numpy()[1, :3] for key in case.axes)).T
    np.testing.assert_allclose(idata.log_likelihood["x"][1, :3], expected, atol=1e-3)
    assert np.isfinite(az.loo(idata, pointwise=True).pareto_k).all()
    if name == "counts":
        assert (
            idata.posterior_predictive["x"].dims
            == idata.log_likelihood["x"].dims
            == ("chain", "draw", "plot")
        )
        rates = np.exp(idata.posterior["level"] + idata.posterior["slope"] * idata.constant_data["dose"])
        assert_moments(
            ((idata.posterior_predictive["x"] - rates) / np.sqrt(rates)).to_numpy().reshape(2, -1), 0, 1
        )


@pytest.mark.parametrize(
    "name", ["spins", *(pytest.param(n, marks=slow) for n in ("angles", "waits", "counts"))]
)
def test_the_exchange_algorithm(name):
    case = getattr(posteriors, name)()
    case.assert_sampled(
        pz.sample_posterior(500, method="exchange", model=case.model, **SHORT | BARE | {"tune": 100})
    )


@slow
@pytest.mark.parametrize("name", ["vectors", "lattice"])
def test_where_z_cannot_be_summed_the_groups_are_simulated(name):
    case = getattr(posteriors, name)()
    idata = pz.sample_posterior(500, model=case.model, **SHORT | {"tune": 100})
    assert idata.posterior.attrs["method"] == "exchange"
    case.assert_sampled(idata)
    (draws,), x = (
        [idata.posterior[key].to_numpy() for key in case.axes],
        idata.posterior_predictive["x"].to_numpy(),
    )
    errors = idata.log_likelihood["x"].to_numpy()[0].sum(axis=1) - case.pointwise(draws[0]).sum(axis=0)
    assert abs(np.median(errors)) < 4 * idata.log_likelihood.attrs["se"]
    if name == "vectors":
        assert_moments((x * np.sqrt(draws)[..., None, None]).reshape(2, -1), 0, 1)
    else:
        slopes = (case.pointwise(draws.ravel() + 1e-5) - case.pointwise(draws.ravel() - 1e-5)) / 2e-5
        agreement = [
            s[..., posteriors.torus(8)].prod(axis=-1).sum(axis=(-1, -2))
            for s in (x, idata.observed_data["x"].to_numpy())
        ]
        residuals = agreement[0] - agreement[1] + slopes.reshape(2, -1)
        assert abs(residuals.mean()) < 4 * residuals.std() / np.sqrt(residuals.size)


@slow
def test_one_large_lattice():
    case = posteriors.lattice(16)
    case.assert_sampled(pz.sample_posterior(model=case.model, **QUIET | BARE))


@pytest.fixture(scope="module")
def hasty():
    """A trace whose inner chains are one sweep long, and its problems by their codes."""
    with flagged("short_inner_chains") as problems:
        idata = pz.sample_posterior(
            100, method="exchange", inner_steps=1, model=posteriors.lattice().model, **SHORT | BARE
        )
    return idata, {problem.code: problem for problem in problems}


def test_a_short_inner_chain_is_reported(hasty, tmp_path):
    idata, problems = hasty
    assert idata.posterior.attrs["inner_correlation"] == problems["short_inner_chains"].value > 0.1
    assert problems["short_inner_chains"] in idata.posterior.attrs["problems"]
    idata.to_netcdf(path := str(tmp_path / "trace.nc"), engine="h5netcdf")
    assert az.from_netcdf(path).posterior.attrs["problem_codes"].split() == sorted(problems)


def test_the_wording_gives_the_inner_steps_needed(hasty):
    assert re.search(r"inner_steps=\d+", hasty[1]["short_inner_chains"].remedy)


@slow
def test_other_variables_and_likelihoods_get_pymcs_steps_on_two_processes():
    """The energy is a normal, so this is a normal hierarchy."""
    x, y = np.random.default_rng(0).normal(2, 1, 10), np.array([0.5, -0.3])
    with pm.Model():
        top = pm.Normal("top")
        mean = pm.Normal("mean", top)
        pz.Energy("x", mean, energy=lambda x, m: (x - m) ** 2 / 2, observed=x)
        pm.Normal("y", mean, observed=y)
        pm.Bernoulli("coin", 0.3)
        idata = pz.sample_posterior(700, method="exchange", **SHORT | BARE | {"cores": 2})
    covariance = np.linalg.inv([[2, -1], [-1, 13]])
    for name, mean, variance in zip(
        ("top", "mean"), covariance @ [0, x.sum() + y.sum()], np.diag(covariance), strict=True
    ):
        assert_moments(idata.posterior[name].to_numpy(), mean, variance)
    assert_moments(idata.posterior["coin"].to_numpy(), 0.3, 0.21)


@pytest.mark.parametrize(
    "method", ["pseudolikelihood", "score_matching", pytest.param("a general energy", marks=slow)]
)
def test_a_generalised_posterior_has_the_sandwichs_spread(method):
    if method == "score_matching":
        with pm.Model() as model:
            a, b = pm.HalfFlat("a"), pm.Flat("b")
            x = np.random.default_rng(0).standard_t(12, 2000)
            pz.Energy("x", a, b, energy=lambda x, a, b: a * x**2 + b * x, observed=x)
    else:
        model, method = (
            ising_to_fit(small("spin", size=3).draws(2000), method != "pseudolikelihood"),
            "pseudolikelihood",
        )
    idata, point = pz.sample_posterior(method=method, model=model, **SHORT | BARE), fit(method, model)
    assert idata.posterior.attrs["generalised"]
    for name, value in point.params.items():
        for place in np.ndindex(value.shape):
            assert_moments(
                idata.posterior[name].to_numpy()[(..., *place)], value[place], point.se[name][place] ** 2
            )
    for estimator in (pz.estimate_z, pz.bridge):
        with pytest.raises(pz.PymcZError, match="generalised posterior"):
            estimator(model, idata=idata, allow_improper=True)


@slow
def test_simulation_based_calibration_of_the_exchange_algorithm():
    """The truth's ranks among the draws are uniform if the posterior is right (Talts et al., 2018)."""
    rng, every, ranks = np.random.default_rng(0), states(4, (-1, 1)), []
    with pm.Model():
        pz.Ising("s", pm.Normal("h", 0, 0.5), pm.Normal("J", 0, 0.3), observed=pm.Data("data", every[:10]))
        for _ in range(100):
            h, J = rng.normal(0, [0.5, 0.3])
            p = special.softmax(h * every.sum(axis=1) + J * every.sum(axis=1) ** 2 / 2)
            pm.set_data({"data": every[rng.choice(16, 10, p=p)]})
            # So short a trace is reported as such.
            with warnings.catch_warnings(action="ignore", category=pz.ReliabilityWarning):
                idata = pz.sample_posterior(
                    95, method="exchange", **SHORT | BARE | {"tune": 50, "chains": 1, "random_seed": rng}
                )
            ranks.append(
                [
                    np.sum(idata.posterior[name].to_numpy()[0, ::5] < truth)
                    for name, truth in (("h", h), ("J", J))
                ]
            )
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 4, minlength=5)).pvalue > 0.001


def test_what_has_no_posterior_here_is_refused():
    with pm.Model():
        pm.Normal("y", pm.Normal("mean"), observed=1.0)
        with pytest.raises(pz.PymcZError, match="no observed energy"):
            pz.sample_posterior()
    for case, options, message in [
        (posteriors.vectors, {"method": "exact"}, "cannot be summed"),
        (posteriors.vectors, {"method": "pseudolikelihood"}, "cannot fit a continuous energy"),
        (posteriors.spins, {"inner_steps": 3}, "belongs to method='exchange'"),
        (posteriors.spins, {"step": None}, "normalised_model"),
    ]:
        with pytest.raises(pz.PymcZError, match=message):
            pz.sample_posterior(model=case().model, **options)
    with pytest.raises(pz.PymcZError, match=r"improper.*constant"):
        pz.sample_posterior(method="exchange", model=ising_to_fit([[1, 1], [1, -1]] * 20))


def test_counts_are_summed_fitted_and_checked():
    with pm.Model():
        pz.Energy("n", energy=lambda n: pt.gammaln(n + 1) - n * np.log(300), support="count")
        assert pz.estimate_z(**QUIET).log_z == pytest.approx(300, abs=1e-8)
    with pm.Model():
        pz.Energy("n", energy=lambda n: 2 * pt.log(n + 1), support="count")
        assert pz.exact(**QUIET).log_z == pytest.approx(np.log(np.pi**2 / 6), abs=1e-8)
    with pm.Model():
        pz.Energy("n", energy=lambda n: 1.05 * pt.log(n + 1), support="count")
        with flagged("unconverged_series"):
            pz.exact(**QUIET)
    y = np.random.default_rng(0).poisson(4, 100)
    with pm.Model():
        pz.Energy(
            "y", pm.Flat("a"), energy=lambda y, a: pt.gammaln(y + 1) - a * y, support="count", observed=y
        )
        result = fit("mle")
    assert np.exp(result.params["a"]) == pytest.approx(y.mean())
    assert result.log_likelihood([0, 90]).pointwise == pytest.approx(stats.poisson.logpmf([0, 90], y.mean()))
    with pm.Model():
        pz.Energy("y", pm.Flat("a"), energy=lambda y, a: a * pt.log(y + 1), support="count", observed=y)
        with flagged("unconverged_series"):
            fit("mle")


def test_draws_that_the_nodes_cannot_hold_are_refused():
    model = pz.normalised_model(posteriors.counts().model)
    with pytest.raises(pz.PymcZError, match="beyond its nodes"):
        drawn(
            [model["x"]],
            {model["slope"]: np.zeros(()), model["level"]: np.array(8.0)},
            np.random.default_rng(0),
        )
