"""AIC and BIC of a fit, from its true likelihood."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.errors import ReliabilityWarning, quiet
from pymc_z.evidence.driver import TARGET_SE
from pymc_z.fitting.errors import MOST_PARAMETERS
from pymc_z.fitting.optimiser import frame_at
from pymc_z.results.criterion import Criterion
from pymc_z.runtime.blocks import threads

_MAXIMISERS = "mle", "pcd"
_AIM, _FINEST = 0.25, 2e-4  # errors of the log-likelihood of all the rows, and of one


def criteria(fitted: Any, data: Any, method: str, inherited: Sequence[Problem]) -> dict[str, Criterion]:
    problem = fitted.problem
    given: Any = {} if problem.parameters.by_row else None
    aim = max(_AIM / problem.n, _FINEST)
    with quiet(ReliabilityWarning):
        found = fitted.log_likelihood(data, given, 0, False, aim if aim < TARGET_SE else None)
    total, se = float(found.pointwise.sum()), problem.n * found.se
    problems = [*found.problems, *(p.within("It rests on a fit that is not reliable.") for p in inherited)]
    if not se <= (limit := thresholds.CRITERION_ERROR / 2):
        cause = f"The error of log Z counts once for each row, and leaves this uncertain by {2 * se:.2g}."
        remedy = "Heed only differences that are several times that."
        problems.append(Problem("imprecise", cause, remedy, 2 * se, 2 * limit))
    notes = []
    if method not in _MAXIMISERS:
        notes.append(
            f'A fit by "{method}" does not maximise the likelihood, so one by "mle" may score lower.'
        )
    if not all(isinstance(rv.owner.op, pm.Flat | pm.HalfFlat | pm.Uniform) for rv in problem.model.free_RVs):
        notes.append("The priors moved the estimate, and are left out of the likelihood and the count.")
    count, size = _parameter_count(fitted), _sample_size(problem)
    detail = f"log-likelihood {total:.2f}, {count:,} parameter{'s' * (count != 1)}"
    parts = {"AIC": (2.0, detail), "BIC": (math.log(size), f"{detail}, sample size {size:,}")}
    return {
        name: Criterion(count * penalty - 2 * total, 2 * se, name, text, problems, notes)
        for name, (penalty, text) in parts.items()
    }


def _parameter_count(fitted: Any) -> int:
    """The directions that change the distribution. Adding one number to all of a unit's levels does not."""
    problem = fitted.problem
    if problem.family and (sufficient := problem.family.sufficient):
        jacobian = problem.pulled_back(fitted.theta, np.eye(len(sufficient.names)))
        return int(np.linalg.matrix_rank(jacobian / (np.linalg.norm(jacobian, axis=0) + 1e-300)))
    if problem.has_hidden_units or problem.space.dim > MOST_PARAMETERS:
        return int(problem.space.dim)
    with threads(None), np.errstate(all="ignore"):
        return int(frame_at(problem, fitted.theta, 0, dense=True, prior=False).axes.shape[1])


def _sample_size(problem: Any) -> int:
    """Rows; or the units of a lone row. For graphs it is their pairs of nodes, as in R's ergm."""
    if problem.family and (sufficient := problem.family.sufficient):
        return int(problem.n * sufficient.units)
    return int(problem.n if problem.n > 1 else problem.dim)
