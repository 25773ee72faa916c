"""Int8 pools and resizing. They read through a table, which says where each tap of each output pixel is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.image import pixel_taps
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.vector import (
    BYTES,
    STEP,
    Raw,
    larger_bytes,
    load_as_ints,
    load_bytes,
    splat_bytes,
    splat_ints,
    store_bytes,
)
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import Int32s, Ints, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, scratch, split_range, task_count
from recaffe.operators.layout import Window
from recaffe.operators.mobile.int8 import Int8AveragePool, Int8MaxPool, Int8ResizeNearest
from recaffe.operators.quantized import quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import Array


class _Taps(NamedTuple):
    """Tap t of pixel i starts at `data[offsets[i * taps + t]]`, unless that is negative."""

    data: Raw
    size: int
    channels: int
    offsets: Ints
    taps: int


@Microkernel
def _largest(count: int, image: _Taps, floor: int, y: Raw) -> None:
    x, size, channels, sources, taps = image
    for pixel in range(count):
        for c in range(0, channels, BYTES):
            top, at = splat_bytes(floor), pixel * channels + c
            for tap in range(pixel * taps, (pixel + 1) * taps):
                if sources[tap] >= 0:
                    top = larger_bytes(top, load_bytes(x, sources[tap] + c, size - sources[tap] - c))
            store_bytes(y, at, top, count * channels - at)  # the next pixel covers what is too much


@Microkernel
def _average(count: int, image: _Taps, zero: int, out: Output, sums: Int32s) -> None:
    x, size, channels, sources, taps = image
    for pixel in range(count):
        for c in range(0, channels, STEP):
            total = splat_ints(0)
            for tap in range(pixel * taps, (pixel + 1) * taps):
                if sources[tap] >= 0:
                    total += load_as_ints(x, sources[tap] + c, size - sources[tap] - c) - zero
            store(sums, c, total)
        store_rows(sums, 0, 1, channels, out, pixel, 0)


def _tasks(ctx: LoweringContext, positions: Sequence[Array], lanes: int) -> tuple[Array, Array, _Taps]:
    """Along each spatial axis, `positions` says where each (output, tap) is in the input, or has -1."""
    x, y, taps = ctx.inputs[0], ctx.outputs[0], math.prod(along.shape[1] for along in positions)
    row, count = split_range(y.size // y.shape[-1], task_count(ctx, 3 * y.size * (taps + 2) / lanes))
    offsets = Pointer(Buffer.holding(pixel_taps(x, positions)), row * taps)
    ctx.label = "int8 windows"
    return row, count, _Taps(x, x.size, x.shape[-1], offsets, taps)


def _positions(window: Window) -> list[Array]:
    return [window.positions(axis) for axis in range(len(window.size))]


@NUMBA.kernel(*types_derived_from(Int8AveragePool))
def average_pool(op: Int8AveragePool, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x,) = ctx.inputs
    if op.order != "NHWC" or (window := op.geometry(x.shape[1:-1])).taps * 255 >= 2**31:
        return None
    y = Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    row, count, image = _tasks(ctx, _positions(window), STEP)
    out, sums = Epilogue(y, op.rescale(x.dtype, window.taps)), scratch(ctx, x.shape[-1] + STEP)
    launch(ctx, _average(count, image, quantization(x.dtype).zero_point, out.params(ctx, row), sums))
    return [y]


@NUMBA.kernel(*types_derived_from(Int8MaxPool), "Int8ResizeNearest")
def max_pool(op: Int8MaxPool | Int8ResizeNearest, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """Resizing takes the largest of one tap."""
    if op.order != "NHWC":
        return None
    (x,), y = ctx.inputs, Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    if isinstance(op, Int8ResizeNearest):
        positions = [along[:, None] for along in op.sources(x.shape[1:-1])]
    else:
        positions = _positions(op.geometry(x.shape[1:-1]))
    row, count, image = _tasks(ctx, positions, BYTES)
    floor = quantization(x.dtype).zero_point if op.rectified else 0
    launch(ctx, _largest(count, image, floor, Pointer(y, row * x.shape[-1])))
    return [y]
