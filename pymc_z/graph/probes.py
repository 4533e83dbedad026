"""Scattered values of a model's variables, at which to learn what a graph depends on, and how."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm

from pymc_z.graph.compiler.lowering import drawn
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.priors.prior_kinds import is_imputed_jointly
from pymc_z.graph.priors.wrappers import is_marginal
from pymc_z.graph.rewriting import replaced
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats

Point = dict[Any, Any]
_NEAR = 0.03, 0.1, 0.3, 0.3, 1, 1, 1, 3
_FAR = 10, 100, 1e4, 1e6
_FARTHEST_TRANSFORMED = 5.0


def space_of(model: pm.Model) -> Space:
    return Space(model, integrable=True, fitting=True)


def probes(model: pm.Model, vary_data: bool = False) -> list[Point]:
    """The first is near the initial point, at the data's own values. Each far one has its mirror image.

    With ``vary_data``, the others have other real `pm.Data`, so what they show holds after `pm.set_data`.
    """
    space, rng = space_of(model), np.random.default_rng(0)
    mapped = space.discrete | space.coordinates([rv for rv in model.free_RVs if model.rvs_to_transforms[rv]])
    flat = [space.initial + width * rng.normal(size=space.dim) for width in _NEAR]
    for width in _FAR:
        offset = np.where(mapped, _FARTHEST_TRANSFORMED, width + abs(space.initial)) * rng.normal(
            size=space.dim
        )
        flat += [space.initial + offset, space.initial - offset]
    points: list[Point] = []
    for x in flat:
        values = space.point(x)
        point = space.example | {rv: values[rv.name] for rv in model.free_RVs}
        for data in filter(is_real, model.data_vars if vary_data else []):
            value, change = data.get_value(), rng.uniform(0, 0.1 * bool(points), data.get_value().shape)
            point[data] = np.asarray(value * (1 + change) + change * (value.size == 1), data.dtype)
        points.append(point)
    return points


def values_at(graphs: Sequence[Any], point: Point) -> list[Any]:
    """NaN where a check on a parameter fails, or an Op raises."""
    try:
        return [np.asarray(value) for value in drawn(graphs, point, np.random.default_rng(0))]
    except Exception:  # each Op has its own way of saying that there is no value
        return [np.array(np.nan)] * len(graphs)


def log_densities(model: pm.Model, rv: Any, points: Sequence[Point]) -> list[Floats]:
    """Of the variable's value at each point; 0 if PyMC has its density only together with another's."""
    if is_marginal(rv) or is_imputed_jointly(rv):
        return [np.zeros(())] * len(points)
    stand_ins = {other: other.type() for other in model.basic_RVs}
    (dist,) = replaced([rv], {old: new for old, new in stand_ins.items() if old is not rv})
    log_p = pm.logp(dist, stand_ins[rv], warn_rvs=False)
    return [values_at([log_p], {stand_ins.get(k, k): v for k, v in point.items()})[0] for point in points]
