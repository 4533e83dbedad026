"""Gather a program's statements into as few loops as their dependencies allow.

A value that is made and used within one loop then lives in a register and never reaches memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_z.runtime.simd.program import Array, Buffer, Formula, Statement, without_repeats


@dataclass(frozen=True)
class Access:
    """Where a loop finds an element: ``start + strides · index``, plus an entry of ``table`` if any."""

    buffer: Buffer
    start: int
    strides: tuple[int, ...]
    table: bytes = field(default=b"", repr=False)
    table_strides: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Step:
    shape: tuple[int, ...]
    target: Access
    formula: Formula
    sources: tuple[Access, ...]


@dataclass(frozen=True)
class Loop:
    shape: tuple[int, ...]
    steps: list[Step]

    @property
    def buffers(self) -> list[Buffer]:
        accesses = (access for step in self.steps for access in (*step.sources, step.target))
        return list(dict.fromkeys(access.buffer for access in accesses))


def _access(array: Array, axes: Sequence[int]) -> Access:
    dropped = [axis for axis in range(array.ndim) if axis not in axes]
    first: tuple[Any, ...] = (..., *[0] * len(dropped))
    offsets = array.offsets.transpose([*axes, *dropped])[first]
    rest = np.asarray(offsets[without_repeats(offsets)])
    strides = []
    for axis in range(rest.ndim):
        steps = np.diff(rest, axis=axis)
        regular = steps.size == 0 or bool(np.all(steps == steps.flat[0]))
        strides.append(int(steps.flat[0]) if regular and steps.size else 0)
        if regular:
            rest = rest.take([0], axis)
    if rest.size == 1:
        return Access(array.buffer, int(rest.flat[0]), tuple(strides))
    rest = np.ascontiguousarray(rest, dtype=np.int64)
    table_strides = tuple(s // 8 if n > 1 else 0 for s, n in zip(rest.strides, rest.shape, strict=True))
    return Access(array.buffer, 0, tuple(strides), rest.tobytes(), table_strides)


def _step(statement: Statement) -> Step:
    # The longest axis goes outermost: transposed statements then share a shape, and short axes unroll.
    shape = statement.target.shape
    axes = sorted((axis for axis, n in enumerate(shape) if n > 1), key=lambda axis: -shape[axis])
    sources = tuple(_access(source, axes) for source in statement.sources)
    return Step(tuple(shape[a] for a in axes), _access(statement.target, axes), statement.formula, sources)


def _needed(statements: Sequence[Statement], results: Sequence[Buffer]) -> list[Statement]:
    live, kept = set(results), []
    for statement in reversed(statements):
        if statement.target.buffer in live:
            kept.append(statement)
            live.update(source.buffer for source in statement.sources)
    return kept[::-1]


def fuse(statements: Sequence[Statement], results: Sequence[Buffer]) -> list[Loop]:
    """Loops, in running order, that compute ``results``. No buffer may change after another has read it."""
    steps = [_step(statement) for statement in _needed(statements, results)]
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    followers: dict[Step, list[tuple[Step, int]]] = defaultdict(list)
    level: dict[Step, int] = {}
    for step in steps:
        level[step] = 0
        for access in (*step.sources, step.target):
            for writer in writers[access.buffer][-1:]:
                gap = 0 if _in_lockstep(writer, step, access, len(writers[access.buffer])) else 1
                followers[writer].append((step, gap))
                level[step] = max(level[step], level[writer] + gap)
        writers[step.target.buffer].append(step)
    # Delay each step until a step that can share its loop needs it.
    for step in reversed(steps):
        if any(gap == 0 for _, gap in followers[step]):
            level[step] = min(level[follower] - gap for follower, gap in followers[step])
    groups: dict[tuple[int, tuple[int, ...]], list[Step]] = defaultdict(list)
    for step in steps:
        groups[level[step], step.shape].append(step)
    return [Loop(shape, group) for (_, shape), group in sorted(groups.items(), key=lambda item: item[0])]


def _in_lockstep(writer: Step, reader: Step, access: Access, writes: int) -> bool:
    """Whether ``reader`` needs, at each index, only what ``writer`` has just finished at that index."""
    if writer.shape != reader.shape:
        return False
    if not writer.shape:
        return True
    return writes == 1 and access == writer.target and access.buffer is not reader.target.buffer
