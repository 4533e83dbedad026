"""Draws of the model at one θ, which stand in for its Z at any θ nearby."""

import math

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.fitting.discrete.chains import chains_for
from pymc_z.fitting.discrete.likelihood import AnnealedDraws
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.likelihood import log_terms, over_nodes
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats

_MOST_SWEEPS = 40


class ModelDraws:
    """Independent chains, (count, rows or 1, dim), that start on the data and follow θ."""

    def __init__(self, optimiser: Optimiser) -> None:
        problem, rng = optimiser.problem, optimiser.rng
        self._problem, self._noise, self._rng = problem, optimiser.noise, rng
        self.chains = chains_for(problem, 5, memory=2)
        total = max(min(max(30 * problem.n, 8192), 2**21 // problem.dim), 2048)
        if problem.parameters.by_row:
            self._rows = np.tile(np.arange(problem.n), (max(total // problem.n, 8), 1))
        else:
            self._rows = rng.integers(problem.n, size=(total, 1))
        self._u, self._memory, self._burnt_in = problem.u[self._rows], 0.0, False

    def _energies(self, theta: Floats) -> Floats:
        points, values = self._u.reshape(self._rows.size, -1), self._problem.parameters.at(theta)
        return self._problem.energies(values, points, self._rows.ravel()).reshape(self._rows.shape)

    def objective(self, theta: Floats) -> Objective:
        """Move the chains until they forget where they were, and weigh Z against that at ``theta``."""
        if not self._burnt_in:  # chains that share a start, or have not moved, would seem to forget it
            for _ in range(_MOST_SWEEPS):
                if self._sweep(theta) > 0.5 and self._sweep(theta) > 0.5:
                    break
            self._burnt_in = True
        before = self._features(theta)
        for sweep in range(_MOST_SWEEPS):
            self._sweep(theta)
            self._memory = float(np.abs(np.mean(before * self._features(theta), axis=(0, 1))).max())
            if self._memory < thresholds.CHAIN_MEMORY and sweep >= 3:
                break
        energies = np.nan_to_num(self._energies(theta), nan=-np.inf, posinf=-np.inf)
        self._log_weights = energies - math.log(len(self._u))
        return over_nodes(self._problem, self._u, self._log_weights, True)

    def _sweep(self, theta: Floats) -> float:
        """Returns the acceptance rate."""
        values, rows = self._problem.parameters.at(theta), self._rows.ravel()
        u = self.chains.jumped(values, self._u.reshape(rows.size, -1), rows, self._noise, self._rng)
        for _ in range(2):
            u = self.chains.moved(values, u, rows, 2, self._rng, adapt=True)
        self._u = u.reshape(self._u.shape)
        return self.chains.acceptance

    def _features(self, theta: Floats) -> Floats:
        features = np.nan_to_num(np.dstack([self._u, self._energies(theta)]), posinf=0, neginf=0)
        features -= features.mean(axis=0)
        return features / (features.std(axis=(0, 1)) + 1e-300)

    def effective_share(self, theta: Floats) -> float:
        """What the draws are worth at another θ, as a share of their number."""
        terms = log_terms(self._log_weights, self._energies(theta))
        return float(np.mean(np.exp(2 * log_sum(terms, axis=0) - log_sum(2 * terms, axis=0)))) / len(terms)

    @property
    def problems(self) -> list[Problem]:
        if self.chains.problems or self._memory < thresholds.CHAIN_MEMORY:
            return self.chains.problems
        cause = (
            "Chains on the fitted energy mix too slowly to give its Z, so the fit and its errors may be off."
        )
        remedy = "Standardise or decorrelate the data's columns, or use 'score_matching' or 'nce'."
        remedy = "Use 'pseudolikelihood'." if self._problem.support.step else remedy
        return [Problem("not_mixed", cause, remedy, self._memory, thresholds.CHAIN_MEMORY)]


def draws_for(optimiser: Optimiser) -> ModelDraws | AnnealedDraws:
    if isinstance(problem := optimiser.problem, DiscreteProblem) and not problem.parameters.by_row:
        return AnnealedDraws(problem, optimiser.rng)
    return ModelDraws(optimiser)
