"""Problems, the parts of an error, and the checks that need only arrays."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
from scipy import signal
from verdicts import codes, flagged

import pymc_z as pz
from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.checks import WeightedRun, judged
from pymc_z.diagnostics.mixing import of_chains, of_divergences
from pymc_z.diagnostics.problem import warn_unreliable
from pymc_z.diagnostics.se_parts import SeParts

PROBLEM = pz.Problem("heavy_tail", "The tail is heavy.", "Run for longer.", 0.9, 0.7)


def test_the_wording_of_a_problem_is_its_cause_and_then_its_remedy():
    assert isinstance(PROBLEM, str)
    assert PROBLEM == "The tail is heavy. Run for longer."
    assert PROBLEM.within("In row 3:") == "In row 3: The tail is heavy. Run for longer."
    with pytest.warns(pz.ReliabilityWarning, match=r"^Beware\. The tail is heavy\. Run for longer\.$"):
        warn_unreliable([PROBLEM], "Beware.")


@pytest.mark.parametrize("again", [copy.deepcopy, lambda problem: pickle.loads(pickle.dumps(problem))])
def test_a_problem_keeps_its_fields(again):
    assert (again(PROBLEM), vars(again(PROBLEM))) == (PROBLEM, vars(PROBLEM))
    with pytest.raises(dataclasses.FrozenInstanceError):
        again(PROBLEM).code = "other"


def test_a_warning_carries_its_problems_and_none_comes_without_them():
    warn_unreliable([], "Beware.")
    with flagged("heavy_tail") as problems:
        warn_unreliable([PROBLEM.within("Here:")])
    assert (problems[0].value, problems[0].limit) == (0.9, 0.7)


def test_parts_add_in_quadrature():
    parts = SeParts(sampling=3, tail=12) + SeParts(sampling=4, normaliser=84)
    assert parts == {"sampling": 5, "tail": 12, "missed_mass": 0, "prior_mass": 0, "normaliser": 84}
    assert (parts.total, parts.shared) == (85, math.hypot(12, 84))


def test_a_signed_gap_is_excused_on_one_side():
    limit = thresholds.DISAGREEMENT * 0.1 + thresholds.NEGLIGIBLE_GAP
    assert [len(of_gap(gap, 0.1, "", "")) for gap in (-2 * limit, 0.99 * limit, 1.01 * limit)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("k", "widened", "expected"), [(0.3, False, set()), (0.6, True, set()), (0.8, True, {"heavy_tail"})]
)
def test_a_pareto_tail_widens_the_error_and_is_then_a_problem(k, widened, expected):
    quantiles = (np.arange(100_000) + 0.5) / 100_000
    finding = judged(WeightedRun(-k * np.log(quantiles), [], None, 0.0, 1.0, ""))
    assert (finding.se_parts["tail"] > 0, codes(finding)) == (widened, expected)


@pytest.mark.parametrize(
    ("shift", "stickiness", "draws", "expected"),
    [
        (0, 0, 500, set()),
        (1, 0, 500, {"not_mixed"}),
        (0, 0, 20, {"few_draws", "not_mixed"}),
        (0, 0, 5, {"few_draws"}),
        (0, 0.98, 500, {"few_draws", "not_mixed"}),
    ],
)
def test_one_poor_coordinate_among_many_is_found(shift, stickiness, draws, expected):
    x = np.random.default_rng(0).normal(size=(4, draws, 100))
    x[..., 57] = signal.lfilter([1], [1, -stickiness], x[..., 57], axis=1)
    x[0, :, 57] += shift
    found = codes(of_chains(x, list(map(str, range(100))), ""))
    assert found <= expected
    assert bool(found) == bool(expected)


def test_divergences_are_judged_as_a_share():
    assert [codes(of_divergences(count, 4000, "")) for count in (10, 11)] == [set(), {"divergences"}]
