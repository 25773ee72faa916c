"""Summing rows of 8, 4 or 2-bit values that are looked up in a large table.

A vector's worth of bytes is a *chunk*. The values in the same bits of its bytes are summed as one vector,
and put back in order only when a segment is done.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from recaffe.operators.backend.buffer import ALIGNMENT, Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.embeddings import (
    Lookups,
    Segments,
    are_wrong,
    first_lookup,
    index_at,
    lookups_of,
    split_segments,
)
from recaffe.operators.cpu.int8.vector import I8, I16, Raw, as_bytes, cases, cast
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import CONVERTS_HALVES, FREE_MASKS, LANES
from recaffe.operators.cpu.jit.vector import FLOAT, I32, I64, Floats, Simd, advance, instruction, prefetch
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch
from recaffe.operators.registry import types_derived_from
from recaffe.operators.signature import by_name
from recaffe.operators.sparse.rowwise_quantized import CompressedReduction
from recaffe.operators.spec import FLOAT32

BITS = (8, 4, 2)
_SUMS = 16 if FREE_MASKS else 8  # the vectors that stay in registers
_CHUNK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)  # each has a loop of its own
_ROWS_AHEAD = 24


class _Table(NamedTuple):
    """Sizes are in bytes. A row's scale and offset are float32 if its values have 8 bits, or else float16."""

    data: Raw
    height: int
    size: int  # of a row's values
    pitch: int
    scales: Raw
    scale_pitch: int


def _least(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.icmp_signed("<", x, y), x, y)


def _float_at(simd: Simd, pointer: Any, index: int, is_half: bool) -> Any:
    b = simd.builder
    if not is_half:
        return b.load(simd.at(cast(simd, pointer, FLOAT), index), align=1)
    half = b.load(simd.at(cast(simd, pointer, I16), index), align=1)
    if CONVERTS_HALVES:
        return b.fpext(b.bitcast(half, ir.HalfType()), FLOAT)
    # Put its sign, exponent and fraction in float32's places, and correct the exponent's bias.
    bits = b.shl(b.sext(half, I32), I32(13))
    finite = b.fmul(b.bitcast(b.and_(bits, I32(0x8FFFE000)), FLOAT), FLOAT(2.0**112))
    is_finite = b.icmp_unsigned("!=", b.and_(half, I16(0x7C00)), I16(0x7C00))
    return b.select(is_finite, finite, b.bitcast(b.or_(bits, I32(0x7F800000)), FLOAT))


def _row(simd: Simd, lookups: Any, at: Any, table: Any) -> tuple[Any, Any]:
    """Where a lookup's values are, and where its scale is."""
    b = simd.builder
    index = b.sext(simd.read(lookups.indices, b.shl(at, lookups.is_long)), I64)
    return (
        simd.at(cast(simd, table.data, I8), b.mul(index, table.pitch)),
        simd.at(cast(simd, table.scales, I8), b.mul(index, table.scale_pitch)),
    )


def _levels(simd: Simd, chunk: Any, bits: int) -> list[Any]:
    b, whole = simd.builder, ir.VectorType(I32, LANES)
    values = b.zext(chunk, whole)
    planes = (b.and_(b.lshr(values, whole(shift)), whole(2**bits - 1)) for shift in range(0, 8, bits))
    return [b.sitofp(plane, ir.VectorType(FLOAT, LANES)) for plane in planes]


