"""Windows that keep channels apart: depthwise convolution, and max and average pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from recaffe.operators.buffer import Buffer
from recaffe.operators.cpu.elementwise import apply, dense
from recaffe.operators.cpu.gemm import Epilogue
from recaffe.operators.cpu.image import ImageView, tap_table
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.target import CACHE_BYTES, WINDOW_LANES
from recaffe.operators.cpu.jit.vector import I64, Floats, Ints, Simd, advance, instruction
from recaffe.operators.cpu.launch import (
    Pointer,
    filled,
    launch,
    row_offsets,
    scratch,
    split_range,
    task_count,
)
from recaffe.operators.kernel import Site
from recaffe.operators.layout import Window
from recaffe.operators.spec import Array

# Neighbouring output pixels share their loads, and their independent sums keep the processor busy.
_BLOCK = 7
WIDEST = 64  # a row of the window is unrolled, so a wider one would take too long to compile

# Gives the calls that compute runs of an image's pixels, from their firsts and counts, into a buffer.
Producer = Callable[[Array, Array, Buffer], Sequence[Invocation]]


def _block(width: int) -> int:
    """Very wide windows are unrolled enough without it."""
    return _BLOCK if width <= 9 else 1


@functools.cache
def window_microkernel(kind: str, width: int, stride: int, dilation: int) -> Microkernel:
    """For "depthwise", "max" or "mean" windows with this geometry along a row."""
    block = _block(width)

    def take_row(
        simd: Simd, line: Any, xs: Any, neutral: Any, w: Any, channels: Any, left: Any, sums: list[Any]
    ) -> Any:
        """Merge one row of the image into each pixel's sum. Says whether the row has a NaN."""
        b, columns = simd.builder, {}

        def column(index: int) -> Any:
            if index not in columns:
                at = simd.read(xs, index)
                source = b.select(b.icmp_signed("<", at, I64(0)), neutral, simd.at(line, at))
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

    @instruction(types.boolean)
    def one_block(simd: Simd, x: Any, ys: Any, taps: Any, xs: Any, neutral: Any, w: Any, *rest: Any) -> Any:
        b, (channels, left, start, floor, ceiling, y, pitch, count) = simd.builder, rest
        sums = [cgutils.alloca_once_value(b, simd.load(start, left, WINDOW_LANES)) for _ in range(block)]
        declined = cgutils.alloca_once_value(b, cgutils.false_bit)
        with (
            cgutils.for_range(b, taps) as tap,
            b.if_then(b.icmp_signed(">=", simd.read(ys, tap.index), I64(0))),
        ):
            line, weights = (
                simd.at(x, simd.read(ys, tap.index)),
                simd.at(w, b.mul(tap.index, b.mul(channels, I64(width)))),
            )
            has_nan = take_row(simd, line, xs, neutral, weights, channels, left, sums)
            if kind == "max":  # the processor's quick maximum would lose a NaN
                b.store(b.or_(b.load(declined), has_nan), declined)
        for pixel, total in enumerate(sums):
            with b.if_then(b.icmp_signed("<", I64(pixel), count), likely=True):
                value = b.load(total)
                value = (
                    b.fmul(value, simd.splat(simd.read(w, pixel), WINDOW_LANES)) if kind == "mean" else value
                )
                value = simd.at_least(value, simd.splat(floor, WINDOW_LANES))
                if kind == "depthwise":
                    value = simd.at_most(value, simd.splat(ceiling, WINDOW_LANES))
                simd.store(simd.at(y, b.mul(pitch, I64(pixel))), value, left)
        return b.load(declined)

    averages = kind == "mean"

    def slide(
        rows: int, columns: int, channels: int, x: Floats, ys: Ints, taps: int, xs: Ints, neutral: Floats,
        w: Floats, start: Floats, floor: float, ceiling: float, y: Floats, y_rows: Ints, pitch: int,
    ) -> bool:  # fmt: skip
        """For a mean, w holds each output pixel's factor; for a convolution, each tap's weights."""
        for row in range(rows):
            for j in range(0, columns, block):
                for c in range(0, channels, WINDOW_LANES):
                    if one_block(
                        advance(x, c), advance(ys, row * taps), taps, advance(xs, j * stride), neutral,
                        advance(w, row * columns + j if averages else c),
                        channels, channels - c, advance(start, c),
                        floor, ceiling, advance(y, y_rows[row] + j * pitch + c), pitch, columns - j,
                    ):  # fmt: skip
                        return True
        return False

    return Microkernel(slide, kind, width, stride, dilation)


