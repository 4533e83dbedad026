"""One annealing run through prior × likelihood^β, read at many values of β."""

from dataclasses import dataclass, replace
from typing import Protocol, cast

import numpy as np

from pymc_z.montecarlo.annealing import Annealer, Target
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import NO_ALARMS


class Family(Protocol):
    """The densities prior × likelihood^β. Each β may have coordinates of its own."""

    def target(self, power: float, beta: float) -> Target:
        """prior × likelihood^``power``, in the coordinates of ``beta``."""

    def carried(self, x: Floats, start: float, end: float) -> Floats:
        """From the coordinates of one β to those of another."""


@dataclass(frozen=True, eq=False)
class Leg:
    """A stretch of the path with one shape of move, in the coordinates of its first β.

    An `Annealer` stops at 1, so it is given the path from the prior to the ``power`` at which the run ends.
    """

    family: Family
    power: float
    metric: Mixture
    betas: Floats
    steps: Floats

    @property
    def annealer(self) -> Annealer:
        target, prior = (self.family.target(power, self.betas[0]) for power in (self.power, 0.0))
        undrawn = cast(Reference, prior.density)  # the particles come from the leg before
        return Annealer(target, undrawn, self.metric, self.betas / self.power, self.steps)

    def forward(self, x: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """The particles at the end, and their log-likelihood at each β, (betas, particles)."""
        x, log_likelihoods = self._passed(self.annealer, x, rng)
        return self.family.carried(x, self.betas[0], self.betas[-1]), log_likelihoods

    def backward(self, x: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """As `forward`, by the same moves in the opposite order."""
        annealer = self.annealer
        reverse = replace(annealer, betas=np.append(1.0, annealer.betas[:0:-1]), steps=self.steps[::-1])
        x, log_likelihoods = self._passed(reverse, self.family.carried(x, self.betas[-1], self.betas[0]), rng)
        return x, log_likelihoods[::-1]

    def _passed(self, annealer: Annealer, x: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        passage = annealer.passage(x, rng)
        return passage.x, np.where(passage.log_ratios < np.inf, passage.log_ratios / self.power, -np.inf)

    @np.errstate(over="ignore")
    def gains(self, log_likelihoods: Floats) -> Floats:
        """The log weight gathered by each β."""
        increments = np.diff(self.betas)[:, None] * log_likelihoods[:-1]
        return np.concatenate([np.zeros_like(log_likelihoods[:1]), np.cumsum(increments, axis=0)])


@dataclass(frozen=True, eq=False)
class CurveRun:
    """``opening`` anneals from a reference to the first β, as draws of a prior need not follow its density.

    The ``legs`` go on from there, and stop at each of the ``marks``.
    """

    opening: Annealer
    legs: list[Leg]
    marks: Floats
    alarms = NO_ALARMS

    @property
    def batch(self) -> int:
        return self.opening.batch

    @property
    def evaluations(self) -> int:
        return self.opening.evaluations + sum(leg.annealer.evaluations for leg in self.legs)

    @property
    def cost(self) -> float:
        return self.opening.cost

    def refined(self, factor: int) -> "CurveRun":
        """With each step of the legs cut into so many."""

        def cut(leg: Leg) -> Leg:
            betas = np.linspace(leg.betas[:-1], leg.betas[1:], factor, endpoint=False).T
            betas, steps = np.append(betas, leg.betas[-1]), np.repeat(leg.steps, factor)
            rising = np.diff(betas) > 0  # a step of one rounding error cannot be cut
            return replace(leg, betas=betas[np.append(True, rising)], steps=steps[rising])

        return replace(self, legs=list(map(cut, self.legs)))

    def forward(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """In place of the particles, their readings, (count, marks, 2); and the last log weights.

        A reading is a log weight, whose mean is Z(β), and a log-likelihood.
        """
        (x, log_weights), readings = self.opening.forward(count, rng), []
        for leg in self.legs:
            x, log_likelihoods = leg.forward(x, rng)
            along, marked = log_weights + leg.gains(log_likelihoods), np.isin(leg.betas, self.marks)
            marked[0] &= leg is self.legs[0]  # any other leg begins where the last one was read
            log_weights = along[-1].copy()
            readings.append([along[marked], log_likelihoods[marked]])
        return np.concatenate(readings, axis=1).T, log_weights

    def backward(self, x: Floats, rng: np.random.Generator) -> Floats:
        """The log weight of a run that ends at each of ``x``."""
        total = np.zeros(len(x))
        for leg in reversed(self.legs):
            x, log_likelihoods = leg.backward(x, rng)
            total += leg.gains(log_likelihoods)[-1]
        return total + self.opening.backward(x, rng)
