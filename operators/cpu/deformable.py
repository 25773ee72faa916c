"""DeformConv's bilinear reads, with channels last. An ordinary convolution does the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import Floats, advance, lane, load, splat, store, total
from recaffe.operators.cpu.launch import NUMBA, launch, split_range, task_count
from recaffe.operators.gradient import Gradient
from recaffe.operators.layout import channels_first, channels_last
from recaffe.operators.nn.deformable import DeformPatches


class _Axis(NamedTuple):
    size: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int


class _Geometry(NamedTuple):
    down: _Axis
    across: _Axis
    groups: int
    depth: int  # the channels in a group


@inline
def _neighbours(axis: _Axis, output: int, tap: int, offset: float) -> tuple[int, int, float]:
    """The pixel on each side and the second's share, or -1 outside. The sum is rounded to float32."""
    at = lane(splat(output * axis.stride - axis.before + tap * axis.dilation) + offset, 0)
    if not 0 <= at < axis.size:
        return -1, -1, 0.0
    return int(at), min(int(at) + 1, axis.size - 1), at - int(at)


@inline
def _sample(g: _Geometry, offsets: Floats, row: int, column: int, group: int, tap: int) -> Any:
    """For one tap of one window: where its offsets and its result are, its four corners and two shares.

    `row` counts through all the images. The first corner is negative if the tap is outside.
    """
    i, j, pitch = tap // g.across.kernel, tap % g.across.kernel, g.groups * g.depth
    pair = 2 * (((row * g.across.output + column) * g.groups + group) * g.down.kernel * g.across.kernel + tap)
    result = ((row * g.down.kernel + i) * g.across.output + column) * g.across.kernel + j
    top, bottom, v = _neighbours(g.down, row % g.down.output, i, offsets[pair])
    left, right, u = _neighbours(g.across, column, j, offsets[pair + 1])
    above, first = row // g.down.output * g.down.size, group * g.depth
    upper, lower = (above + top) * g.across.size, (above + bottom) * g.across.size
    corners = (
        -1 if min(top, left) < 0 else (upper + left) * pitch + first,
        (upper + right) * pitch + first,
        (lower + left) * pitch + first,
        (lower + right) * pitch + first,
    )
    return pair, result * pitch + first, corners, v, u


@inline
def _weights(v: float, u: float) -> Any:
    return splat((1 - v) * (1 - u)), splat((1 - v) * u), splat(v * (1 - u)), splat(v * u)


@Microkernel
def _gather(first: int, stop: int, g: _Geometry, x: Floats, offsets: Floats, y: Floats) -> None:
    for row in range(first, stop):
        for column in range(g.across.output):
            for group in range(g.groups):
                for tap in range(g.down.kernel * g.across.kernel):
                    _, result, corners, v, u = _sample(g, offsets, row, column, group, tap)
                    weights = _weights(v, u)
                    for c in range(0, g.depth, LANES):
                        value = splat(0.0)
                        if corners[0] >= 0:
                            for k in range(4):
                                value += load(x, corners[k] + c, g.depth - c) * weights[k]
                        store(y, result + c, value, g.depth - c)


@inline
def _scatter_tap(x: Floats, dy: Floats, dx: Floats, corners: Any, v: float, u: float, depth: int) -> Any:
    """Add dy to the corners, and give the gradients of the two offsets."""
    weights = _weights(v, u)
    down = across = splat(0.0)
    for c in range(0, depth, LANES):
        count = depth - c
        grad = load(dy, c, count)
        a, b = load(x, corners[0] + c, count), load(x, corners[1] + c, count)
        p, q = load(x, corners[2] + c, count), load(x, corners[3] + c, count)
        down += grad * ((p - a) * (1 - u) + (q - b) * u)
        across += grad * ((b - a) * (1 - v) + (q - p) * v)
        for k in range(4):
            store(dx, corners[k] + c, load(dx, corners[k] + c, count) + grad * weights[k], count)
    return total(down), total(across)


@Microkernel
def _scatter(
    first: int, stop: int, g: _Geometry, x: Floats, offsets: Floats, dy: Floats, dx: Floats, doffsets: Floats
) -> None:
    """Any window may reach any pixel, so a task takes whole (image, group) pairs."""
    pixels = g.down.size * g.across.size
    for plane in range(first, stop):
        image, group = plane // g.groups, plane % g.groups
        for pixel in range(image * pixels, (image + 1) * pixels):
            for c in range(0, g.depth, LANES):
                store(dx, (pixel * g.groups + group) * g.depth + c, splat(0.0), g.depth - c)
        for row in range(image * g.down.output, (image + 1) * g.down.output):
            for column in range(g.across.output):
                for tap in range(g.down.kernel * g.across.kernel):
                    pair, result, corners, v, u = _sample(g, offsets, row, column, group, tap)
                    doffsets[pair] = doffsets[pair + 1] = 0
                    if corners[0] >= 0:
                        slopes = _scatter_tap(x, advance(dy, result), dx, corners, v, u, g.depth)
                        doffsets[pair], doffsets[pair + 1] = slopes


def _prepared(op: DeformPatches, ctx: LoweringContext) -> tuple[_Geometry, list[Buffer], list[Buffer]]:
    """The geometry, and dense inputs and outputs with their channels last."""
    inputs = [dense(ctx, channels_last(op.to_nchw(x))) for x in ctx.inputs]
    outputs = [Buffer.new(channels_last(op.to_nchw(Buffer.new(y.shape))).shape) for y in ctx.outputs]
    w, groups = op.window(inputs[0].shape[1:3]), op.deformable_group
    down, across = map(_Axis, w.size, w.output, w.kernel, w.stride, w.dilation, w.before)
    return _Geometry(down, across, groups, inputs[0].shape[3] // groups), inputs, outputs


@NUMBA.kernel("DeformPatches")
def deform_patches(op: DeformPatches, ctx: LoweringContext) -> Sequence[Buffer]:
    geometry, (x, offsets), (y,) = _prepared(op, ctx)
    first, many = split_range(x.shape[0] * geometry.down.output, task_count(ctx, y.size + 20 * offsets.size))
    launch(ctx, _gather(first, first + many, geometry, x, offsets, y))
    ctx.label = "bilinear taps"
    return [op.from_nchw(channels_first(y))]


@NUMBA.kernel("DeformPatchesGradient")
def deform_patches_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    forward = op.forward
    assert isinstance(forward, DeformPatches)
    geometry, (x, offsets, dy), grads = _prepared(forward, ctx)
    first, many = split_range(x.shape[0] * geometry.groups, task_count(ctx, dy.size + 20 * offsets.size))
    launch(ctx, _scatter(first, first + many, geometry, x, offsets, dy, *grads))
    ctx.label = "bilinear taps"
    return [forward.from_nchw(channels_first(grad)) for grad in grads]
