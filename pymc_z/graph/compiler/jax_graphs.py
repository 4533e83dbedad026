"""A graph for one particle as a JAX function of many. Importing this needs JAX."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import Lock
from typing import Any

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Erfcx

from pymc_z import compat
from pymc_z.errors import InputError, quiet
from pymc_z.graph.compiler.tensor_ops import TAKES
from pymc_z.graph.compiler.ties import is_real
from pymc_z.montecarlo.on_jax.function import JaxCode, JaxFunction

_converting = Lock()


def _erfcx(op: Erfcx, **_: Any) -> Callable[..., Any]:
    """A normal's log CDF needs it, and PyMC 5's PyTensor looks for it only in TensorFlow Probability."""
    return jax.scipy.special.erfcx


@node_rewriter([CheckAndRaise])
def _check_to_nan(graph: FunctionGraph, node: Any) -> list[Any] | None:
    """JAX drops a check, and would give a number where the other routes give NaN."""
    x, *conditions = node.inputs
    if not (isinstance(x.type, pt.TensorType) and x.dtype.startswith("float")):
        return None
    holds = pt.all([pt.as_tensor(condition).astype(bool) for condition in conditions])
    return [x.type.filter_variable(pt.switch(holds, x, np.array(np.nan, x.dtype)))]


@node_rewriter([pt.int_div, pt.mod])
def _zero_divisor_gives_zero(graph: FunctionGraph, node: Any) -> list[Any] | None:
    """As in PyTensor, and not in JAX."""
    (a, b), (result,) = node.inputs, node.outputs
    return None if is_real(result) else [pt.switch(pt.eq(b, 0), np.zeros((), result.dtype), node.op(a, b))]


def _with_checked_indices(graph: FunctionGraph) -> None:
    """JAX moves an index that is out of range back into it, where the other routes give NaN."""
    for node in graph.toposort():
        if type(node.op).__name__ not in TAKES or not is_real(node.outputs[0]):
            continue
        (x, *values), (taken,) = node.inputs, node.outputs
        index = [entry for entry in compat.index_tuple(node.op, values) if entry is not None]
        inside = [
            pt.all((pt.as_tensor(entry) >= -x.shape[axis]) & (pt.as_tensor(entry) < x.shape[axis]))
            for axis, entry in enumerate(index)
            if isinstance(entry, Variable) and entry.dtype != "bool" and graph.inputs[0] in ancestors([entry])
        ]
        if inside:
            checked = pt.switch(pt.all(inside), node.clone().outputs[0], np.array(np.nan, taken.dtype))
            graph.replace(taken, checked)


def _converted(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any]:
    graph = FunctionGraph(list(inputs), list(outputs), clone=True)
    _with_checked_indices(graph)
    pytensor.compile.get_mode("JAX").optimizer.rewrite(graph)
    in2out(_check_to_nan).rewrite(graph)
    with _converting:
        theirs = jax_funcify.dispatch(Erfcx)
        try:
            jax_funcify.register(Erfcx, _erfcx)  # only so does it reach the graphs inside other Ops
            return jax_funcify(graph)
        finally:
            jax_funcify.register(Erfcx, theirs)


class JaxGraph:
    """Real data are arguments. Integers may set shapes, which JAX must know, so they are compiled in."""

    def __init__(self, x: Any, outputs: Sequence[Any]) -> None:
        graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
        in2out(_zero_divisor_gives_zero, ignore_newtrees=True).rewrite(graph)
        self._x, self._outputs = x, graph.outputs
        self._codes: dict[Any, tuple[JaxCode, int]] = {}

    def bind(self, probe: Any, outputs: int, data: Mapping[Any, Any]) -> JaxFunction:
        arrays = {variable: np.asarray(value) for variable, value in data.items()}
        real = {variable: array for variable, array in arrays.items() if array.dtype.kind == "f"}
        key = tuple((array.shape, v in real or array.tobytes()) for v, array in arrays.items())
        known = key in self._codes
        try:
            with quiet(), jax.enable_x64(True):
                code, widest = self._codes[key] if known else self._code(arrays, real)
                function = JaxFunction.with_data(probe.size, outputs, code, real.values(), widest)
                if not known:
                    function(probe[None])
        except (NotImplementedError, TypeError, IndexError) as error:  # as JAX's tracing raises
            raise self.unsupported(str(error).splitlines()[0]) from error
        self._codes[key] = code, widest
        return function

    def _code(self, arrays: dict[Any, Any], real: dict[Any, Any]) -> tuple[JaxCode, int]:
        stand_ins = {v: pt.tensor(dtype=v.dtype, shape=array.shape) for v, array in real.items()}
        fixed = {v: pt.constant(array, dtype=v.dtype) for v, array in arrays.items() if v not in real}
        graphs = clone_replace(self._outputs, stand_ins | fixed, rebuild_strict=False)
        constants = [v.data for v in graph_inputs(graphs) if isinstance(v, pt.TensorConstant)]
        widest = max((array.size for array in (*constants, *real.values())), default=1)
        return JaxCode(partial(_converted, [self._x, *stand_ins.values()], graphs)), widest

    @staticmethod
    def unsupported(reason: str) -> InputError:
        return InputError(f"backend='jax' cannot run this model ({reason}). Leave backend= out.")
