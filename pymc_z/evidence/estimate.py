"""What each method hands back: the plain integral, before any prior is normalised."""

import math
from dataclasses import dataclass, field
from typing import Any

import xarray as xr
from numpy.typing import NDArray

from pymc_z.numerics.arrays import Floats


class Imprecision(str):
    """The problem of an error well above its target, which a caller that judges a total may set aside."""


@dataclass
class Estimate:
    """``x`` holds particles, and ``log_weights`` begins with theirs.

    ``shared_se`` is the part of ``se`` that another run would have too, such as for mass that none reaches.
    """

    method: str
    log_z: float
    se: float
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ess: float = math.nan
    pareto_k: float = math.nan
    bounds: tuple[float, float] | None = None
    x: NDArray[Any] | None = None
    log_weights: Floats | None = None
    shared_se: float = 0.0
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
