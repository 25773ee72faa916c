"""Images as the kernels keep them: channels last, so that a vector runs across one pixel's channels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import NARROW, copy, in_rows, interleaver, run_loop
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import OUTSIDE, Floats, Ints, advance, splat, store
from recaffe.operators.cpu.launch import (
    NUMBA,
    last_axis_order,
    launch,
    split_range,
    task_count,
)
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.layout import Ordered, channels_first, channels_last
from recaffe.operators.nn.resampling import PadImage, Selection
from recaffe.operators.spec import Array, Shape
from recaffe.operators.symbolic import arange, greatest, least, simplified, take

# What a kernel that reads through an `ImageView` can take in, after its prologue.
SELECTIONS = ("ResizeNearest", "UpsampleNearest", "PadImage")


def pixels(op: Ordered, x: Buffer) -> Buffer:
    """A tensor in the operator's order, viewed as (batch, *space, channels)."""
    return channels_last(x) if op.order == "NCHW" else x


def from_pixels(op: Ordered, x: Buffer) -> Buffer:
    return channels_first(x) if op.order == "NCHW" else x


def output_pixels(op: Ordered, ctx: LoweringContext) -> Buffer:
    return pixels(op, ctx.output(last_axis_order(ctx.outputs[0].ndim, 1 if op.order == "NCHW" else -1)))


class _Source(NamedTuple):
    """Pixel (i, j) starts at `data[ys[i] + xs[j]]`, or is `fill` if that is negative."""

    data: Floats
    ys: Ints
    xs: Ints
    width: int
    channels: int
    step: int  # between channels
    fill: float


@inline
def _middle_run(x: _Source, pitch: int) -> tuple[int, int]:
    """The columns around the middle that lie one after another, `pitch` apart."""
    start = stop = x.width // 2
    while stop < x.width and x.xs[stop] >= 0 and x.xs[stop] == x.xs[start] + (stop - start) * pitch:
        stop += 1
    while 0 < start < stop and x.xs[start - 1] == x.xs[start] - pitch:
        start -= 1
    return start, stop


@cache
def gather_microkernel(planes: int) -> Microkernel:
    """For channels that lie side by side, or else for that many `planes`, as a photo has."""
    ways, one_vector = max(planes, 1), interleaver(max(planes, 1), False)

    def gather(first: int, count: int, x: _Source, y: Floats, y_pitch: int) -> None:
        channels, (i, j) = x.channels, divmod(first, x.width)
        start, stop = _middle_run(x, 1 if planes else channels) if y_pitch == channels else (0, 0)
        while count:
            at, target, taken = x.ys[i] + x.xs[j], advance(y, (i * x.width + j) * y_pitch), 1
            if at < 0:
                for c in range(0, channels, LANES):
                    store(target, c, splat(x.fill), channels - c)
            else:
                taken = min(stop - j, count) if start <= j < stop else 1
                length = taken if planes else taken * channels
                for k in range(0, length, LANES):
                    one_vector(advance(x.data, at + k), advance(target, k * ways), x.step, length - k)
            count, j = count - taken, j + taken
            i, j = (i + 1, 0) if j == x.width else (i, j)

    return Microkernel(gather, planes)


