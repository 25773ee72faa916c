"""Operators that are a formula on some view of their inputs: its rows, its halves, or a grid of places."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import sum_to
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.base import Operator
from recaffe.operators.cuda.elementwise import decline_where, evaluate_all, with_epilogue, write_outputs
from recaffe.operators.cuda.indices import along, checked_indices
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.cuda.movement import forward_of
from recaffe.operators.cuda.products import matrix
from recaffe.operators.sequence.units import sigmoid
from recaffe.operators.spec import FLOAT32, INT64
from recaffe.operators.tensor.masks import SequenceMask
from recaffe.operators.training.updates import WeightedSumGradient


def _column(x: Buffer) -> Any:
    return tensor(x.reshaped(x.size, 1))


@CUDA.kernel("RowMul")
def scale_rows(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w = ctx.inputs
    return write_outputs(ctx, [tensor(matrix(x, 1)) * _column(w)])


@CUDA.kernel("SquareRootDivide")
def divide_rows(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    x, scale = tensor(matrix(ctx.inputs[0], 1)), _column(ctx.inputs[1]).astype(FLOAT32)
    decline_where(ctx, scale < 0)
    return write_outputs(ctx, [x / np.sqrt(np.where(scale == 0, 1, scale))])


@CUDA.kernel("ReduceTailSum")
def sum_rows(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    return write_outputs(ctx, [tensor(matrix(ctx.inputs[0], 1)).sum(1)])


@CUDA.kernel("ReduceTailSumGradient")
def sum_rows_gradient(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    x, dy = ctx.inputs
    return write_outputs(ctx, [tensor(dy.reshaped(dy.size, *[1] * (x.ndim - 1)))])


@CUDA.kernel("ExpandGradient")
def expand_gradient(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    return write_outputs(ctx, [sum_to(tensor(ctx.inputs[0]), ctx.outputs[0].shape)])


@CUDA.kernel("MeanGradient")
def mean_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return write_outputs(ctx, [tensor(ctx.inputs[0]) / op.parts] * op.parts)


@CUDA.kernel("WeightedSumGradient")
def weighted_sum_gradient(op: WeightedSumGradient, ctx: LoweringContext) -> Sequence[Buffer]:
    dy, *pairs = map(tensor, ctx.inputs)
    of_weights = [(x * dy).sum() for x in pairs[::2] * op.grad_on_w]
    return write_outputs(ctx, [*(dy * weight.reshape(()) for weight in pairs[1::2]), *of_weights])


def _halves(x: Buffer, axis: int) -> tuple[Buffer, Buffer]:
    rows = matrix(x, axis)
    return rows[:, : rows.shape[1] // 2], rows[:, rows.shape[1] // 2 :]


def _joined(ctx: LoweringContext, axis: int, *values: Any) -> Sequence[Buffer]:
    """The output that has these for its halves."""
    evaluate_all(ctx, list(zip(_halves(y := Buffer.new(ctx.outputs[0].shape), axis), values)))
    return [y]


@CUDA.kernel("Glu", "GluGradient")
def glu(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    axis = forward_of(op).dim
    value, gate = map(tensor, _halves(ctx.inputs[0], axis))
    opened = sigmoid(gate)
    if len(ctx.inputs) == 1:
        return write_outputs(ctx, [value * opened])
    dy = tensor(matrix(ctx.inputs[1], axis))
    return _joined(ctx, axis, dy * opened, dy * value * opened * (1 - opened))


@CUDA.kernel("MakeTwoClass")
def two_classes(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    x = _column(ctx.inputs[0])
    return _joined(ctx, -1, 1 - x, x)


@CUDA.kernel("MakeTwoClassGradient")
def two_classes_gradient(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    no, yes = map(tensor, _halves(ctx.inputs[0], -1))
    return write_outputs(ctx, [yes - no])


@CUDA.kernel("OneHot", any_type=True)
def one_hot(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    shape = ctx.outputs[0].shape
    return write_outputs(
        ctx, [along(shape, 1) == tensor(checked_indices(ctx, _column(ctx.inputs[0]), shape[1]))]
    )


@CUDA.kernel("SequenceMask", epilogue=True)
def sequence_mask(op: SequenceMask, ctx: LoweringContext) -> Sequence[Buffer]:
    x, grid = ctx.inputs[0], op.grid(ctx.inputs[0].shape)
    row = along(grid, 1)
    if op.mode in ("sequence", "window"):
        row = tensor(ctx.inputs[1].reshaped(ctx.inputs[1].size, 1, 1)[: grid[1]]).astype(INT64)
    y = np.where(op.is_blank(along(grid, 2) - row), 0 if op.grad else op.fill_val, tensor(x.reshaped(*grid)))
    return write_outputs(ctx, [with_epilogue(ctx, y)])
