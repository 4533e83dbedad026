"""Independent populations that follow a pilot's temperatures and moves, and resample each within itself.

Nothing adapts, so each island's estimate has mean Z, and their spread gives an honest error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.mcmc.hamiltonian import State
from pymc_z.montecarlo.smc.moves import Move
from pymc_z.montecarlo.smc.pilot import Pilot
from pymc_z.montecarlo.smc.population import Tempered, log_ratios
from pymc_z.montecarlo.weights import log_sum, resample_rows
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.batched import NO_ALARMS
from pymc_z.runtime.locking import cached_property

DRAWS = 16
"""The draws that an island gives."""

_ESS_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Islands:
    """Each has ``size`` particles. They are weighed up to ``betas[t + 1]``, and then take ``moves[t]``.

    There is no move at the last β. Before those that ``may_resample``, an island does if its ESS is low.
    """

    path: Tempered
    betas: Floats
    moves: list[Move]
    may_resample: frozenset[int]
    size: int
    alarms = NO_ALARMS

    @classmethod
    def following(cls, pilot: Pilot, repeats: int, size: int) -> Islands:
        """With each stage's moves made so many times, at temperatures spread evenly through it."""
        betas, moves, marks = [0.0], list[Move](), set[int]()
        for stage in pilot.stages if repeats else ():
            marks.update(range(len(moves), len(moves) + repeats * len(stage.moves), len(stage.moves)))
            moves += stage.moves * repeats
            betas += np.linspace(betas[-1], stage.beta, repeats * len(stage.moves) + 1)[1:].tolist()
        return cls(pilot.path, np.array(betas if moves else [0.0, 1.0]), moves[:-1], frozenset(marks), size)

    @property
    def batch(self) -> int:
        return max(self.path.width // self.size, 1) if self.moves else 4096 // self.size

    @cached_property
    def evaluations(self) -> int:
        return self.size * (1 + sum(move.evaluations for move in self.moves))

    @cached_property
    def cost(self) -> float:
        return self.size * (self.path.cost + sum(map(self.path.cost_of, self.moves))) / self.evaluations

    def forward(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Each island's draws, (count, `DRAWS`, dim + 1), and its log Z.

        A draw's last number is the log weight that its ancestors gathered, as `backward` gives it.
        """
        parts = [self.run(min(self.batch, count - first), rng) for first in range(0, count, self.batch)]
        return np.concatenate([part.draws for part in parts]), np.concatenate([part.log_z for part in parts])

    def run(self, count: int, rng: np.random.Generator) -> Voyage:
        with limits.paid(count * self.evaluations, self.cost):
            state = self.path.state_at(self.path.reference.draw(count * self.size, rng), rng)
            log_weights, lineage = np.zeros((count, self.size)), np.zeros(count * self.size)
            health = np.ones((3, self.betas.size - 1))
            with self.path.walking(state, rng) as walkers:
                for t, gap in enumerate(np.diff(self.betas)):
                    gains = gap * log_ratios(state)
                    log_weights += gains.reshape(count, -1)
                    lineage += gains
                    if t == len(self.moves):
                        break
                    if t in self.may_resample:
                        limits.check()
                        health[1, t:] = _resample(log_weights, [*state, lineage], rng)
                    health[0, t] = self.moves[t](walkers, self.betas[t + 1]).mean()
                picks = _ancestors(log_weights, DRAWS, rng)
        draws = np.vstack([state.x, lineage]).T[picks]
        return Voyage(draws, log_sum(log_weights) - math.log(self.size), health[0], health[1])

    def backward(self, x: Floats, rng: np.random.Generator) -> Floats:
        """The log weight that a lineage would have gathered to end at each of ``x``, by a reverse run."""
        gaps = np.diff(self.betas)

        def work(cut: slice, own: np.random.Generator) -> Floats:
            state: State = self.path.state_at(x[cut], own)
            with self.path.walking(state, own) as walkers:
                total = gaps[-1] * log_ratios(state)
                for t in reversed(range(len(self.moves))):
                    limits.check()
                    self.moves[t](walkers, self.betas[t + 1])
                    total += gaps[t] * log_ratios(state)
            return total

        return np.concatenate(self.path.in_blocks(work, len(x), self.moves, rng))


@dataclass(frozen=True, eq=False)
class Voyage:
    """What `Islands.forward` gives; and at each step, the acceptance rate and the islands' mean ESS share."""

    draws: Floats
    log_z: Floats
    acceptance: Floats
    ess_share: Floats


def _shares(log_weights: Floats) -> Floats:
    """Equal on an island where none is alive."""
    return np.nan_to_num(np.exp(log_weights - log_sum(log_weights)[:, None]), nan=1 / log_weights.shape[1])


def _ancestors(log_weights: Floats, count: int, rng: np.random.Generator) -> Integers:
    """(islands, count), as indices of all the particles. Small offsets keep relatives side by side."""
    return resample_rows(_shares(log_weights), rng.random(len(log_weights)) / count, count)


def _resample(log_weights: Floats, arrays: list[Floats], rng: np.random.Generator) -> float:
    """In place, on the islands with too few effective particles. Each keeps its mean weight."""
    size = log_weights.shape[1]
    ess_share = 1 / (size * np.sum(_shares(log_weights) ** 2, axis=1))
    if (low := ess_share < _ESS_SHARE).any():
        own = np.arange(log_weights.size).reshape(-1, size)
        picks = np.where(low[:, None], _ancestors(log_weights, size, rng), own).ravel()
        for array in arrays:
            array[:] = array.take(picks, axis=-1)
        log_weights[low] = log_sum(log_weights[low])[:, None] - math.log(size)
    return float(ess_share.mean())
