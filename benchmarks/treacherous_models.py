"""Models on which a careless estimator is confidently wrong, each with a log Z that shares no code with ours.

Each recipe adds itself to the model in context and returns its log Z.
"""

import math

import networkx as nx
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from known_models import log_integral
from scipy import special, stats

import pymc_z as pz


def outbreak(days=3000, length=3, peak=15.0, continuous=False):
    """A few days of a high rate among many of a low one. The answer sums over all starts and ends."""
    day, first = np.arange(days), days * 3 // 5
    y = np.random.default_rng(0).poisson(np.where((day >= first) & (day < first + length), peak, 3.0))
    start, end = (
        pm.Uniform(name, -1, days - 1) if continuous else pm.DiscreteUniform(name, 0, days - 1)
        for name in ("start", "end")
    )
    rate = pm.Gamma("rate", 1, 0.2, shape=2)
    pm.Poisson("y", pt.switch((day >= start) & (day < end), rate[1], rate[0]), observed=y)

    def stretch(total, size):
        return math.log(0.2) + special.gammaln(total + 1) - (total + 1) * np.log(size + 0.2)

    before = np.cumsum(y) - y
    terms = [stretch(y.sum(), days) + math.log(days * (days + 1) / 2)]  # no day lies between
    for size in range(1, days):
        inside = before[size:] - before[:-size]
        terms.append(special.logsumexp(stretch(inside, size) + stretch(y.sum() - inside, days - size)))
    return special.logsumexp(terms) - 2 * math.log(days) - special.gammaln(y + 1).sum()


def frequency(highest=100):
    """A sinusoid at uneven times, with a peak every 0.06 in its frequency. Given that, it is linear."""
    rng = np.random.default_rng(0)
    time = rng.uniform(0, 100, 40)
    y = 2 * np.sin(0.618 * highest * time + 1) + rng.normal(size=time.size)
    w, a = pm.Uniform("w", 0, highest), pm.Normal("a", shape=2)
    pm.Normal("y", a[0] * pt.sin(w * time) + a[1] * pt.cos(w * time), observed=y)
    terms = []
    for whole in range(highest):
        angles = np.outer(whole + (np.arange(500) + 0.5) / 500, time)
        design = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        precision, moment = design @ design.mT + np.eye(2), design @ y
        explained = np.sum(moment * np.linalg.solve(precision, moment[..., None])[..., 0], axis=1)
        terms.append(special.logsumexp((explained - np.linalg.slogdet(precision)[1]) / 2))
    return special.logsumexp(terms) - math.log(500 * highest) + stats.norm.logpdf(y).sum()


def conflict(dim=10):
    """Student-t data far from a normal prior, so that each coordinate has two modes."""
    y = 12 + 0.1 * np.random.default_rng(0).normal(size=(4, dim))
    pm.StudentT("y", nu=4, mu=pm.Normal("mu", shape=dim), sigma=0.1, observed=y)

    def log_z(column):
        def log_f(mu):
            return stats.t.logpdf(column[:, None], 4, mu, 0.1).sum(axis=0) + stats.norm.logpdf(mu)

        return log_integral(log_f, (-10, 22), points=16001)

    return sum(map(log_z, y.T))


def vast_t(t=3162):
    """A t test on three rows, whose posterior is a long, thin, curved ridge."""
    y, sigma = np.array([-1, 0, 1]) + t / math.sqrt(3), pt.exp(pm.Flat("log_variance") / 2)
    pm.Normal("y", pm.Cauchy("delta", 0, 2**-0.5) * sigma, sigma, observed=y)

    def log_f(v):
        effect = special.voigt_profile(y.mean() * np.exp(-v / 2), 3**-0.5, 2**-0.5)
        return np.log(effect) - 1.5 * v - np.exp(-v) - math.log(2 * math.pi * math.sqrt(3))

    return log_integral(log_f, (-5, 60))


def two_counts():
    def log_poisson(n, mean):
        return n * math.log(mean) - mean - pt.gammaln(n + 1)

    def energy(n):
        return -pt.logaddexp(log_poisson(n, 20), math.log(9) + log_poisson(n, 1e4))

    pz.Energy("n", energy=energy, support="count")
    return math.log(10)


def zero_sum_mixture():
    pm.Mixture("x", [0.3, 0.7], [pm.ZeroSumNormal.dist(scale, shape=3) for scale in (1, 2)])
    return 0.0


def truncated_geometric():
    pm.Normal("y", pm.Truncated("k", pm.Geometric.dist(0.3), upper=10), 0.3, observed=2.5)
    k = np.arange(1, 11)
    return math.log(stats.geom.pmf(k, 0.3) @ stats.norm.pdf(2.5, k, 0.3) / stats.geom.cdf(10, 0.3))


def integer_division():
    """In PyTensor, 7 // 0 is 0."""
    pm.Normal("y", 7 // pm.Binomial("k", 3, 0.5), observed=0.0)
    return math.log(stats.binom.pmf(range(4), 3, 0.5) @ stats.norm.pdf([0, 7, 3, 2]))


def florentine_triangles():
    """Edges and triangles among Padgett's marriages. The answer is a Monte Carlo one, ± 0.05."""
    graph = nx.florentine_families_graph()
    graph.add_node("Pucci")
    upper, index = np.triu_indices(16, 1), np.zeros((16, 16), int)
    index[upper] = range(120)

    def energy(ties, theta):
        a = ties[index + index.T] * (1 - np.eye(16))
        return -theta[0] * ties.sum() - theta[1] * (a @ a * a).sum() / 6

    theta, ties = pm.Normal("theta", 0, 10**0.5, shape=2), nx.to_numpy_array(graph).astype(int)[upper]
    pz.Energy("ties", theta, energy=energy, support="binary", observed=ties[None])
    return -58.60


MODELS = [
    outbreak,
    frequency,
    conflict,
    vast_t,
    two_counts,
    zero_sum_mixture,
    truncated_geometric,
    integer_division,
    florentine_triangles,
]
