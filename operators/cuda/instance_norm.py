"""InstanceNorm and its gradient, in either order. A plane is a group of the `Resident` template.

Moments are taken about a centre that is close to the mean, so a large mean cannot cancel the variance. Each
thread centres on its own values, and two summaries move to a common centre when they are combined.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, LoweringContext
from recaffe.operators.cuda.cooperative import CAPACITY, Resident, resident
from recaffe.operators.cuda.launch import CUDA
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
    narrow,
)
from recaffe.operators.cuda.tiles import Lane, Summary, field, held, padded
from recaffe.operators.nn.normalization import InstanceNorm

# A count, a centre, and the sums of the distances from that and of their squares. For the gradient there
# follow the sums of dy, and of dy times the distance.
Moments = tuple[Real, ...]

_DY = CAPACITY // 2  # where the gradient holds it


class Planes(NamedTuple):
    inner: int
    channels: Divisor
    scale: Pointer
    epsilon: Real


class Forward(NamedTuple):
    bias: Pointer
    floor: Real
    has_statistics: bool
    mean: Pointer
    rstd: Pointer


class Backward(NamedTuple):
    """Each plane's share."""

    dscale: Pointer
    dbias: Pointer


@device_function
def _centre(shared: Pointer, lane: Lane) -> tuple[Real, Real]:
    """The number of a thread's values, and their mean."""
    count, total, i = ZERO, ZERO, lane.first
    while i < lane.stop:
        count, total, i = count + ONE, total + held(shared, i), narrow(i + lane.step)
    return count, total / max(count, ONE)


def _forward(shared: Pointer, lane: Lane) -> Moments:
    (count, centre), distances, squares, i = _centre(shared, lane), ZERO, ZERO, lane.first
    while i < lane.stop:
        distance = held(shared, i) - centre
        distances, squares, i = distances + distance, squares + distance * distance, narrow(i + lane.step)
    return count, centre, distances, squares


def _backward(shared: Pointer, lane: Lane) -> Moments:
    (count, centre), i = _centre(shared, lane), lane.first
    distances = squares = dys = products = ZERO
    while i < lane.stop:
        distance, dy = held(shared, i) - centre, held(shared, i + _DY)
        distances, squares = distances + distance, squares + distance * distance
        dys, products, i = dys + dy, products + dy * distance, narrow(i + lane.step)
    return count, centre, distances, squares, dys, products


@device_function
def _moved(moments: Moments, centre: Real) -> tuple[Real, Real]:
    """The sums of distances and squares, about another centre."""
    shift = moments[1] - centre
    distances = moments[2] + moments[0] * shift
    return distances, moments[3] + shift * (moments[2] + distances)


@device_function
def _combine(a: Moments, b: Moments) -> Moments:
    count = a[0] + b[0]
    centre = a[1] + (b[1] - a[1]) * (b[0] / max(count, ONE))
    from_a, from_b = _moved(a, centre), _moved(b, centre)
    return count, centre, from_a[0] + from_b[0], from_a[1] + from_b[1]


def _combine_with_dy(a: Moments, b: Moments) -> Moments:
    count, centre, distances, squares = _combine(a, b)
    products = (a[5] + (a[1] - centre) * a[4]) + (b[5] + (b[1] - centre) * b[4])
    return count, centre, distances, squares, a[4] + b[4], products


@device_function
def _statistics(moments: Moments, planes: Planes) -> tuple[Real, Real]:
    """How far the mean is from the centre, and 1 / sqrt(variance + epsilon)."""
    drift = moments[2] / moments[0]
    return drift, ONE / math.sqrt(abs(moments[3] / moments[0] - drift * drift) + planes.epsilon)


@device_function
def _plane_and_channel(lane: Lane, planes: Planes) -> tuple[int, int]:
    plane = narrow(lane.outer * planes.inner + lane.column)
    return plane, divide(plane, planes.channels)[1]


@device_function
def _affine(moments: Moments, lane: Lane, is_first: bool, planes: Planes, given: Forward) -> tuple[Real, ...]:
    (drift, rstd), (plane, channel) = _statistics(moments, planes), _plane_and_channel(lane, planes)
    if is_first and given.has_statistics:
        given.mean[plane], given.rstd[plane] = moments[1] + drift, rstd
    gain = rstd * planes.scale[channel]
    # The centre and the drift stay apart, as one float32 would not hold their sum exactly enough.
    return moments[1], gain, given.bias[channel] - drift * gain


@device_function
def _output(
    shared: Pointer, place: int, leader: int, row: int, added: Real, _: Planes, given: Forward
) -> Real:
    value = (shared[place] - field(shared, leader, 0)) * field(shared, leader, 1) + field(shared, leader, 2)
    return at_least(value + added, given.floor)


@device_function
def _slopes(
    moments: Moments, lane: Lane, is_first: bool, planes: Planes, given: Backward
) -> tuple[Real, ...]:
    (drift, rstd), (plane, channel) = _statistics(moments, planes), _plane_and_channel(lane, planes)
    count, dbias, dscale = moments[0], moments[4], (moments[5] - drift * moments[4]) * rstd
    if is_first:
        given.dscale[plane], given.dbias[plane] = dscale, dbias
    slope = dscale * rstd / count
    return moments[1], slope, dbias / count - drift * slope, rstd * planes.scale[channel]


@device_function
def _input_gradient(
    shared: Pointer, place: int, leader: int, row: int, other: Real, _: Planes, __: Any
) -> Real:
    """What is left of dy by the straight line in x that fits it best, times the gain."""
    fitted = (shared[place] - field(shared, leader, 0)) * field(shared, leader, 1) + field(shared, leader, 2)
    return (shared[narrow(place + padded(_DY))] - fitted) * field(shared, leader, 3)


_normalize = Resident(_forward, Summary((ZERO,) * 4, _combine), _affine, _output, inputs=1)
_differentiate = Resident(
    _backward, Summary((ZERO,) * 6, _combine_with_dy), _slopes, _input_gradient, inputs=2
)


def _planes(op: InstanceNorm, scale: Buffer, *tensors: Buffer) -> tuple[Planes, list[Buffer]]:
    batch, channels, space = op.split(tensors[0].spec)
    outer, inner = (batch * channels, 1) if op.order == "NCHW" else (batch, channels)
    grouped = [x.reshaped(outer, math.prod(space), inner) for x in tensors]
    return Planes(inner, Divisor.of(channels), scale, op.epsilon), grouped


@CUDA.kernel("InstanceNorm", after=ADDED_THEN_RELU)
def instance_norm(op: InstanceNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    x, scale, bias = ctx.inputs
    planes, inputs = _planes(op, scale, x)
    statistics = [Buffer.new(op.split(x.spec)[:2]) for _ in range(2)]
    given = Forward(bias, ctx.floor(ctx.after), any(ctx.wanted[1:]), *statistics)
    y = resident(ctx, _normalize, inputs, ctx.added, planes, given).reshaped(*x.shape)
    return [y, *statistics][: len(ctx.outputs) if given.has_statistics else 1]


@CUDA.kernel("InstanceNormGradient")
def instance_norm_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    given = op.named(ctx.inputs)
    planes, inputs = _planes(op.forward, given["scale"], given["x"], given["dy"])
    shares = Backward(*(Buffer.new(op.forward.split(given["x"].spec)[:2]) for _ in range(2)))
    dx = resident(ctx, _differentiate, inputs, None, planes, shares)
    grads = [dx, *(sum_to(ctx, share, share.shape[1:]) for share in shares)]
    return [grad.reshaped(*spec.shape) for grad, spec in zip(grads, ctx.outputs)]
