"""Softmax, and the losses that are made of it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import decline_where, reduced, with_epilogue, write_outputs
from recaffe.operators.cuda.indices import along, checked_indices, picked
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.nn.losses import IGNORED
from recaffe.operators.nn.softmax import Softmax
from recaffe.operators.nn.softmax_losses import ByPixel, ByRow
from recaffe.operators.onnx.forms import OnnxLogSoftmax
from recaffe.operators.spec import FLOAT32, INT64, Shape, as_matrix


def _exponentials(ctx: LoweringContext, x: Buffer, axes: Shape) -> tuple[Any, Any]:
    """The largest value along `axes`, and the sum of exp(x - that)."""
    (largest,) = reduced(ctx, [tensor(x)], axes, maximum=True)
    return largest, reduced(ctx, [np.exp(tensor(x) - largest)], axes)[0]


@CUDA.kernel("Softmax", epilogue=True)
def softmax(op: Softmax, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,) = ctx.inputs
    largest, total = _exponentials(ctx, x, tuple(range(op.axis % x.ndim, x.ndim)))
    return write_outputs(ctx, [with_epilogue(ctx, np.exp(tensor(x) - largest) / total)])


@CUDA.kernel("OnnxLogSoftmax")
def log_softmax(op: OnnxLogSoftmax, ctx: LoweringContext) -> Sequence[Buffer]:
    """A term that is 1 is left to log1p, which keeps the digits of the others."""
    x, axes = tensor(ctx.inputs[0]), (op.axis % ctx.inputs[0].ndim,)
    shifted = x - reduced(ctx, [x], axes, maximum=True)[0]
    terms = [np.where(shifted == 0, 0, np.exp(shifted)), (shifted == 0).astype(FLOAT32)]
    (log,) = reduced(ctx, terms, axes, lambda others, ties: np.log1p(others + (ties - 1)))
    return write_outputs(ctx, [shifted - log])


class _Cases(NamedTuple):
    """What is classified. Its scores are seen as (outer, classes, inner), and the rest broadcasts to that."""

    shape: Shape
    labels: Any  # valid classes, or probabilities
    weights: Any
    counted: Any  # each case's part of what the loss is divided by


def _cases(
    op: ByRow | ByPixel, ctx: LoweringContext, x: Buffer, labels: Buffer, weights: Sequence[Buffer]
) -> _Cases:
    shape = (
        (*as_matrix(x.shape, op.axis), 1) if isinstance(op, ByRow) else (*x.shape[:2], math.prod(x.shape[2:]))
    )
    each = shape[0], 1, shape[2]
    ones = (along(each, 0) >= 0).astype(FLOAT32)
    weight = tensor(weights[0].reshaped(*each)) if weights else ones
    if isinstance(op, ByPixel):
        classes = tensor(labels.reshaped(*each)).astype(INT64)
        weight = np.where(classes == IGNORED, 0, weight)
        return _Cases(
            shape,
            tensor(checked_indices(ctx, np.where(classes == IGNORED, 0, classes), shape[1])),
            weight,
            weight,
        )
    counted = ones if op.average_by_batch_size else weight
    if not op.label_prob:
        return _Cases(
            shape, tensor(checked_indices(ctx, tensor(labels.reshaped(*each)), shape[1])), weight, counted
        )
    chances = tensor(labels.reshaped(*shape))
    decline_where(ctx, (chances < 0) | ~(abs(chances.sum(1, keepdims=True) - 1) < 1e-3))
    return _Cases(shape, chances, weight, counted)


def _share(op: ByRow | ByPixel, value: Any, total: Any) -> Any:
    return np.where(total == 0, 0, value * (op.scale / total))


@CUDA.kernel("SoftmaxWithLoss", "SpatialSoftmaxWithLoss")
def softmax_with_loss(op: ByRow | ByPixel, ctx: LoweringContext) -> Sequence[Buffer]:
    x, labels, *weights = ctx.inputs
    cases = _cases(op, ctx, x, labels, weights)
    scores = x.reshaped(*cases.shape)
    largest, total = _exponentials(ctx, scores, (1,))
    is_spread = cases.labels.dtype == FLOAT32
    logs = (tensor(scores) if is_spread else picked(scores, cases.labels)) - largest - np.log(total)
    logs = np.maximum(logs, op.least_log)
    logs = (cases.labels * logs).sum(1, keepdims=True) if is_spread else logs
    costs = np.where(cases.weights * op.scale == 0, 0, -logs * cases.weights)
    (loss,) = reduced(ctx, [costs, cases.counted], range(3), lambda cost, count: _share(op, cost, count))
    return write_outputs(ctx, [np.exp(tensor(scores) - largest) / total, loss])


@CUDA.kernel("SoftmaxWithLossGradient", "SpatialSoftmaxWithLossGradient")
def softmax_with_loss_gradient(op: ByRow | ByPixel, ctx: LoweringContext) -> Sequence[Buffer]:
    x, labels, *weights, chances, dloss = ctx.inputs
    cases = _cases(op, ctx, x, labels, weights)
    (gain,) = reduced(
        ctx, [cases.counted], range(3), lambda count: _share(op, tensor(dloss.reshaped()), count)
    )
    wanted = cases.labels if cases.labels.dtype == FLOAT32 else along(cases.shape, 1) == cases.labels
    slopes = tensor(chances.reshaped(*cases.shape)) - wanted.astype(FLOAT32)
    return write_outputs(ctx, [slopes * (cases.weights * gain)])
