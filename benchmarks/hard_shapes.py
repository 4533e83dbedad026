"""Densities in 10 dimensions that no ellipsoid fits. Each recipe returns its log Z, as in known_models."""

import math

import numpy as np
import pytensor.tensor as pt
from known_models import LOG_2PI, funnel, log_integral
from scipy import special

import pymc_z as pz

DIM = 10


def banana():
    def energy(x):
        return x[0] ** 2 / 200 + (x[1] + 0.1 * x[0] ** 2 - 10) ** 2 / 2 + (x[2:] ** 2).sum() / 2

    pz.Energy("x", energy=energy, shape=DIM)
    return DIM / 2 * LOG_2PI + math.log(10)


def _log_shell(dim):
    """log Z of a shell of radius 5 and thickness 0.1."""
    area = math.log(2) + dim / 2 * math.log(math.pi) - special.gammaln(dim / 2)
    return area + log_integral(lambda r: (dim - 1) * np.log(r) - (r - 5) ** 2 / 0.02, (3, 7))


def ring():
    """A thin circle in two of the coordinates."""

    def energy(x):
        return (pt.sqrt((x[:2] ** 2).sum()) - 5) ** 2 / 0.02 + (x[2:] ** 2).sum() / 2

    pz.Energy("x", energy=energy, shape=DIM)
    return _log_shell(2) + (DIM - 2) / 2 * LOG_2PI


def shell():
    """A thin sphere in all of them."""
    pz.Energy("x", energy=lambda x: (pt.sqrt((x**2).sum()) - 5) ** 2 / 0.02, shape=DIM)
    return _log_shell(DIM)


def modes():
    """Five standard normals of unequal weight, about 18 apart."""
    centres, weights = np.random.default_rng(0).normal(0, 4, (5, DIM)), np.arange(1, 6) / 15
    pz.Energy(
        "x", energy=lambda x: -pt.logsumexp(np.log(weights) - ((x - centres) ** 2).sum(1) / 2), shape=DIM
    )
    return DIM / 2 * LOG_2PI


SHAPES = [funnel, banana, ring, shell, modes]
