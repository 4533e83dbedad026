"""Rebuild a graph of labelled tensors, node by node, so that each variable has one ordinary counterpart."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.rewriting.ofg import inline_ofg_node
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.type_other import SliceType

from pymc_z import compat
from pymc_z.errors import InputError
from pymc_z.graph.labelled.transposed import TransposedRV
from pymc_z.graph.priors.wrappers import op_name

_RELABELLING = {"XTensorFromTensor", "TensorFromXTensor", "Rename", "RNGToXRNG", "XRNGToRNG", "ViewOp"}
_INDIFFERENT = {"Shape", "Shape_i", "Assert", "CheckAndRaise", "CheckParameterValue"}
_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_labelled(variable: Any) -> bool:
    """By name, as importing their module warns on PyMC 5."""
    return type(getattr(variable, "type", None)).__name__ in ("XTensorType", "XRandomGeneratorType")


def has_labels(graphs: Sequence[Any], blockers: Any = None) -> bool:
    return any(map(is_labelled, ancestors(graphs, blockers=blockers)))


def aligned(tensor: Any, dims: Sequence[str], order: Sequence[str]) -> Any:
    """With its axes, which are ``dims``, in this ``order``, and a length of 1 for each that it lacks."""
    if tuple(dims) == tuple(order):
        return tensor
    return tensor.dimshuffle([dims.index(dim) if dim in dims else "x" for dim in order])


def ordinary(graph: Any) -> Any:
    return Lowering().of(graph)


def cut_at_labels(graph: Any, named: set[Any]) -> tuple[Any, set[Any]]:
    """With labels only behind the ``.values`` of data and of ``named`` variables; and those ``.values``."""
    ends = [v for v in ancestors([graph], blockers=named) if v in named or isinstance(v, SharedVariable)]
    known = {v: v.values if is_labelled(v) else v for v in ends if not isinstance(v.type, RandomType)}
    return Lowering(known).of(graph), set(known.values())


class Lowering:
    """``known`` maps variables to their counterparts, and grows. What holds no label is its own."""

    def __init__(self, known: Mapping[Any, Any] | None = None) -> None:
        self.known = dict(known or {})

    def of(self, graph: Any) -> Any:
        for node in toposort([graph], blockers=self.known):
            for old, new in zip(node.outputs, self._outputs(node), strict=True):
                self.known.setdefault(old, new)
        return self._counterpart(graph)

    def _counterpart(self, variable: Any) -> Any:
        if variable not in self.known:
            self.known[variable] = _unlabelled_input(variable) if is_labelled(variable) else variable
        return self.known[variable]

    def _outputs(self, node: Any) -> Sequence[Any]:
        inputs, kind = [self._counterpart(v) for v in node.inputs], type(node.op).__name__
        if (
            isinstance(node.op, HasInnerGraph)
            and not _is_symbolic(node)
            and has_labels(node.op.inner_outputs)
        ):
            raise _without_a_rule(node)
        if not any(map(is_labelled, node.inputs + node.outputs)):
            return _with_inputs(node, inputs)
        if kind in _RELABELLING:
            return inputs
        if kind in _INDIFFERENT:
            return node.op(*inputs, return_list=True)
        if kind == "XRV":
            draw = self._draw(node, node.outputs[1].type.dims)
            return [draw.owner.outputs[0], draw]
        if _is_symbolic(node):
            return [self.distribution(node.outputs[0]), _generator()]
        return _rewritten(node, inputs)

    def distribution(self, rv: Any, order: Sequence[str] | None = None) -> Any:
        """One that PyMC and the audit know by its own Op, and not as a transposition of something."""
        order = rv.type.dims if order is None else order
        node, kind = rv.owner, op_name(rv)
        if kind == "Transpose":
            return self.distribution(node.inputs[0], order)
        if kind == "XRV":
            return self._draw(node, order)
        if kind == "DimCensoredRV" or type(getattr(node.op, "scalar_op", None)).__name__ == "Clip":
            lower, upper = (aligned(self.of(v), v.type.dims, order) for v in node.inputs[1:3])
            return pm.Censored.dist(self.distribution(node.inputs[0], order), lower, upper)
        if _is_symbolic(node):
            return _custom(node, [self.of(v) for v in node.inputs[:-1]], order)
        return TransposedRV.of(self.of(rv), [rv.type.dims.index(dim) for dim in order])

    def _draw(self, node: Any, order: Sequence[str]) -> Any:
        op, (rng, *rest) = node.op, node.inputs
        extra, (own_cores, core) = len(op.extra_dims), op.core_dims
        lengths = dict(zip(op.extra_dims, map(self.of, rest[:extra]), strict=True))
        batch, parameters = [dim for dim in order if dim not in core], []
        for parameter, own_core in zip(rest[extra:], own_cores, strict=True):
            tensor, dims = self.of(parameter), parameter.type.dims
            lengths = dict(zip(dims, tensor.shape, strict=True)) | lengths if dims else lengths
            parameters.append(aligned(tensor, dims, [*batch, *own_core]))
        size = [lengths[dim] for dim in batch] if extra else None
        if isinstance(op.core_op, SymbolicRandomVariable):  # its inner graph is of other shapes
            draw = op.core_op.rv_op(*parameters, size=size, rng=self.of(rng))
        else:
            draw = op.core_op.make_node(self.of(rng), size, *parameters).outputs[1]
        return TransposedRV.of(draw, [[*batch, *core].index(dim) for dim in order])


def _generator() -> Any:
    return pytensor.shared(np.random.default_rng())


def _is_symbolic(node: Any) -> bool:
    return any(base.__name__ == "DimSymbolicRandomVariable" for base in type(node.op).__mro__)


def _unlabelled_input(variable: Any) -> Any:
    if isinstance(variable.type, RandomType):
        return _generator()
    if isinstance(variable, Constant):
        return pt.constant(variable.data, name=variable.name)
    kind = pt.TensorType(variable.dtype, variable.type.shape)
    if not isinstance(variable, SharedVariable):
        return kind(name=variable.name)
    if variable not in _twins:  # the two have one storage, so pm.set_data reaches both
        _twins[variable] = TensorSharedVariable(
            type=kind, value=None, strict=None, container=variable.container, name=variable.name
        )
    return _twins[variable]


def _with_inputs(node: Any, inputs: list[Any]) -> list[Any]:
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node.outputs
    outputs = node.clone_with_new_inputs(inputs).outputs
    for old, new in zip(node.outputs, outputs, strict=True):
        new.name, new.tag = old.name, copy(old.tag)
    return outputs


def _labelled_as(old: Any, tensor: Any) -> Any:
    return compat.labelled(tensor, old.type.dims) if is_labelled(old) else tensor


def _without_a_rule(node: Any) -> InputError:
    return InputError(
        f"{type(node.op).__name__} cannot take a pymc.dims variable. Give it the variable's .values, as one "
        "of its arguments, and label the result with pymc.dims.as_xtensor."
    )


def _rewritten(node: Any, inputs: list[Any]) -> list[Any]:
    """By PyTensor's own rule, applied to stand-ins so that it leaves the rest of the graph alone."""
    real = {}

    def stand_in(variable: Any) -> Any:
        if isinstance(variable, Constant):
            return variable
        if isinstance(variable.type, SliceType) and variable.owner:  # the rule for an index reads its parts
            return variable.owner.op(*map(stand_in, variable.owner.inputs))
        real[(blank := variable.type())] = variable
        return blank

    alone = node.clone_with_new_inputs(
        list(map(_labelled_as, node.inputs, map(stand_in, inputs))), strict=False
    )
    outputs = [v.values if is_labelled(v) else v for v in alone.outputs]
    outputs = rewrite_graph(outputs, include=["lower_xtensor"])
    if has_labels(outputs):
        raise _without_a_rule(node)
    for step in toposort(outputs):
        given = [real.get(v, v) for v in step.inputs]
        idle = isinstance(step.op, DimShuffle) and list(step.op.new_order) == list(range(given[0].ndim))
        real.update(zip(step.outputs, given if idle else _with_inputs(step, given), strict=True))
    return [real.get(v, v) for v in outputs]


