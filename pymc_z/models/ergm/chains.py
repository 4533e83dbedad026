"""Chains on graphs: by their statistics alone, and as a field whose units are the dyads."""

import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import pandas as pd
from scipy.special import expit

from pymc_z.errors import InputError
from pymc_z.models.ergm import kernels
from pymc_z.models.ergm.kernels import Network
from pymc_z.montecarlo.discrete.field import UPDATES_IN_AN_EVALUATION, Core, Field, States
from pymc_z.montecarlo.exponential.sufficient import Sufficient
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.locking import cached_property
from pymc_z.runtime.random import Streams, fill_uniform

_PROPOSALS_FOR_A_NODE = 32  # in a sweep: a sparse graph forgets in a few proposals a tie, however many dyads
_FEWEST_NODES_FOR_LOCAL = 40  # with fewer, a random dyad closes a path often enough
_CLOSING, _RETURNING = 3 / 8, 1 / 4  # shares of the additions; the kernel draws them in steps of 1 / 1024
_UPDATES_IN_A_PROPOSAL = 50
_AT_ONCE = 2**16
MOST_SUMMED = 21
_raised: set[Any] = set()  # users' terms


class Part(NamedTuple):
    """A row of the kernels' ``parts``. A user's term has its function for ``numbers``."""

    kind: int
    numbers: Any = ()
    p: int = kernels.OUT
    q: int = kernels.IN


@cache
def compiled(change: Callable[..., float]) -> Any:
    """A user's change statistic, for the kernels to call by its address."""
    note = ctypes.CFUNCTYPE(None)(lambda: _raised.add(change))

    def call(data: Any, n: int, i: int, j: int) -> float:
        try:
            return change(numba.carray(data, (n, n)), i, j)
        except Exception:  # it cannot cross the kernel, which would go on with a change of 0
            note()
            return math.nan

    return numba.cfunc(numba.float64(numba.types.CPointer(numba.int8), *[numba.int64] * 3))(call)


