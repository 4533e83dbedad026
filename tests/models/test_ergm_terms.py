"""Every term against a direct count, and its change statistics against differences of counts."""

import copy
import itertools
import pickle
from collections import Counter

import cloudpickle
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from graph_counts import chains_of, dyads, geometric, over_dyads, partners, random_graph
from scipy.special import comb

from pymc_z import terms as t
from pymc_z.errors import InputError
from pymc_z.models.ergm.summaries import summaries


def two_stars(y, i, j):
    return y[i].sum() + y[j].sum()


def cases(n, directed):
    """Terms, each with a function that counts its statistics; and the nodes."""
    rng = np.random.default_rng(n)
    kind, age, x = np.resize(["b", "c", "a"], n), rng.normal(size=n), rng.normal(size=(n, n))
    x, same = x if directed else x + x.T, kind[:, None] == kind

    def by(*weights):
        return lambda y: [over_dyads(y * w, directed) for w in weights]

    def shared(way, tied):
        return lambda y: over_dyads(geometric(partners(y, way), 0.7) * (y if tied else 1), directed)

    found = [
        ("edges", by(1)),
        (t.NodeMatch("kind"), by(same)),
        (t.NodeMatch("kind", levels=["a", "c"], name="ac"), by(same & (kind != "b"))),
        (t.NodeMatch("kind", diff=True), by(*(same & (kind == k) for k in "abc"))),
        (t.NodeFactor("kind"), by(*(np.add.outer(kind == k, 1 * (kind == k)) for k in "bc"))),
        (t.NodeCov("age"), by(age[:, None] + age)),
        (t.AbsDiff("age"), by(abs(age[:, None] - age))),
        (t.AbsDiff("age", pow=2), by((age[:, None] - age) ** 2)),
        (t.EdgeCov(x), by(x)),
        (t.GWESP(0.7), shared("OTP", True)),
        (t.GWDSP(0.7), shared("OTP", False)),
        (t.GWESP(0), lambda y: over_dyads(y * (y @ y > 0), directed)),
    ]
    for mode, axis in [("in", 0), ("out", 1)] if directed else [(None, 0)]:
        found += [
            (t.KStar([2, 3], mode), lambda y, a=axis: [comb(y.sum(a), k).sum() for k in (2, 3)]),
            (t.Degree([0, 2], mode), lambda y, a=axis: [(y.sum(a) == d).sum() for d in (0, 2)]),
            (t.GWDegree(0.4, mode), lambda y, a=axis: geometric(y.sum(a), 0.4).sum()),
        ]
    if directed:
        found += [
            ("mutual", lambda y: (y * y.T).sum() / 2),
            ("ttriple", lambda y: (y @ y * y).sum()),
            ("ctriple", lambda y: np.trace(y @ y @ y) / 3),
            ("triangles", lambda y: (y @ y * y).sum() + np.trace(y @ y @ y) / 3),
            (t.NodeCov("age", "out"), by(age[:, None])),
            (t.NodeFactor("kind", "in", levels="a"), by(kind == "a")),
        ]
        for way in "ITP", "OSP", "ISP":
            found += [(t.GWESP(0.7, way), shared(way, True)), (t.GWDSP(0.7, way), shared(way, False))]
    else:
        found += [
            ("triangles", lambda y: np.trace(y @ y @ y) / 6),
            (t.Custom("two_stars", two_stars), lambda y: comb(y.sum(0), 2).sum()),
        ]
    chains = chains_of([term for term, _ in found], pd.DataFrame({"kind": kind, "age": age}), directed)
    return chains, lambda y: np.hstack([count(y) for _, count in found])


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("n", [9, 70])
def test_statistics_match_direct_counts_and_stay_so_along_a_chain(n, directed):
    (chains, count), rng = cases(n, directed), np.random.default_rng(0)
    for density in 0, 0.1, 0.5, 1:
        state = chains.state_of(y := random_graph(n, density, directed, rng))
        np.testing.assert_array_equal(chains.row_of(state), y)
        np.testing.assert_allclose(chains.statistics(state), count(y), atol=1e-8)
        kept = copy.deepcopy(state)
        last = chains.run(state, np.zeros((2, len(chains.names))), 1000, rng)[-1]
        np.testing.assert_allclose(last, count(chains.row_of(state).astype(int)), atol=1e-7)
        np.testing.assert_array_equal(chains.row_of(kept), y)


