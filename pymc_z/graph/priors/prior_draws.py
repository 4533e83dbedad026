"""Rough draws from a model's priors, which say where a search should begin and no more."""

from typing import Any

import numpy as np
from pymc.distributions.transforms import Ordered

from pymc_z.errors import quiet
from pymc_z.graph.compiler.lowering import drawn
from pymc_z.graph.space import Space
from pymc_z.runtime.arrays import Floats

_DRAWS = 48
_WIDE_DRAWS, _MOST_NUMBERS = 2048, 2**22


def transforms_of(transform: Any) -> list[Any]:
    """The links of a chain of transforms, from the variable outwards."""
    if hasattr(transform, "transform_list"):
        return [link for part in transform.transform_list for link in transforms_of(part)]
    return [] if transform is None else [transform]


def prior_draws(space: Space) -> Floats:
    """Flat vectors, (draws, dim).

    A variable that cannot be drawn is NaN, and its children see its initial value.
    """
    return space.kept("prior draws", lambda: _draw(space))


def wide_draws(space: Space, widths: Any = 1.0) -> Floats:
    """Flat vectors from a normal whose standard deviation is the prior's central 80%, times ``widths``.

    The draws take each of ``widths`` in turn.
    """
    with quiet():  # a variable with no draws is all NaN
        low, high = np.nanquantile(prior_draws(space), [0.1, 0.9], axis=0)
    points = int(np.clip(_MOST_NUMBERS // space.dim, 16, _WIDE_DRAWS))
    noise = np.random.default_rng(0).normal(size=(points, space.dim)) * np.resize(widths, (points, 1))
    known = high > low
    return np.where(known, (low + high) / 2, space.initial) + np.where(known, high - low, 1.0) * noise


def _draw(space: Space) -> Floats:
    model, rng = space.model, np.random.default_rng(0)
    draws = {slot.name: np.empty((_DRAWS, *slot.shape)) for slot in space.natural}
    missing = np.zeros((_DRAWS, space.dim), bool)
    for i in range(_DRAWS):
        values = dict(space.example)
        for slot in space.slots:
            rv = slot.variable
            try:
                with quiet():
                    (value,) = drawn([rv], {other: v for other, v in values.items() if other is not rv}, rng)
                for link in transforms_of(model.rvs_to_transforms[rv]):
                    if isinstance(link, Ordered):
                        value = np.sort(value)[..., :: 1 if link.ascending else -1]
                draws[slot.name][i] = values[rv] = np.broadcast_to(value, np.shape(values[rv]))
            except Exception:  # each distribution has its own way of saying that it has no draws
                draws[slot.name][i], missing[i, slot.span] = values[rv], True
    x = space.from_natural(draws, rng)
    return np.where(missing | ~np.isfinite(x), np.nan, x)
