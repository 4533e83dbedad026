"""SMC of a discrete field, by islands that climb through its energy levels."""

import math
from dataclasses import replace

from pymc_z.evidence.block_runner import Run
from pymc_z.evidence.driver import Effort, Plan
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.field_annealing import OnField
from pymc_z.montecarlo.discrete import ladder, pilot
from pymc_z.runtime import limits

STEPS_FOR_PHASES = 64  # of an annealing run, which then weighs the phases well enough to check a run by
_FEWEST_ISLANDS, _CHECKING_ISLANDS = 192, 64
_VARIANCE = 0.1  # of an island's log Z, as foreseen; the pilot misses the slowest modes, so runs show more


def _islands_for(effort: Effort) -> int:
    return max(int(_VARIANCE / effort.target_se**2), _FEWEST_ISLANDS)


def evaluations_needed(climbed: ladder.Ladder, effort: Effort) -> float:
    return _islands_for(effort) * climbed.islands(_VARIANCE, math.inf).evaluations


class FieldIslands(OnField):
    """A short annealing run from the phases, which owes nothing to the islands, shows what they miss."""

    method = "smc"
    remedy = "Raise max_evaluations, or use pz.ais, which starts inside each phase that it finds."

    def plan(self, effort: Effort) -> Plan:
        for pilots in self.trials(effort):
            if pilots.steps >= STEPS_FOR_PHASES:
                break
        climbed = ladder.climb(self.field, pilots.walks, effort.left(self.field.cost) / 4, self.rng)
        return self.plan_from(pilots, climbed, effort)

    def plan_from(
        self, pilots: pilot.Pilots, climbed: ladder.Ladder, effort: Effort, patience: int = 1
    ) -> Plan:
        if climbed.was_cut_short:
            limits.fell_short(self.field.cost)
            limits.cut_short("The climb through energy levels")
        left, most = effort.left(self.field.cost), 4 * _islands_for(effort)
        self._pilots, self._patience = replace(pilots, other=pilots.phased), patience
        self._islands = climbed.islands(
            _VARIANCE / patience, 0.8 * left / (_FEWEST_ISLANDS + 2 * _CHECKING_ISLANDS)
        )
        each = self._islands.evaluations
        checking = _CHECKING_ISLANDS * (1 + bool(pilots.hints[1].size)) * each
        spent = pilots.evaluations + climbed.evaluations + checking
        plan = Plan(
            self._islands,
            self.field.size,
            _FEWEST_ISLANDS,
            spent,
            pilots.rounds,
            rough=True,
            checking=1.1 * checking,
        )
        # Where far more islands are needed than were foreseen, longer ones are the cheaper cure.
        return replace(plan, most=most) if self._affords_more(left - spent - most * each) else plan

    def _affords_more(self, evaluations: float) -> bool:
        return evaluations >= 8 * _FEWEST_ISLANDS * self._islands.evaluations

    def missed_share(self, run: Run) -> float:
        return self._pilots.missed(self._islands, run.log_weights, self.rng)

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """A more patient pilot, and four times the moves. A phase that is missed twice is out of reach."""
        is_hopeless = self._patience > 1 and any(
            problem.code == "missed_mass" for problem in estimate.problems
        )
        if is_hopeless or not self._affords_more(left := effort.left(self.field.cost)):
            return None
        patience = 4 * self._patience
        climbed = ladder.climb(self.field, self._pilots.walks, left / 4, self.rng, patience)
        checked_by = replace(self._pilots, evaluations=0.0, rounds=[])
        return None if climbed.was_cut_short else self.plan_from(checked_by, climbed, effort, patience)
