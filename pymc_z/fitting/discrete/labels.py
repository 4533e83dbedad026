"""Label an Ising model's or an RBM's estimates by the data's columns, where the user gave them no dims."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo.discrete.structures import IsingStructure


def labelled(params: xr.Dataset, problem: FitProblem) -> xr.Dataset:
    structure, model = problem.op.structure, problem.model
    if not structure or problem.labels is None:
        return params
    units = model.named_vars_to_dims[problem.name][-1], np.array(problem.labels)
    axes: list[tuple[str, Any]] = [units, units]
    if isinstance(structure, IsingStructure):
        pairs = [f"{a}, {b}" for a, b in units[1][structure.graph.edges].tolist()]
        axes[1] = f"{problem.name}_edge", pairs
    for tensor, (dim, labels) in zip(problem.node.inputs, axes, strict=False):
        if tensor in model.free_RVs and (plain := f"{tensor.name}_dim_0") in params.dims:
            params[tensor.name] = params[tensor.name].rename({plain: dim}).assign_coords({dim: labels})
            params = params.drop_vars(plain)
    return params
