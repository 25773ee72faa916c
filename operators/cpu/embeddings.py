"""Summing rows that are looked up in a large table.

The time goes on waiting for memory, so each row is asked for well before its turn.
"""

import math
from collections.abc import Mapping, Sequence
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
from recaffe.operators.spec import FLOAT32, INT32, INT64, Array

_TYPES = ("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
_LINE = ALIGNMENT // FLOAT32.itemsize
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


@inline
def index_at(lookups: Lookups, at: int) -> int:
    """That of lookup `at`, or of the last. A prefetch never faults, so its index can wait for its check."""
    return lookups.indices[min(at, lookups.number - 1) << lookups.is_long]  # type: ignore[no-any-return]


@inline
def first_lookup(segments: Segments, segment: int) -> int:
    start = 0
    for earlier in range(segment):
        start += segments.lengths[earlier]
    return start


@inline
def are_wrong(lookups: Lookups, start: int, end: int, height: int) -> bool:
    """Whether some of these lookups do not exist, or are outside the table. An int64 is read in halves."""
    if not 0 <= start <= end <= lookups.number:
        return True
    indices, is_long = lookups.indices, lookups.is_long
    for at in range(start, end):
        if not 0 <= indices[at << is_long] < height or (is_long and indices[2 * at + 1]):
            return True
    return False


@inline
def _row(lookups: Lookups, at: int, table: _Table) -> Floats:
    return advance(table.data, index_at(lookups, at) * table.width)


@inline
def _sum_block(start: int, end: int, lookups: Lookups, table: _Table, factor: float, y: Floats) -> None:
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
    start: int, end: int, lookups: Lookups, table: _Table, factor: float, y: Floats, count: int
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
    first: int, stop: int, segments: Segments, lookups: Lookups, table: _Table, y: Floats
) -> bool:
    """Segments `first` to `stop`. It declines an index outside the table, or lengths that do not add up."""
    start, width = first_lookup(segments, first), table.width
    for at in range(max(start, 0), start + _ROWS_AHEAD):
        for i in range(0, min(width, _BLOCK), _LINE):
            prefetch(_row(lookups, at, table), i)
    for segment in range(first, stop):
        end, sums = start + segments.lengths[segment], advance(y, segment * width)
        if are_wrong(lookups, start, end, table.height):
            return True
        factor, rest = 1 / max(end - start, 1) if segments.is_mean else 1.0, width - width % _BLOCK
        for i in range(0, rest, _BLOCK):
            _sum_block(start, end, lookups, _from_column(table, i), factor, advance(sums, i))
        for i in range(rest, width, WIDE):
            left = min(width - i, WIDE)
            _sum_vector(start, end, lookups, _from_column(table, i), factor, advance(sums, i), left)
        start = end
    return stop == segments.number and start != lookups.number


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
    launch(ctx, _sum_segments(*split_segments(ctx, *found, -(-rows.width // _LINE)), *found, rows, y))
    ctx.label = "prefetched rows"
    return [y]