@dataclass(frozen=True, eq=False)
class ImageView:
    """An image as its reader sees it: x, resized and padded."""

    x: Buffer  # (batch, *space, channels)
    maps: tuple[Array, ...]  # along each spatial axis, the position in x of each pixel, or -1 for `fill`
    prologue: Loop | None = None  # which gives x, if that has not been written
    fill: float = 0.0

    @classmethod
    def whole(cls, x: Buffer) -> "ImageView":
        return cls(x, tuple(map(arange, x.shape[1:-1])))

    @classmethod
    def of(cls, op: Ordered, ctx: LoweringContext) -> "ImageView":
        """The first input, through what was fused in front of the operator."""
        x = ctx.inputs[0]
        source = cls.whole(pixels(op, x))
        if x.block in ctx.prologues:
            source = replace(source, prologue=Loop.of([x], [ctx.expression(x)]).viewed(partial(pixels, op)))
        for part in ctx.before:
            source = source.through(part.op.sources(source.size))
        return source

    @property
    def size(self) -> Shape:
        return tuple(each.size for each in self.maps)

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    def through(self, positions: Sequence[Array]) -> "ImageView":
        """The image whose pixels are those at `positions` in this one. Any out of range are padding."""
        return replace(self, maps=tuple(map(_looked_up, self.maps, positions)))

    def _is_cropped(self) -> bool:
        """Whether the maps do no more than leave out the edges."""
        return all(m[0] >= 0 and (m - arange(m.size) == m[0]).all() for m in self.maps)

    def _crop(self, x: Buffer) -> Buffer:
        starts = (simplified(m[0]) * stride for m, stride in zip(self.maps, x.strides[1:]))
        return x.view((x.shape[0], *self.size, self.channels), x.strides, sum(starts))

    def direct(self) -> Buffer | None:
        """The image as a plain view of x, if it is one."""
        is_view = not self.prologue and self.x.runs_along(-1) and self._is_cropped()
        return self._crop(self.x) if is_view else None

    def _written(self, ctx: LoweringContext) -> "ImageView":
        if self.prologue:
            run_loop(ctx, self.prologue)
        return replace(self, prologue=None)

    def plain(self, ctx: LoweringContext) -> "ImageView":
        """The same image, for a reader that can follow the maps but do no more."""
        return replace(self._written(ctx), x=in_rows(ctx, self.x))

    def axis_offsets(self, axis: int, positions: Array) -> Array:
        """Where along one axis of x the pixels at `positions` are; OUTSIDE for padding."""
        at = _looked_up(self.maps[axis], positions)
        return np.where(at < 0, OUTSIDE, at * self.x.strides[1 + axis])

    def gather(self, ctx: LoweringContext, first: Any, count: Any, y: Buffer) -> Invocation:
        """A call that writes `count` pixels, from number `first` in row order, to their places in y."""
        loop = self.prologue  # which a task may repeat for pixels that it shares, so it has to be cheap
        if (
            loop
            and not loop.formula.is_heavy
            and loop.reads_rows
            and self.channels > NARROW
            and self._is_cropped()
        ):
            return loop.viewed(self._crop).into(y).call(ctx, (first, count, 0, self.channels))
        is_planar = self.channels <= NARROW and not self.x.runs_along(-1)
        x, (*outer, last) = self._written(ctx).x if is_planar else self.plain(ctx).x, self.maps
        ys, xs = _offsets((arange(x.shape[0]), *outer), x.strides), _offsets([last], x.strides[-2:])
        source = _Source(
            x, Buffer.holding(ys), Buffer.holding(xs), last.size, self.channels, x.strides[-1], self.fill
        )
        pixels = y.reshaped(y.size // self.channels, self.channels)
        return gather_microkernel(int(self.channels) if is_planar else 0)(
            first, count, source, y, pixels.strides[0]
        )

    def write(self, ctx: LoweringContext, y: Buffer) -> Buffer:
        first, count = split_range(y.size // self.channels, task_count(ctx, y.size / 4))
        flat = y.reshape((y.size // self.channels, self.channels))
        whole = y if flat else Buffer.new(y.shape)  # a piece of a Concat along another axis
        launch(ctx, self.gather(ctx, first, count, whole))
        return y if flat else copy(ctx, whole, y)


def _looked_up(table: Array, positions: Array) -> Array:
    """`table[positions]`, or -1 for those that are out of range."""
    nearest = least(greatest(positions, 0), table.size - 1)
    return np.where(nearest == positions, take(table, nearest), -1)


def _offsets(maps: Sequence[Array], strides: Shape) -> Array:
    axes = [np.where(m < 0, OUTSIDE, m * stride) for m, stride in zip(maps, strides)]
    return reduce(np.add.outer, axes).ravel()


def tap_table(starts: Array, axes: Iterable[Array]) -> Array:
    """A row for each window, with the offset of each of its taps.

    `starts` has each sample's offset, and each of `axes` that of every (output, tap) pair along one axis.
    """
    table = starts[:, None]
    for along in axes:
        shape = table.shape[0] * along.shape[0], table.shape[1] * along.shape[1]
        table = (table[:, None, :, None] + along[None, :, None, :]).reshape(shape)
    return table


def pixel_taps(x: Buffer, positions: Iterable[Array]) -> Array:
    """The `tap_table` of an image, from positions that are -1 in the padding. Those get negative offsets."""
    axes = (np.where(at < 0, OUTSIDE, at * stride) for at, stride in zip(positions, x.strides[1:]))
    return tap_table(arange(x.shape[0]) * x.strides[0], axes)


def accepts(op: Ordered, part: Any, others: int) -> bool:
    """Whether a neighbour of the right type can be part of this operator's `ImageView`."""
    pads_with_zero = not isinstance(part, PadImage) or part.mode != "constant" or part.value == 0
    return part.order == op.order and pads_with_zero and not others


@NUMBA.kernel("PadImage", "ResizeNearest", "UpsampleNearest")
def select_pixels(op: Selection, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if len(ctx.inputs) > 1:
        return None
    source = ImageView.of(op, ctx)
    source = replace(
        source.through(op.sources(source.size)), fill=op.value if isinstance(op, PadImage) else 0
    )
    return [from_pixels(op, source.write(ctx, output_pixels(op, ctx)))]
