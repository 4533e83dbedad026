"""Checks on importance weights, and on the error that they give."""

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.montecarlo.weights import effective_size, normalised
from pymc_z.runtime.arrays import Floats


def tail_is_heavy(log_weights: Floats, pareto_k: float, limit: float = thresholds.HEAVY_TAIL) -> bool:
    return bool(pareto_k > limit and normalised(log_weights).max() > thresholds.HARMLESS_WEIGHT)


def share_past_the_tail(log_weights: Floats, pareto_k: float) -> float:
    """Past the largest weight, a Pareto tail holds k / (1 - k) times that weight more than a run has seen.

    Below k = ½ that is small beside the standard error. Above, it shrinks more slowly as the run grows.
    """
    if not pareto_k > thresholds.DOUBTFUL_TAIL:
        return 0.0
    k = min(pareto_k, thresholds.LARGEST_SHAPE)
    return float(np.max(normalised(log_weights))) * k / (1 - k)


def of_weights(log_weights: Floats, pareto_k: float, remedy: str) -> list[Problem]:
    if (ess := effective_size(log_weights)) < thresholds.FEWEST_EFFECTIVE:
        cause = (
            f"The weights rest on few particles (ESS {ess:.0f} of {log_weights.size}), so the error is "
            "unknown and log Z is probably too low."
        )
        return [Problem("low_ess", cause, remedy, ess, thresholds.FEWEST_EFFECTIVE)]
    if tail_is_heavy(log_weights, pareto_k):
        cause = f"The weights have a heavy tail (Pareto k = {pareto_k:.2f}), so the error is understated."
        return [Problem("heavy_tail", cause, remedy, pareto_k, thresholds.HEAVY_TAIL)]
    return []


def of_precision(se: float, target_se: float, remedy: str) -> list[Problem]:
    if se <= (limit := thresholds.IMPRECISION * target_se):
        return []
    cause = f"The standard error, {se:.2g}, is well above target_se={target_se:g}."
    return [Problem("imprecise", cause, remedy, se, limit)]
