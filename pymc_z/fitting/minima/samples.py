"""Losses on a fixed sample of rows and noise, whose cost does not grow with the data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_z.fitting.likelihood import log_terms
from pymc_z.fitting.nce import noise_cases
from pymc_z.fitting.noise import Noise, dequantised
from pymc_z.fitting.objective import CaseObjective, penalised
from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo.optimisers import Loss
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats


class Sample:
    """On up to ``size`` rows, which make ``cases`` energies. The prior weighs as it does against all rows."""

    own = 0
    cases: int
    total: Loss
    """The mean loss and its gradient, without the prior."""
    losses: Callable[[Floats], Floats]
    """Each row's."""

    def __init__(self, problem: FitProblem, size: int, rng: np.random.Generator) -> None:
        self.problem, self.size, self.evaluations = problem, min(size, problem.n), 0
        self.rows = np.sort(rng.choice(problem.n, self.size, replace=False))

    def __call__(self, theta: Floats) -> tuple[float, Floats]:
        self.evaluations += 1
        return penalised(self.problem, theta, self.total(theta))


class CaseSample(Sample):
    def __init__(self, objective: CaseObjective, size: int, rng: np.random.Generator) -> None:
        super().__init__(objective.problem, size, rng)
        self.own, self.cases = objective.own, self.size * objective.replicates
        self.total, self.losses = objective.on_rows(self.rows, rng)


class PooledRanking(Sample):
    """NCE's ranking loss, with all ``count`` draws of noise shared by the rows.

    So many bring its minima to the likelihood's, even for an energy that cannot match the data.
    """

    def __init__(self, problem: FitProblem, noise: Noise, size: int, count: int, rng: Any) -> None:
        super().__init__(problem, size, rng)
        draws, log_q = noise_cases(problem, noise, self.rows[:1], count, rng)
        u = problem.u[self.rows]
        if len(np.unique(u, axis=0)) < len(u):  # no further than the rows go, as there may be a wall
            u = np.clip(dequantised(u, rng), u.min(axis=0), u.max(axis=0))
        self._u, self.cases = np.vstack([u, draws]), self.size + count
        self._log_weights = -np.append(noise.log_density(u), log_q)

    def _losses_and_weights(self, theta: Floats) -> tuple[Floats, Floats]:
        """The weights are the mean loss's slopes in the energies."""
        energies = self.problem.energies(self.problem.parameters.at(theta), self._u)
        own, others = np.split(log_terms(self._log_weights, energies), [self.size])
        pool = log_sum(others)
        log_totals = np.logaddexp(own, pool)
        misses = np.exp(pool - log_totals) / self.size
        return energies[: self.size] + log_totals, np.append(misses, -misses.sum() * np.exp(others - pool))

    def total(self, theta: Floats) -> tuple[float, Floats]:
        losses, weights = self._losses_and_weights(theta)
        if not (live := np.abs(weights) > 1e-20).any():  # a weight of zero would not hide an undefined slope
            return np.inf, np.zeros(theta.size)
        values = self.problem.parameters.at(theta)
        slopes = self.problem.weighted(theta, values, (self._u[live], None, weights[live]))[1]
        return float(losses.mean()), slopes

    def losses(self, theta: Floats) -> Floats:
        return self._losses_and_weights(theta)[0]
