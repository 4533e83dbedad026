"""Run weighted particles until their error is small enough, and bound log Z with the reverse runs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_z import progress
from pymc_z.errors import SamplingError
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.weights import log_sum, standard_error
from pymc_z.numerics.witnesses import Weigher

_NUMBERS_IN_A_BATCH = 2**21
_MOST_PARTICLES = 2**24
_KEPT_PARTICLES = 8192
_BOUND_GROUP = 16
OWN_REFERENCE = "Give a reference that is wider than the density everywhere, or leave reference= out."


@dataclass(frozen=True)
class Effort:
    target_se: float
    max_evaluations: int


def run_to_target(
    weigher: Weigher, dim: int, fewest: int, expected: Floats | None, effort: Effort, rng: np.random.Generator
) -> tuple[Any, Floats]:
    """The first particles, and all log weights. ``expected`` are weights like them, which size the run."""
    most = int(np.clip(effort.max_evaluations // weigher.evaluations, 64, _MOST_PARTICLES))
    batch = max(_NUMBERS_IN_A_BATCH // (dim + weigher.evaluations), 256)

    def needed(log_weights: Floats | None) -> int:
        if log_weights is None:
            return min(fewest, most)
        ratio = min(standard_error(log_weights) / effort.target_se, 1e4)
        return int(min(max(1.2 * log_weights.size * ratio**2, fewest), most))

    kept, parts, done = [], [], 0
    wanted = min(needed(expected), 4 * fewest)
    while True:
        progress.stage(f"Running {wanted:,} particles", wanted - done)
        while done < wanted:
            x, part = weigher.forward(min(batch, wanted - done), rng)
            kept.append(x[: max(_KEPT_PARTICLES - done, 0)].copy())
            parts.append(part)
            done += part.size
            progress.advance(part.size)
        log_weights = np.concatenate(parts)
        if standard_error(log_weights) <= effort.target_se or done >= most:
            break
        wanted = min(needed(log_weights), 8 * done)
    x = np.concatenate(kept)
    if not np.isfinite(log_weights).any():
        raise SamplingError(f"None of {done:,} draws from the reference has any density. {OWN_REFERENCE}")
    return x, log_weights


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
