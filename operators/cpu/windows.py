"""Windows that keep channels apart: depthwise convolution, and max and average pooling."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from recaffe.operators.buffer import Buffer, round_up
from recaffe.operators.cpu.compiler import Routine, inline
from recaffe.operators.cpu.elementwise import apply, dense
from recaffe.operators.cpu.gemm import Epilogue
from recaffe.operators.cpu.image import Source, from_pixels, output_pixels
from recaffe.operators.cpu.launch import NUMBA, Pointer, cut, filled, launch, row_offsets, task_count
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.cpu.vector import (
    WIDE,
    Floats,
    Ints,
    Vector,
    advance,
    at_least,
    load_wide,
    maximum,
    store,
)
from recaffe.operators.kernel import Site
from recaffe.operators.layout import Window
from recaffe.operators.pooling import AveragePool, Pool

_BLOCK = 4  # output pixels at a time, whose independent sums keep the processor busy
STEPS: dict[str, Callable[..., Vector]] = {
    "depthwise": lambda total, value, weight: total + value * weight,
    "max": lambda total, value, weight: maximum(total, value),
    "mean": lambda total, value, weight: total + value,
}


@inline
def _tap(row: Floats, column: int, neutral: Floats, count: int) -> Vector:
    return load_wide(advance(row, column) if column >= 0 else neutral, 0, count)


@functools.cache
def sliding(kind: str) -> Routine:
    step, averages = inline(STEPS[kind]), kind == "mean"

    def slide(
        rows: int, width: int, channels: int, x: Floats, ys: Ints,
        height_taps: int, xs: Ints, width_taps: int,
        neutral: Floats, w: Floats, start: Floats, floor: float, y: Floats, y_rows: Ints, pitch: int,
    ) -> None:  # fmt: skip
        """For a mean, w holds each output pixel's factor; for a convolution, each tap's weights."""
        for row in range(rows):
            for j in range(0, width, _BLOCK):
                for c in range(0, channels, WIDE):
                    left = channels - c
                    s0 = s1 = s2 = s3 = load_wide(start, c, left)
                    for ky in range(height_taps):
                        offset = ys[row * height_taps + ky]
                        if offset < 0:
                            continue
                        line = advance(x, offset + c)
                        for kx in range(width_taps):
                            at = advance(xs, j * width_taps + kx * _BLOCK)
                            weight = load_wide(w, (ky * width_taps + kx) * channels + c, left)
                            s0 = step(s0, _tap(line, at[0], neutral, left), weight)
                            s1 = step(s1, _tap(line, at[1], neutral, left), weight)
                            s2 = step(s2, _tap(line, at[2], neutral, left), weight)
                            s3 = step(s3, _tap(line, at[3], neutral, left), weight)
                    for k, total in enumerate((s0, s1, s2, s3)):
                        if j + k < width:
                            value = total * w[row * width + j + k] if averages else total
                            store(y, y_rows[row] + (j + k) * pitch + c, at_least(value, floor), left)

    return Routine(slide, kind)


def _slide(
    site: Site, kind: str, source: Source, window: Window, w: Buffer, start: Buffer, out: Epilogue
) -> None:
    """The last spatial axis makes the columns; the batch and all other axes make the rows."""
    x, y, width, last = source.x, out.y, window.output[-1], len(window.size) - 1
    ys = (np.arange(x.shape[0]) * x.strides[0])[:, None]
    for axis in range(last):
        along = source.axis_offsets(axis, window.positions(axis))
        ys = (ys[:, None, :, None] + along[None, :, None, :]).reshape(len(ys) * len(along), -1)
    xs = source.axis_offsets(last, window.positions(last))
    xs = (
        xs[np.arange(round_up(width, _BLOCK)).clip(max=width - 1)]
        .reshape(-1, _BLOCK, xs.shape[1])
        .transpose(0, 2, 1)
    )
    row, count = cut(len(ys), task_count(site, y.size * window.taps / 16))
    read = x, Pointer(Buffer.holding(ys), row * ys.shape[1]), ys.shape[1], Buffer.holding(xs), xs.shape[1]
    neutral = filled(site, -np.inf if kind == "max" else 0, WIDE)
    write = out.floor, y, Pointer(row_offsets(site, y[..., 0]), row), y.strides[-2]
    factors = Pointer(w, row * width if kind == "mean" else 0)
    launch(site, sliding(kind)(count, width, source.channels, *read, neutral, factors, start, *write))
    site.label = kind


def depthwise(site: Site, source: Source, window: Window, w: Buffer, out: Epilogue) -> None:
    """w is (channels, *kernel, 1)."""
    taps = w.transpose((*range(1, w.ndim), 0))
    taps = site.plan.prepared(np.asarray, taps) if site.plan.is_steady(taps) else dense(site, taps)
    start = out.bias or filled(site, 0, source.channels)
    _slide(site, "depthwise", source, window, taps, start, Epilogue(out.y) if out.extra else out)
    if out.extra:
        apply(site, "Add", out.y, out.y, out.extra, floor=out.floor)


@NUMBA.kernel("MaxPool", "AveragePool")
def pool(op: Pool, site: Site) -> Sequence[Buffer]:
    source = Source.of(op, site)
    window = op.geometry(source.size)
    counts = op.counts(window) if isinstance(op, AveragePool) else None
    if op.is_whole_image(window):
        y = reduce_axes(site, "Max" if counts is None else "Mean", source.x, range(1, source.x.ndim - 1))
        return [y.reshaped(*site.outputs[0].shape)]
    y, start = output_pixels(op, site), filled(site, -np.inf if counts is None else 0, source.channels)
    factors = (
        start
        if counts is None
        else Buffer.holding(np.broadcast_to(1 / counts, y.shape[:-1]).astype(np.float32))
    )
    _slide(site, "max" if counts is None else "mean", source.plain(site), window, factors, start, Epilogue(y))
    return [from_pixels(op, y)]
