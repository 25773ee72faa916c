"""SpatialBN, with its gradient, in either order.

It takes statistics for each group, which is all of a channel's planes.
Where there are enough groups, one kernel does that and then writes the output from the cache.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import arrays
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, LoweringContext
from recaffe.operators.cuda.elementwise import stored, write_outputs
from recaffe.operators.cuda.launch import (
    CUDA,
    Groups,
    OptionalTensor,
    emit_only,
    optional,
    per_element,
    per_group,
    read,
)
from recaffe.operators.cuda.reductions import sum_to
from recaffe.operators.cuda.scalars import (
    ONE,
    ZERO,
    Divisor,
    Pointer,
    Real,
    at_least,
    device_function,
    divide,
    f32,
    narrow,
)
from recaffe.operators.cuda.templates import PerElement, PerGroup
from recaffe.operators.nn.normalization import InstanceNorm, SpatialBN
from recaffe.operators.spec import Shape


class Planes(NamedTuple):
    values: Pointer
    channels: Divisor
    pixels: Divisor
    strides: Shape  # between images, channels and pixels
    length: int  # of a group


class Statistics(NamedTuple):
    """Each has a value for each group."""

    epsilon: Real
    mean: Pointer
    residue: Pointer  # what the mean lost by being rounded to float32
    variance: Pointer
    rstd: Pointer


class Affine(NamedTuple):
    scale: Pointer
    bias: Pointer
    extra: OptionalTensor
    floor: Real


class Backward(NamedTuple):
    dy: Pointer
    scale: Pointer
    dscale: Pointer  # each group's share
    dbias: Pointer


@device_function
def _place(x: Planes, group: int, k: int) -> int:
    """Either the group or k says which image it is, and the other gives 0 for that."""
    (image, channel), (later, pixel) = divide(group, x.channels), divide(k, x.pixels)
    return narrow((image + later) * x.strides[0] + channel * x.strides[1] + pixel * x.strides[2])


@device_function
def _centre(x: Planes, group: int) -> Real:
    """The median of three values. Distances from it can be squared without a large mean cancelling."""
    a, b = x.values[_place(x, group, x.length >> 2)], x.values[_place(x, group, x.length >> 1)]
    return max(min(a, b), min(max(a, b), x.values[_place(x, group, 3 * x.length >> 2)]))


@device_function
def _settle(group: int, totals: Any, x: Planes, statistics: Statistics, _: Any) -> None:
    centre, drift = _centre(x, group), totals[0] / f32(x.length)
    statistics.mean[group] = mean = centre + drift
    statistics.residue[group] = drift - (mean - centre)
    statistics.variance[group] = variance = abs(totals[1] / f32(x.length) - drift * drift)
    statistics.rstd[group] = ONE / math.sqrt(variance + statistics.epsilon)


@device_function
def _unit(value: Real, group: int, statistics: Statistics) -> Real:
    return (value - statistics.mean[group] - statistics.residue[group]) * statistics.rstd[group]


def _forward(group: int, k: int, x: Planes, statistics: Statistics, affine: Affine) -> tuple[Real, Real]:
    distance = x.values[_place(x, group, k)] - _centre(x, group)
    return distance, distance * distance


@device_function
def _output(group: int, k: int, x: Planes, statistics: Statistics, affine: Affine) -> tuple[int, Real]:
    at, channel = _place(x, group, k), divide(group, x.channels)[1]
    value = _unit(x.values[at], group, statistics) * affine.scale[channel] + affine.bias[channel]
    return at, at_least(value + read(affine.extra, at), affine.floor)


def _backward(group: int, k: int, x: Planes, statistics: Statistics, given: Backward) -> tuple[Real, ...]:
    at = _place(x, group, k)
    distance, dy = x.values[at] - _centre(x, group), given.dy[at]
    return distance, distance * distance, dy, dy * distance


@device_function
def _settle_gradients(group: int, totals: Any, x: Planes, statistics: Statistics, given: Backward) -> None:
    _settle(group, totals, x, statistics, given)
    given.dbias[group] = totals[2]
    given.dscale[group] = (totals[3] - totals[0] / f32(x.length) * totals[2]) * statistics.rstd[group]


@device_function
def _input_gradient(
    group: int, k: int, x: Planes, statistics: Statistics, given: Backward
) -> tuple[int, Real]:
    at, gain = _place(x, group, k), statistics.rstd[group] * given.scale[divide(group, x.channels)[1]]
    drift = given.dbias[group] + _unit(x.values[at], group, statistics) * given.dscale[group]
    return at, (given.dy[at] - drift * (ONE / f32(x.length))) * gain


_normalize = PerGroup(_forward, finish=_settle, emit=_output, width=2)
_differentiate = PerGroup(_backward, finish=_settle_gradients, emit=_input_gradient, width=4)


@PerElement
def _follow(i: int, statistics: Statistics, unbiasing: Real, shares: Any, old: Any, new: Any) -> None:
    """The running mean and variance. `shares` are those of the old value and of the batch's."""
    new[0][i] = old[0][i] * shares[0] + statistics.mean[i] * shares[1]
    new[1][i] = old[1][i] * shares[0] + statistics.variance[i] * unbiasing * shares[1]


