"""The observed rows of an energy, and the parameters that vary with them."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd

from pymc_z.errors import InputError
from pymc_z.models.supports import Support, parse_support
from pymc_z.runtime.arrays import Flags, Floats

_CORE = r"\(([\w,]*)\)"


def _as_floats(name: str, data: Any) -> Floats:
    if isinstance(data, pd.Series | pd.DataFrame):
        for column, values in pd.DataFrame(data).infer_objects().items():
            if getattr(values.dtype, "categories", values).dtype.kind not in "biuf" and len(values):
                raise InputError(
                    f"Column {column!r} of the data of {name!r} holds {values.dtype}, not real numbers. "
                    "Convert it, as with pd.to_numeric, or drop it."
                )
        dtype = "Float64" if data.isna().to_numpy().any() else float
        return data.astype(dtype).to_numpy(float, na_value=np.nan)
    try:
        array = np.ma.asarray(data)
        if array.dtype.kind not in "biufO" or (array.dtype.kind == "O" and str in map(type, array.flat)):
            raise TypeError(f"they hold {array.dtype}")
        return np.asarray(np.ma.filled(array.astype(float, copy=False), np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The data of {name!r} must be real numbers, in rows of equal length: {error}. Convert them to "
            "an array of floats."
        ) from error


def first_of(flags: Flags, data: Any = None) -> str:
    """Where the first flagged entry is, by position and, for pandas, by label."""
    row, *rest = (int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))
    label = data.index[row] if isinstance(data, pd.Series | pd.DataFrame) else row
    place = f"row {row}" + ("" if str(label) == str(row) else f" (index {label})")
    if rest:
        column = data.columns[rest[0]] if isinstance(data, pd.DataFrame) else rest[0]
        place += f", column {column!r}" if len(rest) == 1 else f", element {tuple(rest)}"
    return place + (f", and in {flags.sum() - 1} more places" if flags.sum() > 1 else "")


def read_rows(
    name: str, data: Any, support: Support, shape: tuple[int, ...] | None = None, *, gaps: bool = False
) -> Floats:
    """Floats shaped (rows, *shape), all within the support. With ``gaps``, some may be NaN."""
    rows = _as_floats(name, data)
    if not rows.ndim or not rows.size:
        raise InputError(
            f"The data of {name!r} have no rows: their shape is {rows.shape}. The first axis must hold "
            "independent rows, so a single one is written [row]."
        )
    if shape is not None and rows.shape[1:] != shape:
        raise InputError(
            f"Each row of {name!r} must have shape {shape}, and the data have shape {rows.shape}. The first "
            "axis must hold the rows."
        )
    if (lost := np.isinf(rows) if gaps else ~np.isfinite(rows)).any():
        raise InputError(
            f"The data of {name!r} are missing or infinite in {first_of(lost, data)}. Drop or fill those "
            "rows."
            + (" A fit to the complete rows can fill the others, by fit.impute." if support.step else "")
        )
    if support.step:
        _require_levels(name, data, rows, support)
        return rows
    # Single precision rounds 2π upwards.
    low, high = (-math.tau - 1e-6, math.tau + 1e-6) if support.periodic else (support.low, support.high)
    if rows.min() < low or rows.max() > high:
        outside = (rows < low) | (rows > high)
        fix = (
            "Angles are in radians: see np.radians." if support.periodic else "Mend them, or widen support=."
        )
        raise InputError(
            f"The data of {name!r} leave the support ({low:g}, {high:g}): {rows[outside][0]:g} in "
            f"{first_of(outside, data)}. {fix}"
        )
    return rows


def _require_levels(name: str, data: Any, rows: Floats, support: Support) -> None:
    spins, binary = (support == parse_support(kind) for kind in ("spin", "binary"))
    outside = (rows < support.low) | (rows > support.high) | ((rows - support.low) % support.step > 0)
    kinds = [dtype.kind for dtype in pd.DataFrame(data).dtypes] if hasattr(data, "iloc") else None
    booleans = spins and "b" in (kinds or np.ma.asarray(data).dtype.kind)
    if not (outside.any() or booleans):
        return
    seen = set(np.unique(rows[~np.isnan(rows)]).tolist())
    if spins and seen <= {0, 1}:
        fix = (
            "They are 0 and 1, or booleans: pass support='binary', or convert them to spins as 2 * data - 1."
        )
    elif binary and seen <= {-1, 1}:
        fix = "They are -1 and +1: convert them as (data + 1) // 2 or, but for an RBM, pass support='spin'."
    elif support.high == math.inf:
        fix = "Counts are whole numbers from 0."
    elif support.low == 0 and seen <= set(range(1, support.count + 1)):
        fix = "They seem to count from 1: subtract 1."
    else:
        fix = "Recode them, or change support=."
    counts = support.high == math.inf
    values = "'count'" if counts else range(int(support.low), int(support.high) + 1, support.step)
    found = f"{rows[outside][0]:g} in {first_of(outside, data)}" if outside.any() else "booleans"
    label = "'spin', -1 and +1" if spins else "'binary', 0 and 1" if binary else values
    raise InputError(f"The support of {name!r} is {label}, and its data hold {found}. {fix}")


def rows_in_signature(name: str, signature: Any, tensors: list[Any], shape: tuple[int, ...]) -> list[bool]:
    """For each parameter, whether it has an axis of rows before those that the signature gives it."""
    if signature is None:
        return [False] * len(tensors)
    text = str(signature).replace(" ", "")
    cores = [len(re.findall(r"\w+", core)) for core in re.findall(_CORE, text)]
    well_formed = re.fullmatch(rf"({_CORE}(,{_CORE})*)?->{_CORE}", text)
    if not well_formed or cores[len(tensors) :] != [len(shape) - 1]:
        example = ",".join(["()"] * len(tensors)) + f"->({','.join('abcdefgh'[: len(shape) - 1])})"
        raise InputError(
            f"signature must give the axes of each of the {len(tensors)} parameters of {name!r}, and the "
            f"{len(shape) - 1} of one row, as in {example!r}; got {signature!r}."
        )
    for place, (tensor, core) in enumerate(zip(tensors, cores, strict=False), 1):
        if tensor.ndim - core not in (0, 1):
            raise InputError(
                f"Parameter {place} of {name!r} has {tensor.ndim} axes. By signature={signature!r} it must "
                f"have {core}, or {core + 1} if it varies by row."
            )
    return [tensor.ndim > core for tensor, core in zip(tensors, cores, strict=False)]
