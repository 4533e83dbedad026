"""Running sums of each row's importance weights, and the errors that they and its reverse runs imply."""

from typing import Any, Self

import numpy as np

from pymc_z.runtime.arrays import Floats, Integers

_KEPT = 512  # of a row's weights: the whole of the tail that is fitted, in a run of up to 29,000
_QUICK = np.float32  # its exp and log are three times as fast, and their rounding is far below any error
_GRID = 1 - np.sqrt(40 / (np.arange(40) + 0.5))


class Tally:
    """For each row: the number of weights, and the logs of their sum, their squares' sum and the largest."""

    def __init__(self, rows: int) -> None:
        self.count, self.pareto_k = np.zeros(rows, np.int64), np.full(rows, np.nan)
        self.log_total, self.log_squares = np.full((2, rows), -np.inf)
        self.largest = np.full((rows, _KEPT), -np.inf)

    def add(self, log_weights: Floats, rows: Any = slice(None), counts: Integers | None = None) -> Self:
        """Where these ``rows`` have unequal ``counts``, their log weights are padded with -inf."""
        self.count[rows] += log_weights.shape[1] if counts is None else counts
        joined = np.hstack([self.largest[rows], log_weights])
        joined.partition(-_KEPT)
        self.largest[rows] = np.sort(joined[:, -_KEPT:])
        shift = np.nan_to_num(self.largest[rows, -1], neginf=0.0)
        weights = np.exp(log_weights - shift[:, None], dtype=_QUICK).astype(float)
        total, squares = weights.sum(axis=1), np.einsum("ij,ij->i", weights, weights)
        self.log_total[rows] = np.logaddexp(self.log_total[rows], shift + np.log(total))
        self.log_squares[rows] = np.logaddexp(self.log_squares[rows], 2 * shift + np.log(squares))
        return self

    def fit_tails(self, rows: Integers) -> None:
        """Set ``pareto_k`` as PSIS does: by Zhang and Stephens' fit to the 3√n largest, shrunk towards ½."""
        n = np.minimum(np.minimum(self.count[rows] / 5, 3 * np.sqrt(self.count[rows])), _KEPT - 1).astype(int)
        tail, each = self.largest[rows, -n.max(initial=0) - 1 :], np.arange(rows.size)
        weights = np.exp(tail - tail[:, -1:])
        excess = np.maximum(weights - weights[each, -n - 1, None], 0.0).astype(_QUICK)  # zeros add nothing

        def shape_at(b: Floats) -> Floats:
            return np.log(1 - b[:, None].astype(_QUICK) * excess).sum(axis=1) / n

        grid = _GRID[:, None] / (3 * excess[each, (n / 4 - 0.5).astype(int) - n]) + 1 / excess[:, -1]
        shapes = np.array([shape_at(b) for b in grid])
        profile = n * (np.log(-grid / shapes) - shapes)
        posterior = np.exp(profile - profile.max(axis=0))
        k = (n * shape_at(np.sum(grid * posterior, axis=0) / posterior.sum(axis=0)) + 5) / (n + 10)
        distinct = np.sum((np.diff(tail) > 1e-9) & (excess[:, 1:] > 0), axis=1)
        self.pareto_k[rows] = np.where(distinct >= 0.8 * n, k, np.nan)

    @property
    def log_mean(self) -> Floats:
        return self.log_total - np.log(self.count)

    @property
    def ess(self) -> Floats:
        return np.where(self.log_total > -np.inf, np.exp(2 * self.log_total - self.log_squares), 0.0)

    def heaviest(self, log_weights: Floats) -> Floats:
        """The largest of these in each row, as a share of the total."""
        return np.nan_to_num(np.exp(log_weights.max(axis=1) - self.log_total))

    def missed(self, reverse: Floats) -> Floats:
        """By how much of the total, up to all of it, each reverse run outweighs the heaviest particle."""
        total = self.log_total[:, None]
        return np.nan_to_num(np.clip(np.exp(reverse - total) - np.exp(self.largest[:, -1:] - total), 0, 1))

    def se(self, reverse: Floats) -> Floats:
        """Of the log mean. Its square is Σw² / (Σw)² - 1/n, whose first term is a posterior mean of w / Σw.

        Reverse runs start from the posterior, and add the part of that mean which lies past the largest w.
        """
        spread = np.maximum(self.count / self.ess - 1, 0.0) / (self.count - 1)
        return np.sqrt(spread + self.missed(reverse).mean(axis=1))


def flattened(log_weights: Floats, size: float) -> Floats:
    """Weights that sum to 1, raised to a power low enough to give each row this effective size if it can."""
    relative = np.where(np.isfinite(log_weights), log_weights, -1e300)
    relative = relative - relative.max(axis=1, keepdims=True)
    weights, rough = np.exp(relative), np.arange(len(relative))
    for power in 0.5 ** np.arange(1, 40):
        rough = rough[weights[rough].sum(axis=1) ** 2 < size * np.sum(weights[rough] ** 2, axis=1)]
        if not rough.size:
            break
        weights[rough] = np.exp(power * relative[rough])
    return weights / weights.sum(axis=1, keepdims=True)


def resampled(weights: Floats, count: int, rng: np.random.Generator) -> Integers:
    """Systematic resampling in each row: indices, (rows, count), in which copies are adjacent."""
    (rows, size), edges = weights.shape, np.cumsum(weights, axis=1)
    row = np.arange(rows)[:, None]
    points = row + (np.arange(count) + rng.random((rows, 1))) / count
    return np.clip(np.searchsorted(np.ravel(row + edges / edges[:, -1:]), points) - row * size, 0, size - 1)
