"""Run each method on a discrete energy."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_z.errors import InputError
from pymc_z.fitting import maximum_likelihood, methods
from pymc_z.fitting.contrastive import Persistent, Restarted
from pymc_z.fitting.discrete import existence
from pymc_z.fitting.discrete.chains import GibbsChains
from pymc_z.fitting.discrete.conditional import conditional, log_score, ratio_score, read_blocks
from pymc_z.fitting.discrete.likelihood import AnnealedDraws, exact_likelihood
from pymc_z.fitting.discrete.persistent import PersistentSweeps
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.estimators import Outcome
from pymc_z.fitting.maximum_likelihood import Draws, ModelDraws
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.sandwich import MOST_PARAMETERS
from pymc_z.fitting.starts import first_theta, theta_of
from pymc_z.montecarlo import optimisers
from pymc_z.montecarlo.discrete.structures import RbmStructure
from pymc_z.runtime.arrays import Flags, Floats

_FEW_ROWS, _LARGE_DATA = 30, 50_000
_NUMBERS_IN_A_BATCH = 2**19


class _WithSimulatedSpread(Objective):
    """A few rows say little of the gradient's spread, so it is taken over ``draws`` of the fitted model.

    So is the curvature of a ``bounded`` loss, which can give up on a row, and then knows too little of it.
    """

    def __init__(self, objective: Objective, theta: Floats, draws: Floats, bounded: bool) -> None:
        super().__init__(objective.problem)
        assert isinstance(objective.problem, DiscreteProblem)
        self._simulated, self.smooth = copy.copy(objective), objective.smooth
        self._simulated.problem = objective.problem.with_rows(draws)
        self._curved = self._simulated if bounded else objective
        self._shift = objective.total(theta)[1] - self._curved.total(theta)[1] if bounded else 0.0

    def total(self, theta: Floats) -> tuple[float, Floats]:
        value, gradient = self._curved.total(theta)
        return value, gradient + self._shift

    def gradient_covariance(self, theta: Floats, axes: Floats) -> Floats:
        return self._simulated.gradient_covariance(theta, axes)


@dataclass
class DiscreteEstimators:
    problem: DiscreteProblem
    optimiser: Optimiser

    def __post_init__(self) -> None:
        self.rng, self.is_rbm = self.optimiser.rng, isinstance(self.problem.structure, RbmStructure)
        most = max(_NUMBERS_IN_A_BATCH // self.problem.dim, 16)
        self.optimiser.batch_size = self.optimiser.batch_size or min(self.optimiser.batch, most)
        if self.is_rbm and not self.optimiser.small:
            # The more weights move at once, the sooner the chains fall behind and leave spurious modes.
            rate = 0.01 * min(1000 / self.problem.parameters.shared_size, 1) ** 0.4
            self.optimiser.learning_rate = self.optimiser.learning_rate or rate

    def run(self, method: methods.Method, initvals: Any) -> Outcome:
        problem, start = self.problem, self._start(initvals)
        theta, exact = start, exact_likelihood(problem)
        by_conditionals = isinstance(method, methods.Pseudolikelihood | methods.RatioMatching)
        if (
            not self.is_rbm
            and not isinstance(method, methods.Pseudolikelihood)
            and not (initvals and not by_conditionals)
        ):
            theta = self._rough_fit(start)
        match method:
            case methods.Pseudolikelihood(blocks=blocks):
                outcome = self._minimised(
                    conditional(problem, log_score, read_blocks(problem, blocks)), theta
                )
            case methods.RatioMatching():
                outcome = self._minimised(conditional(problem, ratio_score), theta)
            case methods.CD(k=k):
                restarted = Restarted(problem, GibbsChains(problem), k, self.rng)
                outcome = Outcome(
                    lambda: restarted,
                    *self.optimiser.by_adam(restarted.minibatch, theta, falls=False),
                    [],
                    "adam",
                )
            case methods.PCD():
                outcome = self._persistent(method, theta, exact)
            case _ if exact:
                outcome = Outcome(lambda: exact, *self.optimiser.by_scipy(exact, theta))
            case _:
                outcome = self._by_monte_carlo(theta)
        direct = by_conditionals or (isinstance(method, methods.MLE) and exact is not None)
        outcome.lost = self._runaways(outcome, start, direct, isinstance(method, methods.CD))
        outcome.problems[:0] = existence.problems_of(problem, outcome.lost)
        outcome.problems += problem.cut_off(outcome.theta, self.rng)
        if isinstance(method, methods.MLE) and problem.parameters.posterior_of is not None:
            return outcome  # it centres a posterior, which needs no sandwich
        return self._with_honest_spread(outcome, isinstance(method, methods.RatioMatching))

    def _start(self, initvals: Any) -> Floats:
        problem, structure = self.problem, self.problem.structure
        if not structure:
            return first_theta(problem, initvals, self.optimiser.linear, self.rng)
        theta = problem.space.initial if initvals is None else theta_of(problem, initvals)
        if not isinstance(structure, RbmStructure):
            return (
                theta
                if self.optimiser.linear or initvals
                else theta + 0.1 * self.rng.standard_normal(theta.size)
            )
        W = structure.parts(problem.flat(problem.parameters.at(theta)))[0]
        # Hidden units that start alike get the same gradients for ever, and one with no weights gets none.
        if W.any(axis=0).all() and np.unique(self.rng.random(len(W)) @ W).size == W.shape[1]:
            return theta
        return theta + min(0.5 / np.sqrt(structure.visible), 0.1) * self.rng.standard_normal(theta.size)

    def _rough_fit(self, theta: Floats) -> Floats:
        """By pseudolikelihood, with a ridge worth a tenth of a row, so that there always is a minimum."""
        loss, axes = conditional(self.problem, log_score), self.optimiser.axes(theta, 0, 0.0)

        def ridged(z: Floats) -> tuple[float, Floats]:
            value, gradient = loss(theta + axes @ z)
            pull = 0.1 / self.problem.n / max(self.problem.dim / z.size, 1) * z
            return value + float(pull @ z) / 2, axes.T @ gradient + pull

        size = axes.shape[1]
        return (
            theta
            + axes @ optimisers.lbfgs(ridged, np.zeros(size), optimisers.Diagonal(np.ones(size)), 100, [])[0]
        )

    def _minimised(self, objective: Any, theta: Floats) -> Outcome:
        optimiser = self.optimiser
        dear = not optimiser.dense and (self.is_rbm or self.problem.n > _LARGE_DATA)
        if dear if optimiser.choice == "auto" else optimiser.choice == "adam":
            return Outcome(
                lambda: objective, *optimiser.by_adam(objective.minibatch, theta, falls=True), [], "adam"
            )
        return Outcome(lambda: objective, *optimiser.by_scipy(objective, theta))

    def _draws(self) -> Draws:
        problem = self.problem
        if problem.parameters.by_row:
            return ModelDraws(problem, GibbsChains(problem), None, self.rng)
        return AnnealedDraws(problem, self.rng)

    def _by_monte_carlo(self, theta: Floats) -> Outcome:
        if theta.size > (0 if self.is_rbm and not self.optimiser.small else MOST_PARAMETERS):
            raise InputError(
                f"'mle' cannot enumerate this model, and its {theta.size:,} parameters are too many to fit "
                "from one set of draws at a time. Use 'pcd', which tends to the same estimate."
            )
        found = maximum_likelihood.by_monte_carlo(self._draws(), theta, self.optimiser)
        return Outcome(lambda: found[0], *found[1:])

    def _persistent(self, method: methods.PCD, theta: Floats, exact: Objective | None) -> Outcome:
        problem, batch, problems = self.problem, self.optimiser.batch, []
        size = method.buffer_size or batch
        persistent = (
            PersistentSweeps(problem, method.k, batch, size, self.rng)
            if problem.structure
            else Persistent(problem, GibbsChains(problem), method.k, size, None, self.rng)
        )
        theta, settled = self.optimiser.by_adam(persistent.minibatch, theta, falls=False)

        def likelihood() -> Objective:
            draws = self._draws()
            objective = draws.objective(theta)
            problems.extend(draws.problems)
            return objective

        return Outcome((lambda: exact) if exact else likelihood, theta, settled, problems, "adam")

    def _runaways(self, outcome: Outcome, start: Floats, direct: bool, local: bool) -> Flags:
        """Where the method's own loss is random, the pseudolikelihood stands in for it."""
        problem = self.problem
        if self.is_rbm:
            return existence.unbounded_biases(problem, outcome.theta)
        if not self.optimiser.linear:
            return np.zeros(start.size, bool)
        axes, start = self.optimiser.axes(start, 0, 0.0), problem.space.initial
        if direct and outcome.optimizer == "scipy":
            return existence.runaways(outcome.objective(), start, axes, outcome.theta)
        if not (direct or local or problem.parameters.by_row):
            axes = existence.flat_for_the_rows(problem, start, axes)
        return existence.runaways(conditional(problem, log_score), start, axes)

    def _with_honest_spread(self, outcome: Outcome, bounded: bool) -> Outcome:
        problem = self.problem
        if problem.n >= _FEW_ROWS or outcome.lost is None or outcome.lost.any():
            return outcome
        if problem.parameters.by_row:
            outcome.problems.append(
                f"The errors rest on the spread of {problem.n} rows, which is too few. With parameters that "
                f"vary by row they need {_FEW_ROWS}."
            )
            return outcome
        draws = AnnealedDraws(problem, self.rng)

        def objective() -> Objective:
            rows = draws.rows(outcome.theta)
            doubt = (
                "The errors rest on draws of the fitted model, which could not be trusted. Give more rows."
            )
            outcome.problems.extend([doubt] if draws.problems else [])
            return _WithSimulatedSpread(outcome.objective(), outcome.theta, rows, bounded)

        return replace(outcome, objective=objective)
