"""Maximum likelihood: with Z by quadrature in one or two dimensions, and by Monte Carlo beyond."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from pymc_z.fitting.chains import Mover
from pymc_z.fitting.far_mass import beyond_nodes
from pymc_z.fitting.likelihood import RowNodes, SharedNodes, log_terms
from pymc_z.fitting.noise import Noise
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo import optimisers
from pymc_z.montecarlo.quadrature import grids
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_SPACINGS = {1: 0.02, 2: 0.08}
_MOST_NODES, _MOST_CASES = 2**20, 2**26
_TOLERANCE, _WORST_GAP = 1e-9, 1e-4
_MOST_ROUNDS, _MOST_SWEEPS = 60, 40


def over_nodes(problem: FitProblem, nodes: Floats, log_weights: Floats, random: bool) -> Objective:
    """``nodes`` is (count, rows or 1, dim)."""
    if not problem.parameters.by_row:
        return SharedNodes(problem, nodes[:, 0], log_weights[:, 0], random=random)
    shape = len(nodes), problem.n
    nodes, log_weights = np.broadcast_to(nodes, (*shape, problem.dim)), np.broadcast_to(log_weights, shape)
    return RowNodes(
        problem, len(nodes), lambda rows, _: (nodes[:, rows], log_weights[:, rows]), np.random.default_rng(0)
    )


@dataclass(frozen=True)
class Grid:
    """The nodes reach only as far as they must: a trial θ with no finite Z would overflow on far ones."""

    problem: FitProblem
    spacing: float
    level: int = 0

    @staticmethod
    def first(problem: FitProblem) -> "Grid | None":
        return Grid(problem, _SPACINGS[problem.dim]) if problem.dim in _SPACINGS else None

    def _axes(self) -> list[tuple[Floats, Floats]]:
        if self.problem.support.periodic:
            return [grids.circle_axis(self.spacing)] * self.problem.dim
        reaches = grids.REACHES[self.level] * self.problem.extent
        return [
            grids.line_axis(*line, self.spacing)
            for line in zip(*self.problem.centre_and_spread, reaches, strict=True)
        ]

    def objective(self) -> Any:
        nodes, log_weights = grids.product(self._axes())
        return over_nodes(self.problem, nodes[:, None], log_weights[:, None], False)

    @property
    def _affordable(self) -> bool:
        count = math.prod(len(points) for points, _ in self._axes())
        rows = self.problem.n if self.problem.parameters.by_row else 1
        return count <= _MOST_NODES and count * rows <= _MOST_CASES and self.level < len(grids.REACHES) - 1

    def improved(self, theta: Floats, tolerance: float = _TOLERANCE) -> tuple["Grid | None", float]:
        """A finer or a wider grid, if one is needed and can be had, and how far this one's log Z is off."""
        loss = self.objective().total(theta)[0]
        others = replace(self, spacing=self.spacing / 2), replace(self, level=self.level + 1)
        gaps = np.nan_to_num([abs(other.objective().total(theta)[0] - loss) for other in others], nan=np.inf)
        better = others[int(np.argmax(gaps))]
        if gaps.max() > tolerance and better._affordable:
            return better, float(gaps.max())
        return None, max(float(gaps.max()), beyond_nodes(self.problem, theta, *grids.product(self._axes())))


def quadrature_problems(gap: float) -> list[str]:
    if gap < _WORST_GAP:
        return []
    return [
        f"The quadrature for Z did not converge: other nodes change log Z by {gap:.2g}. The energy may "
        "have no finite Z, mass far from the data, or a peak too narrow for the nodes. Confine it, or use "
        "'pcd' or 'nce'."
    ]


