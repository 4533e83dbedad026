"""Checks that independent estimates of one number agree."""

import math

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.montecarlo.weights import log_mean, standard_error
from pymc_z.runtime.arrays import Floats


def of_gap(
    gap: float, se: float, cause: str, remedy: str, negligible: float = thresholds.NEGLIGIBLE_GAP
) -> list[Problem]:
    """``se`` is the gap's own. Pass a signed gap to excuse one side."""
    limit = thresholds.DISAGREEMENT * se + negligible
    return [Problem("disagreement", cause, remedy, gap, limit)] if gap > limit else []


def of_replicates(
    log_weights: Floats, earlier: list[Floats], replicate: Floats | None, remedy: str
) -> list[Problem]:
    """Each earlier run has mean Z too. A poor one comes out low, which is excused in all but a replicate."""
    log_z, se = log_mean(log_weights), standard_error(log_weights)
    for other in earlier:
        gap = log_mean(other) - log_z
        error = math.hypot(se, max(standard_error(other), se * math.sqrt(log_weights.size / other.size)))
        cause = (
            f"Independent runs disagree by {abs(gap):.2g} in log Z, far beyond their errors, so one of them "
            "missed part of the density."
        )
        if problems := of_gap(abs(gap) if other is replicate else gap, error, cause, remedy):
            return problems
    return []