def _interleaved(simd: Simd, planes: list[Any]) -> Any:
    if len(planes) == 1:
        return planes[0]
    even, odd = _interleaved(simd, planes[::2]), _interleaved(simd, planes[1::2])
    count = even.type.count
    return simd.shuffle(even, odd, [lane // 2 + count * (lane % 2) for lane in range(2 * count)])


def _sum_chunks(
    simd: Simd, bits: int, starts: list[Any], count: Any, span: Any, lookups: Any, table: Any
) -> list[Any]:
    """The sums over the lookups in `span` of the chunks at `starts`, which have `count` bytes if not all."""
    b, zero = simd.builder, simd.splat(0.0)
    sums = [[simd.variable(zero) for _ in range(8 // bits)] for _ in starts]
    last_byte = b.add(starts[-1], b.sub(count or I64(LANES), I64(1)))
    with simd.loop(*span) as at:
        ahead = _least(b, b.add(at, I64(_ROWS_AHEAD)), b.sub(lookups.number, I64(1)))
        later, later_scale = _row(simd, lookups, ahead, table)
        for offset in (*starts[:: ALIGNMENT // LANES], last_byte):
            simd.prefetch(simd.at(later, offset))
        simd.prefetch(simd.at(later_scale, 7 if bits == 8 else 3))
        row, scales = _row(simd, lookups, at, table)
        weight = simd.read(lookups.weights, b.mul(at, lookups.weight_step))
        scale, offset = (simd.splat(b.fmul(_float_at(simd, scales, k, bits < 8), weight)) for k in (0, 1))
        for start, places in zip(starts, sums):
            for place, levels in zip(places, _levels(simd, simd.load(simd.at(row, start), count), bits)):
                b.store(b.fadd(b.load(place), simd.fma(levels, scale, offset)), place)
    return [_interleaved(simd, list(map(b.load, places))) for places in sums]


@functools.cache
def sums_microkernel(bits: int) -> Microkernel:
    per_byte = 8 // bits
    counts = [count for count in _CHUNK_COUNTS if count * per_byte <= _SUMS]
    block = counts[-1] * LANES

    @instruction("void")
    def sum_block(
        simd: Simd, start: Any, end: Any, lookups: Any, table: Any, first: Any, factor: Any, y: Any
    ) -> None:
        """A block of each row, from byte `first`. A chunk that would pass the row's end is moved back."""
        b, last, left = (
            simd.builder,
            simd.builder.sub(table.size, I64(LANES)),
            simd.builder.sub(table.size, first),
        )
        choice = I64(counts[-1])
        for count in reversed(counts[:-1]):
            choice = b.select(b.icmp_signed("<=", left, I64(count * LANES)), I64(count), choice)
        # Only a row that is shorter than a chunk takes a mask, which few processors have for bytes.
        for count in cases(simd, b.select(b.icmp_signed("<", last, I64(0)), I64(0), choice), [0, *counts]):
            starts = [_least(b, b.add(first, I64(k * LANES)), last) for k in range(count)] or [I64(0)]
            found = _sum_chunks(
                simd, bits, starts, None if count else table.size, (start, end), lookups, table
            )
            for at, sums in zip(starts, found):
                values = b.fmul(sums, simd.splat(b.fptrunc(factor, FLOAT), sums.type.count))
                columns = None if count else b.mul(table.size, I64(per_byte))
                simd.store(simd.at(y, b.mul(at, I64(per_byte))), values, columns)

    def sum_segments(
        first: int, stop: int, segments: Segments, lookups: Lookups, table: _Table, y: Floats
    ) -> bool:
        start = first_lookup(segments, first)
        for at in range(max(start, 0), start + _ROWS_AHEAD):
            index = index_at(lookups, at)
            prefetch(as_bytes(table.data), index * table.pitch)
            prefetch(as_bytes(table.scales), index * table.scale_pitch)
        for segment in range(first, stop):
            end, sums = start + segments.lengths[segment], advance(y, segment * table.size * per_byte)
            if are_wrong(lookups, start, end, table.height):
                return True
            factor = 1 / max(end - start, 1) if segments.is_mean else 1.0
            for byte in range(0, table.size, block):
                sum_block(start, end, lookups, table, byte, factor, sums)
            start = end
        return stop == segments.number and start != lookups.number

    return Microkernel(sum_segments, bits)


@NUMBA.kernel(*types_derived_from(CompressedReduction), any_type=True)
def sum_quantized_segments(op: CompressedReduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given = by_name(op.signature.inputs, ctx.inputs)
    x, scales = given["x"], given.get("scales")
    if not x.is_dense or any(each.dtype.kind == "f" and each.dtype != FLOAT32 for each in ctx.inputs):
        return None
    if not (found := lookups_of(ctx, given, op.is_mean)):
        return None
    pitch = math.prod(x.shape[1:])
    size = pitch if scales else pitch - op.stored.tail
    where = (dense(ctx, scales), op.stored.tail) if scales else (Pointer(x, size), pitch)
    y = Buffer.new(ctx.outputs[0].shape)
    tasks = split_segments(ctx, *found, -(-pitch // ALIGNMENT))
    launch(
        ctx, sums_microkernel(op.stored.bits)(*tasks, *found, _Table(x, x.shape[0], size, pitch, *where), y)
    )
    ctx.label = "prefetched rows"
    return [y]
