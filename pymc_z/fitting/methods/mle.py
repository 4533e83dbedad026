"""Maximum likelihood: with Z by enumeration or quadrature where it can be had, and else by Monte Carlo."""

from dataclasses import dataclass

import numpy as np

from pymc_z.errors import InputError
from pymc_z.fitting import quadrature
from pymc_z.fitting.discrete.likelihood import exact_likelihood
from pymc_z.fitting.errors import MOST_PARAMETERS
from pymc_z.fitting.methods.base import Method, Outcome
from pymc_z.fitting.model_draws import draws_for
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo import optimisers
from pymc_z.montecarlo.quadrature.grids import Grid
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_MOST_ROUNDS = 60


@dataclass(frozen=True, kw_only=True)
class MLE(Method):
    """Maximise the mean of -E(x) - log Z(θ), by quadrature in one or two dimensions and Monte Carlo beyond.

    A discrete energy's Z is enumerated up to 2^16 states, or 20 units of an `Ising` model.

    Examples
    --------
    >>> pz.fit(pz.MLE())
    """

    name = "mle"
    optimizers = ("scipy",)
    needs_z = weighs_modes = True

    def run(self, problem: FitProblem, theta: Floats, optimiser: Optimiser) -> Outcome:
        if exact := exact_likelihood(problem):
            return Outcome(lambda: exact, *optimiser.by_scipy(exact, theta))
        if grid := quadrature.first_grid(problem):
            return _by_quadrature(grid, theta, optimiser)
        many = not optimiser.small if problem.has_hidden_units else theta.size > MOST_PARAMETERS
        if many and problem.support.step:
            raise InputError(
                f"'mle' cannot enumerate this model, and its {theta.size:,} parameters are too many to fit "
                "from one set of draws at a time. Use 'pcd', which tends to the same estimate."
            )
        return _by_monte_carlo(theta, optimiser)


def _by_quadrature(grid: Grid, theta: Floats, optimiser: Optimiser) -> Outcome:
    """The grid is checked after each run of the optimiser, and all runs share one budget of steps."""
    problem = optimiser.problem
    objective = quadrature.likelihood(problem, grid)
    for _ in range(_MOST_ROUNDS):
        start, (theta, settled) = theta, optimiser.by_scipy(objective, theta, rounds=1)
        better, gap = quadrature.improved(problem, grid, theta, fine=optimiser.dense)
        if optimiser.scipy_steps_left <= 0 or (settled and better is None):
            break
        if better is not None:
            grid, objective = better, quadrature.likelihood(problem, better)
            # A fit can slip between coarse nodes, and is then a worse start than the one before.
            theta = theta if objective(theta)[0] < objective(start)[0] else start
    return Outcome(lambda: objective, theta, settled, quadrature.of_gap(gap))


def _by_monte_carlo(theta: Floats, optimiser: Optimiser) -> Outcome:
    """Geyer's method: climb the likelihood as far as draws at the last θ can be trusted, and draw again."""
    draws, calm, reach = draws_for(optimiser), 0, 1.0
    for turn in range(1, min(optimiser.max_steps or _MOST_ROUNDS, _MOST_ROUNDS) + 1):
        progress.stage(f"Monte Carlo likelihood, round {turn}")
        objective = draws.objective(theta)
        axes = optimiser.axes(theta, 0, 0.0)
        best, z = optimisers.lbfgs(objective, theta, axes, 200, optimiser.history, reach)
        step, held_back = best - theta, bool(np.any(np.abs(z) >= reach))
        while not (share := draws.effective_share(theta + step)) > 0.4 and np.any(theta + step != theta):
            step, calm = step / 2, -1
        theta, calm = theta + step, calm + 1 if share > 0.9 and not held_back else 0
        optimiser.reach(theta)
        reach = 2 * reach if held_back and share > 0.7 else 1.0
        if calm == 2:
            break
    return Outcome(lambda: objective, theta, calm == 2, draws.problems, simulated=True)
