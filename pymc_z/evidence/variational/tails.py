"""How far the mean of log weights, or of log-likelihoods, can be trusted, by the tail of its draws."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.runtime.arrays import Floats

ROUNDING = 1e-6
_HARMLESS_PULL = 0.01  # on the mean, in nats, by the furthest draw
# Pareto shapes. The variance is infinite from ½, but a quartic of a normal is fitted that high as well.
_WORST_SHAPE, _NEARLY_INFINITE_MEAN = 0.7, 0.9
_ENOUGH_DRAWS = 1000  # to tell those two apart
_LONE_SHARE = 0.85


class Tail(NamedTuple):
    """``error`` stands for what lies past the furthest draw; a ``lone`` draw makes most of the variance."""

    error: float = 0.0
    heavy: bool = False
    lone: bool = False


def tail_of(draws: Floats) -> Tail:
    """Past the furthest draw, a Pareto tail adds k / (1 - k) of that draw's pull on the mean.

    The runs that understate their error are those whose furthest draws fell short. So that term is doubled,
    and takes k one error higher, and the last draw no nearer than that k expects.
    """
    deviations = draws - np.median(draws)
    # On the side of the furthest alone, as a bounded other side piles its draws up and misleads the fit.
    outwards = deviations * np.sign(deviations[np.argmax(np.abs(deviations))])
    sizes = np.sort(outwards[outwards > 0])
    if sizes.size < 4 or not ROUNDING < sizes[-1] < np.inf:
        return Tail()
    # Hill's estimate errs upwards on a light tail, but is not misled by a pile of draws at one value.
    top = np.log(sizes[-math.isqrt(sizes.size) :])
    k = float(np.fmin(pareto_k(np.log(sizes)), np.mean(top[1:] - top[0])))
    upper = float(np.clip(k + (1 + k) / math.sqrt(3 * top.size), 0.0, 0.8))
    last = max(float(sizes[-1]), math.exp(top[0]) * top.size**upper)
    matters = sizes[-1] / deviations.size > _HARMLESS_PULL
    lone = matters and bool(np.sum((sizes / sizes[-1]) ** 2) < 1 / _LONE_SHARE)
    worst = _WORST_SHAPE if draws.size >= _ENOUGH_DRAWS else 0.5
    # A tail that has not yet pulled the mean counts only if its shape is too great by more than its error.
    heavy = lone or (k > worst if matters else k * (1 - top.size**-0.5) > _NEARLY_INFINITE_MEAN)
    return Tail(2 * last / deviations.size * upper / (1 - upper), bool(heavy), bool(lone))
