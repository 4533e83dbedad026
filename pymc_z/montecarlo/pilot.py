"""Pilot rounds: choose the reference, the schedule and the steps that a final run then holds fixed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.annealing import Annealer, Target, log_weights_of, stationary_moves
from pymc_z.montecarlo.mcmc.walks import far_walk
from pymc_z.montecarlo.missed_mass import missed_share
from pymc_z.montecarlo.mode_search.search import PARTICLES, ModeSearch, missing_peaks
from pymc_z.montecarlo.references.mixture import Mixture, Reference
from pymc_z.montecarlo.references.mixture_fit import fit_mixture, fit_moments
from pymc_z.montecarlo.schedule import Profile, profile_of, respaced
from pymc_z.montecarlo.weights import (
    effective_size,
    log_mean,
    normalised,
    power_for_size,
    record_weights,
    resample,
)
from pymc_z.runtime import limits, progress
from pymc_z.runtime.arrays import Floats

FEWEST_PARTICLES = 2048
"""A final run has at least this many, as fewer say too little about the tail of the weights."""

# The cost of a given error goes as (eᵛ - 1) / v in the variance v of the log weights, which is nearly flat
# below this; and the smaller v, the more the weights' own spread can be trusted.
_WANTED_VARIANCE = 0.3
_FEWEST_STEPS, _MOST_STEPS = 4, 8192
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 24
_CLOUD_MOVES, WALK = 4, 32
_WORTHWHILE_GAIN = 0.02
_CHANCES = 2  # refits in a row that may gain nothing
_DEFENSIVE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Pilots:
    """What to run, the log weights of every pilot round, and the evaluations that those cost.

    They were ``missing`` mass if the search had draws that the last of them could not have reached.
    """

    annealer: Annealer
    rounds: list[Floats]
    evaluations: int
    missing: bool = False


def covering_reference(
    target: Target, found: ModeSearch, rng: np.random.Generator
) -> tuple[Mixture, Mixture]:
    """A reference that covers the particles and every mode found, and the mixture that shapes moves."""
    x, weights = found.x, np.full(len(found.x), 1 / len(found.x))
    if found.crowded:
        # With modes still unseen, only a reference that favours none of them can find them all.
        peaks = np.array([peak.centre for peak in found.modes.peaks])
        points = np.concatenate([x, peaks])
        hull = fit_moments(points, np.concatenate([weights, np.full(len(peaks), 1 / len(peaks))]), 6.0)
        reference = Mixture([replace(hull, scale=1.3 * hull.scale)])
        return reference, Mixture([*reference.with_share(0.5), *fit_mixture(x, weights, rng).with_share(0.5)])
    fitted = fit_mixture(x, weights, rng)
    if len(fitted.components) > 2:
        # Such a density is no ellipsoid, and the last piece of a ridge must reach past the particles seen.
        fitted = Mixture([replace(c, dof=min(c.dof, 1.0 + 2 * target.dim)) for c in fitted.components])
    metric = Mixture([*fitted.components, *missing_peaks(fitted, target, found.modes, found.log_z)])
    # A wide, heavy-tailed share bounds the weights wherever the fit is too narrow.
    low, high = np.quantile(x, [0.002, 0.998], axis=0)
    wide = fit_moments(np.clip(x, low, high), weights, 3.0)
    wide = replace(wide, weight=_DEFENSIVE_SHARE, scale=wide.scale * (1 + 1 / math.sqrt(target.dim)))
    return Mixture([*metric.with_share(1 - _DEFENSIVE_SHARE), wide]), metric


def log_weight_variance(log_weights: Floats) -> float:
    """log(1 + the weights' relative variance), among the particles that have any weight."""
    alive = log_weights[np.isfinite(log_weights)]
    return math.log(alive.size / effective_size(alive)) if alive.size else math.inf


def _steps_wanted(steps: int, profile: Profile, variance: float) -> int:
    """With perfect moves the variance is barrier² / steps; what was observed also counts imperfect ones."""
    wanted = max(profile.barriers.sum() ** 2, steps * variance) / _WANTED_VARIANCE
    return math.ceil(np.clip(wanted, max(steps / 2, _FEWEST_STEPS), 4 * steps))


def affordable_steps(annealer: Annealer, evaluations: float) -> int:
    """The most steps with which a final run of the least size costs no more than this."""
    each = annealer.evaluations / annealer.steps.size
    return int(np.clip(evaluations / FEWEST_PARTICLES / each, _FEWEST_STEPS, _MOST_STEPS))


def moved(annealer: Annealer, x: Floats, moves: int, rng: np.random.Generator) -> Floats:
    """After moves that leave the target unchanged."""
    steps = np.full(moves * (1 if annealer.target.has_gradient else 4), annealer.steps[-1])
    return stationary_moves(annealer.target, annealer.metric, x, steps, rng, annealer.most_leapfrogs).x


def wandered(
    annealer: Annealer, found: ModeSearch, x: Floats, log_weights: Floats, rng: np.random.Generator
) -> ModeSearch:
    """A run's own particles after a long walk, which takes some of them past the reference's reach.

    The run's own moves get into funnels and between modes; long trajectories then follow ridges.
    """
    if not np.isfinite(log_weights[: len(x)]).any():
        return found
    walkers = moved(annealer, x[resample(log_weights[: len(x)], PARTICLES // 2, rng)], WALK, rng)
    evaluations = FEWEST_PARTICLES * annealer.evaluations / 2
    return found.only(far_walk(annealer.target, found.modes.peaks, walkers, evaluations, rng))


def clouds(
    annealer: Annealer, x: Floats, log_weights: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """Resampled and moved, a lone heavy particle becomes a cloud that a reference can be fitted to."""
    own = log_weights[: len(x)]
    flattened = own * power_for_size(own, np.isfinite(own).sum() / 32)
    return moved(annealer, x[resample(flattened, count, rng)], _CLOUD_MOVES, rng)


def refitted(
    annealer: Annealer, found: ModeSearch, x: Floats, log_weights: Floats, rng: np.random.Generator
) -> Annealer:
    """With a reference fitted to a run's particles, and to the search's too if the run missed some."""
    cloud = clouds(annealer, x, log_weights, 2 * PARTICLES, rng)
    if log_weight_variance(log_weights) > 2 or missed_share(annealer, found, log_weights, rng) > 0.01:
        cloud = np.concatenate([cloud, found.x])
    found = replace(found, x=cloud, log_z=log_mean(log_weights))
    reference, metric = covering_reference(annealer.target, found, rng)
    return replace(annealer, reference=reference, metric=metric)


def _gain(new: Reference, old: Reference, x: Floats, log_weights: Floats) -> float:
    """The fall in KL divergence from the target, less its error, by particles that neither fit saw."""
    weights = normalised(log_weights)
    x, weights = x[weights > 0], weights[weights > 0]
    gains = np.clip(new.log_density(x) - old.log_density(x), -50, 50)
    return float(weights @ gains - np.sqrt(np.mean(weights) * weights @ (gains - weights @ gains) ** 2))


def run_pilots(
    target: Target,
    found: ModeSearch,
    given: Reference | None,
    budget: int,
    rng: np.random.Generator,
    metric: Mixture | None = None,
) -> Pilots:
    """Alternate short runs with refitting, until one run's settings need no change.

    Refitting goes on for as long as it pays, which lets the reference creep along a curved ridge or down a
    funnel. Only then is the path made as long as it needs to be.
    """
    reference = given
    if reference is None or metric is None:
        fitted, metric = covering_reference(target, found, rng)
        reference = given or fitted
    refitting = not (given or found.crowded)
    betas = np.linspace(0, 1, 9) ** (1.5 if refitting else 4)
    annealer = Annealer(target, reference, metric, betas, np.full(8, 0.7 * target.first_step))
    if (room := limits.left(annealer.cost)) < _LEAST_ROUNDS * PARTICLES * annealer.evaluations:
        return _without_moves(annealer, room, rng)
    rounds, spent, chances = [], 0, _CHANCES if refitting else 0
    before: Annealer | None = None
    missing = False
    for turn in range(1, _MOST_ROUNDS + 1):
        steps = annealer.steps.size
        progress.stage(f"Pilot round {turn}, {steps} temperatures")
        passage = annealer.passage(annealer.reference.draw(PARTICLES, rng), rng)
        rounds.append(log_weights := log_weights_of(annealer.betas, passage.log_ratios))
        record_weights(f"pilot round {turn}", log_weights)
        spent += PARTICLES * annealer.evaluations
        room = limits.left(annealer.cost)
        left = min(budget - spent, room)
        if not np.isfinite(log_weights).any() or turn == _MOST_ROUNDS or spent > left:
            break
        profile, variance = profile_of(annealer.betas, passage), log_weight_variance(log_weights)
        # The limits must also hold the next round and the checks, which cost twice as much as a short run.
        count = min(
            _steps_wanted(steps, profile, variance), affordable_steps(annealer, min(left / 2, room / 4))
        )
        if before:
            gain = _gain(annealer.reference, before.reference, passage.x, log_weights)
            chances = _CHANCES if gain > _WORTHWHILE_GAIN * (1 + profile.barriers.sum()) else chances - 1
        missing = refitting and variance < 2 and missed_share(annealer, found, log_weights, rng) > 0.01
        refit = chances > 0 and (variance > _WANTED_VARIANCE / 3 or missing) and turn < _MOST_ROUNDS - 4
        off_target = abs(np.median(profile.acceptance) - target.target_accept) > 0.25
        unsteady = off_target and variance > _WANTED_VARIANCE
        if turn > 1 and not refit and not unsteady and count < 1.6 * steps:
            break
        if refit:  # rounds that only serve a fit may be rougher than the final run
            count = min(count, max(math.ceil(1.3 * steps), math.ceil(profile.barriers.sum() ** 2)))
            before, annealer = annealer, refitted(annealer, found, passage.x, log_weights, rng)
        else:
            before = None
        annealer = respaced(annealer, profile, count)
    return Pilots(annealer, rounds, spent, missing)


def _without_moves(annealer: Annealer, room: float, rng: np.random.Generator) -> Pilots:
    """With ``room`` for so few evaluations, importance sampling makes the most of them."""
    limits.fell_short(annealer.cost)
    annealer = replace(annealer, betas=np.array([0.0, 1.0]), steps=annealer.steps[-1:], most_leapfrogs=1)
    count = int(np.clip(room / 16 / annealer.evaluations, 16, PARTICLES))
    record_weights("a pilot run", log_weights := annealer.forward(count, rng)[1])
    return Pilots(annealer, [log_weights], count * annealer.evaluations)
