"""Pilots for a `CurveRun`: its legs, their moves and their spacing, which the final run then holds fixed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.errors import SamplingError
from pymc_z.montecarlo import pilot
from pymc_z.montecarlo.annealing import Annealer, Passage, Target, log_weights_of
from pymc_z.montecarlo.curve.run import CurveRun, Family, Leg
from pymc_z.montecarlo.mode_search.search import PARTICLES, ModeSearch
from pymc_z.montecarlo.pilot import FEWEST_PARTICLES, log_weight_variance
from pymc_z.montecarlo.references.mixture_fit import fit_mixture
from pymc_z.montecarlo.schedule import profile_of, respaced
from pymc_z.montecarlo.weights import power_for_size, resample
from pymc_z.runtime import progress
from pymc_z.runtime.arrays import Floats

_KEPT_SHARE = 0.7  # of the effective particles, in one stage
_LONGEST_LEG, _MOST_STAGES_IN_A_LEG, _MOST_LEGS = 2.0, 8, 256
_FEWEST_MOVES = 3
_WANTED_VARIANCE, _TOLERATED_VARIANCE = 0.5, 1.0
_REHEARSALS = 3


@dataclass(frozen=True, eq=False)
class _Scouted:
    """A leg with few stops, and the barrier crossed by each of them."""

    leg: Leg
    crossed: Floats

    def spaced(self, density: float, marks: Floats) -> Leg:
        """With about ``density`` steps for each unit of barrier, and a stop at each mark on its way."""
        betas = self.leg.betas
        count = max(math.ceil(density * self.crossed[-1]), _FEWEST_MOVES)
        inner = np.interp(np.linspace(0, self.crossed[-1], count + 1)[1:-1], self.crossed, betas)
        stops = np.unique([betas[0], *inner, *marks[(marks > betas[0]) & (marks < betas[-1])], betas[-1]])
        return replace(self.leg, betas=stops, steps=np.interp(stops[1:], betas[1:], self.leg.steps))


def no_likelihood(beta: float) -> SamplingError:
    return SamplingError(f"No particle from β = {beta:.3g} has any likelihood. Begin betas= higher.")


def _mixed(
    leg: Leg, beta: float, x: Floats, step: float, rng: np.random.Generator
) -> tuple[Floats, Floats, float]:
    """After moves at ``beta``: the particles, their log-likelihoods, and a better step."""
    annealer = leg.annealer
    target, moves = annealer.target, 2 if annealer.target.has_gradient else 8
    for turn in range(8):
        mover = replace(annealer, betas=np.full(moves + 1, beta / leg.power), steps=np.full(moves, step))
        passage = Passage.join(list(mover.run(x, rng)))
        miss = float(passage.acceptance.mean()) - target.target_accept
        x, step = passage.x, min(step * math.exp(2 * miss), 1.5)
        if turn and miss > -0.15:
            break
    return x, passage.log_ratios[-1] / leg.power, step


def _scout(family: Family, x: Floats, start: float, end: float, rng: np.random.Generator) -> list[_Scouted]:
    """Sequential Monte Carlo from ``x``, draws at ``start``. A leg at most doubles β, so its shape lasts."""
    scouted: list[_Scouted] = []
    step = 0.7 * family.target(0.0, start).first_step
    while start < end:
        metric = fit_mixture(x, np.full(len(x), 1 / len(x)), rng)
        leg = Leg(family, max(end, 1.0), metric, np.array([start]), np.zeros(0))
        log_likelihoods = leg.forward(x, rng)[1][0]
        betas, crossed, steps = [start], [0.0], list[float]()
        hurried = len(scouted) == _MOST_LEGS
        limit = end if hurried or not start else min(_LONGEST_LEG * start, end)
        while betas[-1] < limit and len(steps) < (_MOST_STAGES_IN_A_LEG if start else 1):
            increments = (limit - betas[-1]) * log_likelihoods
            if not (alive := np.isfinite(increments).sum()):
                raise no_likelihood(start)
            share = 1.0 if hurried else power_for_size(increments, _KEPT_SHARE * alive)
            beta = limit if share == 1 else betas[-1] + share * (limit - betas[-1])
            betas.append(max(beta, math.nextafter(betas[-1], math.inf)))
            crossed.append(crossed[-1] + math.sqrt(max(log_weight_variance(share * increments), 1e-12)))
            parents = x[resample(share * increments, PARTICLES, rng)]
            x, log_likelihoods, step = _mixed(leg, beta, parents, step, rng)
            steps.append(step)
        scouted.append(
            _Scouted(replace(leg, betas=np.array(betas), steps=np.array(steps)), np.array(crossed))
        )
        x, start = family.carried(x, start, betas[-1]), betas[-1]
        x = x[np.isfinite(x).all(axis=1)]
    return scouted


def plan_opening(
    target: Target, found: ModeSearch, budget: int, rng: np.random.Generator
) -> tuple[Annealer, int]:
    """The way to the first β, and the evaluations that its pilots cost.

    Every row inherits what it misses of a prior's long tails, and it is cheap beside the legs. So it is made
    as `ais` makes its second attempt: with a reference that reaches further, and more steps.
    """
    first = pilot.run_pilots(target, found, None, budget, rng)
    annealer, spent = first.annealer, first.evaluations + 2 * PARTICLES * first.annealer.evaluations
    passage = Passage.join(list(annealer.run(annealer.reference.draw(2 * PARTICLES, rng), rng)))
    run = passage.x, log_weights_of(annealer.betas, passage.log_ratios)
    if not np.isfinite(run[1]).any():
        return annealer, spent
    if not found.crowded:
        annealer = pilot.refitted(
            annealer, found.joined_by(pilot.wandered(annealer, found, *run, rng).x), *run, rng
        )
    steps = max(min(4 * annealer.steps.size, pilot.affordable_steps(annealer, budget)), annealer.steps.size)
    return respaced(annealer, profile_of(annealer.betas, passage), steps), spent


def plan_curve(
    family: Family, opening: Annealer, marks: Floats, budget: int, rng: np.random.Generator
) -> tuple[CurveRun, int]:
    """The run and the evaluations that its rehearsals cost."""
    progress.stage("Scouting the curve")
    x, log_weights = opening.forward(2 * PARTICLES, rng)
    if not np.isfinite(log_weights).any():
        raise no_likelihood(marks[0])
    scouted = _scout(family, x[resample(log_weights, PARTICLES, rng)], marks[0], marks[-1], rng)

    def run_with(density: float) -> CurveRun:
        return CurveRun(opening, [part.spaced(density, marks) for part in scouted], marks)

    # With perfect moves the variance of the log weights is barrier² / steps. Real ones about double it.
    barrier, spent = sum(part.crossed[-1] for part in scouted), 0
    density, at_first = 2 * barrier / _WANTED_VARIANCE, log_weight_variance(log_weights)
    cost = run_with(1000 / barrier).evaluations * barrier / 1000  # for each unit of density, at most
    for turn in range(_REHEARSALS + 1):
        most = (budget - spent) / (1.25 * FEWEST_PARTICLES * cost)
        run = run_with(min(density, most))
        if density >= most or turn == _REHEARSALS:
            break
        progress.stage(f"Pilot round {turn + 1}, {sum(leg.steps.size for leg in run.legs)} temperatures")
        variance = max(map(log_weight_variance, run.read(PARTICLES // 2, rng).log_weights)) - at_first
        spent += PARTICLES // 2 * run.evaluations
        if variance < _TOLERATED_VARIANCE:
            break
        density *= min(variance / _WANTED_VARIANCE, 4.0)
    return run, spent
