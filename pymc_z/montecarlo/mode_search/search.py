"""Look for all of a density's mass, from a broad start and with no trust in any fitted shape.

Two searches run, as each finds what the other misses. Sequential Monte Carlo reaches wide regions and
funnels but can lose a narrow mode in resampling; climbing finds every basin that a start falls in.
Where the peaks are too many for that, whole coordinate lines are scanned as well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.montecarlo.annealing import Annealer, Target
from pymc_z.montecarlo.mode_search import rugged
from pymc_z.montecarlo.mode_search.among_modes import may_hide_more, searched_among
from pymc_z.montecarlo.mode_search.ascent import Differenced
from pymc_z.montecarlo.mode_search.flat_tops import flat_tops, is_flat
from pymc_z.montecarlo.mode_search.modes import MOST_MODES, ModeFinder, Modes, no_modes, weighed
from pymc_z.montecarlo.mode_search.scans import Scanner
from pymc_z.montecarlo.references.mixture import Component, Mixture, Reference
from pymc_z.montecarlo.references.mixture_fit import fit_clipped
from pymc_z.montecarlo.smc.pilot import population_for, run_pilot
from pymc_z.montecarlo.smc.population import Tempered
from pymc_z.montecarlo.smc.tempering import Particles, adaptive_tempering, hamiltonian_moves
from pymc_z.montecarlo.weights import log_mean, log_sum, resample, spread_sample
from pymc_z.runtime import progress, so_far
from pymc_z.runtime.arrays import Floats

PARTICLES = 1024
_MOST_STAGES = 400
_MOST_STARTS = 4096
_BASES = 8
_THRIFT = 24  # climbs, and moves at each temperature, where each call counts
_MOSTLY = 0.5
_MANY_PLACES = 100
_LOST = 15.0  # so far below the modes' log Z, tempering has ended in the wrong place
NEGLIGIBLE = 0.002
"""A mode with less than this share of Z is not worth a component."""


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """Rough draws from the density, a rough log Z, and its modes.

    It is ``crowded`` if there seem to be more modes that matter than were found. It is ``unfinished`` in the
    coordinates, if any, along which it was still turning up new peaks when its budget ended.
    """

    x: Floats
    log_z: float
    modes: Modes
    crowded: bool
    unfinished: tuple[int, ...] = ()

    def joined_by(self, draws: Floats | None) -> ModeSearch:
        """With a trace's draws as well. They add to what was found, and never replace it."""
        if draws is None:
            return self
        return replace(self, x=np.concatenate([self.x, spread_sample(draws, 2 * PARTICLES)]))

    def only(self, draws: Floats) -> ModeSearch:
        """With these draws in place of its own, and no modes."""
        return replace(self, x=draws, modes=no_modes(draws.shape[1]))


def unsearched(x: Floats, log_z: float = math.nan) -> ModeSearch:
    return ModeSearch(x, log_z, no_modes(x.shape[1]), crowded=False)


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


@dataclass
class Trail:
    """How far a search has got, should a limit end it. Until it has ``arrived``, its draws are too broad."""

    found: ModeSearch
    arrived: bool = False

    def reach(self, particles: Particles, log_share: float) -> None:
        """Their log Z is what one leap to the density would give."""
        self.arrived = particles.beta == 1
        rest = 0.0 if self.arrived else log_mean((1 - particles.beta) * particles.log_ratios)
        self.found = unsearched(particles.x, log_share + particles.log_z + rest)
        so_far.record("the search", self.found.log_z, guess=not self.arrived)


def temper(
    target: Target, start: Mixture, x: Floats, rng: np.random.Generator, trail: Trail | None = None
) -> tuple[Floats, float]:
    """Adaptive sequential Monte Carlo from ``x``, draws of ``start``: final particles and a rough log Z."""
    # Where each call counts, draws from a fit to the particles take the place of a long random walk.
    if target.is_opaque and (
        pilot := run_pilot(Tempered(target, start), population_for(target), _THRIFT, rng)
    ):
        log_share = trail.found.log_z if trail else 0.0
        if trail:
            trail.found, trail.arrived = unsearched(pilot.x, pilot.log_z), True
        return pilot.x, pilot.log_z - log_share
    moves, broad = 2 if target.has_gradient else 10 + 2 * target.dim, start.components[0]

    def move(particles: Particles) -> Particles:
        # ``x`` is from before resampling, which leaves too little of a few draws to show a shape.
        shaping = particles.x if len(x) == PARTICLES else x
        metric = Mixture([fit_clipped(shaping) if len(x) >= 8 else replace(broad, scale=broad.scale / 100)])
        annealer = Annealer(target, start, metric, np.ones(1), np.zeros(0))
        for _ in range(4 if particles.beta == 1 else 1):
            particles = hamiltonian_moves(annealer, particles, moves, rng)[0]
        return particles

    first = Particles(x, target.density.log_density(x) - start.log_density(x), 0.0, target.first_step / 2)
    stages = adaptive_tempering(first, move, rng, size=PARTICLES, ess_share=0.6, most_stages=_MOST_STAGES)
    log_z, share = -math.inf, trail.found.log_z if trail else 0.0
    if trail:
        trail.reach(first, share)
    for particles, _ in stages:
        x, log_z = particles.x, particles.log_z
        if trail:
            trail.reach(particles, share)
        progress.advance(1)
    return x, log_z


