"""The bins that stand for the values of a discrete coordinate."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, logit

from pymc_z.runtime.arrays import Flags, Floats

_FEW = 16


@dataclass(frozen=True, eq=False)
class Dequantisation:
    """For each coordinate, its number of values: 0 if continuous, inf for counts, and -inf for all integers.

    The k-th value has the bin where n expit(u), exp(u) or u, in turn, lies in [k, k + 1).
    """

    levels: Floats

    @property
    def discrete(self) -> Flags:
        return self.levels != 0

    @property
    def few_valued(self) -> Flags:
        """Labels and indicators, as against places and counts."""
        return (self.levels > 0) & (self.levels <= _FEW)

    def of(self, coordinates: Iterable[int]) -> "Dequantisation":
        return Dequantisation(self.levels[list(coordinates)])

    @np.errstate(all="ignore")
    def middle(self, u: Floats, steps: Floats | float = 0.0) -> Floats:
        """Of the bin so many ``steps`` on. Continuous coordinates stay, as does one with no such bin."""
        if not self.discrete.any():
            return u
        n, kinds = self.levels, [self.levels == np.inf, self.levels < 0]
        value = np.floor(np.select(kinds, [np.exp(u), u], n * expit(u))) + 0.5 + steps
        moved = np.select(kinds, [np.log(value), value], logit(value / n))
        return np.where(self.discrete & np.isfinite(moved), moved, u)

    def of_levels(self, levels: NDArray[Any]) -> Floats:
        """Where all have finitely many values: the middles of these bins, counted from 0."""
        return logit((levels + 0.5) / self.levels)

    def levels_at(self, u: Floats) -> Floats:
        """The inverse of `of_levels`."""
        return np.minimum(np.floor(self.levels * expit(u)), self.levels - 1)

    def log_slope(self, u: Floats) -> Floats:
        """Where all have finitely many values: the log of the density at ``u`` over its bin's probability."""
        return np.sum(np.log(self.levels) + log_expit(u) + log_expit(-u), axis=-1)

    def widths(self, u: Floats) -> Floats:
        """That of the middle half of the bin, and 1 for a continuous coordinate."""
        widths = self.middle(u, 0.25) - self.middle(u, -0.25)
        return np.where(widths > 0, widths, 1.0)

    def log_volume(self, u: Floats) -> Floats:
        """For each of ``u``, (n, dim), the sum of its log widths."""
        return np.log(Dequantisation(self.levels[self.discrete]).widths(u[:, self.discrete])).sum(axis=1)
