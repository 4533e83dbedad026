"""What `average` must know of a model's variables, where another model lacks them."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.tensor.elemwise import DimShuffle

from pymc_z.graph.compiler.ties import is_real


def _factors(variable: Any, free: set[Any]) -> set[Any]:
    """The free variables whose 0 plainly makes this one 0."""

    def parts(own: Any) -> list[Any]:
        op = own.owner.op if own.owner else None
        return (
            own.owner.inputs if isinstance(op, DimShuffle | ViewOp) or op in (pt.mul, pt.tensor_copy) else []
        )

    return free.intersection(walk([variable], parts))


def roles(model: pm.Model) -> dict[str, Any]:
    """The ``deterministics``, each with its factors; and the variables that are ``bounded`` away from 0.

    Those leave out a hyperparameter and the scale of non-centred effects, whose 0 means that they are absent.
    """
    free, ends = set(model.free_RVs), model.observed_RVs + model.potentials
    products = [node.outputs[0] for node in toposort(ends) if node.op == pt.mul]
    scaled = [product for product in products if len(_factors(product, free)) > 1]
    direct = set(ancestors(ends, blockers=[*free, *scaled]))
    bounded = [
        rv for rv in model.free_RVs if rv in direct and (model.rvs_to_transforms[rv] or not is_real(rv))
    ]
    return {
        "deterministics": {d.name: sorted(rv.name for rv in _factors(d, free)) for d in model.deterministics},
        "free": [rv.name for rv in model.free_RVs],
        "bounded": [rv.name for rv in bounded],
    }