@pytest.mark.parametrize("directed", [False, True])
def test_change_statistics_match_differences_of_counts(directed):
    chains, count = cases(8, directed)
    y, expected = random_graph(8, 0.4, directed, np.random.default_rng(1)), []
    for i, j in dyads(8, directed):
        tie = np.zeros_like(y)
        tie[i, j], tie[j, i] = 1, not directed
        expected.append([*count(y | tie) - count(y & ~tie), y[i, j], 1 - y[i, j]])
    np.testing.assert_allclose(np.column_stack(chains.changes(chains.state_of(y))), expected, atol=1e-9)


def test_equal_changes_are_merged_across_many_dyads():
    chains = chains_of(["edges", t.NodeMatch(np.arange(400) < 100)], 400)
    y = random_graph(400, 0.01, False, np.random.default_rng(0))
    rows, on, off = chains.changes(chains.state_of(y))
    assert rows.tolist() == [[1, 1], [1, 0]]
    assert (on[1], on[1] + off[1], on.sum()) == (y[:100, 100:].sum(), 30_000, y.sum() / 2)


def test_karate_has_the_statistics_that_r_gives():
    karate = nx.karate_club_graph()
    formula = (
        "edges + triangle + kstar(2) + gwesp(0.2, fixed=TRUE) + gwdsp(0.2) + gwdegree(0.2) + nodematch(club)"
    )
    chains = chains_of(formula, karate)
    found = dict(zip(chains.names, chains.statistics_of([nx.to_numpy_array(karate)])[0], strict=True))
    by_r = {"edges": 78, "triangles": 45, "kstar2": 528, "gwesp.fixed.0.2": 73.4385522}
    by_r |= {"gwdsp.fixed.0.2": 358.3792424, "gwdeg.fixed.0.2": 40.8124561, "nodematch.club": 67}
    assert found == pytest.approx(by_r)


def test_an_error_in_a_term_of_ones_own_is_not_lost():
    """It comes only on dense graphs, which the trial at its declaration does not reach."""
    chains = chains_of([t.Custom("dense", lambda y, i, j: 1 / int(y.sum() < 24))], 6)
    with pytest.raises(InputError, match="'dense' raised"):
        chains.extremes()


def test_a_term_of_ones_own_is_compiled_again_after_pickling():
    chains = chains_of([t.Custom("two_stars", two_stars)], 5)
    assert chains.of_extremes.tolist() == [[0], [30]]
    assert pickle.loads(cloudpickle.dumps(chains)).of_extremes.tolist() == [[0], [30]]


@pytest.mark.parametrize("directed", [False, True])
def test_summaries_match_networkx(directed):
    n, rng = 70, np.random.default_rng(2)
    graphs = [random_graph(n, density, directed, rng) for density in (0, 0.02, 0.1, 1)]
    found = summaries(chains_of("edges", n, directed), graphs)
    for row, y in enumerate(graphs):
        graph = nx.from_numpy_array(y, create_using=nx.DiGraph if directed else nx.Graph)
        far = dict(nx.shortest_path_length(graph))
        expected = {
            **({"in-degree": y.sum(0), "out-degree": y.sum(1)} if directed else {"degree": y.sum(0)}),
            "edgewise shared partners": [(y[i] * y[:, j]).sum() for i, j in graph.edges],
            "geodesic distance": [far[i].get(j, "inf") for i, j in dyads(n, directed)],
            "core number": nx.core_number(graph).values(),
            "model statistics": itertools.repeat("edges", graph.number_of_edges()),
        }
        assert list(found) == list(expected)
        for name, (labels, counts) in found.items():
            assert Counter(dict(zip(labels, counts[row], strict=True))) == Counter(expected[name]), name
