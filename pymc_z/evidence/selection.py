"""Choose the cheapest way to an integral that passes its checks."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.limits import CURABLE
from pymc_z.evidence import flow_reference
from pymc_z.evidence.ais import Annealing
from pymc_z.evidence.driver import Effort, drive
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exact.quadrature import by_quadrature
from pymc_z.evidence.exploration import explore
from pymc_z.evidence.importance import FromFlow
from pymc_z.evidence.smc import Resampling
from pymc_z.flows.options import Flow
from pymc_z.montecarlo import pilot
from pymc_z.montecarlo.integrand import Integrand
from pymc_z.montecarlo.mode_search.search import ModeSearch
from pymc_z.montecarlo.quadrature.adaptive import can_integrate
from pymc_z.montecarlo.smc.fitting import MOST_DIMENSIONS
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import OnDevice

_TRIAL_EVALUATIONS, _FEW_COMPONENTS = 400_000, 7
_EASY_VARIANCE = 0.5  # of the log weights, on the short path that those evaluations buy


def best_estimate(integrand: Integrand, effort: Effort, rng: np.random.Generator) -> Estimate:
    """Quadrature where it reaches and converges, and weighted particles elsewhere."""
    found = explore(integrand, rng)
    spare = limits.left(integrand.target.density.cost) / 2  # the rest is for particles, should it fail
    is_too_dear = integrand.target.is_opaque and integrand.target.dim > 1
    if can_integrate(integrand.target, spare) and not is_too_dear:
        estimate = by_quadrature(integrand, rng, found, spare)
        if not estimate.problems and estimate.se <= effort.target_se:
            return estimate
    return cheapest(integrand, effort, rng, found)


def cheapest(
    integrand: Integrand,
    effort: Effort,
    rng: np.random.Generator,
    found: ModeSearch,
    draws: Floats | None = None,
) -> Estimate:
    """Annealing where a short path is enough, and otherwise islands that resample."""
    return first_sound(_estimates(integrand, effort, rng, found, draws))


def _estimates(
    integrand: Integrand, effort: Effort, rng: np.random.Generator, found: ModeSearch, draws: Floats | None
) -> Iterator[Estimate]:
    target, annealed = integrand.target, None
    can_resample = target.dim <= MOST_DIMENSIONS and not isinstance(target.density, OnDevice)
    if can_resample and target.is_opaque:
        reason = "it makes the fewest calls of a likelihood with no gradient"
    elif can_resample and found.crowded:
        reason = "the density has more modes than a mixture can list"
    else:
        trial = _TRIAL_EVALUATIONS * (1 + int(target.discrete.sum())) if can_resample else math.inf
        pilots = pilot.run_pilots(target, found, None, int(min(trial, effort.max_evaluations)), rng)
        reason, notes = "annealing would need a long path", []
        if (choice := flow_reference.Choice(pilots, effort.target_se)).is_worth_training():
            trainer = flow_reference.from_pilots(Flow(), pilots, found, effort.target_se, rng)
            if choice.is_worth_using(trainer):
                yield drive(FromFlow(integrand, found, rng, trainer, pilots), effort)
            notes = ["A flow was trained, and set aside for annealing."]
        if _is_easy(integrand, pilots) or effort.left(pilots.annealer.cost) < 4 * trial:
            annealed = drive(annealing := Annealing(integrand, found, rng, pilots, draws), effort)
            yield replace(annealed, notes=annealed.notes + notes)
            if not can_resample or any(problem.code not in CURABLE for problem in annealed.problems):
                return
            reason, found = "annealing failed a check", annealing.found
    estimate = drive(resampling := Resampling(integrand, found, rng), effort)
    if annealed:
        gap, se = annealed.log_z - estimate.log_z, math.hypot(annealed.se_parts["sampling"], estimate.se)
        cause = f"Annealing put log Z higher by {gap:.2g}, so the islands missed part of the density."
        estimate.problems += of_gap(gap, se, cause, resampling.remedy)
    yield replace(estimate, notes=[f"Sequential Monte Carlo was chosen, as {reason}.", *estimate.notes])


def _is_easy(integrand: Integrand, pilots: pilot.Pilots) -> bool:
    """Logits bend a ridge under uniform priors, and only the islands' reference can undo that."""
    is_bent = integrand.uniform.any() and len(pilots.annealer.metric.components) > _FEW_COMPONENTS
    return pilot.log_weight_variance(pilots.rounds[-1]) < _EASY_VARIANCE and not (pilots.missing or is_bent)


def first_sound(estimates: Iterator[Estimate]) -> Estimate:
    """The first that passes its checks or, if none does before a limit is reached, the most precise."""
    found: list[Estimate] = []
    try:
        for estimate in estimates:
            if not estimate.problems:
                return estimate
            found.append(estimate)
    except limits.LimitReached as reached:
        if not found or reached.limit == limits.INTERRUPT:
            raise
    return min(found, key=lambda estimate: estimate.se)
