"""A model's densities prior × likelihood^β, each in coordinates that suit its β."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_z.graph.compiler.compiling import GraphFunction
from pymc_z.graph.flat_graphs import derivative
from pymc_z.graph.layout import flatten
from pymc_z.graph.space import Space
from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.references.centring import Pooling, centre_and_width
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched

_POOLING_RATIO = 4.0


class Tempered:
    """A hierarchy that is pooled for the posterior makes a funnel of the prior.

    The pooling stands for the data's precision, so it is scaled by β, rounded to spare new functions.
    """

    def __init__(self, posterior: Space, prior: Sequence[Any], likelihood: Sequence[Any]) -> None:
        self._posterior, self._prior, self._likelihood = posterior, tuple(prior), tuple(likelihood)
        self._pooled = cache(self._pooled_at)
        self._bound = cache(self.bound)

    def _pooled_at(self, weight: float) -> Space:
        precision, observation = self._posterior.pooling_data()
        if weight == 1 or not precision.any():
            return self._posterior
        pooling = self._posterior.kept(("tempered", weight), lambda: Pooling(weight * precision, observation))
        return self._posterior.pooled_by(pooling)

    def space(self, beta: float) -> Space:
        return self._pooled(beta and _POOLING_RATIO ** round(math.log(beta, _POOLING_RATIO)))

    def target(self, power: float, beta: float) -> Target:
        """prior × likelihood^``power``, in the coordinates of ``beta``."""
        return self._bound(power, self.space(beta))

    def bound(self, power: float, space: Space) -> Target:
        if power in (0, 1):
            return space.target(None if power else self._prior)
        whole = space.target()

        def build() -> tuple[GraphFunction, Any]:
            graphs, model, weight = space.graphs, space.model, pytensor.shared(np.ones(()))
            log_prior = graphs.log_density(model, self._prior)
            log_p = log_prior + weight * graphs.log_density(model, self._likelihood)
            slope = derivative(log_p, graphs.x) if whole.has_gradient else pt.zeros(space.dim)
            return GraphFunction(graphs.x, graphs.guarded(model, None, log_p), slope), weight

        function, weight = space.graph(("tempered", self._prior), build)
        probe = space.initial + np.random.default_rng(0).uniform(0, 0.1, space.dim) * ~space.discrete
        given = space.pooling_inputs() | {weight: np.array(power)}
        return replace(whole, density=function.bind(probe, space.dim, given))

    def log_likelihoods(self, x: Floats, beta: float) -> Floats:
        """At ``x``, in the coordinates of ``beta``."""
        log_p, log_prior = (self.target(power, beta).density.log_density(x) for power in (1.0, 0.0))
        return np.subtract(log_p, log_prior, out=np.full(len(x), -np.inf), where=log_prior > -np.inf)

    @np.errstate(all="ignore")
    def carried(self, x: Floats, start: float, end: float) -> Floats:
        """From the coordinates of one β to those of another. After a first call, it is safe on threads."""
        old, new = self.space(start), self.space(end)
        if old is new:
            return x
        x, values = x.copy(), _values(old)(x)[1]
        location, scale = new.pooled_priors(values)
        centre, width = centre_and_width(location, scale, *new.pooling_data())
        x[:, old.pooled] = (values[:, old.pooled] - centre) / width
        return x


def _values(space: Space) -> Batched:
    """A function whose vector holds PyMC's transformed values."""

    def build() -> GraphFunction:
        values = space.graphs.of_x([space.model.rvs_to_values[slot.variable] for slot in space.slots])
        return GraphFunction(space.graphs.x, pt.zeros(()), flatten(values))

    return space.compiled("values", build, space.dim)
