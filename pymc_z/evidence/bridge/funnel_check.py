"""The mass down a funnel's neck that a trace never reached, whichever way the funnel points.

A neck is where the density curves most sharply. Moves sized for the whole trace are rejected there, so the
deepest draws are moved on their own, with steps of their own size.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import rankdata

from pymc_z.evidence.bridge.trace_draws import TraceDraws
from pymc_z.montecarlo.annealing import Target, stationary_moves
from pymc_z.montecarlo.missed_mass import BY_CHANCE
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_moments
from pymc_z.montecarlo.weights import spread_sample
from pymc_z.runtime.arrays import Floats

_FIRST_PROBES, _PROBES, _NUDGES, _NUDGE = 1024, 4096, 4, 1e-3
_STIFFEST_AXES, _MOST_NECKS = 8, 3
_LEAST_CORRELATION = 0.15  # between depth and curvature
_PARALLEL = 0.8  # the correlation past which two depths measure one neck
_DEEP_SHARE, _WALKERS, _FEWEST_WALKERS = 0.2, 512, 16
_STEPS = (0.7, 0.2, 0.7)  # the same backwards, so that undoing a round keeps balance
_FIRST_ROUNDS, _ROUNDS = 2, 96
_DOF = 10.0
_POWER_STEPS = 6
_UNEVEN = 2.0  # the sharpest curvatures over the typical one; below this, one step size serves everywhere

Depth = Callable[[Floats], Floats]


def share_past(target: Target, draws: TraceDraws, rng: np.random.Generator) -> float:
    """The share of Z that lies deeper than the trace's deepest draws."""
    if _DEEP_SHARE * len(draws.flat) < _FEWEST_WALKERS:
        return 0.0
    x = spread_sample(draws.flat, _FIRST_PROBES)
    frame, half = _frame(x), len(x) // 2
    z, curvatures = frame.whiten(x), _curvature_ranks(target, frame, x, 1, rng)
    held_out_depths = z[half:] @ (z[:half].T @ curvatures[:half])
    share = 0.0
    if _correlations(held_out_depths, curvatures[half:]).max() > _LEAST_CORRELATION:
        necks = _straight_necks(target, frame, spread_sample(draws.flat, _PROBES), rng)
        share = 1 - float(np.prod([1 - _walked(target, draws, depth, rng) for depth in necks]))
    # The sharpest curvature rises down every neck, however many there are and however they bend.
    if target.has_gradient:
        sharpest = partial(_sharpest_curvature, target, frame, rng.standard_normal(target.dim))
        typical, high = np.quantile(sharpest(x[::4]), [0.5, 0.98])
        if high > _UNEVEN * typical:
            share = max(share, _walked(target, draws, sharpest, rng))
    return share


@np.errstate(invalid="ignore", over="ignore")  # at a wall
def _sharpest_curvature(target: Target, frame: Component, first: Floats, x: Floats) -> Floats:
    """The largest eigenvalue, in size, of the whitened Hessian at each of ``x``, by power iteration."""
    slopes, turns = target.density(x)[1], np.tile(first, (len(x), 1))
    for _ in range(_POWER_STEPS):
        nudges = _NUDGE * turns / (np.linalg.norm(turns, axis=1, keepdims=True) + 1e-300)
        turns = frame.whiten_slope(target.density(x + frame.colour(nudges) - frame.centre)[1] - slopes)
        turns = np.nan_to_num(turns).clip(-1e50, 1e50)
    return np.linalg.norm(turns, axis=1) / _NUDGE


def _frame(x: Floats) -> Component:
    return fit_moments(x, np.ones(len(x)), _DOF, size=len(x) / 2)


def _correlations(a: Floats, b: Floats) -> Floats:
    """Column by column; zero where one is constant."""
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    return (a * b).mean(axis=0) / (a.std(axis=0) * b.std(axis=0) + 1e-300)


