"""Losses on each discrete unit's distribution given the rest."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_z.errors import InputError
from pymc_z.models.rows import read_rows
from pymc_z.models.supports import Support, parse_support
from pymc_z.objectives._rows import EnergyOf, over_rows


def log_conditionals(energy: EnergyOf, x: Any, support: Support) -> Any:
    """(levels, units): log p of each unit's own value, then of its other values, given the rest of ``x``."""
    flat, span = x.ravel(), support.step * support.count
    shifts = support.step * np.arange(1, support.count)[:, None, None] * pt.eye(flat.shape[0], dtype="int64")
    moved = flat + shifts
    moved = (moved - span * (moved > np.int64(support.high))).reshape((-1, *x.shape))
    moved = pt.specify_shape(moved, (None, *x.type.shape))
    others = over_rows(energy, moved).reshape((support.count - 1, -1))
    log_odds = pt.concatenate([pt.zeros((1, flat.shape[0])), energy(x) - others])
    return pt.special.log_softmax(log_odds, axis=0)


def _discrete_rows(data: Any, support: Any) -> tuple[Any, Support]:
    domain = parse_support(support)
    if not domain.step or domain.high == np.inf:
        raise InputError(f"support must be 'binary', 'spin' or a range; got {support!r}.")
    rows = data if isinstance(data, pt.TensorVariable) else read_rows("the energy", data, domain)
    return pt.as_tensor_variable(rows).astype("int64"), domain


def pseudolikelihood(energy: EnergyOf, data: Any, *, support: Any) -> Any:
    """Besag's loss, -Σᵢ log p(xᵢ | the other units), for each row. ``energy`` is given integers.

    Examples
    --------
    >>> pz.objectives.pseudolikelihood(lambda s: -J * s[0] * s[1], spins, support="spin").mean()
    """
    rows, domain = _discrete_rows(data, support)
    return over_rows(lambda x: -log_conditionals(energy, x, domain)[0].sum(), rows)


def ratio_matching(energy: EnergyOf, data: Any, *, support: Any) -> Any:
    """Hyvärinen's loss, Σᵢ (1 - p(xᵢ | the other units))², for each row.

    With more than two levels, a term is half the Brier score of that conditional distribution.

    Examples
    --------
    >>> pz.objectives.ratio_matching(lambda s: -J * s[0] * s[1], spins, support="spin").mean()
    """
    rows, domain = _discrete_rows(data, support)

    def loss(x: Any) -> Any:
        p = pt.exp(log_conditionals(energy, x, domain))
        return (1 - 2 * p[0] + (p**2).sum(axis=0)).sum() / 2

    return over_rows(loss, rows)
