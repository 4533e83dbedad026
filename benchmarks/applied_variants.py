"""Other spellings of reducible models, and models that only look reducible. Used as in applied_models."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from applied_answers import (
    Answer,
    Array,
    Known,
    Recipe,
    axis,
    by_fixed_grid,
    by_grid,
    by_importance,
    diagonal,
    filtered,
    half_normal,
    linear_normal,
    mixed_normal,
    normal,
    standard_nodes,
    subsets,
)
from applied_models import selection_model
from scipy import special, stats

# One model, several spellings


def _varying_intercepts(groups: int, intercepts: Callable[[Any, Any, Array], Any]) -> Recipe:
    """``intercepts`` makes each row's from their mean, their scale and the rows' groups."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(groups), rng.integers(1, 10, groups)))
    x = rng.normal(size=len(group))
    y = rng.normal(rng.normal(1, 0.7, groups)[group] + 0.5 * x)
    with pm.Model() as model:
        mean = intercepts(pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 1), group) + pm.Normal("b", 0, 2) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)

    def answer() -> Answer:
        ones = np.ones((len(x), 1))
        log_p = mixed_normal(y, group, ones, np.column_stack([ones, x]))

        def log_f(tau: Array, noise: Array) -> Array:
            fit = log_p(diagonal(np.exp(tau)), diagonal(5, 2), np.exp(noise))
            return fit + half_normal(tau) + half_normal(noise)

        return by_grid(log_f, [-0.4, 0])

    return model, answer


@Known
def centred(groups: int = 60) -> Recipe:
    return _varying_intercepts(groups, lambda mu, tau, group: pm.Normal("a", mu, tau, shape=groups)[group])


@Known
def non_centred(groups: int = 60) -> Recipe:
    return _varying_intercepts(groups, lambda mu, tau, group: mu + tau * pm.Normal("z", shape=groups)[group])


@Known
def design_matrix(groups: int = 60) -> Recipe:
    return _varying_intercepts(
        groups, lambda mu, tau, group: np.eye(groups)[group] @ pm.Normal("a", mu, tau, shape=groups)
    )


