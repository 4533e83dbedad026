"""`Fit.aic`, `Fit.bic` and `Fit.goodness_of_fit`, against closed forms and direct counts."""

import pickle
from collections import Counter

import networkx as nx
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import special, stats

import pymc_z as pz
from pymc_z.errors import InputError
from pymc_z.results.goodness import GoodnessOfFit

QUIET = {"random_seed": 0, "progressbar": False}


def florentine():
    graph = nx.florentine_families_graph()
    graph.add_node("Pucci")
    return graph


@pytest.fixture(scope="module")
def bernoulli_graph():
    with pm.Model():
        pz.ERGM("g", pm.Flat("theta", shape=1), ["edges"], observed=florentine())
        return pz.fit("mle", **QUIET)


@pytest.fixture(scope="module")
def votes():
    """The first two nearly always agree, and the third is on its own."""
    rng = np.random.default_rng(0)
    first = rng.random(400) < 0.5
    return pd.DataFrame({"$a$": first, "<b>": first ^ (rng.random(400) < 0.05), "c": rng.random(400) < 0.3})


@pytest.fixture(scope="module")
def uncoupled(votes):
    with pm.Model():
        pz.Ising("s", pm.Flat("h", shape=3), 0, support="binary", observed=votes)
        return pz.fit("mle", **QUIET)


def test_criteria_of_a_graph_count_its_pairs_of_nodes(bernoulli_graph):
    deviance = -2 * (20 * np.log(1 / 6) + 100 * np.log(5 / 6))
    assert bernoulli_graph.aic == pytest.approx(deviance + 2, abs=1e-5)
    assert bernoulli_graph.bic == pytest.approx(deviance + np.log(120), abs=1e-5)
    assert bernoulli_graph.aic.se < 1e-6
    assert bernoulli_graph.aic.reliable


def test_criteria_count_only_the_parameters_that_change_the_distribution():
    y = np.random.default_rng(0).normal(0, 2, 50)
    with pm.Model():
        precision = pm.Flat("a", initval=1) + pm.Normal("b")
        pz.Energy("y", precision, energy=lambda y, p: p * y**2 / 2, observed=y)
        fit = pz.fit("mle", **QUIET)
    deviance = -2 * stats.norm.logpdf(y, 0, np.mean(y**2) ** 0.5).sum()
    assert [fit.aic, fit.bic] == pytest.approx([deviance + 2, deviance + np.log(50)], abs=1e-3)
    copy = pickle.loads(pickle.dumps(fit.aic))
    assert (copy, copy.se, copy.notes) == (fit.aic, fit.aic.se, fit.aic.notes)


@pytest.mark.parametrize("rows", [12, 100])
def test_the_error_of_an_estimated_z_counts_once_for_each_row(rows):
    """Forty spins, all coupled alike, have a Z that is a sum over their total."""
    spins = np.random.default_rng(0).choice([-1, 1], (rows, 40))
    with pm.Model():
        pz.Ising("s", 0, pm.Flat("J"), observed=spins)
        fit = pz.fit("pseudolikelihood", **QUIET)
    J, up = fit.params["J"], np.arange(41)
    log_z = special.logsumexp(J * ((2 * up - 40) ** 2 - 40) / 2, b=special.comb(40, up))
    deviance = -2 * np.sum(J * (spins.sum(axis=1) ** 2 - 40) / 2 - log_z)
    assert 0 < fit.aic.se < 1
    assert abs(fit.aic - deviance - 2) < 4 * fit.aic.se
    assert fit.aic.notes


def test_a_graph_is_compared_with_simulations_of_its_model(bernoulli_graph):
    result, graph = bernoulli_graph.goodness_of_fit(400, **QUIET), florentine()
    counts = {
        "degree": Counter(dict(graph.degree).values()),
        "core number": Counter(nx.core_number(graph).values()),
        "edgewise shared partners": Counter(len(nx.common_neighbors(graph, *tie)) for tie in graph.edges),
    }
    for name, count in counts.items():
        assert {k: v for k, v in result.table.loc[name, "observed"].items() if v} == count
    assert result.table.loc[("geodesic distance", "inf"), "observed"] == 15
    degrees = result.simulations.loc["degree"].iloc[:6]
    errors = degrees.mean(axis=1) - 16 * stats.binom.pmf(range(6), 15, 1 / 6)
    assert np.all(np.abs(errors) < 4 * degrees.sem(axis=1))
    assert result.reliable


def test_a_pair_that_the_model_leaves_out_is_shown(uncoupled, votes):
    result = uncoupled.goodness_of_fit(**QUIET)
    assert result.table.loc["margins", "observed"].to_numpy() == pytest.approx(votes.mean().to_numpy())
    assert result.table.loc[("pairs", "$a$, <b>"), "observed"] == pytest.approx(votes.corr().iloc[0, 1])
    assert result.p_values["pairs"] == pytest.approx(1 / 101)
    assert result.p_values["margins"] > 0.5
    axes = pz.plot_goodness_of_fit(result)
    assert axes[1].get_xticklabels()[0].get_text() == "$a$, <b>"
    assert not axes[1].get_xticklabels()[0].get_parse_math()
    plt.close()


def test_one_lattice_is_pooled_over_its_units():
    grid = np.random.default_rng(0).integers(3, size=(8, 8))
    with pm.Model():
        pz.Potts("s", 0, pm.Flat("J"), levels=3, edges=nx.grid_2d_graph(8, 8), observed=grid[None])
        table = pz.fit("pseudolikelihood", **QUIET).goodness_of_fit(**QUIET).table["observed"]
    assert table["margins", "share of 2"] == np.mean(grid == 2)
    assert table["pairs", "2 apart, axis 1"] == np.mean(grid[:, 2:] == grid[:, :-2])


def test_p_values_are_uniform_where_the_data_are_like_the_simulations():
    rng = np.random.default_rng(0)
    draws = (rng.exponential(size=(20, 4)) for _ in range(300))
    p = [GoodnessOfFit.of({"kind": ("abcd", values)}, []).p_values["kind"] for values in draws]
    assert stats.chisquare(np.bincount(np.rint(20 * np.array(p)).astype(int))[1:]).pvalue > 1e-3


def test_a_plot_leaves_a_gap_for_empty_bins_and_the_headline_counts_the_misfits():
    counts = np.vstack([[1, 1, 9, 1], np.ones((30, 4))])
    result = GoodnessOfFit.of({"distance": ([1, 2, 7, "inf"], counts), "one": (["a"], counts[:, :1])}, [])
    ax, _ = pz.plot_goodness_of_fit(result)
    assert ax.get_xticks().tolist() == [0, 1, 3, 4]
    assert [line.get_xdata()[0] for line in ax.lines] == [2]
    assert repr(result).startswith("Goodness of fit: 1 of 2 reproduced")
    plt.close()


def test_bad_arguments_are_refused(uncoupled):
    with pytest.raises(InputError, match="simulations"):
        uncoupled.goodness_of_fit(5)
    with pytest.raises(InputError, match="needs a fit"):
        pz.plot_goodness_of_fit("fit")