def finder_for(target: Target, start: Mixture, x: Floats) -> ModeFinder:
    """Climbing is quickest in the density's own scales, which are those of ``x``."""
    broad, density = start.components[0], target.density
    scale = np.minimum(fit_clipped(x).scale, broad.scale)
    if not target.has_gradient:
        density = Differenced(density, 1e-6 * scale * ~target.discrete, target.is_opaque)
    scanner = Scanner(density, target.bins, broad.centre, broad.scale)
    return ModeFinder(scanner, scale, np.zeros(target.dim, bool), x[:0])


def search_modes(
    target: Target,
    start: Mixture,
    landmarks: Floats,
    x: Floats,
    log_share: float,
    rng: np.random.Generator,
    trail: Trail,
) -> ModeSearch:
    """Search from ``x``: draws of ``start`` within the support, which holds exp(``log_share``) of it."""
    trail.found = unsearched(x, log_share)
    broad, (tempered, log_z) = start.components[0], temper(target, start, x, rng, trail)
    found = unsearched(tempered, log_z + log_share)
    finder = replace(finder_for(target, start, tempered), landmarks=landmarks)
    scanner, scale = finder.scanner, finder.scale
    first_count = int(np.clip(_MOST_STARTS // target.dim, 32, 512 if target.has_gradient else 64))
    if target.is_opaque:
        first_count, finder = _THRIFT, replace(finder, landmarks=landmarks[:256])
    # Lines through the bulk show its fine structure, and lines through the prior what the bulk has shed.
    bases = np.stack([rng.choice(points, _BASES) for points in (x, tempered)], axis=1).reshape(-1, target.dim)
    (leads, all_states), axes = rugged.enumerated(scanner, bases), scanner.rugged_axes(bases, rng)
    if not all_states and (axes.any() or np.sum(target.bins.levels > _MANY_PLACES) > 1):
        axes = scanner.all_rugged_axes(np.concatenate([x, tempered]), axes)
    all_tried = all_states and bool(axes.any()) and all(target.discrete[axes])
    vast = int(axes.sum()) > 1 and not all_tried
    if not axes.any():
        found, many_heights = _with_modes(found, target, finder, start, leads, first_count, rng)
        trail.found = found
        if not many_heights:
            return found
        # Each line has few peaks, but their combinations are many. The lines must reach all that was seen.
        seen = np.concatenate([tempered, found.modes.x])
        reach = np.quantile(np.abs(seen - broad.centre), 0.98, axis=0)
        axes, scanner = np.ones_like(axes), replace(scanner, scale=np.maximum(broad.scale, reach / 2))
    scan = rugged.scanned(scanner, start, tempered, axes, scale, rng, all_tried=all_tried, vast=vast)
    leads = np.vstack([leads, scan.ends, *(peak.centre for peak in found.modes.peaks)])
    finder = replace(finder, scale=scan.scale, stepped=scan.stepped)
    found = _with_modes(found, target, finder, start, leads, first_count, rng)[0]
    found = replace(found, crowded=found.crowded or scan.lattice)
    return found if scan.finished else replace(found, unfinished=tuple(np.flatnonzero(axes)))


def _with_modes(
    found: ModeSearch,
    target: Target,
    finder: ModeFinder,
    start: Mixture,
    leads: Floats,
    count: int,
    rng: np.random.Generator,
) -> tuple[ModeSearch, bool]:
    """With the modes that local climbs reach, and whether those climbs keep ending at new heights."""
    while True:
        starts = np.concatenate([start.draw(count, rng), spread_sample(found.x, count // 4), leads])
        modes, ends = finder.find(start, starts, rng)
        if target.has_gradient and not finder.held.any() and is_flat(target.density, ends, found.x, rng):
            modes, is_complete = flat_tops(target, start, found.x, ends, rng)
            return replace(found, modes=modes, crowded=not is_complete), False
        is_full, modes = len(modes.peaks) == MOST_MODES, finder.with_neighbours(modes, found.log_z, rng)
        shares = np.exp(modes.log_masses - max(found.log_z, float(log_sum(modes.log_masses))))
        # By Good and Turing, what was seen only once is about as much as was never seen.
        missed = shares[modes.visits == 1].sum()
        is_open = missed > (_MOSTLY if finder.held.any() else 5 * NEGLIGIBLE)
        many = bool(np.sum(shares > NEGLIGIBLE / 4) > MOST_MODES * 3 // 4)
        if many or not is_open or count >= _MOST_STARTS // 2:
            break
        count *= 4
    if finder.held.any():
        # Labels make countless peaks, and moves between them cover most. Only a heavy one is news, and a
        # crowd of them only if tempering lost it.
        heavy, lost = np.flatnonzero(shares > NEGLIGIBLE), log_sum(modes.log_weights) > found.log_z + 1
        modes = weighed(finder.density, [modes.peaks[k] for k in heavy], modes.visits[heavy], rng)
        unfinished = np.flatnonzero(finder.held & (lost if many else is_open))
        return _led_by(replace(found, modes=modes, crowded=False, unfinished=tuple(unfinished)), rng), False
    if not (many or is_full) and may_hide_more(finder, modes, np.flatnonzero(shares > NEGLIGIBLE)):
        least = max(found.log_z, float(log_sum(modes.log_masses))) + math.log(NEGLIGIBLE)
        modes, has_ended = searched_among(finder, modes, least, rng)
        if has_ended or len(modes.peaks) <= MOST_MODES * 3 // 4:
            return replace(
                found, modes=modes, unfinished=() if has_ended else tuple(range(start.inputs))
            ), False
        many = True
    found, heights = replace(found, modes=modes, crowded=bool(many or is_open)), ends.heights
    alone = rugged.untied(heights)
    has_ended = rugged.is_exhausted(heights, alone, start.inputs) or rugged.is_dominated(heights, alone)
    return found, (found.crowded or is_full) and not has_ended


def with_modes_near(
    found: ModeSearch, target: Target, start: Mixture, x: Floats, rng: np.random.Generator
) -> ModeSearch:
    """With any new modes that climbs from ``x`` reach, in place of the lightest."""
    modes, finder = found.modes, finder_for(target, start, found.x)
    kept = np.argsort(-modes.log_masses)[: MOST_MODES - len(x)]
    peaks, visits = [modes.peaks[k] for k in kept], modes.visits[kept].tolist()
    finder.add_peaks(x, peaks, visits)
    if len(peaks) == kept.size:
        return found
    return replace(found, modes=weighed(finder.density, peaks, np.array(visits), rng))


def _led_by(found: ModeSearch, rng: np.random.Generator) -> ModeSearch:
    """With its modes' draws in place of its own, if tempering has ended in the wrong place."""
    modes = found.modes
    if not (log_z := float(log_sum(modes.log_weights))) > found.log_z + _LOST:
        return found
    picks = rng.permutation(resample(modes.log_weights, PARTICLES, rng))
    return replace(found, x=modes.x[picks], log_z=log_z)


def missing_peaks(reference: Reference, target: Target, modes: Modes, log_z: float) -> list[Component]:
    """Components, weighted by their share of Z, for the modes that ``reference`` would seldom reach."""
    if not modes.peaks:
        return []
    masses = modes.log_masses
    excess = target.density.log_density(modes.x) - reference.log_density(modes.x) - log_z
    missed = np.where(excess > 2.5, modes.log_weights, -np.inf)
    missed_masses = replace(modes, log_weights=missed).log_masses
    # In many dimensions every mode's mass is underestimated, so modes are also measured against each other.
    # Not so a full list: it is then a chance few of very many.
    whole = log_z if len(modes.peaks) == MOST_MODES else min(log_z, float(log_sum(masses)))
    least = whole + math.log(NEGLIGIBLE / 4)
    # Many light modes add up, so it is their sum that must be negligible.
    order = np.argsort(missed_masses)
    with_lighter = np.logaddexp.accumulate(missed_masses[order])[np.argsort(order)]
    wanted = (with_lighter > least) & (missed_masses > masses + math.log(0.1))
    shares = np.clip(np.exp(np.minimum(missed_masses - log_z, 0.0)), 0.01, 1.0)
    return [replace(modes.peaks[k], weight=float(shares[k])) for k in np.flatnonzero(wanted)]
