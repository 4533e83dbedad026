"""A density of a few coordinates that gives values alone, and moves that need no more than those."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.runtime.arrays import Flags, Floats


@dataclass(frozen=True, eq=False)
class Marginal:
    """``log_density`` takes (n, dim). A discrete coordinate has finitely many values, and holds its level.

    ``scale`` is the prior's, and ``cost`` that of a point.
    """

    log_density: Callable[[Floats], Floats]
    bins: Dequantisation
    scale: Floats
    cost: float

    @property
    def dim(self) -> int:
        return self.scale.size

    @property
    def real(self) -> Flags:
        return ~self.bins.discrete

    def __call__(self, x: Floats) -> Floats:
        """With NaN and +inf as no density."""
        values = self.log_density(x) if len(x) else np.zeros(0)
        return np.where(values < np.inf, values, -np.inf)


def walked(marginal: Marginal, x: Floats, moves: int, rng: np.random.Generator) -> Floats:
    """After Metropolis moves, by turns along the difference of two of the first ``x`` and along an axis.

    The steps' lengths have a heavy tail, as their purpose is to reach where a fitted shape does not.
    """
    first, heights, real, (n, dim) = x, marginal(x), marginal.real, x.shape
    x, levels = x.copy(), np.where(real, 2, marginal.bins.levels).astype(int)
    for move in range(moves):
        lengths = np.exp(rng.normal(-0.3, 0.8, (n, 1)))
        steps = (first[rng.integers(n, size=n)] - first[rng.integers(n, size=n)]) * lengths * real
        if move % 2 or not real.any() or (move % 4 and not real.all()):
            axes = rng.integers(dim, size=(n, 1)) == np.arange(dim)
            if not real.all():  # one that comes on often needs another to go off
                axes |= (rng.integers(2 * dim, size=(n, 1)) == np.arange(dim)) & ~real
            others = (x + rng.integers(1, np.maximum(levels, 2), (n, dim))) % levels
            proposal = np.where(axes, np.where(real, x + 1.7 * steps, others), x)
        else:
            proposal = x + 1.7 / math.sqrt(real.sum()) * steps
        there = marginal(proposal)
        taken = there > heights - rng.exponential(size=n)
        x[taken], heights[taken] = proposal[taken], there[taken]
    return x
