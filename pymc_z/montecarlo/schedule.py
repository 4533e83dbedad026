"""Read an annealing run, and space the next one's temperatures by what it showed."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.annealing import Annealer, Passage
from pymc_z.montecarlo.mcmc.step_size import LONGEST_TYPICAL_STEP, adapted
from pymc_z.montecarlo.weights import log_sum
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, eq=False)
class Profile:
    """For each step of a run: the barrier crossed, the acceptance rate, and the ESS share after it."""

    barriers: Floats
    acceptance: Floats
    ess_share: Floats


@np.errstate(over="ignore")  # a log weight near the least float doubles to -inf
def profile_of(betas: Floats, passage: Passage) -> Profile:
    """A step's barrier is √log(E g² / (E g)²) for its weight factor g (Syed et al., arXiv 2408.12057)."""
    total = passage.log_ratios.shape[1]
    alive = np.isfinite(passage.log_ratios[0])  # what is lost at the start, no spacing can save
    increments = np.diff(betas)[:, None] * passage.log_ratios[:-1, alive]
    after = np.cumsum(increments, axis=0)
    sizes = np.exp(2 * log_sum(after) - log_sum(2 * after))
    before = np.concatenate([np.zeros_like(after[:1]), after[:-1]])
    before[1:][sizes[:-1] < 0.1 * alive.sum()] = 0.0  # degenerate weights would hide every later barrier
    increments = increments - increments.max(axis=1, keepdims=True)
    spread = log_sum(before + 2 * increments) + log_sum(before) - 2 * log_sum(before + increments)
    return Profile(np.sqrt(np.maximum(spread, 0.0)), passage.acceptance[:, alive].mean(axis=1), sizes / total)


def respaced(annealer: Annealer, profile: Profile, count: int) -> Annealer:
    """``count`` steps of equal barrier, each with a leapfrog step corrected by the acceptance seen there."""
    betas = annealer.betas
    crossed = np.concatenate([[0.0], np.cumsum(profile.barriers + 1e-3 * np.diff(betas))])
    # Barriers gather near β = 0 when the reference is wide, so interpolation is in the logarithm there.
    shift = betas[1] / 4
    spaced = np.exp(np.interp(np.linspace(0, crossed[-1], count + 1), crossed, np.log(betas + shift))) - shift
    spaced[0], spaced[-1] = 0.0, 1.0
    corrected = np.log(adapted(annealer.steps, profile.acceptance, annealer.target.target_accept))
    steps = np.minimum(np.exp(np.interp(spaced[1:], betas[1:], corrected)), LONGEST_TYPICAL_STEP)
    return replace(annealer, betas=spaced, steps=steps)
