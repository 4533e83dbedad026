"""The one driver of weighted particles: plan, run to the target, check, and refine while that is in doubt.

An `Estimator` supplies the reference and the kernel. The budget, the retries, the checks and, through its
`BlockRunner`, progress, executors, checkpoints and Ctrl-C are the driver's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.checks import WeightedRun, judged
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.diagnostics.weights import tail_is_heavy
from pymc_z.errors import SamplingError
from pymc_z.evidence.block_runner import KEPT, BlockRunner, Run
from pymc_z.evidence.estimate import Estimate
from pymc_z.montecarlo.missed_mass import RESOLUTION, Sampler
from pymc_z.montecarlo.weights import effective_size, log_mean, standard_error
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

TARGET_SE, MAX_EVALUATIONS = 0.02, 100_000_000
_MOST_PARTICLES, _MOST_RUNS = 2**24, 5
_CURABLE = {"low_ess", "heavy_tail", "imprecise", "disagreement", "missed_mass"}
OWN_REFERENCE = "Give a reference that is wider than the density everywhere, or leave reference= out."


@dataclass(frozen=True)
class Effort:
    """If ``generous``, a cheap model's final run goes past ``target_se``."""

    target_se: float
    max_evaluations: int
    runner: BlockRunner = field(default_factory=BlockRunner)
    generous: bool = False

    def within(self, evaluations: float) -> "Effort":
        return replace(self, max_evaluations=int(evaluations))

    def aiming_at(self, target_se: float) -> "Effort":
        return replace(self, target_se=target_se)


@dataclass(frozen=True, eq=False)
class Plan:
    """The fixed settings of a final run, whose blocks are calls of ``sampler.forward``.

    ``spent`` is the evaluations that planning took, and ``pilots`` the log weights of its trial runs.
    ``expected`` are log weights like those to come, which size the run between ``fewest`` and ``most``.
    Pilots that are ``rough`` may all come out low. The first ``kept`` particles stay.
    """

    sampler: Sampler
    dim: int
    fewest: int
    spent: float = 0.0
    pilots: list[Floats] = field(default_factory=list)
    expected: Floats | None = None
    most: int = _MOST_PARTICLES
    kept: int = KEPT
    rough: bool = False


class Estimator(ABC):
    """A way to draw particles whose mean weight is Z. An instance serves one call of `drive`."""

    method: str
    remedy: str
    rng: np.random.Generator

    @abstractmethod
    def plan(self, effort: Effort) -> Plan: ...

    @abstractmethod
    def missed_share(self, run: Run) -> float:
        """The share of Z that lies where ``run`` never went, by draws that owe nothing to it."""

    def midway(self, run: Run) -> Iterable[Floats]:
        """The log weights at any earlier points of the path, where Z is wanted to the same precision."""
        return ()

    def complete(self, run: Run, estimate: Estimate) -> None:  # noqa: B027
        """Add the estimator's own problems, notes and groups."""

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """A better plan after a doubtful run, if there is one within ``effort``."""
        return None


def drive(estimator: Estimator, effort: Effort) -> Estimate:
    plan, earlier, target_se = estimator.plan(effort), list[Floats](), effort.target_se
    for attempt in range(1, _MOST_RUNS + 1):
        effort, earlier = effort.within(effort.max_evaluations - plan.spent), earlier + plan.pilots
        run = _final_run(estimator, plan, effort)
        effort = effort.within(effort.max_evaluations - run.size * plan.sampler.evaluations)
        progress.stage("Checking the result")
        # Unasked, it claims no more precision than the search for missed mass can vouch for.
        missed = max(estimator.missed_share(run), RESOLUTION * effort.generous)
        replicate = earlier[-1] if earlier and not plan.rough else None
        weighted = WeightedRun(run.log_weights, earlier, replicate, missed, target_se, estimator.remedy)
        estimate = _estimate(run, weighted)
        estimator.complete(run, estimate)
        again = attempt < _MOST_RUNS and _is_doubtful(weighted, estimator.midway(run), estimate)
        if not again or (better := estimator.refine(run, estimate, effort)) is None:
            break
        plan, earlier = better, [*earlier, run.log_weights]
    return estimate


