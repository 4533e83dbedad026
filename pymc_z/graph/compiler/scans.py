"""A scan as a loop on the lanes. A recurrence reads the rows of a buffer that earlier steps wrote."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort

from pymc_z import compat
from pymc_z.graph.compiler.tensor_ops import TAKES
from pymc_z.runtime.simd.program import Array, Body, Program, UnsupportedError

Lower = Callable[[Program, Sequence[Any], dict[Any, Any]], list[Any]]
Evaluator = Callable[[Sequence[Any], Sequence[Any]], Callable[[Sequence[Any]], list[Any]]]


@dataclass(frozen=True)
class _State:
    """Step t reads the rows t + ``reads`` of ``rows`` and writes t + ``writes``, going round at the end."""

    rows: Array
    reads: Sequence[int]
    writes: Sequence[int]

    def at(self, tap: int, steps: int) -> Array:
        if self.rows.shape[0] == 1:
            return self.rows.view(np.broadcast_to, (steps, *self.rows.shape[1:]))
        if tap + steps <= self.rows.shape[0]:
            return self.rows[tap : tap + steps]
        return self.rows[(np.arange(steps) + tap) % self.rows.shape[0]]

    def in_order(self, steps: int) -> Array:
        """Oldest first."""
        end = steps + max(self.writes)
        return self.rows.view(np.roll, -end, 0) if end > self.rows.shape[0] else self.rows


def _appended(program: Program, start: Any, taps: Sequence[int], steps: int) -> _State:
    """A state to which each step adds a row. Only the first rows of ``start`` mean anything."""
    depth, rows = -min(taps), program.empty(start.shape)
    program.put(rows[:depth], start[:depth])
    program.put(rows[depth + steps :], 0.0)
    return _State(rows, [depth + tap for tap in taps], [depth])


def _states(program: Program, op: Any, inputs: list[Any], steps: int) -> list[_State]:
    info, states = op.info, []
    overwritten = zip(op.outer_mitmot(inputs), info.mit_mot_in_slices, info.mit_mot_out_slices, strict=True)
    for start, reads, writes in overwritten:
        shifted = ([tap - min(reads) for tap in taps] for taps in (reads, writes))
        states.append(_State(program.copy(start), *shifted))
    starts = *op.outer_mitsot(inputs), *op.outer_sitsot(inputs)
    for start, taps in zip(starts, info.mit_sot_in_slices + info.sit_sot_in_slices, strict=True):
        states.append(_appended(program, start, taps, steps))
    return states


def _looked_up(
    program: Program,
    body: Body,
    outputs: Sequence[Any],
    sequences: dict[Any, Any],
    fixed: dict[Any, Any],
    lower: Lower,
    evaluator: Evaluator,
) -> dict[Any, Array]:
    """Parts such as ``x[t]``, whose place at each step is known now. A search for it would read all of x."""
    known = {v: value for v, value in (sequences | fixed).items() if not isinstance(value, Array)}
    steady, foreseen, found = set(fixed), set(known), {}

    def all_in(variables: Sequence[Any], kind: set[Any]) -> bool:
        return all(v in kind or isinstance(v, Constant) for v in variables)

    for node in toposort(outputs):
        for kind in steady, foreseen:
            kind.update(node.outputs if all_in(node.inputs, kind) else ())
        if type(node.op).__name__ not in TAKES or node.outputs[0] in steady:
            continue
        whole, *index = node.inputs
        if all_in([whole], steady) and all_in(index, foreseen):
            source, places = program.array(lower(program, [whole], fixed)[0]), evaluator(list(known), index)
            parts = []
            for t in range(body.count):
                values = places([value[t, ...] if v in sequences else value for v, value in known.items()])
                parts.append(source.offsets[compat.index_tuple(node.op, values)])
            if len({np.shape(part) for part in parts}) > 1:
                raise UnsupportedError("a scan whose shapes change from step to step")
            found[node.outputs[0]] = body.take(Array(source.buffer, np.array(parts)))
    return found


def lower_scan(
    program: Program, op: Any, inputs: list[Any], lower: Lower, evaluator: Evaluator
) -> list[Array]:
    """``lower`` writes a graph into a program. ``evaluator`` makes a Python function of one."""
    sizes = inputs[0], *op.outer_nitsot(inputs)
    if op.info.as_while or any(isinstance(size, Array) for size in sizes):
        raise UnsupportedError("a scan whose length varies between particles")
    (steps, *lengths), inner = map(int, sizes), op.inner_inputs
    sequences = dict(zip(op.inner_seqs(inner), op.outer_seqs(inputs), strict=True))
    if not 0 < steps <= min((sequence.shape[0] for sequence in sequences.values()), default=steps):
        raise UnsupportedError("a scan with no steps, or with a sequence that is too short")
    fixed = dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(inputs), strict=True))
    states = _states(program, op, inputs, steps)
    carried = [_State(program.copy(start)[None], [0], [0]) for start in op.outer_untraced_sit_sot(inputs)]
    with program.repeated(steps) as body:
        moving = [program.array(sequence)[:steps] for sequence in sequences.values()]
        moving += [state.at(tap, steps) for state in states + carried for tap in state.reads]
        given = dict(zip(inner, map(body.take, moving), strict=False)) | fixed
        given |= _looked_up(program, body, op.inner_outputs, sequences, fixed, lower, evaluator)
        results = [body.array(result) for result in lower(body, op.inner_outputs, given)]
        for length, result in zip(lengths, op.inner_nitsot_outs(results), strict=True):
            states.append(_State(rows := program.empty((length, *result.shape)), [], [0]))
            program.put(rows[steps:], 0.0)
        places = [state.at(tap, steps) for state in states + carried for tap in state.writes]
        for place, result in zip(places, results, strict=True):
            body.give(place, result)
    return [state.in_order(steps) for state in states] + [state.rows[0] for state in carried]
