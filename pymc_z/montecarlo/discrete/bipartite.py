"""A restricted Boltzmann machine's visible units. A sweep draws the whole hidden layer, then the visible."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr, expit

from pymc_z.montecarlo.discrete import gray
from pymc_z.montecarlo.discrete.bernoulli import COINS, LARGEST_SINGLE, toss
from pymc_z.montecarlo.discrete.field import UPDATES_IN_AN_EVALUATION, Field, States
from pymc_z.montecarlo.weights import normalised
from pymc_z.runtime.arrays import Flags, Floats, exp, kernel
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.random import Streams

_MOST_LOG2_TERMS = 35
_PRODUCTS_IN_AN_UPDATE = 16
_MEAN_FIELD_ROUNDS = 15


@kernel
def _layer(units: int, n: int, like: Any) -> tuple[Any, Any]:
    """A flat array that `toss` can take, and its first numbers as (units, n)."""
    flat = np.zeros(-(-units * n // COINS) * COINS, like.dtype)
    return flat, flat[: units * n].reshape(units, n)


@kernel
def _rescale(inputs: Any, biases: Floats, beta: float) -> None:
    real = inputs.dtype.type
    for i in range(len(inputs)):
        bias, scale = real(biases[i]), real(beta)
        for p in range(inputs.shape[1]):
            inputs[i, p] = bias + scale * inputs[i, p]


@kernel
def _anneal(
    weights: Any, b: Floats, c: Floats, base: Floats, x: States, betas: Floats, random: Streams
) -> Floats:
    """f_β(v) = q(v)^(1-β) exp(β b·v) Πⱼ (1 + exp(β (c + vW)ⱼ)) / 2^((1-β) hidden)."""
    n, log_odds = x.shape[1], base[:, 1] - base[:, 0]
    (all_visible, v), (all_hidden, h) = _layer(b.size, n, weights), _layer(c.size, n, weights)
    gains, lost, offset = np.zeros((betas.size - 1, n)), np.empty(n), c.size * np.log(2) - base[:, 0].sum()
    for i in range(b.size):
        for p in range(n):
            v[i, p] = x[i, p]
    for t in range(betas.size - 1):
        beta, rise, gain = betas[t + 1], betas[t + 1] - betas[t], gains[t]
        np.dot(weights.T, v, h)
        if rise:
            lost[:] = -rise * offset
            gray.add_softplus(h, c, beta, gain)
            gray.add_softplus(h, c, betas[t], lost)
            for i in range(b.size):
                slope, row = rise * (b[i] - log_odds[i]), v[i]
                for p in range(n):
                    gain[p] += slope * row[p]
            gain -= lost
        _rescale(h, beta * c, beta)
        toss(all_hidden, random)
        np.dot(weights, h, v)
        _rescale(v, log_odds + beta * (b - log_odds), beta)
        toss(all_visible, random)
    for i in range(b.size):
        for p in range(n):
            x[i, p] = v[i, p] > 0
    return gains


@kernel
def weighted_slopes(
    W: Any, b: Any, c: Any, x: Any, weights: Floats, of_W: Any, of_b: Any, of_c: Any
) -> Floats:
    """The energies of ``x``, (points, visible). The weighted sums of their slopes go to the last three."""
    on, energies, scaled = np.dot(W.T, x.T), -np.dot(x, b).astype(np.float64), (-weights).astype(x.dtype)
    product = np.ones(len(x))
    for j in range(c.size):
        for p in range(len(x)):
            value = np.float64(on[j, p] + c[j])
            small = exp(-abs(value))
            on[j, p] = (1.0 if value > 0 else small) / (1.0 + small) * scaled[p]
            product[p] *= 1.0 + small
            energies[p] -= value if value > 0 else 0.0
        if j % 512 == 511 or j == c.size - 1:
            energies -= np.log(product)
            product[:] = 1.0
    np.dot(x.T, on.T, of_W)
    np.dot(scaled, x, of_b)
    np.dot(on, np.ones(len(x), x.dtype), of_c)
    return energies


@kernel
def flip_gains(factors: Floats, x: States, on: Floats, off: Floats) -> Floats:
    """What flipping each visible unit adds to Σⱼ softplus(inputⱼ): Σⱼ log(offⱼ + onⱼ exp(±Wᵢⱼ)).

    ``x`` is (points, visible); ``on`` and ``off`` are the hidden units' probabilities; ``factors`` is
    exp(±W).
    """
    gains = np.empty(x.shape)
    for p in range(len(x)):
        for i in range(x.shape[1]):
            total, product = 0.0, 1.0
            for j in range(on.shape[1]):
                product *= off[p, j] + on[p, j] * factors[x[p, i], i, j]
                if not 1e-150 < product < 1e150:
                    total, product = total + np.log(product), 1.0
            gains[p, i] = total + np.log(product)
    return gains


@kernel
def flip_slopes(
    factors: Floats, x: States, on: Floats, off: Floats, slopes: Floats, of_weights: Floats
) -> Floats:
    """From ``slopes`` in `flip_gains` to those in the inputs. Those in W itself go to ``of_weights``."""
    of_inputs = np.zeros(on.shape)
    for p in range(len(x)):
        for i in range(x.shape[1]):
            state, slope = np.uint16(x[p, i]), slopes[p, i]
            for j in range(on.shape[1]):
                raised = on[p, j] * factors[state, i, j]
                after = raised / (off[p, j] + raised)
                of_weights[i, j] += (1.0 - 2.0 * state) * slope * after
                of_inputs[p, j] += slope * (after - on[p, j])
    return of_inputs


@dataclass(eq=False)
class Bipartite(Field):
    """log p(v) = b·v + Σⱼ log(1 + exp(c + vW)ⱼ), for v of 0 and 1."""

    weights: Floats
    b: Floats
    c: Floats
    limit = f"an RBM with 2^(smaller layer) × (larger layer) = 2^{_MOST_LOG2_TERMS}, such as 784 × 25"

    def __post_init__(self) -> None:
        self.counts = np.full(self.b.size, 2)
        updates = self.weights.size / _PRODUCTS_IN_AN_UPDATE + self.b.size + 4 * self.c.size
        self.evaluations = max(updates / UPDATES_IN_AN_EVALUATION, 1.0)

    def log_density(self, x: States) -> Floats:
        heights = self.b @ x
        gray.add_softplus(self.weights.T @ x, self.c, 1.0, heights)
        return heights

    @cached_property
    def _working_weights(self) -> Any:
        if self.weights.dtype == np.float32:
            return self.weights
        single = self.weights.astype(np.float32, order="C")
        return single if max(single.max(), -single.min()) < LARGEST_SINGLE / 10 else self.weights.copy()

    def anneal(self, x: States, base: Floats, betas: Floats, random: Streams, backwards: bool) -> Floats:
        return _anneal(self._working_weights, self.b, self.c, base, x, betas, random)  # it is its own reverse

    def hints(self, settled: States, rng: np.random.Generator) -> tuple[States, Floats]:
        """A hidden unit with strong weights holds a phase of its own, which opens only if it is forced on.

        So each is flipped in turn, and the mean-field equations are solved from there.
        """
        W, b, c = self._working_weights, self.b.astype(np.float32), self.c.astype(np.float32)
        found = expit(c + settled.T.astype(W.dtype) @ W)
        bases = np.vstack([np.zeros(c.size), np.ones(c.size), found[: max(min(2048 // c.size, 16), 1)]])
        flipped = np.abs(bases[:, None] - np.eye(c.size)).reshape(-1, c.size)
        h = np.vstack([found, flipped]).astype(W.dtype)
        for _ in range(_MEAN_FIELD_ROUNDS):
            h = expit(c + (v := expit(b + h @ W.T)) @ W)
        bounds = v @ self.b + np.logaddexp(0, self.c + v @ self.weights).sum(axis=1)
        bounds += np.sum(entr(v) + entr(1 - v), axis=1, dtype=float)
        distinct = np.unique(h > 0.5, axis=0, return_index=True)[1]
        distinct = distinct[np.argsort(-bounds[distinct])]
        shares = normalised(bounds[distinct])
        kept = distinct[shares > 1e-5]
        return (rng.random(v[kept].shape) < v[kept]).T.astype(np.int16), shares[shares > 1e-5]

    def mirror(self, x: States, rng: np.random.Generator) -> None:
        """An image's negative is next to never as likely as the image, so none is proposed."""

    def given(self, state: States, free: Flags) -> "Bipartite":
        return Bipartite(self.weights[free], self.b[free], self.c + np.where(free, 0, state) @ self.weights)

    @property
    def sum_cost(self) -> float:
        smaller, larger = sorted(self.weights.shape)
        return float(larger * 2.0 ** min(smaller - _MOST_LOG2_TERMS, 100))

    def log_sum(self) -> float:
        if self.b.size < self.c.size:
            return gray.bipartite_sum(self.b, self.weights, self.c)
        return gray.bipartite_sum(self.c, self.weights.T, self.b)
