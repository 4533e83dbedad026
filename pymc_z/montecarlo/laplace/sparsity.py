"""Find where a Hessian is not zero, and plan to measure and factorise only that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pymc_z.montecarlo.colouring import greedy_colours
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.blocks import even_slices

_ONE_AT_A_TIME = 256
_NUMBERS_AT_ONCE = 2**20
_NUDGE = 0.01
_DENSE_SHARE, _FEWEST_DENSE = 0.5, 96  # past both, LAPACK is the faster

Slopes = Callable[[Floats], Floats]
"""From points to gradients, both (dim, n)."""


@np.errstate(invalid="ignore")
def pattern(
    slopes: Sequence[Slopes], points: Sequence[Floats], rng: np.random.Generator, rounding: float = 0.0
) -> sparse.csr_array:
    """The pairs of coordinates for which moving one changes the other's slope, under any of ``slopes``.

    Coordinates are moved in groups (Griewank and Mitev, 2002), so this takes about 10 √dim gradients.
    A slope's change counts if it is over the share ``rounding`` of its change when all the coordinates move.
    """
    dim = points[0].size
    width = dim if dim <= _ONE_AT_A_TIME else math.isqrt(dim) + 1

    def least_change(own: Slopes, point: Floats) -> Floats:
        moved = own(point[:, None] + _NUDGE * np.hstack([np.zeros((dim, 1)), rng.normal(size=(dim, 7))]))
        return rounding * np.nan_to_num(np.ptp(moved, axis=1, keepdims=True), posinf=0.0)

    leasts = [least_change(*pair) if rounding else 0.0 for pair in zip(slopes, points, strict=True)]

    def felt(groups: Integers) -> Flags:
        """(dim, width): whether each slope changes as each group moves."""
        found = np.zeros((dim, width), bool)
        for own, point, least in zip(slopes, points, leasts, strict=True):
            nudges, before = _NUDGE * rng.uniform(0.5, 1, (dim, 1)), own(point[:, None])
            for cut in even_slices(width, max(_NUMBERS_AT_ONCE // dim, 8)):
                after = own(point[:, None] + nudges * (groups[:, None] == np.arange(width)[cut]))
                found[:, cut] |= ~(np.abs(after - before) <= least) & np.isfinite(before)
        return found

    places = np.arange(dim)
    within = felt(places % width)
    rows, columns = np.nonzero(within)
    if width < dim:
        rows, blocks = np.nonzero(felt(places // width))
        pairs, offsets = sparse.csr_array(within)[rows].nonzero()
        rows, columns = rows[pairs], blocks[pairs] * width + offsets
        rows, columns, idle = rows[columns < dim], columns[columns < dim], 0
        while idle < 2:
            groups = rng.permutation(places % width)
            kept = felt(groups)[rows, groups[columns]]
            rows, columns, idle = rows[kept], columns[kept], idle + 1 if kept.all() else 0
    found = sparse.csr_array((np.ones(rows.size, bool), (rows, columns)), (dim, dim))
    # A slope that all the groups change is told nothing by them, so the other of each pair decides.
    return sparse.csr_array(found.multiply(found.T) + sparse.eye_array(dim, dtype=bool))


class Probes(NamedTuple):
    """How to measure a Hessian.

    The ``members`` of a colour move together. Each of the colour's ``entries`` is then the change in the
    slope ``read``, over that in the coordinate ``moved``. Both lists are cut by colour at their starts.
    """

    members: Integers
    member_starts: Integers
    entries: Integers
    read: Integers
    moved: Integers
    entry_starts: Integers

    @property
    def colours(self) -> int:
        return self.member_starts.size - 1


@dataclass(frozen=True, eq=False)
class Layout:
    """A Cholesky factor's entries, by columns, with the diagonal first in each.

    Column k is that of coordinate ``order[k]``, and ``rows`` counts in the same way. ``links`` is the
    Hessian's own `pattern`.
    """

    order: Integers
    starts: Integers
    rows: Integers
    probes: Probes
    links: sparse.csr_array

    @property
    def dim(self) -> int:
        return self.order.size

    @property
    def is_dense(self) -> bool:
        return self.dim >= _FEWEST_DENSE and self.rows.size == self.dim * (self.dim + 1) // 2

    @property
    def operations(self) -> float:
        """Of one factorisation."""
        return float(np.sum(np.diff(self.starts) ** 2.0)) / 2


def _border(links: sparse.csr_array) -> Flags:
    """The coordinates, such as an intercept, that are best probed alone and eliminated last."""
    degrees = np.diff(links.indptr)
    limits = np.unique(degrees)
    limits = limits[np.unique(np.geomspace(1, limits.size, 24).astype(int)) * -1]

    def probes(border: Flags) -> int:
        return int(border.sum() + (links @ (~border).astype(int))[~border].max(initial=0))

    best = min((degrees > limit for limit in limits), key=probes)
    return best if probes(best) < len(degrees) else np.ones(len(degrees), bool)


def _filled(links: sparse.csr_array, ordering: str) -> tuple[Integers, sparse.csc_array]:
    """An order, and the factor's pattern in it, by factorising a matrix in which nothing cancels."""
    laplacian = sparse.diags_array(np.diff(links.indptr) + 1e-6) - links.astype(float)
    factors = splu(
        sparse.csc_array(laplacian), ordering, diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    return np.argsort(factors.perm_c), sparse.csc_array(factors.L != 0)


def layout_for(links: sparse.csr_array) -> Layout:
    dim, border = links.shape[0], _border(links)
    inside, outside = np.flatnonzero(~border), np.flatnonzero(border)
    inner = links[inside][:, inside]
    colours = np.zeros(dim, np.int64)
    colours[inside] = greedy_colours(inner @ inner)
    colours[outside] = colours[inside].max(initial=-1) + 1 + np.arange(outside.size)
    order, factor = np.arange(dim), None
    if inside.size:
        order = np.concatenate([inside[_filled(inner, "MMD_AT_PLUS_A")[0]], outside])
        again, factor = _filled(links[order][:, order], "NATURAL")
        order = order[again]
    if factor is None or (dim >= _FEWEST_DENSE and factor.nnz > _DENSE_SHARE * dim**2 / 2):
        factor = sparse.csc_array(np.tri(dim, dtype=bool))
    factor.sort_indices()
    starts, rows = factor.indptr.astype(np.int64), factor.indices.astype(np.int64)
    row, column = order[rows], np.repeat(order, np.diff(starts))
    entries = np.flatnonzero(links[row, column])
    row, column = row[entries], column[entries]
    moved, read = np.where(border[row], row, column), np.where(border[row], column, row)
    members, member_starts = _by_colour(colours)
    by_colour, entry_starts = _by_colour(colours[moved])
    lists = (side[by_colour].astype(np.int64) for side in (entries, read, moved))
    return Layout(order, starts, rows, Probes._make([members, member_starts, *lists, entry_starts]), links)


def _by_colour(colours: Integers) -> tuple[Integers, Integers]:
    return np.argsort(colours, kind="stable"), np.cumsum([0, *np.bincount(colours)])
