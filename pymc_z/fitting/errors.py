"""Sandwich errors, A⁻¹ B A⁻ᵀ, and the test of convergence that comes with them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.errors import InputError
from pymc_z.fitting.discrete.unused import unused
from pymc_z.fitting.objective import Objective
from pymc_z.fitting.optimiser import frame_at, prior_curvature
from pymc_z.fitting.problem import FitProblem
from pymc_z.graph.layout import unflatten
from pymc_z.montecarlo.optimisers import Frame
from pymc_z.results.fit import Errors
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Flags, Floats

MOST_PARAMETERS = 3000
_ENOUGH_ROWS = 10
_FEW_AXES = 32  # to difference the gradient along these costs no more than a fit's own steps


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The covariance of θ is ``root @ root.T``, except for the ``unknown`` coordinates, which have none.

    ``distance`` is the largest element of one more Newton step, in standard errors. The covariance counts
    that step as an error too, so whatever noise the optimiser left is in it. ``rows`` is about how many rows
    each parameter rests on. Those that are ``idle`` have no error either, but by the model's own design.
    """

    root: Floats
    unknown: Flags
    distance: float
    is_minimum: bool
    rows: Floats
    idle: Any = False


def sandwich(build: Callable[[], Objective], theta: Floats, lost: Flags | None = None) -> Sandwich:
    """Parameters that are ``lost`` are known to have no estimate."""
    if theta.size > MOST_PARAMETERS:
        raise InputError(
            f"Standard errors need a dense matrix over the parameters, which is refused past "
            f"{MOST_PARAMETERS:,} of them; this model has {theta.size:,}. Refit on resampled rows instead."
        )
    objective = build()
    problem, size = objective.problem, objective.problem.space.dim
    frame = frame_at(problem, theta, objective.own, dense=True)
    frame = frame if lost is None else Frame(frame.axes, frame.unknown | lost)
    meat = objective.gradient_covariance(theta, frame.axes)
    prior = prior_curvature(problem, theta[:size], frame.axes[:size].T) @ frame.axes[:size]

    def over(steps: Any) -> tuple[Sandwich, Floats]:
        return _solved(
            objective, theta, frame, _differenced(objective, theta, frame.axes, steps), meat, prior
        )

    closed = problem.support.step and len(meat) > _FEW_AXES
    if closed and (hessian := objective.hessian(theta, frame.axes)) is not None:
        result, inverse = _solved(objective, theta, frame, hessian + prior, meat, prior)
    else:
        result, inverse = over(1e-4 if objective.smooth else _straight_steps(problem, theta, frame.axes))
    if problem.support.step:  # a discrete loss has no kinks, and few rows are met by simulating more
        idle = unused(problem) & result.unknown
        return replace(result, unknown=result.unknown & ~idle, idle=idle)
    if objective.smooth:
        # A loss with kinks, as a median's has, shows its true curvature only over a step of a few errors.
        fine, (coarse, coarse_inverse) = result, over(min(2 / math.sqrt(problem.n), 0.3))
        coarse_se, fine_se = (np.linalg.norm(each.root, axis=1) for each in (coarse, fine))
        wider, near = np.any(coarse_se > thresholds.KINKED_ERRORS * fine_se), thresholds.NEWTON_STEP["scipy"]
        mends = coarse.distance < near and (fine.distance > near or not fine.is_minimum or fine.unknown.any())
        if coarse.is_minimum and not coarse.unknown.any() and (wider or mends):
            result, inverse = coarse, coarse_inverse
    root, rows = _floored(objective, theta, result.root, inverse @ frame.axes.T, inverse @ prior @ inverse.T)
    return replace(result, root=root, rows=rows)


def _straight_steps(problem: FitProblem, theta: Floats, axes: Floats) -> Floats:
    """Long, to rise above the noise of accepting and rejecting, but short of where the energy bends in θ."""
    energies = partial(problem.row_energies, rows=problem.some_rows(1024))
    middle = energies(theta)
    bends = [np.std(energies(theta + 1e-3 * a) + energies(theta - 1e-3 * a) - 2 * middle) for a in axes.T]
    return np.fmin(0.1, 0.1e-6 / np.array(bends))


def _differenced(objective: Objective, theta: Floats, axes: Floats, steps: Any) -> Floats:
    bread = np.zeros((axes.shape[1],) * 2)
    progress.stage("Finding the errors", len(bread))
    for j, (axis, step) in enumerate(zip(axes.T, np.broadcast_to(steps, len(bread)), strict=True)):
        change = objective(theta + step * axis)[1] - objective(theta - step * axis)[1]
        bread[:, j] = axes.T @ change / (2 * step)
        progress.advance(1)
    return bread


