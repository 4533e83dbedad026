"""Adam, with a check that it has reached a minimum and not merely slowed down.

On a plateau or in a narrow valley the mean gradient is lost in a minibatch's noise, and Adam seems to have
settled. L-BFGS on a fixed sample has no such noise, and goes on.
"""

import numpy as np

from pymc_z.diagnostics import thresholds
from pymc_z.diagnostics.problem import Problem
from pymc_z.fitting.minima.multistart import descended_while_it_helps, tolerance
from pymc_z.fitting.minima.samples import CaseSample
from pymc_z.fitting.objective import CaseObjective
from pymc_z.fitting.optimiser import Optimiser
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_RUNS, _ROUNDS = 3, 8
_BATCHES_FITTED, _BATCHES_CHECKED = 8, 32


def past_stalls(
    optimiser: Optimiser, objective: CaseObjective, theta: Floats
) -> tuple[Floats, bool, list[Problem]]:
    """The end, whether Adam settled there, and the problem if it had only stalled."""
    before = len(optimiser.history)
    for _ in range(_RUNS):
        spent = len(optimiser.history) - before
        theta, settled = optimiser.by_adam(objective.minibatch, theta, falls=True, spent=spent)
        # With few parameters, a Newton step judges convergence.
        if not settled or optimiser.dense:
            return theta, settled, []
        progress.stage("Checking for a stall")
        (rng,) = optimiser.rng.spawn(1)
        quick = CaseSample(objective, _BATCHES_FITTED * optimiser.batch, rng)
        check = CaseSample(objective, _BATCHES_CHECKED * optimiser.batch, rng)
        lower = descended_while_it_helps(optimiser, quick, check, theta, _ROUNDS)
        gain = check(theta)[0] - lower.loss
        error = np.std(check.losses(theta) - check.losses(lower.theta)) / np.sqrt(check.size)
        if not gain > (limit := max(tolerance(quick), thresholds.STALL_ERRORS * error)):
            return theta, True, []
        theta = lower.theta
    cause = (
        "The fit has stalled short of a minimum: each time Adam settled, another optimiser lowered the loss, "
        f"last by {gain:.2g} a row."
    )
    remedy = "Fit again with initvals=fit.params and a larger batch_size, or use optimizer='scipy'."
    return theta, True, [Problem("not_converged", cause, remedy, gain, limit)]
