"""Summing rows that are looked up in a large table.

The time goes on waiting for memory, so each row is asked for well before its turn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import ALIGNMENT, Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    Int32s,
    advance,
    load_wide,
    prefetch,
    splat_wide,
    store,
)
from recaffe.operators.cpu.launch import NUMBA, filled, launch, split_range, task_count
from recaffe.operators.sparse.segments import SegmentReduction
from recaffe.operators.spec import FLOAT32, INT32, INT64

_TYPES = ("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
_LINE = ALIGNMENT // FLOAT32.itemsize
_BLOCK = 4 * WIDE  # the columns whose sums stay in registers
_ROWS_AHEAD = 24
_CYCLES_PER_LINE = 16


class _Lookups(NamedTuple):
    number: int
    indices: Int32s
    is_long: bool
    weights: Floats
    weight_step: int


class _Segments(NamedTuple):
    number: int
    lengths: Int32s
    is_mean: bool


class _Table(NamedTuple):
    data: Floats
    height: int
    width: int


@inline
def _row(lookups: _Lookups, at: int, table: _Table) -> Floats:
    """That of lookup `at`, or of the last. A prefetch never faults, so its index can wait for its check."""
    index = lookups.indices[min(at, lookups.number - 1) << lookups.is_long]  # an int64 is read in halves
    return advance(table.data, index * table.width)


@inline
def _sum_block(start: int, end: int, lookups: _Lookups, table: _Table, factor: float, y: Floats) -> None:
    a = b = c = d = splat_wide(0.0)
    for at in range(start, end):
        row, later = _row(lookups, at, table), _row(lookups, at + _ROWS_AHEAD, table)
        for i in range(0, _BLOCK + 1, _LINE):
            prefetch(later, min(i, _BLOCK - 1))
        weight = lookups.weights[at * lookups.weight_step]
        a, b = a + load_wide(row, 0) * weight, b + load_wide(row, WIDE) * weight
        c, d = c + load_wide(row, 2 * WIDE) * weight, d + load_wide(row, 3 * WIDE) * weight
    for k, sums in enumerate((a, b, c, d)):
        store(y, k * WIDE, sums * factor)


@inline
def _sum_vector(
    start: int, end: int, lookups: _Lookups, table: _Table, factor: float, y: Floats, count: int
) -> None:
    sums = splat_wide(0.0)
    for at in range(start, end):
        later = _row(lookups, at + 2 * _ROWS_AHEAD, table)
        for i in range(0, WIDE + 1, _LINE):
            prefetch(later, min(i, count - 1))
        sums += load_wide(_row(lookups, at, table), 0, count) * lookups.weights[at * lookups.weight_step]
    store(y, 0, sums * factor, count)


@inline
def _from_column(table: _Table, column: int) -> _Table:
    return _Table(advance(table.data, column), table.height, table.width)


@Microkernel
def _sum_segments(
    first: int, stop: int, segments: _Segments, lookups: _Lookups, table: _Table, y: Floats
) -> bool:
    """Segments `first` to `stop`. It declines an index outside the table, or lengths that do not add up."""
    count, indices, is_long, lengths = lookups.number, lookups.indices, lookups.is_long, segments.lengths
    start, width = 0, table.width
    for segment in range(first):
        start += lengths[segment]
    for at in range(max(start, 0), start + _ROWS_AHEAD):
        for i in range(0, min(width, _BLOCK), _LINE):
            prefetch(_row(lookups, at, table), i)
    for segment in range(first, stop):
        end, sums = start + lengths[segment], advance(y, segment * width)
        if not 0 <= start <= end <= count:
            return True
        for at in range(start, end):
            if not 0 <= indices[at << is_long] < table.height or (is_long and indices[2 * at + 1]):
                return True
        factor, rest = 1 / max(end - start, 1) if segments.is_mean else 1.0, width - width % _BLOCK
        for i in range(0, rest, _BLOCK):
            _sum_block(start, end, lookups, _from_column(table, i), factor, advance(sums, i))
        for i in range(rest, width, WIDE):
            left = min(width - i, WIDE)
            _sum_vector(start, end, lookups, _from_column(table, i), factor, advance(sums, i), left)
        start = end
    return stop == segments.number and start != count


@NUMBA.kernel(*_TYPES)
def sum_segments(op: SegmentReduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    *floats, indices, lengths = ctx.inputs
    if not (
        indices.is_dense and lengths.is_dense and lengths.dtype == INT32 and indices.dtype in (INT32, INT64)
    ):
        return None
    table, *weights = (dense(ctx, x) for x in floats)
    lookups = _Lookups(
        number=indices.size,
        indices=indices,
        is_long=indices.dtype == INT64,
        weights=weights[0] if weights else filled(ctx, 1, 1),
        weight_step=len(weights),
    )
    segments = _Segments(number=lengths.size, lengths=lengths, is_mean=op.kind == "Mean")
    rows = _Table(data=table, height=table.shape[0], width=math.prod(table.shape[1:]))
    y = Buffer.new(ctx.outputs[0].shape)
    lines = indices.size * -(-y.size // (lengths.size * _LINE))
    first, many = split_range(lengths.size, task_count(ctx, lines * _CYCLES_PER_LINE))
    launch(ctx, _sum_segments(first, first + many, segments, lookups, rows, y))
    ctx.label = "prefetched rows"
    return [y]
