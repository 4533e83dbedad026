"""How many rows each parameter's error rests on, and a floor for the error where they are few."""

import numpy as np

from pymc_z.fitting.objective import Objective
from pymc_z.runtime.arrays import Floats

_ENOUGH_ROWS = 10


def mended(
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
    rows[:size] = (
        _rows_bearing(objective, theta[:size], both).reshape(2, size).min(axis=0) / share[:size] ** 2
    )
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
            change = problem.energy_slopes(theta, u + step, rows) - problem.energy_slopes(
                theta, u - step, rows
            )
            h += np.nan_to_num(change @ lines.T, posinf=0, neginf=0) ** 2
        total, squares = total + h.sum(axis=0), squares + np.sum(h**2, axis=0)
    return np.where(squares > 0, total**2 / squares, np.inf)