def _custom(node: Any, parameters: list[Any], order: Sequence[str]) -> Any:
    """A `pymc.dims.CustomDist`. Its functions are called afresh each time, as an ordinary one's are."""
    op, olds, dims = node.op, node.inputs, node.outputs[0].type.dims

    def through_labels(function: Any, value: Any, given: Sequence[Any]) -> Any:
        """``function`` of the labelled distribution and value, on stand-ins for its parameters."""
        blanks, point = [old.type() for old in olds], node.outputs[0].type()
        result = function(blanks, point)
        known = dict(zip(blanks, given, strict=False))
        if value is not None:
            known[point] = aligned(value, order, dims)
        tensor = Lowering(known).of(result)
        if not is_labelled(result):  # its axes are those of the labelled value
            return aligned(tensor, dims, order) if tensor.ndim == len(dims) else tensor
        return aligned(
            tensor, result.type.dims, sorted(result.type.dims, key=[*order, *result.type.dims].index)
        )

    def draws(blanks: list[Any], _: Any) -> Any:
        return inline_ofg_node(op(*blanks)[0].owner)[0]

    def log_density(blanks: list[Any], point: Any) -> Any:
        return pm.logp(op(*blanks)[0], point, warn_rvs=False)

    def start(blanks: list[Any], _: Any) -> Any:
        return support_point(op(*blanks)[0])

    return pm.CustomDist.dist(
        *parameters,
        dist=lambda *given: through_labels(draws, None, given[:-1]),
        logp=lambda value, *given: through_labels(log_density, value, given),
        support_point=lambda rv, size, *given: through_labels(start, None, given),
        ndims_params=[parameter.ndim for parameter in parameters],
        class_name=type(op).__name__,
    )
