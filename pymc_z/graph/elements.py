"""A free variable's elements, where each has a prior of its own given the variable's parents."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import CircularTransform, IntervalTransform, LogOddsTransform, LogTransform
from pytensor.tensor.random.op import RandomVariable

from pymc_z.graph.closures import is_users_distribution
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.wrappers import is_marginal
from pymc_z.runtime.arrays import Integers

LOCATION_SCALE = pm.Normal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic, pm.Gumbel, pm.HalfNormal
"""Their last two parameters are the location and the scale."""
_RANGES = {LogTransform: (0.0, None), LogOddsTransform: (0.0, 1.0), CircularTransform: (-np.pi, np.pi)}


def are_independent(rv: Any, model: pm.Model) -> bool:
    op, transform = rv.owner.op, model.rvs_to_transforms[rv]
    if prior_kinds.is_energy(rv) or is_marginal(rv) or op.ndim_supp:
        return False
    is_elementwise = transform is None or isinstance(transform, (*_RANGES, IntervalTransform))
    return is_elementwise and not (rv.ndim and is_users_distribution(op))


def can_be_split(rv: Any, model: pm.Model) -> bool:
    """Whether `part` can make a variable of some of its elements, with the same transform."""
    transform, default = model.rvs_to_transforms[rv], _default_transform(rv.owner.op, rv)
    is_default = getattr(transform, "args_fn", type(transform)) == getattr(default, "args_fn", type(default))
    is_plain = isinstance(rv.owner.op, RandomVariable) and not is_users_distribution(rv.owner.op)
    return is_plain and are_independent(rv, model) and (transform is None or is_default)


def taken(graph: Any, shape: tuple[int, ...], places: Integers, core: int = 0) -> Any:
    """At these flat places of ``graph`` broadcast to ``shape``, beside which it has ``core`` last axes."""
    graph = pt.as_tensor(graph)
    own = [graph.shape[k] for k in range(graph.ndim - core, graph.ndim)]
    if all(graph.type.broadcastable[: graph.ndim - core]):
        return graph.dimshuffle("x", *range(graph.ndim - core, graph.ndim))
    return pt.broadcast_to(graph, (*shape, *own))[np.unravel_index(places, shape)]


def part(dist: Any, shape: tuple[int, ...], places: Integers) -> Any:
    """The distribution of the elements at these flat places, as a vector."""
    op = dist.owner.op
    pairs = zip(op.dist_params(dist.owner), op.ndims_params, strict=True)
    parameters = [taken(parameter, shape, places, core) for parameter, core in pairs]
    return op.make_node(pytensor.shared(np.random.default_rng()), (len(places),), *parameters).outputs[1]


def support(rv: Any, model: pm.Model) -> tuple[Any, Any]:
    """Graphs of the least and the greatest value, or None."""
    transform = model.rvs_to_transforms[rv] or _default_transform(rv.owner.op, rv)
    if isinstance(transform, IntervalTransform):
        return tuple(transform.args_fn(*rv.owner.inputs))
    return _RANGES.get(type(transform), (None, None))


def location_and_scale(dist: Any) -> list[Any] | None:
    op = dist.owner.op
    return list(op.dist_params(dist.owner))[-2:] if isinstance(op, LOCATION_SCALE) else None
