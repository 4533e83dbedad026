"""The score-matching objectives, on coordinates divided by their spread.

That division puts the loss on the scale of a log-likelihood, so that a prior weighs the same in any units.
"""

from typing import Any

import numpy as np
from pytensor.graph.replace import graph_replace

from pymc_z.errors import InputError
from pymc_z.fitting.objective import CaseObjective
from pymc_z.fitting.problem import Case, Problem, log_density
from pymc_z.graph.case_functions import CaseFunction
from pymc_z.numerics.arrays import Floats
from pymc_z.objectives._score import denoising_row, exact_row, sliced_row

_LIKE_SPREADS = 10.0
_DEFAULT_SIGMA = 0.02


def _scaled(case: Case, row_loss: Any, *rest: Any) -> Any:
    v = case.u.type()
    loss = row_loss(lambda point: case.energy(point * case.scale), v, *rest)
    return graph_replace(loss, {v: case.u / case.scale}, strict=False)


def _exact(case: Case) -> Any:
    return _scaled(case, exact_row)


def _sliced(case: Case) -> Any:
    return _scaled(case, sliced_row, case.extra.reshape(case.u.type.shape))


def _denoising(case: Case) -> Any:
    noise = case.extra[1:].reshape(case.u.type.shape)
    # The noise's own square is no part of the gradient, and would drown a falling loss.
    return _scaled(case, denoising_row, noise, case.extra[0]) - (noise**2).sum() / 2


def _common(spread: Floats) -> Floats:
    return np.full(spread.size, np.exp(np.log(spread).mean()))


class Exact(CaseObjective):
    """Columns of like spread share one scale, which leaves the textbook estimator as it is."""

    random, loss = False, staticmethod(_exact)

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        super().__init__(problem, rng)
        spread = problem.centre_and_spread[1]
        self.scale = spread if spread.max() > _LIKE_SPREADS * spread.min() else _common(spread)

    def function(self, summed: bool) -> CaseFunction:
        return self.problem.function(self.loss, self.extras, summed=summed, scale=self.scale)

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        pass


class Sliced(Exact):
    random, loss = True, staticmethod(_sliced)

    def __init__(self, problem: Problem, projections: int, rng: np.random.Generator) -> None:
        super().__init__(problem, rng)
        self.replicates, self.weight, self.extras = projections, 1 / projections, problem.dim

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        bits = np.unpackbits(np.frombuffer(rng.bytes(extra.size // 8 + 1), np.uint8), count=extra.size)
        extra[:] = (2 * bits.view(np.int8) - 1).reshape(extra.shape)


class Denoising(Exact):
    """Noise comes in opposite pairs, which cancels the part of the gradient that grows as 1/σ."""

    random, loss = True, staticmethod(_denoising)

    def __init__(self, problem: Problem, sigma: Floats | None, pairs: int, rng: np.random.Generator) -> None:
        super().__init__(problem, rng)
        spread = problem.centre_and_spread[1]
        self.scale = spread if sigma is None else _common(spread)
        levels = np.array([_DEFAULT_SIGMA]) if sigma is None else sigma / self.scale[0]
        self._levels = np.tile(levels, -(-pairs // levels.size))
        self.replicates, self.extras = 2 * self._levels.size, 1 + problem.dim
        self.weight = 1 / (self.replicates * float(np.mean(levels**2)))

    def fill(self, rows: Any, u: Floats, extra: Floats, rng: np.random.Generator) -> None:
        half = self._levels.size
        extra[0] = np.tile(self._levels, 2)[:, None]
        extra[1:, :half] = rng.standard_normal(extra[1:, :half].shape)
        np.negative(extra[1:, :half], out=extra[1:, half:])


def require_smooth(problem: Problem, theta: Floats, rng: np.random.Generator) -> None:
    """At a kink the Laplacian has a spike that no row lands on, and score matching is wrong without it.

    This zooms in on the roughest place between pairs of rows, where a jump stays and a bend fades.
    """
    theta = theta + rng.uniform(0.05, 0.15, theta.size) * np.maximum(np.abs(theta), 1e-3)
    values, (ends, others) = problem.parameters.at(theta), rng.integers(problem.n, size=(2, 16))
    function, steps = problem.function(log_density, 0, of_u=True), np.linspace(0, 1, 49)
    low, span = problem.u[ends], problem.u[others] - problem.u[ends]
    if problem.support.periodic:
        span[::2] -= 2 * np.pi * np.sign(span[::2])  # the other way round, across the join
    direction, sizes = span.copy(), None
    for _ in range(8):
        points = low[:, None] + steps[:, None] * span[:, None]
        own = np.repeat(values.by_row[:, ends], steps.size, axis=1)
        heights, slopes, _ = function(values.shared, np.vstack([points.reshape(-1, problem.dim).T, own]))
        along = np.einsum("jis,ij->is", slopes[: problem.dim].reshape(problem.dim, ends.size, -1), direction)
        profiles = np.nan_to_num(np.stack([heights.reshape(along.shape), along]), posinf=0, neginf=0)
        sizes = np.abs(profiles).max(axis=2, keepdims=True) + 1e-300 if sizes is None else sizes
        rough = (np.abs(np.diff(profiles, 3)) / sizes).max(axis=0)
        low, span = points[np.arange(ends.size), rough.argmax(axis=1)], span * 3 * steps[1]
    if rough.max() > 1e-4:
        raise InputError(
            f"The energy of {problem.name!r} has a kink or a jump among the data, as abs, maximum and switch "
            "make, and score matching needs a continuous gradient. Smooth it, as with softplus for a ReLU, "
            "or use 'nce' or 'mle'."
        )
