"""Whether two estimates are of the same data."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import xarray as xr

from pymc_z.errors import quoted
from pymc_z.results import data_digests as digests
from pymc_z.results.data_digests import MODULUS, POTENTIALS, hashes, total

Groups = Mapping[str, xr.Dataset]

_MANY_VALUES = 8  # two outcomes do not share so many distinct values, each as often, by chance


class Match(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNMATCHED_ROWS = auto()
    """The same values in another order, with nothing to show that the rows are the same."""
    OTHER_MEASURE = auto()
    """The same values, to some of which one model gives a probability and the other a density."""
    UNCHECKED = auto()
    """A likelihood is a potential, and what it holds does not match the other's data."""
    SAME_AS_FAR_AS_SEEN = auto()
    """A likelihood is a potential, and what it holds does match."""


def match(a: Groups, b: Groups) -> Match:
    """Of the groups of two traces."""
    observed = _match_observed(a, b)
    if POTENTIALS not in a and POTENTIALS not in b:
        return Match.OTHER_MEASURE if observed is Match.SAME and _differ_in_measure(a, b) else observed
    mine, theirs = ({n for n in digests.stored_numbers(groups) if n.size > 1} for groups in (a, b))
    if mine == theirs and observed is Match.SAME and (mine or _outcomes(a)):
        return Match.SAME_AS_FAR_AS_SEEN
    if _holds_the_rest(a, b) or _holds_the_rest(b, a):
        return Match.SAME_AS_FAR_AS_SEEN
    alike = POTENTIALS in a and POTENTIALS in b and digests.stored_numbers(a) == digests.stored_numbers(b)
    return observed if alike and observed is not Match.SAME else Match.UNCHECKED


def may_be_of_one_model(a: Groups, b: Groups) -> bool:
    """Runs of one model have the same observed values, and the same numbers in their potentials."""
    if POTENTIALS in a and POTENTIALS in b:
        mine, theirs = ({n.values for n in digests.stored_numbers(groups)} for groups in (a, b))
        if mine != theirs:
            return False
    return _match_observed(a, b) is Match.SAME


def potentials_in(*traces: Groups) -> str:
    return quoted(dict.fromkeys(name for groups in traces for name in groups.get(POTENTIALS, ())))


def _outcomes(groups: Groups) -> list[xr.DataArray]:
    return list(groups.get("observed_data", xr.Dataset()).values())


def _differ_in_measure(a: Groups, b: Groups) -> bool:
    """Whether the values that are discrete in one and those continuous in the other must overlap."""

    def count(groups: Groups, discrete: bool) -> int:
        return sum(own.size for own in _outcomes(groups) if own.attrs.get(digests.DISCRETE) == discrete)

    size = sum(own.size for own in _outcomes(a))
    return any(count(a, discrete) + count(b, not discrete) > size for discrete in (True, False))


def _joined(outcomes: list[xr.DataArray]) -> digests.Hashes:
    return np.concatenate([hashes([]), *(hashes(outcome.to_numpy()) for outcome in outcomes)])


def _holds_the_rest(part: Groups, whole: Groups) -> bool:
    """Whether a potential of ``part`` holds the observed values of ``whole`` that ``part`` lacks.

    They may be one array, or one number many times over, as a common time of censoring is.
    """
    mine, theirs = _joined(_outcomes(part)), _joined(_outcomes(whole))
    if POTENTIALS in whole or (count := theirs.size - mine.size) <= 0:
        return False
    rest, numbers = (total(theirs) - total(mine)) % MODULUS, digests.stored_numbers(part)
    in_order = digests.numbers_of(np.concatenate([np.ravel(outcome) for outcome in _outcomes(whole)]))
    if in_order.size > 1 and in_order in numbers:
        return True
    if not (mine.size and _is_varied(theirs)):
        return False
    return any(n.size in (1, count) and n.values * (count // n.size) % MODULUS == rest for n in numbers)


def _is_varied(values: digests.Hashes) -> bool:
    return digests.distinct(values) >= max(3, min(values.size / 2, _MANY_VALUES))


def _paired_off(mine: list[Any], theirs: list[Any], key: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    """Takes the outcomes with equal keys out of both lists."""
    pairs, keys = [], [key(outcome) for outcome in theirs]
    for i in reversed(range(len(mine))):
        if (own := key(mine[i])) in keys:
            pairs.append((mine.pop(i), theirs.pop(keys.index(own))))
            keys.remove(own)
    return pairs


def _match_observed(a: Groups, b: Groups) -> Match:
    """Names, dtypes and the way in which values are split among variables do not count."""
    mine, theirs = _outcomes(a), _outcomes(b)
    if total(_joined(mine)) != total(_joined(theirs)):
        return Match.DIFFERENT
    if np.array_equal(_joined(mine), _joined(theirs)):
        return Match.SAME
    _paired_off(mine, theirs, lambda outcome: digests.numbers_of(outcome.to_numpy()))
    reordered = _paired_off(mine, theirs, lambda outcome: total(_joined([outcome])))
    found = {_match_rows(one, a, other, b) for one, other in reordered}
    if not np.array_equal(values := _joined(mine), _joined(theirs)):  # these were split in different ways
        pooled = any(len(side) == 1 and _is_exchangeable(side[0]) for side in (mine, theirs))
        found.add(Match.SAME if pooled or _is_varied(values) else Match.UNMATCHED_ROWS)
    return next((worst for worst in (Match.DIFFERENT, Match.UNMATCHED_ROWS) if worst in found), Match.SAME)


def _is_exchangeable(outcome: xr.DataArray) -> bool:
    return bool(outcome.attrs.get(digests.EXCHANGEABLE, False))


def _rows_of(outcome: xr.DataArray) -> list[bytes]:
    return sorted(row.tobytes() for row in hashes(outcome.to_numpy()).reshape(len(outcome), -1))


def _match_rows(one: xr.DataArray, a: Groups, other: xr.DataArray, b: Groups) -> Match:
    """For outcomes with the same values in different orders. A shared predictor must have moved with them."""
    mine, theirs = digests.stored_predictors(one, a), digests.stored_predictors(other, b)
    kept, broken = [], []
    for column in mine:
        if twins := [twin for twin in theirs if twin.values == column.values]:
            if any(twin.pairs == column.pairs for twin in twins):
                kept.append(column)
            # Two columns of a few levels, such as the factors of a balanced design, may only look alike.
            elif column.tells_rows_apart or any(twin.order == column.order for twin in twins):
                broken.append(column)
    if broken and not any(column.tells_rows_apart for column in kept):
        return Match.DIFFERENT
    if kept:
        return Match.SAME
    if one.ndim > 1 and one.shape == other.shape and _rows_of(one) != _rows_of(other):
        return Match.UNMATCHED_ROWS  # only whole rows may change places
    if _is_varied(_joined([one])):
        in_sequence = all(outcome.attrs.get(digests.EXCHANGEABLE) == 0 for outcome in (one, other))
        return Match.UNMATCHED_ROWS if in_sequence and not (mine or theirs) else Match.SAME
    # A model without predictors has one Z in every order, so also in that of a model with them.
    baseline = (mine and _is_exchangeable(other)) or (theirs and _is_exchangeable(one))
    return Match.SAME if baseline and one.name == other.name else Match.UNMATCHED_ROWS
