"""The other losses, accuracy, and the norms that regularize and clip."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import reduced, write_outputs
from recaffe.operators.cuda.indices import along, checked_indices, picked
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.cuda.movement import forward_of
from recaffe.operators.nn.losses import LEAST_PROBABILITY, Accuracy, LogitLoss
from recaffe.operators.spec import FLOAT32, as_matrix


def _rows(x: Buffer) -> Buffer:
    """As (rows, classes, 1). A vector is one row."""
    return x.reshaped(*as_matrix(x.shape, int(x.ndim > 1)), 1)


def _column(x: Buffer) -> Any:
    return tensor(x.reshaped(x.size, 1, 1))


def _mean(ctx: LoweringContext, terms: Any, axes: Sequence[int], count: int) -> Sequence[Buffer]:
    return write_outputs(ctx, reduced(ctx, [terms], axes, lambda total: total / count))


@CUDA.kernel("LabelCrossEntropy", "LabelCrossEntropyGradient")
def label_cross_entropy(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, (labels, *dy) = _rows(ctx.inputs[0]), map(_column, ctx.inputs[1:])
    labels = tensor(checked_indices(ctx, labels, x.shape[1]))
    chosen = np.maximum(picked(x, labels), LEAST_PROBABILITY)
    y = np.where(along(x.shape, 1) == labels, -dy[0] / chosen, 0) if dy else -np.log(chosen)
    return write_outputs(ctx, [y])


@CUDA.kernel("CrossEntropy", "CrossEntropyGradient")
def cross_entropy(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, labels), dy = (tensor(_rows(each)) for each in ctx.inputs[:2]), ctx.inputs[2:]
    x = np.maximum(x, LEAST_PROBABILITY)
    return write_outputs(ctx, [-_column(dy[0]) * labels / x if dy else (-labels * np.log(x)).sum(1)])


@CUDA.kernel("SigmoidCrossEntropyWithLogits", "WeightedSigmoidCrossEntropyWithLogits")
def logit_loss(op: LogitLoss, ctx: LoweringContext) -> Sequence[Buffer]:
    x, targets, *weights = (tensor(each.reshaped(*each.shape or [1])) for each in ctx.inputs)
    return _mean(ctx, op.costs(x, targets, *weights), [x.ndim - 1], x.shape[-1])


@CUDA.kernel("SigmoidCrossEntropyWithLogitsGradient", "WeightedSigmoidCrossEntropyWithLogitsGradient")
def logit_loss_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    dy, x, *others = map(tensor, ctx.inputs)
    return write_outputs(
        ctx, [op.forward.slopes(x, *others) * dy.reshape(*dy.shape, 1) / (x.size // dy.size)]
    )


@CUDA.kernel("MarginRankingCriterion", "MarginRankingCriterionGradient")
def margin_ranking(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b, signs, *dy = (tensor(x).ravel().astype(FLOAT32) for x in ctx.inputs)
    shortfall = forward_of(op).margin - signs * (a - b)
    if not dy:
        return write_outputs(ctx, [np.maximum(shortfall, 0)])
    db: Any = np.where(shortfall < 0, 0, signs * dy[0])
    return write_outputs(ctx, [-db, db])


@CUDA.kernel("SmoothL1Loss", "SmoothL1LossGradient")
def smooth_l1(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    loss, (x, targets, inside, outside, *dy) = forward_of(op), (tensor(x).ravel() for x in ctx.inputs)
    error, weight = inside * (x - targets), outside * (loss.scale / ctx.inputs[0].shape[0])
    if dy:
        return write_outputs(ctx, [dy[0] * weight * inside * (error / loss.beta).clip(-1, 1)])
    curved = np.minimum(abs(error), loss.beta)
    return write_outputs(ctx, [(weight * (curved * curved / (2 * loss.beta) + abs(error) - curved)).sum()])


@CUDA.kernel("AveragedLoss", prologue=True)
def averaged_loss(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x = ctx.expression(ctx.inputs[0])
    return _mean(ctx, x, range(x.ndim), x.size)


@CUDA.kernel("AveragedLossGradient")
def averaged_loss_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, dy = ctx.inputs
    return write_outputs(ctx, [tensor(dy) / x.size])


@CUDA.kernel("LpNorm", "SumSqrElements", prologue=True)
def sum_of_powers(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x = ctx.expression(ctx.inputs[0])
    return _mean(ctx, abs(x) ** getattr(op, "p", 2), range(x.ndim), x.size if op.average else 1)


@CUDA.kernel("LpNormGradient", "SumSqrElementsGradient")
def sum_of_powers_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, dy = map(tensor, ctx.inputs)
    slopes = np.sign(x) if getattr(op.forward, "p", 2) == 1 else 2 * x
    return write_outputs(ctx, [slopes * (dy.reshape(()) / (x.size if op.forward.average else 1))])


@CUDA.kernel("Accuracy")
def accuracy(op: Accuracy, ctx: LoweringContext) -> Sequence[Buffer]:
    x = _rows(ctx.inputs[0])
    labels = tensor(checked_indices(ctx, _column(ctx.inputs[1]), x.shape[1]))
    scores, chosen = tensor(x), picked(x, labels)
    ahead = np.where(along(x.shape, 1) < labels, scores >= chosen, scores > chosen)
    terms = [each.astype(FLOAT32) for each in (ahead, np.isnan(scores))]
    (right,) = reduced(ctx, terms, [1], lambda rank, nans: ((rank < op.top_k) & (nans == 0)).astype(FLOAT32))
    return _mean(ctx, right, range(3), x.shape[0])
