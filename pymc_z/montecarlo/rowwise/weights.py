"""Running sums of each row's importance weights, and the errors that they and its witnesses imply."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pymc_z.runtime.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class Tally:
    """For each row: the number of weights, and the logs of their sum, their squares' sum and the largest."""

    count: Floats
    log_total: Floats
    log_squares: Floats
    log_top: Floats

    @staticmethod
    def of(log_weights: Floats) -> Tally:
        top = log_weights.max(axis=1, initial=-np.inf)
        shift = np.where(top > -np.inf, top, 0.0)
        weights = np.exp(log_weights - shift[:, None])
        total, squares = weights.sum(axis=1), np.einsum("ij,ij->i", weights, weights)
        count = np.full(len(top), float(log_weights.shape[1]))
        return Tally(count, shift + np.log(total), 2 * shift + np.log(squares), top)

    def add(self, rows: Integers, more: Tally) -> None:
        np.add.at(self.count, rows, more.count)
        np.logaddexp.at(self.log_total, rows, more.log_total)
        np.logaddexp.at(self.log_squares, rows, more.log_squares)
        np.maximum.at(self.log_top, rows, more.log_top)

    @property
    def log_mean(self) -> Floats:
        return self.log_total - np.log(self.count)

    @property
    def ess(self) -> Floats:
        return np.where(self.log_total > -np.inf, np.exp(2 * self.log_total - self.log_squares), 0.0)

    def heaviest(self, witnessed: Floats) -> Floats:
        """The largest of these log weights, (rows, witnesses), as a share of the total."""
        return np.nan_to_num(np.exp(witnessed.max(axis=1) - self.log_total))

    def missed(self, witnessed: Floats) -> Floats:
        """By how much of the total, up to all of it, each witness outweighs the heaviest particle."""
        total = self.log_total[:, None]
        return np.nan_to_num(np.clip(np.exp(witnessed - total) - np.exp(self.log_top[:, None] - total), 0, 1))

    def se(self, witnessed: Floats) -> Floats:
        """Of the log mean. Its square is Σw² / (Σw)² - 1/n, whose first term is a posterior mean of w / Σw.

        The witnesses stand for the posterior, and add the part of that mean which lies past the largest w.
        """
        spread = np.maximum(self.count / self.ess - 1, 0.0) / (self.count - 1)
        return np.sqrt(spread + self.missed(witnessed).mean(axis=1))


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
