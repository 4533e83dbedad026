"""Importance weights, held as logarithms. A weight of zero is -inf, and counts as a draw."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymc_z.runtime import so_far
from pymc_z.runtime.arrays import Floats, Integers, kernel

_FEWEST_FOR_AN_ERROR, _FEWEST_FOR_AN_ESTIMATE = 100, 10  # effective draws


def log_sum(log_values: Floats, axis: int = -1) -> Floats:
    # SciPy's logsumexp costs ten times as much on the small arrays of a pilot run.
    top = np.max(log_values, axis=axis, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore", over="ignore"):
        return np.log(np.exp(log_values - top).sum(axis=axis)) + top.squeeze(axis)


def log_mean(log_weights: Floats) -> float:
    return float(log_sum(log_weights)) - math.log(log_weights.size)


def normalised(log_weights: Floats) -> Floats:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(log_weights: Floats) -> float:
    """Kish's effective sample size, (Σw)² / Σw²."""
    return 1 / float(np.sum(normalised(log_weights) ** 2)) if np.isfinite(log_weights).any() else 0.0


def standard_error(log_weights: Floats) -> float:
    """Of the log of the mean weight, by the delta method."""
    n, size = log_weights.size, effective_size(log_weights)
    return math.sqrt(max(n / size - 1, 0.0) / (n - 1)) if size else math.inf


def record_weights(source: str, log_weights: Floats, method: str = "rough") -> None:
    """As the call's estimate so far. The spread of a few effective draws is no measure of their error."""
    size = effective_size(log_weights)
    se = standard_error(log_weights) if size >= _FEWEST_FOR_AN_ERROR else math.inf
    guess = size < _FEWEST_FOR_AN_ESTIMATE
    so_far.record(source, log_mean(log_weights), se, guess=guess, method=method, log_weights=log_weights)


def resample(log_weights: Floats, count: int, rng: np.random.Generator) -> Integers:
    """Systematic resampling. Copies stay adjacent, so that a chain's ESS sees them as repeats."""
    edges = np.cumsum(normalised(log_weights))
    return np.searchsorted(edges, (np.arange(count) + rng.random()) / count * edges[-1])


@kernel
def resample_rows(weights: Floats, offsets: Floats, count: int) -> Integers:
    """Systematic resampling in each row, (rows, count), as indices of all the weights.

    A row's first place goes to the particle at ``offsets`` of its total, and the rest follow in a circle.
    """
    rows, size = weights.shape
    parents = np.empty((rows, count), np.int64)
    for row in range(rows):
        edges, parent = np.cumsum(weights[row]), 0
        for k in range(count):
            mark = (offsets[row] + k / count) % 1.0 * edges[-1]
            if parent and edges[parent - 1] > mark:
                parent = 0
            while edges[parent] <= mark and parent < size - 1:
                parent += 1
            parents[row, k] = row * size + parent
    return parents


def spread_sample(x: NDArray[Any], count: int) -> NDArray[Any]:
    """At most ``count`` rows, evenly spaced."""
    return x[np.linspace(0, len(x) - 1, min(count, len(x))).astype(int)]


def power_for_size(log_weights: Floats, size: float) -> float:
    """The largest power, up to 1, to which weights can be raised and keep this effective size."""
    alive = log_weights[np.isfinite(log_weights)]
    if effective_size(alive) >= size:
        return 1.0
    low, high = -700.0, 0.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if effective_size(alive * math.exp(middle)) >= size else (low, middle)
    return math.exp(low)
