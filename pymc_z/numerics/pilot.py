"""Pilot rounds: choose the reference, the schedule and the steps that a final run then holds fixed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z import progress
from pymc_z.numerics.annealing import Annealer, Passage, Target, log_weights_of
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.mixture import Mixture, Reference
from pymc_z.numerics.mixture_fit import fit_mixture, fit_moments
from pymc_z.numerics.schedule import Profile, profile_of, respaced
from pymc_z.numerics.survey import PARTICLES, Survey, missing_peaks
from pymc_z.numerics.weights import effective_size, log_mean, normalised, power_for_size
from pymc_z.numerics.witnesses import unseen_share

FEWEST_PARTICLES = 2048
"""A final run has at least this many, as fewer say too little about the tail of the weights."""

# The cost of a given error goes as (eᵛ - 1) / v in the variance v of the log weights, which is nearly flat
# below this; and the smaller v, the more the weights' own spread can be trusted.
_WANTED_VARIANCE = 0.3
_FEWEST_STEPS, _MOST_STEPS = 4, 8192
_MOST_ROUNDS = 10
_DEFENSIVE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Plan:
    """What to run, the log weights of every pilot round, and the evaluations that those cost."""

    annealer: Annealer
    rounds: list[Floats]
    evaluations: int


def covering_reference(
    target: Target, found: Survey, x: Floats, weights: Floats, log_z: float, rng: np.random.Generator
) -> tuple[Mixture, Mixture]:
    """A reference that covers the particles and every mode found, and the mixture that shapes moves."""
    if found.crowded:
        # With modes still unseen, only a reference that favours none of them can find them all.
        peaks = np.array([peak.centre for peak in found.modes.peaks])
        points = np.concatenate([x, peaks])
        hull = fit_moments(points, np.concatenate([weights, np.full(len(peaks), 1 / len(peaks))]), 6.0)
        reference = Mixture([replace(hull, scale=1.3 * hull.scale)])
        return reference, Mixture([*reference.with_share(0.5), *fit_mixture(x, weights, rng).with_share(0.5)])
    fitted = fit_mixture(x, weights, rng)
    metric = Mixture([*fitted.components, *missing_peaks(fitted, target, found.modes, log_z)])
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


def plan(
    target: Target, found: Survey, given: Reference | None, budget: int, rng: np.random.Generator
) -> Plan:
    """Alternate short runs with refitting, until one run's settings need no change."""
    weights = np.full(len(found.x), 1 / len(found.x))
    fitted, metric = covering_reference(target, found, found.x, weights, found.log_z, rng)
    betas = np.linspace(0, 1, 9) ** (4 if given or found.crowded else 1.5)
    annealer = Annealer(target, given or fitted, metric, betas, np.full(8, 0.7 * target.first_step))
    rounds, spent, refits, keep_survey = [], 0, 0 if given or found.crowded else 2, False
    for turn in range(1, _MOST_ROUNDS + 1):
        steps = annealer.steps.size
        progress.stage(f"Pilot round {turn}, {steps} temperatures")
        passage = Passage.join(list(annealer.run(annealer.reference.draw(PARTICLES, rng), rng)))
        rounds.append(log_weights := log_weights_of(annealer.betas, passage.log_ratios))
        spent += PARTICLES * annealer.evaluations
        if not np.isfinite(log_weights).any():
            break
        profile, variance = profile_of(annealer.betas, passage), log_weight_variance(log_weights)
        if not (given or found.crowded or keep_survey) and turn > 1 and variance < 2:
            keep_survey = unseen_share(annealer, found, log_weights, rng) > 0.01
            refits += keep_survey
        count = min(_steps_wanted(steps, profile, variance), affordable_steps(annealer, (budget - spent) / 2))
        refit = refits > 0 and (variance > _WANTED_VARIANCE / 3 or keep_survey)
        steady = (
            abs(np.median(profile.acceptance) - target.target_accept) < 0.25 or variance < _WANTED_VARIANCE
        )
        if (
            (turn > 1 and not refit and steady and count < 1.6 * steps)
            or turn == _MOST_ROUNDS
            or spent > budget / 2
        ):
            break
        annealer = respaced(annealer, profile, count)
        if refit and (variance < 2 or turn > 3):
            x, weights = _pooled(found, passage, log_weights, keep_survey or variance > 2)
            fitted, metric = covering_reference(target, found, x, weights, log_mean(log_weights), rng)
            annealer, refits = replace(annealer, reference=fitted, metric=metric), refits - 1
    return Plan(annealer, rounds, spent)


def _pooled(found: Survey, passage: Passage, log_weights: Floats, keep_survey: bool) -> tuple[Floats, Floats]:
    alive = np.isfinite(log_weights)
    x, log_weights = passage.x[alive], log_weights[alive]
    weights = normalised(log_weights * power_for_size(log_weights, alive.sum() / 4))
    if not keep_survey and alive.sum() > PARTICLES / 4:
        return x, weights
    share = 0.6 * alive.mean()
    return np.concatenate([x, found.x]), np.append(
        share * weights, np.full(len(found.x), (1 - share) / len(found.x))
    )