def _regression(rows: int, mean: Callable[[Array], Any]) -> tuple[Callable[[], None], Callable[[], Answer]]:
    """What adds the regression to the model in context, and its answer."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 6)) + rng.normal(size=(rows, 1))
    y = x @ rng.normal(size=6) + rng.normal(size=rows)

    def add() -> None:
        pm.Normal("y", mean(x), pm.HalfNormal("sigma", 1), observed=y)

    log_p = linear_normal(x, y)
    return add, lambda: by_grid(lambda u: log_p(np.full(6, 2), np.exp(u)) + half_normal(u), [0])


def _dot(x: Array) -> Any:
    return pt.dot(x, pm.Normal("b", 0, 2, shape=6))


@Known
def dot_product(rows: int = 5000) -> Recipe:
    add, answer = _regression(rows, _dot)
    with pm.Model() as model:
        add()
    return model, answer


@Known
def sum_of_terms(rows: int = 5000) -> Recipe:
    add, answer = _regression(rows, lambda x: sum(pm.Normal(f"b{k}", 0, 2) * x[:, k] for k in range(6)))
    with pm.Model() as model:
        add()
    return model, answer


# Groups


def _logistic_groups(groups: int, slopes: bool) -> Recipe:
    """Four binary rows a group, at the same four doses, so that the answer needs only 16 patterns."""
    rng, dose = np.random.default_rng(0), np.array([-1.5, -0.5, 0.5, 1.5])
    logits = rng.normal(-0.3, 1.5, (groups, 1)) + rng.normal(0.8, 0.7 * slopes, (groups, 1)) * dose
    y = rng.binomial(1, special.expit(logits))
    group, x = np.repeat(np.arange(groups), 4), np.tile(dose, groups)
    with pm.Model() as model:
        intercept = pm.Normal("a", 0, 2) + pm.HalfNormal("tau", 1) * pm.Normal("z", shape=groups)[group]
        slope = pm.Normal("b", 0, 2)
        if slopes:
            slope = slope + pm.HalfNormal("slope_tau", 1) * pm.Normal("slope_z", shape=groups)[group]
        pm.Bernoulli("y", logit_p=intercept + slope * x, observed=y.ravel())
    patterns, counts = np.unique(y, axis=0, return_counts=True)
    z, log_w = (np.array(list(itertools.product(a, repeat=1 + slopes))) for a in standard_nodes(25, 6))

    def log_f(a: Array, b: Array, *logs: Array) -> Array:
        effects = np.exp(np.column_stack(logs))[:, None] * z
        intercept, slope = a[:, None, None] + effects[..., :1], b[:, None, None] + slopes * effects[..., -1:]
        logit = intercept + slope * dose
        given_z = logit @ patterns.T + special.log_expit(-logit).sum(axis=2, keepdims=True)
        fit = np.log(np.exp(log_w.sum(axis=1)) @ np.exp(given_z)) @ counts
        return fit + normal(a, 0, 2) + normal(b, 0, 2) + half_normal(np.array(logs)).sum(axis=0)

    return model, lambda: by_importance(log_f, [-0.3, 0.8, 0.4, -0.4][: 3 + slopes], 2**13)


@Known
def logistic_intercepts(groups: int = 200) -> Recipe:
    return _logistic_groups(groups, slopes=False)


@Known
def logistic_slopes(groups: int = 200) -> Recipe:
    return _logistic_groups(groups, slopes=True)


@Known
def normal_means(groups: int = 5000) -> Recipe:
    rng = np.random.default_rng(0)
    noise = rng.uniform(0.5, 2, groups)
    y = rng.normal(rng.normal(1, 1, groups), noise)
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=groups)
        pm.Normal("y", theta, noise, observed=y)

    def log_f(mu: Array, tau: Array) -> Array:
        fit = normal(y, mu[:, None], np.hypot(noise, np.exp(tau)[:, None])).sum(axis=1)
        return fit + normal(mu, 0, 5) + half_normal(tau, 2)

    return model, lambda: by_grid(log_f, [1, 0], 24, reach=10)


@Known
def two_blocks(rows: int = 500) -> Recipe:
    """A regression, and forty counts with rates of their own, that share nothing."""
    add, regression = _regression(rows, _dot)
    counts = np.random.default_rng(1).negative_binomial(2, 1 / 3, 40)
    with pm.Model() as model:
        add()
        pm.Poisson("counts", pm.Gamma("rate", 2, 0.5, shape=40), observed=counts)

    def answer() -> Answer:
        log_z, error = regression()
        return log_z + stats.nbinom.logpmf(counts, 2, 1 / 3).sum(), error

    return model, answer


@Known
def shared_noise(groups: int = 50) -> Recipe:
    """The groups' means are independent in the prior, and tied only by the scale of the noise."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 2, (groups, 1)), 0.7, (groups, 3))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 2, shape=(groups, 1)), pm.HalfNormal("sigma", 1), observed=y)

    @np.vectorize
    def log_f(u: float) -> Array:
        return stats.multivariate_normal(cov=4 + math.exp(2 * u) * np.eye(3)).logpdf(y).sum() + half_normal(u)

    return model, lambda: by_grid(log_f, [-0.4])


