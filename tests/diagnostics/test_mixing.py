"""The checks on chains, against series whose mixing is known."""

import numpy as np
import pytest
from verdicts import codes

from pymc_z.diagnostics.mixing import of_chains
from pymc_z.diagnostics.statistics import effective_draws


@pytest.mark.parametrize("length", [2, 4, 8, 11])
@pytest.mark.parametrize("shared", [0.0, 0.5, 0.95])
def test_short_chains_count_for_what_they_hold(length, shared):
    """``shared`` is the correlation within a chain. The variance of 800 means is good to 5%."""
    rng, chains = np.random.default_rng(length), 800
    x = rng.normal(0, shared**0.5, (chains, 1)) + rng.normal(0, (1 - shared) ** 0.5, (chains, length))
    assert effective_draws(x) == pytest.approx(chains / (shared + (1 - shared) / length), rel=4 * 0.05)


def test_a_rare_state_that_one_chain_visits_once_is_noticed():
    x = np.random.default_rng(0).normal(size=(4, 1000, 3))
    assert not of_chains(x, "abc", "")
    x[..., 2], x[1, 200:550, 2] = 0, 1
    assert codes(of_chains(x, "abc", "")) & {"not_mixed", "few_draws"}
