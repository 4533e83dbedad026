"""Models that are as plain as the textbook's, but whose graphs do not look it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit, logsumexp
from test_reduced import CLOSED, GROUPS, LAPLACE, estimated, groups_log_z, posterior_of

from pymc_z.graph.space import Space
from pymc_z.montecarlo.laplace import sparsity
from pymc_z.montecarlo.laplace.links import links_at
from pymc_z.structure import fields
from pymc_z.structure.density import read
from pymc_z.structure.reduction import reductions

WALKS = {
    "scaled after": (lambda z, s: pt.cumsum(z) * s + 1, 3),
    "with a drift": (lambda z, s: pt.cumsum(s + s * z), 3),
    "from a start": (lambda z, s: pt.concatenate([s[None], s * z]).cumsum()[1:], 3),
    "backwards": (lambda z, s: z[::-1].cumsum(), 3),
    "along rows": (lambda z, s: z.reshape((3, 100)).cumsum(axis=1).ravel(), 3),
    "down columns": (lambda z, s: z.reshape((100, 3)).cumsum(axis=0).ravel(), 3),
    "of growing steps": (lambda z, s: pt.cumsum(pt.exp(z)) / 300, 300),
}


@pytest.mark.parametrize("name", WALKS)
def test_a_walk_written_by_its_steps_needs_three_gradients_for_a_hessian(name):
    (walk, gradients), rng = WALKS[name], np.random.default_rng(0)
    with pm.Model() as model:
        level = walk(pm.Normal("z", shape=300), pm.HalfNormal("s", 0.01))
        pm.Poisson("y", pt.exp(level), observed=rng.poisson(3, 300))
    field = fields.latent_field(read(Space(model, integrable=True).as_written()))
    conditional, steps = fields.conditional_of(field), rng.normal(0, 0.1, (2, 300))
    np.testing.assert_allclose(field.walks.steps(field.walks.positions(steps)), steps, atol=1e-13)
    links = links_at(conditional, [np.array([-4.0])], field.walks.positions(steps)[0], rng)
    assert sparsity.layout_for(links).probes.colours == gradients


def test_such_a_walk_has_the_right_z_and_draws_of_its_steps():
    y, sums = np.random.default_rng(0).normal(size=40).cumsum(), 0.7 * np.tri(40)
    with pm.Model() as model:
        pm.Normal("y", 0.7 * pm.Normal("z", shape=40).cumsum(), 1, observed=y)
    evidence, covariance = estimated(model), np.linalg.inv(np.eye(40) + sums.T @ sums)
    assert evidence.log_z == pytest.approx(
        stats.multivariate_normal.logpdf(y, cov=np.eye(40) + sums @ sums.T)
    )
    draws = posterior_of(evidence)["z"].to_numpy().reshape(-1, 40)
    scores = (draws - covariance @ sums.T @ y) / np.sqrt(np.diag(covariance))
    assert np.abs(scores.mean(axis=0)).max() < 4.5 / len(draws) ** 0.5
    assert np.abs(scores.var(axis=0) - 1).max() < 4.5 * (2 / len(draws)) ** 0.5


CUTS = np.array([-np.inf, -1, 0, 1.2, np.inf])
FAMILIES = {
    "t with a varying scale": (
        lambda effect, y: pm.StudentT("y", nu=5, lam=pt.exp(-2 * effect), observed=y),
        lambda effect, y: stats.t.logpdf(y, 5, scale=np.exp(effect)),
        lambda effect, rng: np.exp(effect) * rng.standard_t(5, effect.shape),
    ),
    "ordered probit": (
        lambda effect, y: pm.OrderedProbit("y", effect, CUTS[1:-1], compute_p=False, observed=y),
        lambda effect, y: np.log(stats.norm.cdf(CUTS[y + 1] - effect) - stats.norm.cdf(CUTS[y] - effect)),
        lambda effect, rng: np.digitize(rng.normal(effect), CUTS[1:-1]),
    ),
    "hurdle": (
        lambda effect, y: pm.HurdlePoisson("y", 0.5, pt.exp(effect), observed=y),
        lambda effect, y: (
            np.log(0.5)
            + (y > 0) * (stats.poisson.logpmf(y, np.exp(effect)) - np.log(-np.expm1(-np.exp(effect))))
        ),
        lambda effect, rng: rng.poisson(np.exp(effect + 1)),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_random_intercepts_under_other_likelihoods(name):
    (observe, log_likelihood, simulate), rng = FAMILIES[name], np.random.default_rng(0)
    group = np.repeat(np.arange(40), 6)
    y = simulate(rng.normal(0, 0.6, 40)[group], rng)
    with pm.Model() as model:
        observe(pm.Normal("effect", pm.Normal("location"), pm.HalfNormal("scale"), shape=40)[group], y)
    grids = np.linspace(-1, 2, 76), np.linspace(0.1, 1.6, 51), np.linspace(-4.5, 4.5, 181)
    log_z = groups_log_z(lambda x: log_likelihood(x, y[:, None]).reshape(40, 6, -1).sum(axis=1), *grids)
    evidence = estimated(model)
    is_one_field = name == "hurdle" and pm.__version__.startswith("5.")  # its groups are not recognised there
    assert (LAPLACE if is_one_field else GROUPS) in evidence.notes[0]
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def test_indicators_that_choose_a_coefficients_scale_stay_outside_a_normal_field():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 12)) + rng.normal(size=(30, 1))
    y = x[:, :3] @ [1, -0.6, 0.3] + rng.normal(size=30)
    with pm.Model() as model:
        b = pm.Normal("b", 0, pt.switch(pm.Bernoulli("on", 0.3, shape=12), 2, 0.01))
        pm.Normal("y", x @ b, 1, observed=y)
    on = (np.arange(2**12)[:, None] >> np.arange(12)) & 1
    covariance = x * np.where(on, 2, 0.01)[:, None] ** 2 @ x.T + np.eye(30)
    log_p = -(np.linalg.inv(covariance) @ y @ y + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    evidence = estimated(model)
    assert CLOSED in evidence.notes[0]
    log_z = logsumexp(log_p + stats.bernoulli.logpmf(on, 0.3).sum(axis=1))
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def classes_in_schools():
    """With log Z. Given its school's effect each class is a sum over a grid, and so is each school."""
    rng, school = np.random.default_rng(0), np.repeat(np.arange(10), 8)
    y = rng.binomial(4, expit(rng.normal(0, 0.5, 10)[school] + rng.normal(0, 0.5, 80)))
    with pm.Model() as model:
        effect = pm.Normal("school", 0, pm.HalfNormal("scale"), shape=10)[school]
        pm.Binomial("y", 4, logit_p=effect + pm.Normal("class", 0, 0.5, shape=80), observed=y)
    (z, weights), scales = np.polynomial.hermite_e.hermegauss(61), np.arange(0.005, 3, 0.01)
    weights, chances = weights / weights.sum(), expit((scales[:, None] * z)[..., None] + 0.5 * z)
    classes = np.array([stats.binom.pmf(k, 4, chances) @ weights for k in range(5)])[y]
    log_p = np.log(classes.reshape(10, 8, *classes.shape[1:]).prod(axis=1) @ weights).sum(axis=0)
    return model, logsumexp(log_p + stats.halfnorm.logpdf(scales)) + np.log(0.01)


