"""The search and the proposals for a density that gives values alone."""

import numpy as np
import pytest
from scipy import special, stats

from pymc_z.montecarlo.adaptive import peaks
from pymc_z.montecarlo.adaptive.marginal import Marginal, walked
from pymc_z.montecarlo.adaptive.proposal import Blend, fit_proposals
from pymc_z.montecarlo.adaptive.rounds import Adaptation, around
from pymc_z.montecarlo.adaptive.straightening import fit_bends, fit_skew
from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.weights import effective_size, log_mean, standard_error

norm = stats.norm.logpdf


def marginal_of(log_density, levels, scale=3.0):
    levels = np.array(levels, float)
    return Marginal(log_density, Dequantisation(levels), np.full(levels.size, scale), 1e5)


def funnel(x):
    return norm(x[:, 0]) + norm(x[:, 1], x[:, 0] ** 2, np.exp(x[:, 0])) + stats.gumbel_l.logpdf(x[:, 2])


def funnel_draws(count, rng):
    first = rng.normal(size=count)
    return np.column_stack([first, rng.normal(first**2, np.exp(first)), -rng.gumbel(size=count)])


def switched(x):
    """A normal whose mean follows a label of three levels, beside a coin."""
    odds = np.log([0.2, 0.3, 0.5])[x[:, 1].astype(int)] + np.log([0.9, 0.1])[x[:, 2].astype(int)]
    return odds + norm(x[:, 0], x[:, 1], 0.7)


def switched_draws(count, rng):
    label = rng.choice(3, count, p=[0.2, 0.3, 0.5])
    return np.column_stack([rng.normal(label, 0.7), label, rng.random(count) < 0.1])


CASES = {"funnel": (funnel, funnel_draws, [0, 0, 0]), "switched": (switched, switched_draws, [0, 3, 2])}


@pytest.mark.parametrize("fit", [fit_skew, fit_bends])
def test_a_map_has_its_inverse_and_its_jacobian(fit):
    x = funnel_draws(4000, np.random.default_rng(0))
    own, points = fit(x, np.full(len(x), 1 / len(x))), 2 * x[:20]
    y, log_slope = own.forward(points)
    assert not np.allclose(log_slope, log_slope[0])
    np.testing.assert_allclose(own.backward(y), points, atol=1e-9)
    columns = [
        (own.forward(points + step)[0] - own.forward(points - step)[0]) / 2e-6 for step in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(np.linalg.slogdet(np.stack(columns, axis=2))[1], log_slope, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_proposal_has_the_density_of_its_draws(name):
    (log_density, draw, levels), rng = CASES[name], np.random.default_rng(1)
    close, wide = fit_proposals(marginal_of(log_density, levels), draw(4000, rng), np.ones(4000), True, rng)
    for proposal in close, Blend(np.array([0.3, 0.7]), [close, wide]):
        log_weights = log_density(x := proposal.draw(40_000, rng)) - proposal.log_density(x)
        assert effective_size(log_weights) > 0.4 * len(x) or proposal is not close
        assert log_mean(log_weights) == pytest.approx(0, abs=4 * standard_error(log_weights))


@pytest.mark.parametrize("name", CASES)
def test_a_walk_leaves_the_density_unchanged(name):
    (log_density, draw, levels), rng = CASES[name], np.random.default_rng(2)
    after = walked(marginal_of(log_density, levels), before := draw(20_000, rng), 12, rng)
    assert np.mean((after != before).any(axis=1)) > 0.8
    changes = np.tanh(after - 0.5) - np.tanh(before - 0.5)
    assert np.all(np.abs(changes.mean(axis=0)) < 4 * changes.std(axis=0) / len(changes) ** 0.5)


def searched(marginal, rng):
    starts = rng.normal(0, 3, (peaks.MOST_CLIMBS, marginal.dim))
    return peaks.find_peaks(marginal, peaks.highest_peak(marginal, starts[:1]), starts, 0, rng)


def test_every_copy_of_a_mode_is_found_and_weighed():
    def copies(x):
        return special.logsumexp([norm(x, centre, 0.05) for centre in (-2, 2)], axis=0).sum(axis=1)

    marginal, rng = marginal_of(copies, [0, 0, 0]), np.random.default_rng(3)
    found = searched(marginal, rng)
    assert len(found) == 8
    first = around(marginal, found, rng)
    proposal = Adaptation(marginal, marginal, first, True, rng).run(Blend(np.ones(1), [first]), 0.0)
    log_weights = copies(x := proposal.draw(8000, rng)) - proposal.log_density(x)
    assert standard_error(log_weights) < 0.05
    assert log_mean(log_weights) == pytest.approx(np.log(8), abs=4 * standard_error(log_weights))


def test_a_rugged_density_is_given_up():
    rugged = marginal_of(lambda x: np.sum(8 * np.cos(9 * x) - x**2 / 18, axis=1), [0, 0])
    assert searched(rugged, np.random.default_rng(4)) is None
