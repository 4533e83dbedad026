"""Bounds on log Z from an annealing run and its reverse (Grosse, Ghahramani and Adams, 2015)."""

import math

import numpy as np

from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats

_GROUP = 16


def bounds(forward: Floats, backward: Floats) -> tuple[float, float]:
    """By Jensen, E log mean(w) ≤ log Z forwards, and E -log mean(1/w) ≥ log Z backwards from exact draws.

    Both hold among the particles that start inside the support, whose share is then added back.
    """
    alive = np.isfinite(forward)
    share_error = math.sqrt((1 - alive.mean()) / alive.sum())

    def lower(log_weights: Floats) -> float:
        groups = log_weights.size // _GROUP
        means = log_sum(log_weights[: groups * _GROUP].reshape(-1, _GROUP)) - math.log(_GROUP)
        if groups < 4 or not np.isfinite(means).all():
            return -math.inf
        return float(means.mean() - 3 * math.hypot(means.std(ddof=1) / math.sqrt(groups), share_error))

    log_share = math.log(alive.mean())
    return log_share + lower(forward[alive]), log_share - lower(-backward[backward > -np.inf])
