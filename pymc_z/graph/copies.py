"""Copies of a model, and copies in which each observed energy has a likelihood that PyMC can use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import _logprob
from pymc.model.fgraph import ModelObservedRV, fgraph_from_model, model_from_fgraph

from pymc_z import compat
from pymc_z.graph.energy_ops import EnergyFunction, EnergyRV, energy_node

RowsOf = Callable[[EnergyFunction, Any, Sequence[Any]], Any]
"""From an energy, a tensor with an axis of rows, and the energy's parameters, to a value for each row."""


def without_initvals(change: Callable[[pm.Model], Any], model: pm.Model) -> Any:
    """PyMC will not copy a model that has initvals."""
    return change(compat.view_of(model, rvs_to_initial_values=dict.fromkeys(model.rvs_to_initial_values)))


class RowsRV(SymbolicRandomVariable):
    """Independent rows of an energy. Its inputs are a generator, the number of rows, and the parameters."""

    name = "energy"
    _print_name = ("Energy", "\\operatorname{Energy}")
    default_output = 1
    energy: EnergyFunction
    log_likelihood: RowsOf

    def update(self, node: Any) -> dict[Any, Any]:
        return {node.inputs[0]: node.outputs[0]}


@_logprob.register(RowsRV)
def _rows_logprob(op: RowsRV, values: Sequence[Any], rng: Any, rows: Any, *parameters: Any, **_: Any) -> Any:
    return op.log_likelihood(op.energy, values[0], parameters)


def _rows_rv(old: Any, log_likelihood: RowsOf, draws: RowsOf | None) -> Any:
    node, rows = energy_node(old.owner.inputs[-1]), old.owner.inputs[1][0]
    inputs = [pytensor.shared(np.random.default_rng()), rows, *node.inputs]
    rng, count, *parameters = (tensor.type() for tensor in inputs)
    shape = node.op.inputs[0].type.shape
    next_rng, uniform = pt.random.uniform.make_node(rng, (count, 1 + int(np.prod(shape))), 0.0, 1.0).outputs
    x = draws(node.op, uniform, parameters) if draws else uniform[:, 1:]
    x = pt.specify_shape(x.reshape((count, *shape)).astype(old.dtype), old.type.shape)
    op = RowsRV([rng, count, *parameters], [next_rng, x], ndim_supp=len(shape))
    op.energy, op.log_likelihood = node.op, log_likelihood
    return op(*inputs)


def with_likelihoods(model: pm.Model, log_likelihood: RowsOf, draws: RowsOf | None = None) -> pm.Model:
    """``log_likelihood`` gets the data, and ``draws`` gets 1 + dim uniform numbers for each row."""
    graph = without_initvals(fgraph_from_model, model)[0]
    for node in graph.toposort():
        if isinstance(node.op, ModelObservedRV) and isinstance((old := node.inputs[0]).owner.op, EnergyRV):
            graph.replace(old, _rows_rv(old, log_likelihood, draws), import_missing=True)
    return model_from(graph, model)


def model_from(graph: Any, model: pm.Model) -> pm.Model:
    """A changed graph of ``model`` as a model again, with the initvals that are not graphs themselves."""
    copy = model_from_fgraph(graph, mutate_fgraph=True)
    for rv, initval in model.rvs_to_initial_values.items():
        if not isinstance(initval, pt.TensorVariable):
            copy.rvs_to_initial_values[copy[rv.name]] = initval
    return copy


def without_energies(model: pm.Model) -> pm.Model:
    """Each observed energy has a likelihood of 1."""
    return with_likelihoods(model, lambda energy, data, parameters: pt.zeros(data.shape[:1]))


def parameters_of(rv: Any) -> list[Any]:
    """Those of a `RowsRV`."""
    return list(rv.owner.inputs[2:])
