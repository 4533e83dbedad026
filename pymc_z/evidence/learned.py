"""Flows as references: what they are trained on, and when one is worth its training."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from pymc_z.flows.network import network_for
from pymc_z.flows.options import Flow
from pymc_z.flows.training import BATCH, Trained, towards_density
from pymc_z.numerics import pilot
from pymc_z.numerics.annealing import Target
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.batched import OnDevice
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.mixture import Mixture
from pymc_z.numerics.modes import no_modes
from pymc_z.numerics.survey import PARTICLES, Survey
from pymc_z.numerics.weights import spread_sample

_PILOT_BUDGET = 2**21  # a flow goes on to learn from its own draws, so a rough pilot is enough
_TRAINING_DRAWS = 4096

# Costs are counted in the lanes' operations, as a clock would make a result depend on more than its seed.
_COMPILING, _TYPICAL_STEPS = 2e10, 1750
_IN_A_LOOP = 5e4  # for a density outside the lanes, whose own count is unknown
_DRAWING = 5000  # for each coordinate
_HOPED_EFFICIENCY, _LEAST_SAVING = 0.5, 2.0
_MOST_DIMENSIONS_UNASKED = 32

REMEDY = "Train for longer, with reference=pz.Flow(steps=10000), or use pz.ais with no reference."


def note_on(trained: Trained) -> str:
    return f"The reference is a flow, with {trained.reference.share:.0%} of its mass in a Student-t mixture."


def rough_plan(target: Target, found: Survey, budget: int, rng: np.random.Generator) -> pilot.Plan:
    return pilot.plan(target, found, None, min(budget // 4, _PILOT_BUDGET), rng)


def from_pilot(flow: Flow, plan: pilot.Plan, found: Survey, rng: np.random.Generator) -> Trained:
    """Its ``evaluations`` include the pilot's."""
    annealer = plan.annealer
    x, log_weights = annealer.forward(PARTICLES, rng)
    draws = found.x
    if np.isfinite(log_weights).any():
        draws = np.concatenate([draws, pilot.clouds(annealer, x, log_weights, _TRAINING_DRAWS, rng)])
    mixture = cast(Mixture, annealer.reference)
    trained = towards_density(flow, annealer.target.density, draws, log_weights, mixture, rng)
    return replace(
        trained, evaluations=trained.evaluations + plan.evaluations + PARTICLES * annealer.evaluations
    )


def from_draws(flow: Flow, target: Target, x: Floats, rng: np.random.Generator) -> Trained:
    """From draws of the density, such as part of a trace."""
    x = spread_sample(x, _TRAINING_DRAWS)
    found, weights = Survey(x, math.nan, no_modes(target.dim), crowded=False), np.full(len(x), 1 / len(x))
    mixture = pilot.covering_reference(target, found, x, weights, found.log_z, rng)[0]
    log_weights = Importance(target.density, mixture).forward(_TRAINING_DRAWS, rng)[1]
    return towards_density(flow, target.density, x, log_weights, mixture, rng)


@dataclass(frozen=True, eq=False)
class Choice:
    """Between the annealing run that ``plan`` would make and importance sampling from a flow."""

    plan: pilot.Plan
    target_se: float

    def _particles(self, efficiency: float, fewest: int) -> float:
        return max((1 / max(efficiency, 1e-9) - 1) / self.target_se**2, fewest)

    @property
    def _density(self) -> float:
        operations = self.plan.annealer.target.density.operations
        return operations if operations < math.inf else _IN_A_LOOP

    @property
    def _annealing(self) -> float:
        annealer, variance = self.plan.annealer, pilot.log_weight_variance(self.plan.rounds[-1])
        each = annealer.evaluations * (self._density + pilot.move_operations(annealer))
        return self._particles(math.exp(-variance), pilot.FEWEST_PARTICLES) * each

    def _drawing(self, efficiency: float) -> float:
        each = self._density + _DRAWING * self.plan.annealer.target.dim
        return self._particles(efficiency, 4 * pilot.FEWEST_PARTICLES) * each

    def is_worth_training(self) -> bool:
        target = self.plan.annealer.target
        if (
            target.discrete.any()
            or target.dim > _MOST_DIMENSIONS_UNASKED
            or isinstance(target.density, OnDevice)
        ):
            return False
        training = _COMPILING + _TYPICAL_STEPS * BATCH * network_for(Flow(), target.dim).operations
        training += (self.plan.annealer.evaluations + 32) * PARTICLES * self._density
        return _LEAST_SAVING * (training + self._drawing(_HOPED_EFFICIENCY)) < self._annealing

    def is_worth_using(self, trained: Trained) -> bool:
        return trained.efficiency > 0.1 and self._drawing(trained.efficiency) < self._annealing
