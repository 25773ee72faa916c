"""Summing rows that are looked up in a large table.

The time goes on waiting for memory, so each row is asked for well before its turn.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
from recaffe.operators.cpu.launch import NUMBA, UNPLANNED, filled, launch, split_range, task_count
from recaffe.operators.registry import operator_type
from recaffe.operators.sparse.segments import SegmentReduction
from recaffe.operators.spec import FLOAT32, INT32, INT64, Array, Spec

_TYPES = ("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
_ONE = np.ones(1, FLOAT32)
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


def _arguments(
    op: SegmentReduction, inputs: Sequence[Any], one: Any
) -> tuple[_Segments, _Lookups, _Table] | None:
    """The microkernel's records, from dense buffers or arrays. `one` holds a weight of 1."""
    table, *weights, indices, lengths = inputs
    if lengths.dtype != INT32 or indices.dtype not in (INT32, INT64):
        return None
    return (
        _Segments(number=lengths.size, lengths=lengths, is_mean=op.kind == "Mean"),
        _Lookups(
            number=indices.size,
            indices=indices,
            is_long=indices.dtype == INT64,
            weights=weights[0] if weights else one,
            weight_step=len(weights),
        ),
        _Table(data=table, height=table.shape[0], width=table.size // table.shape[0]),
    )


@NUMBA.kernel(*_TYPES)
def sum_segments(op: SegmentReduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    *floats, indices, lengths = ctx.inputs
    if not (indices.is_dense and lengths.is_dense):
        return None
    arguments = _arguments(op, [*(dense(ctx, x) for x in floats), indices, lengths], filled(ctx, 1, 1))
    if arguments is None:
        return None
    y = Buffer.new(ctx.outputs[0].shape)
    lines = indices.size * -(-y.size // (lengths.size * _LINE))
    first, many = split_range(lengths.size, task_count(ctx, lines * _CYCLES_PER_LINE))
    launch(ctx, _sum_segments(first, first + many, *arguments, y))
    ctx.label = "prefetched rows"
    return [y]


def _sum_unplanned(
    op: SegmentReduction, inputs: Sequence[Array], outputs: Sequence[Spec]
) -> Sequence[Array] | None:
    if not inputs[0].size or any(x.dtype != FLOAT32 for x in inputs[:-2]):
        return None
    arguments, y = _arguments(op, inputs, _ONE), np.empty(outputs[0].shape, FLOAT32)
    return None if arguments is None or _sum_segments.run(0, len(y), *arguments, y) else [y]


UNPLANNED.update(dict.fromkeys(map(operator_type, _TYPES), _sum_unplanned))
