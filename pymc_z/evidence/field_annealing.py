"""Annealed and plain importance sampling of a discrete field, with Gibbs sweeps for moves."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.bounds import bounds
from pymc_z.diagnostics.validity import of_states
from pymc_z.evidence.ais import path_group
from pymc_z.evidence.block_runner import Run
from pymc_z.evidence.driver import Effort, Estimator, Plan
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.importance import USE_ANNEALING, direct_plan
from pymc_z.montecarlo.discrete import chains, pilot
from pymc_z.montecarlo.discrete.annealing import Tempered
from pymc_z.montecarlo.discrete.field import Field, States
from pymc_z.montecarlo.weights import (
    log_mean,
    log_sum,
    record_weights,
    resample,
    spread_sample,
    standard_error,
)
from pymc_z.results import traces
from pymc_z.runtime.arrays import Floats

_REVERSE_RUNS = 256


@dataclass(eq=False)
class OnField(Estimator):
    """An estimator of a discrete field. Its ``draws``, if any, join the search for phases."""

    field: Field
    draws: States | None
    rng: np.random.Generator

    def trials(self, effort: Effort) -> Iterator[pilot.Pilots]:
        return pilot.trials(self.field, self.draws, effort.target_se, effort.left(self.field.cost), self.rng)

    def complete(self, run: Run, estimate: Estimate) -> None:
        estimate.problems += of_states(self.field.met_nan)


class FieldAnnealing(OnField):
    """The ``draws`` also start the reverse run."""

    method = "ais"
    remedy = (
        "Raise max_evaluations. If the energy has hard constraints, write them as large finite penalties."
    )

    def plan(self, effort: Effort, fewest_steps: int = 0) -> Plan:
        budget = effort.target_se, effort.left(self.field.cost)
        return self.plan_from(pilot.run_pilots(self.field, self.draws, *budget, self.rng, fewest_steps))

    def plan_from(self, pilots: pilot.Pilots) -> Plan:
        self._pilots, annealer = pilots, pilots.annealer
        checking = 2 * _REVERSE_RUNS * annealer.evaluations
        plan = Plan(
            annealer, self.field.size, pilot.FEWEST_PARTICLES, pilots.evaluations + checking, pilots.rounds
        )
        return replace(plan, rough=True, checking=1.25 * checking)

    def missed_share(self, run: Run) -> float:
        return self._pilots.missed(self._pilots.annealer, run.log_weights, self.rng)

    def complete(self, run: Run, estimate: Estimate) -> None:
        if estimate.x is not None:
            self._reverse(run.x, run.log_weights, estimate)
        super().complete(run, estimate)
        estimate.groups["annealing"] = _path(self._pilots.annealer, self.rng)

    def refine(self, run: Run, estimate: Estimate, effort: Effort) -> Plan | None:
        """A path four times as long."""
        affordable = effort.left(self.field.cost) >= 16 * pilot.FEWEST_PARTICLES * run.sampler.evaluations
        return self.plan(effort, 4 * self._pilots.annealer.steps) if affordable else None

    def _reverse(self, x: States, forward: Floats, estimate: Estimate) -> None:
        """Run back from the trace or else from resampled particles, moved on. The mean of 1 / w is 1 / Z."""
        annealer, rng = self._pilots.annealer, self.rng
        if self.draws is None:
            starts = x[rng.permutation(resample(forward[: len(x)], _REVERSE_RUNS, rng))].T.copy()
            chains.sweep(self.field, starts, annealer.steps // 4 + 1, rng)
        else:
            starts = rng.permutation(spread_sample(self.draws, _REVERSE_RUNS)).T
        backward, alive = annealer.backward(starts.T, rng), np.isfinite(forward).mean()
        estimate.bounds = bounds(forward, backward)
        estimate.groups["reverse"] = traces.dataset({"log_weight": backward}, None, ["particle"])
        if self.draws is None and not estimate.problems:
            gap = math.log(alive) - log_mean(-backward) - estimate.log_z
            # A run that strays from its component's phase has a tiny weight, which reverse runs seldom meet.
            strays = -math.log(np.mean(forward > backward.min() - 1) / alive + 1e-300)
            cause = f"The reverse run puts log Z higher, by {gap:.2g}, so the forward run missed some mass."
            se = math.hypot(standard_error(-backward), estimate.se)
            estimate.problems += of_gap(gap - strays, se, cause, self.remedy)


class FieldImportance(OnField):
    """From a mixture of independent units, fitted to a short annealing run."""

    method = "importance"
    remedy = USE_ANNEALING

    def plan(self, effort: Effort) -> Plan:
        self._pilots = pilot.run_pilots(
            self.field, self.draws, 0.05, effort.left(self.field.cost) / 8, self.rng
        )
        self._annealed = self._pilots.annealer.run(2 * pilot.FEWEST_PARTICLES, self.rng)
        record_weights("an annealing run", self._annealed.log_weights)
        self._sampler = pilot.for_importance(self.field, self._annealed, self.rng)
        earlier = [*self._pilots.rounds, self._annealed.log_weights]
        # The annealing run comes last, as the one that the final run must agree with both ways.
        return replace(direct_plan(self._sampler, self.field.size, [], effort, self.rng), pilots=earlier)

    def missed_share(self, run: Run) -> float:
        by_annealing = pilot.missed_share(self._sampler, run.log_weights, self._annealed, self.rng)
        return max(by_annealing, self._pilots.missed(self._sampler, run.log_weights, self.rng))


def _path(annealer: Tempered, rng: np.random.Generator) -> xr.Dataset:
    run, marks = annealer.run(64, rng), annealer.marks
    totals: Floats = np.cumsum(run.gains, axis=0)
    with np.errstate(invalid="ignore"):
        # Each component's weights have a scale of their own, which is settled only at the end.
        groups = [totals[:, run.labels == c] for c in np.unique(run.labels)]
        sizes = np.nansum([np.exp(2 * log_sum(group) - log_sum(2 * group)) for group in groups], axis=0)
    lengths, steps = np.diff(marks), np.arange(1, annealer.steps + 1)
    return path_group(
        beta=annealer.betas[1:],
        barrier=np.repeat(np.sqrt(annealer.variances(run) / lengths), lengths),
        acceptance_rate=np.ones(steps.size),
        ess_share=np.interp(steps, marks[1:], sizes / run.labels.size),
    )