def _solved(
    objective: Objective, theta: Floats, frame: Frame, bread: Floats, meat: Floats, prior: Floats
) -> tuple[Sandwich, Floats]:
    """With the inverse of the bread, from the frame's coordinates to θ's."""
    axes, many = frame.axes, np.full(theta.size, np.inf)
    gradient = axes.T @ objective(theta)[1]
    if not bread.size or not all(np.isfinite(part).all() for part in (bread, meat, gradient)):
        lost, distance = np.ones(theta.size, bool), math.inf if bread.size else 0.0
        return Sandwich(np.zeros((theta.size, 1)), lost, distance, not bread.size, many), 0 * axes
    # A prior counts as data with its own spread, or a parameter that only it fixes would have no error.
    root = np.column_stack([_root(meat), _root(prior / objective.problem.n)])
    symmetric = np.abs(bread - bread.T).max() < 1e-8 * np.abs(bread).max()
    left, values, right = np.linalg.svd(bread, hermitian=symmetric)
    signed = values * np.sum(left.T * right, axis=1) if symmetric else np.linalg.eigvals(bread).real
    curved = values > thresholds.FLAT_CURVATURE * max(values[0], 1e-2)
    inverse = axes @ (right[curved].T / values[curved]) @ left[:, curved].T
    lost = np.linalg.norm(axes @ right[~curved].T, axis=1) > 1e-3 * np.linalg.norm(axes, axis=1)
    root, newton = inverse @ root, inverse @ gradient
    distance = float(np.max(np.abs(newton) / (np.linalg.norm(root, axis=1) + 1e-300)))
    is_minimum = bool(signed.min() > -thresholds.FLAT_CURVATURE * values[0])
    root = np.column_stack([root, newton])
    return Sandwich(root, frame.unknown | lost, distance, is_minimum, many), inverse


def _root(covariance: Floats) -> Floats:
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky((covariance + covariance.T) / 2)
    if not covariance.any():
        return covariance[:, :0]
    values, vectors = np.linalg.eigh((covariance + covariance.T) / 2)
    return vectors * np.sqrt(np.maximum(values, 0))


def _floored(
    objective: Objective, theta: Floats, root: Floats, inverse: Floats, from_the_prior: Floats
) -> tuple[Floats, Floats]:
    """A row that fixes a parameter has no gradient left, and the meat misses it.

    So a parameter that rests on few rows gets no less than the error from the bread alone. Returns the
    covariance's new root, and each parameter's rows.
    """
    problem, size, own = objective.problem, objective.problem.space.dim, np.abs(np.diag(inverse)) + 1e-300
    lines, share = inverse / np.sqrt(own)[:, None], np.clip(1 - np.diag(from_the_prior) / own, 1e-3, 1)
    rows = np.full(theta.size, np.inf)
    # Each parameter moves once with the others following it, and once alone.
    both = np.vstack([lines[:size, :size], np.diag(np.sqrt(own[:size]))])
    bearing = _rows_bearing(objective, theta[:size], both).reshape(2, size).min(axis=0)
    rows[:size] = bearing / share[:size] ** 2
    lacking = np.maximum(1 / problem.n - np.sum(root**2, axis=1) / own, 0) * (rows < _ENOUGH_ROWS)
    return np.hstack([root, (lines.T * np.sqrt(lacking))[:, lacking > 0]]), rows


def _rows_bearing(objective: Objective, theta: Floats, lines: Floats) -> Floats:
    """(Σh)² / Σh² for each line in θ, where h is the square of what it does to ∇E at a row."""
    problem, rng = objective.problem, np.random.default_rng(0)
    reach = 0.05 * (problem.widths(theta) if objective.local else problem.centre_and_spread[1])
    total, squares = np.zeros((2, len(lines)))
    for rows in problem.all_rows(theta.size):
        u, h = problem.u[rows], np.zeros((rows.size, len(lines)))
        for step in reach * rng.choice([-1, 1], (min(problem.dim, 3), *u.shape)):
            ahead, behind = (problem.energy_slopes(theta, u + sign * step, rows) for sign in (1, -1))
            h += np.nan_to_num((ahead - behind) @ lines.T, posinf=0, neginf=0) ** 2
        total, squares = total + h.sum(axis=0), squares + np.sum(h**2, axis=0)
    return np.where(squares > 0, total**2 / squares, np.inf)


def natural_errors(problem: FitProblem, theta: Floats, spread: Sandwich) -> Errors:
    """In the variables' own coordinates, by the delta method."""
    size = problem.space.dim
    natural, slots = problem.space.natural_function(problem.model.free_RVs)

    def jacobian_at(point: Floats) -> Floats:
        steps = 1e-5 * (1 + np.abs(point))
        ahead, behind = (natural(point + sign * np.diag(steps))[1] for sign in (1, -1))
        return (ahead - behind).T / (2 * steps)

    jacobian, lost = jacobian_at(theta[:size]), (spread.unknown | spread.idle)[:size]
    se = np.linalg.norm(jacobian @ spread.root[:size], axis=1)
    if lost.any():  # a parameter that has run onto its bound no longer moves with its coordinate
        for slopes in jacobian, jacobian_at(np.where(lost, 0.0, theta[:size])):
            se[slopes[:, lost].any(axis=1)] = np.inf
    own = np.where(spread.unknown, np.inf, np.linalg.norm(spread.root, axis=1))[size:]
    return Errors(unflatten(se, slots), float(own[0]) if own.size else None)
