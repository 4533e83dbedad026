"""Ratio matching (Hyvärinen, 2007)."""

from dataclasses import dataclass
from typing import Any

from pymc_z.fitting.discrete.conditional import conditional
from pymc_z.fitting.methods.base import DISCRETE, Method, Outcome, minimised
from pymc_z.fitting.minima.rough_fits import by_pseudolikelihood
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class RatioMatching(Method):
    """Minimise the mean of Σᵢ (1 - p(xᵢ | the other units))², by Hyvärinen (2007), for a discrete energy.

    With more than two levels a unit's term is the Brier score of its conditional distribution.

    Examples
    --------
    >>> pz.fit(pz.RatioMatching())
    """

    name = "ratio_matching"
    energies = DISCRETE
    local = True

    def run(self, problem: Any, theta: Floats, optimiser: Optimiser) -> Outcome:
        objective = conditional(problem, _brier_score)
        objective.bounded = True  # and so not convex, which calls for a start near the answer
        return minimised(objective, by_pseudolikelihood(problem, theta, optimiser), optimiser)


def _brier_score(log_total: Floats, own: Floats, squares: Floats, other: Floats) -> tuple[Floats, Floats]:
    """For two levels it is twice Hyvärinen's loss, which is near a likelihood's scale."""
    return 1 - 2 * own + squares, 2 * other * (own + other - squares)
