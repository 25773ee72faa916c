"""Summing rows of 8, 4 or 2-bit values that are looked up in a large table.

A vector's worth of bytes is a *chunk*. The values in the same bits of its bytes are summed as one vector,
and put back in order only when a segment is done.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from recaffe.operators.backend.buffer import ALIGNMENT, Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.embeddings import (
    Lookups,
    Segments,
    checked_start,
    index_at,
    lookups_of,
    split_segments,
)
from recaffe.operators.cpu.int8.vector import I8, I16, Raw, as_bytes, cases, cast
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import CONVERTS_HALVES, FREE_MASKS, LANES
from recaffe.operators.cpu.jit.vector import FLOAT, I32, I64, Floats, Simd, instruction, prefetch
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch
from recaffe.operators.registry import types_derived_from
from recaffe.operators.signature import by_name
from recaffe.operators.sparse.rowwise_quantized import CompressedReduction
from recaffe.operators.spec import FLOAT32
from recaffe.operators.symbolic import select

BITS = (8, 4, 2)
_SUMS = 16 if FREE_MASKS else 8  # the vectors that stay in registers
_ROWS_AHEAD = 48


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


def _scale_and_offset(simd: Simd, pointer: Any, weight: Any, is_half: bool) -> list[Any]:
    """Both times the weight, in every lane."""
    b, pair, whole = simd.builder, ir.VectorType(FLOAT, 2), ir.VectorType(I32, 2)
    if not is_half:
        floats = (b.load(simd.at(cast(simd, pointer, FLOAT), k), align=1) for k in (0, 1))
        return [b.fmul(simd.splat(value), simd.splat(weight)) for value in floats]
    halves = b.load(cast(simd, pointer, ir.VectorType(I16, 2)), align=1)
    if CONVERTS_HALVES:
        both = b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), 2)), pair)
    else:  # put the sign, exponent and fraction in float32's places, and correct the exponent's bias
        bits = b.shl(b.sext(halves, whole), whole(13))
        finite = b.fmul(b.bitcast(b.and_(bits, whole(0x8FFFE000)), pair), pair(2.0**112))
        is_finite = b.icmp_unsigned("!=", b.and_(halves, halves.type(0x7C00)), halves.type(0x7C00))
        both = b.select(is_finite, finite, b.bitcast(b.or_(bits, whole(0x7F800000)), pair))
    both = b.fmul(both, simd.splat(weight, 2))
    return [simd.shuffle(both, both, [k] * LANES) for k in (0, 1)]


def _row(simd: Simd, lookups: Any, at: Any, table: Any) -> tuple[Any, Any]:
    """Where a lookup's values are, and where its scale is."""
    b = simd.builder
    index = b.sext(simd.read(lookups.indices, b.shl(at, lookups.is_long)), I64)
    return (
        simd.at(cast(simd, table.data, I8), b.mul(index, table.pitch)),
        simd.at(cast(simd, table.scales, I8), b.mul(index, table.scale_pitch)),
    )


def _values(simd: Simd, chunk: Any, bits: int, scale: Any, offset: Any) -> Iterator[Any]:
    """A vector for each place within a byte."""
    b, whole, top = simd.builder, ir.VectorType(I32, LANES), 2**bits - 1
    words = b.zext(chunk, whole)
    for shift in range(0, 8, bits):
        if bits < 8 and FREE_MASKS:  # one instruction looks four bits up among the values that they may hold
            levels = scale.type([float(nibble >> shift % 4 & top) for nibble in range(16)])
            choices, nibbles = simd.fma(levels, scale, offset), b.lshr(words, whole(shift & 4))
            yield simd.call("llvm.x86.avx512.permvar.sf.512", scale.type, choices, nibbles)
        else:
            yield simd.fma(
                b.sitofp(b.and_(b.lshr(words, whole(shift)), whole(top)), scale.type), scale, offset
            )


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
            simd.prefetch(simd.at(later, offset), 2)
        simd.prefetch(simd.at(later_scale, 7 if bits == 8 else 3), 2)
        row, scales = _row(simd, lookups, at, table)
        weight = simd.read(lookups.weights, b.mul(at, lookups.weight_step))
        scaling = _scale_and_offset(simd, scales, weight, bits < 8)
        for start, places in zip(starts, sums):
            for place, values in zip(
                places, _values(simd, simd.load(simd.at(row, start), count), bits, *scaling)
            ):
                b.store(b.fadd(b.load(place), values), place)
    return [_interleaved(simd, list(map(b.load, places))) for places in sums]


def _sum_segments(
    simd: Simd, bits: int, chunks: int, span: Any, start: Any, segments: Any, lookups: Any, table: Any, y: Any
) -> None:
    """The segments in `span`, in blocks of so many chunks. What would pass a row's end is moved back.

    With no chunks, the row is shorter than one. Only that takes a mask, which few processors have for bytes.
    """
    b, block, per_byte = simd.builder, max(chunks, 1) * LANES, I64(8 // bits)
    count, columns = (None, None) if chunks else (table.size, b.mul(table.size, per_byte))
    last_chunk = _least(b, I64(block - LANES), b.sub(table.size, I64(LANES))) if chunks else I64(0)
    starts = [*map(I64, range(0, block - LANES, LANES)), last_chunk]
    last_block, position = b.sub(table.size, _least(b, table.size, I64(block))), simd.variable(start)
    with simd.loop(*span) as segment:
        start, length = b.load(position), b.sext(simd.read(segments.lengths, segment), I64)
        b.store(end := b.add(start, length), position)
        divides = b.icmp_signed(">", b.mul(length, segments.is_mean), I64(1))
        factor = b.fdiv(FLOAT(1), b.sitofp(b.select(divides, length, I64(1)), FLOAT))
        with simd.loop(I64(0), table.size, block) as first:
            first = _least(b, first, last_block)
            part = table._replace(data=simd.at(cast(simd, table.data, I8), first))
            for at, sums in zip(starts, _sum_chunks(simd, bits, starts, count, (start, end), lookups, part)):
                place = b.mul(b.add(b.add(b.mul(segment, table.size), first), at), per_byte)
                simd.store(simd.at(y, place), b.fmul(sums, simd.splat(factor, sums.type.count)), columns)


@functools.cache
def sums_microkernel(bits: int) -> Microkernel:
    @instruction("void")
    def sum_all(simd: Simd, chunks: Any, first: Any, stop: Any, *others: Any) -> None:
        for number in cases(simd, chunks, range(_SUMS * bits // 8 + 1)):
            _sum_segments(simd, bits, number, (first, stop), *others)

    def sum_segments(
        first: int, stop: int, segments: Segments, lookups: Lookups, table: _Table, chunks: int, y: Floats
    ) -> bool:
        start = checked_start(first, stop, segments, lookups, table.height)
        if start < 0:
            return True
        for at in range(start, start + _ROWS_AHEAD):
            prefetch(as_bytes(table.data), index_at(lookups, at) * table.pitch)
            prefetch(as_bytes(table.scales), index_at(lookups, at) * table.scale_pitch)
        sum_all(chunks, first, stop, start, segments, lookups, table, y)
        return False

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
    table, bits = _Table(x, x.shape[0], size, pitch, *where), op.stored.bits
    blocks = -(-size // (_SUMS * bits // 8 * LANES))
    chunks = select(size < LANES, 0, -(-size // (blocks * LANES)))
    tasks = split_segments(ctx, *found, -(-pitch // ALIGNMENT))
    launch(ctx, sums_microkernel(bits)(*tasks, *found, table, chunks, y))
    ctx.label = "prefetched rows"
    return [y]
