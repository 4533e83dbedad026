"""The exchange algorithm on statistics alone, as a step for `pm.sample`."""

import copy
from typing import Any

import numpy as np
import pymc as pm

from pymc_z.graph.copies import parameters_of
from pymc_z.graph.space import Space
from pymc_z.posterior.exchange import Exchange, Terms
from pymc_z.posterior.reweighted import Observed
from pymc_z.runtime.arrays import Floats


class StatisticsExchange(Exchange):
    """``model`` lacks the energy's likelihood, θ·s(x). A simulation takes ``steps`` updates from the data."""

    def __init__(
        self,
        vars: Any,
        *,
        model: pm.Model,
        observed: Observed,
        centre: Floats,
        root: Floats,
        steps: int,
        blocked: bool = True,
    ) -> None:
        self._model, self._observed, self._steps = model, observed, steps
        super().__init__(vars, centre, root)

    def _compile(self) -> tuple[Space, Any]:
        space, observed = Space(self._model, integrable=False), self._observed
        thetas = space.natural_function(parameters_of(self._model[observed.name]))[0]
        return space, (
            space.heights(),
            thetas,
            np.sum([*map(observed.family.statistics, observed.states)], axis=0),
        )

    def _terms(self, theta: Floats) -> Terms:
        (heights, thetas, of_data), family = self._bound()[1], self._observed.family

        def at(x: Floats) -> tuple[float, Floats]:
            own = thetas.on_columns(x[:, None])[1][:, 0]
            return float(heights.on_columns(x[:, None])[0][0] + own @ of_data), own

        def swapped(own: Floats, other: Floats) -> float:
            states = map(copy.deepcopy, self._observed.states)
            drawn = [family.run(state, other[None], self._steps, self.rng)[0] for state in states]
            return float((own - other) @ np.sum(drawn, axis=0))

        return at, swapped
