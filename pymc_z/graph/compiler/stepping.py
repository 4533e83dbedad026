"""Run a scan in Python, compiling nothing. PyTensor's own loop compiles its step, or is ten times slower."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from pymc_z.graph.compiler.scalar_ops import is_pytensors_own
from pymc_z.graph.compiler.ties import scalar_name

Performer = Callable[[Sequence[Any]], list[Any]]

_VARIADIC = {"Add": operator.add, "Mul": operator.mul}


def in_numpy(node: Any) -> Performer | None:
    """The NumPy call that an elementwise Op makes, without the checks that take most of its time."""
    if not (isinstance(node.op, Elemwise) and is_pytensors_own(node.op.scalar_op)):
        return None
    if node.outputs[0].dtype != "float64" or all(variable.dtype != "float64" for variable in node.inputs[:2]):
        return None
    if pairwise := _VARIADIC.get(scalar_name(node)):
        return lambda inputs: [np.asarray(reduce(pairwise, inputs))]
    name, arity, _ = getattr(node.op.scalar_op, "nfunc_spec", None) or ("", 0, 0)
    if arity == len(node.inputs) and (function := getattr(np, name, None)):
        return lambda inputs: [np.asarray(function(*inputs), np.float64)]
    return None


def evaluator(
    inputs: Sequence[Any], outputs: Sequence[Any], performer: Callable[[Any], Performer]
) -> Performer:
    """A graph as a function, for many calls."""
    nodes = list(toposort(outputs))
    used = dict.fromkeys([*inputs, *outputs, *(v for node in nodes for v in (*node.inputs, *node.outputs))])
    place = {variable: k for k, variable in enumerate(used)}
    constants = [v.data if isinstance(v, Constant) else None for v in used][len(inputs) :]
    plan = [
        (
            in_numpy(node) or performer(node),
            [place[v] for v in node.inputs],
            [place[v] for v in node.outputs],
        )
        for node in nodes
    ]

    def call(arguments: Sequence[Any]) -> list[Any]:
        values = [*arguments, *constants]
        for perform, sources, targets in plan:
            results = perform([values[k] for k in sources])
            if len(targets) == 1:
                values[targets[0]] = results[0]
            else:
                for k, result in zip(targets, results, strict=True):
                    values[k] = result
        return [values[place[output]] for output in outputs]

    return call


def step_inputs(
    op: Any, inputs: Sequence[Any], states: Sequence[Any], carried: Sequence[Any], t: int
) -> list[Any]:
    rows = [sequence[t, ...] for sequence in op.outer_seqs(inputs)]
    for state, taps in zip(states, op.info.tap_array, strict=True):
        rows += [state[(t + tap - min(taps)) % len(state), ...].copy() for tap in taps]
    return [*rows, *carried, *op.outer_non_seqs(inputs)]


def first_states(op: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that have a history, and those that have none."""
    starts = *op.outer_mitmot(inputs), *op.outer_mitsot(inputs), *op.outer_sitsot(inputs)
    return [np.array(start) for start in starts], list(op.outer_untraced_sit_sot(inputs))


def run_scan(node: Any, step: Performer, inputs: Sequence[Any]) -> list[Any]:
    op, info, steps = node.op, node.op.info, int(inputs[0])
    (states, carried), done = first_states(op, inputs), 0
    written = [*info.mit_mot_out_slices, *[[0]] * (info.n_mit_sot + info.n_sit_sot)]
    collected: list[list[Any]] = [[] for _ in range(info.n_nit_sot)]
    while done < steps:
        results = iter(step(step_inputs(op, inputs, states, carried, done)))
        for state, reads, writes in zip(states, info.tap_array, written, strict=True):
            for tap in writes:
                state[(done + tap - min(reads)) % len(state)] = next(results)
        for rows in collected:
            rows.append(next(results))
        carried, done = [next(results) for _ in carried], done + 1
        if info.as_while and next(results):
            break
    for k in range(info.n_mit_mot, len(states)):
        states[k] = _in_order(states[k], done - min(info.tap_array[k]), steps - done)
    for rows, length, variable in zip(
        collected, op.outer_nitsot(inputs), op.outer_nitsot_outs(node.outputs), strict=True
    ):
        shape = (int(length), *np.shape(rows[0])) if rows else (0,) * variable.ndim
        states.append(state := np.zeros(shape, variable.dtype))
        for t, row in enumerate(rows):
            state[t % len(state)] = row
        states[-1] = _in_order(state, done, steps - done)
    return [*states, *carried]


def _in_order(state: Any, filled: int, skipped: int) -> Any:
    """A state's rows go round if it is too short for them all. One that ended early is cut short."""
    if filled >= len(state):
        return np.roll(state, -filled, 0)
    state[filled:] = 0
    return state[: len(state) - skipped]