def by_quadrature(
    grid: Grid, theta: Floats, optimiser: Optimiser
) -> tuple[Objective, Floats, bool, list[str]]:
    """The grid is checked after each run of the optimiser, and all runs share one budget of steps."""
    objective = grid.objective()
    for _ in range(_MOST_ROUNDS):
        start, (theta, settled) = theta, optimiser.by_scipy(objective, theta, rounds=1)
        better, gap = grid.improved(theta, _TOLERANCE if optimiser.dense else _WORST_GAP / 2)
        if optimiser.scipy_steps_left <= 0 or (settled and better is None):
            break
        if better is not None:
            grid, objective = better, better.objective()
            # A fit can slip between coarse nodes, and is then a worse start than the one before.
            theta = theta if objective(theta)[0] < objective(start)[0] else start
    return objective, theta, settled, quadrature_problems(gap)


class Draws(Protocol):
    """Draws of the model at the θ last given to ``objective``, which weighs Z by them."""

    @property
    def problems(self) -> list[str]: ...

    def objective(self, theta: Floats) -> Objective: ...

    def effective_share(self, theta: Floats) -> float: ...


class ModelDraws:
    """Independent chains, (count, rows or 1, dim), that start on the data and follow θ."""

    def __init__(
        self, problem: FitProblem, chains: Mover, noise: Noise | None, rng: np.random.Generator
    ) -> None:
        self._problem, self._noise, self._rng, self.chains = problem, noise, rng, chains
        total = max(min(max(30 * problem.n, 8192), 2**21 // problem.dim), 2048)
        if problem.parameters.by_row:
            self._rows = np.tile(np.arange(problem.n), (max(total // problem.n, 8), 1))
        else:
            self._rows = rng.integers(problem.n, size=(total, 1))
        self._u, self._mixed, self._burnt_in = problem.u[self._rows], True, False

    def _energies(self, theta: Floats) -> Floats:
        points = self._u.reshape(self._rows.size, -1)
        return self._problem.energies(self._problem.parameters.at(theta), points, self._rows.ravel()).reshape(
            self._rows.shape
        )

    def objective(self, theta: Floats) -> Objective:
        """Move the chains until they forget where they were, and weigh Z against that at ``theta``."""
        if (
            not self._burnt_in
        ):  # chains that share a start, or have not moved, would seem to have forgotten it
            for _ in range(_MOST_SWEEPS):
                if self._sweep(theta) > 0.5 and self._sweep(theta) > 0.5:
                    break
            self._burnt_in = True
        before = self._features(theta)
        for sweep in range(_MOST_SWEEPS):
            self._sweep(theta)
            self._mixed = bool(np.abs(np.mean(before * self._features(theta), axis=(0, 1))).max() < 0.1)
            if self._mixed and sweep >= 3:
                break
        self._log_weights = np.nan_to_num(self._energies(theta), nan=-np.inf, posinf=-np.inf) - math.log(
            len(self._u)
        )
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
    def problems(self) -> list[str]:
        unmixed = (
            "Chains on the fitted energy mix too slowly to give its Z, so the estimate and its errors may be "
            "off. "
        ) + (
            "Use 'pseudolikelihood'."
            if self._problem.support.step
            else "Standardise or decorrelate the data's columns, or use 'score_matching' or 'nce'."
        )
        return self.chains.problems or ([] if self._mixed else [unmixed])


def by_monte_carlo(
    draws: Draws, theta: Floats, optimiser: Optimiser
) -> tuple[Objective, Floats, bool, list[str]]:
    """Geyer's method: climb the likelihood as far as draws at the last θ can be trusted, and draw again."""
    calm, reach = 0, 1.0
    for turn in range(1, min(optimiser.max_steps or _MOST_ROUNDS, _MOST_ROUNDS) + 1):
        progress.stage(f"Monte Carlo likelihood, round {turn}")
        objective = draws.objective(theta)
        best, z = optimisers.lbfgs(
            objective, theta, optimiser.axes(theta, 0, 0.0), 200, optimiser.history, reach
        )
        step, held_back = best - theta, bool(np.any(np.abs(z) >= reach))
        while not (share := draws.effective_share(theta + step)) > 0.4 and np.any(theta + step != theta):
            step, calm = step / 2, -1
        theta, calm = theta + step, calm + 1 if share > 0.9 and not held_back else 0
        reach = 2 * reach if held_back and share > 0.7 else 1.0
        if calm == 2:
            break
    return objective, theta, calm == 2, draws.problems
