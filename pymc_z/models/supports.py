"""The sets on which an energy can live."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from scipy.special import expit

from pymc_z.errors import InputError, quoted
from pymc_z.montecarlo.discrete.field import MOST_LEVELS, Alphabet
from pymc_z.runtime.arrays import Floats


@dataclass(frozen=True)
class Support:
    low: float
    high: float
    periodic: bool = False
    step: int = 0
    """If not 0, the support is discrete: the integers from ``low`` to ``high`` in such steps."""

    @property
    def count(self) -> int:
        return int(self.high - self.low) // self.step + 1

    def alphabet(self, size: int) -> Alphabet:
        return Alphabet(*(np.full(size, int(part)) for part in (self.low, self.step, self.count)))

    @property
    def transform(self) -> Any:
        """What PyMC samples through."""
        if self.periodic:
            return transforms.circular
        if (self.low, self.high) == (0, math.inf):
            return transforms.log
        low, high = (bound if math.isfinite(bound) else None for bound in (self.low, self.high))
        return None if low is None and high is None else transforms.Interval(low, high)

    @property
    def _bounds(self) -> list[Any]:
        """As doubles, which PyTensor then keeps as doubles."""
        bounds = () if self.periodic or self.step else (self.low, self.high)
        return [np.float64(bound) for bound in bounds if math.isfinite(bound)]

    def limits(self, u: Floats) -> tuple[Any, Any]:
        """How far from these points u can go before x rounds onto a bound, or its powers overflow."""
        match self._bounds:
            case [_, _]:
                return np.minimum(u.min(axis=0) - 1, -36), np.maximum(u.max(axis=0) + 1, 36)
            case [_]:
                return u.min(axis=0) - 30, u.max(axis=0) + 15
        return -math.inf, math.inf

    def from_real(self, u: Any) -> Any:
        """The points that unconstrained numbers stand for. Like the next two, on an array or a tensor."""
        is_array = isinstance(u, np.ndarray)
        exp, sigmoid, floor = (np.exp, expit, np.floor) if is_array else (pt.exp, pt.sigmoid, pt.floor)
        if self.periodic:
            return u - math.tau * floor((u + math.pi) / math.tau)
        match self._bounds:
            case [low, high]:
                return low + (high - low) * sigmoid(u)
            case [bound]:
                return bound + exp(u) if bound == self.low else bound - exp(u)
        return u

    def to_real(self, x: Any) -> Any:
        """The inverse of `from_real`. A bound maps to infinity."""
        log = np.log if isinstance(x, np.ndarray) else pt.log
        match self._bounds:
            case [low, high]:
                return log(x - low) - log(high - x)
            case [bound]:
                return log(x - bound if bound == self.low else bound - x)
        return self.from_real(x)

    def log_slope(self, u: Any) -> Any:
        """log |dx/du|, for each element."""
        softplus = partial(np.logaddexp, 0) if isinstance(u, np.ndarray) else pt.softplus
        match self._bounds:
            case [low, high]:
                return np.log(high - low) - softplus(u) - softplus(-u)
            case [_]:
                return u
        return np.zeros(u.shape) if isinstance(u, np.ndarray) else pt.zeros(())


_NAMED = {
    "real": Support(-math.inf, math.inf),
    "positive": Support(0.0, math.inf),
    "circle": Support(-math.pi, math.pi, periodic=True),
    "binary": Support(0.0, 1.0, step=1),
    "spin": Support(-1.0, 1.0, step=2),
    "count": Support(0.0, math.inf, step=1),
}


def parse_support(support: Any) -> Support:
    if isinstance(support, Support):
        return support
    if isinstance(support, str) and support in _NAMED:
        return _NAMED[support]
    if isinstance(support, range):
        if not 2 <= len(support) <= MOST_LEVELS or support.step < 0:
            raise InputError(f"support={support!r} must be a rising range of 2 to {MOST_LEVELS:,} values.")
        return Support(float(support[0]), float(support[-1]), step=support.step)
    pair = tuple(support) if hasattr(support, "__len__") and not isinstance(support, str) else ()
    if len(pair) != 2 or not all(bound is None or isinstance(bound, Real) for bound in pair):
        raise InputError(
            f"support must be one of {quoted(_NAMED)}, a range such as range(3), or the bounds (low, high) "
            f"of an interval; got {support!r}."
        )
    low = -math.inf if pair[0] is None else float(pair[0])
    high = math.inf if pair[1] is None else float(pair[1])
    if not low < high:
        raise InputError(f"support={support!r} is empty: it must be (low, high) with low < high.")
    return Support(low, high)
