"""Conv and ConvTranspose on cuBLAS, with their gradients.

A convolution unfolds its windows into a matrix with a row for each (channel, tap) and a column for each
output pixel of each image, so that even small images make one large product.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import finish, stored, with_epilogue
from recaffe.operators.cuda.launch import CUDA, OptionalTensor, Product, optional, per_element, read
from recaffe.operators.cuda.movement import dense, from_planes, planes
from recaffe.operators.cuda.products import product
from recaffe.operators.cuda.scalars import (
    ZERO,
    Pointer,
    Real,
    at_least,
    narrow,
    split,
)
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.cuda.windows import Axis, axes_of, pixel_of, reader, source
from recaffe.operators.layout import Window
from recaffe.operators.nn.convolution import Conv
from recaffe.operators.symbolic import greatest, least

# The largest unfolded matrix, in values. A batch that needs more goes a part at a time.
_MOST_UNFOLDED = 1 << 27
# Smaller images would leave much of cuBLAS's last tile of columns empty.
_LEAST_PIXELS = 512


@PerElement
def _unfold(
    i: int, x: Pointer, batch: int, channels: int, rows: Axis, columns: Axis, matrix: Pointer
) -> None:
    """A thread copies one channel of one window."""
    rest, row, column = pixel_of(i, rows.output, columns.output)
    (channel, image), pitch = split(rest, batch), batch * rows.output * columns.output
    at = narrow(i + channel * (rows.kernel * columns.kernel - 1) * pitch)
    for a in range(rows.kernel):
        down = source(rows, row, a)
        start = narrow(((image * channels + channel) * rows.size + down) * columns.size)
        for b in range(columns.kernel):
            across = source(columns, column, b)
            matrix[at] = x[narrow(start + across)] if down >= 0 and across >= 0 else ZERO
            at = narrow(at + pitch)


@PerElement
def _fold(i: int, matrix: Pointer, batch: int, channels: int, rows: Axis, columns: Axis, x: Pointer) -> None:
    plane, down, across = pixel_of(i, rows.size, columns.size)
    (image, channel), total = split(plane, channels), ZERO
    for a in range(rows.kernel):
        row = reader(rows, down, a)
        for b in range(columns.kernel if row >= 0 else 0):
            column, tap = reader(columns, across, b), (channel * rows.kernel + a) * columns.kernel + b
            if column >= 0:
                total += matrix[((tap * batch + image) * rows.output + row) * columns.output + column]
    x[i] = total


class Tail(NamedTuple):
    """What a depthwise layer does to its sums itself."""

    bias: OptionalTensor
    floor: Real = -math.inf
    ceiling: Real = math.inf


@PerElement
def _depthwise(
    i: int, x: Pointer, w: Pointer, channels: int, rows: Axis, columns: Axis, tail: Tail, y: Pointer
) -> None:
    plane, row, column = pixel_of(i, rows.output, columns.output)
    channel, total = split(plane, channels)[1], ZERO
    for a in range(rows.kernel):
        for b in range(columns.kernel):
            down, across = source(rows, row, a), source(columns, column, b)
            if down >= 0 and across >= 0:
                weight = w[narrow((channel * rows.kernel + a) * columns.kernel + b)]
                total += x[narrow((plane * rows.size + down) * columns.size + across)] * weight
    y[i] = -at_least(-at_least(total + read(tail.bias, channel), tail.floor), -tail.ceiling)


def _flat(x: Buffer) -> Buffer:
    return x.reshaped(*x.shape[:2], math.prod(x.shape[2:]))


class Layer(NamedTuple):
    """A convolution from x to y, both dense and channels-first. ConvTranspose runs it backwards."""

    ctx: LoweringContext
    window: Window
    axes: tuple[Axis, Axis]
    groups: int
    w: Buffer

    def _parts(self, batch: int) -> Iterator[tuple[slice, int]]:
        rows = greatest(self.w.size // self.w.shape[0] * self.groups, self.w.shape[0])
        most = greatest(1, _MOST_UNFOLDED // (rows * math.prod(self.window.output)))
        for part in range(-(-batch // most)):
            yield slice(part * most, (part + 1) * most), least(most, batch - part * most)

    def _grouped(self, x: Buffer) -> Buffer:
        """(groups, rows of a group, all the rest)."""
        return x.reshaped(self.groups, x.shape[0] // self.groups, x.size // x.shape[0])

    def _matrix(self, channels: int, count: int) -> Buffer:
        return self._grouped(Buffer.new((channels * self.window.taps, count * math.prod(self.window.output))))

    def _unfolded(self, x: Buffer) -> Buffer:
        matrix = self._matrix(x.shape[1], x.shape[0])
        per_element(self.ctx, _unfold, matrix.size // self.window.taps, x, *x.shape[:2], *self.axes, matrix)
        return matrix

    def _by_channel(self, y: Buffer) -> Buffer:
        return self._grouped(dense(self.ctx, _flat(y).transpose((1, 0, 2))))

    def is_depthwise(self, x: Buffer) -> bool:
        return bool(1 < self.groups == x.shape[1] == self.w.shape[0])

    def depthwise(self, x: Buffer, tail: Tail) -> Buffer:
        y = Buffer.new((*x.shape[:2], *self.window.output))
        per_element(self.ctx, _depthwise, y.size, x, self.w, self.groups, *self.axes, tail, y)
        return y

    def forward(self, x: Buffer) -> Buffer:
        """The sums, in whichever layout the product leaves them."""
        ctx, w, shape = self.ctx, self._grouped(self.w), (x.shape[0], self.w.shape[0], *self.window.output)
        if self.is_depthwise(x):
            return self.depthwise(x, Tail(optional(ctx, None, ZERO)))
        if self._reads_in_place(x.shape[0]):
            return product(ctx, w, _flat(x)).reshaped(*shape)
        y = Buffer.new(shape, order=(1, 0, *range(2, len(shape))))
        for images, _ in self._parts(x.shape[0]):
            sums = self._grouped(_flat(y[images]).transpose((1, 0, 2)))
            ctx.launches.append(Product(w, self._unfolded(x[images]), sums))
        return y

    def _reads_in_place(self, batch: int) -> bool:
        """Whether each image is its own unfolded matrix, and is large enough for a product of its own."""
        window = self.window
        plain = window.size == window.output and not any(window.before) and max(window.stride) == 1
        large = batch == 1 or math.prod(window.size) >= _LEAST_PIXELS
        return self.groups == window.taps == 1 and plain and large

    def backward(self, y: Buffer) -> Buffer:
        x = Buffer.new((y.shape[0], self.w.shape[1] * self.groups, *self.window.size))
        for images, count in self._parts(x.shape[0]):
            matrix, w = self._matrix(x.shape[1], count), self._grouped(self.w).transpose((0, 2, 1))
            self.ctx.launches.append(Product(w, self._by_channel(y[images]), matrix))
            per_element(self.ctx, _fold, x[images].size, matrix, count, x.shape[1], *self.axes, x[images])
        return x

    def filter_gradient(self, x: Buffer, y: Buffer) -> Buffer:
        dw = Buffer.new(self.w.shape)
        for images, _ in self._parts(x.shape[0]):
            sides = self._by_channel(y[images]), self._unfolded(x[images]).transpose((0, 2, 1))
            self.ctx.launches.append(Product(*sides, self._grouped(dw), accumulate=images.start > 0))
        return dw


def _layer(op: Any, ctx: LoweringContext) -> tuple[Layer | None, Buffer]:
    x, w = (planes(ctx, op, each) for each in ctx.inputs[:2])
    window = op.geometry(x.shape[2:], w.shape[2:])
    axes = axes_of(window)
    return Layer(ctx, window, axes, op.group, w) if axes else None, x


def _clamp(ctx: LoweringContext) -> dict[str, float] | None:
    """The bounds of what was fused after the layer, if it only clamps."""
    sums, bounds = tensor(Buffer.new(ctx.outputs[0].shape)), {}
    value = with_epilogue(ctx, sums)
    for name, bound in (("minimum", "ceiling"), ("maximum", "floor")):
        if value.name == name and value.operands[1].name == "number":
            value, bounds[bound] = value.operands[0], value.operands[1].source
    return bounds if value is sums else None


@CUDA.kernel("Conv", "ConvTranspose", epilogue=True)
def conv(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (layer, x), bias, is_conv = _layer(op, ctx), next(iter(ctx.inputs[2:]), None), isinstance(op, Conv)
    if layer is None:
        return None
    ctx.label = "depthwise" if is_conv and layer.is_depthwise(x) else "cublas"
    if ctx.label == "depthwise" and (bounds := _clamp(ctx)) is not None:
        return [from_planes(ctx, op, layer.depthwise(x, Tail(optional(ctx, bias, ZERO), **bounds)))]
    sums = op.from_nchw(layer.forward(x) if is_conv else layer.backward(x))
    value = (
        tensor(sums) + tensor(bias.reshaped(*op.channel_shape(bias.size, x.ndim))) if bias else tensor(sums)
    )
    return [finish(ctx, sums, value)]


@CUDA.kernel("ConvGradient", "ConvTransposeGradient")
def conv_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (layer, x), is_conv = _layer(op.forward, ctx), isinstance(op.forward, Conv)
    if layer is None:
        return None
    dy, names = planes(ctx, op.forward, ctx.inputs[2]), [port.name for port in op.signature.outputs]
    grads = [from_planes(ctx, op.forward, layer.filter_gradient(*((x, dy) if is_conv else (dy, x))))]
    if "db" in names:
        grads.append(stored(ctx, tensor(_flat(dy)).sum((0, 2))))
    if any(ctx.wanted[len(grads) :]):
        grads.append(from_planes(ctx, op.forward, layer.backward(dy) if is_conv else layer.forward(dy)))
    ctx.label = "cublas"
    return grads
