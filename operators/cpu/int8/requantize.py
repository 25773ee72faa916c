"""The end of every int8 layer: sums become bytes, and a residual is added to those.

A product's `Rescale` rounds twice: first to the factor's power of two, then to a whole number. A fused
multiply-add does the first rounding exactly, if it adds a float32 whose last bit is worth that power, and a
shift of the result's bits does the second. Any other rescale is worked out in float64, as the reference does.
ONNX's products have a float32 factor for each channel, and round once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.int8.vector import (
    I8,
    STEP,
    Raw,
    cases,
    cast,
    extreme,
    get_bytes,
    of,
    put_bytes,
    rolled_loop,
    saturated,
    spread,
)
from recaffe.operators.cpu.jit.compiler import Invocation
from recaffe.operators.cpu.jit.target import HAS_FMA
from recaffe.operators.cpu.jit.vector import (
    DOUBLE,
    FLOAT,
    I32,
    I64,
    Doubles,
    Floats,
    Int32s,
    Ints,
    Simd,
    instruction,
)
from recaffe.operators.cpu.launch import Pointer, row_offsets
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.mobile.int8 import Weighted
from recaffe.operators.onnx.quantization import EvenRescale
from recaffe.operators.quantized import Rescale, quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import FLOAT32, FLOAT64, INT32, Array, DType

# What a layer's kernel can take in after it.
AFTER = ("|".join(types_derived_from(Weighted)), "Int8Relu")
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves no room for a fraction
# The ways in which `store_rows` can rescale. The last leaves the sums as they are.
_EXACT, _FUSED, _BY_SIGN, _BY_CHANNEL, _NONE = range(5)


class Rounding(NamedTuple):
    """A `Rescale` as (the bits of sum * factor + addend >> shift) - base, unless the shift is 0."""

    least: int
    factor: float = 0.0
    addend: float = 0.0
    negative_addend: float = 0.0
    shift: int = 0
    base: int = 0

    @classmethod
    def of(cls, rescale: Rescale) -> "Rounding":
        least, shift = int(rescale.least), -math.frexp(rescale.factor)[1]
        unit, power = 2.0**-shift, 2.0 ** (23 - shift)  # the outputs lie between that power and the next
        addend, negative = (power + offset - unit / 2 for offset in rescale[1:3])
        if not (HAS_FMA and shift > 0 and power >= 256 and addend % unit == negative % unit == 0):
            return cls(least)
        if least >= math.floor(rescale.offset):  # negative sums are cut off, whichever way they round
            negative = addend
        return cls(
            least, rescale.factor, addend, negative, shift, int(np.float32(power).view(INT32)) >> shift
        )


class Addition(NamedTuple):
    """A `Weighted` sum, as (a * weight + b * other_weight + offset) / 2**(shift + 1) + zero."""

    weight: int = 0
    other_weight: int = 0
    offset: int = 0
    shift: int = 0
    zero: int = 0
    least: int = 0

    @classmethod
    def of(cls, op: Weighted, a: DType, b: DType) -> "Addition | None":
        """None if the output's scale is so small that nothing is left to round."""
        (weight, other), rescale = op.weights(a, b)
        offset = -weight * quantization(a).zero_point - other * quantization(b).zero_point
        shift, zero = -math.frexp(rescale.factor)[1], quantization(op.output_type()).zero_point
        return cls(weight, other, offset, min(shift, 31), zero, int(rescale.least)) if shift >= 0 else None


class Output(NamedTuple):
    """Row i of y starts at `data[rows[i]]`, unless that is negative. The residual is laid out alike."""

    data: Raw
    rows: Ints
    rescale: Doubles
    # Tables of 32-bit fields. As arguments, they would take up registers throughout the layer's own loops.
    rounding: Int32s
    addition: Int32s
    factors: Floats
    method: int
    residual: Raw
    residual_end: int  # how much of it can be read


@dataclass(frozen=True)
class Epilogue:
    """Where sums go, and what happens to them on the way."""

    y: Buffer
    rescale: Rescale | EvenRescale | None  # without one, y takes the sums
    addition: Addition = field(default_factory=Addition)
    residual: Buffer | None = None
    tail: Loop | None = None  # which each task runs over its own sums

    @classmethod
    def of(cls, ctx: LoweringContext, op: Any, rescale: Rescale | EvenRescale) -> "Epilogue | None":
        """With the parts that were fused after the operator. None if their scales are too extreme."""
        y = Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
        added = next((part for part in ctx.after if part.others), None)
        addition = Addition.of(added.op, op.output_type(), added.others[0].dtype) if added else Addition()
        if addition is None:
            return None
        if ctx.after and ctx.after[-1] is not added:  # a Relu
            zero = quantization(y.dtype).zero_point
            addition = addition._replace(least=zero)
            rescale = rescale if added else rescale._replace(least=zero)
        return cls(y, rescale, addition, added.others[0] if added else None)

    def params(self, ctx: LoweringContext, row: Any, column: Any = 0, rows: Buffer | None = None) -> Output:
        """For tasks that start at this row and column. `rows` says where those are, if not in y's order."""
        y, residual, rescale = self.y, self.residual, self.rescale
        method, rounding, exact, factors = _NONE, Rounding(0), y, y  # what is not used points at other memory
        if isinstance(rescale, Rescale):
            rounding, exact = Rounding.of(rescale), ctx.compiler.table(np.array, rescale, FLOAT64)
            by_sign = rounding.addend != rounding.negative_addend
            method = _EXACT if not rounding.shift else _BY_SIGN if by_sign else _FUSED
        elif rescale:
            base = int(np.float32(ROUNDER).view(INT32)) - rescale.zero
            method, rounding = _BY_CHANNEL, Rounding(int(rescale.least), base=base)
            factors = Buffer.holding(np.resize(rescale.factors.astype(FLOAT32), int(y.shape[-1]) + STEP))
        return Output(
            data=Pointer(y, column),
            rows=Pointer(rows or row_offsets(ctx, y), row),
            rescale=exact,
            rounding=ctx.compiler.table(_words, rounding),
            addition=ctx.compiler.table(_words, self.addition),
            factors=Pointer(factors, column),
            method=method,
            residual=Pointer(residual, y.offset + column) if residual else y,
            residual_end=residual.size - y.offset - column if residual else 0,
        )

    def finish(self, ctx: LoweringContext, tasks: Sequence[Any]) -> list[Invocation]:
        return [self.tail.call(ctx, tasks)] if self.tail else []


