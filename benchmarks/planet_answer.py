"""The log Z of `landscapes.planet`, by plain importance sampling that shares no code with pymc_z.

The offset and the amplitude enter linearly, and are integrated in closed form and on a grid. The orbit is
drawn from its prior but for the period and the mean longitude, which with the jitter get a Student-t.
"""

import math

import numpy as np
from landscapes import PERIODS, orbit, planet_data
from scipy import special, stats

TIME, VELOCITY, VARIANCE, AXES = planet_data()
EDGES = np.array([[math.log(PERIODS[0]), 0, 0], [math.log(PERIODS[1]), 2 * np.pi, math.log(100)]])
LOG_AMPLITUDES = (np.arange(350) + 0.5) * math.log(1000) / 350


def log_likelihood(points, rng):
    """At (log period, longitude at the mean time, log(1 + jitter)), averaged over the other four."""
    period, longitude, jitter = np.exp(points[:, :1]), points[:, 1:2], np.expm1(points[:, 2:])
    u, omega = rng.random((2, len(points), 1)) * [[[1]], [[2 * np.pi]]]
    e, phase = np.sqrt(-0.08 * np.log1p(math.expm1(-12.5) * u)), longitude - 2 * np.pi * TIME.mean() / period
    shape, precision = orbit(TIME, period, e, omega, phase - omega) @ AXES, 1 / (VARIANCE + jitter**2)
    level, y = AXES.sum(axis=0), VELOCITY @ AXES

    def dot(a, b):
        return np.sum(a * b * precision, axis=1, keepdims=True)

    def off_level(a, b):
        return dot(a, b) - dot(a, level) * dot(b, level) / dot(level, level)

    k = np.expm1(LOG_AMPLITUDES)
    squares = off_level(y, y) - 2 * k * off_level(y, shape) + k**2 * off_level(shape, shape)
    constant = np.log(precision / (2 * np.pi)).sum(axis=1) + np.log(2 * np.pi / dot(level, level)[:, 0])
    return special.logsumexp(-squares / 2, axis=1) + constant / 2 - math.log(2000 * k.size)


def weighted(proposal, count, rng):
    """A tenth of the draws are the prior's."""
    points = np.vstack([proposal.rvs(count * 9 // 10, rng), rng.uniform(*EDGES, (count // 10, 3))])
    points = points[np.all((points > EDGES[0]) & (points < EDGES[1]), axis=1)]
    ratio = 0.1 + 0.9 * proposal.pdf(points) * np.ptp(EDGES, axis=0).prod()
    return points, log_likelihood(points, rng) - np.log(ratio) - math.log(count)


def main():
    rng = np.random.default_rng(0)
    proposal = stats.multivariate_t(EDGES.mean(axis=0) * [1, 1, 0.3], np.diag([1e-3, 4, 0.1]), df=4)
    for _ in range(4):
        points, log_weights = weighted(proposal, 10_000, rng)
        weights = special.softmax(log_weights)
        proposal = stats.multivariate_t(weights @ points, np.cov(points.T, aweights=weights), df=4)
    each = np.array([special.logsumexp(weighted(proposal, 10_000, rng)[1]) for _ in range(100)])
    print(f"{special.logsumexp(each) - math.log(each.size):.4f} ± {stats.sem(each):.4f}")


if __name__ == "__main__":
    main()
