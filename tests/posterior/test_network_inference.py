"""Fits, posteriors and evidences from a graph's statistics, against sums over all graphs."""

import math
from functools import cache

import networkx as nx
import numpy as np
import pymc as pm
import pytest
from graph_counts import all_graphs, family_of, geometric, over_dyads
from scipy import optimize, stats
from scipy.special import gammaln, logsumexp, softmax
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z import compat
from pymc_z.diagnostics.statistics import effective_draws
from pymc_z.evidence.by_statistics import log_z_at, pool_at
from pymc_z.montecarlo.exponential.chain import PILOT
from pymc_z.montecarlo.exponential.cumulants import Atoms
from pymc_z.montecarlo.exponential.pool import Pool
from pymc_z.montecarlo.exponential.surface import Surface
from pymc_z.posterior.reweighted import _FINE, Design
from pymc_z.runtime import limits

QUIET = {"cores": 1, "progressbar": False, "random_seed": 1}
BARE = {"log_likelihood": False, "posterior_predictive": False} | QUIET
TRIANGLES = ["edges", "triangles"]
KITE = nx.to_numpy_array(nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (1, 3), (4, 5)]), range(6))
NODES, DYADS = 12, 66
PAIRS = pz.terms.Custom("pairs", lambda y, i, j: y.sum() // 2)
"""Of ties. With edges, Z is a sum over the number of ties, and the complete graph takes over abruptly."""


def florentine():
    graph = nx.florentine_families_graph()
    graph.add_node("Pucci")
    return graph


def model_of(graph, terms, sd=None):
    with pm.Model() as model:
        size = len(terms)
        theta = pm.Flat("theta", shape=size) if sd is None else pm.Normal("theta", 0, sd, shape=size)
        pz.ERGM("g", theta, terms, observed=graph)
    return model


def triangles(y):
    return np.stack([over_dyads(y, False), over_dyads(y @ y * y, False) / 3], axis=-1)


@cache
def six_nodes():
    values, counts = np.unique(triangles(all_graphs(6, False)), axis=0, return_counts=True)
    return values, np.log(counts)


def by_ties():
    ties = np.arange(DYADS + 1.0)
    counts = gammaln(DYADS + 1) - gammaln(ties + 1) - gammaln(DYADS + 1 - ties)
    return np.column_stack([ties, ties * (ties - 1) / 2]), counts


def log_z(census, thetas):
    return logsumexp(thetas @ census[0].T + census[1], axis=-1)


def on_a_grid(census, observed, log_prior, *ranges, rows=1):
    """The log evidence, and the posterior's means and standard deviations."""
    axes = [np.linspace(*ends, 301) for ends in ranges]
    thetas = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    heights = log_prior(thetas) + rows * (thetas @ observed - log_z(census, thetas))
    return logsumexp(heights) + sum(math.log(a[1] - a[0]) for a in axes), *summary(thetas, heights)


def summary(thetas, log_weights):
    mean = softmax(log_weights) @ thetas
    return mean, np.sqrt(softmax(log_weights) @ (thetas - mean) ** 2)


def normal(sd):
    return lambda thetas: stats.norm.logpdf(thetas, 0, sd).sum(axis=1)


def assert_posterior(trace, mean, sd):
    posterior = compat.trace_groups(trace)["posterior"]
    draws = posterior["theta"].to_numpy()
    sizes = np.array([effective_draws(draws[..., j]) for j in range(len(mean))])
    error = np.sqrt(1 / sizes + 1 / posterior.attrs.get("supported_draws", np.inf))
    assert np.all(np.abs(draws.mean(axis=(0, 1)) - mean) < 4 * error * sd)
    assert np.all(np.abs(draws.std(axis=(0, 1)) / sd - 1) < 4 * error)


def assert_evidence(evidence, truth, error=0.0):
    assert evidence.reliable
    assert abs(evidence.log_z - truth) < 4 * math.hypot(evidence.se, error) + 1e-9


def test_six_nodes_match_enumeration():
    model = model_of(KITE, TRIANGLES, 2)
    evidence, mean, sd = on_a_grid(six_nodes(), triangles(KITE), normal(2), (-9, 9), (-9, 9))
    trace = pz.sample_posterior(model=model, method="reweighting", **QUIET)
    assert_posterior(trace, mean, sd)
    assert_evidence(found := pz.estimate_z(model, normaliser="estimated", **QUIET), evidence)
    assert_posterior(found.idata, mean, sd)
    groups = compat.trace_groups(trace)
    thetas = np.concatenate(groups["posterior"]["theta"].to_numpy())
    gaps = (
        groups["log_likelihood"]["g"].to_numpy().ravel()
        - thetas @ triangles(KITE)
        + log_z(six_nodes(), thetas)
    )
    assert np.sqrt(np.mean(gaps**2)) < 3 * groups["log_likelihood"].attrs["se"]
    expected = softmax(thetas @ six_nodes()[0].T + six_nodes()[1], axis=1) @ six_nodes()[0]
    surplus = triangles(np.concatenate(groups["posterior_predictive"]["g"].to_numpy())[:, 0]) - expected
    assert np.all(np.abs(surplus.mean(axis=0)) < 4 * surplus.std(axis=0) / math.sqrt(len(surplus)))


def test_several_graphs_under_a_hierarchical_prior():
    graphs = np.array([KITE, 1 - np.eye(6) - KITE, nx.to_numpy_array(nx.wheel_graph(6))])
    with pm.Model() as model:
        pz.ERGM("g", pm.Normal("theta", pm.Normal("mu"), 1, shape=2), TRIANGLES, observed=list(graphs))
    prior = stats.multivariate_normal(cov=np.eye(2) + 1).logpdf
    evidence, mean, sd = on_a_grid(
        six_nodes(), triangles(graphs).mean(axis=0), prior, (-6, 6), (-6, 6), rows=3
    )
    trace = pz.sample_posterior(model=model, method="reweighting", posterior_predictive=False, **QUIET)
    assert_posterior(trace, mean, sd)
    assert_evidence(pz.estimate_z(model, normaliser="estimated", **QUIET), evidence)
    thetas, found = trace.posterior["theta"].to_numpy(), trace.log_likelihood
    gaps = found["g"].to_numpy() - thetas @ triangles(graphs).T + log_z(six_nodes(), thetas)[..., None]
    assert np.sqrt(np.mean(gaps.sum(axis=2) ** 2)) < 3 * found.attrs["se"]


def test_an_indicator_on_a_term():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        pz.ERGM("g", [theta[0], theta[1] * pm.Bernoulli("on", 0.5)], TRIANGLES, observed=KITE)
    line = np.linspace(-9, 9, 601)
    without = logsumexp(stats.norm.logpdf(line, 0, 2) + 7 * line - 15 * np.logaddexp(0, line)) + math.log(
        0.03
    )
    both = np.logaddexp(without, on_a_grid(six_nodes(), triangles(KITE), normal(2), (-9, 9), (-9, 9))[0])
    assert_evidence(pz.estimate_z(model, normaliser="estimated", **QUIET), both - math.log(2))


@pytest.mark.parametrize("method", ["reweighting", "exchange"])
def test_a_cliff_that_no_chain_from_the_data_reaches(method):
    model, census = model_of(nx.path_graph(NODES), ["edges", PAIRS], [2, 0.1]), by_ties()
    evidence, mean, sd = on_a_grid(census, census[0][11], normal([2, 0.1]), (-7, 5), (-0.5, 0.3))
    options = {"draws": 500, "tune": 200, "chains": 2} if method == "exchange" else {}
    assert_posterior(trace := pz.sample_posterior(model=model, method=method, **options, **BARE), mean, sd)
    # Few draws would lie past the cliff, too few to move the moments; but there the data are impossible.
    thetas = np.concatenate(trace.posterior["theta"].to_numpy())
    assert np.ptp(thetas @ census[0][11] - log_z(census, thetas)) < 20
    if method == "reweighting":
        assert_evidence(pz.estimate_z(model, **QUIET), evidence)


@pytest.mark.parametrize("theta", [[-2, 0.0], [-2, 0.03], [-3.9, 0.12], [-3.9, 0.125], [-2, 0.2]])
def test_log_z_counts_both_phases(theta):
    with pm.Model() as model:
        pz.ERGM("g", theta, ["edges", PAIRS], nodes=NODES)
    assert_evidence(pz.estimate_z(model, **QUIET), log_z(by_ties(), np.array(theta)))


def test_the_florentine_figures():
    """Those of R's ergm, and of a long independent run for the evidence."""
    alone = pz.fit(model=model_of(florentine(), ["edges"]), **QUIET)
    assert alone.params["theta"] == pytest.approx(math.log(20 / 100))
    assert alone.se["theta"] == pytest.approx(math.sqrt(1 / 20 + 1 / 100), rel=1e-4)
    fit = pz.fit(model=model_of(florentine(), TRIANGLES), **QUIET)
    assert fit.params["theta"] == pytest.approx([-1.68, 0.16], abs=0.03)
    found = fit.log_likelihood(nx.to_numpy_array(florentine())[None], random_seed=1, progressbar=False)
    assert abs(4 - 2 * found.value - 112.1) < 0.05 + 8 * found.se
    assert_evidence(pz.estimate_z(model_of(florentine(), ["edges"], 10**0.5), **QUIET), -56.756, 5e-4)
    assert_evidence(pz.estimate_z(model_of(florentine(), TRIANGLES, 10**0.5), **QUIET), -58.60, 0.05)


def test_criteria_count_the_directions_of_theta():
    with pm.Model() as model:
        density = pm.Normal("density", pm.Normal("mu", 0, 10), 10)
        pz.ERGM("g", [density, 0.0], TRIANGLES, observed=florentine())
    fit = pz.fit(model=model, **QUIET)
    assert fit.bic - fit.aic == pytest.approx(math.log(120) - 2)


def test_thinning_the_atoms_costs_few_effective_draws():
    """Near the centre, a thinning's error is linear in θ, and shifts the mean of the draws that share it."""
    rng, family = np.random.default_rng(0), family_of(model_of(KITE, TRIANGLES)).sufficient
    statistics, count = rng.normal(size=(40_000, 2)), 4096
    design = Design(Pool(family, None, None, rng), 1)
    design.pool.chains, ones = [None], np.ones(len(statistics))
    design.surface = Surface(Atoms(statistics, 0 * ones), ones > 0, ones, None)
    thetas = 0.01 * rng.normal(size=(count, 2))
    exact = design.surface.atoms(thetas)
    shifts = [thetas.T @ (design.log_z_afresh(thetas, _FINE) - exact) / count / 0.01**2 for _ in range(10)]
    assert np.mean(np.square(shifts)) < 1 / count / 3


def test_a_hypothesis_about_a_term():
    model, census = model_of(nx.path_graph(NODES), ["edges", PAIRS], [2, 0.1]), by_ties()
    whole = on_a_grid(census, census[0][11], normal([2, 0.1]), (-7, 5), (-0.5, 0.3))[0]
    step = 0.3 / 600  # the grid's points are the middles of its cells
    half = on_a_grid(census, census[0][11], normal([2, 0.1]), (-7, 5), (step, 0.3 + step))[0] + math.log(2)
    found = pz.hypothesis("theta[pairs] > 0", model=model, **QUIET)
    assert abs(found.log_bf - (half - whole)) < 4 * found.se


def test_simulated_likelihood_matches_the_sum(monkeypatch):
    census, observed = six_nodes(), triangles(KITE)
    best = optimize.minimize(lambda t: log_z(census, t) - t @ observed, [0, 0], tol=1e-10).x
    information = np.cov(census[0].T, aweights=softmax(census[0] @ best + census[1]), ddof=0)
    se, model = np.sqrt(np.diag(np.linalg.inv(information))), model_of(KITE, TRIANGLES)
    summed = pz.fit(model=model, **QUIET)
    assert summed.params["theta"] == pytest.approx(best, abs=1e-5)
    assert summed.se["theta"] == pytest.approx(se, rel=1e-3)
    monkeypatch.setattr(type(family_of(model)), "enumerable", False)
    simulated = pz.fit(model=model, **QUIET)
    assert np.all(np.abs(simulated.params["theta"] - best) < 0.04 * se)  # it aims at 0.01
    assert simulated.se["theta"] == pytest.approx(se, rel=0.04)


def test_pseudolikelihood_errors_allow_for_dependence():
    """A mutual dyad is counted twice by the pseudolikelihood, whose estimate is here the likelihood's."""
    rng, n = np.random.default_rng(0), 40
    kinds = np.triu(rng.choice(4, (n, n), p=[0.7, 0.05, 0.05, 0.2]), 1)
    model = model_of(kinds % 2 + (kinds // 2).T, ["edges", "mutual"])
    none, one, two = np.bincount(np.array([0, 1, 1, 2])[kinds[np.triu_indices(n, 1)]])
    best = [math.log(one / 2 / none), math.log(4 * two * none / one**2)]
    se = np.sqrt([1 / one + 1 / none, 1 / two + 1 / none + 4 / one])
    fit = pz.fit("pseudolikelihood", model=model, **QUIET)
    assert fit.params["theta"] == pytest.approx(best, abs=1e-6)
    assert fit.se["theta"] == pytest.approx(se, rel=4 / math.sqrt(2000))


@pytest.mark.parametrize("method", ["mle", "pseudolikelihood"])
def test_faults_of_the_model_are_reported(method):
    with flagged("no_estimate"):
        fit = pz.fit(method, model=model_of(nx.path_graph(NODES), TRIANGLES), **QUIET)
    assert np.isfinite(fit.se["theta"]).tolist() == [True, False]
    with flagged("degenerate"):
        pz.fit(method, model=model_of(nx.karate_club_graph(), TRIANGLES), **QUIET)


def test_a_degenerate_posterior_and_its_wording():
    with flagged("degenerate") as problems:
        pz.sample_posterior(100, model=model_of(nx.karate_club_graph(), TRIANGLES, 3), **BARE)
    assert "'triangles' by pz.terms.GWESP" in problems[0].remedy


def test_refusals():
    with pytest.raises(ValueError, match="improper"):
        pz.sample_posterior(model=model_of(nx.path_graph(NODES), TRIANGLES), **BARE)
    with pytest.raises(ValueError, match="target_accept"):
        pz.sample_posterior(model=model_of(florentine(), TRIANGLES, 3), target_accept=0.9, **BARE)


def test_a_small_budget_is_reported():
    with flagged("out_of_evaluations"):
        evidence = pz.estimate_z(
            model_of(florentine(), TRIANGLES, 10**0.5), target_se=0.002, max_evaluations=30_000, **QUIET
        )
    assert "imprecise" in codes(evidence)
    assert abs(evidence.log_z + 58.60) < 4 * math.hypot(evidence.se, 0.05)


def test_an_error_never_rests_on_the_pilot_runs_alone(monkeypatch):
    monkeypatch.setattr("pymc_z.evidence.by_statistics._CHEAP_STEPS", 1)
    family = family_of(model_of(florentine(), TRIANGLES)).sufficient
    with limits.limited(counted=False):
        log_z_at(pool := pool_at(family, np.array([-1.7, 0.2]), np.random.default_rng(0)), 1e-3, steps=1)
    assert len(pool.centre.draws) >= 3 * PILOT


def test_cores_do_not_change_the_draws():
    model = model_of(florentine(), TRIANGLES, 3)
    one, two = (pz.sample_posterior(200, model=model, **BARE | {"cores": cores}) for cores in (1, 2))
    assert compat.trace_groups(one)["posterior"]["theta"].equals(
        compat.trace_groups(two)["posterior"]["theta"]
    )


@pytest.mark.slow
def test_many_terms_match_enumeration():
    """Too many for a pool to cover, so each draw is annealed."""
    rng, every = np.random.default_rng(0), all_graphs(6, False)
    covariates = [(c := rng.normal(size=(6, 6))) + c.T for _ in range(7)]
    terms = ["edges", "gwesp(0.5)", *(pz.terms.EdgeCov(c, name=f"c{i}") for i, c in enumerate(covariates))]

    def statistics(y):
        each = [y, y * geometric(y @ y, 0.5), *(y * c for c in covariates)]
        return np.stack([over_dyads(values, False) for values in each], axis=-1)

    model, census = model_of(KITE, terms, 0.5), (statistics(every), 0.0)
    trace = pz.sample_posterior(model=model, method="reweighting", **BARE)
    draws = np.concatenate(compat.trace_groups(trace)["posterior"]["theta"].to_numpy())
    proposal = stats.multivariate_t(draws.mean(axis=0), np.cov(draws.T), df=10)
    thetas = proposal.rvs(10_000, rng)
    sums = np.concatenate([log_z(census, part) for part in np.split(thetas, 100)])
    log_weights = normal(0.5)(thetas) + thetas @ statistics(KITE) - sums - proposal.logpdf(thetas)
    assert_posterior(trace, *summary(thetas, log_weights))
    evidence = pz.estimate_z(model, normaliser="estimated", **QUIET)
    assert_evidence(
        evidence, logsumexp(log_weights) - math.log(len(thetas)), np.linalg.norm(softmax(log_weights))
    )


def test_a_graph_with_fixed_coefficients_has_its_likelihood_for_evidence():
    theta, census = np.array([-2, 0.03]), by_ties()
    with pm.Model():
        pz.ERGM("g", theta, ["edges", PAIRS], observed=nx.path_graph(NODES))
        assert_evidence(pz.estimate_z(**QUIET), census[0][11] @ theta - log_z(census, theta))


def test_a_hypothesis_refuses_a_trace_of_other_data():
    other = pz.sample_posterior(model=model_of(nx.star_graph(15), ["edges"], 2), **BARE)
    with pytest.raises(pz.PymcZError, match="data"):
        pz.hypothesis("theta[0] < 0", idata=other, model=model_of(florentine(), ["edges"], 2), **QUIET)
