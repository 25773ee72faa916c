"""The end of every int8 layer: sums become bytes, and a residual is added to those, all in integers."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.int8.vector import I8, STEP, Raw, cast, extreme, of, put_bytes, saturated, spread
from recaffe.operators.cpu.jit.vector import I32, I64, Ints, Simd, instruction
from recaffe.operators.cpu.launch import Pointer, row_offsets
from recaffe.operators.mobile.int8 import Weighted
from recaffe.operators.quantized import Rescale, quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import INT64, DType

# What a layer's kernel can take in after it.
AFTER = ("|".join(types_derived_from(Weighted)), "Int8Relu")
# With a factor of a half or more, any sum beyond this saturates.
_SATURATING = 1 << 10


class FixedPoint(NamedTuple):
    """A `Rescale` as ((sum << lift) * multiplier + offset) >> 32 >> shift, which gives the same bits."""

    lift: int
    multiplier: int
    offset: int
    negative_offset: int
    shift: int
    least: int

    @classmethod
    def of(cls, rescale: Rescale) -> "FixedPoint | None":
        """None if the factor is too small. Being a float32, it fits the multiplier exactly."""
        factor = min(rescale.factor, _SATURATING)
        exponent = math.frexp(factor)[1]
        lift, bits = max(exponent + 1, 0), max(24 - exponent, 32)
        if bits > 54:  # an offset has 8 bits before the point
            return None
        offset, negative = (math.floor(Fraction(each) * 2**bits) for each in rescale[1:3])
        if rescale.least >= math.floor(rescale.offset):  # negative sums are cut off, whichever way they round
            negative = offset
        return cls(lift, int(factor * 2 ** (bits - lift)), offset, negative, bits - 32, int(rescale.least))


class Addition(NamedTuple):
    """A `Weighted` sum, as (a * weight + b * other_weight + offset) / 2**(shift + 1) + zero."""

    weight: int
    other_weight: int
    offset: int
    shift: int
    zero: int
    least: int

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
    # A vector of the rescale's. If LLVM knew its lanes to be equal, it would multiply all their 64 bits.
    multipliers: Ints
    rescale: Ints  # a FixedPoint
    addition: Ints
    residual: Raw
    residual_end: int  # how much of it can be read
    is_plain: bool  # there is no residual, no lift, and one offset


@dataclass(frozen=True)
class Epilogue:
    """Where sums go, and what happens to them on the way."""

    y: Buffer
    rescale: FixedPoint
    addition: Addition | None = None
    residual: Buffer | None = None

    @classmethod
    def of(cls, ctx: LoweringContext, op: Any, rescale: Rescale) -> "Epilogue | None":
        """With the parts that were fused after the operator. None if their scales are too extreme."""
        y, fixed = Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype), FixedPoint.of(rescale)
        added = next((part for part in ctx.after if part.others), None)
        addition = added and Addition.of(added.op, op.output_type(), added.others[0].dtype)
        if fixed is None or (added and not addition):
            return None
        if ctx.after and ctx.after[-1] is not added:  # a Relu
            zero = quantization(y.dtype).zero_point
            if addition:
                addition = addition._replace(least=zero)
            else:
                fixed = fixed._replace(least=zero, negative_offset=fixed.offset)
        return cls(y, fixed, addition, added.others[0] if added else None)

    def params(self, ctx: LoweringContext, row: Any, column: Any = 0, rows: Buffer | None = None) -> Output:
        """For tasks that start at this row and column. `rows` says where those are, if not in y's order."""
        rescale, y, residual = self.rescale, self.y, self.residual or self.y
        return Output(
            data=Pointer(y, column),
            rows=Pointer(rows or row_offsets(ctx, y), row),
            multipliers=ctx.compiler.table(np.full, STEP, rescale.multiplier, INT64),
            rescale=ctx.compiler.table(np.array, rescale, INT64),
            addition=ctx.compiler.table(np.array, self.addition or rescale, INT64),
            residual=Pointer(residual, column + (y.offset if self.residual else 0)),
            residual_end=residual.size - y.offset - column if self.residual else 0,
            is_plain=not (self.residual or rescale.lift or rescale.offset != rescale.negative_offset),
        )


def _read(simd: Simd, record: Any, table: Any) -> Any:
    return record(*(simd.read(table, k) for k in range(len(record._fields))))


