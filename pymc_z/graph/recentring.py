"""Write a non-centred term, b = scale × z, as b ~ Normal(0, scale).

Where the data fix b, z and its scale lie on a thin curve. A space pools a centred hierarchy as far as the
data call for, so that form suits weak data and strong alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pymc_z.graph.masking import Term
from pymc_z.graph.rewriting import Rewriting
from pymc_z.graph.space import Space


def _factors(variable: Any) -> list[Any]:
    op = variable.owner.op if variable.owner else None
    if isinstance(op, ViewOp) or op in (pt.mul, pt.tensor_copy) or getattr(op, "is_left_expand_dims", False):
        return [factor for part in variable.owner.inputs for factor in _factors(part)]
    return [variable]


def _offset_and_scales(variable: Any, space: Space, switched: set[Any]) -> tuple[Any, list[Any]] | None:
    """If it is a normal of mean 0 that nothing else reads, times positive variables that are always in."""
    model, factors = space.model, _factors(variable)
    scales = [f for f in factors if isinstance(model.rvs_to_transforms.get(f), LogTransform)]
    if not scales or len(rest := [f for f in factors if f not in scales]) != 1:
        return None
    if (z := rest[0]) not in model.free_RVs or type(z.owner.op) is not type(pm.Normal.rv_op):
        return None
    means = _factors(z.owner.op.dist_params(z.owner)[0])
    readers = [own for own in model.basic_RVs + model.potentials if own is not z]
    is_plain = (
        any(isinstance(mean, Constant) and not np.any(mean.data) for mean in means)
        and model.rvs_to_transforms[z] is None
        and np.shape(space.example[z]) == np.broadcast_shapes(*(np.shape(space.example[f]) for f in factors))
        and z.ndim == variable.ndim
        and switched.isdisjoint(ancestors(factors))
        and z not in set(ancestors([*readers, *switched - {variable}], blockers=[variable]))
    )
    return (z, scales) if is_plain else None


def with_centred_terms(space: Space, terms: Sequence[Term]) -> tuple[Space, Sequence[Term]]:
    """A copy that has all the model's names, in which each such z is a deterministic; and its terms."""
    switched, centred = dict.fromkeys(v for term in terms for v in term.elements), dict[Any, Any]()

    def rule(variable: Any, scales: list[Any], copy: Rewriting, z: Any) -> Any:
        scale, sigma = pt.mul(1.0, *map(copy.of, scales)), copy.of(z.owner.op.dist_params(z.owner)[1])
        dist = pm.Normal.dist(0, scale * sigma, shape=np.shape(space.example[z]))
        centred[variable] = copy.free(f"{variable.name}_centred", dist)
        return centred[variable] / scale

    found = {v: _offset_and_scales(v, space, set(switched)) for v in switched}
    if not (rules := {own[0]: partial(rule, v, own[1]) for v, own in found.items() if own}):
        return space, terms
    model = Rewriting(space.model, rules).finished()
    return Space(model, integrable=True), [
        replace(term, elements={centred.get(v, model[v.name]): own for v, own in term.elements.items()})
        for term in terms
    ]
