"""TopK, ArgMax and ArgMin.

A value and its position make one int64 key, whose order is that of the ranking: NaN first, and of equal
values the earlier.
"""

from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import Int32s, Ints, advance
from recaffe.operators.cpu.launch import (
    NUMBA,
    Pointer,
    last_axis_order,
    launch,
    row_offsets,
    scratch,
    split_range,
    task_count,
)
from recaffe.operators.math.ranking import ArgExtreme, TopK
from recaffe.operators.spec import FLOAT32, INT64

_LARGEST, _INFINITY = 2**31 - 1, 0x7F800000


class _Bits(NamedTuple):
    """Rows of float32, seen as integers."""

    data: Int32s
    offsets: Ints
    size: int
    sign: int  # -1 to rank the smallest first


class _Ranked(NamedTuple):
    """A row's places start at its offset, and are a step apart. `starts` has each row's place in all of x."""

    values: Int32s
    indices: Ints
    flat_indices: Ints
    offsets: Ints
    starts: Ints
    step: int


@inline
def _key(row: Int32s, i: int, sign: int) -> int:
    magnitude = row[i] & _LARGEST
    rank = _LARGEST if magnitude > _INFINITY else sign * (-magnitude if row[i] < 0 else magnitude)
    return rank << 32 | _LARGEST - i


@inline
def _sink(heap: Ints, size: int, at: int, key: int) -> None:
    """Put a key at or below `at`, in a heap that has the least on top."""
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (2 * at + 2 < size and heap[2 * at + 2] < heap[2 * at + 1])
        if heap[child] > key:
            break
        heap[at], at = heap[child], child
    heap[at] = key


@Microkernel
def _top(count: int, k: int, x: _Bits, heap: Ints, y: _Ranked) -> None:
    for index in range(count):
        row = advance(x.data, x.offsets[index])
        for i in range(k - 1, -1, -1):
            _sink(heap, k, i, _key(row, i, x.sign))
        least = heap[0]
        if k == 1:  # with no branch, so that it is vectorized
            for i in range(x.size):
                least = max(least, _key(row, i, x.sign))
            heap[0] = least
        for i in range(k, x.size if k > 1 else 0):
            if _key(row, i, x.sign) > least:
                _sink(heap, k, 0, _key(row, i, x.sign))
                least = heap[0]
        for place in range(k - 1, -1, -1):
            i, at = _LARGEST - (heap[0] & _LARGEST), y.offsets[index] + place * y.step
            y.values[at], y.indices[at], y.flat_indices[at] = row[i], i, y.starts[index] + i * y.step
            _sink(heap, place, 0, heap[place])


def _ranked(ctx: LoweringContext, axis: int, k: int, sign: int) -> list[Buffer] | None:
    x, order = ctx.inputs[0], last_axis_order(ctx.inputs[0].ndim, axis)
    if x.dtype != FLOAT32 or not k <= x.shape[axis] <= _LARGEST:
        return None
    shape = [k if each == order[-1] else n for each, n in enumerate(x.shape)]
    outputs = [Buffer.new(tuple(shape), dtype) for dtype in (FLOAT32, INT64, INT64)]
    rows, places, whole = in_rows(ctx, x.transpose(order)), outputs[0].transpose(order), Buffer.new(x.shape)
    row, count = split_range(x.size // rows.shape[-1], task_count(ctx, 2 * x.size))
    read, written, starts = (
        Pointer(row_offsets(ctx, b), row) for b in (rows, places, whole.transpose(order))
    )
    y = _Ranked(outputs[0], outputs[1], outputs[2], offsets=written, starts=starts, step=places.strides[-1])
    launch(ctx, _top(count, k, _Bits(rows, read, rows.shape[-1], sign), scratch(ctx, k, dtype=INT64), y))
    return outputs


@NUMBA.kernel("TopK")
def top_k(op: TopK, ctx: LoweringContext) -> Sequence[Buffer] | None:
    found = _ranked(ctx, op.axis, ctx.outputs[0].shape[op.axis], 1)
    return found and [y.reshaped(*spec.shape) for y, spec in zip(found, ctx.outputs)]


@NUMBA.kernel("ArgMax", "ArgMin", any_type=True)
def arg_extreme(op: ArgExtreme, ctx: LoweringContext) -> Sequence[Buffer] | None:
    found = _ranked(ctx, op.axis, 1, -1 if op.type_name == "ArgMin" else 1)
    return found and [found[1].reshaped(*ctx.outputs[0].shape)]
