"""The exchange algorithm (Murray, Ghahramani and MacKay, 2006), as a step for `pm.sample`.

To move from θ to θ', it simulates data y at θ' and accepts with the probability

    min(1, [rest(θ') f(x | θ') f(y | θ)] / [rest(θ) f(x | θ) f(y | θ')]),

where f = exp(-E) and rest is the remainder of the model's density. Z(θ) and Z(θ') cancel.

Most proposals are drawn towards the point fit, so that they leave its normal approximation unchanged; the
simulated data's noise is then all that rejects them. Every fourth is a random walk, which needs no such fit.

Missing entries are drawn again before each draw's updates, which then see whole rows.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.util import get_random_generator

from pymc_z.fitting.discrete.gaps import refill
from pymc_z.graph.space import Space
from pymc_z.models.gaps import filled
from pymc_z.montecarlo.mcmc.step_size import adapted
from pymc_z.posterior.centre import problem_of
from pymc_z.posterior.simulator import Settings, Simulator
from pymc_z.runtime.arrays import Floats
from pymc_z.sampling.step_method import CompiledStep, Point

_TARGET_ACCEPT, _LONGEST_WALK = 0.3, math.exp(5)
_FIRST_SWEEPS = 20

Terms = tuple[Callable[[Floats], tuple[float, Any]], Callable[[Any, Any], float]]
"""From a point to its log density without Z, and the energy's parameters there. And from the present and the
proposed parameters to log f(y | θ) / f(y | θ'), for data y that it simulates at θ'."""


@dataclass
class _Chain:
    scales: list[float]
    """Those of the pulled proposals and of the random walk."""
    turn: int = 0
    rows: Floats | None = None
    """If entries are missing, the rows as this chain has completed them."""


class Exchange(CompiledStep):
    """``centre`` and ``root`` sketch the posterior."""

    name = "exchange"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"exchange_acceptance_rate": (np.float64, [])}

    def __init__(self, vars: Any, centre: Floats, root: Floats) -> None:
        size, self._engine = root.shape[1], None
        self.vars, self._centre, self._root = vars, centre, (1 + 0.2 / size) * root
        self._whiten, self._updates = np.linalg.pinv(self._root), min(2 * size + 2, size + 6)
        self.set_rng(0)
        self._bound()  # compile here, or each worker process would do it for itself

    def set_rng(self, rng: Any) -> None:
        """Begin a chain. The data cannot change within `sample_posterior`, so the engine is kept."""
        self.rng, self.tune = get_random_generator(rng, copy=False), True
        self._chain = _Chain([1.5 / math.sqrt(self._root.shape[1])] * 2)

    @abstractmethod
    def _terms(self, theta: Floats) -> Terms:
        """For the updates of one draw, which start at ``theta``."""

    def _proposal(self, theta: Floats, walks: bool) -> tuple[Floats, float]:
        """With the log of the proposal's density backwards over that forwards."""
        scale, z = self._chain.scales[walks], self._whiten @ (theta - self._centre)
        pull = 1.0 if walks else math.sqrt(max(1 - scale**2, 0.0))
        moved = pull * z + min(scale, math.inf if walks else 1.0) * self.rng.standard_normal(z.size)
        return theta + self._root @ (moved - z), 0.0 if walks else float(moved @ moved - z @ z) / 2

    @np.errstate(all="ignore")
    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        self._bound()
        theta, chain, rates = self._flat(point), self._chain, []
        at, swapped = self._terms(theta)
        current, values = at(theta)
        for _ in range(self._updates):
            walks = chain.turn % 4 == 0
            chain.turn += 1
            trial, correction = self._proposal(theta, walks)
            (proposed, others), rate = at(trial), 0.0
            if math.isfinite(proposed) and math.isfinite(swap := swapped(values, others)):
                rate = math.exp(min(proposed - current + swap + correction, 0.0))
            if self.rng.random() < rate:
                theta, values, current = trial, others, proposed
            if self.tune:
                scale = adapted(chain.scales[walks], rate, _TARGET_ACCEPT, (chain.turn / 4 + 10) ** -0.6)
                chain.scales[walks] = min(scale, _LONGEST_WALK if walks else 1.0)
            rates.append(rate)
        return self._moved(point, theta), [{"exchange_acceptance_rate": np.mean(rates)}]


class RowsExchange(Exchange):
    """``model`` is ``original`` without its energy."""

    def __init__(
        self,
        vars: Any,
        *,
        model: pm.Model,
        original: pm.Model,
        settings: Settings,
        centre: Floats,
        root: Floats,
        blocked: bool = True,
    ) -> None:
        self._rest, self._original, self._settings = model, original, settings
        super().__init__(vars, centre, root)

    def _compile(self) -> tuple[Space, Any]:
        rest, problem = Space(self._rest, integrable=False), problem_of(self._original, takes_gaps=True)
        # A copy of a model may list its variables in another order.
        spans = {slot.name: slot.span for slot in problem.space.slots}
        order = np.r_[tuple(spans[slot.name] for slot in rest.slots)]
        of_data = problem.energies_of(problem.u, np.arange(problem.n))
        return problem.space, (rest.heights(), order, Simulator(problem, self._settings), of_data)

    def _terms(self, theta: Floats) -> Terms:
        (rest, order, simulator, of_data), chain = self._bound()[1], self._chain
        problem, rows = simulator.problem, np.arange(simulator.problem.n)
        if problem.gaps is not None:
            sweeps = _FIRST_SWEEPS if chain.rows is None else 1
            if chain.rows is None:
                chain.rows = filled(problem.x, problem.op.support).reshape(problem.u.shape)
            problem.u, values = chain.rows, problem.parameters.at(theta)
            for _ in range(sweeps):
                refill(problem, values, rows, self.rng)
            of_data = problem.energies_of(problem.u, rows)

        def at(point: Floats) -> tuple[float, Any]:
            values = problem.parameters.at(point)
            return float(rest.on_columns(point[order, None])[0][0] - of_data(values).sum()), values

        def swapped(values: Any, others: Any) -> float:
            of_draws = problem.energies_of(simulator.data(others, self.rng), rows)
            return float(np.sum(of_draws(others) - of_draws(values)))

        return at, swapped
