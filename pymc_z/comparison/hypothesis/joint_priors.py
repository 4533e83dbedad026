"""Write a variable that has a joint prior as a function of separate elements, which can be solved for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.logprob.transforms import SimplexTransform

from pymc_z.comparison.hypothesis.relations import Relation
from pymc_z.graph import elements
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.fixing import centred
from pymc_z.graph.priors import prior_kinds
from pymc_z.graph.priors.prior_draws import transforms_of
from pymc_z.graph.priors.wrappers import is_marginal, op_name
from pymc_z.graph.probes import space_of, values_at
from pymc_z.graph.rewriting import Rewriting

_LEAST_CONCENTRATION = 0.4  # below it, a Dirichlet has mass where 1 minus the other shares is all rounding


def can_separate(rv: Any, model: pm.Model) -> bool:
    is_bound_up = prior_kinds.is_energy(rv) or is_marginal(rv)
    return is_real(rv) and not is_bound_up and not elements.are_independent(rv, model)


def separated(
    model: pm.Model, variables: Sequence[Any], relations: Sequence[Relation]
) -> tuple[pm.Model, list[Relation]]:
    """The same prior, once it is restricted by the relations that are added."""
    example, added = space_of(model).example, list[Relation]()

    def rule(copy: Rewriting, old: Any) -> Any:
        dist, transform, value = copy.distribution(old), model.rvs_to_transforms[old], example[old]
        op, links, name = dist.owner.op, transforms_of(transform), f"{old.name}_raw"
        if op_name(old) == "ZeroSumNormalRV" and len(links) == 1:
            raw = pm.Normal.dist(0.0, op.dist_params(dist.owner)[0], shape=value.shape)
            return centred(copy.free(name, raw), op.ndim_supp)
        if isinstance(op, pm.MvNormal) and not links:
            mean, covariance = op.dist_params(dist.owner)
            raw = copy.free(name, pm.Normal.dist(shape=value.shape))
            return mean + (pt.linalg.cholesky(covariance) * raw[..., None, :]).sum(axis=-1)
        if links and isinstance(links[-1], Ordered) and not op.ndim_supp and len(links) <= 2:
            x = copy.free(name, dist, links[0] if len(links) == 2 else None, value)
            rising = x if links[-1].ascending else x[..., ::-1]
            # Not strictly, so that a statement may merge two neighbours.
            added.append(Relation(rising[..., 1:], rising[..., :-1], ">=", ""))
            if links[-1].positive:
                added.append(Relation(rising[..., 0], pt.zeros(value.shape[:-1]), ">=", ""))
            return x
        if isinstance(transform, SimplexTransform) and _is_spread(old, example):
            raw = pm.Uniform.dist(0.0, 1.0, shape=value[..., 1:].shape)
            shares = copy.free(name, raw, pm.distributions.transforms.logodds, value[..., :-1])
            x = pt.concatenate([shares, 1 - shares.sum(axis=-1, keepdims=True)], axis=-1)
            added.append(Relation(x[..., -1], pt.zeros(value.shape[:-1]), ">", ""))
            log_p = copy.log_density(dist, x)
            copy.prior(f"{old.name}_prior", pt.switch(pt.isinf(log_p), -np.inf, log_p))
            return x
        start = values_at([transform.forward(old, *old.owner.inputs)], example)[0] if links else value
        x = raw = copy.free(name, pm.Flat.dist(shape=start.shape), None, start)
        log_jacobian = 0.0
        if links:
            x = transform.backward(raw, *dist.owner.inputs)
            log_jacobian = transform.log_jac_det(raw, *dist.owner.inputs).sum()
        copy.prior(f"{old.name}_prior", copy.log_density(dist, x).sum() + log_jacobian)
        return x

    copy = Rewriting(model, dict.fromkeys(variables, rule))
    return copy.finished(), [relation.mapped(copy.of) for relation in relations] + added


def _is_spread(rv: Any, example: dict[Any, Any]) -> bool:
    if not isinstance(op := rv.owner.op, pm.Dirichlet):
        return False
    return bool(np.min(values_at(op.dist_params(rv.owner), example)[0]) >= _LEAST_CONCENTRATION)
