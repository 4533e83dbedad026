"""The mass down a funnel's neck that a trace never reached, whichever way the funnel points.

A neck is where the density curves most sharply. Moves sized for the whole trace are rejected there, so the
deepest draws are moved on their own, with steps of their own size.
"""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

from pymc_z.evidence.trace_draws import TraceDraws
from pymc_z.numerics.annealing import Annealer, Passage, Target
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.mixture import Component, Mixture
from pymc_z.numerics.mixture_fit import fit_moments
from pymc_z.numerics.weights import spread_sample
from pymc_z.numerics.witnesses import BY_CHANCE

_PROBES, _NUDGE = 2048, 1e-3
_LEAST_CORRELATION = 0.15  # between depth and curvature
_DEEP_SHARE, _WALKERS, _FEWEST_WALKERS = 0.2, 512, 16
_STEPS = (0.7, 0.2, 0.7)  # the same backwards, so that undoing a round keeps balance
_FIRST_ROUNDS, _ROUNDS = 2, 32
_DOF = 10.0

Gauge = Callable[[Floats], Floats]


def share_past(target: Target, draws: TraceDraws, rng: np.random.Generator) -> float:
    """The share of Z that lies deeper than the trace's deepest draw."""
    if _DEEP_SHARE * len(draws.flat) < _FEWEST_WALKERS:
        return 0.0
    return max((_walked(target, draws, depth, rng) for depth in _gauges(target, draws, rng)), default=0.0)


def _frame(x: Floats) -> Component:
    return fit_moments(x, np.ones(len(x)), _DOF, size=len(x) / 2)


def _gauges(target: Target, draws: TraceDraws, rng: np.random.Generator) -> list[Gauge]:
    """Those that rise with the curvature, of the best linear one and log p, which follows a bent neck."""
    x, log_p = spread_sample(draws.flat, _PROBES), spread_sample(draws.log_p[draws.usable], _PROBES)
    frame, height = _frame(x), target.density.log_density
    z, nudges = frame.whiten(x), _NUDGE * rng.standard_normal(x.shape)
    bends = height(frame.colour(z + nudges)) + height(frame.colour(z - nudges)) - 2 * log_p
    # Ranks, as a wall or a level stretch makes a curvature infinite or zero.
    curvature = rankdata(np.nan_to_num(np.abs(bends))) - (len(x) + 1) / 2
    half = len(x) // 2
    direction = curvature[:half] @ z[:half]
    gauges: list[tuple[Gauge, Floats]] = [
        (lambda points: frame.whiten(points) @ direction, z @ direction),
        (height, log_p),
    ]
    with np.errstate(invalid="ignore", divide="ignore"):
        return [
            gauge
            for gauge, depths in gauges
            if np.corrcoef(depths[half:], curvature[half:])[0, 1] > _LEAST_CORRELATION
        ]


def _walked(target: Target, draws: TraceDraws, depth: Gauge, rng: np.random.Generator) -> float:
    """Kept below the depth that they start from, walkers spread in proportion to the mass on each side."""
    depths = depth(draws.flat)
    rim, lower, deepest = np.quantile(depths, [1 - _DEEP_SHARE, 1 - _DEEP_SHARE / 2, 1])
    x = spread_sample(draws.flat[depths >= rim], _WALKERS)
    frame = Mixture([_frame(spread_sample(draws.flat[depths >= lower], _PROBES))])
    steps = target.first_step * np.array(_STEPS * (1 if target.has_gradient else 4))
    mover, share = Annealer(target, frame, frame, np.ones(steps.size + 1), steps), 0.0
    for turn in range(1, _ROUNDS + 1):
        after = Passage.join(list(mover.run(x, rng))).x
        kept = depth(after) >= rim
        if not draws.usable.all():
            kept &= draws.storable(after)
        x = np.where(kept[:, None], after, x)
        past = np.mean(depth(x) > deepest)
        share = _DEEP_SHARE * past / (1 - past + _DEEP_SHARE * past) - BY_CHANCE / len(depths)
        if turn >= _FIRST_ROUNDS and share <= 0:
            return 0.0
    return float(share)
