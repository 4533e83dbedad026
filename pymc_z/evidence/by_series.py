"""log Z of one or two counts: their first terms one by one, and then all the rest."""

import math
from dataclasses import replace

import numpy as np

from pymc_z.evidence import discrete
from pymc_z.evidence.estimate import Estimate
from pymc_z.numerics import series
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.blocks import even_slices
from pymc_z.numerics.discrete.general import General

_WORST_ERROR = 0.01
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
    total = series.over_counts(log_terms, head.size, head.function.operations, known, series.THOROUGH)
    if total.log_z == -math.inf:
        raise discrete.nothing_to_sum()
    estimate = of_total(total)
    estimate.problems += discrete.of_definition(head)
    return estimate, total


def _rounding(total: series.Total) -> float:
    """Terms such as log n! cancel, and leave their rounding."""
    return total.mean * math.log1p(total.mean) * math.ulp(1.0)


def of_total(total: series.Total) -> Estimate:
    # The sampling error comes from a few replicates, so it is itself uncertain.
    se, problems = (
        max(2 * total.se + total.tail + total.rest + _rounding(total), 1e-10, 1e-13 * abs(total.log_z)),
        [],
    )
    if not se < _WORST_ERROR:
        problems.append(
            f"The series has not converged: its error is {se:.2g}. The energy has no finite Z, a very heavy "
            "tail, mass on very large counts, or thin ridges or spikes. Confine it, or write so large a "
            "count as a positive real number."
        )
    return Estimate("exact", total.log_z, se, problems)


def checked(estimate: Estimate, total: series.Total) -> Estimate:
    """Another method's estimate. Even a series that has not converged bounds log Z from below."""
    if (gap := total.log_z - 8 * total.se - _rounding(total) - estimate.log_z) > 4 * estimate.se + 1e-3:
        problem = (
            f"Summing over the counts puts log Z higher, by at least {gap:.2g}, so this run missed part of "
            "the mass. Use pz.exact."
        )
    elif total.tail > _WORST_ERROR:
        problem = "The energy has mass on counts too large to sum, where no run can follow it. Confine it."
    else:
        return estimate
    return replace(estimate, problems=[*estimate.problems, problem])
