"""Picking along one axis: by index, or between neighbours as a resize does."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import Doubles, Floats, Int32s, TaskInt, advance, load, store
from recaffe.operators.cpu.launch import NUMBA, launch, split_range, task_count
from recaffe.operators.nn.resampling import UpsampleBilinear
from recaffe.operators.onnx.forms import OnnxPad
from recaffe.operators.onnx.resize import OnnxResize
from recaffe.operators.spec import INT32, INT64, Array
from recaffe.operators.symbolic import arange
from recaffe.operators.tensor.gathering import Gathering


class _Picks(NamedTuple):
    """A task's rows of y. In each slab, x has `length` rows to pick from, and y has `number`."""

    first: TaskInt
    stop: TaskInt
    length: int
    number: int
    width: int  # of a row, in words of four bytes


def _picks(ctx: LoweringContext, x: Buffer, y: Buffer, axis: int) -> _Picks:
    """For dense tensors that differ only along `axis`."""
    rows, width = math.prod(y.shape[: axis + 1]), math.prod(y.shape[axis + 1 :]) * y.dtype.itemsize // 4
    first, count = split_range(rows, task_count(ctx, rows * (8 + width / 4)))
    return _Picks(first=first, stop=first + count, length=x.shape[axis], number=y.shape[axis], width=width)


@Microkernel
def _take(
    picks: _Picks, indices: Int32s, is_long: bool, is_shared: bool, lowest: int, x: Int32s, y: Int32s
) -> bool:
    """It declines an index that is out of range. Unless they are shared, each slab has its own."""
    (slab, k), width = divmod(picks.first, picks.number), picks.width
    for row in range(picks.first, picks.stop):
        at = (k if is_shared else row) << is_long  # an int64 is read in halves
        index = indices[at]
        if not lowest <= index < picks.length or (is_long and indices[at + 1] != index >> 31):
            return True
        source = advance(x, (slab * picks.length + index + picks.length * (index < 0)) * width)
        if width == 1:
            y[row] = source[0]
        else:
            for i in range(0, width, LANES):
                store(y, row * width + i, load(source, i, width - i), width - i)
        slab, k = (slab + 1, 0) if k + 1 == picks.number else (slab, k + 1)
    return False


@NUMBA.kernel("Gather", "BatchGather", any_type=True)
def gather(op: Gathering, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """In the order in which x lies in memory, so that a transposed view need not be copied."""
    x, indices = ctx.inputs
    axis = op.axis % x.ndim
    row_bytes = x.dtype.itemsize * (math.prod(x.shape[axis + 1 :]) if x.is_dense else 1)
    if (x.dtype.itemsize % 4 and row_bytes % 4) or indices.dtype not in (INT32, INT64):
        return None
    order = range(x.ndim) if op.match_outer or x.is_dense else x.order
    picked = indices.shape[axis:] if op.match_outer else indices.shape
    x, at, number = dense(ctx, x.transpose(order)), order.index(axis), math.prod(picked)
    y = Buffer.new((*x.shape[:at], number, *x.shape[at + 1 :]), x.dtype)
    picks, lowest = _picks(ctx, x, y, at), -x.shape[at] if op.wraps else 0
    launch(ctx, _take(picks, dense(ctx, indices), indices.dtype == INT64, not op.match_outer, lowest, x, y))
    return [y.transpose([order.index(k) for k in range(x.ndim)]).reshaped(*ctx.outputs[0].shape)]


@Microkernel
def _interpolate(picks: _Picks, positions: Doubles, blends: bool, x: Floats, y: Floats) -> None:
    """Unless it blends, it takes the row at or before each position. Outside, the edge goes on."""
    (slab, k), width, last = divmod(picks.first, picks.number), picks.width, picks.length - 1
    for row in range(picks.first, picks.stop):
        low = math.floor(positions[k])
        a = advance(x, (slab * picks.length + min(max(low, 0), last)) * width)
        b, share = advance(x, (slab * picks.length + min(max(low + 1, 0), last)) * width), positions[k] - low
        for i in range(0, width, LANES):
            value = load(a, i, width - i)
            value = value * (1 - share) + load(b, i, width - i) * share if blends else value
            store(y, row * width + i, value, width - i)
        slab, k = (slab + 1, 0) if k + 1 == picks.number else (slab, k + 1)


def _resampled(ctx: LoweringContext, x: Buffer, positions: dict[int, Array], blends: bool) -> Buffer:
    """An axis at a time, with one that stays as it is last in memory, for vectors to run along."""
    order = x.order
    if order[-1] in positions and (kept := [axis for axis in order if axis not in positions]):
        order = (*(axis for axis in order if axis != kept[-1]), kept[-1])
    x = dense(ctx, x.transpose(order))
    for axis in reversed([k for k, original in enumerate(order) if original in positions]):
        at: Any = positions[order[axis]] + 0.0
        y = Buffer.new((*x.shape[:axis], at.size, *x.shape[axis + 1 :]))
        launch(ctx, _interpolate(_picks(ctx, x, y, axis), Buffer.holding(at), blends, x, y))
        x = y
    return x.transpose([order.index(axis) for axis in range(x.ndim)])


@NUMBA.kernel("UpsampleBilinear")
def upsample(op: UpsampleBilinear, ctx: LoweringContext) -> Sequence[Buffer]:
    x, axes = ctx.inputs[0], (2, 3) if op.order == "NCHW" else (1, 2)
    return [_resampled(ctx, x, {k: op.positions(x.shape[k], ctx.outputs[0].shape[k]) for k in axes}, True)]


@NUMBA.kernel("OnnxResize")
def resize(op: OnnxResize, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if op.mode == "cubic" or op.antialias or op.crops:
        return None
    axes = op.geometry(ctx.inputs[0].spec, *map(ctx.setting, range(1, len(ctx.inputs))))
    shifts = op.coordinate_transformation_mode == "tf_half_pixel_for_nn"
    changed = [each for each in axes if shifts or each.scale != 1 or each.output != each.size]
    where = op.positions if op.mode == "linear" else op.nearest
    return [_resampled(ctx, ctx.inputs[0], {each.axis: where(each) for each in changed}, op.mode == "linear")]


def padded_from_within(op: OnnxPad, ctx: LoweringContext, amounts: Sequence[tuple[int, int]]) -> Buffer:
    """For the modes that repeat the tensor's own values, and amounts that are not negative."""
    x, positions = ctx.inputs[0], {}
    for axis, (n, (before, after)) in enumerate(zip(x.shape, amounts)):
        if before or after:
            at, period = arange(before + n + after) - before, 2 * n - 2
            if op.mode == "reflect" and period:
                at = n - 1 - abs(at % period - (n - 1))
            positions[axis] = at % n if op.mode == "wrap" else at
    return _resampled(ctx, x, positions, blends=False)
