"""Run a flow backwards, from its base to whitened points, one coordinate at a time."""

import numpy as np

from pymc_z.flows.network import Layer, Network, Transformer, conditioned, context_of
from pymc_z.runtime.arrays import Floats, exp, kernel, leaf, log

_NEWTON_STEPS, _MOST_ITERATIONS = 8, 200
_LAST_ERROR = 1e-7  # one more of Newton's steps squares it
_TOGETHER = 64  # points that iterate until the last has settled


@leaf
def _exponentiate(values: Floats) -> None:
    for i in range(values.size):
        values[i] = exp(values[i] if values[i] < 700.0 else 700.0)


@kernel
def _roots(y: Floats, weights: Floats, slopes: Floats, centres: Floats, u: Floats) -> None:
    """Solve logit Σ w sigmoid(a (u - m)) = y ≤ 0, by Newton's steps within a shrinking bracket.

    The sum is divided by exp(y), so that no tail is lost.
    """
    count, n = centres.shape
    low, high, odds = np.full(n, np.inf), np.full(n, -np.inf), y.copy()
    excess, value, slope, error = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    _exponentiate(odds)
    u[:] = 0.0
    for k in range(count):
        for i in range(n):
            alone = centres[k, i] + y[i] / slopes[k, i]
            low[i], high[i], u[i] = min(low[i], alone), max(high[i], alone), u[i] + weights[k, i] * alone
    for turn in range(_MOST_ITERATIONS):
        value[:], slope[:] = 0.0, 0.0
        for k in range(count):
            w, a, m = weights[k], slopes[k], centres[k]
            for i in range(n):
                excess[i] = y[i] - a[i] * (u[i] - m[i])
            _exponentiate(excess)
            for i in range(n):
                error[i] = 1.0 / (excess[i] + odds[i])
            for i in range(n):
                value[i] += w[i] * error[i]
            for i in range(n):
                slope[i] += w[i] * error[i] * (excess[i] * error[i]) * a[i]
        for i in range(n):
            error[i] = log(value[i] * (1.0 + odds[i]))
        unsettled = 0
        for i in range(n):
            low[i], high[i] = (low[i], u[i]) if error[i] > 0 else (u[i], high[i])
            step = u[i] - error[i] * value[i] / slope[i]
            inside, close = low[i] <= step <= high[i], abs(error[i]) < _LAST_ERROR
            # Newton's steps can cycle between two plateaus, so late ones alternate with halving.
            if inside and (close or turn < _NEWTON_STEPS or turn % 2 == 0):
                u[i] = step
            elif not close:
                u[i] = (low[i] + high[i]) / 2
            unsettled += not close and high[i] - low[i] > 1e-15 * abs(u[i])
        if not unsettled:
            break


@kernel
def _solve(y: Floats, weights: Floats, slopes: Floats, centres: Floats) -> Floats:
    u = np.empty(y.size)
    for first in range(0, y.size, _TOGETHER):
        cut = slice(first, first + _TOGETHER)
        _roots(y[cut], weights[:, cut].copy(), slopes[:, cut].copy(), centres[:, cut].copy(), u[cut])
    return u


def _before_sigmoids(y: Floats, tau: Transformer) -> Floats:
    """Where y > 0 it solves the mirror image."""
    weights, side = np.exp(tau.log_weights - tau.log_weights.max(axis=0)), np.where(y < 0, 1.0, -1.0)
    return side * _solve(side * y, weights / weights.sum(axis=0), np.exp(tau.log_slopes), side * tau.centres)


def inverted(network: Network, theta: Floats, y: Floats) -> Floats:
    """The points that the flow maps to the columns ``y``, (dim, n)."""
    for layer in reversed(network.layers(theta)):
        y, context = y[::-1].copy(), np.zeros(y.shape)
        for j in range(network.dim):
            inner, *rest = (parameter[j] for parameter in layer)
            tau = conditioned(Layer(inner[:, :j], *rest), context[:j])
            u = _before_sigmoids(y[j], tau) if network.neural else y[j]
            y[j] = tau.shift[0] + np.exp(tau.log_scale[0]) * u
            context[j] = context_of(y[j])
    return y
