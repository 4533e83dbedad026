"""The groups of an `Evidence` that say which data it is of."""

import json
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_z.graph.closures import is_users_distribution
from pymc_z.graph.compiler.lowering import drawn
from pymc_z.graph.compiler.ties import is_real
from pymc_z.graph.copies import RowsRV
from pymc_z.graph.formulas import formula_of
from pymc_z.graph.priors.potentials import numbers_in
from pymc_z.graph.priors.wrappers import components, is_distribution
from pymc_z.graph.roles import roles
from pymc_z.graph.space import Space
from pymc_z.results import data_digests, traces
from pymc_z.results.evidence import BAMBI_PRIORS, ROLES


def data_record(space: Space, likelihoods: list[Any]) -> dict[str, xr.Dataset]:
    """The model's data, with digests of its predictors and of the potentials that are ``likelihoods``."""
    model = space.model
    groups = traces.data_groups(model)
    for rv in model.observed_RVs:
        if rv.name in groups.get("observed_data", ()):
            record = space.kept(("predictors", rv), partial(_rows, space, rv))
            groups["observed_data"][rv.name].attrs |= record
    if (formula := formula_of(model)) and "observed_data" in groups:
        groups["observed_data"].attrs[BAMBI_PRIORS] = json.dumps(formula.priors)
    if "observed_data" in groups:
        groups["observed_data"].attrs[ROLES] = space.graph("roles", lambda: json.dumps(roles(model)))
    if likelihoods:
        numbers = {potential.name: numbers_in(model, potential) for potential in likelihoods}
        groups[data_digests.POTENTIALS] = data_digests.potentials_group(numbers)
    return groups


def _rows(space: Space, rv: Any) -> dict[str, Any]:
    model, outcome = space.model, space.example[rv]
    sources = set(ancestors([rv], blockers=[other for other in model.observed_RVs if other is not rv]))
    arrays = [space.example[other] for other in model.observed_RVs if other in sources and other is not rv]
    for term in model.basic_RVs:
        if term is rv or (term in sources and term in model.free_RVs):
            arrays += numbers_in(model, term)
    # The data may stand in the graph for their shape.
    arrays = [array for array in arrays if not np.array_equal(array, outcome)]
    predictors = data_digests.predictors_of(outcome, arrays)
    return {
        data_digests.PREDICTORS: json.dumps(predictors),
        data_digests.EXCHANGEABLE: int(not predictors and _is_exchangeable(space, rv, sources)),
        **_measure(rv),
    }


def _measure(rv: Any) -> dict[str, int]:
    """A user's own log density has a float dtype unless they said otherwise, even where it is of counts."""
    op = rv.owner.op
    if not is_real(rv) or (isinstance(op, RowsRV) and op.energy.support.step):  # rows with gaps are floats
        return {data_digests.DISCRETE: 1}
    is_continuous = all(
        is_distribution(part) and is_real(part) and not is_users_distribution(part.owner.op)
        for part in components(rv)
    )
    return {data_digests.DISCRETE: 0} if is_continuous else {}


def _is_exchangeable(space: Space, rv: Any, sources: set[Any]) -> bool:
    """Whether its rows are independent draws of one distribution."""
    if not rv.ndim or rv.ndim == getattr(rv.owner.op, "ndim_supp", 0):
        return False
    if any(is_users_distribution(part.owner.op) for part in components(rv)):  # it may close over predictors
        return False
    # A wrapper's own inputs are draws, so it is those of the distributions in it that are read.
    inputs = [v for part in components(rv) if part in sources for v in part.owner.inputs]
    tensors = [v for v in inputs if isinstance(v.type, pt.TensorType)]
    parameters = [v for v in tensors if v in space.example or not is_distribution(v)]
    values = drawn(parameters, space.example, np.random.default_rng(0))
    return not any(np.shape(value)[:1] == (len(space.example[rv]),) for value in values)