@Known
def coupled_groups(groups: int = 40) -> Recipe:
    """A potential holds the sum of the groups' log rates near 0. Its Fourier transform parts them again."""
    rng, slack = np.random.default_rng(0), 0.5
    effects = rng.normal(0, 0.6, groups)
    y = rng.poisson(3 * np.exp(effects - effects.mean()))
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau", 1), shape=groups)
        pm.Potential("balance", -((effect.sum() / slack) ** 2) / 2)
        pm.Poisson("y", 3 * pt.exp(effect), observed=y)
    z, log_w = standard_nodes(201)

    @np.vectorize
    def log_f(u: float) -> Array:
        logs = math.exp(u) * z
        mass = np.exp(stats.poisson.logpmf(y[:, None], 3 * np.exp(logs)) + log_w)
        each = mass.sum(axis=1, keepdims=True)
        # The transform's width is the smaller of the potential's and of the sum's.
        spread = math.hypot(slack, math.sqrt((mass / each @ logs**2 - (mass / each @ logs) ** 2).sum()))
        t, step = np.linspace(-12 / spread, 12 / spread, 121, retstep=True)
        waves = (mass / each @ np.exp(1j * logs[:, None] * t)).prod(axis=0).real
        return np.log(each).sum() + np.log(step * waves @ np.exp(normal(t, 0, 1 / slack))) + half_normal(u)

    return model, lambda: by_grid(log_f, [-0.5], reach=12)


# Chains and trees


@Known
def ar_counts(steps: int = 200) -> Recipe:
    """The answer is a filter on a grid of states."""
    rng, path = np.random.default_rng(0), [0.0]
    for shock in rng.normal(0, 0.4, steps - 1):
        path.append(0.8 * path[-1] + shock)
    y = rng.poisson(np.exp(1 + np.array(path)))
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma", 1)
        h = pm.AR("h", rho=rho[None], sigma=sigma, init_dist=pm.Normal.dist(0, 1), shape=steps)
        pm.Poisson("y", pt.exp(pm.Normal("level", 0, 2) + h), observed=y)
    states, spacing = np.linspace(-4, 5, 76, retstep=True)  # of level + h
    likelihoods = stats.poisson.pmf(y[:, None], np.exp(states))

    def log_f(level: Array, angle: Array, sigma: Array) -> Array:
        h = states - level[:, None]
        means = np.tanh(angle)[:, None] * h
        moves = spacing * np.exp(normal(h[:, None], means[..., None], np.exp(sigma)[:, None, None]))
        moves /= np.maximum(1, moves.sum(axis=2, keepdims=True))  # where a step is finer than the grid
        fit = filtered(spacing * np.exp(normal(h)), lambda b: (b[:, None] @ moves)[:, 0], likelihoods)
        return fit + normal(level, 0, 2) - np.log(2 * np.cosh(angle) ** 2) + half_normal(sigma)

    return model, lambda: by_importance(log_f, [1, 1.1, -0.9], 2**11, rounds=2)


@Known
def three_states(steps: int = 150) -> Recipe:
    """A hidden Markov model with unknown moves and means. The answer adds up the six orders of the means."""
    rng, centres, path = np.random.default_rng(0), np.array([-3.0, 0, 3]), [0]
    for _ in range(steps - 1):
        path.append(rng.choice(3, p=0.1 + 0.7 * np.eye(3)[path[-1]]))
    y = rng.normal(centres[path])
    with pm.Model() as model:
        moves = pm.Dirichlet("moves", np.ones((3, 3)))
        state = pm.Categorical("state", np.full(3, 1 / 3), shape=steps)
        pm.Potential("chain", pt.log(3 * moves[state[:-1], state[1:]]).sum())
        pm.Normal("y", pm.Normal("mean", centres, 2)[state], 1, observed=y)
    orders = np.array(list(itertools.permutations(centres)))

    def log_f(*each: Array) -> Array:
        means, logits = np.column_stack(each[:3]), np.zeros((len(each[0]), 3, 3))
        logits[:, ~np.eye(3, dtype=bool)] = np.column_stack(each[3:])
        matrix, likelihoods = special.softmax(logits, axis=2), np.exp(normal(y[:, None, None], means))
        fit = filtered(np.full(3, 1 / 3), lambda b: (b[:, None] @ matrix)[:, 0], likelihoods)
        fit += special.logsumexp(normal(means[:, None], orders, 2).sum(axis=2), axis=1)
        fit += 3 * math.log(2) + np.log(matrix).sum(axis=(1, 2))
        return np.where((np.diff(means) > 0).all(axis=1), fit, -np.inf)

    return model, lambda: by_importance(log_f, [*centres] + [-2] * 6)


