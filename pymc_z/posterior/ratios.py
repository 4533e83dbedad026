"""A Z that cannot be summed, at many θ: its value at one θ̂, and ratios to that from draws there."""

import math
from typing import Any

import numpy as np

from pymc_z import progress
from pymc_z.errors import ReliabilityWarning, quiet
from pymc_z.evidence import methods
from pymc_z.fitting.discrete.fitted import fitted_for
from pymc_z.fitting.discrete.likelihood import AnnealedDraws
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.weights import log_sum
from pymc_z.posterior.simulator import Simulator

_FEW_ROWS, _SOURCES, _MOST_ROUNDS = 30, 16, 100
_FEWEST_DRAWS, _MOST_NUMBERS = 4096, 2**21


def anchor(
    simulator: Simulator, theta: Floats, target_se: float, budget: int, summed: bool, rng: np.random.Generator
) -> tuple[Floats, float, list[str]]:
    """Each row's log Z at ``theta``; the error of their sum, n times that of a shared Z; any problems.

    Unless ``summed``, Monte Carlo is used even where a sum would do.
    """
    problem = simulator.problem
    fitted = fitted_for(problem, theta)
    with quiet(ReliabilityWarning):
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
    """Z(θ) / Z(θ̂) is the mean of exp(E(y; θ̂) - E(y; θ)) over draws y at θ̂.

    With few rows the posterior is too wide for that, and the draws are spread over several θ, whose own
    ratios are solved for together (Geyer, 1994).
    """

    def __init__(self, simulator: Simulator, theta: Floats, copies: int, rng: np.random.Generator) -> None:
        """There are ``copies`` draws for each row, if memory allows."""
        self._simulator, self._theta, self._rng = simulator, theta, rng
        problem = self._problem = simulator.problem
        count = max(min(max(copies * problem.n, _FEWEST_DRAWS), _MOST_NUMBERS // problem.dim), 256)
        self._sums = problem.n if problem.parameters.by_row else 1
        self._rows = np.arange(max(count // self._sums, 8) * self._sums) % problem.n
        self._sources, self._u = [problem.parameters.at(theta)], problem.u[self._rows]
        if isinstance(problem, DiscreteProblem) and self._sums == 1:
            self._u = AnnealedDraws(problem, rng).rows(theta, self._rows.size)
        self.redraw(3)

    def spread_over(self, thetas: Floats) -> None:
        """Given draws of the posterior."""
        if self._problem.n < _FEW_ROWS and self._sums == 1:
            distances = np.sum(((thetas - self._theta) / (thetas.std(axis=0) + 1e-300)) ** 2, axis=1)
            picked = np.argsort(distances)[(np.linspace(0.3, 0.98, _SOURCES - 1) * len(thetas)).astype(int)]
            self._sources = [self._sources[0], *map(self._problem.parameters.at, thetas[picked])]
            self.redraw(4)

    def redraw(self, lengths: int = 1) -> None:
        simulator, sources = self._simulator, self._sources
        parts = np.array_split(np.arange(len(self._u)), len(sources))
        for values, part in zip(sources, parts, strict=True):
            steps = lengths * simulator.settings.steps
            self._u[part] = simulator.advanced(values, self._u[part], self._rows[part], steps, self._rng)
        self._of_draws = self._problem.energies_of(self._u, self._rows)
        heights, log_z = (
            -np.array([self._of_draws(values) for values in sources]),
            np.zeros((len(sources), 1)),
        )
        sizes = np.log([[part.size] for part in parts])
        for _ in range(_MOST_ROUNDS):
            self._log_density = log_sum(sizes + heights - log_z, axis=0)
            before, log_z = log_z, log_sum(heights - self._log_density)[:, None]
            if np.ptp(log_z - before) < 1e-4:
                break
        self._totals, self._shares = self._summed(heights[0])

    def _summed(self, heights: Floats) -> tuple[Floats, Floats]:
        """Each Z's log, up to a constant, and the draws' shares in it."""
        terms = np.where(heights < np.inf, heights - self._log_density, -np.inf).reshape(-1, self._sums)
        return (totals := log_sum(terms, axis=0)), np.exp(terms - totals)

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
            totals, shares = self._summed(-self._of_draws(values))
            variances.append((problem.n / self._sums) ** 2 * np.sum((shares - self._shares) ** 2))
            results.append(self._totals - totals - of_data(values))
            progress.advance(1)
        # Energies are those over u, and Z is in the data's own coordinates.
        return np.array(results) - problem.support.log_slope(problem.u).sum(axis=1), np.array(variances)
