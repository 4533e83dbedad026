"""A random walk that is written by its steps has a dense Hessian. In its positions that is banded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from scipy.sparse.linalg import spsolve

from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.structure.curvature import Form, form_in
from pymc_z.structure.density import Density, Part, downstream, op_name, taken
from pymc_z.structure.scopes import scopes_of
from pymc_z.structure.terms import Term, density_of

_SHORTEST = 16


@dataclass(frozen=True, eq=False)
class Walks:
    """Each coordinate's step is its position less that of the one ``before`` it, or -1 for none.

    The change of coordinates keeps volume. Arrays are (n, dim).
    """

    before: Integers

    @classmethod
    def none(cls, dim: int) -> Self:
        return cls(np.full(dim, -1))

    @property
    def exist(self) -> bool:
        return bool(np.any(self.before >= 0))

    @property
    def _differences(self) -> sparse.csc_array:
        (later,), dim = np.nonzero(self.before >= 0), self.before.size
        earlier = sparse.csc_array((np.ones(later.size), (later, self.before[later])), (dim, dim))
        return sparse.eye_array(dim, format="csc") - earlier

    def steps(self, positions: Floats) -> Floats:
        return (self._differences @ positions.T).T if self.exist else positions

    def positions(self, steps: Floats) -> Floats:
        return spsolve(self._differences, steps.T).T.reshape(steps.shape) if self.exist else steps

    def graph_of_steps(self, positions: Any) -> Any:
        if not self.exist:
            return positions
        steps = positions - taken(positions, np.maximum(self.before, 0)) * (self.before >= 0)
        return pt.specify_shape(steps, self.before.shape)


def walks_in(density: Density, parts: Sequence[Part]) -> Walks:
    starts = np.cumsum([0, *(part.size for part in parts)])
    each = ((_before(density, part), start) for part, start in zip(parts, starts, strict=False))
    return Walks(np.concatenate([np.where(own < 0, -1, own + start) for own, start in each]))


def _before(density: Density, part: Part) -> Integers:
    """By the first running sum in which each of its coordinates makes one term."""
    before = np.full(part.size, -1)
    for node in downstream([density.log_p], [part.input]) if part.size >= _SHORTEST else ():
        if op_name(node) != "CumOp" or getattr(node.op, "mode", None) != "add":
            continue
        added = Term(node.inputs[0], np.shape(density.value(node.inputs[0])))
        if form_in(density_of(density, [added]), [part]) != Form.AFFINE:
            continue
        scopes = scopes_of(density, [added], [part])
        if scopes is None or max(scopes.sum(axis=0).max(), scopes.sum(axis=1).max()) > 1:
            continue
        read = scopes @ np.arange(1, part.size + 1) - 1
        if node.op.axis is not None:
            read = np.moveaxis(read.reshape(added.shape), node.op.axis, 0)
        before[read[1:][read[1:] >= 0]] = read[:-1][read[1:] >= 0]
        break
    return before
