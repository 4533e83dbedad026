"""Minimise an objective in coordinates that the data whiten, so that the units of a feature do not matter."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from pymc_z.fitting.noise import default_noise
from pymc_z.fitting.objective import Objective, penalised
from pymc_z.fitting.problem import FitProblem
from pymc_z.montecarlo import optimisers
from pymc_z.montecarlo.optimisers import Frame, Loss
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats, Integers
from pymc_z.runtime.locking import cached_property

FEW_PARAMETERS = 100
"""Up to this many, dense matrices over the parameters cost next to nothing."""

_MOST_LINEAR = 1000
_STEP = 1e-4
_ROUNDS, _LARGE_DATA = 12, 50_000
_SCIPY_STEPS, _ADAM_STEPS = 2000, 20_000


def _slopes(problem: FitProblem, theta: Floats, rows: Integers) -> Floats:
    return np.clip(np.nan_to_num(problem.energy_slopes(theta, problem.probes(rows), rows)), -1e100, 1e100)


def _gradient_changes(loss: Loss, theta: Floats, directions: Floats) -> Floats:
    """From one ``_STEP`` behind ``theta`` to one ahead, along each row of ``directions``."""
    changes = [loss(theta + _STEP * line)[1] - loss(theta - _STEP * line)[1] for line in directions]
    return np.reshape(changes, (-1, theta.size))


def curvature_along(loss: Loss, theta: Floats, axes: Floats) -> Floats:
    """The Hessian in the directions of the columns of ``axes``."""
    matrix = np.nan_to_num(_gradient_changes(loss, theta, axes.T) @ axes / (2 * _STEP), posinf=0, neginf=0)
    return (matrix + matrix.T) / 2


def prior_curvature(problem: FitProblem, theta: Floats, directions: Floats) -> Floats:
    """The change in the penalty's gradient along each row of ``directions``, for each row of data."""
    changes = _gradient_changes(problem.parameters.penalty, theta, directions)
    return np.nan_to_num(changes / (2 * _STEP) / problem.n, posinf=0, neginf=0)


def frame_at(
    problem: FitProblem, theta: Floats, own: int, *, dense: bool, floor: float = 0.0, prior: bool = True
) -> Frame:
    """By the covariance of ∂E/∂θ over the rows, which is the Fisher information near the answer.

    NCE's log Z, the ``own`` parameter, moves with the mean energy.
    """
    theta = theta[: theta.size - own]
    slopes = _slopes(problem, theta, problem.probe_rows(max(4096, 4 * theta.size) if dense else 512))
    if dense:
        curvature = np.abs(np.diag(prior_curvature(problem, theta, np.eye(theta.size)))) * prior
        frame = optimisers.whitening([slopes], curvature, floor)
        passed_over = len(slopes) < problem.n  # as a rare group may have been
        if passed_over and (frame.unknown & problem.parameters.moving).any():
            groups = (_slopes(problem, theta, rows) for rows in problem.all_rows(theta.size))
            frame = optimisers.whitening(groups, curvature, floor)
    else:
        curvature = np.abs(prior_curvature(problem, theta, np.ones((1, theta.size)))[0])
        scales = np.minimum(optimisers.scales(slopes, curvature), 1 / floor if floor else np.inf)
        frame = Frame(optimisers.Diagonal(scales), np.zeros(theta.size, bool))
    if not own:
        return frame
    follow = -(frame.axes.T @ slopes.mean(axis=0))[None]
    own_axes = sparse.csr_array(frame.axes) if dense else sparse.diags_array(frame.axes.scales)
    axes = sparse.block_array([[own_axes, None], [follow, np.ones((1, 1))]], format="csr")
    return Frame(axes.toarray() if dense else axes, np.append(frame.unknown, frame.unknown.any()))


