"""Find the modes of a density by climbing from many starts, and weigh them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_z.montecarlo.dequantisation import Dequantisation
from pymc_z.montecarlo.mode_search.ascent import climb_and_hop, narrowed
from pymc_z.montecarlo.mode_search.hidden_basins import promising_starts
from pymc_z.montecarlo.mode_search.scans import Scanner
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import from_covariance
from pymc_z.montecarlo.weights import log_sum, normalised
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Batched

MOST_MODES = 64
_DRAWS = 2048
_PLACE_SPREADS = 5.0
_NEIGHBOUR_ROUNDS, _SCANNED_PEAKS = 8, 4
_HEAVY, _LIGHT = 0.005, 1e-5  # shares of Z


@dataclass(frozen=True, eq=False)
class Modes:
    """A Laplace approximation at each mode, the number of climbs that ended there, and draws from them.

    The weights are absolute: their sum over any region estimates that region's share of Z, or less.
    """

    peaks: list[Component]
    visits: Integers
    x: Floats
    labels: Integers
    log_weights: Floats

    @property
    def log_masses(self) -> Floats:
        return np.array([log_sum(self.log_weights[self.labels == k]) for k in range(len(self.peaks))])

    def trimmed(self) -> "Modes":
        """With each mode's heaviest 2% of weights capped, so that one far draw cannot pass for a mode."""
        by_peak = self.log_weights.reshape(len(self.peaks), -1) if self.peaks else np.zeros((0, 1))
        caps = np.quantile(by_peak, 0.98, axis=1, method="higher")
        return replace(self, log_weights=np.minimum(self.log_weights, caps[self.labels]))

    def evened(self) -> "Modes":
        """As `trimmed`, but each mode keeps its mass."""
        trimmed = self.trimmed()
        with np.errstate(invalid="ignore"):
            lost = np.nan_to_num(self.log_masses - trimmed.log_masses, posinf=0.0)
        return replace(self, log_weights=trimmed.log_weights + lost[self.labels])


class Ends(NamedTuple):
    """Where climbs settled."""

    x: Floats
    heights: Floats


def no_modes(dim: int) -> Modes:
    return Modes([], np.zeros(0, int), np.zeros((0, dim)), np.zeros(0, int), np.zeros(0))


def _centres(peaks: list[Component]) -> Floats:
    return np.array([peak.centre for peak in peaks])


