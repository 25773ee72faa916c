"""Int8 operators that only rearrange. They copy, so that every quantized buffer stays dense."""

from collections.abc import Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer, merged
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu import movement
from recaffe.operators.cpu.int8.elementwise import every_value, looked_up
from recaffe.operators.cpu.int8.vector import BYTES, Raw, as_bytes, load_bytes, store_bytes
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import Ints, advance
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, split_range, task_count
from recaffe.operators.mobile.int8 import Int8Concat
from recaffe.operators.quantized import dequantize, quantize
from recaffe.operators.symbolic import offsets


@Microkernel
def copy_rows(count: int, width: int, x: Raw, size: int, x_rows: Ints, y: Raw, y_rows: Ints) -> None:
    for row in range(count):
        for at in range(0, width, BYTES):
            source = x_rows[row] + at
            store_bytes(y, y_rows[row] + at, load_bytes(x, source, size - source), width - at)


@Microkernel
def _gather_rows(count: int, width: int, x: Raw, x_rows: Ints, columns: Ints, y: Raw) -> None:
    for row in range(count):
        source, target = advance(as_bytes(x), x_rows[row]), advance(as_bytes(y), row * width)
        for at in range(width):
            target[at] = source[columns[at]]


def _copy(ctx: LoweringContext, x: Buffer, y: Buffer) -> None:
    """Between slices of dense buffers."""
    y, x = merged(y, x)
    if not (x.runs_along(-1) and y.runs_along(-1)):  # a lone column of something wider
        y, x = (view.reshaped(*view.shape, 1) for view in (y, x))
    row, count = split_range(x.size // x.shape[-1], task_count(ctx, x.size / 8))
    x_rows, y_rows = (Pointer(ctx.compiler.table(offsets, b.shape[:-1], b.strides[:-1]), row) for b in (x, y))
    launch(ctx, copy_rows(count, x.shape[-1], x, x.block.nbytes - x.offset, x_rows, y, y_rows))


def _gathered(ctx: LoweringContext, x: Buffer, axis: int) -> Buffer:
    """The output, from any view with its values in order. The axes from `axis` on make a row."""
    y = Buffer.new(ctx.outputs[0].shape, x.dtype)
    rows, columns = (
        ctx.compiler.table(offsets, x.shape[s], x.strides[s]) for s in (slice(axis), slice(axis, None))
    )
    row, count = split_range(rows.size, task_count(ctx, x.size))
    launch(
        ctx, _gather_rows(count, columns.size, x, Pointer(rows, row), columns, Pointer(y, row * columns.size))
    )
    return y


@NUMBA.kernel("Int8Transpose")  # in place of the view that `movement` has registered
def transpose(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_gathered(ctx, movement.permute(op, ctx)[0], -1)]


@NUMBA.kernel("Int8ChannelShuffle")
def channel_shuffle(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,), axis = ctx.inputs, 1 if op.order == "NCHW" else ctx.inputs[0].ndim - 1
    grouped = x.reshaped(*x.shape[:axis], op.group, x.shape[axis] // op.group, *x.shape[axis + 1 :])
    swapped = grouped.transpose((*range(axis), axis + 1, axis, *range(axis + 2, grouped.ndim)))
    return [_gathered(ctx, swapped, axis + 2 * (op.order == "NCHW"))]


@NUMBA.kernel("Int8Slice")
def crop(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, *bounds), y = ctx.inputs, Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    if bounds:
        return None
    _copy(ctx, x[op.window(x.shape)], y)
    return [y]


@NUMBA.kernel("Int8Concat")
def concat(op: Int8Concat, ctx: LoweringContext) -> Sequence[Buffer]:
    y = Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    for part, piece in zip(ctx.inputs, op.pieces(y, [part.spec for part in ctx.inputs])):
        if part.dtype != y.dtype:
            part = looked_up(ctx, part, quantize(dequantize(every_value(part.dtype)), y.dtype))
        _copy(ctx, part, piece)
    return [y]
