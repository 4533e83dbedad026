"""How far the mean of log weights, or of log-likelihoods, can be trusted, by the tail of its draws."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.runtime.arrays import Floats


class Tail(NamedTuple):
    """``error`` stands for what lies past the furthest draw; a ``lone`` draw makes most of the variance."""

    error: float = 0.0
    heavy: bool = False
    lone: bool = False
    pareto_k: float = math.nan
    limit: float = math.nan

    def problem(self, cause: str, remedy: str) -> Problem:
        return Problem("heavy_tail", cause, remedy, *(() if self.lone else (self.pareto_k, self.limit)))


def tail_of(draws: Floats) -> Tail:
    """Past the furthest draw, a Pareto tail adds k / (1 - k) of that draw's pull on the mean.

    The runs that understate their error are those whose furthest draws fell short. So that term is doubled,
    and takes k one error higher, and the last draw no nearer than that k expects.
    """
    deviations = draws - np.median(draws)
    # On the side of the furthest alone, as a bounded other side piles its draws up and misleads the fit.
    outwards = deviations * np.sign(deviations[np.argmax(np.abs(deviations))])
    sizes = np.sort(outwards[outwards > 0])
    if sizes.size < 4 or not thresholds.LOG_DENSITY_ROUNDING < sizes[-1] < np.inf:
        return Tail()
    # Hill's estimate errs upwards on a light tail, but is not misled by a pile of draws at one value.
    top = np.log(sizes[-math.isqrt(sizes.size) :])
    k = float(np.fmin(pareto_k(np.log(sizes)), np.mean(top[1:] - top[0])))
    upper = float(np.clip(k + (1 + k) / math.sqrt(3 * top.size), 0.0, thresholds.LARGEST_SHAPE))
    last = max(float(sizes[-1]), math.exp(top[0]) * top.size**upper)
    matters = sizes[-1] / deviations.size > thresholds.HARMLESS_PULL
    lone = matters and bool(np.sum((sizes / sizes[-1]) ** 2) < 1 / thresholds.LONE_DRAW)
    # The variance is infinite from k = ½, but a quartic of a normal is fitted that high as well.
    limit = thresholds.HEAVY_TAIL if draws.size >= thresholds.DRAWS_FOR_A_SHAPE else thresholds.DOUBTFUL_TAIL
    # A tail that has not yet pulled the mean must be too heavy by more than its shape's error.
    if not matters:
        limit = thresholds.NEARLY_INFINITE_MEAN / (1 - top.size**-0.5)
    error = 2 * last / deviations.size * upper / (1 - upper)
    return Tail(error, bool(lone or k > limit), bool(lone), k, limit)
