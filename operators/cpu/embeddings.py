"""Summing rows that are looked up in a large table.

The time goes on waiting for memory, so each row is asked for well before its turn.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import PointerType, inline
from recaffe.operators.cpu.jit.target import LINE
from recaffe.operators.cpu.jit.vector import (
    I64,
    WIDE,
    Floats,
    Int32s,
    Simd,
    advance,
    instruction,
    load_wide,
    prefetch,
    splat_wide,
    store,
)
from recaffe.operators.cpu.launch import NUMBA, filled, launch, split_range, task_count
from recaffe.operators.sparse.segments import SegmentReduction
from recaffe.operators.spec import INT32, INT64, Array

_TYPES = ("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
_BLOCK = 4 * WIDE  # the columns whose sums stay in registers
_ROWS_AHEAD = 24
_CYCLES_PER_LINE = 16


class Lookups(NamedTuple):
    number: int
    indices: Int32s
    is_long: bool
    weights: Floats
    weight_step: int


class Segments(NamedTuple):
    number: int
    lengths: Int32s
    is_mean: bool


class _Table(NamedTuple):
    data: Floats
    height: int
    width: int


@instruction(PointerType("int64"))
def _as_longs(simd: Simd, pointer: Any) -> Any:
    return simd.builder.bitcast(pointer, I64.as_pointer())


@inline
def index_at(lookups: Lookups, at: int) -> int:
    """That of lookup `at`, or of the last. Of an int64 only the low half is read."""
    return lookups.indices[min(at, lookups.number - 1) << lookups.is_long]  # type: ignore[no-any-return]


@inline
def checked_start(first: int, stop: int, segments: Segments, lookups: Lookups, height: int) -> int:
    """The first lookup of segments `first` to `stop`, or -1 if their lengths or indices are wrong.

    Anything wrong sets the sign of `faults`, so the loops have no branches, and are vectorized.
    """
    start = end = faults = 0
    for segment in range(first):
        start += segments.lengths[segment]
    for segment in range(first, stop):
        end, faults = end + segments.lengths[segment], faults | segments.lengths[segment]
    end += start
    if min(faults, start) < 0 or end > lookups.number or (stop == segments.number and end < lookups.number):
        return -1
    indices, longs = lookups.indices, _as_longs(lookups.indices)
    if lookups.is_long:
        for at in range(start, end):
            faults |= longs[at] | height - 1 - longs[at]
    else:
        for at in range(start, end):
            faults |= indices[at] | height - 1 - indices[at]
    return -1 if faults < 0 else start


@inline
def _row(lookups: Lookups, at: int, table: _Table) -> Floats:
    return advance(table.data, index_at(lookups, at) * table.width)


@inline
def _sum_block(start: int, end: int, lookups: Lookups, table: _Table, factor: float, y: Floats) -> None:
    a = b = c = d = splat_wide(0.0)
    for at in range(start, end):
        row, later = _row(lookups, at, table), _row(lookups, at + _ROWS_AHEAD, table)
        for i in range(0, _BLOCK + 1, LINE):
            prefetch(later, min(i, _BLOCK - 1))
        weight = lookups.weights[at * lookups.weight_step]
        a, b = a + load_wide(row, 0) * weight, b + load_wide(row, WIDE) * weight
        c, d = c + load_wide(row, 2 * WIDE) * weight, d + load_wide(row, 3 * WIDE) * weight
    for k, sums in enumerate((a, b, c, d)):
        store(y, k * WIDE, sums * factor)


@inline
def _sum_vector(
    start: int, end: int, lookups: Lookups, table: _Table, factor: float, y: Floats, count: int
) -> None:
    sums = splat_wide(0.0)
    for at in range(start, end):
        later = _row(lookups, at + 2 * _ROWS_AHEAD, table)
        for i in range(0, WIDE + 1, LINE):
            prefetch(later, min(i, count - 1))
        sums += load_wide(_row(lookups, at, table), 0, count) * lookups.weights[at * lookups.weight_step]
    store(y, 0, sums * factor, count)


@inline
def _from_column(table: _Table, column: int) -> _Table:
    return _Table(advance(table.data, column), table.height, table.width)


@Microkernel
def _sum_segments(
    first: int, stop: int, segments: Segments, lookups: Lookups, table: _Table, y: Floats
) -> bool:
    """Segments `first` to `stop`. It declines an index outside the table, or lengths that do not add up."""
    start, width = checked_start(first, stop, segments, lookups, table.height), table.width
    if start < 0:
        return True
    for at in range(start, start + _ROWS_AHEAD):
        for i in range(0, min(width, _BLOCK), LINE):
            prefetch(_row(lookups, at, table), i)
    for segment in range(first, stop):
        end, sums = start + segments.lengths[segment], advance(y, segment * width)
        factor, rest = 1 / max(end - start, 1) if segments.is_mean else 1.0, width - width % _BLOCK
        for i in range(0, rest, _BLOCK):
            _sum_block(start, end, lookups, _from_column(table, i), factor, advance(sums, i))
        for i in range(rest, width, WIDE):
            left = min(width - i, WIDE)
            _sum_vector(start, end, lookups, _from_column(table, i), factor, advance(sums, i), left)
        start = end
    return False


def lookups_of(
    ctx: LoweringContext, given: Mapping[str, Buffer], is_mean: bool
) -> tuple[Segments, Lookups] | None:
    """From an operator's inputs by name, if a kernel can read them."""
    indices, lengths, weights = given["indices"], given["lengths"], given.get("weights")
    if not (
        indices.is_dense and lengths.is_dense and lengths.dtype == INT32 and indices.dtype in (INT32, INT64)
    ):
        return None
    return Segments(number=lengths.size, lengths=lengths, is_mean=is_mean), Lookups(
        number=indices.size,
        indices=indices,
        is_long=indices.dtype == INT64,
        weights=dense(ctx, weights) if weights else filled(ctx, 1, 1),
        weight_step=int(bool(weights)),
    )


def split_segments(
    ctx: LoweringContext, segments: Segments, lookups: Lookups, lines: int
) -> tuple[Array, Array]:
    """The first segment of each task and the one after its last, for rows of so many cache lines."""
    first, many = split_range(segments.number, task_count(ctx, lookups.number * lines * _CYCLES_PER_LINE))
    return first, first + many


@NUMBA.kernel(*_TYPES)
def sum_segments(op: SegmentReduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if not (found := lookups_of(ctx, op.named(ctx.inputs), op.kind == "Mean")):
        return None
    table, y = dense(ctx, ctx.inputs[0]), Buffer.new(ctx.outputs[0].shape)
    rows = _Table(data=table, height=table.shape[0], width=math.prod(table.shape[1:]))
    launch(ctx, _sum_segments(*split_segments(ctx, *found, -(-rows.width // LINE)), *found, rows, y))
    ctx.label = "prefetched rows"
    return [y]
