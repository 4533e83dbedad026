"""What an `Evidence` keeps of its predictors and potentials, so that its data can be told from other data.

A digest of a set of numbers is the sum of their hashes. So order does not count, and the digest of two sets
together is the sum of theirs. Saved files hold digests: the hash must never change.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

PREDICTORS, EXCHANGEABLE, DISCRETE = "predictor_digests", "exchangeable", "discrete"
"""Attributes of each variable in ``observed_data``. The last is absent where it is not known."""
POTENTIALS, NUMBERS = "likelihood_potentials", "digests"
"""The group with a variable for each potential that counts as a likelihood, and that variable's attribute."""
MODULUS = 2**64
_MOST_COLUMNS = 64


class Predictor(NamedTuple):
    """Digests of one column: of its values, of their order, and of their pairs with the outcome."""

    values: int
    order: int
    pairs: int
    tells_rows_apart: bool


class Numbers(NamedTuple):
    """Digests of an array in a potential."""

    size: int
    values: int
    order: int


def _mixed(bits: Hashes) -> Hashes:
    """SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@np.errstate(over="ignore")
def hashes(values: Any) -> Hashes:
    """One for each element, flat, and the same in single precision, in double, and as an integer."""
    single = np.ravel(values).astype(np.float32) + np.float32(0)
    return _mixed(single.view(np.uint32).astype(np.uint64))


def total(parts: Hashes) -> int:
    return int(parts.sum(dtype=np.uint64))


def distinct(parts: Hashes) -> int:
    """By sorting, which is faster than `np.unique`'s hash table."""
    return int(np.count_nonzero(np.diff(np.sort(parts)))) + bool(parts.size)


def _in_order(parts: Hashes) -> Hashes:
    """One hash for each sequence along the last axis."""
    return _mixed(parts + _mixed(np.arange(parts.shape[-1], dtype=np.uint64))).sum(-1, dtype=np.uint64)


def numbers_of(array: Any) -> Numbers:
    parts = hashes(array)
    return Numbers(parts.size, total(parts), int(_in_order(parts)))


def _columns(arrays: Iterable[Any], rows: int) -> Iterator[Hashes]:
    for array in map(np.asarray, arrays):
        if rows in array.shape and array.dtype.kind in "biuf":
            by_column = np.moveaxis(array, array.shape.index(rows), -1).reshape(-1, rows)
            yield from (hashes(column) for column in by_column[:_MOST_COLUMNS] if np.any(column != column[0]))


def predictors_of(outcome: Any, arrays: Iterable[Any]) -> list[Predictor]:
    """For each column of ``arrays`` that varies along the outcome's rows, and for all of them together."""
    if np.ndim(outcome) == 0 or np.size(outcome) == 0:
        return []
    rows = _in_order(hashes(outcome).reshape(len(outcome), -1))
    columns = list({column.tobytes(): column for column in _columns(arrays, len(rows))}.values())
    if len(columns) > 1:
        together = [_mixed(column + np.uint64(total(column))) for column in columns]
        columns.append(np.sum(together, axis=0, dtype=np.uint64))
    return [
        Predictor(
            total(column),
            int(_in_order(column)),
            total(_mixed(column + rows)),
            2 * distinct(column) > max(len(column), 4),
        )
        for column in columns
    ]


def stored_predictors(outcome: xr.DataArray, groups: Mapping[str, xr.Dataset]) -> list[Predictor]:
    """Those that were kept or, for a trace without any, those among its `pm.Data`."""
    if PREDICTORS in outcome.attrs:
        return [Predictor(*entry) for entry in json.loads(outcome.attrs[PREDICTORS])]
    return predictors_of(outcome.to_numpy(), groups.get("constant_data", xr.Dataset()).values())


def potentials_group(numbers: Mapping[str, list[Any]]) -> xr.Dataset:
    """Each variable is the count of the numbers in that potential."""
    digests = {name: sorted(set(map(numbers_of, arrays))) for name, arrays in numbers.items()}
    sizes = {name: sum(digest.size for digest in held) for name, held in digests.items()}
    return xr.Dataset({name: ((), sizes[name], {NUMBERS: json.dumps(digests[name])}) for name in digests})


def stored_numbers(groups: Mapping[str, xr.Dataset]) -> set[Numbers]:
    potentials = groups.get(POTENTIALS, xr.Dataset()).values()
    return {Numbers(*entry) for potential in potentials for entry in json.loads(potential.attrs[NUMBERS])}
