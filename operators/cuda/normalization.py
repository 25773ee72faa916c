"""SpatialBN, LayerNorm and GroupNorm, with their gradients: a pass that measures, and one that writes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.arrays import sum_to
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import reduced, stored, with_epilogue, write_outputs
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.layout import Ordered
from recaffe.operators.nn.batch_statistics import ChannelBackpropStats, ChannelStats
from recaffe.operators.nn.normalization import GroupNorm, LayerNorm, SpatialBN
from recaffe.operators.nn.standardizing import standardize_backward
from recaffe.operators.spec import Shape
from recaffe.operators.symbolic import greatest

Norm = SpatialBN | LayerNorm | GroupNorm


class _Layout(NamedTuple):
    """The shapes in which to see x and its parameters, and the axes that are normalized."""

    shape: Shape
    parameters: Shape
    axes: Shape

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def like_x(self, x: Buffer) -> Any:
        return tensor(x.reshaped(*self.shape))

    def like_parameters(self, *buffers: Buffer) -> list[Any]:
        return [tensor(x.reshaped(*self.parameters)) for x in buffers]


def _by_channel(op: Ordered, x: Buffer) -> _Layout:
    channel = 1 if op.order == "NCHW" else x.ndim - 1
    others = tuple(axis for axis in range(x.ndim) if axis != channel)
    return _Layout(x.shape, op.channel_shape(x.shape[channel], x.ndim), others)


def _layout(op: LayerNorm | GroupNorm, x: Buffer) -> _Layout:
    """It joins no axes, as a tensor that an epilogue broadcasts could not follow that."""
    if isinstance(op, LayerNorm):
        return _Layout(x.shape, x.shape[op.axis :], tuple(range(op.axis % x.ndim, x.ndim)))
    batch, channels, space = op.split(x.spec)
    groups = op.group, channels // op.group
    if op.order == "NCHW":
        return _Layout((batch, *groups, *space), (*groups, *[1] * len(space)), tuple(range(2, x.ndim + 1)))
    return _Layout((batch, *space, *groups), groups, (*range(1, x.ndim - 1), x.ndim))


def _centre(x: Buffer, axes: Shape) -> Any:
    """The median of three values. Distances from it can be squared without a large mean cancelling."""

    def at_quarter(k: int) -> Any:
        one = {axis: slice(start := x.shape[axis] * k // 4, start + 1) for axis in axes}
        return tensor(x[tuple(one.get(axis, slice(None)) for axis in range(x.ndim))])

    a, b, c = map(at_quarter, (1, 2, 3))
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _standardize(op: Norm, ctx: LoweringContext, layout: _Layout, x: Buffer) -> Sequence[Any]:
    """x with zero mean and unit variance, the mean, the rstd and the variance, after one pass over x."""
    values, centre = layout.like_x(x), _centre(x.reshaped(*layout.shape), layout.axes)

    def statistics(total: Any, squares: Any) -> tuple[Any, ...]:
        drift = total / layout.length
        mean, variance = centre + drift, abs(squares / layout.length - drift * drift)
        residue = drift - (mean - centre)  # what rounding took from the mean
        return residue, mean, 1 / np.sqrt(variance + op.epsilon), variance

    distance = values - centre
    residue, mean, rstd, variance = reduced(ctx, [distance, distance * distance], layout.axes, statistics)
    return (values - mean - residue) * rstd, mean, rstd, variance


@CUDA.kernel("LayerNorm", "GroupNorm", epilogue=True)
def norm(op: LayerNorm | GroupNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, *affine), layout = ctx.inputs, _layout(op, ctx.inputs[0])
    y, mean, rstd, variance = _standardize(op, ctx, layout, x)
    if affine:
        scale, bias = layout.like_parameters(*affine)
        y = y * scale + bias
    spread = np.sqrt(variance + op.epsilon) if isinstance(op, LayerNorm) else rstd
    return write_outputs(ctx, [with_epilogue(ctx, y), mean, spread])


@CUDA.kernel("LayerNormGradient", "GroupNormGradient")
def norm_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    given = op.named(ctx.inputs)
    layout = _layout(op.forward, given["x"])
    (unit, _, rstd, _), dy = _standardize(op.forward, ctx, layout, given["x"]), layout.like_x(given["dy"])
    dunit = dy * layout.like_parameters(given["scale"])[0] if "scale" in given else dy
    dx = standardize_backward(unit, rstd, dunit, layout.axes)
    return write_outputs(ctx, [dx, *(sum_to(terms, layout.parameters) for terms in (dy * unit, dy))])


@CUDA.kernel("ChannelStats")
def channel_sums(op: ChannelStats, ctx: LoweringContext) -> Sequence[Buffer]:
    layout = _by_channel(op, ctx.inputs[0])
    x = layout.like_x(ctx.inputs[0])
    return write_outputs(ctx, reduced(ctx, [x, x * x], layout.axes))


def _standardize_by_sums(op: SpatialBN, layout: _Layout, x: Buffer, *sums: Buffer) -> Sequence[Any]:
    mean, mean_square = (total / (layout.length * op.num_batches) for total in layout.like_parameters(*sums))
    variance = np.maximum(mean_square - mean * mean, 0)
    rstd = 1 / np.sqrt(variance + op.epsilon)
    return (layout.like_x(x) - mean) * rstd, mean, rstd, variance


@CUDA.kernel("SpatialBN", epilogue=True)
def batch_norm(op: SpatialBN, ctx: LoweringContext) -> Sequence[Buffer]:
    x, sums, layout = ctx.inputs[0], ctx.inputs[5:], _by_channel(op, ctx.inputs[0])
    scale, bias, old_mean, old_variance = layout.like_parameters(*ctx.inputs[1:5])
    if op.is_test:
        gain = tensor(stored(ctx, scale / np.sqrt(old_variance + op.epsilon)))
        return write_outputs(ctx, [with_epilogue(ctx, (layout.like_x(x) - old_mean) * gain + bias)])
    measured = _standardize_by_sums(op, layout, x, *sums) if sums else _standardize(op, ctx, layout, x)
    (unit, mean, rstd, variance), count = measured, layout.length * op.num_batches
    pairs = (old_mean, mean), (old_variance, variance * count / greatest(count - 1, 1))
    running = [old * op.momentum + new * (1 - op.momentum) for old, new in pairs]
    return write_outputs(ctx, [with_epilogue(ctx, unit * scale + bias), *running, mean, rstd])


def _parameter_gradients(layout: _Layout, unit: Any, dy: Any) -> list[Any]:
    return [terms.sum(layout.axes, keepdims=True) for terms in (dy * unit, dy)]


@CUDA.kernel("ChannelBackpropStats")
def channel_gradients(op: ChannelBackpropStats, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, *statistics, dy), layout = ctx.inputs, _by_channel(op, ctx.inputs[0])
    mean, rstd = layout.like_parameters(*statistics)
    unit = (layout.like_x(x) - mean) * rstd
    return write_outputs(ctx, _parameter_gradients(layout, unit, layout.like_x(dy)))


@CUDA.kernel("SpatialBNGradient")
def batch_norm_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, gains, slopes, *statistics), layer = ctx.inputs, op.forward
    layout = _by_channel(layer, x)
    (scale, mean, spread, *sums), dy = layout.like_parameters(gains, *statistics), layout.like_x(slopes)
    rstd = 1 / np.sqrt(spread + layer.epsilon) if layer.is_test else spread
    unit = (layout.like_x(x) - mean) * rstd
    dscale, dbias = [total / layer.num_batches for total in sums] or _parameter_gradients(layout, unit, dy)
    dunit = dy if layer.is_test else dy - (dbias + unit * dscale) * (1 / layout.length)
    return write_outputs(ctx, [dunit * (scale * rstd), dscale, dbias])
