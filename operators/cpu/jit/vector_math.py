"""exp, log and their kin for float32 vectors, each to within a few units in the last place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from recaffe.operators.cpu.jit.target import FREE_MASKS, LANES
from recaffe.operators.cpu.jit.vector import DOUBLE, I32, Simd, instruction, like_first

# Minimax fits, from the constant term up. (expm1(r) - r) / r ** 2 for |r| <= ln(2) / 2, to 2e-8 of expm1:
_EXPM1 = (0.499999982, 0.166665436, 0.0416671998, 0.00836652146, 0.00138825279)
# and ln(erfc(a)) / a, to 4e-8 of erf. It goes on falling, so erfc vanishes as it should.
_LOG_ERFC = (
    *(-1.12837921, -0.636616422, -0.102814896, 0.019323052),
    *(-0.000207525833, -0.00125048316, 0.000380567158, -4.06503812e-05),
)
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7))  # (sin(r) - r) / r ** 3, in r ** 2
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is left in the low bits


class VectorMath:
    """Emits functions of LLVM vectors that have this many lanes."""

    def __init__(self, simd: Simd, lanes: int) -> None:
        self.simd, self.b, self.lanes = simd, simd.builder, lanes
        self._whole = ir.VectorType(I32, lanes)

    def exp(self, x: Any) -> Any:
        x = self.simd.at_most(self.simd.at_least(x, self._number(-104.0)), self._number(89.0))
        return self._exp_within_range(x)

    def expm1(self, x: Any) -> Any:
        is_large = self._compare(">", x, 17.0)  # where the 1 is lost in rounding
        return self.b.select(is_large, self.exp(x), self._expm1_unless_large(x))

    def tanh(self, x: Any) -> Any:
        less = self._expm1_unless_large(self.b.fmul(self.simd.builtin("fabs", x), self._number(-2.0)))
        return self.simd.builtin("copysign", self.b.fdiv(less, self.b.fadd(less, self._number(2.0))), x)

    def erf(self, x: Any) -> Any:
        return self.simd.builtin("copysign", self._expm1_unless_large(self._log_erfc(x)), x)

    def erfc(self, x: Any) -> Any:
        """Its error is small beside 1, but not beside its own value far out in the tail."""
        tail = self._exp_within_range(self.simd.at_least(self._log_erfc(x), self._number(-104.0)))
        return self.b.select(self._compare("<", x, 0.0), self.b.fsub(self._number(2.0), tail), tail)

    def log(self, x: Any) -> Any:
        """From x = 2 ** n * m, and a series for ln(m) in (m - 1) / (m + 1)."""
        b, whole, number = self.b, self._whole, self._number
        tiny = self._compare("<", x, 2.0**-100)  # a denormal number has no exponent to read
        bits = b.bitcast(b.select(tiny, b.fmul(x, number(2.0**64)), x), whole)
        n = b.ashr(b.sub(bits, whole(0x3F3504F3)), whole(23))  # the bits of sqrt(1/2), which centre m on 1
        m = b.bitcast(b.sub(bits, b.shl(n, whole(23))), x.type)
        t = b.fdiv(b.fsub(m, number(1.0)), b.fadd(m, number(1.0)))
        series = self._polynomial([2 / odd for odd in (1, 3, 5, 7, 9)], b.fmul(t, t))
        n = b.sitofp(b.select(tiny, b.sub(n, whole(64)), n), x.type)
        y = self.simd.fma(n, number(math.log(2)), b.fmul(series, t))
        for comparison, value in (("==", -math.inf), ("<", math.nan)):
            y = b.select(self._compare(comparison, x, 0.0), number(value), y)
        return b.select(self._compare("<", x, math.inf), y, x)

    def log1p(self, x: Any) -> Any:
        """The logarithm of the rounded sum, scaled by how much of x that holds."""
        b, total = self.b, self.b.fadd(x, self._number(1.0))
        y = b.fmul(self.log(total), b.fdiv(x, b.fsub(total, self._number(1.0))))
        return b.select(b.or_(self._compare("==", total, 1.0), self._compare("==", x, math.inf)), x, y)

    def power(self, x: Any, exponent: Any) -> Any:
        logarithm = self.b.fmul(self.log(x), exponent)  # the larger it is, the more its rounding counts
        return self._or_library("pow", self._exp_within_range(logarithm), logarithm, 12.0, x, exponent)

    def sin(self, x: Any) -> Any:
        return self._or_library("sin", self._sine(x, 0.0), x, 2.0**20, x)

    def cos(self, x: Any) -> Any:
        return self._or_library("cos", self._sine(x, 0.5), x, 2.0**20, x)

    def _sine(self, x: Any, shift: float) -> Any:
        """sin(x + shift * pi). The whole number of half turns is taken off in float64."""
        b, doubles = self.b, ir.VectorType(DOUBLE, self.lanes)
        wide = b.fpext(x, doubles)
        turns = self.simd.builtin("rint", self.simd.fma(wide, doubles(1 / math.pi), doubles(shift)))
        r = b.fptrunc(self.simd.fma(b.fsub(turns, doubles(shift)), doubles(-math.pi), wide), x.type)
        square = b.fmul(r, r)
        y = self.simd.fma(b.fmul(r, square), self._polynomial(_SINE, square), r)
        odd = b.bitcast(b.fadd(b.fptrunc(turns, x.type), self._number(_ROUNDER)), self._whole)
        return b.bitcast(b.xor(b.bitcast(y, self._whole), b.shl(odd, self._whole(31))), x.type)

    def _or_library(self, name: str, quick: Any, measure: Any, limit: float, *operands: Any) -> Any:
        """`quick` in the lanes where |measure| is below the limit, and the C library's value elsewhere."""
        b, is_hard = (
            self.b,
            self.b.fcmp_unordered(">=", self.simd.builtin("fabs", measure), self._number(limit)),
        )
        before = b.block
        with b.if_then(self.simd.any(is_hard), likely=False):
            exact, inside = b.select(is_hard, self.simd.builtin(name, *operands), quick), b.block
        y = b.phi(quick.type)
        y.add_incoming(quick, before)
        y.add_incoming(exact, inside)
        return y

    def _log_erfc(self, x: Any) -> Any:
        magnitude = self.simd.builtin("fabs", x)
        return self.b.fmul(magnitude, self._polynomial(_LOG_ERFC, magnitude))

    def _reduced(self, x: Any) -> tuple[Any, Any]:
        """n + _ROUNDER, and q, such that exp(x) = 2 ** n * (1 + q)."""
        fma, number = self.simd.fma, self._number
        shifted = fma(x, number(1 / math.log(2)), number(_ROUNDER))
        n, high = self.b.fsub(shifted, number(_ROUNDER)), 355 / 512  # a part of ln(2) that multiplies exactly
        r = fma(n, number(high - math.log(2)), fma(n, number(-high), x))
        return shifted, fma(self.b.fmul(r, r), self._polynomial(_EXPM1, r), r)

    def _power_of_two(self, exponent: Any, like: Any) -> Any:
        return self.b.bitcast(self.b.shl(self.b.add(exponent, self._whole(127)), self._whole(23)), like.type)

    def _exp_within_range(self, x: Any) -> Any:
        b, (shifted, q) = self.b, self._reduced(x)
        y, rounder = b.fadd(q, self._number(1.0)), self._number(_ROUNDER)
        if FREE_MASKS:
            name, every = "llvm.x86.avx512.mask.scalef.ps.512", ir.IntType(LANES)(-1)
            pairs = zip(self.simd.registers(y), self.simd.registers(b.fsub(shifted, rounder)))
            return self.simd.joined([self.simd.call(name, a.type, a, n, a, every, I32(4)) for a, n in pairs])
        count = b.sub(b.bitcast(shifted, self._whole), b.bitcast(rounder, self._whole))
        half = b.ashr(count, self._whole(1))  # in two steps, to reach both ends of float32's range
        return b.fmul(b.fmul(y, self._power_of_two(half, x)), self._power_of_two(b.sub(count, half), x))

    def _expm1_unless_large(self, x: Any) -> Any:
        shifted, q = self._reduced(self.simd.at_least(x, self._number(-20.0)))
        scale = self._power_of_two(self.b.bitcast(shifted, self._whole), x)
        return self.simd.fma(scale, q, self.b.fsub(scale, self._number(1.0)))

    def _polynomial(self, coefficients: Sequence[float], x: Any) -> Any:
        y = self._number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            y = self.simd.fma(y, x, self._number(coefficient))
        return y

    def _number(self, value: float) -> Any:
        return self.simd.splat(value, self.lanes)

    def _compare(self, comparison: str, x: Any, bound: float) -> Any:
        return self.b.fcmp_ordered(comparison, x, self._number(bound))


def _for_numba(name: str) -> Callable[..., Any]:
    return instruction(like_first)(lambda simd, x: getattr(VectorMath(simd, x.type.count), name)(x))


exp, log, log1p, tanh = map(_for_numba, ("exp", "log", "log1p", "tanh"))
