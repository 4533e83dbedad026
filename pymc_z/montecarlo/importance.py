"""Plain importance sampling: w = p(x) / q(x) at draws of q."""

from dataclasses import dataclass

import numpy as np

from pymc_z.montecarlo.references.mixture import Reference, move_cost
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import NO_ALARMS, Batched


@dataclass(frozen=True, eq=False)
class Importance:
    target: Batched
    reference: Reference
    evaluations: int = 1
    alarms = NO_ALARMS

    @property
    def batch(self) -> int:
        return max(self.target.batch, 2048)

    @property
    def cost(self) -> float:
        return self.target.cost + move_cost(self.reference)

    def forward(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        x = self.reference.draw(count, rng)
        log_weights = self.backward(x, rng)
        return x, np.where(log_weights < np.inf, log_weights, -np.inf)

    @np.errstate(invalid="ignore")
    def backward(self, x: Floats, rng: np.random.Generator) -> Floats:
        log_p = self.target.log_density(x)
        return np.where(log_p > -np.inf, log_p - self.reference.log_density(x), -np.inf)
