"""Gibbs chains on the energy at the parameters of the moment."""

from typing import Any

import numpy as np

from pymc_z.diagnostics.problem import Problem
from pymc_z.fitting.chains import Chains
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.parameters import Values
from pymc_z.montecarlo.discrete.chains import each_block
from pymc_z.montecarlo.discrete.field import States
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.random import streams

_UPDATES_FOR_THREADS = 2**18


class GibbsChains:
    """What `Chains` is to a continuous energy. Every sweep is accepted, and no chain can run away."""

    acceptance = 0.0  # so that a burn-in which waits for moves to be accepted runs in full

    def __init__(self, problem: DiscreteProblem) -> None:
        self._problem = problem
        self.problems: list[Problem] = []

    def _each(
        self, values: Values, u: Floats, rows: Integers, move: Any, work: int, rng: np.random.Generator
    ) -> Floats:
        problem, fields = self._problem, self._problem.fields(values)
        x = np.ascontiguousarray(problem.alphabet.levels(u).T)
        if problem.family and x.size * work < _UPDATES_FOR_THREADS:
            move(fields(rows), x, rng)
        else:
            each_block(x, lambda block, cut, own: move(fields(rows[cut]), block, own), rng)
        return problem.alphabet.values(x.T).astype(float)

    def moved(
        self, values: Values, u: Floats, rows: Integers, steps: int, rng: np.random.Generator, *, adapt: bool
    ) -> Floats:
        def move(field: Any, x: States, own: np.random.Generator) -> None:
            field.sweep(x, steps, streams(own))

        return self._each(values, u, rows, move, steps, rng)

    def jumped(
        self, values: Values, u: Floats, rows: Integers, noise: Any, rng: np.random.Generator
    ) -> Floats:
        return self._each(values, u, rows, lambda field, x, own: field.mirror(x, own), 1, rng)


Mover = Chains | GibbsChains
"""Moves points u, each under the parameters of its entry in ``rows``."""


def chains_for(problem: FitProblem, leapfrogs: int, **options: Any) -> Mover:
    """``leapfrogs`` and the ``options`` are those of `Chains`."""
    if isinstance(problem, DiscreteProblem):
        return GibbsChains(problem)
    return Chains(problem, leapfrogs, **options)
