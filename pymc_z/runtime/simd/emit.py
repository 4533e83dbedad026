"""Write a program's loops as an LLVM module.

The module has one entry point, ``evaluate(x, value, vector, n, work, data)``. It reads ``x``, shaped
(inputs, n), and writes ``value``, shaped (n,), and ``vector``, shaped (outputs, n). All constants and index
tables are in ``data``, so new data of the same shapes need no new code.

A module may also add quantities up over its particles. Their running totals, one for each lane, are the
first numbers of ``work``, which the caller must set to zero.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core.cgutils import for_range
from numpy.typing import NDArray

from pymc_z.runtime.simd import costs
from pymc_z.runtime.simd.fusion import Access, Loop, Part, Repeat, fuse
from pymc_z.runtime.simd.lanes import DOUBLE, INDEX, POINTER, VECTOR, WIDTH, Lanes, element, spread
from pymc_z.runtime.simd.matrices import Matrix
from pymc_z.runtime.simd.memory import Memory
from pymc_z.runtime.simd.program import Buffer, Call, Operand, Program

ENTRY = "evaluate"


class Emitted(NamedTuple):
    """A call leaves its last group of particles, (inputs, lanes), at ``inputs_at`` in ``work``."""

    source: str
    data: NDArray[np.float64]
    work_size: int
    inputs_at: int
    operations: float


def emit(
    program: Program,
    value: Operand,
    vector: Operand,
    summed: Sequence[Operand] = (),
    settings: Sequence[Buffer] = (),
) -> Emitted:
    """The module that computes a scalar ``value`` and a one-dimensional ``vector`` for each particle.

    It adds up each of ``summed`` over the particles. ``settings`` are constants that come first in ``data``,
    where the caller can change them.
    """
    results = [program.copy(value).buffer, program.copy(vector).buffer]
    live = program.empty(())
    totals = [
        program.update(program.empty(part.shape), _add_if_live, part, live).buffer
        for part in map(program.array, summed)
    ]
    parts = fuse(program.statements, results + totals)
    memory = Memory(parts, [*totals, *settings, live.buffer, program.input.buffer, *results])
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [POINTER] * 3 + [INDEX] + [POINTER] * 2)
    entry = ir.Function(module, signature, ENTRY)
    x, value_out, vector_out, n = entry.args[:4]
    builder = ir.IRBuilder(entry.append_basic_block())

    def home(buffer: Buffer) -> ir.Value:
        return _home(builder, buffer, memory)

    with for_range(builder, builder.udiv(builder.add(n, INDEX(WIDTH - 1)), INDEX(WIDTH))) as (group, _):
        first = builder.mul(group, INDEX(WIDTH))
        source = program.input.buffer
        _transfer(builder, x, home(source), source.size, first, n, inward=True)
        if totals:
            left = spread(builder, builder.sitofp(builder.sub(n, first), DOUBLE))
            after = left - Lanes(builder, ir.Constant(VECTOR, [float(lane) for lane in range(WIDTH)]))
            builder.store(after.value, home(live.buffer), align=8)
        operations = _write(builder, parts, memory, INDEX(0))
        for outside, buffer in zip((value_out, vector_out), results, strict=True):
            _transfer(builder, outside, home(buffer), buffer.size, first, n, inward=False)
    builder.ret_void()
    inputs_at = memory.start[program.input.buffer] * WIDTH
    operations += costs.of_transfer(source.size + results[1].size + 1)
    return Emitted(str(module), np.concatenate(memory.data), memory.work_size * WIDTH, inputs_at, operations)


def _home(builder: ir.IRBuilder, buffer: Buffer, memory: Memory) -> ir.Value:
    work, data = builder.function.args[-2:]
    base, kind = (work, VECTOR) if buffer.constants is None else (data, DOUBLE)
    return element(builder, base, INDEX(memory.start[buffer]), kind)


def _write(builder: ir.IRBuilder, parts: Sequence[Part], memory: Memory, step: ir.Value) -> float:
    """Run ``parts`` from the entry point, at this ``step`` of the `Repeat` around them. Gives their cost."""
    operations = 0.0
    for part in parts:
        if isinstance(part, Repeat):
            with for_range(builder, INDEX(part.count)) as (index, _):
                operations += part.count * _write(builder, part.parts, memory, index)
        elif isinstance(part, Call):
            arrays = *part.targets, *part.sources
            builder.call(
                _call_function(builder.module, part), [_home(builder, a.buffer, memory) for a in arrays]
            )
            operations += part.operations
        else:
            stored = [buffer for buffer in part.buffers if buffer in memory.start]
            function = _loop_function(builder.module, part, stored, memory)
            homes = [_home(builder, buffer, memory) for buffer in stored]
            builder.call(function, [builder.function.args[-1], *homes, step])
            operations += costs.of_loop(function, part.shape, stored)
    return operations


def _call_function(module: ir.Module, call: Call) -> ir.Function:
    arrays = *call.targets, *call.sources
    signature = ir.FunctionType(ir.VoidType(), [POINTER] * len(arrays))
    function = ir.Function(module, signature, module.get_unique_name("routine"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    call.write(*(Matrix.of(builder, base, array) for base, array in zip(function.args, arrays, strict=True)))
    builder.ret_void()
    return function


def _add_if_live(total: Lanes, part: Lanes, live: Lanes) -> Lanes:
    """The spare lanes of a short last group must add nothing."""
    return total + part.where(live > 0.0, 0.0)


def _transfer(
    builder: ir.IRBuilder,
    outside: ir.Value,
    inside: ir.Value,
    rows: int,
    first: ir.Value,
    n: ir.Value,
    *,
    inward: bool,
) -> None:
    """Copy one group of particles in or out. In a short last group, spare lanes repeat the last particle."""

    def copy(row: ir.Value, column: ir.Value, slot: ir.Value, kind: ir.Type) -> None:
        ends = [element(builder, outside, builder.add(builder.mul(row, n), column), DOUBLE)]
        ends.append(element(builder, inside, slot, kind))
        source, target = ends if inward else ends[::-1]
        builder.store(builder.load(source, align=8, typ=kind), target, align=8)

    with builder.if_else(builder.icmp_signed("<=", builder.add(first, INDEX(WIDTH)), n)) as (full, short):
        with full, for_range(builder, INDEX(rows)) as (row, _):
            copy(row, first, row, VECTOR)
        with short, for_range(builder, INDEX(rows * WIDTH)) as (slot, _):
            column = builder.add(first, builder.urem(slot, INDEX(WIDTH)))
            column = builder.select(builder.icmp_signed("<", column, n), column, builder.sub(n, INDEX(1)))
            copy(builder.udiv(slot, INDEX(WIDTH)), column, slot, DOUBLE)


def _loop_function(module: ir.Module, loop: Loop, stored: Sequence[Buffer], memory: Memory) -> ir.Function:
    signature = ir.FunctionType(ir.VoidType(), [POINTER] * (1 + len(stored)) + [INDEX])
    function = ir.Function(module, signature, module.get_unique_name("loop"))
    function.linkage = "internal"
    if loop.shape:
        function.attributes.add("noinline")  # compile time then grows linearly with the model
    data, *homes, repeat_step = function.args
    for argument in data, *homes:
        argument.add_attribute("noalias")  # lets LLVM keep running sums in registers
    base = dict(zip(stored, homes, strict=True))
    builder = ir.IRBuilder(function.append_basic_block())
    indices: list[ir.Value] = []
    registers: dict[Access, Lanes] = {}

    def along(start: ir.Value, *strides: int) -> ir.Value:
        for index, stride in zip([repeat_step, *indices], strides, strict=True):
            start = builder.add(start, builder.mul(index, INDEX(stride))) if stride else start
        return start

    def address(access: Access, kind: ir.Type) -> ir.Value:
        start = INDEX(access.start)
        if access.table:
            entry = along(INDEX(memory.table(access.table)), access.table_pace, *access.table_strides)
            start = builder.load(element(builder, data, entry, INDEX), typ=INDEX)
        return element(builder, base[access.buffer], along(start, access.pace, *access.strides), kind)

    def read(access: Access) -> Lanes:
        if access.buffer not in base:
            return registers[access]
        if access.buffer.constants is None:
            return Lanes(builder, builder.load(address(access, VECTOR), align=8, typ=VECTOR))
        return spread(builder, builder.load(address(access, DOUBLE), typ=DOUBLE))

    with ExitStack() as nest:
        indices.extend(nest.enter_context(for_range(builder, INDEX(n))).index for n in loop.shape)
        for step in loop.steps:
            result = step.formula(*map(read, step.sources))
            if step.target.buffer in base:
                builder.store(result.value, address(step.target, VECTOR), align=8)
            else:
                registers[step.target] = result
    builder.ret_void()
    return function
