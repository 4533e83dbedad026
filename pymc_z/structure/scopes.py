"""Which elements of some variables each element of a graph depends on. A doubt counts as a dependence."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from pytensor.tensor.elemwise import CAReduce
from scipy import sparse

from pymc_z import compat
from pymc_z.graph.compiler.lowering import performer
from pymc_z.runtime.arrays import Integers
from pymc_z.structure.density import (
    CHECKING,
    PLACING,
    TAKING,
    Density,
    Part,
    downstream,
    is_dense,
    op_name,
    own_scalar_name,
)
from pymc_z.structure.terms import Term, density_of

Scopes: TypeAlias = sparse.csr_array
"""A row for each element, and a column for each coordinate."""

_WIDEST = 24  # no sum or grid could span a wider scope, so it is not listed, and memory stays linear
_MOST_CHOICES, _MOST_LINKS = 1024, 2**23
_MOVING = "DimShuffle", "Reshape", "SpecifyShape", "Alloc", "Split", "ExtractDiag", "Repeat"


def scopes_of(density: Density, terms: Sequence[Term], parts: Sequence[Part]) -> Scopes | None:
    """For each element of ``terms``, on the coordinates of ``parts``. None if one depends on too many."""
    tracer = _Tracer(density_of(density, terms), parts)
    stacked = sparse.vstack([tracer.none(0), *(tracer.of(term.graph) for term in terms)], format="csr")
    return None if stacked[:, [-1]].nnz else stacked[:, :-1]


def _links(rows: Any, columns: Any, shape: tuple[int, int]) -> Scopes:
    """From each of ``columns`` to the row beside it. A negative column stands for none."""
    rows, columns = (np.ravel(side) for side in np.broadcast_arrays(rows, columns))
    kept = columns >= 0
    return Scopes((np.ones(kept.sum(), bool), (rows[kept], columns[kept].astype(np.int64))), shape)


class _Tracer:
    """Its last column stands for too many coordinates to list."""

    def __init__(self, density: Density, parts: Sequence[Part]) -> None:
        self._value, self._columns = density.value, sum(part.size for part in parts) + 1
        self._scopes, start = dict[Any, Scopes](), 0
        for part in parts:
            self._scopes[part.input] = sparse.eye_array(part.size, self._columns, k=start, dtype=bool).tocsr()
            start += part.size
        self._varying = density.varying
        for node in downstream([density.log_p], list(self._scopes)):
            for k, output in enumerate(node.outputs):
                self._scopes[output] = self._narrowed(self._through(node, k))

    def of(self, variable: Any) -> Scopes:
        if variable in self._scopes:
            return self._scopes[variable]
        return self.none(self._ids(variable).size)

    def none(self, size: int) -> Scopes:
        return Scopes((size, self._columns), dtype=bool)

    def _ids(self, variable: Any) -> Integers:
        """What is no array, such as a list, counts as one element."""
        shape = getattr(self._value(variable), "shape", ())
        return np.arange(math.prod(shape)).reshape(shape)

    def _narrowed(self, scopes: Scopes) -> Scopes:
        scopes = Scopes(scopes)
        wide = np.diff(scopes.indptr) > _WIDEST
        if not wide.any():
            return scopes
        rows = np.arange(wide.size)
        kept = _links(rows, np.where(wide, -1, rows), (wide.size, wide.size)) @ scopes
        return kept + _links(rows, np.where(wide, self._columns - 1, -1), scopes.shape)

    def _gathered(self, rows: Any, source: Any, elements: Any, size: int) -> Scopes:
        scopes = self.of(source)
        return _links(rows, elements, (size, scopes.shape[0])) @ scopes

    def _pooled(self, source: Any, pools: Integers) -> Scopes:
        """The union over the elements of ``source`` in each of ``pools``, which broadcasts against it."""
        return self._narrowed(self._gathered(pools, source, self._ids(source), pools.size))

    def _through(self, node: Any, k: int) -> Scopes:
        out = self._ids(node.outputs[k])
        total = self.none(out.size)
        for i, source in enumerate(node.inputs if out.size else ()):
            if source in self._scopes and self._scopes[source].nnz:
                found = self._exactly(node, i, k)
                total += self._through_pools(node, source, out) if found is None else found
        return total

    def _exactly(self, node: Any, i: int, k: int) -> Scopes | None:
        name, source, out = op_name(node), node.inputs[i], self._ids(node.outputs[k])
        is_batched = hasattr(node.op, "core_op")
        if name in ("Dot", "StructuredDot") and not (is_batched and node.op.batch_ndim(node)):
            return self._through_product(node, i)
        if is_batched:
            return None
        if name in ("Elemwise", "ScalarFromTensor", "TensorFromScalar"):
            elements = np.where(self._matters(node, i), self._ids(source), -1)
            return self._gathered(out, source, elements, out.size)
        return self._moved(node, i, k) if is_dense(node.outputs[k]) else None

    def _through_pools(self, node: Any, source: Any, out: Integers) -> Scopes:
        """All of ``source`` reaches all of ``out``, except along the axes that an Op is known to keep."""
        op, name, own = node.op, op_name(node), self._ids(source)
        depth = op.batch_ndim(node) if name and hasattr(op, "core_op") else 0
        reduces = bool(name) and (isinstance(op, CAReduce) or type(op).__name__ == name == "Argmax")
        axis = getattr(op, "axis", None) if reduces or name in ("Softmax", "LogSoftmax", "CumOp") else None
        axes = range(depth, own.ndim) if axis is None else [a % own.ndim for a in np.atleast_1d(axis)]
        shape = [1 if axis in axes else n for axis, n in enumerate(own.shape)]
        pools = np.arange(math.prod(shape)).reshape(shape)
        pooled = self._pooled(source, pools)
        if reduces:
            pools = pools.reshape(out.shape)
        elif pools.size == 1 or depth:
            pools = pools.reshape(pools.shape[:depth] + (1,) * (out.ndim - depth))
        return _links(out, pools, (out.size, pooled.shape[0])) @ pooled

    def _nonzero(self, variable: Any) -> Any:
        """The elements that may differ from 0."""
        return (self._value(variable) != 0) | (variable in self._varying)

    def _matters(self, node: Any, i: int) -> Any:
        """Where an elementwise operation's input counts, as zeros in a design or a mask may hide it."""
        name = own_scalar_name(node)
        matters = np.bool_(name != "Second" or i == 1)
        for other in node.inputs if name == "Mul" else ():
            matters = matters & self._nonzero(other)
        if name == "Switch" and i and node.inputs[0] not in self._varying:
            matters = self._nonzero(node.inputs[0]) == (i == 1)
        return matters

    def _through_product(self, node: Any, i: int) -> Scopes:
        source, other = node.inputs[i], node.inputs[1 - i]
        left, right = (self._value(variable).shape for variable in node.inputs)
        rows, inner, columns = math.prod(left[:-1]), left[-1], math.prod(right[1:])
        if other not in self._varying:
            kept = Scopes((self._value(other) != 0).reshape((rows, inner) if i else (inner, columns)))
            copies = sparse.eye_array(columns if i else rows, dtype=bool)
            if kept.nnz < math.prod(kept.shape) and kept.nnz * copies.shape[0] <= _MOST_LINKS:
                links = sparse.kron(kept, copies, "csr") if i else sparse.kron(copies, kept.T, "csr")
                return Scopes(links, dtype=bool) @ self.of(source)
        # Zeros are ignored, so each row or column is one pool.
        pools = np.arange(columns)[None] if i else np.arange(rows)[:, None]
        own = self._ids(source).reshape((inner, columns) if i else (rows, inner))
        lines = self._narrowed(self._gathered(pools, source, own, pools.size))
        out = np.arange(rows * columns).reshape(rows, columns)
        return _links(out, pools, (out.size, pools.size)) @ lines

    def _moved(self, node: Any, i: int, k: int) -> Scopes | None:
        """Through an Op that only moves elements, whose own code can move their numbers instead."""
        name, source, out = op_name(node), node.inputs[i], self._ids(node.outputs[k])
        if name in TAKING + PLACING:
            return self._indexed(node, i, out)
        if name in CHECKING and i == 0:
            return self.of(source)
        if not (name in ("Join", "MakeVector") or (name in _MOVING and i == 0)):
            return None
        values = [self._value(variable) for variable in node.inputs]
        if name == "MakeVector":
            elements = np.where(out == i, 0, -1)
        elif name == "Join":
            first = 0 if hasattr(node.op, "axis") else 1
            pieces = [np.where(j == i, self._ids(v), -1) for j, v in enumerate(node.inputs)][first:]
            elements = np.concatenate(pieces, int(values[0]) if first else node.op.axis)
        else:
            elements = performer(node)([self._ids(source), *values[1:]])[k]
        return self._gathered(out, source, elements, out.size)

    def _indexed(self, node: Any, i: int, out: Integers) -> Scopes | None:
        """An index that varies may pick any element along its axis."""
        first, whole = 1 if op_name(node) in TAKING else 2, self._ids(node.inputs[0])
        index = list(compat.index_tuple(node.op, [self._value(v) for v in node.inputs[first:]]))
        symbols = compat.index_tuple(node.op, node.inputs[first:])
        free = [
            j for j, entry in enumerate(symbols) if not isinstance(entry, slice) and entry in self._varying
        ]
        source, is_placing = node.inputs[i], first == 2
        if is_placing and i == 0:
            if node.op.set_instead_of_inc and not free:
                whole[tuple(index)] = -1
            return self._gathered(out, source, whole, out.size)
        if free and any(entry is None or getattr(entry, "dtype", None) == "bool" for entry in index):
            return None
        lengths, total = [whole.shape[j] for j in free], self.none(out.size)
        # For each element of whole[index], that of the source which acts on it.
        acting = [_laid_along(j, self._ids(source), whole, index) for j in free if symbols[j] is source]
        if i >= first and acting and not is_placing:
            return sum((self._gathered(out, source, own, out.size) for own in acting), total)
        if math.prod(lengths) > _MOST_CHOICES or (i >= first and not acting):
            return None
        for choice in np.ndindex(*lengths):
            for j, place in zip(free, choice, strict=True):
                index[j] = np.full(np.shape(index[j]), place)
            picked = whole[tuple(index)]
            for own in acting if i >= first else [self._ids(source) if is_placing else picked]:
                rows = picked if is_placing else out
                total = self._narrowed(total + self._gathered(rows, source, own, out.size))
        return total


def _laid_along(j: int, own: Integers, whole: Integers, index: list[Any]) -> Integers:
    """An index's own numbers are laid along its axis, so that taking them shows where each one acts."""
    along = own.reshape([own.size if axis == j else 1 for axis in range(whole.ndim)])
    spread = np.broadcast_to(along, [own.size if axis == j else n for axis, n in enumerate(whole.shape)])
    return spread[(*index[:j], own, *index[j + 1 :])]
