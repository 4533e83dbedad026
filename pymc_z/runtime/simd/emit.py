"""Write a program's loops as an LLVM module.

The module has one entry point, ``evaluate(x, value, vector, n, work, data)``. It reads ``x``, shaped
(inputs, n), and writes ``value``, shaped (n,), and ``vector``, shaped (outputs, n). All constants and index
tables are in ``data``, so new data of the same shapes need no new code.

A module may also add quantities up over its particles. Their running totals, one for each lane, are the
first numbers of ``work``, which the caller must set to zero.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from llvmlite import ir
from numba.core.cgutils import for_range
from numpy.typing import NDArray

from pymc_z.runtime.simd.fusion import Access, Loop, fuse
from pymc_z.runtime.simd.lanes import DOUBLE, INDEX, VECTOR, WIDTH, Lanes
from pymc_z.runtime.simd.program import Buffer, Operand, Program

ENTRY = "evaluate"
_POINTER = ir.PointerType()
_LANE = ir.IntType(32)


def emit(
    program: Program,
    value: Operand,
    vector: Operand,
    summed: Sequence[Operand] = (),
    settings: Sequence[Buffer] = (),
) -> tuple[str, NDArray[np.float64], int, int]:
    """The module that computes a scalar ``value`` and a one-dimensional ``vector`` for each particle.

    It adds up each of ``summed`` over the particles. ``settings`` are constants that come first in ``data``,
    where the caller can change them. Gives the source, ``data``, the size of ``work``, and the place in
    ``work`` where a call leaves its last group of particles, (inputs, lanes).
    """
    results = [program.copy(value).buffer, program.copy(vector).buffer]
    live = program.empty(())
    totals = [
        program.update(program.empty(part.shape), _add_if_live, part, live).buffer
        for part in map(program.array, summed)
    ]
    loops = fuse(program.statements, results + totals)
    memory = _Memory(loops, [*totals, *settings, live.buffer, program.input.buffer, *results])
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [_POINTER] * 3 + [INDEX] + [_POINTER] * 2)
    entry = ir.Function(module, signature, ENTRY)
    x, value_out, vector_out, n, work, data = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())

    def home(buffer: Buffer) -> ir.Value:
        base, kind = (work, VECTOR) if buffer.constants is None else (data, DOUBLE)
        return _element(builder, base, INDEX(memory.start[buffer]), kind)

    with for_range(builder, builder.udiv(builder.add(n, INDEX(WIDTH - 1)), INDEX(WIDTH))) as (group, _):
        first = builder.mul(group, INDEX(WIDTH))
        source = program.input.buffer
        _transfer(builder, x, home(source), source.size, first, n, inward=True)
        if totals:
            left = _spread(builder, builder.sitofp(builder.sub(n, first), DOUBLE))
            after = left - Lanes(builder, ir.Constant(VECTOR, [float(lane) for lane in range(WIDTH)]))
            builder.store(after.value, home(live.buffer), align=8)
        for loop in loops:
            stored = [buffer for buffer in loop.buffers if buffer in memory.start]
            function = _loop_function(module, loop, stored, memory)
            if loop.shape:
                # Compile time then grows linearly with the model.
                function.attributes.add("noinline")
            builder.call(function, [data, *map(home, stored)])
        for outside, buffer in zip((value_out, vector_out), results, strict=True):
            _transfer(builder, outside, home(buffer), buffer.size, first, n, inward=False)
    builder.ret_void()
    inputs_at = memory.start[program.input.buffer] * WIDTH
    return str(module), np.concatenate(memory.data), memory.work_size * WIDTH, inputs_at


def _add_if_live(total: Lanes, part: Lanes, live: Lanes) -> Lanes:
    """The spare lanes of a short last group must add nothing."""
    return total + part.where(live > 0.0, 0.0)


def _spread(builder: ir.IRBuilder, number: ir.Value) -> Lanes:
    one = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), number, _LANE(0))
    return Lanes(builder, builder.shuffle_vector(one, one, ir.VectorType(_LANE, WIDTH)(None)))


class _Memory:
    """Gives each buffer that outlives a loop a place, reusing the places of buffers no longer needed."""

    def __init__(self, loops: Sequence[Loop], pinned: Sequence[Buffer]) -> None:
        self.start: dict[Buffer, int] = {}
        self.data: list[NDArray[np.float64]] = [np.zeros(0)]
        self.work_size = 0
        self._data_size = 0
        self._tables: dict[bytes, int] = {}
        self._vacant: dict[int, list[int]] = defaultdict(list)
        for buffer in pinned:
            self._place(buffer)
        uses = Counter(buffer for loop in loops for buffer in loop.buffers)
        for loop in loops:
            for buffer in loop.buffers:
                if buffer not in self.start and (buffer.constants is not None or uses[buffer] > 1):
                    self._place(buffer)
            uses.subtract(loop.buffers)
            for buffer in loop.buffers:
                spent = not uses[buffer] and buffer.constants is None and buffer not in pinned
                if spent and buffer in self.start:
                    self._vacant[buffer.size].append(self.start[buffer])

    def _place(self, buffer: Buffer) -> None:
        if buffer.constants is not None:
            self.start[buffer] = self._append(buffer.constants)
        elif self._vacant[buffer.size]:
            self.start[buffer] = self._vacant[buffer.size].pop()
        else:
            self.start[buffer] = self.work_size
            self.work_size += buffer.size

    def _append(self, values: NDArray[np.float64]) -> int:
        self.data.append(values)
        self._data_size += values.size
        return self._data_size - values.size

    def table(self, entries: bytes) -> int:
        if entries not in self._tables:
            self._tables[entries] = self._append(np.frombuffer(entries, np.float64))
        return self._tables[entries]


def _element(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.gep(base, [offset], inbounds=True, source_etype=kind)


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
        ends = [_element(builder, outside, builder.add(builder.mul(row, n), column), DOUBLE)]
        ends.append(_element(builder, inside, slot, kind))
        source, target = ends if inward else ends[::-1]
        builder.store(builder.load(source, align=8, typ=kind), target, align=8)

    with builder.if_else(builder.icmp_signed("<=", builder.add(first, INDEX(WIDTH)), n)) as (full, short):
        with full, for_range(builder, INDEX(rows)) as (row, _):
            copy(row, first, row, VECTOR)
        with short, for_range(builder, INDEX(rows * WIDTH)) as (slot, _):
            column = builder.add(first, builder.urem(slot, INDEX(WIDTH)))
            column = builder.select(builder.icmp_signed("<", column, n), column, builder.sub(n, INDEX(1)))
            copy(builder.udiv(slot, INDEX(WIDTH)), column, slot, DOUBLE)


def _loop_function(module: ir.Module, loop: Loop, stored: Sequence[Buffer], memory: _Memory) -> ir.Function:
    signature = ir.FunctionType(ir.VoidType(), [_POINTER] * (1 + len(stored)))
    function = ir.Function(module, signature, module.get_unique_name("loop"))
    function.linkage = "internal"
    for argument in function.args:
        argument.add_attribute("noalias")  # lets LLVM keep running sums in registers
    data, base = function.args[0], dict(zip(stored, function.args[1:], strict=True))
    builder = ir.IRBuilder(function.append_basic_block())
    indices: list[ir.Value] = []
    registers: dict[Access, Lanes] = {}

    def along(start: ir.Value, strides: Sequence[int]) -> ir.Value:
        for index, stride in zip(indices, strides, strict=True):
            start = builder.add(start, builder.mul(index, INDEX(stride))) if stride else start
        return start

    def address(access: Access, kind: ir.Type) -> ir.Value:
        start = INDEX(access.start)
        if access.table:
            entry = along(INDEX(memory.table(access.table)), access.table_strides)
            start = builder.load(_element(builder, data, entry, INDEX), typ=INDEX)
        return _element(builder, base[access.buffer], along(start, access.strides), kind)

    def read(access: Access) -> Lanes:
        if access.buffer not in base:
            return registers[access]
        if access.buffer.constants is None:
            return Lanes(builder, builder.load(address(access, VECTOR), align=8, typ=VECTOR))
        return _spread(builder, builder.load(address(access, DOUBLE), typ=DOUBLE))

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
