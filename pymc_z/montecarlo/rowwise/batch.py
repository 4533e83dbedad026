"""A batch of rows on one thread: their settings, and the kernels that use them."""

import math

import numpy as np

from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.rowwise.kernels import Cloud, Rows, follow, tune
from pymc_z.montecarlo.rowwise.references import Components, Shapes, packed
from pymc_z.montecarlo.rowwise.target import RowTarget
from pymc_z.montecarlo.rowwise.weights import Tally
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Handle
from pymc_z.runtime.random import streams

MOST_TEMPERATURES, MOST_COMPONENTS = 1024, 14
_MOST_WEIGHTS_AT_ONCE = 2**18


def block_size(dim: int) -> int:
    """The particles that move together, and that a search has."""
    return max(128, 16 * dim)


def part_of(cloud: Cloud, rows: Integers | Flags) -> Cloud:
    return Cloud(*(array[rows] for array in cloud))


def picked_from(cloud: Cloud, picks: Integers) -> Cloud:
    """The particles with these indices, (rows, count)."""
    return Cloud(*(np.take_along_axis(a, picks[:, None] if a.ndim > 2 else picks, axis=-1) for a in cloud))


class Batch:
    """``chosen`` lists the rows that a method is to work on. ``budget`` is of evaluations, for each row.

    The batch aims to take no more than so many ``seconds``.
    """

    def __init__(
        self,
        target: RowTarget,
        handle: Handle,
        budget: int,
        rng: np.random.Generator,
        seconds: float = math.inf,
    ) -> None:
        self._clock = limits.call().clock
        self._began, self._seconds = self._clock.seconds, seconds
        count, dim = len(target.data), target.pooled.size
        self.dim, self.size, self.everyone = dim, block_size(dim), np.arange(count)
        self.budget, self.rng, self.spent = budget, rng, np.zeros(count, np.int64)
        each = 3 + 3 * dim + dim**2  # numbers in a packed component
        with Mixture([Component(1.0, 1.0, np.zeros(1), np.ones(1))]).opened() as mixture:
            self._rows = Rows(
                handle,
                mixture.address,
                target.has_gradient,
                self.everyone,
                target.data,
                np.zeros((count, 3 + MOST_COMPONENTS * each)),
                np.zeros((count, MOST_COMPONENTS)),
                np.zeros((count, 3 + each)),
                np.zeros((count, MOST_TEMPERATURES + 1)),
                np.zeros((count, MOST_TEMPERATURES + 1)),
                np.zeros(count, np.int64),
                self.spent,
                streams(rng),
            )

    @property
    def left(self) -> Integers:
        """Each row's evaluations: by its budget, and by the time at the pace so far."""
        if self._seconds == math.inf or not self.spent.any():
            return self.budget - self.spent
        taken = max(self._clock.seconds - self._began, 1e-9)
        by_time = min(self.spent.mean() * (self._seconds / taken - 1), self.budget)
        return np.minimum(self.budget - self.spent, int(by_time))

    def set_data(self, data: Floats) -> None:
        self._rows = self._rows._replace(data=data)

    def set_reference(self, chosen: Integers, components: Components) -> None:
        values = packed(components)
        self._rows.references[chosen, : values.shape[1]] = values
        for k, (weight, _, _) in enumerate(components):
            self._rows.shares[chosen, k] = weight

    def set_metric(self, chosen: Integers, shapes: Shapes) -> None:
        self._rows.metrics[chosen] = packed([(1.0, 1, shapes)])

    def tuned(self, chosen: Integers, size: int, barriers: Floats, most: Integers, *, apart: bool) -> Cloud:
        """Fresh particles, annealed along a path that they choose, and that later runs follow."""
        limits.check()
        cloud = Cloud(*np.zeros((2, chosen.size, self.dim, size)), *np.zeros((3, chosen.size, size)))
        tune(self._rows._replace(chosen=chosen), True, barriers, most, 0, apart, cloud)
        return cloud

    def settle(self, chosen: Integers, cloud: Cloud, moves: int) -> None:
        """Move the particles at β = 1. The reference plays no part, so its density is not computed."""
        limits.check()
        rows = self._rows._replace(chosen=chosen, mixture_address=0)
        tune(rows, False, np.zeros(0), np.zeros(0, np.int64), moves, True, cloud)

    def backwards(self, chosen: Integers, starts: Floats) -> tuple[Floats, Floats]:
        """The log weights of paths that end at ``starts``, and each row's evaluations for one path."""
        log_weights, before = np.zeros((chosen.size, 1, self.size)), self.spent[chosen]
        follow(self._rows._replace(chosen=chosen), False, np.ones_like(chosen), starts, log_weights)
        return log_weights[:, 0], (self.spent[chosen] - before) / self.size

    def extend_to(self, wanted: Integers, tally: Tally) -> None:
        """Run whole blocks of fresh particles, until the ``tally`` has the weights ``wanted`` in each row."""
        grown, no_starts = np.flatnonzero(wanted > tally.count), np.zeros((0, self.dim, self.size))
        while (chosen := np.flatnonzero(wanted > tally.count)).size:
            most = max(_MOST_WEIGHTS_AT_ONCE // (self.size * chosen.size), 1)
            blocks = np.minimum(-((tally.count - wanted)[chosen] // self.size), most)
            log_weights = np.full((chosen.size, blocks.max(), self.size), -np.inf)
            follow(self._rows._replace(chosen=chosen), True, blocks, no_starts, log_weights)
            tally.add(log_weights.reshape(chosen.size, -1), chosen, blocks * self.size)
        tally.fit_tails(grown)