@Known
def tree_labels(nodes: int = 127) -> Recipe:
    """Each node of a binary tree keeps its parent's label or flips it. The answer passes messages up."""
    rng, parent = np.random.default_rng(0), (np.arange(1, nodes) - 1) // 2
    labels = [0]
    for above in parent:
        labels.append(labels[above] ^ (rng.random() < 0.15))
    y = rng.normal(2.0 * np.array(labels) - 1)
    with pm.Model() as model:
        flip, label = pm.Beta("flip", 2, 8), pm.Bernoulli("label", 0.5, shape=nodes)
        pm.Potential("tree", pt.log(2 * pt.switch(pt.eq(label[1:], label[parent]), 1 - flip, flip)).sum())
        pm.Normal("y", pm.LogNormal("gap", 0, 0.5) * (2 * label - 1), 1, observed=y)

    def log_f(flip: Array, gap: Array) -> Array:
        flips, stays = special.log_expit(flip), special.log_expit(-flip)
        below = normal(y[:, None, None], np.outer([-1, 1], np.exp(gap)))
        for node in range(nodes - 1, 0, -1):
            below[parent[node - 1]] += np.logaddexp(below[node] + stays, below[node, ::-1] + flips)
        priors = 2 * flips + 8 * stays - special.betaln(2, 8) + normal(gap, 0, 0.5)
        return np.logaddexp(*below[0]) - math.log(2) + priors

    return model, lambda: by_grid(log_f, [-1.7, 0])


# Independent discrete latents


@Known
def occupancy(sites: int = 200) -> Recipe:
    """Whether each site is occupied, from four visits that may miss the species."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=sites)
    y = rng.binomial(1, 0.4 * rng.binomial(1, special.expit(0.3 + x))[:, None], (sites, 4))
    with pm.Model() as model:
        logit = pm.Normal("a", 0, 1.5) + pm.Normal("b", 0, 1.5) * x
        present = pm.Bernoulli("present", logit_p=logit, initval=np.ones(sites, int))
        pm.Bernoulli("y", present[:, None] * pm.Beta("detection", 1, 1), observed=y)
    seen = y.sum(axis=1)[:, None]

    def log_f(a: Array, b: Array, detection: Array) -> Array:
        chance, p = special.expit(a + b * x[:, None]), special.expit(detection)
        fit = np.log(chance * p**seen * (1 - p) ** (4 - seen) + (1 - chance) * (seen == 0)).sum(axis=0)
        return fit + normal(a, 0, 1.5) + normal(b, 0, 1.5) + np.log(p * (1 - p))

    return model, lambda: by_grid(log_f, [0.3, 1, -0.4], 24, reach=12)


@Known
def n_mixture(sites: int = 60) -> Recipe:
    """Each site's number of animals, up to 60, from three counts that miss some."""
    rng = np.random.default_rng(0)
    y = rng.binomial(rng.poisson(5, (sites, 1)), 0.6, (sites, 3))
    with pm.Model() as model:
        counts = pm.Poisson.dist(pm.Gamma("density", 2, 0.4))
        animals = pm.Truncated("animals", counts, upper=60, shape=sites, initval=y.max(axis=1) + 1)
        pm.Binomial("y", animals[:, None], pm.Beta("detection", 2, 2), observed=y)
    n, totals = np.arange(61), y.sum(axis=1)[:, None]
    with np.errstate(divide="ignore"):
        ways = np.log(special.comb(n, y[..., None])).sum(axis=1)

    @np.vectorize
    def log_f(density: float, detection: float) -> Array:
        hit, miss = special.log_expit([detection, -detection])
        terms = ways + totals * hit + (3 * n - totals) * miss + stats.poisson.logpmf(n, math.exp(density))
        priors = (
            stats.gamma.logpdf(math.exp(density), 2, scale=2.5) + density + math.log(6) + 2 * (hit + miss)
        )
        kept = sites * stats.poisson.logcdf(60, math.exp(density))
        return special.logsumexp(terms, axis=1).sum() - kept + priors

    return model, lambda: by_grid(log_f, [1.6, 0.4])