def test_the_whole_field_is_tried_after_its_groups():
    density = read(Space(classes_in_schools()[0], integrable=True).as_written())
    names = [[part.name for part in own.field.parts] for own in reductions(density, density.probe[None])]
    assert names == [["class"], ["class", "school"]]


@pytest.mark.slow
def test_a_centred_hierarchy_above_the_groups_comes_out_right():
    model, log_z = classes_in_schools()
    evidence = estimated(model)
    assert LAPLACE in " ".join(evidence.notes)
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def test_links_that_show_only_where_the_mass_is_are_found():
    """At the initial point the memory is so short that most of the Hessian rounds to 0."""
    rng, lags = np.random.default_rng(0), np.subtract.outer(*[np.arange(60)] * 2)
    y = rng.normal(np.tril(0.95 ** np.abs(lags)) @ rng.normal(size=60), 0.3)
    with pm.Model() as model:
        weights = pt.exp(-np.abs(lags) * pt.exp(-pm.Normal("log_memory", -3, 4))) * (lags >= 0)
        pm.Normal("y", weights @ pm.Normal("z", shape=60), 0.3, observed=y)
    grid = np.linspace(-2, 16, 361)
    each = (np.tril(np.exp(-np.abs(lags) * np.exp(-u))) for u in grid)
    log_p = [stats.multivariate_normal.logpdf(y, cov=own @ own.T + 0.09 * np.eye(60)) for own in each]
    evidence = estimated(model)
    assert CLOSED in evidence.notes[0]
    log_z = logsumexp(log_p + stats.norm.logpdf(grid, -3, 4)) + np.log(0.05)
    assert evidence.log_z == pytest.approx(log_z, abs=4 * evidence.se)


def test_labels_that_can_swap_names_are_summed_at_once():
    """Even where they are fewer than the coordinates of the means, which are normal given them."""
    with pm.Model() as model:
        means = pm.Normal("mean", 0, 5, shape=(3, 10))[pm.Categorical("label", np.ones(3) / 3, shape=18)]
        pm.Normal("y", means, 1, observed=np.zeros((18, 10)))
    density = read(Space(model, integrable=True).as_written())
    assert all(own.summed for own in reductions(density, density.probe[None]))
