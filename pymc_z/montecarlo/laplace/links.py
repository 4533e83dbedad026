"""The pairs of a field's coordinates that its Hessian links, for all the outer points that matter.

Where a correlation is short, far entries round to 0. A pattern read there would make the approximation
useless where it is long, and the mass at those outer points would be lost without a sign.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from pymc_z.montecarlo.laplace import sparsity
from pymc_z.montecarlo.laplace.conditional import Conditional, Laplace
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.blocks import even_slices

_NUDGE, _TRIALS = 0.01, 3
_FELT, _ROUNDING = 1e-6, 1e-9  # shares: of the largest change in a slope, and of the largest slope


def _slopes(conditional: Conditional, inputs: Floats, fields: Floats) -> Floats:
    with limits.paid(count := fields.shape[1], conditional.cost):
        return conditional.at(np.repeat(inputs, count // inputs.shape[1], axis=1), fields).slopes


def links_at(
    conditional: Conditional, points: Sequence[Floats], field: Floats, rng: np.random.Generator
) -> sparse.csr_array:
    """Those at any of these outer ``points``, near this ``field``."""
    each = [partial(_slopes, conditional, conditional.inputs(point[:, None])) for point in points]
    jittered = [field + rng.uniform(0, 0.1, conditional.dim) for _ in points]
    return sparsity.pattern(each, jittered, rng, conditional.rounding)


@np.errstate(all="ignore")
def _strays(laplace: Laplace, points: Floats, rng: np.random.Generator) -> Integers:
    """At each point, the slopes that change as some coordinates move to which they have no link."""
    conditional, links = laplace.conditional, laplace.layout.links
    inputs, start = conditional.inputs(points.T), np.tile(laplace.start[:, None], len(points))
    before, strays = _slopes(conditional, inputs, start), np.zeros(len(points), np.int64)
    for _ in range(_TRIALS):
        moved = rng.random(start.shape) * np.diff(links.indptr)[:, None] < 0.5
        changes = np.abs(_slopes(conditional, inputs, start + _NUDGE * moved) - before)
        least = np.maximum(_FELT * changes.max(axis=0), _ROUNDING * np.abs(before).max(axis=0))
        strays += np.sum((changes > least) & ~(links @ moved), axis=0)
    return strays


def with_more_links(laplace: Laplace, points: Floats, rng: np.random.Generator) -> Laplace | None:
    """None if it lacks none at these outer ``points``, (n, outer)."""
    known = laplace.layout.links
    strays = np.concatenate(
        [_strays(laplace, points[cut], rng) for cut in even_slices(len(points), laplace.block)]
    )
    if not strays.any():
        return None
    links = known + links_at(laplace.conditional, [points[np.argmax(strays)]], laplace.start, rng)
    return replace(laplace, layout=sparsity.layout_for(links)) if links.nnz > known.nnz else None
