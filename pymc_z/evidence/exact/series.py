"""log Z of one or two counts: their first terms one by one, and then all the rest."""

import math
from dataclasses import replace

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.agreement import of_gap
from pymc_z.diagnostics.problem import Problem
from pymc_z.diagnostics.se_parts import SeParts
from pymc_z.diagnostics.validity import of_states
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.exact.enumeration import nothing_to_sum
from pymc_z.montecarlo.discrete.general import General
from pymc_z.montecarlo.quadrature import series
from pymc_z.runtime import limits
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.blocks import even_slices

_NUMBERS_AT_ONCE = 2**22


def by_series(head: General) -> tuple[Estimate, series.Total]:
    def log_terms(counts: Floats) -> Floats:
        parts = [np.zeros(0)]
        for cut in even_slices(len(counts), _NUMBERS_AT_ONCE // len(head.context) + 1):
            x = np.tile(head.context.T, (len(counts[cut]), 1))
            x[:, head.places] = counts[cut]
            parts.append(head.function(x)[0])
        return np.concatenate(parts)

    known = int(head.counts[0]), head.log_sum()
    with limits.uncounted():  # as no exact sum is
        total = series.over_counts(log_terms, head.size, head.function.operations, known, series.THOROUGH)
    if total.log_z == -math.inf:
        raise nothing_to_sum()
    estimate = of_total(total)
    estimate.problems += of_states(head.met_nan)
    return estimate, total


def _rounding(total: series.Total) -> float:
    """Terms such as log n! cancel, and leave their rounding."""
    return total.mean * math.log1p(total.mean) * math.ulp(1.0)


def of_total(total: series.Total) -> Estimate:
    # The sampling error comes from a few replicates, so it is itself uncertain.
    se = max(2 * total.se + total.tail + total.rest + _rounding(total), 1e-10, 1e-13 * abs(total.log_z))
    estimate = Estimate("exact", total.log_z, SeParts(numerical=se))
    if not se < thresholds.SERIES_ERROR:
        cause = (
            f"The series has not converged: its error is {se:.2g}. The energy has no finite Z, a very heavy "
            "tail, mass on very large counts, or thin ridges or spikes."
        )
        remedy = "Confine it, or write so large a count as a positive real number."
        estimate.problems.append(Problem("unconverged_series", cause, remedy, se, thresholds.SERIES_ERROR))
    return estimate


def checked(estimate: Estimate, total: series.Total) -> Estimate:
    """Another method's estimate. Even a series that has not converged bounds log Z from below."""
    gap = total.log_z - _rounding(total) - estimate.log_z
    cause = f"Summing over the counts puts log Z higher, by {gap:.2g}, so this run missed part of the mass."
    problems = of_gap(gap, math.hypot(2 * total.se, estimate.se), cause, "Use pz.exact.")
    if not problems and total.tail > thresholds.SERIES_ERROR:
        cause = "The energy has mass on counts too large to sum, where no run can follow it."
        problems = [Problem("unconverged_series", cause, "Confine it.", total.tail, thresholds.SERIES_ERROR)]
    return replace(estimate, problems=estimate.problems + problems)
