"""Meng and Wong's optimal bridge, from log p/q at draws of each density."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pymc_z.runtime.arrays import Floats

_MOST_ITERATIONS = 1000


@dataclass(frozen=True, eq=False)
class Bridge:
    """log Z, and the terms of its two averages, each scaled to mean 1. Their variances make its error."""

    log_z: float
    at_posterior: Floats
    at_proposal: Floats


def _mean_expit(z: Floats) -> tuple[float, float]:
    """log mean expit(z), and its slope as all of z rises."""
    top = min(z.max(), 0.0)
    with np.errstate(over="ignore"):
        scaled = 1 / (math.exp(top) + np.exp(top - z))
    return top + math.log(scaled.mean()), 1 - math.exp(top) * float(scaled @ scaled / scaled.sum())


def solve_bridge(at_posterior: Floats, at_proposal: Floats, effective_draws: float) -> Bridge | None:
    """Solve Z = E_q[l / (s l + t Z)] / E_p[1 / (s l + t Z)] for l = p/q; None if the draws do not overlap.

    s and t are the shares of the two samples, the posterior's counted by its ``effective_draws``.
    """
    usable = np.isfinite(at_posterior)
    if not (usable.any() and np.isfinite(at_proposal).any()):
        return None
    odds = math.log(effective_draws / at_proposal.size)
    log_z = float(np.median(at_posterior[usable]))
    for _ in range(_MOST_ITERATIONS):
        above, rise = _mean_expit(at_proposal + odds - log_z)
        below, fall = _mean_expit(log_z - at_posterior - odds)
        change = above - below - odds
        # Newton's step, or the fixed-point one if shorter: far from the root the slope can be near 0.
        log_z += change / max(rise + fall, 1.0)
        if abs(change) < 1e-10:
            break
    first, second = expit(log_z - at_posterior - odds), expit(at_proposal + odds - log_z)
    if not (abs(change) < 1e-6 and first.mean() > 0 and second.mean() > 0):
        return None
    return Bridge(log_z, first / first.mean(), second / second.mean())
