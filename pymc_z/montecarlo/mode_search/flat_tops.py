"""Find a density's rings, shells and plateaus, which tempering can lose, and give each a shape.

Such a top has no curvature along itself, so Laplace's method gives it no peak, or one of any width. The
screens that look for what known peaks cannot explain then have nothing to go by.
"""

import numpy as np

from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.mcmc.walks import far_walk
from pymc_z.montecarlo.mode_search.ascent import climb
from pymc_z.montecarlo.mode_search.modes import Ends, Modes, weighed
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.references.mixture_fit import fit_clipped, fit_single
from pymc_z.montecarlo.weights import spread_sample
from pymc_z.runtime.arrays import Floats
from pymc_z.runtime.batched import Batched

_MOST_TOPS, _WALKERS, _CLIMBS = 8, 256, 128
_LEVEL, _MANY = 1e-3, 8  # in height, and in climbs
_NUDGE, _SLID = 0.02, 0.2  # of the draws' spread; and of that
_FAR_BELOW = 50.0
_WEIGHING = 2048  # draws for each top, as few of them land on a thin one
_OPERATIONS, _MOST_SCREENED, _MOST_NUMBERS, _AT_ONCE = 4e9, 2**19, 2**24, 2**14


def is_flat(density: Batched, ends: Ends, x: Floats, rng: np.random.Generator) -> bool:
    """Whether many climbs end at one height, at places that a nudge changes. ``x`` are draws."""
    if len(ends.x) < _MANY:
        return False
    level = np.quantile(ends.heights, 0.5, method="lower")
    points, nudge = ends.x[np.abs(ends.heights - level) < _LEVEL], _NUDGE * (scale := x.std(axis=0) + 1e-150)
    if len(np.unique(np.round(points / nudge), axis=0)) < max(_MANY, len(points) / 2):
        return False
    points = spread_sample(points, 2 * _MANY)
    again, heights, _ = climb(density, points + nudge * rng.standard_normal(points.shape), scale)
    has_slid = np.linalg.norm((again - points) / nudge, axis=1) > _SLID
    return bool(np.mean(has_slid & (np.abs(heights - level) < _LEVEL)) > 0.5)


@np.errstate(all="ignore")
def _of_each_steepness(
    density: Batched, source: Mixture, shape: Component, top: float, rng: np.random.Generator
) -> Floats:
    """Draws of ``source`` that span the steepness seen, which tells a thin top's basin from a wide one's.

    Beside a normal ridge of width w, the squared slope over the fall from the ``top`` is 2 / w² at any depth.
    """
    count = min(density.affordable(_OPERATIONS, _MOST_SCREENED), _MOST_NUMBERS // density.inputs)
    kept = dict[int, Floats]()
    for _ in range(-(-count // _AT_ONCE)):
        heights, slopes = density(x := source.draw(min(count, _AT_ONCE), rng))
        steepness = np.log(np.sum(shape.whiten_slope(slopes) ** 2, axis=1) / (1 + np.abs(top - heights)))
        x, steepness = x[usable := np.isfinite(steepness)], steepness[usable]
        grades, first = np.unique(np.round(8 * steepness).astype(int), return_index=True)
        kept |= zip(grades.tolist(), x[first], strict=True)
    return np.reshape([kept[grade] for grade in sorted(kept)[-_CLIMBS:]], (-1, density.inputs))


def flat_tops(
    target: Target, start: Mixture, x: Floats, ends: Ends, rng: np.random.Generator
) -> tuple[Modes, bool]:
    """A fit to a walk from each height at which climbs end; and whether the heights were few enough."""
    density, tops, bulk = target.density, list[Component](), fit_clipped(x)
    around = Component(1.0, 3.0, bulk.centre, 2 * bulk.scale, bulk.stretch, bulk.basis)
    starts = _of_each_steepness(density, Mixture([*start.components, around]), bulk, ends.heights.max(), rng)
    more, more_heights, settled = climb(density, starts, bulk.scale)
    points, heights = np.vstack([ends.x, more[settled]]), np.append(ends.heights, more_heights[settled])
    waiting = heights > np.median(density.log_density(x)) - _FAR_BELOW
    while waiting.any() and len(tops) < _MOST_TOPS:
        level = waiting & (heights > heights[waiting].max() - _LEVEL)
        walkers = rng.choice(points[level], _WALKERS)
        walkers += 1e-3 * bulk.scale * rng.standard_normal(walkers.shape)
        tops.append(fit_single(far_walk(target, [], walkers, 0, rng), np.ones(_WALKERS)))
        waiting &= ~level
    return weighed(density, tops, np.full(len(tops), _MANY), rng, _WEIGHING * len(tops)), not waiting.any()
