"""Draw sixteen Bernoulli variables of given log odds in each instruction, in single precision.

Each probability is right to about a part in a million, down to 10⁻⁹. This is written as LLVM vectors because
Numba's own vectoriser leaves it four times slower.
"""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_z.runtime.arrays import kernel
from pymc_z.runtime.random import STREAMS, Streams
from pymc_z.runtime.simd.functions import polynomial
from pymc_z.runtime.simd.lanes import DOUBLE, INDEX, Lanes

LANES = 16
LARGEST_SINGLE = 1000.0
"""Past a field this strong, single precision would round away the weak terms beside it."""

_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7)]
_ROUNDER = 1.5 * 2**23 + 127
_SINGLES, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


def _vector_at(builder: Any, array: Any, index: Any, width: int = LANES) -> Any:
    pointer = builder.gep(array.data, [index])
    return builder.bitcast(pointer, ir.VectorType(array.data.type.pointee, width).as_pointer())


def _spread(builder: Any, scalar: Any) -> Lanes:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INDEX(0))
    return Lanes(builder, builder.shuffle_vector(first, first, _WORDS(None)))


def _random_words(builder: Any, state: Any, particle: Any) -> Any:
    """One step of eight xoshiro256++ streams. Neighbouring groups of particles use different ones."""
    first = builder.urem(builder.lshr(particle, INDEX(1)), INDEX(STREAMS))
    starts = (builder.add(first, INDEX(k * STREAMS)) for k in range(4))
    places = [_vector_at(builder, state, start, LANES // 2) for start in starts]
    a, b, c, d = (builder.load(place, align=8) for place in places)

    def rotated(x: Any, bits: int) -> Any:
        return builder.or_(builder.shl(x, x.type(bits)), builder.lshr(x, x.type(64 - bits)))

    result, c, d = builder.add(rotated(builder.add(a, d), 23), a), builder.xor(c, a), builder.xor(d, b)
    after = builder.xor(a, d), builder.xor(b, c), builder.xor(c, builder.shl(b, b.type(17))), rotated(d, 45)
    for value, place in zip(after, places, strict=True):
        builder.store(value, place, align=8)
    return builder.bitcast(result, _WORDS)


def _drawn(log_odds: Lanes, words: Any) -> Any:
    """The rarer side is the one compared with a uniform draw, so that a small chance keeps its precision."""
    builder = log_odds.builder
    single = log_odds.value.type == _SINGLES
    z = log_odds if single else Lanes(builder, builder.fptrunc(log_odds.value, _SINGLES))
    power = abs(z) * -math.log2(math.e)
    power = power.where(power > -100.0, -100.0)
    rounded = power + _ROUNDER  # its low bits are now the exponent of the nearest power of two
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded.value, _WORDS), _WORDS(23)), _SINGLES)
    odds = polynomial(power - (rounded - _ROUNDER), _SERIES) * Lanes(builder, scale)
    uniform = Lanes(builder, builder.sitofp(builder.lshr(words, _WORDS(1)), _SINGLES))
    uniform = uniform.intrinsic("fmuladd", 2.0**-31, 2.0**-32)
    return builder.xor(uniform.intrinsic("fmuladd", odds, uniform) < odds, z > 0.0)


def _opened(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value) if isinstance(kind, numba.types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


@intrinsic
def _draw_group(context: Any, values: Any, first: Any, random: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, first, random = _opened(context, builder, signature, arguments)
        place = _vector_at(builder, values, first)
        log_odds = Lanes(builder, builder.load(place, align=4))
        on = _drawn(log_odds, _random_words(builder, random, first))
        builder.store(log_odds.indicator(on).value, place, 4)

    return numba.void(values, numba.int64, random), generate


@kernel
def draw_bernoulli(values: Any, random: Streams) -> None:
    """Replace log odds by draws of 0 and 1, in a flat array whose size is a multiple of `LANES`."""
    for first in range(0, values.size, LANES):
        _draw_group(values, first, random)


@intrinsic
def redraw(
    context: Any,
    x: Any,
    unit: Any,
    entries: Any,
    neighbours: Any,
    weights: Any,
    terms: Any,
    ratios: Any,
    random: Any,
) -> tuple[Any, Any]:
    """Draw one row of ``x``, (units, a multiple of `LANES`), of 0 and 1.

    With ``terms`` = (base, β, excess), its log odds are base + β pull, where pull = excess + Σ weight ×
    neighbour over the range ``entries``. ``ratios`` gain pull × the unit's change.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        opened = _opened(context, builder, signature, arguments)
        x, unit, entries, neighbours, weights, terms, ratios, random = opened
        base, beta, excess = (_spread(builder, term) for term in cgutils.unpack_tuple(builder, terms))
        n, total = ratios.nitems, cgutils.alloca_once(builder, base.value.type)

        def row(index: Any, first: Any) -> tuple[Any, Lanes]:
            place = _vector_at(builder, x, builder.add(builder.mul(index, n), first))
            return place, Lanes(builder, builder.sitofp(builder.load(place, align=2), base.value.type))

        with cgutils.for_range_slice(builder, INDEX(0), n, INDEX(LANES)) as (first, _):
            builder.store(excess.value, total)
            span = cgutils.unpack_tuple(builder, entries)
            with cgutils.for_range_slice(builder, *span, INDEX(1)) as (e, _):
                other, weight = (builder.load(builder.gep(a.data, [e])) for a in (neighbours, weights))
                state = row(builder.zext(other, INDEX), first)[1]
                so_far = Lanes(builder, builder.load(total))
                added = state.intrinsic("fmuladd", _spread(builder, weight), so_far)
                builder.store(added.value, total)
            pull, (place, before) = Lanes(builder, builder.load(total)), row(unit, first)
            on = _drawn(pull.intrinsic("fmuladd", beta, base), _random_words(builder, random, first))
            builder.store(builder.zext(on, place.type.pointee), place, align=2)
            change = builder.fpext((pull * (pull.indicator(on) - before)).value, ir.VectorType(DOUBLE, LANES))
            place = _vector_at(builder, ratios, first)
            builder.store(builder.fadd(builder.load(place, align=8), change), place, align=8)

    return numba.void(x, numba.int64, entries, neighbours, weights, terms, ratios, random), generate


def padded(x: Any) -> Any:
    """With zeros added along the last axis, up to a multiple of `LANES`."""
    wider = np.zeros((*x.shape[:-1], -(-x.shape[-1] // LANES) * LANES), x.dtype)
    wider[..., : x.shape[-1]] = x
    return wider
