"""How far the mean of log weights, or of log-likelihoods, can be trusted, by the tail of its draws."""

import math
from typing import NamedTuple

import numpy as np

from pymc_z.numerics.arrays import Floats
from pymc_z.results.diagnostics import pareto_k

ROUNDING = 1e-6
_HARMLESS_PULL = 0.01  # on the mean, in nats, by the furthest draw
# Pareto shapes. The variance is infinite from ½, but a quartic of a normal is fitted that high as well.
_WORST_SHAPE, _NEARLY_INFINITE_MEAN = 0.7, 0.9
_LONE_SHARE = 0.85


class Tail(NamedTuple):
    """``error`` stands for what lies past the furthest draw; a ``lone`` draw makes most of the variance."""

    error: float = 0.0
    heavy: bool = False
    lone: bool = False


def tail_of(deviations: Floats) -> Tail:
    """Of draws that lie so far from their centre. Past the last, a Pareto tail adds k / (1 - k) of its pull.

    The runs that understate their error are those whose furthest draws fell short. So that term is doubled,
    and takes k one error higher, and the last draw no nearer than that k expects.
    """
    sizes = np.sort(np.abs(deviations[deviations != 0]))
    if sizes.size < 4 or not ROUNDING < sizes[-1] < np.inf:
        return Tail()
    # Hill's estimate errs upwards on a light tail, but is not misled by a pile of draws at one value.
    top = np.log(sizes[-math.isqrt(sizes.size) :])
    k = float(np.fmin(pareto_k(np.log(sizes)), np.mean(top[1:] - top[0])))
    upper = float(np.clip(k + (1 + k) / math.sqrt(3 * top.size), 0.0, 0.8))
    last = max(float(sizes[-1]), math.exp(top[0]) * top.size**upper)
    matters = sizes[-1] / deviations.size > _HARMLESS_PULL
    lone = matters and bool(np.sum((sizes / sizes[-1]) ** 2) < 1 / _LONE_SHARE)
    heavy = lone or k > (_WORST_SHAPE if matters else _NEARLY_INFINITE_MEAN)
    return Tail(2 * last / deviations.size * upper / (1 - upper), bool(heavy), bool(lone))
