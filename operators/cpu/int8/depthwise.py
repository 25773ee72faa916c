"""Int8 depthwise convolution. A lane holds one channel of several rows, which one instruction weighs."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.staging import Windows
from recaffe.operators.cpu.int8.vector import (
    I8,
    I16,
    Raw,
    add_byte_products,
    add_pair_products,
    cases,
    cast,
    even_step,
    joined,
    of,
    rolled_loop,
)
from recaffe.operators.cpu.int8.weights import INT16, centred_weights, padded_bias, summary, uncentred
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import BYTE_PRODUCTS, CACHE_BYTES, IS_ARM, LANES
from recaffe.operators.cpu.jit.vector import I32, I64, Int32s, Ints, Simd, TaskInt, advance, instruction
from recaffe.operators.cpu.launch import launch, scratch, split_range, task_count
from recaffe.operators.layout import Window
from recaffe.operators.quantized import UINT8
from recaffe.operators.spec import INT32, INT64, Array
from recaffe.operators.symbolic import greatest, least

# The widths and strides for which neighbouring pixels share their loads. Any other window is taken as one
# column with all its taps.
GEOMETRIES = [(1, 1), *itertools.product((3, 5, 7), (1, 2))]
_IN_BYTES = bool(BYTE_PRODUCTS) and not IS_ARM  # centred weights need a sign
_PIXELS, _CHANNELS = 8, 64  # whose sums are finished together


class _Columns(NamedTuple):
    """A window's columns are `pitch` apart. A lane holds one channel of a few `rows` of a column."""

    data: Raw
    rows: Ints
    pitch: int


class _Line(NamedTuple):
    """Of the output. Only pixels of one line share loads."""

    length: int
    first: TaskInt  # where in its line a task starts


class _Weights(NamedTuple):
    """For each vector of channels, `counts` lanes of rows, in room for `most`."""

    data: Int32s
    counts: Ints
    most: int


def _rows_in_lane(width: int) -> int:
    return 2 if not _IN_BYTES else 3 if width in (3, 5) else 4


def _interleaved(simd: Simd, rows: list[Any]) -> Any:
    count = 4 if _IN_BYTES else 2
    whole = joined(simd, rows + [rows[0].type(ir.Undefined)] * (count - len(rows)))
    lanes = simd.shuffle(whole, whole, [k * LANES + c for c in range(LANES) for k in range(count)])
    lanes = lanes if _IN_BYTES else simd.builder.zext(lanes, of(I16, lanes))
    return simd.builder.bitcast(lanes, simd.splat(I32(0)).type)


