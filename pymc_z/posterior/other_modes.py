"""Search for a second mode of the parameters' posterior, on a loss that needs no Z."""

from collections.abc import Callable
from functools import cache

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.fitting import nce
from pymc_z.fitting.discrete.conditional import conditional, log_score
from pymc_z.fitting.discrete.problem import DiscreteProblem
from pymc_z.fitting.noise import default_noise
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import curvature_along
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.montecarlo import optimisers
from pymc_z.runtime.arrays import Floats

_DRAWN_STARTS, _SCREENED, _BEST_STARTS = 10, 512, 10


def of_other_modes(
    problem: FitProblem, theta: Floats, axes: Floats, linear: bool, rng: np.random.Generator
) -> list[Problem]:
    """An energy that is ``linear`` in θ has a log-concave likelihood, so only its prior can add a mode."""
    if linear and _has_one_prior_mode(problem, theta, rng):
        return []
    loss: Objective = (
        conditional(problem, log_score)
        if isinstance(problem, DiscreteProblem)
        else nce.Ranking(problem, default_noise(problem, rng), int(np.clip(4096 // problem.n, 1, 100)), rng)
    )

    def height(point: Floats) -> float:
        return float(np.nan_to_num(problem.n * loss(point)[0], nan=np.inf))

    def hessian(point: Floats) -> Floats:
        return problem.n * curvature_along(loss, point, axes)

    def log_mass(point: Floats) -> float:
        """By Laplace's method, as a wide mode may outweigh a high one."""
        return -height(point) - float(np.log(np.abs(np.linalg.eigvalsh(hessian(point))) + 1e-3).sum()) / 2

    own = optimisers.lbfgs(loss, theta, axes, 100, [])[0]
    least, back, bend = height(own), np.linalg.pinv(axes), cache(lambda: hessian(own))
    rival, far = thresholds.RIVAL_MODE, thresholds.MODES_APART
    for start in _starts(problem, theta, height, rng):
        other = optimisers.lbfgs(loss, start, axes, 100, [])[0]
        level, step = height(other), back @ (other - own)
        if not level < least + rival + 10 or np.abs(step).max(initial=0) < 1e-3:
            continue
        ridge = max(height(own + share * (other - own)) for share in np.linspace(0, 1, 9)[1:-1])
        ridge -= max(level, least)
        apart = ridge > far or (ridge > thresholds.SHALLOW_VALLEY and step @ bend() @ step > far**2)
        if apart and (level < least + rival or log_mass(other) > log_mass(own) - rival):
            cause = "The parameters have another mode about as good, and only one was explored."
            remedy = "If signs or labels can swap, fix them, as with pm.HalfNormal or an ordered transform."
            return [Problem("other_mode", cause, remedy)]
    return []


def _drawn(problem: FitProblem, theta: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Draws of the prior, and then points between them, coordinate by coordinate."""
    draws = prior_draws(problem.space)
    draws = np.where(np.isnan(draws), theta + (1 + np.abs(theta)) * rng.standard_normal(draws.shape), draws)
    first, second = np.take_along_axis(draws[None], rng.integers(len(draws), size=(2, count, theta.size)), 1)
    points = np.vstack([draws, first + rng.uniform(-0.25, 0.5, first.shape) * (second - first)])
    return np.where(problem.parameters.moving, points[:count], theta)


def _has_one_prior_mode(problem: FitProblem, theta: Floats, rng: np.random.Generator) -> bool:
    """Whether the log prior is concave along lines from the fit, which keeps the posterior's so too."""
    shares = np.linspace(0, 1, 9)[:, None]
    for end in _drawn(problem, theta, 16, rng):
        heights = np.array([problem.parameters.penalty(t)[0] for t in theta + shares * (end - theta)])
        if np.any(np.diff(heights[np.isfinite(heights)], 2) < -1e-6):
            return False
    return True


def _starts(
    problem: FitProblem, theta: Floats, height: Callable[[Floats], float], rng: np.random.Generator
) -> Floats:
    """The fit's mirror images, draws of the prior, and the best of many more, for a narrow basin."""
    flipped = np.concatenate([np.flip(slot.cut_from(theta)).ravel() for slot in problem.space.slots])
    signs = 1 - 2 * np.eye(theta.size)[rng.permutation(np.flatnonzero(problem.parameters.moving))[:8]]
    images = np.where(problem.parameters.moving, [-theta, theta[::-1], flipped, *(signs * theta)], theta)
    points = _drawn(problem, theta, _SCREENED, rng)
    # The best of each slice of the prior, or all would lie in the fit's own basin.
    distances = np.sum(((points - theta) / (points.std(axis=0) + 1e-300)) ** 2, axis=1)
    slices = np.array_split(points[np.argsort(distances)], _BEST_STARTS)
    best = [min(part, key=height) for part in slices]
    return np.unique(np.vstack([images, points[:_DRAWN_STARTS], *best]), axis=0)
