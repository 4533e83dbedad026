"""Run weighted particles until their error is small enough, and bound log Z with the reverse runs."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pymc_z.errors import SamplingError
from pymc_z.evidence.estimate import Estimate
from pymc_z.evidence.ledger import Ledger
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.importance import Importance
from pymc_z.numerics.weights import effective_size, log_mean, log_sum, standard_error
from pymc_z.numerics.witnesses import Weigher

_MOST_PARTICLES = 2**24
_BOUND_GROUP = 16
OWN_REFERENCE = "Give a reference that is wider than the density everywhere, or leave reference= out."


@dataclass(frozen=True)
class Effort:
    """If ``generous``, a cheap model's final run goes past ``target_se``."""

    target_se: float
    max_evaluations: int
    ledger: Ledger = field(default_factory=Ledger)
    generous: bool = False

    def within(self, evaluations: float) -> "Effort":
        return replace(self, max_evaluations=int(evaluations))

    def aiming_at(self, target_se: float) -> "Effort":
        return replace(self, target_se=target_se)


def run_to_target(
    weigher: Weigher, dim: int, fewest: int, expected: Floats | None, effort: Effort, rng: np.random.Generator
) -> tuple[Any, Floats]:
    """The first particles, and all log weights. ``expected`` are weights like them, which size the run."""
    most = int(np.clip(effort.max_evaluations // weigher.evaluations, 64, _MOST_PARTICLES))

    def needed(log_weights: Floats | None) -> int:
        if log_weights is None:
            return min(fewest, most)
        ratio = min(standard_error(log_weights) / effort.target_se, 1e4)
        return int(min(max(1.2 * log_weights.size * ratio**2, fewest), most))

    run, wanted = effort.ledger.begin(weigher, dim, rng), min(needed(expected), 4 * fewest)
    while True:
        run.extend_to(wanted)
        log_weights = run.log_weights
        if standard_error(log_weights) <= effort.target_se or wanted >= most:
            break
        wanted = min(needed(log_weights), 8 * wanted)
    if not np.isfinite(log_weights).any():
        raise SamplingError(f"None of {wanted:,} draws from the reference has any density. {OWN_REFERENCE}")
    return run.x, log_weights


def interrupted(method: str, ledger: Ledger) -> Estimate | None:
    """From the blocks that had ended. A block's time does not depend on its weights, so they are unbiased."""
    runs = [run for run in ledger.runs if run.size > 1 and np.isfinite(run.log_weights).any()]
    if not runs:
        return None
    run = runs[-1]  # any before it was found wanting
    remedy = (
        "Repeat the call to resume it." if ledger.checkpoint else "With checkpoint= a run can be resumed."
    )
    problem = (
        f"The run was interrupted: this is the estimate from the {run.size:,} particles that had finished, "
        f"and it has not been checked. {remedy}"
    )
    weights = run.log_weights
    found = log_mean(weights), standard_error(weights)
    method = "importance" if isinstance(run.weigher, Importance) else method
    return Estimate(method, *found, [problem], ess=effective_size(weights), log_weights=weights)


def bounds(forward: Floats, backward: Floats) -> tuple[float, float]:
    """By Jensen, E log mean(w) ≤ log Z forwards, and E -log mean(1/w) ≥ log Z backwards from exact draws.

    Both hold among the particles that start inside the support, whose share is then added back.
    """
    alive = np.isfinite(forward)
    share_error = math.sqrt((1 - alive.mean()) / alive.sum())

    def lower(log_weights: Floats) -> float:
        groups = log_weights.size // _BOUND_GROUP
        means = log_sum(log_weights[: groups * _BOUND_GROUP].reshape(-1, _BOUND_GROUP)) - math.log(
            _BOUND_GROUP
        )
        if groups < 4 or not np.isfinite(means).all():
            return -math.inf
        return float(means.mean() - 3 * math.hypot(means.std(ddof=1) / math.sqrt(groups), share_error))

    log_share = math.log(alive.mean())
    return log_share + lower(forward[alive]), log_share - lower(-backward[backward > -np.inf])
