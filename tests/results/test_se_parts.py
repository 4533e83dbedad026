"""The parts of an error add up to it, however the result came about, and pooling shrinks only sampling."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
from verdicts import codes, flagged

import pymc_z as pz


def run(log_z=0.0, method="ais", **parts):
    return pz.Evidence(log_z, math.hypot(*parts.values()), method=method, se_parts=parts)


def assert_parts(evidence, **expected):
    assert {name: se for name, se in evidence.se_parts.items() if se} == pytest.approx(expected, nan_ok=True)
    assert math.hypot(*evidence.se_parts.values()) == pytest.approx(evidence.se, nan_ok=True)


@pytest.mark.parametrize("se", [0.1, 1e-200, math.inf, math.nan])
def test_an_error_given_by_hand_has_no_known_source(se):
    assert_parts(pz.Evidence(1.0, se), unspecified=se)


def test_four_parts_are_always_there():
    assert pz.Evidence(1.0, 0).se_parts == {"sampling": 0, "tail": 0, "missed_mass": 0, "prior_mass": 0}


def test_a_negative_error_is_refused():
    with pytest.raises(pz.PymcZError, match="must not be negative"):
        pz.Evidence(1.0, -0.1)


def test_the_parts_follow_a_replaced_error():
    first = run(sampling=0.3, tail=0.4)
    assert_parts(dataclasses.replace(first, log_z=2.0), sampling=0.3, tail=0.4)
    assert_parts(dataclasses.replace(first, se=1.3), sampling=0.3, tail=0.4, unspecified=1.2)
    assert_parts(dataclasses.replace(first, se=math.inf), sampling=0.3, tail=0.4, unspecified=math.inf)
    assert_parts(dataclasses.replace(first, se=0.1), unspecified=0.1)
    assert_parts(dataclasses.replace(first, se=0))


def test_the_parts_are_read_only():
    evidence = pz.Evidence(0.0, 0.1, se_parts=(given := {"sampling": 0.1}))
    given["sampling"] = 5
    with pytest.raises(TypeError):
        evidence.se_parts["sampling"] = 5
    assert_parts(evidence, sampling=0.1)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_results_pickle_and_copy(copied):
    problem = pz.Problem("heavy_tail", "Heavy.", "Run on.", 0.9, 0.7)
    evidence = copied(dataclasses.replace(run(sampling=0.3, tail=0.4), problems=[problem]))
    assert_parts(evidence, sampling=0.3, tail=0.4)
    assert vars(evidence.problems[0]) == vars(problem)
    with flagged("heavy_tail"):
        factor, table = pz.bayes_factor(evidence, run()), pz.compare({"only": evidence})
    assert codes(copied(factor)) == codes(copied(table).attrs["problems"]) == {"heavy_tail"}


def test_pooling_shrinks_sampling_alone():
    shared = {"tail": 0.01, "missed_mass": 0.02, "prior_mass": 0.03, "normaliser": 0.04, "unspecified": 0.05}
    assert_parts(pz.pool(run(i / 100, sampling=0.1, **shared) for i in range(4)), sampling=0.05, **shared)


def test_shared_errors_do_not_shrink_for_having_other_names():
    assert pz.pool([run(0.0, tail=0.1), run(0.01, unspecified=0.1, sampling=1e-5)]).se == pytest.approx(0.1)


def test_a_bridge_keeps_its_error_through_pools_of_pools():
    mixed = pz.pool([run(0.0, "bridge", sampling=0.1), run(0.01, sampling=0.1)])
    assert_parts(mixed, sampling=0.05, trace=0.05)
    other = pz.pool([run(0.02, "bridge", sampling=0.1), run(0.03, sampling=0.1)])
    assert_parts(pz.pool([mixed, other]), sampling=0.05 / np.sqrt(2), trace=0.05)


@pytest.mark.parametrize(
    ("method", "parts"),
    [("given", {"sampling": 0.05}), ("bridge", {"unspecified": 0.1}), ("exact", {"unspecified": 0.1})],
)
def test_errors_given_by_hand_are_pooled_as_their_methods_would_be(method, parts):
    assert_parts(pz.pool(pz.Evidence(i / 100, 0.1, method=method) for i in range(4)), **parts)


def test_a_pool_says_why_it_is_not_reliable():
    with flagged("unspecified"):
        assert not pz.pool([pz.Evidence(0.0, 0.1), pz.Evidence(0.01, 0.1, reliable=False)]).reliable
    with flagged("disagreement"):
        (problem,) = pz.pool([pz.Evidence(0.0, 0.01), pz.Evidence(0.1, 0.01)]).problems
    assert problem.value == pytest.approx(50, rel=0.01)
    assert problem.value > problem.limit
