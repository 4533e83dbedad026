"""Small discrete models, each written twice: by its fast path, and as a general energy."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import logsumexp, softmax

import pymc_z as pz

QUIET = {"random_seed": 1, "progressbar": False}
KINDS = ["spin", "binary", "rbm"]


def states(size, values):
    return np.array(list(itertools.product(values, repeat=size)))


class Enumerated:
    """The answers for a model, by NumPy on all its states."""

    def __init__(self, model, x, heights):
        self.model, self.x, self.log_z, self.p = model, x, logsumexp(heights), softmax(heights)

    def draws(self, count, seed=0):
        return self.x[np.random.default_rng(seed).choice(len(self.x), count, p=self.p)]

    def assert_drawn(self, x):
        """Independent draws must match every first and second moment."""
        i, j = np.triu_indices(self.x.shape[1])
        exact, drawn = (np.hstack([y, y[:, i] * y[:, j]]) for y in (self.x, np.asarray(x)))
        mean = self.p @ exact
        se = np.sqrt(self.p @ (exact - mean) ** 2 / len(x))
        assert np.all(np.abs(drawn.mean(axis=0) - mean) <= 4.5 * se + 1e-9)


def small(kind, general=False, size=7, seed=0):
    rng = np.random.default_rng(seed)
    i, j = np.triu_indices(size, 1)
    h, J = rng.normal(0, 0.5, size), rng.normal(0, 0.4, i.size)
    W, c = rng.normal(size=(size, 3)), rng.normal(size=3)
    with pm.Model() as model:
        if kind == "rbm":
            x = states(size, (0, 1))
            hidden = states(3, (0, 1))
            heights = logsumexp((x @ h)[:, None] + hidden @ c + x @ W @ hidden.T, axis=1)
            if general:
                pz.Energy(
                    "x", energy=lambda v: -v @ h - pt.softplus(c + v @ W).sum(), support="binary", shape=size
                )
            else:
                pz.RBM("x", W, h, c)
        elif kind == "potts":
            x, table = states(size, range(3)), rng.normal(0, 0.5, (size, 3))
            heights = table[np.arange(size), x].sum(axis=1) + (x[:, i] == x[:, j]) @ J

            def energy(x):
                return -(table * pt.eq(x[:, None], np.arange(3))).sum() - pt.eq(x[i], x[j]) @ J

            pz.Energy("x", energy=energy, support=range(3), shape=size)
        else:
            x = states(size, (-1, 1) if kind == "spin" else (0, 1))
            heights = x @ h + (x[:, i] * x[:, j]) @ J
            if general:
                pz.Energy("x", energy=lambda s: -s @ h - (s[i] * s[j]) @ J, support=kind, shape=size)
            else:
                pz.Ising("x", h, J, support=kind)
    return Enumerated(model, x, heights)


def ising_to_fit(data, general=False, support="spin", prior=pm.Flat):
    size = np.shape(data)[1]
    i, j = np.triu_indices(size, 1)
    with pm.Model() as model:
        h, J = prior("h", shape=size), prior("J", shape=i.size)
        if general:
            pz.Energy(
                "x", h, J, energy=lambda s, h, J: -s @ h - (s[i] * s[j]) @ J, support=support, observed=data
            )
        else:
            pz.Ising("x", h, J, support=support, observed=data)
    return model


def assert_right(evidence, log_z):
    assert evidence.reliable
    assert evidence.se < 0.05
    assert abs(evidence.log_z - log_z) < 4 * evidence.se + 1e-9
