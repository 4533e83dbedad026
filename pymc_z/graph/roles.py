"""What `average` must know of a model's variables, where another model lacks them."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle

from pymc_z.graph.compiler.ties import is_real


def _factors(variable: Any, free: set[Any]) -> list[Any]:
    """The free variables whose 0 plainly makes this one 0."""
    if variable in free or not (node := variable.owner):
        return [variable] * (variable in free)
    is_copy = type(node.op).__name__ == "ViewOp" or node.op == pt.tensor_copy
    if is_copy or isinstance(node.op, DimShuffle) or node.op == pt.mul:
        return [factor for part in node.inputs for factor in _factors(part, free)]
    return []


def roles(model: pm.Model) -> dict[str, Any]:
    """The ``deterministics``, each with its factors; and the variables that are ``bounded`` away from 0.

    Those leave out a hyperparameter and the scale of non-centred effects, whose 0 means that they are absent.
    """
    free, ends = set(model.free_RVs), model.observed_RVs + model.potentials
    products = [node.outputs[0] for node in toposort(ends) if node.op == pt.mul]
    scaled = [product for product in products if len(set(_factors(product, free))) > 1]
    direct = set(ancestors(ends, blockers=[*free, *scaled]))
    bounded = [
        rv for rv in model.free_RVs if rv in direct and (model.rvs_to_transforms[rv] or not is_real(rv))
    ]
    return {
        "deterministics": {d.name: [rv.name for rv in _factors(d, free)] for d in model.deterministics},
        "free": [rv.name for rv in model.free_RVs],
        "bounded": [rv.name for rv in bounded],
    }
