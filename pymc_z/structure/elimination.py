"""Plan a sum over discrete variables by variable elimination, many variables at a time.

Independent labels go in one stage. A chain or a tree loses about half of what is left in each, so its
stages number the logarithm of its length.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_z.runtime.arrays import Integers

LARGEST_TABLE = 4096


class Factor(NamedTuple):
    """A table, in the array of a ``source`` stage at ``start`` + Σ strides × levels. Source 0 is given."""

    scope: tuple[int, ...]
    source: int
    start: int
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """Sums over the first variable in each row of ``scopes``, all of whose tables have this ``shape``.

    For each source, ``reads`` has the row that each of its factors adds to, and the places of their values.
    """

    scopes: Integers
    shape: tuple[int, ...]
    reads: dict[int, tuple[Integers, Integers]]


def plan(factors: list[Factor], counts: Integers, most_entries: float) -> list[Stage] | None:
    """Stage k is source k + 1. None if the tables would be too large."""
    touching: dict[int, list[Factor]] = {variable: [] for variable in range(len(counts))}
    for factor in factors:
        for variable in factor.scope:
            touching[variable].append(factor)
    stages, levels = list[Stage](), counts.tolist()
    while touching:
        around = {v: sorted({u for f in own for u in f.scope} - {v}) for v, own in touching.items()}
        widest, blocked = max(min(map(len, around.values())), 2), set[int]()
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for variable in sorted(touching, key=lambda v: len(around[v])):
            if variable not in blocked and len(around[variable]) <= widest:
                blocked.update(around[variable])
                alike[tuple(levels[v] for v in (variable, *around[variable]))].append(variable)
        for shape, variables in alike.items():
            most_entries -= len(variables) * math.prod(shape)
            if math.prod(shape) > LARGEST_TABLE or most_entries < 0:
                return None
            scopes = [(variable, *around[variable]) for variable in variables]
            stages.append(_stage(scopes, shape, touching, len(stages) + 1))
    return stages


def _stage(
    scopes: list[tuple[int, ...]], shape: tuple[int, ...], touching: dict[int, list[Factor]], source: int
) -> Stage:
    """The factors of each variable leave ``touching``, and their sum over it takes their place."""
    left = tuple(math.prod(shape[k + 1 :]) for k in range(1, len(shape)))
    reads: dict[int, list[list[int]]] = defaultdict(list)
    for row, scope in enumerate(scopes):
        for factor in touching.pop(scope[0]):
            strides = dict(zip(factor.scope, factor.strides, strict=True))
            reads[factor.source].append([row, factor.start, *(strides.get(v, 0) for v in scope)])
            for other in set(factor.scope) - {scope[0]}:
                touching[other].remove(factor)
        for other in scope[1:]:
            touching[other].append(Factor(scope[1:], source, row * math.prod(shape[1:]), left))
    grid, tables = np.indices(shape).reshape(len(shape), -1), {k: np.array(v) for k, v in reads.items()}
    return Stage(
        np.array(scopes), shape, {k: (t[:, 0], t[:, 1:2] + t[:, 2:] @ grid) for k, t in tables.items()}
    )
