"""Array programs in which every shape and every index is known.

An array is a buffer plus a NumPy array of offsets into it. Slicing, reshaping, broadcasting and fancy
indexing are therefore done by NumPy itself, on the offsets, and cost nothing when the program runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pymc_z.runtime.simd.lanes import Lanes

Formula = Callable[..., Lanes]
Offsets = NDArray[np.int64]

LARGEST_BUFFER = 2**22
"""Elements in one temporary, for one particle: 256 MB over the lanes."""


class UnsupportedError(Exception):
    """The computation cannot be written as a program of this kind."""


@dataclass(eq=False)
class Buffer:
    """Storage: one value a particle for each element, or ``constants`` that all particles share."""

    size: int
    constants: NDArray[np.float64] | None = None


@dataclass(frozen=True, eq=False)
class Array:
    buffer: Buffer
    offsets: Offsets

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offsets.shape

    @property
    def ndim(self) -> int:
        return self.offsets.ndim

    def view(self, rearrange: Callable[..., Any], *arguments: Any) -> Array:
        return Array(self.buffer, np.asarray(rearrange(self.offsets, *arguments)))

    def __getitem__(self, index: Any) -> Array:
        return Array(self.buffer, np.asarray(self.offsets[index]))


Operand = Array | NDArray[Any] | float


@dataclass(frozen=True, eq=False)
class Statement:
    """``target[i] = formula(*(source[i] for source in sources))`` for each index of their common shape.

    An update is a statement whose first source is its target. Along any one axis, indices run in order.
    The first axis of a ``stepwise`` one is the step of the `Body` that holds it.
    """

    target: Array
    formula: Formula
    sources: tuple[Array, ...]
    stepwise: bool = False

    @property
    def targets(self) -> tuple[Array, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Call:
    """A routine with loops of its own, which ``write`` emits given a `Matrix` for each target and source."""

    write: Callable[..., None]
    targets: tuple[Array, ...]
    sources: tuple[Array, ...]
    operations: float


def _same(x: Lanes) -> Lanes:
    return x


class Program:
    """Statements that compute outputs from ``input``, a vector of ``size`` numbers for each particle."""

    def __init__(self, size: int) -> None:
        self.statements: list[Statement | Call | Body] = []
        self.input = self.empty((size,))

    def empty(self, shape: Sequence[int]) -> Array:
        size = math.prod(shape)
        if size > LARGEST_BUFFER:
            raise UnsupportedError(f"a temporary of {size} elements")
        return Array(Buffer(size), np.arange(size, dtype=np.int64).reshape(shape))

    def outermost_with(self, arrays: Sequence[Array]) -> Program:
        """Where to compute from these arrays: before a loop, if they are the same at each of its steps."""
        return self

    def array(self, operand: Operand) -> Array:
        if isinstance(operand, Array):
            return operand
        if np.asarray(operand).dtype.kind not in "biuf":
            raise UnsupportedError(f"a constant of type {type(operand).__name__}")
        values = np.asarray(operand, dtype=np.float64)
        distinct = values[without_repeats(values)]
        offsets = np.arange(distinct.size, dtype=np.int64).reshape(np.shape(distinct))
        return Array(Buffer(distinct.size, np.ravel(distinct)), np.broadcast_to(offsets, values.shape))

    def assign(self, target: Array, formula: Formula, *operands: Operand) -> Array:
        arrays = [target, *map(self.array, operands)]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        if math.prod(shape):
            spread, *sources = (array.view(np.broadcast_to, shape) for array in arrays)
            self.statements.append(Statement(spread, formula, tuple(sources)))
        return target

    def update(self, target: Array, formula: Formula, *operands: Operand) -> Array:
        """Fold the operands into ``target``, whose offsets may repeat."""
        return self.assign(target, formula, target, *operands)

    def put(self, target: Array, operand: Operand) -> Array:
        return self.assign(target, _same, operand)

    def map(self, formula: Formula, *operands: Operand) -> Array:
        arrays = [self.array(operand) for operand in operands]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        # What is the same all along an axis is computed once.
        compact = [array[without_repeats(array.offsets)] for array in arrays]
        target = self.empty(np.broadcast_shapes(*(array.shape for array in compact)))
        return self.assign(target, formula, *compact).view(np.broadcast_to, shape)

    def copy(self, operand: Operand) -> Array:
        source = self.array(operand)
        return self.put(self.empty(source.shape), source)

    def reduce(self, formula: Formula, start: float, axes: Sequence[int], *operands: Operand) -> Array:
        """Fold ``formula(total, *elements)`` along ``axes``, which are kept with length 1."""
        arrays = [self.array(operand) for operand in operands]
        shape = list(np.broadcast_shapes(*(array.shape for array in arrays)))
        for axis in axes:
            shape[axis] = 1
        return self.update(self.put(self.empty(shape), start), formula, *arrays)

    def concatenate(self, operands: Sequence[Operand], axis: int) -> Array:
        arrays = [self.array(operand) for operand in operands]
        ends = np.cumsum([array.shape[axis] for array in arrays])
        shape = list(arrays[0].shape)
        shape[axis] = int(ends[-1])
        whole = self.empty(shape)
        for offsets, array in zip(np.split(whole.offsets, ends[:-1], axis), arrays, strict=True):
            self.put(Array(whole.buffer, offsets), array)
        return whole

    def call(
        self,
        write: Callable[..., None],
        targets: Sequence[Array],
        sources: Sequence[Array],
        operations: float,
    ) -> None:
        """All are matrices. A source whose elements are not evenly spaced is copied."""
        even = tuple(source if strides_of(source) else self.copy(source) for source in sources)
        self.statements.append(Call(write, tuple(targets), even, operations))

    @contextmanager
    def repeated(self, count: int) -> Iterator[Body]:
        yield (body := Body(count, self))
        self.statements.append(body)

    def each(self, function: Callable[..., Sequence[Operand]], depth: int, *operands: Any) -> list[Array]:
        """``function(program, *elements)`` over the ``depth`` leading axes, which broadcast.

        An operand that is the same throughout is passed on as it is, so a NumPy value stays one.
        """
        batch = np.broadcast_shapes(*(operand.shape[:depth] for operand in operands))
        count, first = math.prod(batch), (*[0] * depth, ...)
        if not count:
            raise UnsupportedError("an empty batch")
        if count == 1:
            parts = function(self, *(operand[first] for operand in operands))
            return [self.array(part)[(*[None] * depth, ...)] for part in parts]

        def element(operand: Any) -> Any:
            if math.prod(operand.shape[:depth]) == 1:
                return operand[first]
            spread = self.array(operand).view(np.broadcast_to, batch + operand.shape[depth:])
            return body.take(spread.view(np.reshape, (count, *operand.shape[depth:])))

        with self.repeated(count) as body:
            parts = [body.array(part) for part in function(body, *map(element, operands))]
            stacks = [body.give(self.empty((count, *part.shape)), part) for part in parts]
        return [stack.view(np.reshape, batch + stack.shape[1:]) for stack in stacks]


class Body(Program):
    """Statements that run ``count`` times. They may read any array of the programs around them.

    What one step gives, a later one can take: a recurrence is two overlapping views of one buffer.
    """

    def __init__(self, count: int, outer: Program) -> None:
        self.count, self.outer = count, outer
        self.given: list[Statement] = []
        self._own: set[Buffer] = set()
        super().__init__(0)

    def empty(self, shape: Sequence[int]) -> Array:
        self._own.add((array := super().empty(shape)).buffer)
        return array

    def outermost_with(self, arrays: Sequence[Array]) -> Program:
        return self if any(a.buffer in self._own for a in arrays) else self.outer.outermost_with(arrays)

    def take(self, sequence: Array) -> Array:
        """This step's element of ``sequence``, as it is when the step starts."""
        element = self.empty(sequence.shape[1:])
        if element.offsets.size:
            spread = element.view(np.broadcast_to, sequence.shape)
            self.statements.append(Statement(spread, _same, (sequence,), stepwise=True))
        return element

    def give(self, sequence: Array, element: Operand) -> Array:
        """Set this step's element of ``sequence``, when the step ends."""
        if sequence.offsets.size:
            spread = self.array(element).view(np.broadcast_to, sequence.shape)
            self.given.append(Statement(sequence, _same, (spread,), stepwise=True))
        return sequence


def strides_of(matrix: Array) -> tuple[int, int] | None:
    """The steps between its rows and between its columns, if they are even."""
    steps = [np.diff(matrix.offsets[without_repeats(matrix.offsets)], axis=axis) for axis in (0, 1)]
    if any(np.any(step != step.flat[0]) for step in steps if step.size):
        return None
    rows, columns = (int(step.flat[0]) if step.size else 0 for step in steps)
    return rows, columns


def without_repeats(values: NDArray[Any]) -> tuple[slice, ...]:
    """The index that cuts each broadcast axis back to length 1."""
    return tuple(slice(None) if stride else slice(0, 1) for stride in values.strides)
