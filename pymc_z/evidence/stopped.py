"""The estimate of a call that was stopped before its checks had ended."""

import math

from pymc_z.diagnostics.limits import of_skipped_checks
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.statistics import pareto_k
from pymc_z.diagnostics.weights import of_weights, share_past_the_tail
from pymc_z.evidence.estimate import Estimate
from pymc_z.montecarlo.weights import effective_size
from pymc_z.runtime.so_far import Rough


def unchecked(rough: Rough, remedy: str = "") -> Estimate:
    """Its error is infinite unless it is known."""
    estimate = Estimate(rough.method, rough.log_z, SeParts(sampling=rough.se))
    if (weights := rough.log_weights) is not None:
        estimate.log_weights, estimate.ess, estimate.pareto_k = (
            weights,
            effective_size(weights),
            pareto_k(weights),
        )
        estimate.problems = of_weights(weights, estimate.pareto_k, "")
        estimate.se_parts += SeParts(tail=share_past_the_tail(weights, estimate.pareto_k))
    return marked_unchecked(estimate, rough.source, remedy)


def marked_unchecked(estimate: Estimate, source: str, remedy: str = "") -> Estimate:
    if any(problem.code in ("low_ess", "heavy_tail") for problem in estimate.problems):
        estimate.se_parts += SeParts(tail=math.inf)
    unknown = "" if estimate.se < math.inf else " Its error is unknown."
    cause = f"This is the estimate from {source}, and it has not been checked.{unknown}"
    estimate.problems[:0] = of_skipped_checks(cause, remedy)
    return estimate
