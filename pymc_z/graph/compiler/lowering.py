"""Walk a PyTensor graph, computing what all particles share and writing the rest into an array program."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.type import RandomType

from pymc_z.graph.compiler.scalar_ops import is_pytensors_own
from pymc_z.graph.compiler.scans import lower_scan
from pymc_z.graph.compiler.statistics import Statistics
from pymc_z.graph.compiler.stepping import Performer, evaluator, in_numpy, run_scan
from pymc_z.graph.compiler.tensor_ops import BATCHED, RULES
from pymc_z.graph.compiler.ties import exact_nodes
from pymc_z.runtime.simd.program import Array, Program, UnsupportedError

_LARGEST_UNROLLED_BATCH, _MOST_OPERANDS = 16, 32
_NO_PROGRAM = Program(0)  # NumPy values add no statements to it


def value_of(variable: Any, values: Mapping[Any, Any]) -> Any:
    if variable in values:
        return values[variable]
    return variable.data if isinstance(variable, Constant) else variable.get_value()


def lower(
    program: Program, outputs: Sequence[Any], given: Mapping[Any, Any], all_exact: bool = False
) -> list[Any]:
    """Each output as an `Array` of the program or, where it depends on none, as a NumPy value."""
    values, statistics = dict(given), Statistics(program)
    varying = [variable for variable, value in given.items() if isinstance(value, Array)]
    exact = exact_nodes(outputs, varying) if varying else set()
    with np.errstate(all="ignore"):
        for node in toposort(outputs, blockers=list(given)):
            inputs = [value_of(variable, values) for variable in node.inputs]
            results = _apply(program, node, inputs, all_exact or node in exact)
            if varying and not (all_exact or node in exact):
                results[0] = statistics.shortened(node, inputs, results[0])
            values.update(zip(node.outputs, results, strict=True))
    return [value_of(output, values) for output in outputs]


def interpret(outputs: Sequence[Any], given: Mapping[Any, Any] | None = None) -> list[Any]:
    """Evaluate a graph with each Op's own Python code, compiling nothing."""
    return lower(_NO_PROGRAM, outputs, given or {})


def performer(node: Any) -> Performer:
    """One node of `interpret`, for use at many points by one thread at a time."""
    op = node.op
    if isinstance(op, Scan):
        return partial(run_scan, node, _evaluator(op.inner_inputs, op.inner_outputs))
    if isinstance(op, OpFromGraph):
        return _evaluator(op.inner_inputs, op.inner_outputs)
    if isinstance(op, Blockwise):
        return partial(_unrolled, node, performer(op._create_dummy_core_node(node.inputs)), None)
    if isinstance(op, AllocEmpty):
        return lambda shape: [np.zeros(tuple(map(int, shape)), op.dtype)]
    # Rewrites can merge a long sum into one Op, whose own code refuses more operands than NumPy takes.
    return (len(node.inputs) >= _MOST_OPERANDS and in_numpy(node)) or _thunk(node)


def _evaluator(inputs: Sequence[Any], outputs: Sequence[Any]) -> Performer:
    return evaluator(inputs, outputs, performer)


def drawn(graphs: Sequence[Any], given: Mapping[Any, Any], rng: np.random.Generator) -> list[Any]:
    """Evaluate graphs that may be random, leaving the model's own generators as they are."""
    sources = [v for v in graph_inputs(graphs, blockers=list(given)) if isinstance(v.type, RandomType)]
    return interpret(graphs, {**given, **dict(zip(sources, rng.spawn(len(sources)), strict=True))})


def _apply(program: Program, node: Any, inputs: Sequence[Any], exact: bool = False) -> list[Any]:
    op, arrays = node.op, [value for value in inputs if isinstance(value, Array)]
    if isinstance(op, OpFromGraph):
        return lower(program, op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)), exact)
    if not arrays:
        return performer(node)(inputs)
    program = program.outermost_with(arrays)
    if isinstance(op, Scan):
        return list(lower_scan(program, op, list(inputs), partial(lower, all_exact=exact), _evaluator))
    if isinstance(op, Blockwise):
        op = op.core_op
        if type(op).__name__ not in BATCHED:
            return _over_a_batch(program, node, inputs, exact)
    names = [kind.__name__ for kind in type(op).__mro__ if kind.__name__ in RULES]
    if not names or not (is_pytensors_own(op) or names[0] in ("CheckAndRaise", "TypeCastingOp")):
        raise UnsupportedError(str(op))
    options = {"exact": exact} if names[0] in ("Elemwise", "ScalarOp") else {}
    results = RULES[names[0]](program, node, *inputs, **options)
    return results if isinstance(results, list) else [results]


def _thunk(node: Any) -> Performer:
    storage: dict[Any, list[Any]] = {variable: [None] for variable in node.inputs + node.outputs}
    computed = {variable: [variable in node.inputs] for variable in storage}
    thunk = node.op.make_thunk(node, storage, computed, no_recycling=[], impl="py")

    def call(inputs: Sequence[Any]) -> list[Any]:
        for variable, value in zip(node.inputs, inputs, strict=True):
            storage[variable][0] = value
        try:
            thunk()
            return [storage[variable][0] for variable in node.outputs]
        finally:
            for cell in storage.values():
                cell[0] = None  # or the Op may write its next result over this one

    return call


def _over_a_batch(program: Program, node: Any, inputs: Sequence[Any], exact: bool) -> list[Any]:
    depth, core = node.op.batch_ndim(node), node.op._create_dummy_core_node(node.inputs)
    count = math.prod(np.broadcast_shapes(*(value.shape[:depth] for value in inputs)))
    known = [value for value in inputs if not isinstance(value, Array) and math.prod(value.shape[:depth]) > 1]
    # Whole numbers may be shapes or slices, which a loop cannot change from step to step.
    if 0 < count <= _LARGEST_UNROLLED_BATCH and any(value.dtype.kind != "f" for value in known):
        return _unrolled(node, partial(_apply, program, core, exact=exact), program, inputs)
    return list(program.each(lambda body, *picked: _apply(body, core, picked, exact), depth, *inputs))


def _unrolled(node: Any, core: Performer, program: Program | None, inputs: Sequence[Any]) -> list[Any]:
    """A batched Op, one batch element at a time: in a ``program``, or else in NumPy."""
    if not (depth := node.op.batch_ndim(node)):
        return core(inputs)
    batch, pieces = np.broadcast_shapes(*(value.shape[:depth] for value in inputs)), []
    for index in np.ndindex(batch):
        places = [[i % n for i, n in zip(index, value.shape, strict=False)] for value in inputs]
        pieces.append(core([value[(*place, ...)] for value, place in zip(inputs, places, strict=True)]))
    results: list[Any] = []
    for parts in zip(*pieces, strict=True):
        shape = (*batch, *parts[0].shape)
        if program:
            results.append(program.concatenate([part[None] for part in parts], 0).view(np.reshape, shape))
        else:
            results.append(np.reshape(parts, shape))
    return results
