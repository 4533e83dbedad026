"""Make the most of a search that a limit has cut short. Nothing here shows that the mass was covered."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_z.montecarlo.annealing import Target
from pymc_z.montecarlo.mode_search.modes import weighed
from pymc_z.montecarlo.mode_search.search import PARTICLES, ModeSearch, finder_for
from pymc_z.montecarlo.references.mixture import Component, Mixture
from pymc_z.montecarlo.weights import log_mean, power_for_size, record_weights, resample, spread_sample
from pymc_z.runtime import limits, progress

_SCREENED, _CLIMBS = 64, 4
_FEWEST_DRAWS = 32
_MOST_DIMENSIONS = 500  # a peak's shape takes an eigendecomposition, which cannot be stopped


def from_the_highest(
    target: Target, start: Mixture, found: ModeSearch, rng: np.random.Generator
) -> ModeSearch:
    """``found`` is still near ``start``. Climb from its highest few particles, and draw about the peaks."""
    progress.stage("Climbing to the nearest peaks")
    density, peaks, visits = target.density, list[Component](), list[int]()
    with suppress(limits.LimitReached), limits.share(0.6):
        x = spread_sample(found.x, _SCREENED)
        x = x[np.argsort(-density.log_density(x))[:_CLIMBS]]
        if target.dim <= _MOST_DIMENSIONS:
            finder_for(target, start, found.x).add_peaks(x, peaks, visits)
    count = int(min(limits.left(density.cost) / 4, PARTICLES))
    if not peaks or count < _FEWEST_DRAWS:
        return found
    modes = weighed(density, peaks, np.array(visits), rng, count)
    log_weights = modes.log_weights + np.log(len(modes.x))
    # Poor estimates come out low. A peak in a funnel's neck holds less than the broad draws have seen.
    if log_mean(log_weights) <= np.nan_to_num(found.log_z - 1, nan=-np.inf, neginf=-np.inf):
        return found
    record_weights("draws about the highest peaks", log_weights)
    flattened = log_weights * power_for_size(log_weights, np.isfinite(log_weights).sum() / 4)
    x = modes.x[resample(flattened, PARTICLES, rng)]
    return replace(found, x=x, log_z=log_mean(log_weights), modes=modes)