def _words(record: Rounding | Addition) -> Array:
    return np.array([np.float32(n).view(INT32) if isinstance(n, float) else n for n in record], INT32)


def _read(simd: Simd, record: Any, table: Any) -> Any:
    kinds = (FLOAT if kind is float else I32 for kind in get_type_hints(record).values())
    return record(*(simd.read(cast(simd, table, kind), k) for k, kind in enumerate(kinds)))


def _by_sign(simd: Simd, sums: Any, negative: Any, otherwise: Any) -> Any:
    b = simd.builder
    return b.select(
        b.icmp_signed("<", sums, sums.type(0)), simd.splat(negative, STEP), simd.splat(otherwise, STEP)
    )


def _rounded(simd: Simd, sums: Any, rule: Rounding, by_sign: bool) -> Any:
    b = simd.builder
    addend = (
        _by_sign(simd, sums, rule.negative_addend, rule.addend) if by_sign else simd.splat(rule.addend, STEP)
    )
    total = simd.fma(b.sitofp(sums, of(FLOAT, sums)), simd.splat(rule.factor, STEP), addend)
    bits = b.ashr(b.bitcast(total, sums.type), spread(simd, rule.shift, sums))
    return b.sub(bits, spread(simd, rule.base, sums))


def _rescaled(simd: Simd, sums: Any, table: Any) -> Any:
    b, (factor, offset, negative_offset) = simd.builder, (simd.read(table, k) for k in range(3))
    exact = b.sitofp(sums, of(DOUBLE, sums))
    total = simd.fma(exact, simd.splat(factor, STEP), _by_sign(simd, sums, negative_offset, offset))
    return b.fptosi(simd.at_most(simd.at_least(total, total.type(0.0)), total.type(255.0)), sums.type)


def _by_channel(simd: Simd, sums: Any, factors: Any, rule: Rounding) -> Any:
    b = simd.builder
    real = b.fmul(b.sitofp(sums, of(FLOAT, sums)), factors)
    rounded = b.fadd(simd.at_least(real, real.type(-256.0)), real.type(ROUNDER))  # or more, if it is huge
    return b.sub(b.bitcast(rounded, sums.type), spread(simd, rule.base, sums))


def emit_addition(simd: Simd, first: Any, second: Any, rule: Any) -> Any:
    """From two vectors of int32 to bytes. Halves go away from zero."""
    b = simd.builder
    weight, other_weight, offset, shift, zero = (spread(simd, number, first) for number in rule[:-1])
    sums = b.add(b.add(b.mul(first, weight), offset), b.mul(second, other_weight))
    halves = b.ashr(b.add(sums, b.ashr(sums, sums.type(31))), shift)
    middle = b.add(b.add(zero, zero), zero.type(1))
    return saturated(simd, b.ashr(b.add(halves, middle), sums.type(1)), rule.least)


def _with_residual(simd: Simd, values: Any, least: Any, rule: Addition, out: Output, at: Any) -> Any:
    b, own = simd.builder, extreme(simd, "smax", values, spread(simd, least, values))
    other = get_bytes(simd, simd.at(cast(simd, out.residual, I8), at), b.sub(out.residual_end, at), STEP)
    return emit_addition(simd, extreme(simd, "smin", own, own.type(255)), b.zext(other, of(I32, other)), rule)


@instruction("void")
def store_rows(
    simd: Simd, sums: Any, pitch: Any, rows: Any, count: Any, out: Output, first: Any, column: Any
) -> None:
    """Finish `rows` rows of `count` sums, which belong at row `first` and this column of the output."""
    b = simd.builder
    adds = b.zext(b.icmp_signed(">", out.residual_end, I64(0)), I64)
    for case in cases(simd, b.add(b.shl(out.method, I64(1)), adds), range(2 * _NONE + 1)):
        method, has_residual = divmod(case, 2)
        rule, addition = _read(simd, Rounding, out.rounding), _read(simd, Addition, out.addition)
        with rolled_loop(simd, count, STEP) as c, rolled_loop(simd, rows) as row:
            start = simd.read(out.rows, b.add(first, row))
            with b.if_then(b.icmp_signed(">=", start, I64(0)), likely=True):
                at, left = b.add(start, b.add(column, c)), b.sub(count, c)
                values = simd.load(simd.at(sums, b.add(b.mul(row, pitch), c)), None, STEP)
                if method == _NONE:
                    simd.store(simd.at(out.data, at), values, left)
                    continue
                if method == _BY_CHANNEL:
                    factors = simd.load(simd.at(out.factors, b.add(column, c)), None, STEP)
                    values = _by_channel(simd, values, factors, rule)
                elif method == _EXACT:
                    values = _rescaled(simd, values, out.rescale)
                else:
                    values = _rounded(simd, values, rule, method == _BY_SIGN)
                if has_residual:
                    values = _with_residual(simd, values, rule.least, addition, out, at)
                else:
                    values = saturated(simd, values, rule.least)
                put_bytes(simd, simd.at(cast(simd, out.data, I8), at), values, left)
