"""Sequential Monte Carlo through windows of height, on independent islands of a few particles.

An island starts from uniform units and is resampled at each rung of a ladder of windows. The heights are cut
into a band for each rung, whose particles weigh the mass in that band, as in nested sampling. So the sum has
mean Z, though no population ever has to hold two phases at once.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.discrete.chains import scattered
from pymc_z.montecarlo.discrete.field import Field, States
from pymc_z.montecarlo.discrete.windows import Window, move
from pymc_z.montecarlo.weights import log_sum, resample_rows
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.blocks import in_parallel
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.random import streams

PARTICLES = 16
_UPDATES_IN_A_BLOCK, _MOST_IN_A_BLOCK = 2**18, 128  # of one sweep; islands
_OVERHEAD = 0.5  # of a move, in sweeps


def move_evaluations(field: Field) -> float:
    return (2 + _OVERHEAD) * field.evaluations


def possible_states(
    field: Field, count: int, tries: int, rng: np.random.Generator
) -> tuple[States, Floats, Floats]:
    """Each particle's last possible state among so many uniform ones, its height, and the share that were."""
    x, heights, found = np.zeros((field.size, count), np.int16), np.full(count, -np.inf), np.zeros(count)
    for _ in range(tries):
        reached = field.log_density(drawn := scattered(field.counts, count, rng))
        found += (alive := reached > -np.inf)
        x[:, alive], heights[alive] = drawn[:, alive], reached[alive]
    return x, heights, found / tries


@dataclass(frozen=True, eq=False)
class _Lineage:
    """For each rung, one particle of each island: its state there and its log weight on the way."""

    x: States
    gains: Floats
    last: Integers


