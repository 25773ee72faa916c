"""exp, log and their kin for vectors, to about float32's precision."""

import math
from typing import Any

from llvmlite import ir

from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import (
    I32,
    Simd,
    Vector,
    instruction,
    like_first,
    magnitude,
    where_positive,
)


@instruction(like_first)
def exp(simd: Simd, x: Any) -> Any:
    """e ** x as 2 ** n * e ** r, where |r| <= ln(2) / 2 is small enough for a short series."""
    b, whole = simd.builder, ir.VectorType(I32, x.type.count)

    def number(value: float) -> Any:
        return simd.splat(value, x.type.count)

    x = b.fneg(simd.at_least(b.fneg(simd.at_least(x, number(-104.0))), number(-89.0)))
    magic = number(1.5 * 2**23)  # adding it rounds to a whole number, which is left in the low bits
    shifted = simd.fma(x, number(1 / math.log(2)), magic)
    n, count = b.fsub(shifted, magic), b.sub(b.bitcast(shifted, whole), b.bitcast(magic, whole))
    high = 355 / 512  # ln(2) in two parts, the first of which multiplies exactly
    r = simd.fma(n, number(high - math.log(2)), simd.fma(n, number(-high), x))
    y = number(1 / math.factorial(7))
    for power in reversed(range(7)):
        y = simd.fma(y, r, number(1 / math.factorial(power)))
    half = b.ashr(count, whole(1))
    for part in (half, b.sub(count, half)):  # in two steps, to reach both ends of float32's range
        y = b.fmul(y, b.bitcast(b.shl(b.add(part, whole(127)), whole(23)), x.type))
    return y


@instruction(like_first)
def log(simd: Simd, x: Any) -> Any:
    """ln(x) from x = 2 ** n * m, and a series for ln(m) in (m - 1) / (m + 1)."""
    b, whole = simd.builder, ir.VectorType(I32, x.type.count)

    def number(value: float) -> Any:
        return simd.splat(value, x.type.count)

    tiny = b.fcmp_ordered("<", x, number(2.0**-100))  # a denormal number has no exponent to read
    bits = b.bitcast(b.select(tiny, b.fmul(x, number(2.0**64)), x), whole)
    n = b.ashr(b.sub(bits, whole(0x3F3504F3)), whole(23))  # the bits of sqrt(1/2), which centre m on 1
    m = b.bitcast(b.sub(bits, b.shl(n, whole(23))), x.type)
    t, series = b.fdiv(b.fsub(m, number(1.0)), b.fadd(m, number(1.0))), number(2 / 9)
    for odd in (7, 5, 3, 1):
        series = simd.fma(series, b.fmul(t, t), number(2 / odd))
    n = b.sitofp(b.select(tiny, b.sub(n, whole(64)), n), x.type)
    y = simd.fma(n, number(math.log(2)), b.fmul(series, t))
    for comparison, bound, value in (("==", 0.0, -math.inf), ("<", 0.0, math.nan)):
        y = b.select(b.fcmp_ordered(comparison, x, number(bound)), number(value), y)
    return b.select(b.fcmp_ordered("<", x, number(math.inf)), y, x)


@inline
def tanh(x: Vector) -> Vector:
    square = x * x  # near 0 the formula with exp would cancel, so a series takes over
    series = x + x * square * (square * (square * (square * (62 / 2835) - 17 / 315) + 2 / 15) - 1 / 3)
    return where_positive(square - 0.0625, 1 - 2 / (exp(x + x) + 1), series)


@inline
def expm1(x: Vector) -> Vector:
    """exp(x) - 1 for x <= 0, without the cancellation."""
    half = tanh(x * 0.5)
    return 2 * half / (1 - half)


@inline
def erfc(x: Vector) -> Vector:
    """1 - erf(x) to within 2e-7, by Abramowitz and Stegun's formula 7.1.26."""
    t = 1 / (1 + 0.3275911 * magnitude(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * exp(0 - x * x)
    return where_positive(x, tail, 2 - tail)