class SlidingWindow(NamedTuple):
    """One pass of a window. The last spatial axis makes the columns, and all before it make the rows."""

    kind: str
    window: Window
    w: Buffer
    start: Buffer
    out: Epilogue

    def run(self, site: Site, source: ImageView, producer: Producer | None = None) -> None:
        """With a producer, the image is never stored: each task computes the band that it reads."""
        ys, x = self._row_table(source), source.x
        tasks, pitch = task_count(site, self.out.y.size * self.window.taps / 16), x.strides[-3]
        calls: Sequence[Invocation] = ()
        if producer:
            tasks = site.plan.threads * math.ceil(x.spec.nbytes / (CACHE_BYTES * site.plan.threads))
        row, count = split_range(len(ys), tasks)
        if producer:
            bands = [
                ys[start : start + n][ys[start : start + n] >= 0] // pitch for start, n in zip(row, count)
            ]
            first, stop = np.array(
                [(band.min(), band.max() + 1) if band.size else (0, 1) for band in bands]
            ).T
            band = scratch(site, (stop - first).max() * x.shape[-2], source.channels)
            calls = producer(first * x.shape[-2], (stop - first) * x.shape[-2], band)
        launch(
            site,
            *calls,
            self._call(
                site, source, Pointer(band, -first * pitch) if producer else Pointer(x), ys, row, count
            ),
        )
        site.label = f"direct and {self.kind}" if producer else self.kind

    def _row_table(self, source: ImageView) -> Array:
        """For each row of the output, where each row of its windows is."""
        axes = (source.axis_offsets(k, self.window.positions(k)) for k in range(len(self.window.size) - 1))
        return tap_table(np.arange(source.x.shape[0]) * source.x.strides[0], axes)

    def _call(
        self, site: Site, source: ImageView, x: Pointer, ys: Array, row: Array, count: Array
    ) -> Invocation:
        window, y, columns = self.window, self.out.y, self.window.output[-1]
        reach = window.reach[-1] + _BLOCK * window.stride[-1]
        xs = source.axis_offsets(len(window.size) - 1, np.arange(reach) - window.before[-1])
        read = x, Pointer(Buffer.holding(ys), row * ys.shape[1]), ys.shape[1], Buffer.holding(xs)
        neutral = filled(site, -np.inf if self.kind == "max" else 0, WINDOW_LANES)
        factors = Pointer(self.w, row * columns if self.kind == "mean" else 0)
        write = self.out.floor, self.out.ceiling, y, Pointer(row_offsets(site, y[..., 0]), row), y.strides[-2]
        microkernel = window_microkernel(self.kind, window.kernel[-1], window.stride[-1], window.dilation[-1])
        return microkernel(count, columns, source.channels, *read, neutral, factors, self.start, *write)


def depthwise(
    site: Site, source: ImageView, window: Window, w: Buffer, out: Epilogue, producer: Producer | None
) -> None:
    """w is (channels, *kernel)."""
    taps = w.transpose((*range(1, w.ndim), 0))
    taps = site.plan.prepared(np.asarray, taps) if site.plan.is_steady(taps) else dense(site, taps)
    start = out.bias or filled(site, 0, source.channels)
    SlidingWindow("depthwise", window, taps, start, Epilogue(out.y) if out.residual else out).run(
        site, source, producer
    )
    if out.residual:
        apply(site, "Add", out.y, out.y, out.residual, floor=out.floor)
        out.cap(site)
