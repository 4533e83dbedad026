"""Where each variable lies in a flat vector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True, eq=False)
class Slot:
    variable: Any
    shape: tuple[int, ...]
    span: slice

    @property
    def name(self) -> str:
        return str(self.variable.name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def cut_from(self, x: Any) -> Any:
        return x[self.span].reshape(self.shape)


def lay_out(variables: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Slot]:
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [Slot(v, shapes[i], slice(ends[i], ends[i + 1])) for i, v in enumerate(variables)]


def flatten(parts: Sequence[Any]) -> Any:
    return pt.concatenate([pt.as_tensor(part).astype("float64").ravel() for part in parts])


def unflatten(flat: Floats, slots: Sequence[Slot]) -> dict[str, Any]:
    """Split the last axis into variables of their own shapes and types."""
    leading = flat.shape[:-1]
    with np.errstate(invalid="ignore"):
        return {
            s.name: flat[..., s.span].reshape(leading + s.shape).astype(s.variable.dtype, copy=False)
            for s in slots
        }


def as_type_of(variable: Any, piece: Any) -> Any:
    return variable.type.filter_variable(piece.astype(variable.dtype))


def pieces_for(variables: Iterable[Any], slots: Sequence[Slot], x: Any) -> dict[Any, Any]:
    """Each variable's replacement: its slot of the graph ``x``."""
    return {v: as_type_of(v, slot.cut_from(x)) for v, slot in zip(variables, slots, strict=True)}
