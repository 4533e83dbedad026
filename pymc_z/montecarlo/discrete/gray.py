"""Sum over all states of binary units in Gray-code order, where each state is one flip from the last.

The first few units take all their values side by side, and the code runs over the others.
"""

from collections.abc import Callable

import numpy as np

from pymc_z.montecarlo.discrete.field import all_states
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats, exp, kernel, log
from pymc_z.runtime.blocks import in_parallel

_FACTORS_IN_A_PRODUCT = 512  # each is at most 2


@kernel
def _flip(step: int) -> tuple[int, float]:
    """The bit that changes at this step, and +1 if it is set or -1 if it is cleared."""
    bit = 0
    while not (step >> bit) & 1:
        bit += 1
    return bit, 1.0 - 2.0 * ((step >> (bit + 1)) & 1)


@kernel
def _accumulate(heights: Floats, shift: float, tops: Floats, totals: Floats) -> None:
    for s in range(heights.size):
        rise = heights[s] + shift - tops[s]
        factor = exp(-abs(rise))
        totals[s] = totals[s] * factor + 1.0 if rise > 0 else totals[s] + factor
        tops[s] = heights[s] + shift if rise > 0 else tops[s]


@kernel
def _pairwise_run(heights: Floats, pulls: Floats, fields: Floats, couplings: Floats) -> Floats:
    tops, totals, shift = heights.copy(), np.ones(heights.size), 0.0
    for step in range(1, 1 << fields.size):
        bit, sign = _flip(step)
        shift += sign * fields[bit]
        for j in range(fields.size):
            fields[j] += sign * couplings[bit, j]
        for s in range(heights.size):
            heights[s] += sign * pulls[bit, s]
        _accumulate(heights, shift, tops, totals)
    return tops + np.log(totals)


@kernel
def add_softplus(inputs: Floats, shifts: Floats, scale: float, out: Floats) -> None:
    """Add Σᵢ log(1 + exp(scale × (inputs[i] + shifts[i]))) to ``out``, with one log for many terms."""
    product = np.empty(out.size)
    for first in range(0, len(inputs), _FACTORS_IN_A_PRODUCT):
        product[:] = 1.0
        for i in range(first, min(first + _FACTORS_IN_A_PRODUCT, len(inputs))):
            row, shift = inputs[i], shifts[i]
            for s in range(out.size):
                value = scale * (row[s] + shift)
                product[s] *= 1.0 + exp(-abs(value))
                out[s] += value if value > 0 else 0.0
        for s in range(out.size):
            out[s] += log(product[s])


@kernel
def _bipartite_run(own: Floats, inputs: Floats, shifts: Floats, biases: Floats, weights: Floats) -> Floats:
    tops, totals, shift = np.full(own.size, -np.inf), np.zeros(own.size), 0.0
    for step in range(1 << biases.size):
        if step:
            bit, sign = _flip(step)
            shift += sign * biases[bit]
            for i in range(shifts.size):
                shifts[i] += sign * weights[bit, i]
        heights = own.copy()
        add_softplus(inputs, shifts, 1.0, heights)
        _accumulate(heights, shift, tops, totals)
    return tops + np.log(totals)


def _split(size: int, inner: int, run: int) -> tuple[slice, slice, slice]:
    """The units side by side, those of one run of the code, and those that name a run."""
    first, second = min(size, inner), min(size, inner + run)
    return slice(0, first), slice(first, second), slice(second, size)


def _bits(units: slice) -> Floats:
    return all_states(np.full(units.stop - units.start, 2)).astype(float)


def _over_runs(run: Callable[[Floats], Floats], outer: slice) -> float:
    """Each run starts afresh, so that rounding cannot build up."""
    starts, totals = list(_bits(outer).T), []
    for part in in_parallel(lambda start: log_sum(run(start)), starts):
        totals.append(part)
        progress.advance(1 / len(starts) if len(starts) > 1 else 0)
    return float(log_sum(np.array(totals)))


def pairwise_sum(fields: Floats, couplings: Floats) -> float:
    """log Σₓ exp(fields · x + xᵀ couplings x / 2), for a symmetric matrix with a zero diagonal."""
    inner, middle, outer = _split(fields.size, 8, 13)
    x = _bits(inner)
    within, pulls = np.sum(x * (couplings[inner, inner] @ x), axis=0) / 2, couplings[middle, inner] @ x

    def run(start: Floats) -> Floats:
        moved = fields + couplings[:, outer] @ start
        heights = within + moved[inner] @ x + (fields + moved)[outer] @ start / 2
        return _pairwise_run(heights, pulls, moved[middle], couplings[middle, middle].copy())

    return _over_runs(run, outer)


def bipartite_sum(biases: Floats, weights: Floats, others: Floats) -> float:
    """log Σₓ exp(biases · x) Πᵢ (1 + exp(others + x @ weights)ᵢ)."""
    inner, middle, outer = _split(biases.size, 6, 8)
    x = _bits(inner)
    inputs, own = weights[inner].T @ x, biases[inner] @ x

    def run(start: Floats) -> Floats:
        heights, shifts = own + biases[outer] @ start, others + start @ weights[outer]
        return _bipartite_run(heights, inputs, shifts, biases[middle].copy(), weights[middle].copy())

    return _over_runs(run, outer)
