"""The integrals behind the applied models' answers, in NumPy and SciPy alone.

A ``log_f`` takes one array for each coordinate, all of one length, and returns an array of that length.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

Array = NDArray[Any]
LogF = Callable[..., Array]
Answer = tuple[float, float]
"""log Z and its own error: a standard error, or the distance to a coarser rule's answer."""
Recipe = tuple[Any, Callable[[], Answer]]
Axis = tuple[Array, Array]
"""Nodes, and the logarithms of their weights."""

LOG_2PI = math.log(2 * math.pi)
UNKNOWN = math.nan, math.nan


class Known:
    """Calling it gives (model, log Z, error). `model` skips the answer, whose cost would blur a benchmark."""

    def __init__(self, recipe: Callable[..., Recipe]) -> None:
        functools.update_wrapper(self, recipe)
        self.recipe, self.name = recipe, recipe.__name__

    def __call__(self, *sizes: int, **named: int) -> tuple[Any, float, float]:
        model, answer = self.recipe(*sizes, **named)
        with np.errstate(all="ignore"):
            log_z, error = answer()
        return model, float(log_z), float(error)

    def model(self, *sizes: int, **named: int) -> Any:
        return self.recipe(*sizes, **named)[0]


def normal(x: Any, mean: Any = 0.0, sd: Any = 1.0) -> Array:
    return -(((x - mean) / sd) ** 2 + LOG_2PI) / 2 - np.log(sd)


def half_normal(u: Array, scale: Any = 1.0) -> Array:
    """The log density of the logarithm of a half-normal variable."""
    return math.log(2) + normal(np.exp(u), 0, scale) + u


def _evaluate(log_f: LogF, points: Array, chunk: int = 256) -> Array:
    values = np.concatenate([log_f(*points[i : i + chunk].T) for i in range(0, len(points), chunk)])
    return np.where(np.isnan(values), -np.inf, values)  # overflow, far out in a tail


def _peak(log_f: LogF, start: Sequence[float] | Array) -> tuple[Array, Array]:
    """The mode, and a lower Cholesky factor of the inverse curvature there."""
    steps = 1e-3 * np.eye(len(start))

    def slope(x: Array) -> Array:
        ahead, behind = np.split(_evaluate(log_f, np.concatenate([x + steps, x - steps])), 2)
        return (behind - ahead) / 2e-3

    mode = optimize.minimize(lambda x: -log_f(*x[:, None])[0], start, jac=slope, method="L-BFGS-B").x
    curvature = np.array([slope(mode + step) - slope(mode - step) for step in steps]) / 2e-3
    return mode, np.linalg.cholesky(np.linalg.inv((curvature + curvature.T) / 2))


def _product_rule(log_f: LogF, axes: Sequence[Axis], mode: Any, factor: Array) -> float:
    nodes, log_weights = (np.array(list(itertools.product(*part))) for part in zip(*axes, strict=True))
    terms = _evaluate(log_f, mode + nodes @ factor.T) + log_weights.sum(axis=1)
    return float(special.logsumexp(terms) + np.log(np.diag(factor)).sum())


def axis(centres: Sequence[float], width: float, reach: float, points: int) -> Axis:
    """Equal steps in Σ asinh((x - centre) / width): dense at the centres, and ever wider away from them."""

    def stretched(x: float) -> float:
        return np.arcsinh((x - np.array(centres)) / width).sum()

    low, high = min(centres) - reach, max(centres) + reach
    levels, step = np.linspace(stretched(low), stretched(high), points, retstep=True)
    nodes = np.array([optimize.brentq(lambda x, u=u: stretched(x) - u, low - 1, high + 1) for u in levels])
    return nodes, np.log(step / (1 / np.hypot(width, nodes[:, None] - centres)).sum(axis=1))