@dataclass(frozen=True, eq=False)
class ModeFinder:
    """``scale`` is that of the climbs. On ``stepped`` axes, though continuous, the density jumps.

    The lines through a mode also visit each coordinate of the ``landmarks``, (n, dim).
    """

    scanner: Scanner
    scale: Floats
    stepped: Flags
    landmarks: Floats

    @property
    def density(self) -> Batched:
        return self.scanner.density

    @property
    def bins(self) -> Dequantisation:
        return self.scanner.bins

    @property
    def held(self) -> Flags:
        """The coordinates whose gradient says nothing."""
        return self.bins.discrete | self.stepped

    def _over_lines(self, centre: Floats) -> tuple[Floats, Floats]:
        """The centre with each held coordinate at its mean, given all the others, and their spreads."""
        means = centre.copy()
        spreads = np.where(self.stepped, 1e-5 * self.scale, self.bins.widths(centre) / 2)
        for j in np.flatnonzero(self.held):
            steps = np.linspace(-12, 12, 97) if self.stepped[j] else np.linspace(-7, 7, 57)
            points = np.tile(centre, (steps.size, 1))
            points[:, j] += spreads[j] * np.sinh(steps)
            shares = normalised(self.density.log_density(points) + np.log(np.cosh(steps)))
            means[j] = shares @ points[:, j]
            spreads[j] = max(spreads[j], np.sqrt(shares @ (points[:, j] - means[j]) ** 2))
        return means, spreads[self.held]

    @np.errstate(all="ignore")
    def _laplace(self, centre: Floats) -> Component | None:
        """The normal with the density's curvature, by differences of gradients, if that is negative."""
        held, (mean, spreads) = self.held, self._over_lines(centre)
        nudge = 1e-4 * np.where(held, self.scale, narrowed(self.density, centre[None], self.scale * ~held)[0])
        for _ in range(2):  # the first pass finds the mode's own width, the second differences over it
            slopes = self.density(centre + np.concatenate([np.diag(nudge), -np.diag(nudge)]))[1]
            precision = (slopes[centre.size :] - slopes[: centre.size]) / (2 * nudge[:, None])
            precision[held], precision[:, held] = 0.0, 0.0
            precision[held, held] = spreads**-2
            width = np.diag(precision) ** -0.5
            if not (np.isfinite(precision).all() and np.isfinite(width).all()):
                return None
            nudge = np.minimum(0.3 * width, 0.1 * self.scale)
        curvatures, directions = np.linalg.eigh((precision + precision.T) / 2 * width * width[:, None])
        if curvatures[0] < 1e-10:
            return None
        covariance = (directions / curvatures) @ directions.T * width * width[:, None]
        return from_covariance(mean, covariance, 400.0 * centre.size, 6.0 + 2 * centre.size)

    def _near(self, peak: Component, ends: Floats) -> Flags:
        """Labels may differ, as moves change them easily. Places may not."""
        places = self.held & ~self.bins.few_valued
        within = (np.abs(ends - peak.centre) < _PLACE_SPREADS * peak.scale)[:, places].all(axis=1)
        return within & (peak.squared_distance(np.where(self.held, peak.centre, ends)) < 0.25)

    def _aimed_at(self, peak: Component, known: list[Component]) -> int | None:
        """The known peak that Newton's step leads to, as a climb in poor scales can stop short of one."""
        slope = self.density(peak.centre[None])[1] * ~self.held
        aim = peak.colour(peak.whiten_slope(slope))
        return next((k for k, other in enumerate(known) if self._near(other, aim)[0]), None)

    def _is_like(self, peak: Component, others: set[Component]) -> bool:
        """Whether only held coordinates part it from one of them, as with a change point a day later."""
        if not (others and self.held.any()):
            return False
        ends = np.where(self.held, peak.centre, _centres(list(others)))
        return bool(np.any(peak.squared_distance(ends) < self.held.size))

    def _climbed(self, starts: Floats) -> tuple[Floats, Floats, Flags]:
        """A climb that meets a spike stalls along the other axes, so it goes on in the spike's own scale."""
        scale = self.scale * ~self.held
        ends, heights, settled = climb_and_hop(self.density, starts, scale, self.bins)
        scales = narrowed(self.density, ends[again := np.flatnonzero(settled)], scale)
        if (stalled := (scales < scale).any(axis=1)).any():
            again, scales = again[stalled], scales[stalled]
            ends[again], heights[again], _ = climb_and_hop(self.density, ends[again], scales, self.bins)
        return ends, heights, settled

    def add_peaks(self, starts: Floats, peaks: list[Component], visits: list[int]) -> Ends:
        """Climb, and count each end towards a known peak or, highest first, a new one."""
        ends, heights, settled = self._climbed(starts)
        reached = Ends(ends[settled], heights[settled])
        ends = reached.x[np.argsort(-reached.heights)]
        for k, known in enumerate(peaks):
            same = self._near(known, ends)
            ends, visits[k] = ends[~same], visits[k] + int(same.sum())
        for _ in range(2 * MOST_MODES if self.density.inputs <= 200 else 8):
            if not len(ends) or len(peaks) == MOST_MODES:
                break
            peak = self._laplace(ends[0])
            # A peak's centre is a mean over its lines, which may lie far from the end that it came from.
            at_the_end = replace(peak or Component(1.0, 1.0, ends[0], 0.01 * self.scale), centre=ends[0])
            same = self._near(peak or at_the_end, ends) | self._near(at_the_end, ends)
            ends = ends[~same]
            if peak and (twin := self._aimed_at(peak, peaks)) is not None:
                visits[twin] += int(same.sum())
            elif peak:
                peaks.append(peak)
                visits.append(int(same.sum()))
        return reached

    def find(self, broad: Mixture, starts: Floats, rng: np.random.Generator) -> tuple[Modes, Ends]:
        """Up to `MOST_MODES` distinct modes, from ``starts`` and then from where those suggest looking.

        With them come the ends of the climbs from ``starts``.
        """
        peaks: list[Component] = []
        visits: list[int] = []
        ends = self.add_peaks(starts, peaks, visits)
        if 0 < len(peaks) < MOST_MODES:
            starts = promising_starts(self.density, broad, peaks, len(starts) // 2, self.held, rng)
            self.add_peaks(starts, peaks, visits)
        return weighed(self.density, peaks, np.array(visits), rng), ends

    def with_neighbours(self, modes: Modes, log_z: float, rng: np.random.Generator) -> Modes:
        """With the modes that lie along coordinate lines from the heavy ones, in place of the lightest.

        Where each coordinate has a few modes, a random start leads to a random combination of them. The
        combinations that matter are next to the best.
        """
        known, scanned = np.vstack([self.landmarks, *_centres(modes.peaks)]), set[Component]()
        for _ in range(_NEIGHBOUR_ROUNDS if modes.peaks else 0):
            masses = modes.log_masses
            shares = np.exp(masses - max(log_z, float(log_sum(masses))))
            heavy = [modes.peaks[k] for k in np.argsort(-shares) if shares[k] > _HEAVY]
            heavy[_SCANNED_PEAKS:] = [p for p in heavy[_SCANNED_PEAKS:] if not self._is_like(p, scanned)]
            fresh = [peak for peak in heavy if peak not in scanned][:_SCANNED_PEAKS]
            has_room = shares.size <= MOST_MODES // 2
            kept = np.arange(shares.size) if has_room else np.flatnonzero(shares > _LIGHT)
            if not fresh or kept.size == MOST_MODES:
                break
            scanned.update(fresh)
            starts = self.scanner.neighbours(_centres(fresh), known, 2 * MOST_MODES, rng)
            peaks, visits = [modes.peaks[k] for k in kept], modes.visits[kept].tolist()
            if len(starts):
                self.add_peaks(starts, peaks, visits)
            if len(peaks) == kept.size:
                break
            # A scan is no matter of chance, so what it finds once does not hint at more.
            counts = np.array(visits) + (np.arange(len(peaks)) >= kept.size)
            modes = weighed(self.density, peaks, counts, rng)
        return modes


def weighed(
    density: Batched, peaks: list[Component], visits: Integers, rng: np.random.Generator, draws: int = _DRAWS
) -> Modes:
    if not peaks:
        return no_modes(density.inputs)
    each = max(draws // len(peaks), min(draws, 64))
    x = np.concatenate([peak.draw(each, rng) for peak in peaks])
    log_weights = density.log_density(x) - Mixture(peaks).log_density(x) - math.log(len(x))
    return Modes(peaks, visits, x, np.repeat(np.arange(len(peaks)), each), log_weights)
