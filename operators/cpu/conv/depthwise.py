"""Windows that keep channels apart: depthwise convolution, and max and average pooling.

Groups that are narrower than a vector are done here too. Each lane keeps to its own input channel, and the
sums go round the lanes of their group.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.image import ImageView, tap_table
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import CACHE_BYTES, WINDOW_LANES
from recaffe.operators.cpu.jit.vector import BIT, I64, Floats, Simd, advance, instruction
from recaffe.operators.cpu.launch import Pointer, filled, launch, scratch_rows, split_range
from recaffe.operators.cpu.records import Clamp, PaddedImage, StridedRows, strided_rows_of
from recaffe.operators.layout import Window
from recaffe.operators.spec import Array
from recaffe.operators.symbolic import arange

# Neighbouring output pixels share their loads, and their independent sums keep the processor busy.
_BLOCK = 7
WIDEST = 64  # a row of the window is unrolled, so a wider one would take too long to compile

# Gives the calls that compute runs of an image's pixels, from their firsts and counts, into a buffer.
Producer = Callable[[Array, Array, Buffer], Sequence[Invocation]]


class _Ending(NamedTuple):
    """Pixels are the columns of these rows."""

    y: StridedRows
    residual: StridedRows
    has_residual: bool
    clamp: Clamp


class _Filter(NamedTuple):
    height: int  # the rows of a window
    w: Floats  # for a mean, each output pixel's factor; for a convolution, each tap's weights
    start: Floats  # of each channel's sum


def _block(width: int) -> int:
    """Very wide windows are unrolled enough without it."""
    return _BLOCK if width <= 9 else 1


@functools.cache
def window_microkernel(kind: str, width: int, stride: int, dilation: int, group: int = 1) -> Microkernel:
    """For "depthwise", "max" or "mean" windows with this geometry along a row, and channels in a group."""
    block, rotation = _block(width), [k - k % group + (k + 1) % group for k in range(WINDOW_LANES)]

    def take_row(
        simd: Simd, x: PaddedImage, line: Any, w: Any, channels: Any, left: Any, sums: list[Any]
    ) -> Any:
        """Merge one row of the image into each pixel's sum. Says whether the row has a NaN."""
        b, columns = simd.builder, {}

        def column(index: int) -> Any:
            if index not in columns:
                at = simd.read(x.xs, index)
                source = b.select(b.icmp_signed("<", at, I64(0)), x.padding, simd.at(line, at))
                columns[index] = simd.load(source, left, WINDOW_LANES)
            return columns[index]

        weights = [
            simd.load(simd.at(w, b.mul(channels, I64(tap))), left, WINDOW_LANES) for tap in range(width)
        ]
        for pixel, total in enumerate(sums):
            for tap, weight in enumerate(weights):
                value, old = column(pixel * stride + tap * dilation), b.load(total)
                new = simd.at_least(old, value) if kind == "max" else b.fadd(old, value)
                b.store(simd.fma(value, weight, old) if kind == "depthwise" else new, total)
        return simd.any_nan(list(columns.values()))

    def put(simd: Simd, value: Any, pixel: int, left: Any, out: _Ending) -> None:
        b, total = simd.builder, simd.variable(value)
        target, residual = (simd.at(rows.data, b.mul(rows.step, I64(pixel))) for rows in out[:2])
        if kind == "depthwise":
            with b.if_then(b.icmp_signed("!=", out.has_residual, I64(0)), likely=False):
                b.store(b.fadd(value, simd.load(residual, left, WINDOW_LANES)), total)
            value = simd.clamped(b.load(total), out.clamp)
        simd.store(target, value, left)

    @instruction("boolean")
    def one_block(
        simd: Simd, x: PaddedImage, window: _Filter, channels: Any, left: Any, out: _Ending, count: Any
    ) -> Any:
        b, (height, w, start) = simd.builder, window
        sums = [simd.variable(simd.load(start, left, WINDOW_LANES)) for _ in range(block)]
        declined = simd.variable(BIT(0))
        with simd.loop(I64(0), I64(group)) as turn:
            with (
                simd.loop(I64(0), height) as tap,
                b.if_then(b.icmp_signed(">=", simd.read(x.ys, tap), I64(0))),
            ):
                line = simd.at(x.data, simd.read(x.ys, tap))
                weights = simd.at(w, b.mul(b.add(b.mul(turn, height), tap), b.mul(channels, I64(width))))
                has_nan = take_row(simd, x, line, weights, channels, left, sums)
                if kind == "max":  # the processor's quick maximum would lose a NaN
                    b.store(b.or_(b.load(declined), has_nan), declined)
            for total in sums:
                b.store(simd.shuffle(b.load(total), b.load(total), rotation), total)
        for pixel, total in enumerate(sums):
            with b.if_then(b.icmp_signed("<", I64(pixel), count), likely=True):
                value = b.load(total)
                if kind == "mean":
                    value = b.fmul(value, simd.splat(simd.read(w, pixel), WINDOW_LANES))
                put(simd, value, pixel, left, out)
        return b.load(declined)

    averages = kind == "mean"

    def slide(rows: int, columns: int, channels: int, x: PaddedImage, window: _Filter, out: _Ending) -> bool:
        for row in range(rows):
            for j in range(0, columns, block):
                for c in range(0, channels, WINDOW_LANES):
                    ys, xs = advance(x.ys, row * window.height), advance(x.xs, j * stride)
                    part = PaddedImage(data=advance(x.data, c), ys=ys, xs=xs, padding=x.padding)
                    w = advance(window.w, row * columns + j if averages else c)
                    own = _Filter(height=window.height, w=w, start=advance(window.start, c))
                    y, residual = _from_pixel(out.y, row, j, c), _from_pixel(out.residual, row, j, c)
                    ending = _Ending(y=y, residual=residual, has_residual=out.has_residual, clamp=out.clamp)
                    if one_block(part, own, channels, channels - c, ending, columns - j):
                        return True
        return False

    return Microkernel(slide, kind, width, stride, dilation, group)


