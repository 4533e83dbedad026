"""Edge selection, against sums over all the networks with the true likelihood."""

import itertools
import logging

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z import compat
from pymc_z.comparison.inclusion import api
from pymc_z.comparison.inclusion.edges import selection
from pymc_z.errors import InputError

QUIETLY = {"random_seed": 1, "cores": 1, "progressbar": False}
NORMAL = stats.norm()


@pytest.fixture
def sampled(monkeypatch):
    """Short chains over the networks, however few the edges are."""
    monkeypatch.setattr(api, "_MOST_EDGES_ENUMERATED", 0)
    monkeypatch.setattr(selection, "_CHEAP", 2e7)


@pytest.fixture
def simulated(sampled, monkeypatch):
    """Z from simulated rows, however few the states are."""
    monkeypatch.setattr(selection, "_is_summed", lambda counts, count: False)


def states_and_statistics(counts, kind):
    """Level 0 is the baseline, but for spins."""
    x = np.array(list(itertools.product(*map(range, counts))), float)
    i, j = np.triu_indices(len(counts), 1)
    if kind == "spin":
        return (x := 2 * x - 1), np.hstack([x, x[:, i] * x[:, j]])
    levels = (x[..., None] == np.arange(1, max(counts))).reshape(len(x), -1)
    return x, np.hstack([levels, x[:, i] == x[:, j] if kind == "nominal" else x[:, i] * x[:, j]])


def rows_from(counts, kind, couplings, rows, missing=0.0, seed=0):
    rng, (x, s) = np.random.default_rng(seed), states_and_statistics(counts, kind)
    logs = s[:, -len(couplings) :] @ couplings - (kind == "ordinal") * np.sum(couplings) / 2 * x.sum(axis=1)
    data = x[rng.choice(len(x), rows, p=np.exp(logs - logsumexp(logs)))]
    return np.where(rng.random(data.shape) < missing, np.nan, data)


