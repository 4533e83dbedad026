"""log Z of a discrete field by each method, and the choice among them."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_z.evidence.block_runner import Run
from pymc_z.evidence.driver import Effort, Estimator, Plan, drive
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exact.enumeration import is_quick_to_sum, summed
from pymc_z.evidence.field_annealing import FieldAnnealing, FieldImportance, OnField
from pymc_z.evidence.field_islands import STEPS_FOR_PHASES, FieldIslands, evaluations_needed
from pymc_z.montecarlo.discrete import ladder, pilot
from pymc_z.montecarlo.discrete.field import Field, States
from pymc_z.montecarlo.discrete.probing import NotLocalError, by_local_terms
from pymc_z.runtime import so_far

_MOST_NUMBERS_DRAWN = 2**24
_SHARE_FOR_A_CLIMB = 1 / 16  # of the budget; a run takes tens of times its pilot
_SHALLOW_TROUGH, _SLOW_STEPS = 1e-3, 1024
_UNSEEN = 8  # annealing needs several times what a trial shows, as its rare weights are yet to be seen
_WEIGHTED: dict[str, type[OnField]] = {
    "ais": FieldAnnealing,
    "smc": FieldIslands,
    "importance": FieldImportance,
}


def best_estimate(
    field: Field, effort: Effort, rng: np.random.Generator, draws: States | None = None
) -> Estimate:
    return summed(field) if is_quick_to_sum(field) else _of_core(FieldChoice, field, effort, rng, draws)


def weighted(
    method: str, field: Field, effort: Effort, rng: np.random.Generator, draws: States | None = None
) -> Estimate:
    """By ``"ais"``, ``"smc"`` or ``"importance"``."""
    return _of_core(_WEIGHTED[method], field, effort, rng, draws)


def _driven(
    estimator: type[OnField], field: Field, effort: Effort, rng: np.random.Generator, draws: States | None
) -> Estimate:
    """With sweeps by the energy's local terms, unless a state shows that it has others."""
    try:
        return drive(estimator(by_local_terms(field), draws, rng), effort)
    except NotLocalError:
        if record := so_far.current():
            record.best = None
        return drive(estimator(field, draws, rng), effort)


def _of_core(
    estimator: type[OnField], field: Field, effort: Effort, rng: np.random.Generator, draws: States | None
) -> Estimate:
    """On what is left once all but the core has been summed out."""
    core = field.core()
    if core.field.size:
        draws = None if draws is None else draws.reshape(-1, field.size)[:, core.kept]
        estimate = _driven(estimator, core.field, effort, rng, draws)
    else:
        estimate = replace(summed(field), x=np.zeros((2000, 0)), log_weights=np.zeros(2000))
    if peeled := field.size - core.field.size:
        estimate.notes.append(
            f"{peeled:,} of the {field.size:,} units lie outside the graph's 2-core, and were summed out "
            "exactly."
        )
    if estimate.x is not None:
        kept = estimate.x[: max(_MOST_NUMBERS_DRAWN // field.size, 16)]
        estimate.x = core.expand(np.ascontiguousarray(kept.T, np.int16), rng).T
    return estimate


class FieldChoice(OnField):
    """Annealing, unless it would be slow or low at a first-order transition: then islands."""

    def __init__(self, field: Field, draws: States | None, rng: np.random.Generator) -> None:
        super().__init__(field, draws, rng)
        self._annealing, self._islands = FieldAnnealing(field, draws, rng), FieldIslands(field, draws, rng)
        self._has_looked = False
        self._climbed: ladder.Ladder | None = None
        self._choose(self._annealing)

    def _choose(self, estimator: Estimator) -> None:
        self._chosen, self.method, self.remedy = estimator, estimator.method, estimator.remedy

    def plan(self, effort: Effort) -> Plan:
        for pilots in self.trials(effort):
            self._pilots = pilots
            climbed = self._transition(effort) if self._may_have_a_transition() else None
            if climbed and self._favours(climbed, effort):
                self._choose(self._islands)
                return self._islands.plan_from(pilots, climbed, effort)
        return self._annealing.plan_from(self._pilots)

    def _may_have_a_transition(self) -> bool:
        """The climb is not free, so it waits for a sign of phases, or for annealing to prove slow."""
        pilots = self._pilots
        if pilots.steps < STEPS_FOR_PHASES:
            return False
        is_slow = pilots.steps >= _SLOW_STEPS and not pilots.is_settled
        return is_slow or pilot.keep_their_heights(self.field, pilots.walks)

    def _transition(self, effort: Effort) -> ladder.Ladder | None:
        """A ladder across one, if islands can afford to climb it."""
        field, left = self.field, effort.left(self.field.cost)
        if not self._has_looked and field.joint().field is field:
            with suppress(ladder.NoStartError):
                self._climbed = ladder.climb(field, self._pilots.walks, _SHARE_FOR_A_CLIMB * left, self.rng)
        self._has_looked, climbed = True, self._climbed
        if climbed is None or climbed.trough is None or climbed.was_cut_short:
            return None
        return climbed if evaluations_needed(climbed, effort) < left else None

    def _favours(self, climbed: ladder.Ladder, effort: Effort) -> bool:
        """Runs from inside the phases seldom reach the states between, so miss any mass there."""
        pilots = self._pilots
        sweeps = max(pilots.steps_needed, 4 * pilots.steps) * pilot.FEWEST_PARTICLES
        is_slower = _UNSEEN * sweeps * self.field.evaluations > evaluations_needed(climbed, effort)
        return (climbed.trough or 0.0) > _SHALLOW_TROUGH or (is_slower and not pilots.is_settled)

    def missed_share(self, run: Run) -> float:
        return self._chosen.missed_share(run)

    def complete(self, run: Run, estimate: Estimate) -> None:
        self._chosen.complete(run, estimate)
        if self._chosen is self._islands:
            estimate.notes.append(
                "The energy has a first-order transition, which annealing is slow to cross, so SMC climbed "
                "through its levels instead."
            )

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        climbed = self._transition(effort) if self._chosen is self._annealing else None
        if climbed and (estimate.problems or self._favours(climbed, effort)):
            self._choose(self._islands)
            return self._islands.plan_from(replace(self._pilots, evaluations=0.0, rounds=[]), climbed, effort)
        return self._chosen.refine(run, estimate, effort)
