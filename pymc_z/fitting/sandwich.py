"""Sandwich errors, A⁻¹ B A⁻ᵀ, and the test of convergence that comes with them."""

import math
from dataclasses import dataclass

import numpy as np

from pymc_z import progress
from pymc_z.errors import InputError
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import frame_at, prior_curvature
from pymc_z.numerics.arrays import Flags, Floats

MOST_PARAMETERS = 3000
_FLAT = 1e-6


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The covariance of θ is ``root @ root.T``, except for the ``unknown`` coordinates, which have none.

    ``distance`` is the largest element of one more Newton step, in standard errors. The covariance counts
    that step as an error too, so whatever noise the optimiser left is in it.
    """

    root: Floats
    unknown: Flags
    distance: float
    is_minimum: bool


def sandwich(objective: Objective, theta: Floats) -> Sandwich:
    if theta.size > MOST_PARAMETERS:
        raise InputError(
            f"Standard errors need a dense matrix over the parameters, which is refused past "
            f"{MOST_PARAMETERS:,} of them; this model has {theta.size:,}. Refit on resampled rows instead."
        )
    fine = _with_difference(objective, theta, objective.difference)
    if objective.difference > 0.01:
        return fine
    # A loss with kinks, as a median's has, shows its true curvature only over a step of a few errors.
    coarse = _with_difference(objective, theta, min(2 / math.sqrt(objective.problem.n), 0.3))
    wider = np.any(np.linalg.norm(coarse.root, axis=1) > 1.3 * np.linalg.norm(fine.root, axis=1))
    sound = coarse.is_minimum and not coarse.unknown.any()
    mends = coarse.distance < 0.3 and (fine.distance > 0.3 or not fine.is_minimum or fine.unknown.any())
    return coarse if sound and (wider or mends) else fine


def _with_difference(objective: Objective, theta: Floats, step: float) -> Sandwich:
    problem, size = objective.problem, objective.problem.space.dim
    frame = frame_at(problem, theta, objective.own, dense=True)
    axes, bread = frame.axes, np.zeros((frame.axes.shape[1],) * 2)
    progress.stage("Finding the errors", len(bread))
    for j, axis in enumerate(axes.T):
        bread[:, j] = (
            axes.T @ (objective(theta + step * axis)[1] - objective(theta - step * axis)[1]) / (2 * step)
        )
        progress.advance(1)
    gradient, meat = axes.T @ objective(theta)[1], objective.gradient_covariance(theta, axes)
    if not bread.size or not all(np.isfinite(part).all() for part in (bread, meat, gradient)):
        return Sandwich(
            np.zeros((theta.size, 1)),
            np.ones(theta.size, bool),
            math.inf if bread.size else 0.0,
            not bread.size,
        )
    # A prior counts as data with its own spread, or a parameter that only it fixes would have no error.
    prior = prior_curvature(problem, theta[:size], axes[:size].T) @ axes[:size]
    root = np.column_stack([_root(meat), _root(prior / problem.n)])
    left, values, right = np.linalg.svd(bread)
    curved = values > _FLAT * max(values[0], 1e-2)
    inverse = axes @ (right[curved].T / values[curved]) @ left[:, curved].T
    lost = np.linalg.norm(axes @ right[~curved].T, axis=1) > 1e-3 * np.linalg.norm(axes, axis=1)
    root, newton = inverse @ root, inverse @ gradient
    distance = np.max(np.abs(newton) / (np.linalg.norm(root, axis=1) + 1e-300))
    is_minimum = bool(np.linalg.eigvals(bread).real.min() > -_FLAT * values[0])
    return Sandwich(np.column_stack([root, newton]), frame.unknown | lost, float(distance), is_minimum)


def _root(covariance: Floats) -> Floats:
    values, vectors = np.linalg.eigh((covariance + covariance.T) / 2)
    return vectors * np.sqrt(np.maximum(values, 0))
