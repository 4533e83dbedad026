"""Choose starts that may lie in the basin of a mode not yet found.

A narrow mode's basin is a tiny share of a broad distribution. A gradient costs far less than a climb, so
many points are screened by their gradients and few are climbed from.
"""

from functools import partial

import numpy as np

from pymc_z.montecarlo.mode_search.ascent import Differenced
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.runtime.arrays import Flags, Floats, Integers
from pymc_z.runtime.batched import Batched

_NUMBERS_SCREENED = 2**18
_MOST_SCREENED = 2**14
_PEAKS_PROBED, _LINES, _LINE_ROUNDS = 8, 4, 3
_STEPS = np.geomspace(0.01, 0.7, 16)
_inner = partial(np.einsum, "ij,ij->i")


def _images(broad: Mixture, peaks: list[Component], count: int, rng: np.random.Generator) -> Floats:
    """Known modes mirrored, rescaled or reordered: many modes come from a symmetry, or a near one."""
    origin = broad.components[0].centre
    offsets = np.array([peak.centre for peak in peaks])[rng.integers(len(peaks), size=count)] - origin
    flipped, shuffled, stretched, shifted = np.array_split(offsets, 4)
    flipped *= np.where(rng.random(flipped.shape) < rng.random((len(flipped), 1)) * 1.2, -1, 1)
    rng.permuted(shuffled, axis=1, out=shuffled)
    stretched *= 2 * rng.standard_cauchy((len(stretched), 1))
    shifted += broad.components[0].scale * 2 * rng.standard_cauchy((len(shifted), 1))
    return origin + offsets


def _is_opaque(density: Batched) -> bool:
    return isinstance(density, Differenced) and density.is_opaque


def _rises(density: Batched, centres: Floats, nearest: Integers, x: Floats, discrete: Flags) -> Floats:
    """The slope towards the nearest peak, over the whole rise to it: two calls, not a gradient's many."""
    heights = density.log_density(x)
    slopes = (density.log_density(x + 1e-4 * (centres[nearest] - x) * ~discrete) - heights) / 1e-4
    return slopes / (np.abs(density.log_density(centres)[nearest] - heights) + 1)


def _spikes(density: Batched, peak: Component, count: int, rng: np.random.Generator) -> Floats:
    """Points that top a known ``peak``, sought in its core, where few of its own draws ever fall.

    A smooth mode's gradients at mirrored points all but cancel. Where they do not, what is left points at a
    spike, from far down its flank. Lines are scanned that way.
    """
    z = rng.uniform(0.1, 0.7, (count, 1)) * rng.standard_normal((count, density.inputs))
    (top,), (slope,) = density(peak.centre[None])
    for _ in range(_LINE_ROUNDS):
        ahead, behind = np.split(density(peak.colour(np.vstack([z, -z])))[1], 2)
        left = np.nan_to_num(peak.whiten_slope(ahead + behind - 2 * slope), posinf=0.0, neginf=0.0)
        sizes = np.linalg.norm(left, axis=1) + 1e-300
        best = np.argsort(-sizes / np.sum(z**2, axis=1))[:_LINES]
        steps = (left / sizes[:, None])[best, None] * _STEPS[:, None] * np.sqrt(density.inputs)
        z = np.concatenate(np.vstack([z[best, None] + steps, steps - z[best, None]]))
    heights = density.log_density(x := peak.colour(z))
    # Twice, as a mode that is found only once hints at many more.
    return x[[heights.argmax()] * 2 * int(heights.max() > top + 1)]


@np.errstate(all="ignore")
def promising_starts(
    density: Batched,
    broad: Mixture,
    peaks: list[Component],
    count: int,
    discrete: Flags,
    rng: np.random.Generator,
) -> Floats:
    """About ``count`` points that are `most_astray`, and any that stand on a spike within a known mode."""
    screened = int(np.clip(_NUMBERS_SCREENED // density.inputs, 4 * count, _MOST_SCREENED))
    probed, in_cores = peaks[:_PEAKS_PROBED], screened // 4
    if _is_opaque(density):
        screened, in_cores = screened // 2, screened // 64
    chosen = [_spikes(density, peak, in_cores // len(probed) + 1, rng) for peak in probed]
    for x in broad.draw(screened, rng), _images(broad, peaks, screened // 8, rng):
        chosen.append(most_astray(density, peaks, x, count // 2, discrete))
    return np.concatenate(chosen)


@np.errstate(all="ignore")
def most_astray(density: Batched, peaks: list[Component], x: Floats, count: int, discrete: Flags) -> Floats:
    """Of ``x``, the ``count`` whose gradients point least towards the nearest known peak."""
    columns, nearest = np.asfortranarray(x), np.zeros(len(x), int)  # NumPy is slow along short rows
    if len(peaks) > 1:
        distances = [peak.squared_distance(np.where(discrete, peak.centre, columns)) for peak in peaks]
        nearest = np.argmin(distances, axis=0)
    if _is_opaque(density):
        return x[
            np.argsort(_rises(density, np.array([p.centre for p in peaks]), nearest, x, discrete))[:count]
        ]
    heights, slopes = density(x)
    cosines = np.full(len(x), np.nan)
    for k, peak in enumerate(peaks):
        mine = np.flatnonzero((nearest == k) & np.isfinite(heights))
        away = peak.whiten(columns.T.take(mine, axis=1).T) * ~discrete
        uphill = peak.whiten_slope(slopes.T.take(mine, axis=1).T) * ~discrete
        distance, steepness = np.sqrt(_inner(away, away)), np.sqrt(_inner(uphill, uphill))
        # A point with no slope ranks first if it is away from the peak, as it is then at another.
        cosines[mine] = np.where(distance < 1, 1.0, -_inner(away, uphill) / (distance * steepness + 0.01))
    return x[np.argsort(cosines)[:count]]