@Known
def block_spike_and_slab(blocks: int = 5) -> Recipe:
    """Five indicators a block. Columns correlate at 0.9 within a block, and are orthogonal between them."""
    rng, rows = np.random.default_rng(0), 20 * blocks
    directions = np.linalg.qr(rng.normal(size=(rows, 5 * blocks)))[0]
    x = 10 * directions @ np.kron(np.eye(blocks), np.linalg.cholesky(0.9 + 0.1 * np.eye(5)).T)
    y = x[:, ::7] @ np.resize([1.5, -1, 0.6, 0.3], x[:, ::7].shape[1]) + rng.normal(size=rows)

    def answer() -> Answer:
        return sum(subsets(block, y, 0.3, 5) for block in np.split(x, blocks, axis=1)) + normal(y).sum(), 0

    return selection_model(x, y), answer


# Several modes


@Known
def two_lines(rows: int = 40) -> Recipe:
    """A Student-t regression of points on two crossing lines, each of which is a mode with real mass."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=rows // 2), rng.normal(0, 0.3, rows // 2)
    x, y = np.tile(x, 2), np.concatenate([2 * x + noise, -2 * x - noise])
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 2) + pm.Normal("b", 0.5, 2) * x
        pm.StudentT("y", nu=2, mu=mean, sigma=0.3, observed=y)

    def log_f(a: Array, b: Array) -> Array:
        fit = stats.t.logpdf(y[:, None], 2, a + b * x[:, None], 0.3).sum(axis=0)
        return fit + normal(a, 0, 2) + normal(b, 0.5, 2)

    width = 2 / math.sqrt(rows)
    return model, lambda: by_fixed_grid(log_f, lambda n: [axis(c, width, 8, n) for c in ([0], [-2, 2])], 120)


@Known
def one_factor(rows: int = 100) -> Recipe:
    """The loadings and the scores can change sign together. The answer doubles the integral over one sign."""
    rng, loadings = np.random.default_rng(0), np.array([1, 0.8, -0.7, 0.6, 0.9])
    y = rng.normal(rng.normal(size=(rows, 1)) * loadings, 0.6)
    with pm.Model() as model:
        mean = pm.Normal("score", shape=(rows, 1)) * pm.Normal("loading", shape=5)
        pm.Normal("y", mean, pm.HalfNormal("noise", 1, shape=5), observed=y)
    scatter = y.T @ y

    def log_f(*each: Array) -> Array:
        loading, noise = np.column_stack(each[:5]), np.column_stack(each[5:])
        covariance = loading[:, :, None] * loading[:, None] + diagonal(*np.exp(2 * noise.T))
        fit = -rows * np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
        fit -= (np.linalg.inv(covariance) * scatter).sum(axis=(1, 2)) / 2
        fit += (normal(loading) + half_normal(noise)).sum(axis=1) + math.log(2)
        return np.where(loading[:, 0] > 0, fit, -np.inf)

    return model, lambda: by_importance(log_f, [*loadings] + [-0.5] * 5, 2**16)


VARIANTS = [
    centred,
    non_centred,
    design_matrix,
    dot_product,
    sum_of_terms,
    logistic_intercepts,
    logistic_slopes,
    normal_means,
    two_blocks,
    shared_noise,
    coupled_groups,
    ar_counts,
    three_states,
    tree_labels,
    occupancy,
    n_mixture,
    block_spike_and_slab,
    two_lines,
    one_factor,
]
