"""Particles with their densities, and the way to work on them block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.mcmc.hamiltonian import Path, State, blank_state, refresh
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.montecarlo.smc.moves import Move, Walkers
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.blocks import in_parallel, lane_slices
from pymc_z.runtime.random import streams

_Result = TypeVar("_Result")
_NUMBERS_IN_A_BLOCK = 2**13


def taken(state: State, columns: Any) -> State:
    return State(*(np.ascontiguousarray(array[..., columns]) for array in state))


def joined(states: Sequence[State]) -> State:
    return State(*(np.concatenate(arrays, axis=-1) for arrays in zip(*states, strict=True)))


@np.errstate(invalid="ignore")
def log_ratios(state: State) -> Floats:
    """log p/q, and -inf where p has no valid density."""
    return np.where(np.isfinite(state.log_p), state.log_p - state.log_q, -np.inf)


@dataclass(frozen=True, eq=False)
class Tempered:
    """The densities q^(1-β) p^β, from the ``reference`` q to the ``target`` p.

    A ``metric`` gives the moves a shape for each part of p.
    """

    target: Target
    reference: Reference
    metric: Mixture | None = None

    @property
    def width(self) -> int:
        """The particles in a block: a power of two, enough to spread NumPy's overhead, within the cache."""
        return int(np.clip(1 << (_NUMBERS_IN_A_BLOCK // self.target.dim).bit_length(), 256, 1024))

    def cost_of(self, move: Move) -> float:
        """In operations, for each particle."""
        return move.evaluations * self.cost + move.overhead(self.target.dim)

    @property
    def cost(self) -> float:
        return self.target.density.cost + self.reference.cost / 4

    @contextmanager
    def walking(self, state: State, rng: np.random.Generator) -> Iterator[Walkers]:
        with self.target.density.opened() as p, self.reference.opened() as q, np.errstate(all="ignore"):
            yield Walkers(Path(p, q), state, blank_state(*state.x.shape), rng, streams(rng))

    def state_at(self, x: Floats, rng: np.random.Generator) -> State:
        """Of ``x``, (n, dim), on this thread. The caller pays."""
        state = blank_state(*x.T.shape)
        state.x[:] = x.T
        with self.walking(state, rng) as walkers:
            refresh(walkers.path, state)
        return state

    def in_blocks(
        self,
        work: Callable[[slice, np.random.Generator], _Result],
        count: int,
        moves: Sequence[Move],
        rng: np.random.Generator,
    ) -> list[_Result]:
        """``work`` on each block of ``count`` particles, which pay for these moves or for one evaluation."""
        evaluations = max(sum(move.evaluations for move in moves), 1)
        cost = max(sum(map(self.cost_of, moves)) / evaluations, self.cost)
        cuts = lane_slices(count, self.width, evaluations * cost)
        with limits.paid(count * evaluations, cost):
            tasks = list(zip(cuts, rng.spawn(len(cuts)), strict=True))
            return list(in_parallel(lambda task: work(*task), tasks))

    def evaluated(self, x: Floats, rng: np.random.Generator) -> State:
        return joined(self.in_blocks(lambda cut, own: self.state_at(x[cut], own), len(x), [], rng))

    def moved(
        self, state: State, beta: float, moves: Sequence[Move], rng: np.random.Generator
    ) -> tuple[State, float]:
        """A copy after these moves, and the mean chance that the last was accepted."""

        def work(cut: slice, own: np.random.Generator) -> tuple[State, Floats]:
            block = State(*(array[..., cut].copy() for array in state))
            with self.walking(block, own) as walkers:
                for move in moves:
                    limits.check()
                    chance = move(walkers, beta)
            return block, chance

        states, chances = zip(*self.in_blocks(work, state.log_p.size, moves, rng), strict=True)
        return joined(states), float(np.concatenate(chances).mean())
