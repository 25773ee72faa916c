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
_ROWS_AHEAD = 64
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


@Microkernel
def _sum_segments(
    first: int, stop: int, segments: _Segments, lookups: _Lookups, table: _Table, y: Floats
) -> bool:
    """Segments `first` to `stop`. It declines an index outside the table, or lengths that do not add up."""
    (count, indices, is_long, weights, weight_step), lengths, width = lookups, segments.lengths, table.width
    start, step = 0, 1 + is_long  # an int64 index is read in halves
    for segment in range(first):
        start += lengths[segment]
    for segment in range(first, stop):
        end = start + lengths[segment]
        if not 0 <= start <= end <= count:
            return True
        for at in range(start, end):
            if not 0 <= indices[at * step] < table.height or (is_long and indices[2 * at + 1]):
                return True
        factor = 1 / max(end - start, 1) if segments.is_mean else 1.0
        for column in range(0, width, WIDE):
            part, left, sums = advance(table.data, column), min(width - column, WIDE), splat_wide(0.0)
            for at in range(start, end):
                # A prefetch never faults, so this index can wait for its check.
                later = indices[min(at + _ROWS_AHEAD, count - 1) * step] * width
                for i in range(0, WIDE + 1, _LINE):
                    prefetch(part, later + min(i, left - 1))
                sums += load_wide(part, indices[at * step] * width, left) * weights[at * weight_step]
            store(y, segment * width + column, sums * factor, left)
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
