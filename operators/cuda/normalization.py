"""InstanceNorm, SpatialBN, Softmax and LRN, with their gradients.

The two norms see x as (outer, groups, inner) and take statistics for each group: over one plane for
InstanceNorm, and over a channel's planes for SpatialBN.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.buffer import Buffer
from recaffe.operators.cuda.elementwise import apply
from recaffe.operators.cuda.launch import CUDA, per_element, per_row
from recaffe.operators.cuda.movement import copy, from_planes, planes
from recaffe.operators.cuda.reductions import reduce_axes
from recaffe.operators.cuda.shapes import (
    ONE,
    ZERO,
    PerElement,
    PerRow,
    Pointer,
    Real,
    device_function,
    f32,
    split,
)
from recaffe.operators.cuda.windows import pixel_of
from recaffe.operators.kernel import ADDED_THEN_RELU, Site
from recaffe.operators.normalization import InstanceNorm, SpatialBN
from recaffe.operators.responses import LRN, Softmax
from recaffe.operators.spec import Shape, as_matrix

# For each group: its mean, as a float32 and a small correction to that, and its 1 / sqrt(variance + epsilon).
Statistics = tuple[Pointer, Pointer, Pointer]


@device_function
def _place(group: int, k: int, shape: Shape) -> int:
    outer, inner = split(k, shape[2]) if shape[0] > 1 else (0, k)
    return (outer * shape[1] + group) * shape[2] + inner


@device_function
def _centre(x: Pointer, group: int, shape: Shape) -> Real:
    """The median of three values. Distances from it can be squared without a large mean cancelling."""
    count = shape[0] * shape[2]
    a, b = x[_place(group, count >> 2, shape)], x[_place(group, count >> 1, shape)]
    return max(min(a, b), min(max(a, b), x[_place(group, 3 * count >> 2, shape)]))


@PerRow
def _moments(group: int, k: int, x: Pointer, shape: Shape) -> tuple[Real, Real]:
    distance = x[_place(group, k, shape)] - _centre(x, group, shape)
    return distance, distance * distance


@PerElement
def _settle(
    group: int, x: Pointer, shape: Shape, sums: Pointer, epsilon: Real, out: Statistics, variances: Pointer
) -> None:
    count, centre = f32(shape[0] * shape[2]), _centre(x, group, shape)
    drift = sums[2 * group] / count
    variances[group] = variance = abs(sums[2 * group + 1] / count - drift * drift)
    out[0][group] = mean = centre + drift
    out[1][group], out[2][group] = drift - (mean - centre), ONE / math.sqrt(variance + epsilon)


@device_function
def _unit(value: Real, group: int, statistics: Statistics) -> Real:
    return (value - statistics[0][group] - statistics[1][group]) * statistics[2][group]


@PerElement
def _normalize(
    i: int, x: Pointer, shape: Shape, statistics: Statistics, channels: int, scale: Pointer, bias: Pointer,
    extra: Any, floor: Real, y: Pointer,
) -> None:  # fmt: skip
    group = split(split(i, shape[2])[0], shape[1])[1]
    channel = split(group, channels)[1]
    value = (
        _unit(x[i], group, statistics) * scale[channel] + bias[channel] + (extra[0][i] if extra[1] else ZERO)
    )
    y[i] = floor if value < floor else value


@PerRow
def _pull(
    group: int, k: int, x: Pointer, dy: Pointer, shape: Shape, statistics: Statistics
) -> tuple[Real, Real]:
    at = _place(group, k, shape)
    return dy[at] * _unit(x[at], group, statistics), dy[at]


@PerElement
def _denormalize(
    i: int, x: Pointer, dy: Pointer, shape: Shape, statistics: Statistics, channels: int, scale: Pointer,
    sums: Pointer, share: Real, dx: Pointer,
) -> None:  # fmt: skip
    group = split(split(i, shape[2])[0], shape[1])[1]
    drift = (sums[2 * group + 1] + _unit(x[i], group, statistics) * sums[2 * group]) * share
    dx[i] = (dy[i] - drift) * statistics[2][group] * scale[split(group, channels)[1]]


def _groups(op: Any, x: Buffer) -> Shape:
    batch, channels, size = *x.shape[:2], math.prod(x.shape[2:])
    return (batch, channels, size) if isinstance(op, SpatialBN) else (1, batch * channels, size)


def _measure(op: Any, site: Site, x: Buffer) -> tuple[tuple[Buffer, ...], Buffer]:
    """The statistics, and the variances."""
    shape = _groups(op, x)
    *statistics, variances = (Buffer.new(shape[1:2]) for _ in range(4))
    sums = per_row(site, _moments, shape[1], shape[0] * shape[2], x, shape)
    per_element(site, _settle, shape[1], x, shape, sums, op.epsilon, tuple(statistics), variances)
    return tuple(statistics), variances


def _given(op: SpatialBN, site: Site, mean: Buffer, var: Buffer) -> tuple[Buffer, ...]:
    rstd = apply(site, "Rsqrt", var.shape, apply(site, "Add", var.shape, var, op.epsilon))
    return mean, site.plan.table(np.zeros, mean.size, np.float32), rstd


@CUDA.kernel("InstanceNorm", "SpatialBN", after=ADDED_THEN_RELU)
def norm(op: InstanceNorm | SpatialBN, site: Site) -> Sequence[Buffer] | None:
    if isinstance(op, SpatialBN) and op.is_multi_batch:
        return None
    x, (scale, bias, *running) = planes(site, op, site.inputs[0]), site.inputs[1:]
    shape, y = _groups(op, x), Buffer.new(x.shape)
    if isinstance(op, SpatialBN) and op.is_test:
        statistics, sides = _given(op, site, *running), []
    else:
        statistics, variances = _measure(op, site, x)
        sides = [statistics[0], statistics[2]]
    if isinstance(op, SpatialBN) and sides:
        count = shape[0] * shape[2]
        for old, new, factor in (
            (running[1], variances, count / max(count - 1, 1)),
            (running[0], statistics[0], 1),
        ):
            kept = apply(site, "Mul", new.shape, old.reshaped(old.size), op.momentum)
            sides.insert(0, apply(site, "Affine", new.shape, new, factor * (1 - op.momentum), kept))
    extra = planes(site, op, site.added) if site.added else y, bool(site.added)
    per_element(
        site,
        _normalize,
        y.size,
        x,
        shape,
        statistics,
        x.shape[1],
        scale,
        bias,
        extra,
        site.floor(site.after),
        y,
    )
    return [
        from_planes(site, op, y),
        *(side.reshaped(*spec.shape) for side, spec in zip(sides, site.outputs[1:])),
    ]


@CUDA.kernel("InstanceNormGradient", "SpatialBNGradient")
def norm_gradient(op: Any, site: Site) -> Sequence[Buffer] | None:
    given, forward = op.named(site.inputs), op.forward
    if "scale_sums" in given:
        return None
    x, dy = (planes(site, forward, given[name]) for name in ("x", "dy"))
    shape, dx, fixed = _groups(forward, x), Buffer.new(x.shape), "var" in given
    statistics = (
        _given(forward, site, given["mean"], given["var"]) if fixed else _measure(forward, site, x)[0]
    )
    sums = per_row(site, _pull, shape[1], shape[0] * shape[2], x, dy, shape, statistics)
    share = 0.0 if fixed else 1 / (shape[0] * shape[2])
    per_element(
        site, _denormalize, dx.size, x, dy, shape, statistics, x.shape[1], given["scale"], sums, share, dx
    )
    totals = reduce_axes(site, "Sum", sums.reshaped(shape[1] // x.shape[1], x.shape[1], 2), [0]).reshaped(
        x.shape[1], 2
    )
    parameters = [
        copy(site, totals[:, k], Buffer.new(x.shape[1:2])).reshaped(*site.outputs[1 + k].shape)
        for k in (0, 1)
    ]
    return [from_planes(site, forward, dx), *parameters]


@CUDA.kernel("Softmax")
def softmax(op: Softmax, site: Site) -> Sequence[Buffer]:
    x = site.inputs[0].reshaped(*as_matrix(site.inputs[0].shape, op.axis))
    shifted = apply(site, "Sub", x.shape, x, reduce_axes(site, "Max", x, [1]).reshaped(x.shape[0], 1))
    powers = apply(site, "Exp", x.shape, shifted)
    y = apply(site, "Div", x.shape, powers, reduce_axes(site, "Sum", powers, [1]).reshaped(x.shape[0], 1))
    return [y.reshaped(*site.outputs[0].shape)]


@CUDA.kernel("SoftmaxGradient")
def softmax_gradient(op: Any, site: Site) -> Sequence[Buffer]:
    y, dy = (x.reshaped(*as_matrix(x.shape, op.forward.axis)) for x in site.inputs)
    average = reduce_axes(site, "Sum", apply(site, "Mul", y.shape, y, dy), [1]).reshaped(y.shape[0], 1)
    return [
        apply(site, "Mul", y.shape, y, apply(site, "Sub", y.shape, dy, average)).reshaped(
            *site.outputs[0].shape
        )
    ]


@PerElement
def _local_response(
    i: int, x: Pointer, shape: Shape, size: int, settings: Any, y: Pointer, scales: Pointer
) -> None:
    (alpha, beta, bias), channel, total = settings, pixel_of(i, shape[1], shape[2])[1], ZERO
    for other in range(max(channel - (size - 1 >> 1), 0), min(channel + (size >> 1) + 1, shape[1])):
        value = x[i + (other - channel) * shape[2]]
        total += value * value
    scales[i] = scale = bias + alpha * total
    y[i] = x[i] * math.pow(scale, -beta)


@PerElement
def _local_response_back(
    i: int,
    x: Pointer,
    y: Pointer,
    scales: Pointer,
    dy: Pointer,
    shape: Shape,
    size: int,
    settings: Any,
    dx: Pointer,
) -> None:
    (alpha, beta, _), channel, total = settings, pixel_of(i, shape[1], shape[2])[1], ZERO
    for other in range(max(channel - (size >> 1), 0), min(channel + (size - 1 >> 1) + 1, shape[1])):
        at = i + (other - channel) * shape[2]
        total += dy[at] * y[at] / scales[at]
    dx[i] = dy[i] * math.pow(scales[i], -beta) - (alpha + alpha) * beta * x[i] * total


def _respond(op: LRN, site: Site) -> tuple[list[Buffer], tuple[Any, ...]]:
    """x, y and the scales, channels first; and the kernels' settings."""
    x = planes(site, op, site.inputs[0])
    settings = (*x.shape[:2], math.prod(x.shape[2:])), op.size, (op.alpha / op.size, op.beta, op.bias)
    outputs = [Buffer.new(x.shape), Buffer.new(x.shape)]
    per_element(site, _local_response, x.size, x, *settings, *outputs)
    return [x, *outputs], settings


@CUDA.kernel("LRN")
def lrn(op: LRN, site: Site) -> Sequence[Buffer]:
    return [from_planes(site, op, y) for y in _respond(op, site)[0][1 : 2 + any(site.wanted[1:])]]


@CUDA.kernel("LRNGradient")
def lrn_gradient(op: Any, site: Site) -> Sequence[Buffer]:
    (x, y, scales), settings = _respond(op.forward, site)
    dy, dx = planes(site, op.forward, site.inputs[2]), Buffer.new(x.shape)
    per_element(site, _local_response_back, dx.size, x, y, scales, dy, *settings, dx)
    return [from_planes(site, op.forward, dx)]
