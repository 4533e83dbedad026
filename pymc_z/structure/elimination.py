"""Plan a sum over discrete variables by variable elimination, many variables at a time.

Independent labels go in one stage. A chain or a tree loses about half of what is left in each, so its
stages number the logarithm of its length.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_z.runtime.arrays import Floats, Integers

LARGEST_TABLE = 4096
_MOST_STAGES = 128  # each adds to the graph that must be compiled
_FEW_VARIABLES, _SHARE_IN_A_ROUND = 32, 1 / 4


class Factor(NamedTuple):
    """A table, in the array of a ``source`` at ``start`` + Σ strides × levels. Those to 0 are given."""

    scope: tuple[int, ...]
    source: int
    start: int
    strides: tuple[int, ...]


_Touching = dict[int, dict[Factor, None]]
"""The factors of each variable, as an ordered set."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Sums over the first variable in each row of ``scopes``, all of whose tables have this ``shape``.

    For each source, ``reads`` has the row that each of its factors adds to, and the places of their values.
    """

    scopes: Integers
    shape: tuple[int, ...]
    reads: dict[int, tuple[Integers, Integers]]

    @property
    def size(self) -> int:
        return len(self.scopes) * math.prod(self.shape)

    def added(self, arrays: dict[int, Floats], count: int) -> Floats:
        """Its tables, (rows, entries, count), of the factors in these sources, each (places, count)."""
        joint = np.zeros((len(self.scopes), math.prod(self.shape), count))
        for source in self.reads.keys() & arrays.keys():
            rows, places = self.reads[source]
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            joint[rows[firsts]] += np.add.reduceat(arrays[source][places], firsts)
        return joint


def plan(factors: list[Factor], counts: Integers, most_entries: float) -> list[Stage] | None:
    """Stage k is source k + 1. None if the tables would be too large, or the stages too many."""
    touching: _Touching = {variable: {} for variable in range(len(counts))}
    for factor in factors:
        for variable in factor.scope:
            touching[variable][factor] = None
    stages, levels = list[Stage](), counts.tolist()
    while touching:
        around = {v: sorted({u for f in own for u in f.scope} - {v}) for v, own in touching.items()}
        widest, blocked = _widest(sorted(map(len, around.values()))), set[int]()
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for variable in sorted(touching, key=lambda v: len(around[v])):
            if variable not in blocked and len(around[variable]) <= widest:
                blocked.update(around[variable])
                alike[tuple(levels[v] for v in (variable, *around[variable]))].append(variable)
        for shape, variables in alike.items():
            most_entries -= len(variables) * math.prod(shape)
            if math.prod(shape) > LARGEST_TABLE or most_entries < 0 or len(stages) == _MOST_STAGES:
                return None
            scopes = [(variable, *around[variable]) for variable in variables]
            stages.append(_stage(scopes, shape, touching, len(stages) + 1))
    return stages


def _widest(degrees: list[int]) -> int:
    """The most neighbours with which a variable may go in this round.

    The least makes the smallest tables, but would take a ladder or a second-order chain from its ends alone.
    """
    return max(degrees[int(len(degrees) * _SHARE_IN_A_ROUND) if len(degrees) > _FEW_VARIABLES else 0], 2)


def _stage(
    scopes: list[tuple[int, ...]],
    shape: tuple[int, ...],
    touching: _Touching,
    source: int,
) -> Stage:
    """The factors of each variable leave ``touching``, and their sum over it takes their place."""
    left = tuple(math.prod(shape[k + 1 :]) for k in range(1, len(shape)))
    reads: dict[int, list[list[int]]] = defaultdict(list)
    for row, scope in enumerate(scopes):
        for factor in touching.pop(scope[0]):
            strides = dict(zip(factor.scope, factor.strides, strict=True))
            reads[factor.source].append([row, factor.start, *(strides.get(v, 0) for v in scope)])
            for other in set(factor.scope) - {scope[0]}:
                del touching[other][factor]
        for other in scope[1:]:
            touching[other][Factor(scope[1:], source, row * math.prod(shape[1:]), left)] = None
    grid, tables = np.indices(shape).reshape(len(shape), -1), {k: np.array(v) for k, v in reads.items()}
    return Stage(
        np.array(scopes), shape, {k: (t[:, 0], t[:, 1:2] + t[:, 2:] @ grid) for k, t in tables.items()}
    )
