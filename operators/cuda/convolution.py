"""Conv, ConvTranspose, FC and MatMul on cuBLAS, with their gradients.

A convolution unfolds its windows into a matrix with a row for each (channel, tap) and a column for each
output pixel of each image, so that even small images make one large product.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, LoweringContext
from recaffe.operators.cuda.launch import CUDA, OptionalTensor, Product, mapped, optional, per_element, read
from recaffe.operators.cuda.movement import dense, from_planes, new_planes, planes
from recaffe.operators.cuda.reductions import reduce_axes
from recaffe.operators.cuda.scalars import (
    ZERO,
    Divisor,
    Pointer,
    Real,
    at_least,
    device_function,
    divide,
    narrow,
    split,
)
from recaffe.operators.cuda.templates import Map, PerElement
from recaffe.operators.cuda.windows import Axis, axes_of, pixel_of, reader, source
from recaffe.operators.layout import Window
from recaffe.operators.math.matrix import FC, MatMul
from recaffe.operators.nn.convolution import Conv
from recaffe.operators.spec import Shape, as_matrix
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
    """An `Epilogue`, as kernels take it."""

    bias: OptionalTensor
    extra: OptionalTensor
    floor: Real


@device_function
def _finished(total: Real, i: int, channel: int, tail: Tail) -> Real:
    return at_least(total + read(tail.bias, channel) + read(tail.extra, i), tail.floor)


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
    y[i] = _finished(total, i, channel, tail)


@Map
def _finish(
    i: int, sums: Pointer, sizes: tuple[Divisor, ...], strides: Shape, tail: Tail
) -> tuple[int, Real]:
    plane, pixel = divide(i, sizes[1])
    image, channel = divide(plane, sizes[0])
    return i, _finished(sums[narrow(image * strides[0] + channel * strides[1] + pixel)], i, channel, tail)


class Epilogue(NamedTuple):
    """What happens to sums on their way to the output. `extra` is laid out as the output is."""

    bias: Buffer | None = None
    extra: Buffer | None = None
    floor: float = -math.inf

    def tail(self, ctx: LoweringContext, images: slice = slice(None)) -> Tail:
        extra = self.extra and self.extra[images]
        return Tail(optional(ctx, self.bias, ZERO), optional(ctx, extra, ZERO), self.floor)

    def write(self, ctx: LoweringContext, sums: Buffer, y: Buffer, images: slice = slice(None)) -> None:
        """Both are (images, channels, pixels), and may be the same buffer."""
        if sums != y or self != Epilogue():
            sizes = tuple(map(Divisor.of, y.shape[1:]))
            mapped(ctx, _finish, y, sums, sizes, sums.strides, self.tail(ctx, images))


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

    def forward(self, x: Buffer, y: Buffer, epilogue: Epilogue) -> None:
        ctx, out = self.ctx, _flat(y)
        if 1 < self.groups == x.shape[1] == y.shape[1]:
            per_element(ctx, _depthwise, y.size, x, self.w, self.groups, *self.axes, epilogue.tail(ctx), y)
        elif self._reads_in_place(x.shape[0]):
            w = self._grouped(self.w)
            ctx.launches.append(Product(w.broadcast_to((x.shape[0], *w.shape[1:])), _flat(x), out))
            epilogue.write(ctx, out, out)
        else:
            for images, count in self._parts(x.shape[0]):
                sums = Buffer.new((y.shape[1], count, out.shape[2]))
                ctx.launches.append(
                    Product(self._grouped(self.w), self._unfolded(x[images]), self._grouped(sums))
                )
                epilogue.write(ctx, sums.transpose((1, 0, 2)), out[images], images)

    def _reads_in_place(self, batch: int) -> bool:
        """Whether each image is its own unfolded matrix, and is large enough for a product of its own."""
        window = self.window
        plain = window.size == window.output and not any(window.before) and max(window.stride) == 1
        large = batch == 1 or math.prod(window.size) >= _LEAST_PIXELS
        return self.groups == window.taps == 1 and plain and large

    def backward(self, y: Buffer, x: Buffer, epilogue: Epilogue) -> None:
        for images, count in self._parts(x.shape[0]):
            matrix, w = self._matrix(x.shape[1], count), self._grouped(self.w).transpose((0, 2, 1))
            self.ctx.launches.append(Product(w, self._by_channel(y[images]), matrix))
            per_element(self.ctx, _fold, x[images].size, matrix, count, x.shape[1], *self.axes, x[images])
        epilogue.write(self.ctx, _flat(x), _flat(x))

    def filter_gradient(self, x: Buffer, y: Buffer) -> Buffer:
        dw = Buffer.new(self.w.shape)
        for images, _ in self._parts(x.shape[0]):
            sides = self._by_channel(y[images]), self._unfolded(x[images]).transpose((0, 2, 1))
            self.ctx.launches.append(Product(*sides, self._grouped(dw), accumulate=images.start > 0))
        return dw


def _layer(op: Any, ctx: LoweringContext) -> tuple[Layer | None, Buffer]:
    x, w = (planes(ctx, op, tensor) for tensor in ctx.inputs[:2])
    window = op.geometry(x.shape[2:], w.shape[2:])
    axes = axes_of(window)
    return Layer(ctx, window, axes, op.group, w) if axes else None, x


@CUDA.kernel("Conv", "ConvTranspose", after=ADDED_THEN_RELU)
def conv(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (layer, x), y, added = _layer(op, ctx), new_planes(op, ctx), ctx.added
    if layer is None:
        return None
    epilogue = Epilogue(
        next(iter(ctx.inputs[2:]), None), added and planes(ctx, op, added), ctx.floor(ctx.after)
    )
    (layer.forward if isinstance(op, Conv) else layer.backward)(x, y, epilogue)
    ctx.label = "cublas" if any(isinstance(launch, Product) for launch in ctx.launches) else "depthwise"
    return [from_planes(ctx, op, y)]


@CUDA.kernel("ConvGradient", "ConvTransposeGradient")
def conv_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (layer, x), is_conv = _layer(op.forward, ctx), isinstance(op.forward, Conv)
    if layer is None:
        return None
    dy, names = planes(ctx, op.forward, ctx.inputs[2]), [port.name for port in op.signature.outputs]
    grads = [from_planes(ctx, op.forward, layer.filter_gradient(*((x, dy) if is_conv else (dy, x))))]
    if "db" in names:
        grads.append(
            reduce_axes(ctx, "Sum", reduce_axes(ctx, "Sum", _flat(dy), [2]).reshaped(*dy.shape[:2]), [0])
        )
    if any(ctx.wanted[len(grads) :]):
        dx = Buffer.new(x.shape)
        (layer.backward if is_conv else layer.forward)(dy, dx, Epilogue())
        grads.append(from_planes(ctx, op.forward, dx))
    ctx.label = "cublas"
    return grads


def _product(ctx: LoweringContext, a: Buffer, b: Buffer, shape: Shape) -> Buffer:
    y, batch_of_one = Buffer.new(shape), [x.reshaped(1, *x.shape) for x in (a, b)]
    ctx.launches.append(Product(batch_of_one[0], batch_of_one[1], y.reshaped(1, a.shape[0], b.shape[1])))
    ctx.label = "cublas"
    return y


def _as_matrix(x: Buffer, axis: int, transposed: bool = False) -> Buffer:
    return x.reshaped(*as_matrix(x.shape, axis)).transpose((1, 0) if transposed else (0, 1))


@CUDA.kernel("FC", after=ADDED_THEN_RELU)
def fully_connected(op: FC, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w, *bias = ctx.inputs
    y = _product(ctx, _as_matrix(x, op.axis), _as_matrix(w, op.axis_w, True), ctx.outputs[0].shape)
    rows = y.reshaped(*as_matrix(y.shape, -1), 1)
    Epilogue(next(iter(bias), None), ctx.added, ctx.floor(ctx.after)).write(ctx, rows, rows)
    return [y]


@CUDA.kernel("FCGradient")
def fully_connected_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w, dy = ctx.inputs
    dw = _product(ctx, _as_matrix(dy, -1, True), _as_matrix(x, op.forward.axis), w.shape)
    grads = [dw, reduce_axes(ctx, "Sum", _as_matrix(dy, -1), [0])]
    if any(ctx.wanted[2:]):
        grads.append(_product(ctx, _as_matrix(dy, -1), _as_matrix(w, op.forward.axis_w), x.shape))
    return grads


@CUDA.kernel("MatMul")
def matmul(op: MatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b = map(_as_matrix, ctx.inputs, (op.axis_a, op.axis_b), (op.trans_a, op.trans_b))
    return [_product(ctx, a, b, ctx.outputs[0].shape)]
