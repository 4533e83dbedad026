"""The sets on which an energy can live."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pymc.distributions import transforms

from pymc_z.errors import InputError


@dataclass(frozen=True)
class Support:
    low: float
    high: float
    periodic: bool = False

    @property
    def transform(self) -> Any:
        """What PyMC samples through."""
        if self.periodic:
            return transforms.circular
        if (self.low, self.high) == (0, math.inf):
            return transforms.log
        low, high = (bound if math.isfinite(bound) else None for bound in (self.low, self.high))
        return None if low is None and high is None else transforms.Interval(low, high)


_NAMED = {
    "real": Support(-math.inf, math.inf),
    "positive": Support(0.0, math.inf),
    "circle": Support(-math.pi, math.pi, periodic=True),
}


def parse_support(support: Any) -> Support:
    if isinstance(support, str) and support in _NAMED:
        return _NAMED[support]
    if isinstance(support, range) or (isinstance(support, str) and support in ("binary", "spin", "count")):
        raise InputError(
            f"support={support!r} is discrete, and this release has continuous energies only. Write the "
            "model with a discrete distribution, such as pm.Bernoulli, and a pm.Potential."
        )
    pair = tuple(support) if hasattr(support, "__len__") and not isinstance(support, str) else ()
    if len(pair) != 2 or not all(bound is None or isinstance(bound, Real) for bound in pair):
        raise InputError(
            f"support must be 'real', 'positive', 'circle' or a pair of numbers (low, high); got {support!r}."
        )
    low = -math.inf if pair[0] is None else float(pair[0])
    high = math.inf if pair[1] is None else float(pair[1])
    if not low < high:
        raise InputError(f"support={support!r} is empty: it must be (low, high) with low < high.")
    return Support(low, high)