def _refined(rule: Callable[[int], float], points: int) -> Answer:
    fine = rule(points)
    return fine, abs(fine - rule(3 * points // 4))


def by_grid(log_f: LogF, start: Sequence[float], points: int = 32, reach: float = 20) -> Answer:
    """For one mode in up to three dimensions. The grid spans ``reach`` standard deviations each way."""
    peak = _peak(log_f, start)
    return _refined(lambda n: _product_rule(log_f, [axis([0], 2, reach, n)] * len(start), *peak), points)


def by_fixed_grid(log_f: LogF, axes: Callable[[int], Sequence[Axis]], points: int) -> Answer:
    """For several modes, whose places the axes know."""
    return _refined(lambda n: _product_rule(log_f, made := axes(n), 0, np.eye(len(made))), points)


def by_hermite(log_f: LogF, start: Sequence[float], points: int = 4) -> Answer:
    """For a nearly normal integrand that is dear to evaluate."""
    peak = _peak(log_f, start)

    def rule(n: int) -> float:
        nodes, weights = special.roots_hermitenorm(n)
        return _product_rule(log_f, [(nodes, np.log(weights) + nodes**2 / 2)] * len(start), *peak)

    return _refined(rule, points)


def by_importance(
    log_f: LogF,
    start: Sequence[float] | Array,
    draws: int = 2**14,
    rounds: int = 3,
    guide: LogF | None = None,
) -> Answer:
    """Scrambled Sobol draws from a Student t, which is first fitted to ``guide``, or else to ``log_f``.

    With a guide, exp(log_f) may be an unbiased estimate. The error is from 16 independent scramblings.
    """
    rng, dim, freedom = np.random.default_rng(0), len(start), max(5, len(start))
    mean, factor = _peak(guide or log_f, start)

    def weighted(function: LogF, count: int) -> tuple[Array, Array]:
        uniform = stats.qmc.Sobol(dim + 1, bits=52, rng=rng).random(count)
        z = special.ndtri(uniform[:, 1:]) / np.sqrt(stats.chi2.ppf(uniform[:, :1], freedom) / freedom)
        log_q = stats.multivariate_t(np.zeros(dim), df=freedom).logpdf(z) - np.log(np.diag(factor)).sum()
        x = mean + z @ factor.T
        return x, _evaluate(function, x) - log_q

    for _ in range(rounds):
        x, log_w = weighted(guide or log_f, draws // 8)
        # Capped, so that one draw cannot collapse the fit.
        weights = np.minimum(special.softmax(log_w), len(x) ** -0.5)
        mean = np.average(x, axis=0, weights=weights)
        factor = np.linalg.cholesky(np.cov(x.T, aweights=weights))
    return pooled(np.array([pooled(weighted(log_f, draws // 16)[1])[0] for _ in range(16)]))


def pooled(log_estimates: Array) -> Answer:
    """Of independent unbiased estimates of Z."""
    log_z = special.logsumexp(log_estimates) - math.log(len(log_estimates))
    return log_z, np.exp(log_estimates - log_z).std(ddof=1) / math.sqrt(len(log_estimates))


def linear_normal(x: Array, y: Array) -> Callable[[Array, Array], Array]:
    """log p(y) where y ~ Normal(x b, noise) and b ~ Normal(0, scales), for a batch of scales and noises."""
    gram, moment, square = x.T @ x, x.T @ y, y @ y

    def log_p(scales: Array, noise: Array) -> Array:
        ratio = scales / noise[:, None]
        precision = np.eye(len(gram)) + gram * ratio[:, :, None] * ratio[:, None, :]
        log_det, explained = eliminated(precision, ratio * moment)
        return -(len(y) * (LOG_2PI + 2 * np.log(noise)) + log_det + (square - explained) / noise**2) / 2

    return log_p


def eliminated(precision: Array, moment: Array) -> tuple[Array, Array]:
    """log det P and m' P⁻¹ m, for batches."""
    solved = np.linalg.solve(precision, moment[..., None])[..., 0]
    return np.linalg.slogdet(precision)[1], (moment * solved).sum(axis=-1)


def mixed_normal(y: Array, group: Array, own: Array, shared: Array) -> Callable[[Array, Array, Array], Array]:
    """As `linear_normal`, where each group also has its own coefficients for the columns ``own``.

    The function takes batches of square roots of the two prior covariances, and of the noise. Its cost is
    linear in the groups, as they are eliminated one by one.
    """
    rest = np.column_stack([shared, y])
    rows = [group == g for g in range(group.max() + 1)]
    own_gram, cross = (np.array([own[r].T @ other[r] for r in rows]) for other in (own, rest))

    def log_p(own_root: Array, shared_root: Array, noise: Array) -> Array:
        a, b = (root / noise[:, None, None] for root in (own_root, shared_root))
        factor = np.linalg.cholesky(np.eye(own.shape[1]) + a.mT[:, None] @ own_gram @ a[:, None])
        taken = (np.linalg.inv(factor) @ a.mT[:, None] @ cross).reshape(len(a), -1, rest.shape[1])
        left = rest.T @ rest - taken.mT @ taken
        precision = np.eye(shared.shape[1]) + b.mT @ left[:, :-1, :-1] @ b
        log_det, explained = eliminated(precision, (b.mT @ left[:, :-1, -1:])[..., 0])
        log_det += 2 * np.log(factor.diagonal(0, 2, 3)).sum(axis=(1, 2)) + 2 * len(y) * np.log(noise)
        return -(len(y) * LOG_2PI + log_det + (left[:, -1, -1] - explained) / noise**2) / 2

    return log_p


def diagonal(*columns: Any) -> Array:
    """A batch of diagonal matrices. Each argument is one entry: a number, or a batch of them."""
    return np.stack(np.broadcast_arrays(*columns), axis=-1)[..., None] * np.eye(len(columns))


def filtered(first: Array, move: Callable[[Array], Array], likelihoods: Any) -> Array:
    """The forward algorithm, with states on the last axis."""
    belief, log_z = first, np.zeros(())
    for likelihood in likelihoods:
        belief = belief * likelihood
        mass = belief.sum(axis=-1, keepdims=True)
        belief, log_z = move(belief / mass), log_z + np.log(mass[..., 0])
    return log_z


def standard_nodes(points: int, reach: float = 7) -> Axis:
    """For the mean of a function of a standard normal variable."""
    nodes, step = np.linspace(-reach, reach, points, retstep=True)
    return nodes, normal(nodes) + math.log(step)


def subsets(x: Array, y: Array, chance: float, slab: float) -> float:
    """The log Bayes factor of a spike-and-slab regression with unit noise against no predictors."""
    log_p, count = linear_normal(x, y), x.shape[1]

    def term(*on: Array) -> Array:
        chosen = np.column_stack(on)
        return log_p(slab * chosen, np.ones(len(chosen))) + np.log(np.where(chosen, chance, 1 - chance)).sum(
            1
        )

    every = np.array(list(itertools.product([0, 1], repeat=count)))
    return float(special.logsumexp(_evaluate(term, every)) - normal(y).sum())
