"""log Z of discrete energies, against enumeration, transfer matrices and Kaufman's formula."""

import known_fields
import networkx as nx
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import KINDS, QUIET, Enumerated, assert_right, small, states
from hypothesis import given, settings
from hypothesis import strategies as st
from lattices import CRITICAL, kaufman, torus
from scipy import stats
from scipy.special import logsumexp
from verdicts import flagged

import pymc_z as pz

EVERY_PATH = [*((kind, general) for kind in KINDS for general in (False, True)), ("potts", True)]


@pytest.mark.parametrize(("kind", "general"), EVERY_PATH)
def test_every_method_matches_enumeration(kind, general):
    case = small(kind, general)
    with case.model:
        assert pz.exact(**QUIET).log_z == pytest.approx(case.log_z, abs=1e-10)
        assert pz.estimate_z(**QUIET).method == "exact"
        trace = pz.sample_chains(500, chains=4, **QUIET)
        annealed = pz.ais(target_se=0.005, **QUIET)
        for evidence in (annealed, pz.importance(**QUIET), pz.bridge(idata=trace, **QUIET)):
            assert_right(evidence, case.log_z)
    assert annealed.bounds[0] < case.log_z < annealed.bounds[1]


@given(st.integers(0, 10**6), st.integers(1, 11), st.floats(0, 1), st.sampled_from(["spin", "binary"]))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_peeling_and_the_gray_code_on_random_graphs(seed, size, density, support):
    rng = np.random.default_rng(seed)
    edges = np.transpose(np.triu_indices(size, 1))
    edges = edges[rng.random(len(edges)) < density]
    h, J = rng.normal(0, 3, size), rng.normal(0, 3, len(edges)) * (rng.random(len(edges)) < 0.9)
    s = states(size, (-1, 1) if support == "spin" else (0, 1))
    with pm.Model():
        pz.Ising("s", h, J, edges=edges, support=support)
        assert pz.exact(**QUIET).log_z == pytest.approx(
            logsumexp(s @ h + s[:, edges].prod(axis=2) @ J), abs=1e-10
        )


def test_enumeration_past_one_run_of_the_code():
    rng = np.random.default_rng(0)
    with pm.Model():
        expected = known_fields.strip(*(rng.normal(size=(rings, 6)) for rings in (4, 4, 3)))
        assert pz.exact(**QUIET).log_z == pytest.approx(expected, abs=1e-9)
    with pm.Model():
        pz.Energy(
            "s", energy=lambda s: -0.1 * s.sum() - 0.2 * (s.sum() ** 2 - 18) / 2, support="spin", shape=18
        )
        assert pz.exact(**QUIET).log_z == pytest.approx(known_fields.mean_field(18, 0.2, 0.1), abs=1e-9)


def test_an_rbm_is_summed_over_either_layer():
    rng = np.random.default_rng(0)
    W, b, c, few = rng.normal(size=(600, 15)), rng.normal(size=600), rng.normal(size=15), states(15, (0, 1))
    expected = logsumexp(few @ c + np.logaddexp(0, b + few @ W.T).sum(axis=1))
    for parameters in ((W, b, c), (W.T, c, b)):
        with pm.Model():
            pz.RBM("v", *parameters)
            assert pz.exact(**QUIET).log_z == pytest.approx(expected, abs=1e-8)


def test_a_large_tree_is_exact():
    rng = np.random.default_rng(0)
    edges, J = (
        np.column_stack([np.arange(1, 50_000), rng.integers(np.arange(1, 50_000))]),
        rng.normal(size=49_999),
    )
    with pm.Model():
        pz.Ising("s", 0, J, edges=edges)
        assert pz.exact(**QUIET).log_z == pytest.approx(np.log(2) + np.log(2 * np.cosh(J)).sum(), abs=1e-7)


@pytest.mark.parametrize("graph", [nx.lollipop_graph(4, 5), nx.balanced_tree(2, 2)], ids=["lollipop", "tree"])
def test_annealing_sums_what_lies_outside_the_core_and_draws_it_back(graph):
    rng, edges = np.random.default_rng(0), np.array(graph.edges)
    h, J, s = rng.normal(0, 0.5, len(graph)), rng.normal(0, 0.7, len(edges)), states(len(graph), (-1, 1))
    with pm.Model() as model:
        pz.Ising("s", h, J, edges=graph)
    case, evidence = Enumerated(model, s, s @ h + s[:, edges].prod(axis=2) @ J), pz.ais(model, **QUIET)
    assert_right(evidence, case.log_z)
    assert f"{len(graph) - len(nx.k_core(graph, 2))} of the {len(graph)} units" in evidence.notes[0]
    case.assert_drawn(evidence.idata.posterior["s"].to_numpy()[:, ::4].reshape(-1, len(graph)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: pz.Ising("s", 0, 0.3, edges=torus(8)),
        lambda: pz.RBM("v", np.ones((40, 40)), 0, 0),
        lambda: pz.Energy("x", energy=lambda x: x.sum(), support=range(3), shape=30),
    ],
)
def test_too_many_states_are_refused(build):
    with pm.Model():
        build()
        with pytest.raises(pz.PymcZError, match=r"enumerates up to.*pz\.ais"):
            pz.exact(**QUIET)


