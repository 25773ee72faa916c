"""LRN and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import CUDA, per_element
from recaffe.operators.cuda.movement import from_planes, planes
from recaffe.operators.cuda.scalars import ZERO, Pointer
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.cuda.windows import pixel_of
from recaffe.operators.nn.lrn import LRN
from recaffe.operators.spec import Shape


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


def _respond(op: LRN, ctx: LoweringContext) -> tuple[list[Buffer], tuple[Any, ...]]:
    """x, y and the scales, channels first; and the kernels' settings."""
    x = planes(ctx, op, ctx.inputs[0])
    settings = (*x.shape[:2], math.prod(x.shape[2:])), op.size, (op.alpha / op.size, op.beta, op.bias)
    outputs = [Buffer.new(x.shape), Buffer.new(x.shape)]
    per_element(ctx, _local_response, x.size, x, *settings, *outputs)
    return [x, *outputs], settings


@CUDA.kernel("LRN")
def lrn(op: LRN, ctx: LoweringContext) -> Sequence[Buffer]:
    return [from_planes(ctx, op, y) for y in _respond(op, ctx)[0][1 : 2 + any(ctx.wanted[1:])]]


@CUDA.kernel("LRNGradient")
def lrn_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, y, scales), settings = _respond(op.forward, ctx)
    dy, dx = planes(ctx, op.forward, ctx.inputs[2]), Buffer.new(x.shape)
    per_element(ctx, _local_response_back, dx.size, x, y, scales, dy, *settings, dx)
    return [from_planes(ctx, op.forward, dx)]
