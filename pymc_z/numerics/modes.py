"""Find the modes of a density by climbing from many starts, and weigh them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_z.numerics.arrays import Flags, Floats, Integers
from pymc_z.numerics.ascent import climb_and_hop
from pymc_z.numerics.batched import Batched
from pymc_z.numerics.cells import Cells
from pymc_z.numerics.hidden_basins import promising_starts
from pymc_z.numerics.mixture import Component, Mixture
from pymc_z.numerics.mixture_fit import from_covariance
from pymc_z.numerics.weights import log_sum, normalised

MOST_MODES = 64
_DRAWS = 2048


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


def no_modes(dim: int) -> Modes:
    return Modes([], np.zeros(0, int), np.zeros((0, dim)), np.zeros(0, int), np.zeros(0))


def _over_cells(density: Batched, centre: Floats, cells: Cells) -> tuple[Floats, Floats]:
    """The centre with each discrete coordinate at its mean, given all the others, and their spreads."""
    means, spreads, steps = centre.copy(), cells.widths(centre) / 2, np.linspace(-7, 7, 57)
    for j in np.flatnonzero(cells.discrete):
        points = np.tile(centre, (steps.size, 1))
        points[:, j] += spreads[j] * np.sinh(steps)
        shares = normalised(density.log_density(points) + np.log(np.cosh(steps)))
        means[j] = shares @ points[:, j]
        spreads[j] = max(spreads[j], np.sqrt(shares @ (points[:, j] - means[j]) ** 2))
    return means, spreads[cells.discrete]


@np.errstate(all="ignore")
def _laplace(density: Batched, centre: Floats, scale: Floats, cells: Cells) -> Component | None:
    """The normal with the density's curvature, by differences of gradients, if that curvature is negative."""
    nudge, discrete, (mean, spreads) = 1e-4 * scale, cells.discrete, _over_cells(density, centre, cells)
    for _ in range(2):  # the first pass finds the mode's own width, the second differences over it
        slopes = density(centre + np.concatenate([np.diag(nudge), -np.diag(nudge)]))[1]
        precision = (slopes[centre.size :] - slopes[: centre.size]) / (2 * nudge[:, None])
        precision[discrete], precision[:, discrete] = 0.0, 0.0
        precision[discrete, discrete] = spreads**-2
        width = np.diag(precision) ** -0.5
        if not (np.isfinite(precision).all() and np.isfinite(width).all()):
            return None
        nudge = np.minimum(0.3 * width, 0.1 * scale)
    curvatures, directions = np.linalg.eigh((precision + precision.T) / 2 * width * width[:, None])
    if curvatures[0] < 1e-10:
        return None
    covariance = (directions / curvatures) @ directions.T * width * width[:, None]
    return from_covariance(mean, covariance, 400.0 * centre.size, 6.0 + 2 * centre.size)


def _add_peaks(
    density: Batched,
    starts: Floats,
    scale: Floats,
    cells: Cells,
    peaks: list[Component],
    visits: list[int],
) -> None:
    """Climb, and count each end towards a known peak or, highest first, towards a new one."""
    ends, heights, settled = climb_and_hop(density, starts, scale, cells)
    ends = ends[settled][np.argsort(-heights[settled])]

    def near(peak: Component) -> Flags:
        return peak.squared_distance(np.where(cells.discrete, peak.centre, ends)) < 0.25

    for k, known in enumerate(peaks):
        same = near(known)
        ends, visits[k] = ends[~same], visits[k] + int(same.sum())
    for _ in range(2 * MOST_MODES if density.inputs <= 200 else 8):
        if not len(ends) or len(peaks) == MOST_MODES:
            break
        peak = _laplace(density, ends[0], scale, cells)
        same = near(peak or Component(1.0, 1.0, ends[0], 0.01 * scale))
        ends = ends[~same]
        if peak:
            peaks.append(peak)
            visits.append(int(same.sum()))


def find_modes(
    density: Batched, broad: Mixture, starts: Floats, scale: Floats, cells: Cells, rng: np.random.Generator
) -> Modes:
    """Up to `MOST_MODES` distinct modes, from ``starts`` and then from where those modes suggest looking."""
    peaks: list[Component] = []
    visits: list[int] = []
    _add_peaks(density, starts, scale, cells, peaks, visits)
    if 0 < len(peaks) < MOST_MODES:
        starts = promising_starts(density, broad, peaks, len(starts) // 2, cells.discrete, rng)
        _add_peaks(density, starts, scale, cells, peaks, visits)
    return weighed(density, peaks, np.array(visits), rng)


def weighed(density: Batched, peaks: list[Component], visits: Integers, rng: np.random.Generator) -> Modes:
    if not peaks:
        return no_modes(density.inputs)
    each = max(_DRAWS // len(peaks), 64)
    x = np.concatenate([peak.draw(each, rng) for peak in peaks])
    log_weights = density.log_density(x) - Mixture(peaks).log_density(x) - math.log(len(x))
    return Modes(peaks, visits, x, np.repeat(np.arange(len(peaks)), each), log_weights)
