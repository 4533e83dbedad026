"""The score-matching objectives, on coordinates divided by the density's ``widths``.

That division puts the loss on the scale of a log-likelihood, so that a prior weighs about as it does there.
"""

from typing import Any

import numpy as np
from pytensor.graph.replace import graph_replace

from pymc_z.fitting.objective import CaseObjective
from pymc_z.fitting.problem import Case, FitProblem
from pymc_z.graph.compiler.case_functions import CaseFunction
from pymc_z.objectives._rows import EnergyOf
from pymc_z.objectives._score import denoising_row, exact_row, sliced_row
from pymc_z.runtime.arrays import Floats

_LIKE_SPREADS = 10.0
_DEFAULT_SIGMA = 0.02


def scaled_loss(energy: EnergyOf, u: Any, scale: Any, row_loss: Any = exact_row, *rest: Any) -> Any:
    v = u.type()
    loss = row_loss(lambda point: energy(point * scale), v, *rest)
    return graph_replace(loss, {v: u / scale}, strict=False)


def _exact(case: Case) -> Any:
    return scaled_loss(case.energy, case.u, case.scale)


def _sliced(case: Case) -> Any:
    return scaled_loss(case.energy, case.u, case.scale, sliced_row, case.extra.reshape(case.u.type.shape))


def _denoising(case: Case) -> Any:
    noise = case.extra[1:].reshape(case.u.type.shape)
    return scaled_loss(case.energy, case.u, case.scale, denoising_row, noise, case.extra[0])


def _common(spread: Floats) -> Floats:
    return np.full(spread.size, np.exp(np.log(spread).mean()))


class Exact(CaseObjective):
    """Columns of like spread share one scale, which leaves the textbook estimator as it is."""

    local, random, loss = True, False, staticmethod(_exact)

    def __init__(self, problem: FitProblem, widths: Floats, rng: np.random.Generator) -> None:
        super().__init__(problem, rng)
        spread = problem.centre_and_spread[1]
        self.scale = spread if spread.max() > _LIKE_SPREADS * spread.min() else _common(spread)
        self.scale = self.scale / np.sqrt(np.mean((spread / widths) ** 2))

    def function(self, summed: bool) -> CaseFunction:
        return self.problem.function(self.loss, self.extras, summed=summed, scale=self.scale)

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        pass


class Sliced(Exact):
    random, loss = True, staticmethod(_sliced)

    def __init__(
        self, problem: FitProblem, widths: Floats, projections: int, rng: np.random.Generator
    ) -> None:
        super().__init__(problem, widths, rng)
        self.replicates, self.weight, self.extras = projections, 1 / projections, problem.dim

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        bits = np.unpackbits(np.frombuffer(rng.bytes(extra.size // 8 + 1), np.uint8), count=extra.size)
        extra[:] = (2 * bits.view(np.int8) - 1).reshape(extra.shape)


class Denoising(Exact):
    """Noise comes in opposite pairs, which cancels the part of the gradient that grows as 1/σ."""

    random, loss = True, staticmethod(_denoising)

    def __init__(
        self, problem: FitProblem, widths: Floats, sigma: Floats | None, pairs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(problem, widths, rng)
        self.scale = widths if sigma is None else _common(widths)
        # At a kink the blur's bias is in proportion to σ, which must then shrink as the errors do.
        default = np.array([min(_DEFAULT_SIGMA, 0.5 / np.sqrt(problem.n))])
        levels = default if sigma is None else sigma / self.scale[0]
        self._levels = np.tile(levels, -(-pairs // levels.size))
        self.replicates, self.extras = 2 * self._levels.size, 1 + problem.dim
        self.weight = 1 / (self.replicates * float(np.mean(levels**2)))

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        half = self._levels.size
        extra[0] = np.tile(self._levels, 2)[:, None]
        extra[1:, :half] = rng.standard_normal(extra[1:, :half].shape)
        np.negative(extra[1:, :half], out=extra[1:, half:])
