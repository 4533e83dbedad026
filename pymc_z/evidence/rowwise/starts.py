"""Where each row's search begins: its prior, and a reference that the user gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_z.errors import InputError, quoted
from pymc_z.graph.given_distributions import given_distribution
from pymc_z.graph.priors.prior_draws import prior_draws
from pymc_z.graph.rowwise.model import RowModel
from pymc_z.graph.space import Space
from pymc_z.montecarlo.rowwise.references import Shapes
from pymc_z.montecarlo.rowwise.search import Start
from pymc_z.runtime.arrays import Floats

_DRAWS = 48
_OUTLYING = 6  # times the scale, where a normal has no draws


def _spread_of(draws: Floats, fallback: Shapes) -> Shapes:
    """From the quantiles of ``draws``, (draws, rows, dim), wherever enough of them are finite."""
    finite = np.isfinite(draws)
    count, ordered = finite.sum(axis=0), np.sort(np.where(finite, draws, np.nan), axis=0)
    ranks = np.multiply.outer([0.16, 0.5, 0.84], count).astype(int)
    low, centre, high = np.take_along_axis(ordered, ranks, axis=0)
    known = (count >= 8) & (high > low)
    return Shapes(np.where(known, centre, fallback.centre), np.where(known, (high - low) / 2, fallback.scale))


def start_for(space: Space, rows: RowModel, reference: Any, rng: np.random.Generator) -> Start:
    """A pooled coordinate is already standardised, and starts as a standard normal would."""
    initial, draws = rows.by_row(space.initial), rows.by_row(prior_draws(space))
    prior = _spread_of(draws, Shapes(initial, np.full(initial.shape, 2.0)))
    outlying = np.mean(np.abs(draws - prior.centre) > _OUTLYING * prior.scale, axis=(0, 1))
    guess = prior if reference is None else _guess(space, rows, reference, prior, rng)
    for shapes in (prior, guess):
        shapes.centre[:, rows.pooled], shapes.scale[:, rows.pooled] = 0.0, 1.0
    return Start(prior, guess, (outlying > 1e-3) & ~rows.transformed)


def _guess(space: Space, rows: RowModel, reference: Any, prior: Shapes, rng: np.random.Generator) -> Shapes:
    """Only the centre and the spread of its draws are used, so a poor one costs time and adds no bias."""
    names = [slot.name for slot in rows.slots]
    if not isinstance(reference, Mapping) and len(names) != 1:
        raise InputError(f"reference must be a dict with a distribution for some of {quoted(names)}.")
    pairs = reference.items() if isinstance(reference, Mapping) else [(names[0], reference)]
    given = {getattr(key, "name", key): dist for key, dist in pairs}
    if not given or not set(given) <= set(names):
        raise InputError(f"The keys of reference must be among {quoted(names)}; got {quoted(given)}.")
    draws = {}
    for slot in space.natural:
        if slot.name in given:
            part = given_distribution(given[slot.name], slot.shape, f"reference for {slot.name!r}", False)
            draws[slot.name] = part.draw(_DRAWS, rng)
        else:
            draws[slot.name] = np.broadcast_to(space.example[slot.variable], (_DRAWS, *slot.shape))
    x = rows.by_row(space.to_values(draws))
    covered = rows.coordinates([space.model[name] for name in given])
    if not np.isfinite(x[..., covered]).any(axis=(0, 1)).all():
        raise InputError("The reference's draws lie outside the model's support. Give one that covers it.")
    return _spread_of(np.where(covered, x, np.nan), prior)