def run_to_target(
    extend_to: Callable[[Any], Any], expected: Any, fewest: Any, most: Any, slack: float = 1.0
) -> None:
    """Size a run and extend it or, given arrays, each of many runs. All are numbers of particles.

    ``extend_to`` runs to a size, and returns the size that the target needs by the weights so far;
    ``expected`` is that by the pilots. One heavy weight can inflate a need, so a run grows by bounded steps.
    """
    wanted = np.minimum(np.maximum(1.2 * expected, fewest), most).astype(int)
    while (short := ((needed := extend_to(wanted)) > slack * wanted) & (wanted + 1 <= most)).any():
        wanted = np.where(short, np.minimum(1.2 * needed, np.minimum(8 * wanted, most)), wanted).astype(int)


def _final_run(estimator: Estimator, plan: Plan, effort: Effort) -> Run:
    run = effort.runner.begin(plan.sampler, plan.dim, estimator.rng, estimator.method, plan.kept)

    def needed(log_weights: Floats) -> float:
        return log_weights.size * min(standard_error(log_weights) / effort.target_se, 1e4) ** 2

    def extend_to(wanted: int) -> float:
        run.extend_to(int(wanted))
        return max(map(needed, [*estimator.midway(run), run.log_weights]))

    most = int(np.clip(effort.max_evaluations // plan.sampler.evaluations, 64, plan.most))
    expected = 0 if plan.expected is None else min(needed(plan.expected), 4 * plan.fewest / 1.2)
    run_to_target(extend_to, expected, plan.fewest, most)
    if not np.isfinite(run.log_weights).any():
        raise SamplingError(f"None of {run.size:,} weighted draws has any density. {estimator.remedy}")
    return run


def _estimate(run: Run, weighted: WeightedRun) -> Estimate:
    finding, x, log_weights = judged(weighted), run.x, weighted.log_weights
    return Estimate(
        run.method,
        log_mean(log_weights),
        finding.se_parts,
        finding.problems,
        ess=effective_size(log_weights),
        pareto_k=weighted.pareto_k,
        x=x if np.isfinite(log_weights[: len(x)]).any() else None,
        log_weights=log_weights,
    )


def _is_doubtful(run: WeightedRun, midway: Iterable[Floats], estimate: Estimate) -> bool:
    """Whether the final run has shown what the pilots were too small to show."""
    return (
        any(problem.code in _CURABLE for problem in estimate.problems)
        or run.missed >= max(run.target_se / 2, 2 * RESOLUTION)
        or tail_is_heavy(run.log_weights, run.pareto_k, thresholds.DOUBTFUL_TAIL)
        or any(tail_is_heavy(weights, pareto_k(weights), thresholds.DOUBTFUL_TAIL) for weights in midway)
    )


def interrupted(runner: BlockRunner) -> Estimate | None:
    """From the blocks that had ended. A block's time does not depend on its weights, so they are unbiased."""
    runs = [run for run in runner.runs if run.size > 1 and np.isfinite(run.log_weights).any()]
    if not runs:
        return None
    run, weights = runs[-1], runs[-1].log_weights  # any before it was found wanting
    cause = (
        f"The run was interrupted: this is the estimate from the {run.size:,} particles that had finished, "
        "and it has not been checked."
    )
    remedy = (
        "Repeat the call to resume it." if runner.checkpoint else "With checkpoint= a run can be resumed."
    )
    found = log_mean(weights), SeParts(sampling=standard_error(weights))
    problems = [Problem("interrupted", cause, remedy)]
    return Estimate(run.method, *found, problems, ess=effective_size(weights), log_weights=weights)
