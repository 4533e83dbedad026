"""Run each method: its objective, its defaults, and the optimiser that suits it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pymc_z.fitting import maximum_likelihood, methods, minima, nce, score, smoothness, stalls
from pymc_z.fitting.chains import Chains
from pymc_z.fitting.contrastive import Persistent, Restarted
from pymc_z.fitting.maximum_likelihood import Grid, ModelDraws
from pymc_z.fitting.noise import Noise, chosen_noise, default_noise
from pymc_z.fitting.objective import CaseObjective, Objective
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.runtime.arrays import Flags, Floats
from pymc_z.runtime.locking import cached_property

_LARGE_DATA = 50_000
_MOST_REFITS, _LIKE_WIDTHS = 6, 0.2
_NUMBERS_OF_NOISE = 2**19
_MOST_DIMENSIONS_FOR_A_ROUGH_FIT, _CASES_IN_A_ROUGH_FIT = 100, 2**16


@dataclass
class Outcome:
    """``objective`` builds the one whose sandwich gives the errors, which can be dear."""

    objective: Callable[[], Objective]
    theta: Floats
    settled: bool
    problems: list[str] = field(default_factory=list)
    optimizer: str = "scipy"
    lost: Flags | None = None
    """The parameters that are known to have no estimate."""
    doubts: list[str] = field(default_factory=list)
    """Why this may not be the lowest minimum."""


@dataclass
class Estimators:
    optimiser: Optimiser

    def __post_init__(self) -> None:
        self.problem, self.rng = self.optimiser.problem, self.optimiser.rng

    @cached_property
    def noise(self) -> Noise:
        return default_noise(self.problem, self.rng)

    def run(self, method: methods.Method, first: Floats, *, trusted: bool) -> Outcome:
        """A ``trusted`` start is the user's."""
        needs_z = isinstance(method, methods.MLE | methods.CD | methods.PCD)
        if not needs_z and not isinstance(method, methods.NCE):
            kinks = isinstance(method, methods.DenoisingScoreMatching)
            smoothness.require_smooth(self.problem, first, self.rng, kinks=kinks)
        if self.optimiser.linear:
            rough = self._rough_fit(first) if needs_z else None
            return self._from(method, first if rough is None else rough)
        rough = self._rough_fit(first)
        found = minima.of_continuous(self.optimiser, lambda: self.noise, first, rough, trusted=trusted)
        if found.theta is not None:
            first, rough = found.theta, self._rough_fit(found.theta)
        outcome = self._from(method, first if rough is None else rough)
        outcome.doubts += found.problems
        return outcome

    def _from(self, method: methods.Method, theta: Floats) -> Outcome:
        if not isinstance(method, methods.MLE | methods.CD | methods.PCD | methods.NCE):
            return self._by_scores(method, theta)
        match method:
            case methods.NCE():
                return self._nce(method, theta)
            case methods.CD(k=k):
                restarted = Restarted(self.problem, Chains(self.problem, 1), k, self.rng)
                theta, settled = self.optimiser.by_adam(restarted.minibatch, theta, falls=False)
                return Outcome(lambda: restarted, theta, settled, restarted.chains.problems, "adam")
            case methods.PCD():
                return self._persistent(method, theta)
        if grid := Grid.first(self.problem):
            found = maximum_likelihood.by_quadrature(grid, theta, self.optimiser)
        else:
            draws = self._model_draws()
            found = maximum_likelihood.by_monte_carlo(draws, theta, self.optimiser)
        return Outcome(lambda: found[0], *found[1:])

    def _model_draws(self) -> ModelDraws:
        return ModelDraws(self.problem, Chains(self.problem, 5, memory=2), self.noise, self.rng)

    def _uses_adam(self, random: bool) -> bool:
        """With few parameters, holding the noise fixed and converging exactly is also the quicker way."""
        dear = not self.optimiser.dense and (random or self.problem.n > _LARGE_DATA)
        return dear if self.optimiser.choice == "auto" else self.optimiser.choice == "adam"

    def _replicates(self, most: int, fewest: int) -> int:
        """Draws of noise for each row."""
        return int(np.clip(_NUMBERS_OF_NOISE // (self.problem.n * -(-self.problem.dim // 4)), fewest, most))

    def _by_scores(self, method: methods.Method, theta: Floats) -> Outcome:
        """The widths weigh the prior and set the default σ. Only a fit knows them, so it may be repeated."""
        problem, widths = self.problem, self.problem.centre_and_spread[1]
        blurs = isinstance(method, methods.DenoisingScoreMatching) and method.sigma is None
        for _ in range(_MOST_REFITS):
            objective = self._score_objective(method, widths, thorough=not self._uses_adam(True))
            outcome = self._minimised(objective, theta)
            theta, before, widths = outcome.theta, widths, problem.widths(outcome.theta)
            matters = blurs or problem.parameters.penalty(theta)[1].any()
            changed = np.abs(np.log(widths / before)).max() > _LIKE_WIDTHS
            if not (self.optimiser.dense and outcome.settled and matters and changed):
                break
        outcome.problems += smoothness.walls(problem, theta, self.rng)
        if outcome.optimizer == "scipy":
            return outcome
        return replace(outcome, objective=lambda: self._score_objective(method, before, thorough=True))

    def _score_objective(self, method: methods.Method, widths: Floats, *, thorough: bool) -> CaseObjective:
        """Adam gets fresh noise at every step, so it needs only one draw for each row."""
        match method:
            case methods.SlicedScoreMatching(projections=projections):
                count = self._replicates(16 if thorough and self.problem.dim > 1 else 1, 1)
                return score.Sliced(self.problem, widths, projections or count, self.rng)
            case methods.DenoisingScoreMatching(sigma=sigma):
                levels, count = None if sigma is None else np.ravel(sigma), 64 if thorough else 1
                return score.Denoising(self.problem, widths, levels, self._replicates(count, 1), self.rng)
        return score.Exact(self.problem, widths, self.rng)

    def _minimised(self, objective: CaseObjective, theta: Floats) -> Outcome:
        if not self._uses_adam(objective.random):
            return Outcome(lambda: objective, *self.optimiser.by_scipy(objective, theta))
        theta, settled, doubts = stalls.past_stalls(self.optimiser, objective, theta)
        return Outcome(lambda: objective, theta, settled, [], "adam", doubts=doubts)

    def _rough_fit(self, theta: Floats) -> Floats | None:
        """A start on the data's scale, by NCE, whose loss is tame however poor the energy; or None."""
        problem = self.problem
        if not self.optimiser.dense or problem.dim > _MOST_DIMENSIONS_FOR_A_ROUGH_FIT:
            return None
        if problem.n > _CASES_IN_A_ROUGH_FIT and not problem.parameters.by_row:
            some = problem.x[problem.some_rows(_CASES_IN_A_ROUGH_FIT)]
            problem = FitProblem(
                problem.model, some, posterior_of=problem.parameters.posterior_of, backend=problem.backend
            )
        count = int(np.clip(_CASES_IN_A_ROUGH_FIT // problem.n, 1, 30))
        ranking = nce.Ranking(problem, self.noise, count, self.rng)
        steps = int(np.clip(300 * _CASES_IN_A_ROUGH_FIT // problem.n, 20, 300))
        rough = replace(self.optimiser, history=[], max_steps=steps).by_scipy(ranking, theta)[0]
        return None if nce.too_easy(ranking, rough, 1.0) else rough

    def _nce(self, method: methods.NCE, theta: Floats) -> Outcome:
        noise = self.noise if method.noise is None else chosen_noise(self.problem, method.noise, self.rng)
        ratio = float(method.noise_ratio or self._replicates(100 if self.optimiser.dense else 4, 2))
        objective: nce.Binary | nce.Ranking
        if self.problem.parameters.by_row:
            objective = nce.Ranking(self.problem, noise, ratio, self.rng)
        else:
            objective = nce.Binary(self.problem, noise, ratio, self.rng)
            theta = np.append(theta, np.median(objective.log_ratios(theta)))
        outcome = self._minimised(objective, theta)
        outcome.problems += nce.too_easy(objective, outcome.theta, ratio)
        return outcome

    def _persistent(self, method: methods.PCD, theta: Floats) -> Outcome:
        size = method.buffer_size or 4 * self.optimiser.batch
        persistent = Persistent(self.problem, Chains(self.problem, 4), method.k, size, self.noise, self.rng)
        theta, settled = self.optimiser.by_adam(persistent.minibatch, theta, falls=False)
        problems = persistent.chains.problems

        def likelihood() -> Objective:
            draws = self._model_draws()
            objective = draws.objective(theta)
            problems.extend([] if problems else draws.problems)
            return objective

        return Outcome(likelihood, theta, settled, problems, "adam")
