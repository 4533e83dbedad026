"""The loss on which other minima are sought. It is the same for every method: cheap, and bounded below.

A method's own would not do: CD has none, and score matching's falls without end as an energy grows rough.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_z.fitting import nce
from pymc_z.fitting.discrete.conditional import ByBlocks, log_score, read_blocks
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.minima.multistart import Found, Multistart
from pymc_z.fitting.minima.samples import CaseSample, PooledRanking, Sample
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.fitting.problem import FitProblem
from pymc_z.fitting.starts import checked_theta, other_starts
from pymc_z.montecarlo import optimisers
from pymc_z.runtime.arrays import Floats

_QUICK_ROWS, _QUICK_CASES = 2048, 8192
_CHECK_ROWS, _CHECK_CASES = 16_384, 65_536
_MOST_DRAWS_FOR_A_ROW = 30
_MOST_DIMENSIONS_FOR_A_NETWORK = 20
_MOST_NUMBERS_IN_A_SAMPLE, _FEWEST_ROWS = 2**20, 256


def of_continuous(optimiser: Optimiser, first: Floats, rough: Floats | None, *, trusted: bool) -> Found:
    """By NCE's ranking loss: against the default noise if that gave a ``rough`` fit, else against local."""
    problem, (rng,) = optimiser.problem, optimiser.rng.spawn(1)
    if not optimiser.small and problem.dim > _MOST_DIMENSIONS_FOR_A_NETWORK:
        return Found()
    if _is_linear_in_its_variables(problem, first, rng):
        return Found()
    theta, widths = first if rough is None else rough, problem.centre_and_spread[1]
    local = rough is None and (optimiser.small or bool(problem.parameters.by_row))

    def sample(rows: int, cases: int) -> Sample:
        count = int(np.clip(cases // min(rows, problem.n) - 1, 1, _MOST_DRAWS_FOR_A_ROW))
        if local:
            return CaseSample(nce.LocalRanking(problem, widths, count, rng), rows, rng)
        if problem.parameters.by_row:
            return CaseSample(nce.Ranking(problem, optimiser.noise, count, rng), rows, rng)
        return PooledRanking(problem, optimiser.noise, rows, cases // 2, rng)

    for _ in range(3 * local):  # only a fit knows the widths
        quick = sample(_QUICK_ROWS, _QUICK_CASES)
        theta = optimisers.lbfgs(quick, theta, optimiser.axes(theta, 0, 0.0), 30, [])[0]
        widths = problem.widths(theta)
    quick = sample(_QUICK_ROWS, _QUICK_CASES)
    search = Multistart(optimiser, quick, lambda: sample(_CHECK_ROWS, _CHECK_CASES), rng)
    found = search.run(theta, other_starts(problem, first, optimiser.small, rng), trusted=trusted)
    return replace(found, theta=theta) if local and found.theta is None else found


def of_discrete(problem: DiscreteProblem, optimiser: Optimiser, initvals: Any) -> Found:
    """By the pseudolikelihood."""
    rows = _MOST_NUMBERS_IN_A_SAMPLE // (problem.dim**2 * problem.support.count)
    too_large = rows < min(_FEWEST_ROWS, problem.n) or not optimiser.small
    if problem.has_hidden_units or too_large or optimiser.linear:
        return Found()
    (rng,), loss = optimiser.rng.spawn(1), ByBlocks(problem, log_score, read_blocks(problem, None))
    first = checked_theta(problem, initvals, False, rng)
    if _is_linear_in_its_variables(problem, first, rng):
        return Found()
    size = min(rows, _QUICK_ROWS, max(2 * _QUICK_CASES // loss.replicates, _FEWEST_ROWS))
    quick = CaseSample(loss, size, rng)
    search = Multistart(optimiser, quick, lambda: CaseSample(loss, min(4 * rows, _CHECK_ROWS), rng), rng)
    return search.run(first, other_starts(problem, first, True, rng), trusted=bool(initvals))


def _is_linear_in_its_variables(problem: FitProblem, theta: Floats, rng: np.random.Generator) -> bool:
    """Then the loss is convex in them, though a transform such as a positive variable's bends it in θ."""
    space, rows = problem.space, problem.some_rows(64)
    ends = theta + problem.parameters.moving * rng.standard_normal((2, theta.size))
    natural = space.to_natural(ends)
    middle = space.from_natural({name: pair.mean(axis=0)[None] for name, pair in natural.items()}, rng)[0]
    u, values = problem.probes(rows), map(problem.parameters.at, (*ends, middle))
    first, second, between = (problem.energies(each, u, rows) for each in values)
    return bool(np.abs(first + second - 2 * between).max() < 1e-9 * np.abs(first - second).max() < np.inf)