@dataclass(frozen=True, eq=False)
class Islands:
    """A `Sampler` whose particles are islands. ``steps`` are the moves from each of ``rungs`` to the next.

    The first rung is flat. ``tries`` is for `possible_states`.
    """

    field: Field
    rungs: list[Window]
    steps: Integers
    tries: int

    @cached_property
    def _moved(self) -> Field:
        return self.field.joint().field

    @property
    def batch(self) -> int:
        return int(
            np.clip(_UPDATES_IN_A_BLOCK // (PARTICLES * self._moved.size) // 4 * 4, 4, _MOST_IN_A_BLOCK)
        )

    @property
    def alarms(self) -> Integers:
        return self.field.alarms

    @property
    def evaluations(self) -> int:
        return math.ceil(PARTICLES * (self.steps.sum() * move_evaluations(self._moved) + self.tries))

    @property
    def cost(self) -> float:
        return self._moved.cost

    def _bands(self, heights: Floats) -> Integers:
        centres = np.maximum.accumulate([rung.centre for rung in self.rungs])
        return np.searchsorted((centres[1:] + centres[:-1]) / 2, heights, "right")

    def _climb(
        self, rung: int, x: States, heights: Floats, rng: np.random.Generator, down: bool = False
    ) -> Floats:
        """Move from the rung below to this one, or back. Returns the log weights of the way up."""
        between = np.linspace(self.rungs[rung - 1], self.rungs[rung], self.steps[rung - 1] + 1)
        windows, gains, random = (
            [Window(*row) for row in between.tolist()],
            np.zeros(heights.size),
            streams(rng),
        )
        for step in range(1, len(windows))[:: -1 if down else 1]:
            limits.check()
            before = heights if down else heights.copy()
            move(self._moved, windows[step], x, heights, random, rng)
            gains += windows[step](before) - windows[step - 1](before)
        self._moved.verify(x[:, ::PARTICLES])
        return gains

    def _run(
        self, count: int, rng: np.random.Generator, held: _Lineage | None = None
    ) -> tuple[States, Floats]:
        """Where a lineage is ``held``, it is each island's first particle up to its last rung."""
        field = self._moved
        x, heights, found = possible_states(field, count * PARTICLES, self.tries, rng)
        if held:
            found[::PARTICLES] += (1 - found[::PARTICLES]) / self.tries
        picked, log_z = np.zeros((field.size, count), np.int16), np.full(count, -np.inf)
        live = np.flatnonzero(found.reshape(count, -1).any(axis=1))
        own = (PARTICLES * live[:, None] + np.arange(PARTICLES)).ravel()
        x, heights, gains = x.take(own, axis=1), heights[own], np.log(found[own])
        firsts = PARTICLES * np.arange(live.size)
        log_mass = np.full((live.size, 1), np.log(field.counts).sum() - math.log(PARTICLES))
        for rung, window in enumerate(self.rungs if live.size else ()):
            gains = self._climb(rung, x, heights, rng) if rung else gains
            if held and (kept := held.last >= rung).any():
                x[:, firsts[kept]] = states = held.x[rung][:, kept]
                heights[firsts[kept]] = field.log_density(states)
                gains[firsts[kept]] = held.gains[rung, kept] if rung else gains[firsts[kept]]
            inside = (self._bands(heights) == rung) & (heights > -np.inf)
            masses = log_mass + np.where(inside, gains + heights - window(heights), -np.inf).reshape(
                -1, PARTICLES
            )
            rivals = np.column_stack([masses, log_z[live]])
            winners = np.argmax(rivals + rng.gumbel(size=rivals.shape), axis=1)
            fresh = winners < PARTICLES
            picked[:, live[fresh]], log_z[live] = x[:, (firsts + winners)[fresh]], log_sum(rivals)
            totals = log_sum(gains.reshape(-1, PARTICLES))[:, None]
            weights, offsets = np.exp(gains.reshape(-1, PARTICLES) - totals), rng.random(live.size)
            if held:
                offsets *= np.where(held.last > rung, weights[:, 0], 1.0)
            parents = resample_rows(weights, offsets, PARTICLES).ravel()
            x, heights, log_mass = (
                x.take(parents, axis=1),
                heights[parents],
                log_mass + totals - math.log(PARTICLES),
            )
        field.verify(picked[:, live])
        return picked[: self.field.size].T, log_z

    def _lineage(self, ends: States, rng: np.random.Generator) -> _Lineage:
        x = np.ascontiguousarray(self.field.joint().expand(ends, rng), np.int16)
        heights = self._moved.log_density(x)
        last = self._bands(heights)
        states, gains = np.empty((last.max() + 1, *x.shape), np.int16), np.zeros((last.max() + 1, last.size))
        for rung in range(last.max(), 0, -1):
            states[rung], going = x, last >= rung
            part, own = np.ascontiguousarray(x[:, going]), heights[going]
            gains[rung, going] = self._climb(rung, part, own, rng, down=True)
            x[:, going], heights[going] = part, own
        states[0] = x
        return _Lineage(states, gains, last)

    def _in_blocks(self, count: int, ends: States | None, rng: np.random.Generator) -> tuple[States, Floats]:
        @np.errstate(invalid="ignore", divide="ignore")
        def run(task: tuple[int, np.random.Generator]) -> tuple[States, Floats]:
            first, own = task
            held = None if ends is None else self._lineage(ends[first : first + self.batch].T, own)
            return self._run(min(self.batch, count - first), own, held)

        firsts = range(0, count, self.batch)
        with limits.paid(count * self.evaluations, self.cost):
            x, log_z = zip(
                *in_parallel(run, list(zip(firsts, rng.spawn(len(firsts)), strict=True))), strict=True
            )
        return np.concatenate(x), np.concatenate(log_z)

    def forward(self, count: int, rng: np.random.Generator) -> tuple[States, Floats]:
        """One particle of each island, picked by weight, and the island's log Z."""
        return self._in_blocks(count, None, rng)

    def backward(self, x: States, rng: np.random.Generator) -> Floats:
        """The log Z of an island that picks each of ``x``: by conditional SMC on a reversed lineage."""
        return self._in_blocks(len(x), x, rng)[1]