def model_of(data, counts, kind, slab=lambda size: pm.Normal("J", 0, 1, shape=size)):
    with pm.Model() as model:
        J = slab(len(counts) * (len(counts) - 1) // 2)
        if kind == "spin":
            pz.Ising("x", pm.Normal("h", 0, 1.5, shape=len(counts)), J, observed=data)
        else:
            h = pm.Normal("h", 0, 1.5, shape=(len(counts), max(counts) - 1))
            pz.Potts("x", h, J, levels=counts, ordinal=kind == "ordinal", observed=data)
    return model


def answer(data, counts, kind, slab=NORMAL, probability=0.5, draws=10_000):
    """Each edge's log Bayes factor, by importance sampling in every network; and the worst error."""
    rng, (x, s) = np.random.default_rng(0), states_and_statistics(counts, kind)
    edges = len(counts) * (len(counts) - 1) // 2
    patterns, times = np.unique(np.nan_to_num(data, nan=9), axis=0, return_counts=True)
    fits = np.all((patterns[:, None] == x) | (patterns[:, None] == 9), axis=2)
    masks, log_z, errors = np.array(list(itertools.product([False, True], repeat=edges))), [], []
    for mask in masks:
        own, split = s[:, np.append(np.ones(s.shape[1] - edges, bool), mask)], s.shape[1] - edges

        def log_density(theta, slab=slab, own=own, split=split):
            logs = theta @ own.T
            logs = logs - logsumexp(logs, axis=-1, keepdims=True)
            prior = stats.norm(0, 1.5).logpdf(theta[..., :split]).sum(-1) + slab.logpdf(
                theta[..., split:]
            ).sum(-1)
            return np.log(np.exp(logs) @ fits.T + 1e-300) @ times + prior

        peak = optimize.minimize(lambda t: -log_density(t, NORMAL), np.zeros(own.shape[1]))
        steps = 1e-3 * np.eye(len(centre := peak.x))
        corners = [
            a * b * log_density(centre + a * steps[:, None] + b * steps, NORMAL)
            for a in (1, -1)
            for b in (1, -1)
        ]
        shape = np.linalg.inv(-sum(corners) / 4e-6)
        for _ in range(2):
            proposal = stats.multivariate_t(centre, shape, df=4, seed=rng)
            theta = proposal.rvs(draws)
            logs = log_density(theta) - proposal.logpdf(theta)
            weights = np.exp(logs - logsumexp(logs))
            centre, shape = weights @ theta, np.cov(theta.T, aweights=weights)
        log_z.append(logsumexp(logs))
        errors.append(np.sqrt(weights @ weights - 1 / draws))
    odds = np.log(probability / (1 - probability))
    scores = np.array(log_z) + odds * masks.sum(axis=1)
    log_bf = [logsumexp(scores[on]) - logsumexp(scores[~on]) - odds for on in masks.T]
    return np.array(log_bf), np.sqrt(2) * max(errors)


def assert_matches(result, expected, error):
    assert result.reliable
    se = np.hypot(result.table["log_bf_se"], error)
    assert np.all(np.abs(result.table["log_bf"] - expected) < 4 * se), (result.table, expected)


SLABS = {
    "normal": (lambda size: pm.Normal("J", 0, 1, shape=size), NORMAL),
    "cauchy": (lambda size: pm.Cauchy("J", 0, 0.5, shape=size), stats.cauchy(0, 0.5)),
    "positive": (lambda size: pm.HalfNormal("J", 1, shape=size), stats.halfnorm()),
}
CASES = {
    "few rows": ((2, 2, 2), "spin", [0.8, 0, -0.3], 10, 0.0, "cauchy"),
    "many rows": ((2, 2, 2), "spin", [0.8, 0, -0.3], 2000, 0.2, "normal"),
    "ordinal": ((3, 2, 3), "ordinal", [0.9, 0, 0.3], 300, 0.1, "normal"),
    "nominal": ((3, 3, 3), "nominal", [1.0, -0.4, 0.3], 150, 0.1, "positive"),
}


@pytest.mark.parametrize(
    ("case", "route"), [*((case, "sampled") for case in CASES), ("ordinal", "simulated")]
)
def test_the_chains_match_a_sum_over_the_networks(case, route, request):
    request.getfixturevalue(route)
    counts, kind, couplings, rows, missing, slab = CASES[case]
    data = rows_from(counts, kind, couplings, rows, missing)
    model = model_of(data, counts, kind, SLABS[slab][0])
    result = pz.inclusion(["J"], prior_probability=0.3, model=model, **QUIETLY)
    assert_matches(result, *answer(data, counts, kind, SLABS[slab][1], 0.3))
    assert result.method == "sampling"
    assert ("Monte Carlo likelihood" in repr(result)) == (route == "simulated")
    shares = (result.idata.posterior["J"] != 0).mean(["chain", "draw"]).to_numpy()
    for own in shares, result.models["probability"] @ result.included:
        assert np.allclose(own, result.table["probability"], atol=4 * np.sqrt(0.25 / 500))


@pytest.mark.parametrize("loose", [0.25, 0.5])
def test_simulated_rows_give_z_without_an_edge_that_rules_out_some_pairs_of_levels(loose):
    model = model_of(np.arange(400)[:, None] % [4, 4], (4, 4), "ordinal")
    network = api.network_of(api.Space(model, integrable=False, fitting=True), [], np.zeros(0))[0]
    h = -2.5 * np.arange(1, 4) ** 2  # with J = 5, log p = -2.5 (a - b)²
    theta, count = np.concatenate([[5.0], h, h]), 4096
    exact = selection.states.enumerated(network, theta)
    own = selection.states.simulated(network, theta, count, 64, loose, np.random.default_rng(0))

    def mean_at_zero(weighted):
        return weighted.mean + weighted.statistics @ np.exp(weighted.at(0 * theta))

    # Each of the 16 pairs of levels is met in about loose × count / 16 states, or more.
    se = exact.statistics.std(axis=1) / np.sqrt(loose * count)
    assert np.all(np.abs(mean_at_zero(own) - mean_at_zero(exact)) <= 4 * se)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["sampled", "simulated"])
@pytest.mark.parametrize("rows", [15, 3000])
def test_four_units_match_a_sum_over_the_networks(rows, route, request):
    request.getfixturevalue(route)
    data = rows_from((2,) * 4, "spin", [0.6, 0, 0.3, -0.4, 0, 0.05], rows, 0.05)
    result = pz.inclusion(["J"], model=model_of(data, (2,) * 4, "spin"), **QUIETLY)
    assert_matches(result, *answer(data, (2,) * 4, "spin"))


