"""A Z that cannot be summed, at many θ: its value at one θ̂, and ratios to that from draws there."""

import math
import warnings
from typing import Any

import numpy as np

from pymc_z import progress
from pymc_z.errors import ReliabilityWarning
from pymc_z.evidence import methods
from pymc_z.fitting.discrete.fitted import fitted_for
from pymc_z.fitting.discrete.likelihood import AnnealedDraws
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.weights import log_sum
from pymc_z.posterior.simulator import Simulator

_FEWEST_DRAWS, _MOST_NUMBERS = 4096, 2**21


def anchor(
    simulator: Simulator, theta: Floats, target_se: float, budget: int, summed: bool, rng: np.random.Generator
) -> tuple[Floats, float, list[str]]:
    """Each row's log Z at ``theta``; the error of their sum, n times that of a shared Z; any problems.

    Unless ``summed``, Monte Carlo is used even where a sum would do.
    """
    problem = simulator.problem
    fitted = fitted_for(problem, theta)
    with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
        if problem.parameters.by_row:
            result = fitted.log_likelihood(problem.x, {}, rng, False)
            return (
                -fitted.energies(problem.x) - result.pointwise,
                problem.n * result.se,
                list(result.problems),
            )
        direct = problem.dim * math.log2(problem.support.count if problem.support.step else 4) <= 12
        method = methods.estimate_z if summed else methods.importance if direct else methods.ais
        options: Any = {"target_se": min(target_se / problem.n, 0.02), "max_evaluations": budget}
        found = method(fitted.model, **options, random_seed=rng, progressbar=False)
    # Whether the error is small enough is judged on the total.
    problems = [text for text in found.problems if "target_se" not in text]
    return np.full(problem.n, found.log_z), problem.n * found.se, problems


class Ratios:
    """Z(θ) / Z(θ̂) is the mean of exp(E(y; θ̂) - E(y; θ)) over draws y at θ̂."""

    def __init__(self, simulator: Simulator, theta: Floats, copies: int, rng: np.random.Generator) -> None:
        """There are ``copies`` draws for each row, if memory allows."""
        self._simulator, self._theta, self._rng = simulator, theta, rng
        problem = self._problem = simulator.problem
        count = max(min(max(copies * problem.n, _FEWEST_DRAWS), _MOST_NUMBERS // problem.dim), 256)
        self._sums = problem.n if problem.parameters.by_row else 1
        self._rows = np.arange(max(count // self._sums, 8) * self._sums) % problem.n
        self._values, self._u = problem.parameters.at(theta), problem.u[self._rows]
        if isinstance(problem, DiscreteProblem) and self._sums == 1:
            self._u = AnnealedDraws(problem, rng).rows(theta, self._rows.size)
        for _ in range(3):
            self.redraw()

    def redraw(self) -> None:
        steps = self._simulator.settings.steps
        self._u = self._simulator.advanced(self._values, self._u, self._rows, steps, self._rng)
        self._of_draws = self._problem.energies_of(self._u, self._rows)
        self._energies = self._of_draws(self._values)

    @property
    def replicates(self) -> tuple[Floats, Floats]:
        """The draws, and the rows that they belong to."""
        return self._u, self._rows

    def log_likelihoods(self, thetas: Floats) -> tuple[Floats, Floats]:
        """-E(x; θ) - log(Z(θ) / Z(θ̂)) for each θ and row; and the variance of its sum over the rows."""
        problem, results, variances = self._problem, [], []
        of_data = problem.energies_of(problem.u, np.arange(problem.n))
        for theta in thetas:
            values = problem.parameters.at(theta)
            terms = (self._energies - self._of_draws(values)).reshape(-1, self._sums)
            terms = np.where(terms < np.inf, terms, -np.inf)
            shares = np.exp(terms - (totals := log_sum(terms, axis=0)))
            variances.append(
                (problem.n / self._sums) ** 2 * np.sum(np.sum(shares**2, axis=0) - 1 / len(terms))
            )
            results.append(math.log(len(terms)) - totals - of_data(values))
            progress.advance(1)
        return np.array(results), np.array(variances)
