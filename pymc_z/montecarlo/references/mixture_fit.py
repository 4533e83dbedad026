"""Fit a Student-t mixture to weighted particles."""

import math
import statistics
from dataclasses import replace

import numpy as np

from pymc_z.montecarlo.references.mixture import Component, Mixture, log_t_constant
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats

_MOST_DIRECTIONS = 100
_COMPONENT_COUNTS = (2, 4, 8, 14)
_TAIL_POWERS = np.linspace(0, 1, 9)
# More components slow every later step, so they must gain this much held-out log density.
_WORTHWHILE_GAIN = 0.02


def principal_directions(variances: Floats, directions: Floats, size: float) -> tuple[float, Floats, Floats]:
    """Keep the eigenvalues that ``size`` draws can tell from the rest: (common scale, stretch, basis).

    Sample eigenvalues of a spherical distribution spread over (1 ± √(dim / size))², by Marchenko and
    Pastur. Those within that band are pooled, which removes their noise.
    """
    variances = np.maximum(variances, 1e-15 * variances.max())
    spread = 1.15 * math.sqrt(variances.size / size)
    common, distinct = statistics.fmean(variances.tolist()), np.zeros(variances.size, bool)
    for _ in range(8):
        ratio, before = variances / common, common
        distinct = (ratio > (1 + spread) ** 2) | (ratio < max(1 - spread, 0) ** 2)
        if variances.size > _MOST_DIRECTIONS:
            distinct[np.argsort(-np.abs(np.log(ratio)))[_MOST_DIRECTIONS:]] = False
        alike = variances[~distinct].tolist()
        common = statistics.fmean(alike) if alike else statistics.median(variances.tolist())
        if common == before:
            break
    return common**0.5, np.sqrt(variances[distinct] / common), np.ascontiguousarray(directions.T[distinct])


def from_covariance(centre: Floats, covariance: Floats, size: float, dof: float) -> Component:
    limits.check()  # in many dimensions, fits take longer than evaluations
    scale = np.maximum(np.sqrt(np.diag(covariance)), 1e-14 * np.abs(centre) + 1e-150)
    correlation = covariance / scale / scale[:, None]
    np.fill_diagonal(correlation, 1.0)
    common, stretch, basis = principal_directions(*np.linalg.eigh(correlation), size)
    return Component(1.0, dof, centre, scale * common, stretch, basis)


def fit_moments(x: Floats, weights: Floats, dof: float, size: float | None = None) -> Component:
    """Centre and shape from the weighted mean and covariance; ``size`` is the effective number of draws."""
    weights = weights / weights.sum()
    centre = weights @ x
    rooted = (x - centre) * np.sqrt(weights)[:, None]
    return from_covariance(centre, rooted.T @ rooted, size or 1 / np.sum(weights**2), dof)


def _quantiles(x: Floats, shares: list[float]) -> Floats:
    """As `np.quantile` of each column, whose partial sort takes several times as long as a whole one."""
    ordered, (parts, places) = np.sort(x.T), np.modf(np.multiply(shares, len(x) - 1))
    below, above = (ordered[:, np.minimum(places.astype(int) + k, len(x) - 1)] for k in (0, 1))
    return (below + parts * (above - below)).T


def fit_clipped(x: Floats) -> Component:
    """The shape of equally weighted draws, which a few far ones cannot distort."""
    low, high = _quantiles(x := np.asfortranarray(x), [0.02, 0.98])
    reach = (high - low) / 2
    return fit_moments(np.clip(x, low - reach, high + reach), np.ones(len(x)), 5.0)


def _responsibilities(components: list[Component], distances: list[Floats]) -> Floats:
    """(components, n), from each one's squared distances."""
    dim, pairs = components[0].centre.size, zip(components, distances, strict=True)
    joint = np.array([c.log_peak - (c.dof + dim) / 2 * np.log1p(d / c.dof) for c, d in pairs])
    return np.exp(joint - log_sum(joint, axis=0))


@np.errstate(over="ignore")  # most draws may lie on the centre itself
def _best_tails(dim: int, distance: Floats, weights: Floats) -> tuple[float, float]:
    """The degrees of freedom, and a factor on the squared scale, by maximum likelihood on a grid."""
    dofs, weights = (24.0 + 4 * dim) ** _TAIL_POWERS, weights / weights.sum()
    factors = np.full(dofs.size, np.exp(weights @ np.log(distance + 1e-300)) / dim + 1e-300)
    weighted = weights * distance
    for _ in range(4):
        pull = 1 / ((dofs * factors)[:, None] + distance)
        factors = pull @ weighted / (pull @ weights) / dim + 1e-300
    constants = np.array([log_t_constant(dof, dim) for dof in dofs.tolist()]) - dim / 2 * np.log(factors)
    best = np.argmax(
        constants - (dofs + dim) / 2 * (np.log1p(distance / (dofs * factors)[:, None]) @ weights)
    )
    return float(dofs[best]), float(factors[best])