@dataclass(eq=False)
class GraphChains(Sufficient):
    """A row is an adjacency matrix or, if not ``as_matrix``, its dyads. Either can be read."""

    names: list[str]
    parts: Sequence[Sequence[Part]]
    nodes: int
    directed: bool
    as_matrix: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached, as addresses mean nothing to another process."""
        return GraphChains, (self.names, self.parts, self.nodes, self.directed, self.as_matrix)

    @property
    def units(self) -> int:
        return self.nodes * (self.nodes - 1) // (1 if self.directed else 2)

    @property
    def sweep(self) -> int:
        return min(self.units, _PROPOSALS_FOR_A_NODE * self.nodes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.nodes, self.nodes) if self.as_matrix else (self.units,)

    @cached_property
    def dyads(self) -> Integers:
        """(2, units), in the order of the adjacency matrix; its upper triangle, if undirected."""
        return np.array(np.nonzero(~(np.eye if self.directed else np.tri)(self.nodes, dtype=bool)), order="C")

    @property
    def places(self) -> Integers:
        """For each entry of the matrix, its dyad; and on the diagonal, one past the last."""
        places = np.full((self.nodes, self.nodes), self.units)
        places[tuple(self.dyads)] = np.arange(self.units)
        return places if self.directed else np.minimum(places, places.T)

    def dyads_of(self, matrices: Any) -> Any:
        return None if matrices is None else matrices[..., self.dyads[0], self.dyads[1]].astype(np.int64)

    @cached_property
    def program(self) -> tuple[Any, Floats]:
        rows, table, at = [], [np.zeros(0)], 0
        for which, parts in enumerate(self.parts):
            for kind, numbers, p, q in parts:
                rows.append((kind, which, p, q, compiled(numbers).address if callable(numbers) else at))
                if not callable(numbers):
                    table.append(np.ravel(numbers))
                    at += table[-1].size
        return np.array(rows, np.uint64), np.concatenate(table, dtype=float)

    def _call(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        kernel(*self.program, *arguments)
        for name, parts in zip(self.names, self.parts, strict=True) if _raised else ():
            if any(callable(part.numbers) and part.numbers in _raised for part in parts):
                raise InputError(
                    f"The term {name!r} raised an error on some graph. Its change(y, i, j) must return a "
                    "number for every graph, from the empty to the complete: check its indices and divisions."
                )

    @cached_property
    def _kinds(self) -> set[int]:
        return {part.kind for parts in self.parts for part in parts}

    @cached_property
    def _shares(self) -> tuple[float, float]:
        """Ties in triangles and mutual ties are seldom dropped unless they are also often proposed."""
        if self.nodes < _FEWEST_NODES_FOR_LOCAL:
            return 0.0, 0.0
        closes = bool(self._kinds & {kernels.TRIANGLE, kernels.EDGEWISE})
        return _CLOSING * closes, _RETURNING * (kernels.MUTUAL in self._kinds)

    def blank(self) -> Network:
        n, sides = self.nodes, 1 + self.directed
        bits, degrees = np.empty((sides, n, -(-n // 64)), np.uint64), np.empty((sides, n), np.int32)
        matrix = np.empty((n, n) if kernels.CUSTOM in self._kinds else (0, 0), np.int8)
        return Network(bits, degrees, np.empty(self.units + 1, np.uint32), matrix, np.empty(len(self.names)))

    def state_of(self, row: Any) -> Network:
        self._call(kernels.load, state := self.blank(), (np.ravel(row) != 0).view(np.int8))
        return state

    def row_of(self, state: Network) -> Any:
        kernels.store(state, units := np.empty(math.prod(self.shape), np.int8))
        return units.reshape(self.shape)

    def statistics(self, state: Network) -> Floats:
        return state.statistics.copy()

    def run(self, state: Network, thetas: Floats, steps: int, rng: np.random.Generator) -> Floats:
        thetas, seed = np.array(thetas, float, order="C"), np.uint64(rng.bit_generator.random_raw())
        out = np.empty_like(thetas)
        self._call(kernels.run, state, thetas, int(steps), self._shares, seed, out)
        return out

    def run_each(self, x: Any, thetas: Floats, steps: int, seed: int) -> Floats:
        """Move each row of ``x``, which holds bytes. Returns s at the start and after each of ``thetas``."""
        out = np.empty((len(x), 1 + len(thetas), len(self.names)))
        self._call(kernels.run_each, self.blank(), x, thetas, steps, self._shares, np.uint64(seed), out)
        return out

    def statistics_of(self, rows: Any) -> Floats:
        """(graphs, statistics)."""
        x = np.ascontiguousarray(np.reshape(rows, (len(rows), -1)) != 0).view(np.int8)
        return self.run_each(x, np.zeros((0, len(self.names))), 0, 0)[:, 0]

    def _by_dyad(self, state: Network) -> Any:
        """For each run of dyads: their changes, a hash of each, and which are ties."""
        for first in range(0, self.units, _AT_ONCE):
            dyads = self.dyads[:, first : first + _AT_ONCE].copy()
            count = dyads.shape[1]
            found = np.empty((count, len(self.names))), np.empty(count, np.uint64), np.empty(count, bool)
            self._call(kernels.changes, state, dyads, *found)
            yield found

    def changes(self, state: Network) -> tuple[Floats, Floats, Floats]:
        runs = [_merged(keys, rows, on, ~on) for rows, keys, on in self._by_dyad(copy.deepcopy(state))]
        return _merged(*map(np.concatenate, zip(*runs, strict=True)))[1:]

    def independent(self) -> Flags:
        return np.array([all(part.kind <= kernels.MATRIX for part in parts) for parts in self.parts])

    @cached_property
    def first_changes(self) -> tuple[Floats, Floats, Floats]:
        return self.changes(self.state_of(np.zeros(self.units, bool)))

    def log_z_if_independent(self, theta: Floats) -> float:
        rows, _, counts = self.first_changes
        return float(counts @ np.logaddexp(0, rows @ theta))

    def draw_if_independent(self, theta: Floats, rng: np.random.Generator) -> Network:
        runs = self._by_dyad(self.state_of(np.zeros(self.units, bool)))
        return self.state_of(np.concatenate([rng.random(len(r)) < expit(r @ theta) for r, _, _ in runs]))

    def extremes(self) -> list[Network]:
        return copy.deepcopy(self._extremes)

    @cached_property
    def _extremes(self) -> list[Network]:
        return [self.state_of(np.full(self.units, on)) for on in (False, True)]

    @cached_property
    def of_extremes(self) -> Floats:
        return np.array([state.statistics for state in self._extremes])

    def numbered(self, numbers: Integers) -> Any:
        """The dyads of graphs whose ties are the bits of these numbers."""
        return np.unpackbits(numbers.astype("<u4")[:, None].view(np.uint8), 1, self.units, "little")

    @cached_property
    def census(self) -> tuple[Floats, Floats, Integers]:
        """The distinct statistics of all graphs, how many graphs have each, and each `numbered` graph's."""
        cuts = np.array_split(np.arange(2**self.units), -(-(2**self.units) // _AT_ONCE))
        every = np.concatenate([self.statistics_of(self.numbered(cut)) for cut in cuts])
        which = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(every.round(10)), index=False))[0]
        return _firsts(every, which), np.bincount(which).astype(float), which