DEAR = "critical_lattice", "six_magnets", "random_fields", "first_order_potts"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if name in DEAR else []) for name in known_fields.FIELDS],
)
def test_annealing_on_hard_fields(name):
    model, log_z = known_fields.build(name)
    assert_right(pz.ais(model, **QUIET), log_z)


@pytest.mark.parametrize(
    ("coupling", "log_z"),
    [
        (0.3, 809.532489),
        pytest.param(CRITICAL, 952.648080, marks=pytest.mark.slow),
        pytest.param(0.6, 1239.868713, marks=pytest.mark.slow),
    ],
)
def test_the_large_torus(coupling, log_z):
    assert kaufman(32, coupling) == pytest.approx(log_z, abs=1e-4)
    with pm.Model():
        pz.Ising("s", 0, coupling, edges=torus(32))
        assert_right(pz.estimate_z(**QUIET), log_z)


def test_both_phases_are_drawn_in_their_shares():
    model, log_z = known_fields.build("unequal_phases")
    evidence = pz.ais(model, **QUIET)
    share, down = (
        float((evidence.idata.posterior["s"].mean("s_dim_0") < 0).mean()),
        1 / (1 + np.exp(2 * 0.012 * 99.4)),
    )
    assert abs(share - down) < 4 * np.sqrt(down * (1 - down) / evidence.ess)
    assert len(pz.plot_annealing(evidence)) == 3
    stuck = pz.sample_chains(300, chains=4, initvals={"s": 1}, model=model, **QUIET)
    assert_right(pz.ais(model, idata=stuck, **QUIET), log_z)


def test_a_starved_run_and_a_foreign_trace_say_so():
    model, _ = known_fields.build("critical_lattice")
    with flagged("low_ess", "heavy_tail", "imprecise"):
        assert not pz.ais(model, max_evaluations=20_000, **QUIET).reliable
    warm = pz.sample_chains(200, chains=4, model=known_fields.build("warm_lattice")[0], **QUIET)
    with flagged("trace_drift"):
        pz.bridge(model, idata=warm, **QUIET)


def test_an_undefined_energy_is_reported():
    with pm.Model():
        pz.Energy("x", energy=lambda x: -pt.log(x - 1.5), support=range(4))
        with flagged("undefined_density"):
            assert pz.exact(**QUIET).log_z == pytest.approx(np.log(2))


def test_under_data_an_energy_is_a_normalised_prior():
    y, s = np.array([0.9, -0.2, 1.4]), states(3, (-1, 1))
    prior = 0.1 * s.sum(axis=1) + 0.6 * (s.sum(axis=1) ** 2 - 3) / 2
    for shift in (False, True):
        with pm.Model():
            mean = pz.Ising("s", 0.1, 0.6, shape=3) + (pm.Normal("shift") if shift else 0)
            pm.Normal("y", mean, observed=y)
            expected = logsumexp(
                prior + stats.multivariate_normal(y, np.eye(3) + shift).logpdf(s)
            ) - logsumexp(prior)
            for method in (pz.estimate_z, pz.ais):
                assert_right(method(**QUIET), expected)


def test_a_seed_gives_the_same_estimate_on_any_cores_and_it_is_saved(tmp_path):
    model = known_fields.build("random_fields")[0]
    one, two = (pz.ais(model, cores=n, target_se=0.05, **QUIET) for n in (1, 2))
    assert one.log_z == two.log_z
    one.to_netcdf(tmp_path / "z.nc")
    np.testing.assert_array_equal(
        pz.load(tmp_path / "z.nc").idata.reverse["log_weight"], one.idata.reverse["log_weight"]
    )


def test_more_hidden_phases_than_the_reference_can_hold_are_reported():
    with pm.Model():
        known_fields.templates(200, 30, 3.0)
        with flagged("missed_mass"):
            pz.ais(max_evaluations=10**6, **QUIET)


def test_a_huge_coupling_is_a_hard_constraint():
    with pm.Model():
        pz.Ising("s", 0, 1e9, shape=40)
        assert_right(pz.ais(**QUIET), 780e9 + np.log(2))