def _expectation_maximisation(x: Floats, weights: Floats, shares: Floats, rounds: int) -> list[Component]:
    """``shares``, (components, n), is the first division of the particles."""
    x, dim = np.asfortranarray(x), x.shape[1]  # NumPy is slow along short rows
    pulls, dofs = np.ones_like(shares), [8.0 + dim] * len(shares)
    for turn in range(rounds):
        owned = shares * weights
        sizes = owned.sum(axis=1) ** 2 / (np.sum(owned**2, axis=1) + 1e-300)
        components, distances = [], []
        for k in np.flatnonzero(sizes >= min(12.0, sizes.max())):
            mine = np.flatnonzero(shares[k] > 1e-3 * shares[k].max())
            own, dof, factor = owned[k].take(mine), dofs[k], 1.0
            shape = fit_moments(x.T.take(mine, axis=1).T, own * pulls[k].take(mine), dof, sizes[k])
            distance = shape.squared_distance(x)
            if turn == rounds - 1 or turn % 4 == 1:
                dof, factor = _best_tails(dim, distance.take(mine), own)
                distance = np.minimum(distance, 1e200 * min(factor, 1.0)) / factor
            components.append(replace(shape, weight=owned[k].sum(), dof=dof, scale=shape.scale * factor**0.5))
            distances.append(distance)
        if turn == rounds - 1:
            break
        shares, dofs = _responsibilities(components, distances), [c.dof for c in components]
        pulls = np.array([(c.dof + dim) / (c.dof + d) for c, d in zip(components, distances, strict=True)])
    return components


def _first_division(x: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
    """k-means++ seeds and a few of Lloyd's steps, on standardised coordinates."""
    low, middle, high = _quantiles(x := np.asfortranarray(x), [0.02, 0.5, 0.98])
    z = np.clip((x - middle) / (high - low + 1e-300), -2, 2)
    nearest, seeds = np.ones(len(x)), []
    for _ in range(count):
        chance = weights * nearest + 1e-300
        seeds.append(z[rng.choice(len(x), p=chance / chance.sum())])
        distance = np.sum((z - seeds[-1]) ** 2, axis=1)
        nearest = np.minimum(nearest, distance) if len(seeds) > 1 else distance
    centres = np.array(seeds)
    for _ in range(4):
        labels = np.argmax(z @ centres.T - np.sum(centres**2, axis=1) / 2, axis=1)
        shares = (labels == np.arange(count)[:, None]).astype(float)
        centres = (shares * weights) @ z / (shares @ weights + 1e-300)[:, None]
    return shares


def _shells(x: Floats, count: int) -> Floats:
    """Divide by distance from the median. A funnel's parts differ in scale, which k-means cannot see."""
    offsets = np.abs(x - np.median(x, axis=0))
    sizes = np.log(offsets + 1e-9 * offsets.mean(axis=0) + 1e-300).mean(axis=1)
    # Equal widths, so that the thinly peopled ends get components of their own.
    low, high = np.quantile(sizes, [0.015, 0.985])
    edges = np.linspace(low, high, count - 1)
    return (np.searchsorted(edges, sizes) == np.arange(count)[:, None]).astype(float)


def fit_single(x: Floats, weights: Floats) -> Component:
    return _expectation_maximisation(x, weights, np.ones((1, len(x))), 4)[0]


def fit_mixture(x: Floats, weights: Floats, rng: np.random.Generator) -> Mixture:
    """As many components as held-out particles justify."""
    useful = weights > 1e-6 * weights.mean()
    x, weights = x[useful], weights[useful] / weights[useful].sum()
    # Runs of particles are held out together, since neighbours may be copies of one parent.
    held = np.arange(len(x)) * 30 // len(x) % 3 == 2

    def held_out_density(components: list[Component]) -> Floats:
        return np.maximum(Mixture(components).log_density(x[held]), -1e100)

    if min(held.sum(), 1 / np.sum(weights**2)) < 30:
        return Mixture([fit_single(x, weights)])
    best = [fit_single(x[~held], weights[~held])]
    score, misses, held_weights = held_out_density(best), 0, weights[held] / weights[held].sum()
    heavy_tailed = x.shape[1] > 1 and best[0].dof < 5
    for count in _COMPONENT_COUNTS:
        divisions = [_first_division(x[~held], weights[~held], count, rng)]
        divisions += [_shells(x[~held], count)] if heavy_tailed and count > 2 else []
        fits = [_expectation_maximisation(x[~held], weights[~held], shares, 8) for shares in divisions]
        scored = [(fit, held_out_density(fit) - score) for fit in fits]
        candidate, gains = max(scored, key=lambda pair: held_weights @ pair[1])
        gain = held_weights @ gains
        if gain > _WORTHWHILE_GAIN + np.sqrt(held_weights**2 @ (gains - gain) ** 2):
            best, score, misses = candidate, score + gains, 0
        elif (misses := misses + 1) == 2:
            break
    shares = _responsibilities(best, [c.squared_distance(x) for c in best])
    return Mixture(_expectation_maximisation(x, weights, shares, 4))