def _firsts(rows: Floats, which: Integers) -> Floats:
    distinct = np.empty((which.max() + 1, rows.shape[1]))
    distinct[which] = rows
    return distinct


def _merged(keys: Any, rows: Floats, on: Any, off: Any) -> tuple[Any, Floats, Floats, Floats]:
    which, distinct = pd.factorize(keys)
    on, off = np.bincount(which, on), np.bincount(which, off)
    return distinct, _firsts(rows, which), on, off


@dataclass(eq=False)
class GraphField(Field):
    """Of a matrix's entries only the dyads are read, and a sweep writes the others to match."""

    chains: GraphChains
    theta: Floats
    most_log2_states = MOST_SUMMED
    limit = f"{MOST_SUMMED} dyads, which is 7 nodes, or 5 if directed"

    def __post_init__(self) -> None:
        self.counts = np.full(math.prod(self.chains.shape), 2)
        self.evaluations = max(_UPDATES_IN_A_PROPOSAL * self.chains.sweep / UPDATES_IN_AN_EVALUATION, 1.0)

    @property
    def log2_states(self) -> float:
        return self.chains.units

    def log_density(self, x: States) -> Floats:
        return self.chains.statistics_of(x.T) @ self.theta

    def log_sum(self) -> float:
        statistics, counts, _ = self.chains.census
        return float(log_sum(statistics @ self.theta + np.log(counts)))

    def _moved(self, chains: GraphChains, x: States, thetas: Floats, steps: int, random: Streams) -> Floats:
        fill_uniform(random, seed := np.empty(1))
        graphs = np.ascontiguousarray(x.T, np.int8)
        statistics = chains.run_each(graphs, thetas, steps, int(seed[0] * 2**64))
        x[:] = graphs.T
        return statistics

    def sweep(self, x: States, sweeps: int, random: Streams) -> None:
        self._moved(self.chains, x, np.array([self.theta]), sweeps * self.chains.sweep, random)

    def anneal(self, x: States, base: Floats, betas: Floats, random: Streams, backwards: bool) -> Floats:
        """The base is one more edge covariate. A sweep picks its dyads at random, so is its own reverse."""
        chains = self.chains
        if np.all(betas == 1):
            self.sweep(x, betas.size - 1, random)
            return np.zeros((betas.size - 1, x.shape[1]))
        base, log_odds = base[self._places], np.zeros((chains.nodes, chains.nodes))
        log_odds[tuple(chains.dyads)] = base[:, 1] - base[:, 0]
        part = Part(kernels.MATRIX, log_odds if chains.directed else log_odds + log_odds.T)
        chains = replace(chains, names=[*chains.names, "base"], parts=[*chains.parts, [part]])
        thetas = np.column_stack([np.outer(betas[1:], self.theta), 1 - betas[1:]])
        statistics = self._moved(chains, x, thetas, chains.sweep, random)[:, :-1]
        return np.diff(betas)[:, None] * (statistics @ np.append(self.theta, -1) - base[:, 0].sum()).T

    @property
    def _places(self) -> Any:
        return np.ravel_multi_index(self.chains.dyads, self.chains.shape) if self.chains.as_matrix else ...

    def core(self) -> Core:
        if not self.chains.as_matrix:
            return super().core()

        def expand(x: States, rng: np.random.Generator) -> States:
            return np.pad(x, ((0, 1), (0, 0)))[self.chains.places.ravel()]

        return Core(GraphField(replace(self.chains, as_matrix=False), self.theta), self._places, expand)
