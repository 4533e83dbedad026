"""Tell, inside a graph, whether a model's data are still those that its nodes were placed for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_z.graph.compiler.compiling import shared_inputs


class Snapshot:
    """The values of a model's shared variables at the last `take`."""

    def __init__(self) -> None:
        self._taken: list[tuple[Any, Any]] = []

    def take(self, model: pm.Model) -> None:
        graphs = [*model.basic_RVs, *model.potentials, *model.rvs_to_values.values()]
        self._taken = [(v, np.array(v.get_value())) for v in _data_of(graphs)]

    def holds(self, graphs: Sequence[Any]) -> Any:
        """A symbolic flag. ``graphs`` may be from a copy of the model, whose data are matched by name."""
        own, same = {v.name: v for v in _data_of(graphs) if v.name}, pt.as_tensor(np.True_)
        for variable, value in self._taken:
            now, before = own.get(variable.name, variable).ravel(), value.ravel()
            padded = pt.concatenate([now, before])[: before.size]
            equal = pt.eq(padded, before) | (pt.isnan(padded) & np.isnan(before))
            same &= pt.eq(now.size, before.size) & equal.all()
        return same


def _data_of(graphs: Sequence[Any]) -> list[Any]:
    return [v for v in shared_inputs(graphs) if isinstance(v.type, pt.TensorType)]