def test_a_few_edges_are_enumerated_with_each_models_evidence():
    data = rows_from((2, 2, 2), "spin", [0.8, 0, -0.3], 200, 0.1)
    model = model_of(pd.DataFrame(data, columns=["tax", "trade", "roads"]), (2, 2, 2), "spin")
    result = pz.inclusion(["J"], model=model, **QUIETLY)
    assert_matches(result, *answer(data, (2, 2, 2), "spin"))
    assert list(result.table.index) == ["J[tax, trade]", "J[tax, roads]", "J[trade, roads]"]
    assert result.method == "enumeration"
    assert list(result.idata.posterior["x_edge"])[1] == "tax, roads"
    assert np.isfinite(result.models["log_z"]).all()


@pytest.mark.slow
def test_an_energy_whose_z_is_estimated_gets_an_estimate_for_each_model(monkeypatch):
    data = rows_from((2, 2, 2), "spin", [0.5, 0, -0.2], 100)
    with pm.Model() as model:

        def energy(x, h, J):
            return -h @ x - J @ (x[[0, 0, 1]] * x[[1, 2, 2]])

        h, J = pm.Normal("h", 0, 1.5, shape=3), pm.Normal("J", 0, 1, shape=3)
        pz.Energy("x", h, J, energy=energy, support="spin", observed=data)
    monkeypatch.setattr("pymc_z.posterior.evidence.is_summed", lambda model: False)
    result = pz.inclusion(["J"], model=model, **QUIETLY)
    assert_matches(result, *answer(data, (2, 2, 2), "spin"))
    assert (result.idata.posterior["J"] == 0).any()


def test_some_edges_can_be_named_in_any_order_with_priors_of_their_own(sampled):
    data = pd.DataFrame(rows_from((2, 2, 2), "spin", [0.2, 0, -0.3], 100), columns=list("abc"))
    model, odds = model_of(data, (2, 2, 2), "spin"), {"J[b, c]": 0.2, "J[a, b]": 0.7}
    forward = pz.inclusion(["J[a, b]", "J[b, c]"], prior_probability=odds, model=model, **QUIETLY)
    backward = pz.inclusion(["J[2]", "J[0]"], prior_probability=odds, model=model, **QUIETLY | {"cores": 2})
    pd.testing.assert_frame_equal(forward.table, backward.table.iloc[::-1])
    assert (forward.idata.posterior["J"].sel(x_edge="a, c") != 0).all()


def test_zero_sum_fields_and_a_scaled_slab_give_the_answer_of_plain_ones(sampled):
    data, results = rows_from((3, 3, 3), "nominal", [0.5, 0, 0.3], 80), []
    for prior, scale in (pm.Normal, 1), (pm.ZeroSumNormal, 4):
        with pm.Model():
            J = pm.Deterministic("couplings", pm.Normal("J", 0, scale, shape=3) / scale)
            pz.Potts("x", prior("h", sigma=2, shape=(3, 3)), J, levels=3, observed=data)
            results.append(pz.inclusion(["J"], **QUIETLY))
    assert_matches(results[1], results[0].table["log_bf"], results[0].table["log_bf_se"])
    posterior = results[1].idata.posterior
    assert np.allclose(posterior["h"].sum("h_dim_1"), 0)
    assert np.allclose(4 * posterior["couplings"].to_numpy(), posterior["J"].to_numpy())


def chain_of_spins(units=13, rows=300):
    flips = np.where(np.random.default_rng(0).random((rows, units)) < 0.27, -1, 1)
    return pd.DataFrame(np.cumprod(flips, axis=1), columns=[f"<$q{i}$>" for i in range(units)])


