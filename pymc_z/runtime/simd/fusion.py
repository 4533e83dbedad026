"""Gather a program's statements into as few loops as their dependencies allow.

A value that is made and used within one loop then lives in a register and never reaches memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_z.runtime.simd.program import Array, Body, Buffer, Call, Formula, Statement, without_repeats


@dataclass(frozen=True)
class Access:
    """Where a loop finds an element: ``start + strides · index``, plus an entry of ``table`` if any.

    ``pace`` and ``table_pace`` are the strides from one step of a `Repeat` to the next.
    """

    buffer: Buffer
    start: int
    strides: tuple[int, ...]
    table: bytes = field(default=b"", repr=False)
    table_strides: tuple[int, ...] = ()
    pace: int = 0
    table_pace: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    shape: tuple[int, ...]
    target: Access
    formula: Formula
    sources: tuple[Access, ...]

    @property
    def targets(self) -> tuple[Access, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Loop:
    shape: tuple[int, ...]
    steps: list[Step]

    @property
    def buffers(self) -> list[Buffer]:
        accesses = (access for step in self.steps for access in (*step.sources, step.target))
        return list(dict.fromkeys(access.buffer for access in accesses))


@dataclass(frozen=True, eq=False)
class Repeat:
    """``parts``, run ``count`` times. Its targets and sources are the arrays from outside that it uses."""

    count: int
    parts: list["Part"]
    targets: tuple[Access, ...]
    sources: tuple[Access | Array, ...]


Part = Loop | Call | Repeat
_Unit = Step | Call | Repeat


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


def _paced_access(array: Array, axes: Sequence[int]) -> Access:
    access = _access(array, [0, *axes])
    (pace, *strides), (table_pace, *table_strides) = access.strides, access.table_strides or (0,)
    return replace(
        access, strides=tuple(strides), table_strides=tuple(table_strides), pace=pace, table_pace=table_pace
    )


def _step(statement: Statement) -> Step:
    # The longest axis goes outermost: transposed statements then share a shape, and short axes unroll.
    shape, access = statement.target.shape, _paced_access if statement.stepwise else _access
    axes = sorted((a for a in range(statement.stepwise, len(shape)) if shape[a] > 1), key=lambda a: -shape[a])
    sources = tuple(access(source, axes) for source in statement.sources)
    return Step(tuple(shape[a] for a in axes), access(statement.target, axes), statement.formula, sources)


def _needed(statements: Sequence[Statement | Call | Body], live: set[Buffer]) -> list[Any]:
    """Those that lead to the ``live`` buffers, to which it adds all that they read."""
    kept: list[Any] = []
    for statement in reversed(statements):
        if isinstance(statement, Body):
            if (body := _needed_of(statement, live)).given:
                kept.append(body)
        elif any(target.buffer in live for target in statement.targets):
            kept.append(statement)
            live.update(array.buffer for array in (*statement.sources, *statement.targets))
    return kept[::-1]


def _needed_of(body: Body, live: set[Buffer]) -> Body:
    kept = Body(body.count, body.outer)
    # What a step needs may be what an earlier step gave.
    while len(given := _needed(body.given, live)) > len(kept.given):
        kept.given, kept.statements = given, _needed(body.statements, live)
    return kept


def _unit(statement: Statement | Call | Body) -> _Unit:
    if not isinstance(statement, Body):
        return _step(statement) if isinstance(statement, Statement) else statement
    units = [_unit(inner) for inner in statement.statements]
    own = {target.buffer for unit in units for target in unit.targets}
    ends = [_step(given) for given in statement.given]
    read = tuple(source for unit in (*units, *ends) for source in unit.sources if source.buffer not in own)
    parts = _fused(units) + _grouped(ends, defaultdict(int))
    return Repeat(statement.count, parts, tuple(end.target for end in ends), read)


def fuse(statements: Sequence[Statement | Call | Body], results: Sequence[Buffer]) -> list[Part]:
    """What computes ``results``, in running order. No buffer may change after another has read it."""
    return _fused([_unit(statement) for statement in _needed(statements, set(results))])


def _fused(units: Sequence[_Unit]) -> list[Part]:
    writers: dict[Buffer, list[_Unit]] = defaultdict(list)
    followers: dict[_Unit, list[tuple[_Unit, int]]] = defaultdict(list)
    level: dict[_Unit, int] = {}
    for unit in units:
        level[unit] = 0
        for access in (*unit.sources, *unit.targets):
            for writer in writers[access.buffer][-1:]:
                gap = 0 if _in_lockstep(writer, unit, access, len(writers[access.buffer])) else 1
                followers[writer].append((unit, gap))
                level[unit] = max(level[unit], level[writer] + gap)
        for target in unit.targets:
            writers[target.buffer].append(unit)
    # Delay each step until a step that can share its loop needs it.
    for unit in reversed(units):
        if any(gap == 0 for _, gap in followers[unit]):
            level[unit] = min(level[follower] - gap for follower, gap in followers[unit])
    return _grouped(units, level)


def _grouped(units: Sequence[_Unit], level: dict[_Unit, int]) -> list[Part]:
    parts: dict[tuple[int, tuple[int, ...]], Any] = {}
    for place, unit in enumerate(units):
        if isinstance(unit, Step):
            parts.setdefault((level[unit], unit.shape), Loop(unit.shape, [])).steps.append(unit)
        else:
            parts[level[unit], (-1, place)] = unit
    return [parts[key] for key in sorted(parts)]


def _in_lockstep(writer: _Unit, reader: _Unit, access: Access | Array, writes: int) -> bool:
    """Whether ``reader`` needs, at each index, only what ``writer`` has just finished at that index."""
    if not (isinstance(writer, Step) and isinstance(reader, Step)) or writer.shape != reader.shape:
        return False
    if not writer.shape:
        return True
    return writes == 1 and access == writer.target and access.buffer is not reader.target.buffer
