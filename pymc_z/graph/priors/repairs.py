"""A copy of a model in which wrappers have the dtype, the bounds and the transform that their parts need."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval, _default_transform
from pymc.model.fgraph import ModelFreeRV, fgraph_from_model
from pytensor.graph.traversal import ancestors

from pymc_z.errors import quoted
from pymc_z.graph.cache import cache_for
from pymc_z.graph.copies import model_from, without_initvals
from pymc_z.graph.priors import wrappers
from pymc_z.graph.priors.wrappers import op_name


@dataclass(frozen=True)
class Repaired:
    """``unsampled`` names the variables for which `pm.sample` on the original follows another posterior."""

    model: pm.Model
    notes: list[str] = field(default_factory=list)
    unsampled: list[str] = field(default_factory=list)


def repaired(model: pm.Model) -> Repaired:
    """With the model itself, if it needs no repair."""
    retyped = [rv.name for rv in model.free_RVs if _can_be_integer(rv, model)]
    rounded = [rv for rv in model.basic_RVs if _fractional_truncations(rv)]
    transforms = {
        rv.name: transform
        for rv in model.free_RVs
        if model.rvs_to_transforms[rv] is None and (transform := _shared_transform(rv)) is not None
    }
    if not (retyped or rounded or transforms):
        return Repaired(model)
    changes = {
        "{} is discrete, and was summed over the integers, though PyMC gives it a float dtype.": retyped,
        "The bounds of the discrete {} were rounded inwards, so its mass is 1.": [rv.name for rv in rounded],
        "The mixture {} was given the transform of its components.": list(transforms),
    }
    varying = [rv.name for rv in rounded if set(ancestors(rv.owner.inputs)).intersection(model.free_RVs)]
    return Repaired(
        cache_for(model).for_data("repaired", lambda: _copy(model, retyped, transforms)),
        [text.format(quoted(names)) for text, names in changes.items() if names],
        list(dict.fromkeys([*retyped, *varying, *transforms])),
    )


def _can_be_integer(rv: Any, model: pm.Model) -> bool:
    """Not if that would drop a transform of the user's, or part it from its observed half."""
    if not wrappers.is_mistyped(rv) or op_name(rv) == "PartialObservedRV" or wrappers.is_marginal(rv):
        return False
    if (transform := model.rvs_to_transforms[rv]) is None:
        return True
    # Only the default's bounds are a function of PyMC's.
    source = getattr(transform, "args_fn", None)
    return isinstance(transform, Interval.__base__) and getattr(source, "__module__", "").startswith("pymc.")


def _fractional_truncations(dist: Any) -> list[Any]:
    if op_name(dist) != "TruncatedRV":
        wrapped = wrappers.parts(dist) if wrappers.is_wrapper(dist) and not wrappers.is_marginal(dist) else []
        return [found for part in wrapped for found in _fractional_truncations(part)]
    whole = all(map(wrappers.is_whole, dist.owner.inputs[-2:]))
    return [dist] if not whole and wrappers.is_discrete(dist) else []


def _shared_transform(dist: Any) -> Any:
    """PyMC passes only some transforms on from a mixture's components. None of these reads a parameter."""
    if op_name(dist) != "MixtureRV":
        return None
    leaves = [part for part in wrappers.components(dist) if op_name(part) != "MixtureRV"]
    if {op_name(leaf) for leaf in leaves} not in ({"ZeroSumNormalRV"}, {"LKJCorrRV"}, {"WishartRV"}):
        return None
    return _default_transform(leaves[0].owner.op, leaves[0])


def _copy(model: pm.Model, retyped: list[str], transforms: dict[str, Any]) -> pm.Model:
    graph, memo = without_initvals(fgraph_from_model, model)
    for rv in model.basic_RVs:
        for dist in _fractional_truncations(memo[rv].owner.inputs[0]):
            for place, rounding in enumerate([pt.ceil, pt.floor], len(dist.owner.inputs) - 2):
                if not wrappers.is_whole(bound := dist.owner.inputs[place]):
                    graph.change_node_input(dist.owner, place, rounding(bound))
    for node in graph.toposort():
        name = node.outputs[0].name
        if isinstance(node.op, ModelFreeRV) and name in (*retyped, *transforms):
            dist, _, *dims = node.inputs
            op = copy(node.op)
            op.transform = transforms.get(name)
            if op.transform is None:
                dist.name, dist = None, wrappers.IntegerRV.of(dist)
                dist.name, value = name, dist.type(name=name)
            else:
                value = op.transform.forward(dist, *dist.owner.inputs).type()
                value.name = f"{name}_{op.transform.name}__"
            new = op(dist, value, *dims).astype(node.outputs[0].dtype)
            graph.replace(node.outputs[0], new, import_missing=True)
    return model_from(graph, model)
