"""Dropout, the loss and the updates, so that a training step stays on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import apply
from recaffe.operators.cuda.launch import CUDA, FLAG, fill, per_element
from recaffe.operators.cuda.movement import forward_of
from recaffe.operators.cuda.reductions import reduce_axes
from recaffe.operators.cuda.scalars import ZERO, Pointer, Real, f32, larger
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.nn.dropout import Dropout
from recaffe.operators.nn.losses import LEAST_PROBABILITY
from recaffe.operators.spec import BOOL
from recaffe.operators.training.updates import MomentumSGDUpdate

_LEAST = f32(LEAST_PROBABILITY)
# SplitMix64, which gives the i-th random number without the ones before it.
_STEP, _FIRST_MIX, _SECOND_MIX = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@PerElement
def _draw_mask(i: int, seed: int, threshold: int, mask: Pointer) -> None:
    bits = np.uint64(seed) + np.uint64(i) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MIX
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MIX
    mask[i] = np.int64(bits >> np.uint64(40)) >= threshold


@PerElement
def _mask(i: int, x: Pointer, mask: Pointer, gain: Real, y: Pointer) -> None:
    y[i] = x[i] * (gain if mask[i] else ZERO)


@CUDA.kernel("Dropout", "DropoutGrad")
def dropout(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    settings: Dropout = forward_of(op)
    (x, *masks), y, rng = ctx.inputs, Buffer.new(ctx.outputs[0].shape), ctx.rng
    if settings.is_test:
        return [x]
    if rng is not None:
        masks = [Buffer.new(x.shape, BOOL)]
        per_element(
            ctx,
            _draw_mask,
            x.size,
            lambda: np.int64(rng.randint(1 << 62, dtype=np.int64)),
            int(settings.ratio * 2**24),
            *masks,
        )
    if not masks:
        return None
    per_element(ctx, _mask, x.size, x, *masks, 1 / (1 - settings.ratio), y)
    return [y, *masks]


@PerElement
def _cross_entropy(
    row: int, x: Pointer, labels: Pointer, classes: int, dy: Any, out: Pointer, flag: Pointer
) -> None:
    """`dy` is a pointer and whether to read it. With it, `out` is the gradient."""
    label = int(np.int64(labels[row]))
    if not 0 <= label < classes:
        flag[0] = 1
    elif dy[1]:
        out[row * classes + label] = -dy[0][row] / larger(x[row * classes + label], _LEAST)
    else:
        out[row] = -math.log(larger(x[row * classes + label], _LEAST))


@CUDA.kernel("LabelCrossEntropy", "LabelCrossEntropyGradient")
def cross_entropy(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, labels, *dy = ctx.inputs
    out = fill(ctx, Buffer.new(ctx.outputs[0].shape), 0.0)
    per_element(
        ctx,
        _cross_entropy,
        labels.size,
        x,
        labels,
        x.size // labels.size,
        ((dy or [x])[0], bool(dy)),
        out,
        FLAG,
    )
    return [out]


@CUDA.kernel("AveragedLoss")
def averaged_loss(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [reduce_axes(ctx, "Mean", ctx.inputs[0], range(ctx.inputs[0].ndim)).reshaped()]


@CUDA.kernel("AveragedLossGradient")
def averaged_loss_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, dy = ctx.inputs
    return [apply(ctx, "Mul", x.shape, dy, 1 / x.size)]


@CUDA.kernel("WeightedSum")
def weighted_sum(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    total: Any = 0.0
    for x, weight in zip(ctx.inputs[::2], ctx.inputs[1::2]):
        total = apply(ctx, "Affine", x.shape, x, weight.reshaped(), total)
    return [total]


@PerElement
def _descend(
    i: int,
    grad: Pointer,
    moment: Pointer,
    lr: Pointer,
    param: Pointer,
    momentum: Real,
    nesterov: int,
    out: Any,
) -> None:
    out[1][i] = new = momentum * moment[i] + lr[0] * grad[i]
    out[0][i] = step = new + momentum * (new - moment[i]) if nesterov else new
    out[2][i] = param[i] - step


@CUDA.kernel("MomentumSGDUpdate")
def momentum_sgd_update(op: MomentumSGDUpdate, ctx: LoweringContext) -> Sequence[Buffer]:
    outputs = tuple(Buffer.new(spec.shape) for spec in ctx.outputs)
    per_element(ctx, _descend, outputs[0].size, *ctx.inputs, op.momentum, op.nesterov, outputs)
    return outputs
