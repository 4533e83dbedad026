"""Sweeps by a general energy's local terms, and the probes that find those."""

import known_fields
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fields import QUIET, assert_right
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_z as pz
from pymc_z.montecarlo.discrete.field import Alphabet, all_states
from pymc_z.montecarlo.discrete.general import General
from pymc_z.montecarlo.discrete.local import Local
from pymc_z.montecarlo.discrete.probing import by_local_terms
from pymc_z.runtime.batched import Callback
from pymc_z.runtime.random import streams

COUNTS = np.array([3, 3, 2, 4, 1, 3])
TABLE = np.random.default_rng(0).normal(size=(4, 4, 4))
LOCAL = {
    "matches": lambda x: 0.9 * (x[0] == x[1]) - 0.6 * (x[1] == x[3]) + 0.4 * (x[2] == x[5]) + 0.3 * x[3],
    "strong matches": lambda x: 40.0 * (x[0] == x[1]) - 35.0 * (x[1] == x[3]) + 0.3 * x[0] + 7,
    "tables": lambda x: TABLE[x[3], x[0], x[2]] + np.cos(x[1] - 2.0 * x[5]) + (x[0] == x[1]),
    "unseen from level 0": lambda x: 1.5 * (x[0] > 0) * (x[1] > 0) * x[2] * (x[3] > 0),
}


def general(log_density, counts=COUNTS):
    function = Callback(counts.size, 1, lambda x: (log_density(x.T.astype(int)), x[:, :1]))
    alphabet = Alphabet(0 * counts, np.ones_like(counts), counts)
    return General(function, alphabet, np.arange(counts.size), np.zeros((counts.size, 1)))


@pytest.mark.parametrize("name", LOCAL)
def test_the_terms_add_up_and_sweeps_keep_the_distribution(name):
    field, every, rng = by_local_terms(general(LOCAL[name])), all_states(COUNTS), np.random.default_rng(0)
    assert isinstance(field, Local)
    assert bool(field.tables.offsets.size) == ("matches" not in name)
    np.testing.assert_allclose(field.log_density(every), LOCAL[name](every), atol=1e-9)
    p = softmax(LOCAL[name](every))
    x = every.take(rng.choice(p.size, 50_001, p=p), axis=1)
    before = x.copy()
    field.sweep(x, 2, streams(rng))
    field.there_and_back(x, 1.0, streams(rng))
    assert np.mean(np.any(x != before, axis=0)) > 0.5
    seen = np.bincount(np.cumprod([1, *COUNTS[:-1]]) @ x, minlength=p.size)
    assert (
        2 * np.minimum(stats.binom.cdf(seen, 50_001, p), stats.binom.sf(seen - 1, 50_001, p)).min()
        > 1e-3 / p.size
    )


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: np.sin(x.sum(axis=0)),
        lambda x: np.where(x[0] + x[1] == 3, -np.inf, 0.0),
        lambda x: 1e9 * (x[0] == x[1]),
    ],
    ids=["wide", "impossible", "huge"],
)
def test_other_energies_are_left_as_they_are(log_density):
    field = general(log_density)
    assert by_local_terms(field) is field


def test_one_unit_has_no_pairs():
    field = by_local_terms(general(lambda x: 0.5 * x[0], np.array([5])))
    assert field.log_sum() == pytest.approx(logsumexp(0.5 * np.arange(5)))


def test_a_term_that_only_the_likely_states_feel_is_not_lost():
    size, pull, bonus = 40, 2.0, 3.0
    pattern = np.random.default_rng(0).choice([-1, 1], size)

    def energy(s):
        return -pull * (s @ pattern) - bonus * pt.eq(s @ pattern, size)

    with pm.Model():
        pz.Energy("s", energy=energy, support="spin", shape=size)
        evidence = pz.ais(**QUIET)
    plain = known_fields.mean_field(size, 0, pull)
    assert_right(evidence, np.logaddexp(plain, pull * size + np.log(np.expm1(bonus))))


@pytest.mark.parametrize(("width", "bonus"), [(17, 12.0), (20, 14.0)])
def test_a_reward_for_a_pattern_that_the_other_terms_make_rare_is_not_lost(width, bonus):
    size, coupling = 40, 0.1
    pattern, link = np.random.default_rng(0).choice([-1, 1], width), np.log(2 * np.cosh(coupling))

    def energy(s):
        return -coupling * (s[1:] @ s[:-1]) - bonus * pt.eq(s[:width] @ pattern, width)

    with pm.Model():
        pz.Energy("s", energy=energy, support="spin", shape=size)
        evidence = pz.estimate_z(**QUIET)
    rewarded = np.log(np.expm1(bonus)) + coupling * pattern[1:] @ pattern[:-1] + (size - width) * link
    assert_right(evidence, np.logaddexp(np.log(2) + (size - 1) * link, rewarded))