@functools.cache
def window_microkernel(width: int, stride: int) -> Microkernel:
    height, add_products = _rows_in_lane(width), add_byte_products if _IN_BYTES else add_pair_products

    def take_rows(simd: Simd, rows: list[Any], pitch: Any, w: Any, sums: list[Any]) -> None:
        b, weights = simd.builder, [simd.load(simd.at(w, tap * LANES)) for tap in range(width)]
        for column in range((len(sums) - 1) * stride + width):
            values = _interleaved(simd, [simd.load(simd.at(row, b.mul(pitch, I64(column)))) for row in rows])
            for pixel, total in enumerate(sums):
                if 0 <= (tap := column - pixel * stride) < width:
                    b.store(add_products(simd, b.load(total), values, weights[tap]), total)

    @instruction("void")
    def sum_pixels(
        simd: Simd, count: Any, x: _Columns, at: Any, lanes: Any, w: Any, bias: Any, out: Any
    ) -> None:
        b, data = simd.builder, simd.at(cast(simd, x.data, I8), at)
        for pixels in cases(simd, count, range(1, _PIXELS + 1)):
            sums = [simd.variable(simd.load(bias)) for _ in range(pixels)]
            with rolled_loop(simd, lanes) as lane:
                offsets = simd.at(x.rows, b.mul(lane, I64(height)))
                rows = [simd.at(data, simd.read(offsets, k)) for k in range(height)]
                take_rows(simd, rows, x.pitch, simd.at(w, b.mul(lane, I64(width * LANES))), sums)
            for pixel, total in enumerate(sums):
                simd.store(simd.at(out, pixel * _CHANNELS), b.load(total))

    def weigh(
        count: int, channels: int, line: _Line, x: _Columns, starts: Ints, w: _Weights, bias: Int32s,
        out: Output, sums: Int32s,
    ) -> None:  # fmt: skip
        step, pixel, left = even_step(line.length, _PIXELS), 0, line.length - line.first
        while pixel < count:
            pixels = min(step, left, count - pixel)
            for first in range(0, channels, _CHANNELS):
                some = min(_CHANNELS, channels - first)
                for c in range(first, first + some, LANES):
                    own, target = advance(w.data, c * w.most * width), advance(sums, c - first)
                    sum_pixels(
                        pixels, x, starts[pixel] + c, w.counts[c // LANES], own, advance(bias, c), target
                    )
                store_rows(sums, _CHANNELS, pixels, some, out, pixel, first)
            pixel, left = pixel + pixels, left - pixels or line.length

    return Microkernel(weigh, width, stride)


def _pieces(w: Array) -> Array:
    """For each vector of channels, into how many equal parts its weights must be cut to fit a lane."""
    w = centred_weights(w).reshape(len(w), -1)
    largest = np.maximum.reduceat(np.maximum(w, -1 - w).max(1), range(0, len(w), LANES))
    return np.asarray(1 + _IN_BYTES * (largest > 127) + _IN_BYTES * (largest > 254), INT64)


def _arranged(w: Array, width: int) -> Array:
    """From (channels, *kernel) to 32-bit lanes: (vectors, pieces, lanes of a column, width, LANES)."""
    pieces, height = _pieces(w).reshape(-1, 1, 1, 1, 1), _rows_in_lane(width)
    w = centred_weights(w).reshape(len(w), -1, width)
    w = np.pad(w, [(0, -len(w) % LANES), (0, -w.shape[1] % height), (0, 0)])
    w = w.reshape(len(pieces), LANES, -1, height, width).transpose(0, 2, 4, 1, 3)
    parts = np.stack([(w + k) // pieces for k in range(pieces.max())], 1)
    if _IN_BYTES:
        parts = np.pad(parts, [(0, 0)] * 5 + [(0, 4 - height)])
    return np.ascontiguousarray(parts, np.int8 if _IN_BYTES else INT16).view(INT32)[..., 0]


def _task_count(ctx: LoweringContext, source: Windows, y: Buffer) -> int:
    """A band should stay in cache, but not be mostly what its neighbours copy too."""
    tasks = task_count(ctx, (y.size * (source.window.taps + 8) + source.x.size) / LANES / 2)
    bands = math.ceil(source.image.size / greatest(CACHE_BYTES / 4, 4 * source.span))
    return greatest(tasks, round_up(bands, least(tasks, ctx.compiler.threads)))  # type: ignore[no-any-return]


def convolve(ctx: LoweringContext, x: Buffer, window: Window, w: Buffer, bias: Array, out: Epilogue) -> None:
    """w is (channels, *kernel, 1)."""
    channels, source = len(bias), Windows(x, window, UINT8, overreads=True)
    shares = (window.kernel[-1], window.stride[-1]) in GEOMETRIES and window.dilation[-1] == 1
    width, stride = (int(window.kernel[-1]), window.stride[-1]) if shares else GEOMETRIES[0]
    weights, taps = ctx.compiler.prepared(_arranged, w, width), source.taps()
    _, pieces, lanes, *_ = weights.shape
    rows = np.minimum(np.arange(lanes * _rows_in_lane(width)) * width, int(window.taps) - width)
    row, count = split_range(out.y.size // channels, _task_count(ctx, source, out.y))
    calls, data = source.staged(ctx, row, count)
    call = window_microkernel(width, stride)(
        count=count,
        channels=channels,
        line=_Line(window.output[-1], row % window.output[-1]),
        x=_Columns(data, Buffer.holding(taps[np.tile(rows, pieces)]), window.stride[-1] // stride * channels),
        starts=source.starts(ctx, row),
        w=_Weights(weights, Buffer.holding(summary(ctx, _pieces, w) * lanes), pieces * lanes),
        bias=padded_bias(uncentred(ctx, bias, x, w)),
        out=out.params(ctx, row),
        sums=scratch(ctx, _PIXELS, _CHANNELS),
    )
    launch(ctx, *calls, call, *out.finish(ctx, (row, count, 0, channels)))
    ctx.label = "int8 depthwise"
