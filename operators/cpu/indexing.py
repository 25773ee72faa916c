"""Gathering and scattering by element or by tuple, and sampling an image at given points."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import copy, dense, evaluate
from recaffe.operators.cpu.int8.movement import copy_rows
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import Floats, Ints, advance, load, splat, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, last_axis_order, launch, split_range, task_count
from recaffe.operators.layout import channels_last
from recaffe.operators.onnx.grid_sample import OnnxGridSample
from recaffe.operators.onnx.indexing import ByElement, ByTuple
from recaffe.operators.spec import INT64, Array
from recaffe.operators.symbolic import offsets


@Microkernel
def _locate(count: int, indices: Ints, pitch: int, size: int, step: int, starts: Ints, places: Ints) -> bool:
    """Go along one axis from each start. It declines an index that is out of range."""
    for k in range(count):
        index = indices[k * pitch]
        if not -size <= index < size:
            return True
        places[k] = starts[k] + (index + size * (index < 0)) * step
    return False


class _Slices(NamedTuple):
    """Those that each task's indices pick. Places and widths are in bytes."""

    calls: list[Invocation]  # which find their places
    number: Array
    width: int
    places: Pointer
    in_order: Pointer  # their places when they lie end to end


def as_int64(ctx: LoweringContext, x: Buffer) -> Buffer:
    return (
        dense(ctx, x)
        if x.dtype == INT64
        else evaluate(ctx, Buffer.new(x.shape, INT64), tensor(x).astype(INT64))
    )


def _slices(op: ByElement | ByTuple, ctx: LoweringContext, x: Buffer, is_shared_out: bool) -> _Slices:
    indices, steps = as_int64(ctx, ctx.inputs[1]), [stride * x.dtype.itemsize for stride in x.strides]
    if isinstance(op, ByElement):
        shape, axes, width = indices.shape, [op.axis % x.ndim], x.dtype.itemsize
        own = [0 if axis in axes else step for axis, step in enumerate(steps)]
    else:
        shape, axes = indices.shape[:-1], list(range(op.batch_dims, op.batch_dims + indices.shape[-1]))
        width = math.prod(x.shape[axes[-1] + 1 :]) * x.dtype.itemsize
        own = [steps[axis] if axis < op.batch_dims else 0 for axis in range(len(shape))]
    total, calls = math.prod(shape), []
    first, count = split_range(total, task_count(ctx, total * (8 + width / 16)) if is_shared_out else 1)
    starts = ctx.compiler.table(offsets, shape, tuple(own))
    places = Pointer(Buffer.new((total,), INT64), first)
    for k, axis in enumerate(axes):
        column, so_far = Pointer(indices, first * len(axes) + k), places if k else Pointer(starts, first)
        calls.append(_locate(count, column, len(axes), x.shape[axis], steps[axis], so_far, places))
    return _Slices(
        calls, count, width, places, Pointer(ctx.compiler.table(offsets, (total,), (width,)), first)
    )


@NUMBA.kernel("OnnxGatherElements", "OnnxGatherND", any_type=True)
def gather(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, y = dense(ctx, ctx.inputs[0]), Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    calls, count, width, places, in_order = _slices(op, ctx, x, is_shared_out=True)
    launch(ctx, *calls, copy_rows(count, width, x, x.spec.nbytes, places, y, in_order))
    return [y]


@NUMBA.kernel("OnnxScatterElements", "OnnxScatterND", any_type=True)
def scatter(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """One task writes all the updates, so that the last of a repeated index wins."""
    if op.reduction != "none":
        return None
    x, updates = ctx.inputs[0], dense(ctx, ctx.inputs[2])
    y = copy(ctx, x, Buffer.new(x.shape, x.dtype))
    calls, count, width, places, in_order = _slices(op, ctx, y, is_shared_out=False)
    launch(ctx, *calls, copy_rows(count, width, updates, updates.spec.nbytes, in_order, y, places))
    return [y]


class _Axis(NamedTuple):
    """A coordinate c is at (c + 1) * span / 2 - shift, which is then kept from `low` to `high`."""

    size: int
    span: float
    shift: float
    low: float
    high: float


@Microkernel
def _sample(
    first: int, stop: int, points: int, channels: int, down: _Axis, across: _Axis, x: Floats, grid: Floats,
    y: Floats,
) -> bool:  # fmt: skip
    """Bilinearly, from images that have their channels last and `points` each. It declines NaN."""
    one, half = np.float32(1), np.float32(0.5)
    for point in range(first, stop):
        i = (grid[2 * point + 1] + one) * down.span * half - down.shift
        j = (grid[2 * point] + one) * across.span * half - across.shift
        if i != i or j != j:
            return True
        i, j = min(max(i, down.low), down.high), min(max(j, across.low), across.high)
        top, left, image = math.floor(i), math.floor(j), point // points * down.size
        for c in range(0, channels, LANES):
            total = splat(0.0)
            for row in range(max(top, 0), min(top + 2, down.size)):
                for column in range(max(left, 0), min(left + 2, across.size)):
                    pixel = advance(x, ((image + row) * across.size + column) * channels)
                    weight = (one - abs(i - np.float32(row))) * (one - abs(j - np.float32(column)))
                    total += load(pixel, c, channels - c) * weight
            store(y, point * channels + c, total, channels - c)
    return False


@NUMBA.kernel("OnnxGridSample")
def grid_sample(op: OnnxGridSample, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, grid = ctx.inputs
    if x.ndim != 4 or op.mode != "linear" or op.padding_mode == "reflection":
        return None
    margin = 2 * (op.padding_mode == "zeros")
    y = Buffer.new(ctx.outputs[0].shape, order=last_axis_order(4, 1))
    axes = (
        _Axis(n, n - op.align_corners, 0.5 * (not op.align_corners), -margin, n - 1 + margin)
        for n in x.shape[2:]
    )
    first, count = split_range(grid.size // 2, task_count(ctx, 20 * grid.size + y.size))
    pixels, points = dense(ctx, channels_last(x)), math.prod(grid.shape[1:3])
    launch(ctx, _sample(first, first + count, points, x.shape[1], *axes, pixels, dense(ctx, grid), y))
    return [y]
