"""Give unbounded counts a last value, so that they can be summed like labels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from scipy.special import log_expit, logit

from pymc_z.runtime.arrays import Floats
from pymc_z.structure.density import Density, Part

_FEWEST_COUNTS = 13  # the general route takes fewer, and searches beyond any bound
_MARGIN, _MOST_VALUES = 16, 1024
_SAFE_SHARE = 0.75


@dataclass(frozen=True, eq=False)
class Bounded:
    """In ``density`` each of ``counts`` has only its first n values, and a coordinate v: eᵘ = n expit(v)."""

    density: Density
    counts: list[Part]

    def restore(self, x: Floats) -> None:
        """In place, from the model's flat vectors with v for each count to those with u."""
        for part in self.counts:
            x[:, part.places] = np.log(part.levels) + log_expit(x[:, part.places])

    def overflowing(self, x: Floats) -> list[Part]:
        """The counts that come near their bound in any of these restored draws."""
        return [part for part in self.counts if np.any(np.exp(x[:, part.places]) > _SAFE_SHARE * part.levels)]


def bounded(density: Density, prior_draws: Floats) -> Bounded | None:
    """At twice the most that the prior has drawn. None if the counts are few, or that is too many values."""
    unbounded = [part for part in density.parts if np.all(part.levels == np.inf)]
    if sum(part.size for part in unbounded) < _FEWEST_COUNTS:
        return None
    counts, graphs, probe, log_slope = dict[Part, Part](), {}, density.probe.copy(), 0.0
    for part in unbounded:
        most = np.nanmax(np.vstack([prior_draws, probe])[:, part.places])
        if not most < math.log((_MOST_VALUES - _MARGIN) / 2):
            return None
        n, v = 2 * math.ceil(math.exp(most)) + _MARGIN, part.input.type()
        counts[part] = replace(part, input=v, levels=np.full(part.size, float(n)))
        graphs[part.input], log_slope = np.log(n) - pt.softplus(-v), log_slope - pt.softplus(v).sum()
        probe[part.places] = logit(np.exp(probe[part.places]) / n)
    parts = [counts.get(part, part) for part in density.parts]
    return Bounded(
        Density(parts, clone_replace(density.log_p, graphs) + log_slope, probe), [*counts.values()]
    )