def _curvature_ranks(
    target: Target, frame: Component, x: Floats, nudges: int, rng: np.random.Generator
) -> Floats:
    """Centred ranks, (n, columns), of the whole curvature and of that along each of the stiffest axes.

    The axes keep a sharply curved part of a model from hiding a neck in another. The whole needs no gradient.
    """
    shifts = frame.colour(_NUDGE * rng.standard_normal((nudges * len(x), target.dim))) - frame.centre
    points = np.tile(x, (nudges, 1))
    (ahead, slope_ahead), (behind, slope_behind) = (target.density(points + s) for s in (shifts, -shifts))
    with np.errstate(invalid="ignore", over="ignore"):  # at a wall
        bends = (ahead + behind).reshape(nudges, -1) - 2 * target.density.log_density(x)
        turns = np.nan_to_num(frame.whiten_slope(slope_ahead - slope_behind)).clip(-1e50, 1e50)
    axes = np.linalg.eigh(turns.T @ turns)[1][:, -_STIFFEST_AXES:]
    along = np.square(turns @ axes).reshape(nudges, len(x), -1).sum(axis=0)
    sizes = np.column_stack([np.nan_to_num(np.abs(bends).sum(axis=0)), along])
    return rankdata(sizes, axis=0) - (len(x) + 1) / 2


def _straight_necks(target: Target, frame: Component, x: Floats, rng: np.random.Generator) -> list[Depth]:
    """Distinct linear functions that predict a curvature, the best first."""
    z, curvatures = frame.whiten(x), _curvature_ranks(target, frame, x, _NUDGES, rng)
    directions = np.linalg.lstsq(z - z.mean(axis=0), curvatures, rcond=None)[0]
    depths = z @ directions
    fits, chosen = _correlations(depths, curvatures), list[int]()
    while len(chosen) < _MOST_NECKS and fits.max() > _LEAST_CORRELATION:
        chosen.append(int(fits.argmax()))
        fits[np.abs(_correlations(depths, depths[:, chosen[-1:]])) > _PARALLEL] = 0.0
    return [partial(_along, frame, directions[:, j]) for j in chosen]


def _along(frame: Component, direction: Floats, x: Floats) -> Floats:
    return frame.whiten(x) @ direction


def _walked(target: Target, draws: TraceDraws, depth: Depth, rng: np.random.Generator) -> float:
    """Kept below the depth that they start from, walkers spread in proportion to the mass on each side."""
    depths = depth(draws.flat)
    rim, lower, deepest = np.quantile(depths, [1 - _DEEP_SHARE, 1 - _DEEP_SHARE / 2, 1])
    if lower == deepest:  # a level top, or a stuck chain, which R-hat reports
        return 0.0
    x, deep = spread_sample(draws.flat[depths >= rim], _WALKERS), np.mean(depths >= rim)
    frame = Mixture([_frame(spread_sample(draws.flat[depths >= lower], _PROBES))])
    steps = target.first_step * np.array(_STEPS * (1 if target.has_gradient else 4))
    by_chance, share, good_rounds, now = BY_CHANCE / np.unique(depths).size, 0.0, 0, depth(x)
    for _ in range(_ROUNDS):
        moved = stationary_moves(target, frame, x, steps, rng)
        # The steps must suit the walkers that are furthest down, as it is they that go further.
        acceptance, reached = moved.acceptance[:, now >= np.quantile(now, 0.9)].mean(), depth(moved.x)
        kept = reached >= rim
        if not draws.usable.all():
            kept &= draws.storable(moved.x)
        x, now = np.where(kept[:, None], moved.x, x), np.where(kept, reached, now)
        past = np.mean(now > deepest)
        share = deep * past / (1 - past + deep * past) - by_chance
        if acceptance < target.target_accept / 2:
            steps = steps / 2
        elif (good_rounds := good_rounds + 1) >= _FIRST_ROUNDS and share <= 0:
            break
    return max(float(share), 0.0)
