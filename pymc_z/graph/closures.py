"""Data that a user's functions close over, and that the model's own graphs therefore do not show."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType

from pymc_z.errors import quiet
from pymc_z.graph.compiler.ties import nodes_within
from pymc_z.graph.energy_ops import EnergyRV
from pymc_z.graph.priors.wrappers import is_marginal, with_siblings

_LIBRARIES = "pymc.", "pymc_extras.", "pytensor.", "pymc_z."


def is_data(variable: Any) -> bool:
    return isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)


def data_of(graphs: Sequence[Any]) -> list[Any]:
    return list(filter(is_data, graph_inputs(graphs)))


def is_users_distribution(op: Any) -> bool:
    if isinstance(op, CustomDistRV | CustomSymbolicDistRV):
        return True
    # PyMC makes some of its own classes at run time, which leaves them in the module abc.
    kinds = (kind for kind in type(op).__mro__ if kind.__module__ != "abc")
    return isinstance(op, RNGConsumerOp) and not next(kinds).__module__.startswith(_LIBRARIES)


def _is_users_transform(transform: Any) -> bool:
    if any(map(_is_users_transform, getattr(transform, "transform_list", ()))):
        return True
    code = getattr(transform, "args_fn", type(transform))
    return transform is not None and not code.__module__.startswith(_LIBRARIES)


def traced_functions(model: pm.Model) -> list[Any]:
    """The graphs that the user's own log densities and transforms give now. PyMC calls them afresh too."""
    graphs, variables = [], model.basic_RVs
    for rv in variables:
        nodes = nodes_within([rv], [other for other in variables if other is not rv])
        if not isinstance(rv.owner.op, EnergyRV) and any(is_users_distribution(node.op) for node in nodes):
            # The warning is of parents in the graph, which are meant. The audit says why one has no density.
            with quiet(), suppress(NotImplementedError):
                whole = rv.owner.inputs[0] if isinstance(rv.owner.op, PartialObservedRV) else rv
                joint = is_marginal(rv)
                graphs.append(model.logp(with_siblings(rv, model)) if joint else pm.logp(whole, whole.type()))
        if _is_users_transform(transform := model.rvs_to_transforms[rv]):
            arguments = model.rvs_to_values[rv], *rv.owner.inputs
            graphs += [transform.backward(*arguments), transform.log_jac_det(*arguments)]
    return graphs