@inline
def _from_pixel(rows: StridedRows, row: int, column: int, channel: int) -> StridedRows:
    """Its data is then at that place, and its offsets are spent."""
    at = rows.offsets[row] + column * rows.step + channel
    return StridedRows(data=advance(rows.data, at), offsets=rows.offsets, step=rows.step)


class SlidingWindow(NamedTuple):
    """One pass of a window. The last spatial axis makes the columns, and all before it make the rows."""

    kind: str
    window: Window
    w: Buffer
    start: Buffer
    out: Epilogue
    group: int = 1

    def run(self, ctx: LoweringContext, source: ImageView, producer: Producer | None = None) -> None:
        """With a producer, the image is never stored: each task computes the band that it reads."""
        ys, x, y, threads = self._row_table(source), source.x, self.out.y, ctx.compiler.threads
        tasks = self.out.task_count(ctx, y.size * self.window.taps * self.group / 16)
        if producer:
            tasks = threads * math.ceil(x.spec.nbytes / (CACHE_BYTES * threads))
        row, count = split_range(ys.shape[0], tasks)
        calls: Sequence[Invocation] = ()
        if producer:
            first = self._image_row(row, 0) * x.shape[-2]
            stop = (self._image_row(row + count - 1, self.window.kernel[0] - 1) + 1) * x.shape[-2]
            x = scratch_rows(ctx, x.shape, first, stop - first)
            calls = producer(first, stop - first, x)
        pixels = row * y.shape[-2], count * y.shape[-2], 0, source.channels
        launch(ctx, *calls, self._call(ctx, source, x, ys, row, count), *self.out.finish(ctx, pixels))
        ctx.label = f"direct and {self.kind}" if producer else self.kind

    def _image_row(self, row: Array, tap: int) -> Array:
        """The nearest row of the images, counted through the batch, to what a row of the output reads."""
        (height, _), window = self.window.size, self.window
        at = row % window.output[0] * window.stride[0] + tap * window.dilation[0] - window.before[0]
        return row // window.output[0] * height + at.clip(0, height - 1)  # type: ignore[no-any-return]

    def _row_table(self, source: ImageView) -> Array:
        """For each row of the output, where each row of its windows is."""
        axes = (source.axis_offsets(k, self.window.positions(k)) for k in range(len(self.window.size) - 1))
        return tap_table(arange(source.x.shape[0]) * source.x.strides[0], axes)

    def _call(
        self, ctx: LoweringContext, source: ImageView, x: Buffer, ys: Array, row: Array, count: Array
    ) -> Invocation:
        window, y, columns = self.window, self.out.y, self.window.output[-1]
        reach = window.reach[-1] + _BLOCK * window.stride[-1]
        xs = source.axis_offsets(len(window.size) - 1, arange(reach) - window.before[-1])
        neutral = filled(ctx, -np.inf if self.kind == "max" else 0, WINDOW_LANES)
        height, factors = ys.shape[1], Pointer(self.w, row * columns if self.kind == "mean" else 0)
        rows = [strided_rows_of(ctx, b[..., 0], row, 0, b.strides[-2]) for b in (y, self.out.residual or y)]
        geometry = int(window.kernel[-1]), window.stride[-1], window.dilation[-1]
        return window_microkernel(self.kind, *geometry, self.group)(
            rows=count,
            columns=columns,
            channels=source.channels,
            x=PaddedImage(
                data=x, ys=Pointer(Buffer.holding(ys), row * height), xs=Buffer.holding(xs), padding=neutral
            ),
            window=_Filter(height=height, w=factors, start=self.start),
            out=_Ending(
                y=rows[0], residual=rows[1], has_residual=bool(self.out.residual), clamp=self.out.clamp
            ),
        )


def _by_turn(filters: Array) -> Array:
    """As (turn, *kernel, groups, channels of a group). At each turn, a lane holds the next output's sum."""
    lanes = np.arange(filters.shape[-1])
    return np.stack([np.moveaxis(filters[..., lanes, np.roll(lanes, -turn)], 0, -2) for turn in lanes])


def depthwise(
    ctx: LoweringContext,
    source: ImageView,
    window: Window,
    filters: Buffer,
    out: Epilogue,
    producer: Producer | None,
) -> None:
    """The filters are (groups, *kernel, n, n). Unless n is 1, they are constant."""
    if ctx.compiler.is_constant(filters):
        taps = ctx.compiler.prepared(_by_turn, filters)
    else:
        taps = dense(ctx, filters.transpose((*range(1, filters.ndim), 0)))
    start = out.bias or filled(ctx, 0, source.channels)
    SlidingWindow("depthwise", window, taps, start, out, int(filters.shape[-1])).run(ctx, source, producer)