def _grouped(op: InstanceNorm | SpatialBN, x: Buffer) -> tuple[Groups, Planes, Statistics]:
    batch, channels, space = op.split(x.spec)
    pixels, images = math.prod(space), batch if isinstance(op, SpatialBN) else 1
    strides = (channels * pixels, pixels, 1) if op.order == "NCHW" else (channels * pixels, 1, channels)
    groups = Groups(batch * channels // images, images * pixels, channels if strides[1] == 1 else 1)
    planes = Planes(x, Divisor.of(channels), Divisor.of(pixels), strides, groups.length)
    return groups, planes, Statistics(op.epsilon, *(Buffer.new((groups.number,)) for _ in range(4)))


def _rstd(op: SpatialBN, ctx: LoweringContext, variance: Buffer) -> Buffer:
    return stored(ctx, 1 / np.sqrt(tensor(variance) + op.epsilon))


@CUDA.kernel("SpatialBN", after=ADDED_THEN_RELU)
def norm(op: InstanceNorm | SpatialBN, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if isinstance(op, SpatialBN) and op.is_multi_batch:
        return None
    x, scale, bias, *running = ctx.inputs
    (groups, planes, statistics), y = _grouped(op, x), Buffer.new(x.shape)
    affine = Affine(scale, bias, optional(ctx, ctx.added, ZERO), ctx.floor(ctx.after))
    if isinstance(op, SpatialBN) and op.is_test:
        exact, rstd = ctx.compiler.table(np.zeros, groups.number, np.float32), _rstd(op, ctx, running[1])
        emit_only(ctx, _normalize, groups, y, planes, Statistics(0.0, running[0], exact, exact, rstd), affine)
        return [y]
    per_group(ctx, _normalize, groups, y, planes, statistics, affine)
    sides = [statistics.mean, statistics.rstd]
    if isinstance(op, SpatialBN):
        new, shares = tuple(Buffer.new(old.shape) for old in running), (op.momentum, 1 - op.momentum)
        unbiasing = groups.length / max(groups.length - 1, 1)
        per_element(ctx, _follow, groups.number, statistics, unbiasing, shares, tuple(running), new)
        sides = [*new, *sides]
    return [y, *(side.reshaped(*spec.shape) for side, spec in zip(sides, ctx.outputs[1:]))]


@CUDA.kernel("SpatialBNGradient")
def norm_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given = op.named(ctx.inputs)
    if "scale_sums" in given:
        return None
    grads = (_fixed_gradients if "var" in given else _gradients)(op.forward, ctx, given)
    return [grad.reshaped(*spec.shape) for grad, spec in zip(grads, ctx.outputs)]


def _gradients(op: Any, ctx: LoweringContext, given: dict[str, Buffer]) -> list[Buffer]:
    (groups, planes, statistics), dx = _grouped(op, given["x"]), Buffer.new(given["x"].shape)
    channels = planes.channels.size
    shares = [Buffer.new((groups.number // channels, channels)) for _ in range(2)]
    per_group(
        ctx, _differentiate, groups, dx, planes, statistics, Backward(given["dy"], given["scale"], *shares)
    )
    return [dx, *(sum_to(ctx, share, (channels,)) for share in shares)]


def _fixed_gradients(op: SpatialBN, ctx: LoweringContext, given: dict[str, Buffer]) -> list[Buffer]:
    """For statistics that were given, and so do not depend on x."""
    x, dy = tensor(given["x"]), tensor(given["dy"])
    shape = op.channel_shape(given["mean"].size, x.ndim)
    mean, variance, scale = (tensor(given[name].reshaped(*shape)) for name in ("mean", "var", "scale"))
    rstd = 1 / np.sqrt(variance + op.epsilon)
    return write_outputs(
        ctx, [dy * scale * rstd, arrays.sum_to(dy * (x - mean) * rstd, shape), arrays.sum_to(dy, shape)]
    )
