"""The prior over models, and the search among them, with every evidence given in closed form."""

import itertools
import math

import numpy as np
import pytest
from inclusion import conjugate_log_z, correlated_case, log_bayes_factors
from scipy import special
from verdicts import codes

from pymc_z.comparison.inclusion import search
from pymc_z.comparison.inclusion.model_space import ModelSpace, Sample, Sums, codes_of

ERRORS = 4.5


def space_of(terms, needs=(), probability=0.5):
    flags = np.zeros((terms, terms), bool)
    for term, needed in needs:
        flags[term, needed] = True
    return ModelSpace(list(map(str, range(terms))), np.full(terms, probability), flags)


def found(space, log_z, seed=0):
    """The log Bayes factors, their errors, and the problems."""
    with np.errstate(all="ignore"):
        sample, problems = search.searched(space, log_z, 0.05, np.random.default_rng(seed))
    sums = Sums(space, sample, log_z(sample.masks))
    return sums.log_bf, sums.search_se, problems


def test_an_interaction_stands_only_beside_its_main_effects():
    space = space_of(3, [(0, 1), (0, 2)])
    masks = space.enumerated()
    assert sorted(codes_of(masks)) == [0, 2, 4, 6, 7]
    assert special.expit(space.prior_log_odds) == pytest.approx([1 / 5, 3 / 5, 3 / 5])
    assert np.exp(space.log_prior(masks)) == pytest.approx(np.full(5, 1 / 5))
    assert set(codes_of(np.concatenate(space.neighbours(masks)))) == set(codes_of(masks))
    assert Sums(space, Sample.of_only(masks), np.zeros(5)).log_bf == pytest.approx(np.zeros(3))


def test_a_bayes_factor_beyond_floating_point():
    space = space_of(2, probability=0.1)
    masks = space.enumerated()
    assert Sums(space, Sample.of_only(masks), masks @ [3e4, -3e4]).log_bf == pytest.approx([3e4, -3e4])


@pytest.mark.parametrize("terms", [16, 20])
def test_a_search_against_enumeration(terms):
    log_z = conjugate_log_z(*correlated_case(terms, seed=terms, rows=120))
    log_bf, se, problems = found(space_of(terms), lambda masks: log_z[codes_of(masks)])
    assert not problems
    assert log_bf.max() > math.log(1e50)
    assert np.all(np.abs(log_bf - log_bayes_factors(log_z)) < ERRORS * se)


def test_a_search_among_interactions():
    pairs = list(itertools.combinations(range(6), 2))
    space = space_of(21, [(6 + k, main) for k, pair in enumerate(pairs) for main in pair], 0.4)
    effects, masks = np.random.default_rng(0).normal(0, 2, 21), space.enumerated()
    log_bf, se, problems = found(space, lambda masks: masks @ effects)
    assert not problems
    assert np.all(np.abs(log_bf - Sums(space, Sample.of_only(masks), masks @ effects).log_bf) < ERRORS * se)


@pytest.mark.slow
def test_the_most_terms():
    """Independent blocks of 16 terms, whose sums multiply."""
    blocks = [conjugate_log_z(*correlated_case(16, seed, rows=400), 10.0) for seed in range(4)]

    def log_z(masks):
        return sum(block[codes_of(own)] for block, own in zip(blocks, np.hsplit(masks, 4), strict=True))

    log_bf, se, problems = found(space_of(64), log_z)
    truth = np.concatenate([log_bayes_factors(block) for block in blocks])
    assert problems or np.all(np.abs(log_bf - truth) < ERRORS * se)


def test_a_search_that_cannot_finish_says_so(monkeypatch):
    monkeypatch.setattr(search, "MOST_MODELS", 2000)
    assert codes(found(space_of(30), lambda masks: np.zeros(len(masks)))[2]) == {"unfinished_search"}
