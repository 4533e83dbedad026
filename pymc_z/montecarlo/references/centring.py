"""Coordinates in which a hierarchy has no funnel.

A variable v with prior location μ and scale σ is written v = m + s z, where m and s would be its posterior
mean and scale if the data were one normal observation of it, y with precision λ:

    1/s² = 1/σ² + λ,    m = s² (μ/σ² + λ y).

λ = 0 is the non-centred form and λ → ∞ the centred one. Any λ and y leave Z as it is. Good ones make z
nearly independent of μ and σ, however far down the neck.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_z.runtime.arrays import Floats

# Where s is smaller than this share of m, v - μ would be mostly rounding error, so s stops shrinking.
_RESOLUTION = 1e-9
_STRENGTHS = np.concatenate([[0.0], np.geomspace(0.003, 0.3, 8), np.geomspace(0.4, 2, 9), [4, 16]])


@dataclass(frozen=True, eq=False)
class Pooling:
    """λ and y, for each pooled coordinate."""

    precision: Floats
    observation: Floats


def centre_and_width(location: Any, scale: Any, precision: Any, observation: Any) -> tuple[Any, Any]:
    """m and s, from NumPy arrays or from tensors."""
    kept = 1 / (1 + precision * scale**2)
    centre = location + (observation - location) * (precision * scale**2 * kept)
    return centre, (scale**2 * kept + (_RESOLUTION * centre) ** 2) ** 0.5


@np.errstate(all="ignore")
def fit_pooling(values: Floats, location: Floats, scale: Floats) -> Pooling:
    """The λ and y under which posterior draws, (n, coordinates), are most likely, with Student-t errors."""
    low, high = np.quantile(values, [0.16, 0.84], axis=0)
    best = Pooling(np.zeros(values.shape[1]), np.zeros(values.shape[1]))
    top = np.full(values.shape[1], -np.inf)
    # The grid of λ is anchored at the precision of v's whole spread.
    for strength in _STRENGTHS:
        precision = np.nan_to_num(strength * (2 / (high - low)) ** 2, posinf=0.0)
        pull = precision * scale**2 / (1 + precision * scale**2)
        noise = scale * np.sqrt(1 - pull)
        slope, rest = pull / noise, (values - (1 - pull) * location) / noise
        observation = np.nansum(slope * rest, axis=0) / np.nansum(slope**2, axis=0)
        observation = np.nan_to_num(observation, posinf=0, neginf=0)
        centre, width = centre_and_width(location, scale, precision, observation)
        score = np.nanmean(-np.log(width) - 15 * np.log1p(((values - centre) / width) ** 2 / 29), axis=0)
        better = score > top + (0.003 if strength else 0.0) * (best.precision == 0)
        best.precision[better], best.observation[better] = precision[better], observation[better]
        top[better] = score[better]
    return best