def test_the_wording_of_a_large_result_and_its_plot_and_file(simulated, tmp_path):
    model = model_of(chain_of_spins(), (2,) * 13, "spin")
    result = pz.inclusion(["J"], prior_probability=0.15, model=model, **QUIETLY)
    i, j = np.triu_indices(13, 1)
    assert np.all(result.table["log_bf"][j == i + 1] > 3)
    assert np.isfinite(result.table.to_numpy()).all()
    result.to_netcdf(tmp_path / "edges.nc")
    loaded = pz.load(tmp_path / "edges.nc")
    pd.testing.assert_frame_equal(loaded.table, result.table)
    pd.testing.assert_frame_equal(loaded.models, result.models)
    assert repr(loaded) == repr(result)
    assert len(repr(result).splitlines()) < 30
    ax = pz.plot_inclusion(result)
    ax.figure.canvas.draw()
    plt.close(ax.figure)
    for text in repr(loaded), loaded._repr_html_(), loaded.report(), ax.get_xlabel():
        assert "Monte Carlo likelihood" in text
    assert "<$" not in loaded._repr_html_()


def test_a_limit_leaves_a_flagged_result(sampled):
    model = model_of(chain_of_spins(6), (2,) * 6, "spin")
    with flagged("out_of_evaluations"):
        result = pz.inclusion(["J"], model=model, max_evaluations=20_000, **QUIETLY)
    assert np.isinf(result.table["log_bf_se"]).any()


@pytest.mark.slow
def test_too_few_simulated_rows_are_flagged(simulated, monkeypatch):
    monkeypatch.setattr(selection, "_MOST_NUMBERS", 2**13)
    with flagged("poor_overlap"):
        pz.inclusion(["J"], model=model_of(chain_of_spins(8, 25), (2,) * 8, "spin"), **QUIETLY)


def test_simulated_rows_that_keep_their_start_are_flagged(simulated, monkeypatch):
    monkeypatch.setattr(selection.states, "_sweep", lambda *arguments: None)
    with flagged("short_inner_chains") as problems:
        pz.inclusion(["J"], model=model_of(chain_of_spins(3), (2,) * 3, "spin"), target_se=9, **QUIETLY)
    assert "short_inner_chains" in codes(problems)


@pytest.mark.parametrize(
    ("slab", "message"),
    [
        (lambda size: pm.Normal("J", 0, pm.HalfNormal("tau"), shape=size), "fixed parameters"),
        (lambda size: pm.Normal("J", shape=size) * pm.Bernoulli("g", 0.5, shape=size), "indicators itself"),
        (lambda size: pm.Normal("J", shape=size) ** 3, "linear"),
        (lambda size: pm.Flat("J", shape=size), "improper"),
        (lambda size: pm.Normal("J", 5, 0.001, shape=size), "too narrow"),
        (lambda size: pm.Gamma("J", 0.1, 0.1, shape=size), "misses"),
        (lambda size: pm.Normal("J", 0, 1e6, shape=size), "misses"),
    ],
)
def test_priors_that_the_chains_cannot_take_are_refused(slab, message):
    with pytest.raises(InputError, match=message):
        pz.inclusion(["J"], model=model_of(chain_of_spins(16), (2,) * 16, "spin", slab), **QUIETLY)


def test_too_many_edges_are_refused():
    with pytest.raises(InputError, match="2,000"):
        pz.inclusion(["J"], model=model_of(chain_of_spins(70), (2,) * 70, "spin"), **QUIETLY)


@pytest.mark.parametrize("units", [20, 24])
def test_the_wording_for_indicators_leads_to_inclusion(units):
    def slab(size):
        return pm.Normal("J", shape=size) * pm.Bernoulli("g", 0.5, shape=size)

    with pytest.raises(InputError, match=r"pz\.inclusion"):
        pz.sample_posterior(model=model_of(chain_of_spins(units), (2,) * units, "spin", slab))


@pytest.mark.slow
def test_the_wording_of_a_generalised_posterior(caplog):
    model = model_of(chain_of_spins(3), (2,) * 3, "spin")
    with caplog.at_level(logging.WARNING, "pymc"):
        idata = pz.sample_posterior(
            400, tune=300, chains=2, method="pseudolikelihood", model=model, **QUIETLY
        )
    assert "pseudolikelihood stood in for the likelihood" in caplog.text
    for text in repr(idata), idata._repr_html_(), compat.trace_groups(idata):
        assert "pseudolikelihood_in_place_of_likelihood" in text
