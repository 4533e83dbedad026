"""Look for all of a density's mass, from a broad start and with no trust in any fitted shape.

Two searches run, as each finds what the other misses. Sequential Monte Carlo reaches wide regions and
funnels but can lose a narrow mode in resampling; climbing finds every basin that a start falls in.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z import progress
from pymc_z.numerics.annealing import Annealer, Passage, Target
from pymc_z.numerics.arrays import Floats
from pymc_z.numerics.ascent import Differenced
from pymc_z.numerics.mixture import Component, Mixture
from pymc_z.numerics.mixture_fit import fit_moments
from pymc_z.numerics.modes import MOST_MODES, Modes, find_modes, weighed
from pymc_z.numerics.weights import log_mean, log_sum, power_for_size, resample, spread_sample

PARTICLES = 1024
_MOST_TEMPERATURES = 400
_MOST_STARTS = 4096
_LOST = 15.0  # so far below the modes' log Z, tempering has ended in the wrong place
NEGLIGIBLE = 0.002
"""A mode with less than this share of Z is not worth a component."""


@dataclass(frozen=True, eq=False)
class Survey:
    """Rough draws from the density, a rough log Z, and its modes.

    It is ``crowded`` if there seem to be more modes that matter than were found.
    """

    x: Floats
    log_z: float
    modes: Modes
    crowded: bool

    def joined_by(self, draws: Floats | None) -> Survey:
        """With a trace's draws as well. They add to what was found, and never replace it."""
        if draws is None:
            return self
        return replace(self, x=np.concatenate([self.x, spread_sample(draws, 2 * PARTICLES)]))


def supported_draws(target: Target, start: Mixture, rng: np.random.Generator) -> tuple[Floats, float]:
    """Draws of positive density, perhaps none, and the log of the share of ``start`` that has it."""
    found, tried = np.zeros((0, target.dim)), 0
    while len(found) < PARTICLES // 4 and tried * target.dim < 2**21:
        x = start.draw(max(PARTICLES, tried), rng)
        found, tried = np.concatenate([found, x[target.density.log_density(x) > -np.inf]]), tried + len(x)
    log_share = math.log(max(len(found), 1) / tried)
    return found[:PARTICLES], log_share


def draws_near(target: Target, start: Mixture, point: Floats, rng: np.random.Generator) -> Floats:
    """Draws of positive density, pulled towards ``point`` until they have it."""
    x = start.draw(PARTICLES, rng)
    for _ in range(60):
        outside = target.density.log_density(x) == -np.inf
        if not outside.any():
            break
        x[outside] = point + (x[outside] - point) * np.where(target.discrete, 0.8, 0.5)
    return x[~outside]


def _shape_of(x: Floats) -> Mixture:
    low, high = np.quantile(x, [0.02, 0.98], axis=0)
    reach = (high - low) / 2
    return Mixture([fit_moments(np.clip(x, low - reach, high + reach), np.ones(len(x)), 5.0)])


def temper(target: Target, start: Mixture, x: Floats, rng: np.random.Generator) -> tuple[Floats, float]:
    """Adaptive sequential Monte Carlo from ``x``, draws of ``start``: final particles and a rough log Z."""
    log_ratios = target.density.log_density(x) - start.log_density(x)
    beta, log_z, step = 0.0, 0.0, target.first_step / 2
    moves = 2 if target.has_gradient else 10 + 2 * target.dim
    for remaining in range(_MOST_TEMPERATURES, 0, -1):
        power = power_for_size((1 - beta) * log_ratios, 0.6 * len(x)) if remaining > 1 else 1.0
        increments = power * (1 - beta) * log_ratios
        beta, log_z = beta + power * (1 - beta), log_z + log_mean(increments)
        parents = x[resample(increments, PARTICLES, rng)]
        metric = _shape_of(parents if len(x) == PARTICLES else x)
        if len(x) < 8:
            metric = Mixture([replace(start.components[0], scale=start.components[0].scale / 100)])
        x = parents
        for _ in range(4 if power == 1.0 else 1):
            annealer = Annealer(target, start, metric, np.full(moves + 1, beta), np.full(moves, step))
            passage = Passage.join(list(annealer.run(x, rng)))
            x, log_ratios = passage.x, passage.log_ratios[-1]
            step = min(step * math.exp(2 * (passage.acceptance.mean() - target.target_accept)), 1.5)
        progress.advance(1)
        if power == 1.0:
            break
    return x, log_z


def survey(target: Target, start: Mixture, x: Floats, log_share: float, rng: np.random.Generator) -> Survey:
    """Search from ``x``: draws of ``start`` within the support, which holds exp(``log_share``) of it."""
    x, log_z = temper(target, start, x, rng)
    log_z += log_share
    # Climbing is quickest in the density's own scales.
    scale = np.minimum(_shape_of(x).components[0].scale, start.components[0].scale)
    count = int(np.clip(_MOST_STARTS // target.dim, 32, 512 if target.has_gradient else 64))
    density = (
        target.density
        if target.has_gradient
        else Differenced(target.density, 1e-6 * scale * ~target.discrete)
    )
    while True:
        starts = np.concatenate([start.draw(count, rng), x[:: 4 * PARTICLES // count]])
        modes = find_modes(density, start, starts, scale, target.cells, rng)
        shares = np.exp(modes.log_masses - max(log_z, float(log_sum(modes.log_masses))))
        if target.discrete.any():
            # Labels make countless peaks, and moves between them cover most. Only a heavy one is news.
            heavy = np.flatnonzero(shares > NEGLIGIBLE)
            modes = weighed(density, [modes.peaks[k] for k in heavy], modes.visits[heavy], rng)
            if heavy.size and (found := float(log_sum(modes.log_weights))) > log_z + _LOST:
                x, log_z = modes.x[rng.permutation(resample(modes.log_weights, PARTICLES, rng))], found
            return Survey(x, log_z, modes, crowded=False)
        # By Good and Turing, what was seen only once is about as much as was never seen.
        unseen = shares[modes.visits == 1].sum() > 5 * NEGLIGIBLE
        many = np.sum(shares > NEGLIGIBLE / 4) > MOST_MODES * 3 // 4
        if many or not unseen or count >= _MOST_STARTS // 2:
            return Survey(x, log_z, modes, crowded=bool(many or unseen))
        count *= 4


def missing_peaks(reference: Mixture, target: Target, modes: Modes, log_z: float) -> list[Component]:
    """Components, weighted by their share of Z, for the modes that ``reference`` would seldom reach."""
    if not modes.peaks:
        return []
    masses = modes.log_masses
    excess = target.density.log_density(modes.x) - reference.log_density(modes.x) - log_z
    missed = np.where(excess > 2.5, modes.log_weights, -np.inf)
    missed_masses = np.array([log_sum(missed[modes.labels == k]) for k in range(masses.size)])
    # In many dimensions every mode's mass is underestimated, so modes are also measured against each other.
    least = min(log_z, float(log_sum(masses))) + math.log(NEGLIGIBLE / 4)
    wanted = (missed_masses > least) & (missed_masses > masses + math.log(0.1))
    shares = np.clip(np.exp(np.minimum(missed_masses - log_z, 0.0)), 0.01, 1.0)
    return [replace(modes.peaks[k], weight=float(shares[k])) for k in np.flatnonzero(wanted)]
