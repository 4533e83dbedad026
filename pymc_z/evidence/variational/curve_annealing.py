"""The estimator of the rate–distortion curve: one run, held to its target and checked at every β."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_z.diagnostics.checks import Finding, WeightedRun, judged
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.evidence.block_runner import Run
from pymc_z.evidence.driver import Effort, Estimator, Plan
from pymc_z.evidence.estimate import Estimate
from pymc_z.montecarlo.curve.pilot import plan_curve
from pymc_z.montecarlo.curve.run import Family
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.missed_mass import missed_share
from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.pilot import FEWEST_PARTICLES
from pymc_z.runtime.arrays import Floats

_MOST_READINGS = 2**23


class Search(NamedTuple):
    integrand: Integrand
    found: ModeSearch


def at_beta(beta: float, problems: Iterable[Problem]) -> list[Problem]:
    return [problem.within(f"At β = {beta:.3g}:") for problem in problems]


@dataclass(eq=False)
class CurveAnnealing(Estimator):
    """``searches`` are at the first of the ``marks``, at the last, and at 1 if it lies between.

    A run leaves its ``readings``, as `CurveRun.forward` gives them, and its ``findings`` at each mark.
    """

    family: Family
    marks: Floats
    searches: dict[float, Search]
    rng: np.random.Generator
    refined: bool = False
    findings: list[Finding] = field(default_factory=list)
    method = "ais"
    remedy = (
        "Raise max_evaluations, keep betas= to a narrower range, or make the model easier, by tightening "
        "vague priors, summing out discrete variables or ordering the components of a mixture."
    )

    def plan(self, effort: Effort) -> Plan:
        found, self._target_se = self.searches[self.marks[0]].found, effort.target_se
        budget = effort.left(self.searches[self.marks[0]].integrand.target.density.cost)
        self._path, spent = plan_curve(self.family, found, self.marks, budget, self.rng)
        return self._plan(spent)

    def _plan(self, spent: int) -> Plan:
        most = max(_MOST_READINGS // self.marks.size, 4096)
        return Plan(self._path, 2 * self.marks.size, FEWEST_PARTICLES, spent, most=most, kept=most)

    def midway(self, run: Run) -> Iterable[Floats]:
        return run.x.T[0, :-1]

    def missed_share(self, run: Run) -> float:
        """A mode that the run passed by is narrow and tall, so its share is greatest at the end."""
        return missed_share(self._path, self.searches[self.marks[-1]].found, run.log_weights, self.rng)

    def complete(self, run: Run, estimate: Estimate) -> None:
        """Each check reports the first β at which it fails, as the later ones inherit that β's particles."""
        readings, found = run.x, self.searches[self.marks[0]].found
        missed = missed_share(self._path.opening, found, readings[:, 0, 0], self.rng)
        self.readings = readings
        self.findings = [
            judged(WeightedRun(log_weights, [], None, 0.0 if mark else missed, self._target_se, self.remedy))
            for mark, log_weights in enumerate(self.midway(run))
        ] + [Finding(estimate.problems, estimate.se_parts)]
        firsts: dict[str, Problem] = {}
        for beta, finding in zip(self.marks, self.findings, strict=True):
            for problem in at_beta(beta, finding.problems):
                firsts.setdefault(problem.code, problem)
        estimate.problems = list(firsts.values())

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """Once: a path three times as long, which cannot help at the first β."""
        longer = self._path.refined(3)
        affordable = effort.left(longer.cost) > FEWEST_PARTICLES * longer.evaluations
        if self.refined or self.findings[0].problems or not affordable:
            return None
        self._path, self.refined = longer, True
        return self._plan(0)

    def shared_se(self) -> Floats:
        """At each mark, what the checks add to its error. Missed mass is the more of that at the two ends."""
        missed = {"missed_mass": max(finding.se_parts["missed_mass"] for finding in self.findings)}
        return np.array([SeParts(**{**finding.se_parts, **missed}).shared for finding in self.findings])