def _rescaled(simd: Simd, sums: Any, rule: Any, is_plain: bool) -> Any:
    """Even and odd lanes are multiplied apart, as each product takes two."""
    b, pairs = simd.builder, ir.VectorType(I64, STEP // 2)

    def high_words(side: int) -> Any:
        own = b.bitcast(simd.shuffle(sums, sums, [lane // 2 * 2 + side for lane in range(STEP)]), pairs)
        factors = own, rule.multiplier
        product = b.mul(*(b.ashr(b.shl(factor, pairs(32)), pairs(32)) for factor in factors))
        offset = spread(simd, rule.offset, own)
        if not is_plain:
            negative = b.icmp_signed("<", product, pairs(0))
            offset = b.select(negative, spread(simd, rule.negative_offset, own), offset)
        return b.bitcast(b.add(product, offset), sums.type)

    words = simd.shuffle(high_words(0), high_words(1), [lane | 1 | lane % 2 * STEP for lane in range(STEP)])
    return b.ashr(words, spread(simd, rule.shift, words))


def _lifted(simd: Simd, sums: Any, lift: Any) -> Any:
    b, place = simd.builder, simd.variable(sums)
    with b.if_then(b.icmp_signed(">", lift, I64(0)), likely=False):
        within = extreme(simd, "smin", sums, sums.type(_SATURATING))
        within = extreme(simd, "smax", within, sums.type(-_SATURATING))
        b.store(b.shl(within, spread(simd, lift, sums)), place)
    return b.load(place)


def emit_addition(simd: Simd, first: Any, second: Any, rule: Any) -> Any:
    """From two vectors of int32 to bytes. Halves go away from zero."""
    b = simd.builder
    weight, other_weight, offset, shift, zero = (spread(simd, number, first) for number in rule[:-1])
    sums = b.add(b.add(b.mul(first, weight), offset), b.mul(second, other_weight))
    halves = b.ashr(b.add(sums, b.ashr(sums, sums.type(31))), shift)
    middle = b.add(b.add(zero, zero), zero.type(1))
    return saturated(simd, b.ashr(b.add(halves, middle), sums.type(1)), rule.least)


@instruction("void")
def store_rows(
    simd: Simd, sums: Any, pitch: Any, rows: Any, count: Any, out: Output, first: Any, column: Any
) -> None:
    """Finish `rows` rows of `count` sums, which belong at row `first` and this column of the output."""
    b, addition = simd.builder, _read(simd, Addition, out.addition)
    rescale = _read(simd, FixedPoint, out.rescale)._replace(
        multiplier=simd.load(out.multipliers, None, STEP // 2)
    )
    y, residual = (cast(simd, pointer, I8) for pointer in (out.data, out.residual))

    def plain(values: Any, at: Any, left: Any) -> None:
        result = saturated(simd, _rescaled(simd, values, rescale, True), rescale.least)
        put_bytes(simd, simd.at(y, at), result, left)

    def general(values: Any, at: Any, left: Any) -> None:
        own = _rescaled(simd, _lifted(simd, values, rescale.lift), rescale, False)
        result = simd.variable(saturated(simd, own, rescale.least))
        with b.if_then(b.icmp_signed(">", out.residual_end, I64(0))):
            own = extreme(simd, "smax", own, spread(simd, rescale.least, own))
            other = simd.load(simd.at(residual, at), b.sub(out.residual_end, at), STEP)
            terms = extreme(simd, "smin", own, own.type(255)), b.zext(other, of(I32, other))
            b.store(emit_addition(simd, *terms, addition), result)
        put_bytes(simd, simd.at(y, at), b.load(result), left)

    with b.if_else(b.icmp_signed("!=", out.is_plain, I64(0))) as branches:
        for branch, finish in zip(branches, (plain, general)):
            with branch, simd.loop(I64(0), count, STEP) as c, simd.loop(I64(0), rows) as row:
                start = simd.read(out.rows, b.add(first, row))
                with b.if_then(b.icmp_signed(">=", start, I64(0)), likely=True):
                    values = simd.load(simd.at(sums, b.add(b.mul(row, pitch), c)), None, STEP)
                    finish(values, b.add(start, b.add(column, c)), b.sub(count, c))
