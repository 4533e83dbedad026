"""Elementary functions without branches, good to a few units in the last place.

The C library's take one number at a time, and would cost more than all the rest of a typical model.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps

from llvmlite import ir

from pymc_z.runtime.simd.lanes import Lanes, declare

# log 2 in two parts; the first has few enough bits that its product with any exponent is exact.
_LOG2_HIGH = 6.93147180369123816490e-01
_LOG2_LOW = 1.90821492927058770002e-10
# Adding this rounds a double to an integer and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
_EXPM1_SERIES = [1 / math.factorial(n) for n in range(1, 14)]


def defined_once(formula: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    """Emit a formula as one inlined function for each module, which keeps the IR short."""

    @wraps(formula)
    def call(x: Lanes) -> Lanes:
        kind = x.value.type
        function = declare(x.builder.module, f"lanes.{formula.__name__}", kind, kind)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("alwaysinline")
            builder = ir.IRBuilder(function.append_basic_block())
            builder.ret(formula(Lanes(builder, function.args[0])).value)
        return Lanes(x.builder, x.builder.call(function, [x.value]))

    return call


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Estrin's scheme, lowest power first: its chain of dependent steps is logarithmic in the degree."""
    terms = [x.lift(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [x.intrinsic("fmuladd", terms[i + 1], terms[i]) for i in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a.where(a > b, b).unless(a.differs(a), a)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return a.where(a < b, b).unless(a.differs(a), a)


def sign(x: Lanes) -> Lanes:
    return x.unless(x > 0.0, 1.0).unless(x < 0.0, -1.0)


def _power_of_two(k: Lanes) -> Lanes:
    return k.from_bits(k.builder.shl((k + (_ROUNDER + 1023)).bits(), k.integer(52)))


@defined_once
def exp(x: Lanes) -> Lanes:
    x = x.unless(x > 710.0, 710.0).unless(x < -746.0, -746.0)
    k = (x * math.log2(math.e) + _ROUNDER) - _ROUNDER
    r = k.intrinsic("fmuladd", -_LOG2_LOW, k.intrinsic("fmuladd", -_LOG2_HIGH, x))
    # Two factors, so that results near overflow and subnormal results come out right.
    half = (k * 0.5 + _ROUNDER) - _ROUNDER
    series = r.intrinsic("fmuladd", polynomial(r, _EXPM1_SERIES), 1.0)
    return series * _power_of_two(half) * _power_of_two(k - half)


@defined_once
def log(x: Lanes) -> Lanes:
    b, subnormal = x.builder, x < 2.0**-1022
    scaled = x.unless(subnormal, x * 2.0**54)
    # Split into 2^k m with m in [√½, √2), then log m = 2 atanh((m - 1) / (m + 1)).
    root_half = x.lift(math.sqrt(0.5)).bits()
    shifted = b.add(scaled.bits(), b.sub(x.lift(1.0).bits(), root_half))
    exponent = b.or_(b.lshr(shifted, x.integer(52)), x.lift(2.0**52).bits())
    k = x.from_bits(exponent) - (2.0**52 + 1023) - x.lift(54.0).where(subnormal, 0.0)
    m = x.from_bits(b.add(b.and_(shifted, x.integer(2**52 - 1)), root_half))
    s = (m - 1.0) / (m + 1.0)
    series = s * polynomial(s * s, [2 / (2 * n + 1) for n in range(10)])
    result = k.intrinsic("fmuladd", _LOG2_HIGH, k.intrinsic("fmuladd", _LOG2_LOW, series))
    return result.where(x < math.inf, x).unless(x < 0.0, math.nan).unless(x.equals(0.0), -math.inf)


@defined_once
def log1p(x: Lanes) -> Lanes:
    u = 1.0 + x
    rounding = (x - (u - 1.0)) / u
    return log(u) + rounding.where(abs(rounding) < 1.0, 0.0)


@defined_once
def expm1(x: Lanes) -> Lanes:
    return (x * polynomial(x, _EXPM1_SERIES)).where(abs(x) < 0.34, exp(x) - 1.0)


@defined_once
def softplus(x: Lanes) -> Lanes:
    # With e in [0, 1], log(1 + e) = 2 atanh(e / (2 + e)) needs no splitting of the exponent.
    e = exp(-abs(x))
    s = e / (2.0 + e)
    return x.where(x > 0.0, 0.0) + s * polynomial(s * s, [2 / (2 * n + 1) for n in range(16)])


@defined_once
def sigmoid(x: Lanes) -> Lanes:
    e = exp(-abs(x))
    return e.unless(x >= 0.0, 1.0) / (1.0 + e)


@defined_once
def log1mexp(x: Lanes) -> Lanes:
    return log1p(-exp(x)).where(x < -math.log(2), log(-expm1(x)))


@defined_once
def tanh(x: Lanes) -> Lanes:
    e = expm1(-2.0 * abs(x))
    return (e / (e + 2.0)).intrinsic("copysign", x)


def sin_cos_of_half_turn(x: Lanes) -> tuple[Lanes, Lanes]:
    """sin and cos of πx, for x in [-½, ½]."""
    angle = x * math.pi
    square = angle * angle
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)])
    return sine, polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(11)])


def sin_cos_of_turn(turns: Lanes) -> tuple[Lanes, Lanes]:
    """sin and cos of 2π ``turns``, for ``turns`` in [-½, ½], by doubling half the angle."""
    sine, cosine = sin_cos_of_half_turn(turns)
    return 2.0 * sine * cosine, (cosine - sine) * (cosine + sine)
