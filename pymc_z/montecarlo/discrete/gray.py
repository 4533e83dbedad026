"""Sum over all states of binary units in Gray-code order, where each state is one flip from the last.

The first few units take all their values side by side, and the code runs over the others.
"""

from collections.abc import Callable

import numpy as np

from pymc_z.montecarlo.discrete.field import all_states
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats, exp, kernel
from pymc_z.runtime.blocks import in_parallel


@kernel
def flip(step: int) -> tuple[int, float]:
    """The bit that changes at this step, and +1 if it is set or -1 if it is cleared."""
    bit = 0
    while not (step >> bit) & 1:
        bit += 1
    return bit, 1.0 - 2.0 * ((step >> (bit + 1)) & 1)


@kernel
def accumulate(heights: Floats, shift: float, tops: Floats, totals: Floats) -> None:
    for s in range(heights.size):
        rise = heights[s] + shift - tops[s]
        factor = exp(-abs(rise))
        totals[s] = totals[s] * factor + 1.0 if rise > 0 else totals[s] + factor
        tops[s] = heights[s] + shift if rise > 0 else tops[s]


def split(size: int, inner: int, run: int) -> tuple[slice, slice, slice]:
    """The units side by side, those of one run of the code, and those that name a run."""
    first, second = min(size, inner), min(size, inner + run)
    return slice(0, first), slice(first, second), slice(second, size)


def bits(units: slice) -> Floats:
    return all_states(np.full(units.stop - units.start, 2)).astype(float)


def over_runs(run: Callable[[Floats], Floats], outer: slice) -> float:
    """Each run starts afresh, so that rounding cannot build up."""
    starts, totals = list(bits(outer).T), []
    for part in in_parallel(lambda start: log_sum(run(start)), starts):
        totals.append(part)
        progress.advance(1 / len(starts) if len(starts) > 1 else 0)
    return float(log_sum(np.array(totals)))