@dataclass
class Optimiser:
    """The user's settings, the loss at every step so far, and the ``latest`` point."""

    problem: FitProblem
    choice: str
    batch_size: int | None
    learning_rate: float | None
    max_steps: int | None
    rng: np.random.Generator
    history: list[float] = field(default_factory=list)
    latest: Floats | None = None

    def reach(self, theta: Floats) -> None:
        self.latest = theta

    @property
    def small(self) -> bool:
        return self.problem.space.dim <= FEW_PARAMETERS

    @property
    def batch(self) -> int:
        """With few parameters the optimiser's noise should end well below the data's, so it grows with n."""
        return self.batch_size or (int(np.clip(self.problem.n // 50, 512, 2**15)) if self.small else 256)

    @cached_property
    def linear(self) -> bool:
        """Whether the energy is linear in θ, which makes every method's loss convex."""
        if self.problem.has_hidden_units:  # its slopes are many, and known to bend
            return False
        start, rows = self.problem.space.initial, self.problem.probe_rows(16)
        shifts = self.rng.uniform(0, 1, (2, start.size))
        first, second = (_slopes(self.problem, start + shift, rows) for shift in shifts)
        return bool(np.allclose(first, second, rtol=1e-9, atol=0))

    @property
    def dense(self) -> bool:
        """Whether to whiten in full. A linear energy's frame never goes stale, so it can be larger."""
        return self.small or (self.problem.space.dim <= _MOST_LINEAR and self.linear)

    @cached_property
    def noise(self) -> Any:
        """The default `Noise`, which all stages of a fit share. A discrete energy has none."""
        return None if self.problem.support.step else default_noise(self.problem, self.rng)

    def uses_adam(self, random: bool) -> bool:
        """With few parameters, holding any noise fixed and converging exactly is also the quicker way."""
        dear = not self.dense and (random or self.problem.has_hidden_units or self.problem.n > _LARGE_DATA)
        return dear if self.choice == "auto" else self.choice == "adam"

    @property
    def scipy_steps_left(self) -> int:
        return (self.max_steps or _SCIPY_STEPS) - len(self.history)

    def by_scipy(self, objective: Objective, theta: Floats, rounds: int = _ROUNDS) -> tuple[Floats, bool]:
        """Whitening afresh after each run, until one stays where it began."""
        progress.stage("Fitting")
        for _ in range(rounds):
            if (left := self.scipy_steps_left) <= 0:
                break
            axes = self.axes(theta, objective.own, 0.0)
            steps = left if self.linear else min(left, 500)
            theta, z = optimisers.lbfgs(objective, theta, axes, steps, self.history, seen=self.reach)
            if np.all(np.abs(z) < 1e-4):
                return theta, True
        return theta, False

    def axes(self, theta: Floats, own: int, floor: float) -> Any:
        # A network's idle units have tiny slopes, which say nothing of their scale.
        floor = 0.0 if self.linear else floor if self.small else 1.0
        return frame_at(self.problem, theta, own, dense=self.dense, floor=floor).axes

    def by_adam(
        self,
        minibatch: Callable[[Floats, int, np.random.Generator], tuple[float, Floats]],
        theta: Floats,
        *,
        falls: bool,
        spent: int = 0,
    ) -> tuple[Floats, bool]:
        progress.stage("Fitting by Adam")
        problem, size = self.problem, self.problem.space.dim
        rate = self.learning_rate or (0.05 / math.sqrt(max(size / 8, 1)) if self.dense else 0.01)

        def loss(point: Floats) -> tuple[float, Floats]:
            return penalised(problem, point, minibatch(point, self.batch, self.rng))

        axes, window = self.axes(theta, theta.size - size, 0.03), 250 if self.dense else 1000
        rough = isinstance(axes, optimisers.Diagonal) and not falls
        theta = theta.astype(problem.family.precision if problem.family and rough else float)
        steps = max((self.max_steps or _ADAM_STEPS) - spent, 0)
        return optimisers.adam(loss, theta, axes, rate, window, steps, self.history, falls, self.reach)
