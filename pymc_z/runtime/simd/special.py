"""The special functions that likelihoods take of every row, without branches.

The error functions are good to a few units in the last place. Those of gamma are good to about 1e-14 of
their size or of 1, whichever is the greater, which is what a sum of log densities needs.
"""

import math
from functools import cache

import numpy as np
from scipy import special

from pymc_z.runtime.simd.functions import defined_once, exp, log, polynomial, sin_cos_of_half_turn
from pymc_z.runtime.simd.lanes import Lanes

_SHIFT = 8  # from here on, Stirling's series reaches the last place
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
# x (x + 1) … (x + 7)
_RISING = np.polynomial.Polynomial.fromroots(-np.arange(_SHIFT))
_MIDDLE, _DEGREE = 3.75, 23


def _shifted(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """For x or, if it is negative, 1 - x: a large y, and Γ(y) / Γ(x) with its derivative."""
    x = x.unless(x < 0.0, 1.0 - x)
    is_small = x < _SHIFT
    rising, slope = x * polynomial(x, _RISING.coef[1:].tolist()), polynomial(x, _RISING.deriv().coef.tolist())
    return x.unless(is_small, x + _SHIFT), rising.where(is_small, 1.0), slope.where(is_small, 0.0)


@defined_once
def gammaln(x: Lanes) -> Lanes:
    y, rising, _ = _shifted(x)
    inverse, is_negative = 1.0 / y, x < 0.0
    series = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    large = (y - 0.5) * (log(y) - 1.0) + inverse * polynomial(inverse * inverse, series)
    large += (math.log(2 * math.pi) - 1) / 2
    # Euler's reflection shares the logarithm.
    sine = abs(sin_cos_of_half_turn(x - x.intrinsic("rint"))[0]) * (1 / math.pi)
    rest = log(rising.unless(is_negative, sine / rising))
    result = (large.unless(is_negative, -large) - rest).unless(x.equals(1.0), 0.0).unless(x.equals(2.0), 0.0)
    return result.where(abs(x) < math.inf, x)


@defined_once
def psi(x: Lanes) -> Lanes:
    y, rising, slope = _shifted(x)
    inverse = 1.0 / y
    series = polynomial(inverse * inverse, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    sine, cosine = sin_cos_of_half_turn(x - x.intrinsic("rint"))
    reflection = (math.pi * cosine / sine.unless(sine.equals(0.0), math.nan)).where(x < 0.0, 0.0)
    return log(y) - inverse * (0.5 + inverse * series) - slope / rising - reflection


@cache
def _tail_series() -> list[float]:
    """(1 + 2x) erfcx(x) is nearly flat in t = (x - 3.75) / (x + 3.75) (Shepherd and Laframboise, 1981)."""
    angles = np.pi * (np.arange(count := 256) + 0.5) / count
    x = _MIDDLE / np.tan(angles / 2) ** 2
    flat = (1 + 2 * x) * special.erfcx(x) - 1.2  # about its mean, so that the sums round less
    terms = [math.fsum(flat * np.cos(n * angles)) * (2 if n else 1) / count for n in range(_DEGREE + 1)]
    return np.polynomial.chebyshev.cheb2poly([terms[0] + 1.2, *terms[1:]]).tolist()


@defined_once
def _tail(x: Lanes) -> Lanes:
    """erfcx of |x|."""
    return polynomial(1.0 - 2 * _MIDDLE / (abs(x) + _MIDDLE), _tail_series()) * 0.5 / (abs(x) + 0.5)


def _exp_of_square(x: Lanes, sign: float) -> Lanes:
    """The square's own rounding would be multiplied by its size."""
    square = x * x
    rounding = x.intrinsic("fmuladd", x, -square).where(square < 1e3, 0.0)
    return exp(sign * square) * (1.0 + sign * rounding)


@defined_once
def erfcx(x: Lanes) -> Lanes:
    tail = _tail(x)
    return tail.unless(x < 0.0, 2.0 * _exp_of_square(x, 1.0) - tail).unless(x.equals(0.0), 1.0)


@defined_once
def erfc(x: Lanes) -> Lanes:
    beyond = _exp_of_square(x, -1.0) * _tail(x)
    return beyond.unless(x < 0.0, 2.0 - beyond).unless(x.equals(0.0), 1.0)


@defined_once
def erf(x: Lanes) -> Lanes:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(15)]
    far = (1.0 - erfc(abs(x))).intrinsic("copysign", x)
    return (x * polynomial(x * x, series)).where(abs(x) < 0.7, far)
