"""FC, its gradient, and the products of plain matrices."""

from collections.abc import Sequence

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped
from recaffe.operators.cpu.gemm import Epilogue, PackedWeights, multiply, split_product
from recaffe.operators.cpu.launch import NUMBA, launch
from recaffe.operators.cpu.records import rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.matrix import FC, MatMul
from recaffe.operators.spec import as_matrix


def _matrix(ctx: LoweringContext, x: Buffer, axis: int, transposed: bool = False) -> Buffer:
    return reshaped(ctx, x, *as_matrix(x.shape, axis)).transpose((1, 0) if transposed else (0, 1))


def _product(ctx: LoweringContext, x: Buffer, w: Buffer, bias: Sequence[Buffer] = ()) -> Buffer:
    """x @ w + bias, and whatever was fused after the operator."""
    x, weights = in_rows(ctx, x), PackedWeights.pack(ctx, w.reshaped(1, *w.shape))
    y = Buffer.new((x.shape[0], w.shape[1]))
    out = Epilogue.of(ctx, y, bias, lambda residual: reshaped(ctx, residual, *y.shape))
    tasks = split_product(ctx, x.shape[0], 4 * x.shape[1], weights)
    launch(ctx, multiply(ctx, rows_of(ctx, x, tasks[0]), x[0], weights, out, tasks))
    ctx.label = "gemm"
    return y


@NUMBA.kernel("FC", after=ADDED_THEN_RELU)
def fully_connected(op: FC, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w, *bias = ctx.inputs
    y = _product(ctx, _matrix(ctx, x, op.axis), _matrix(ctx, w, op.axis_w, True), bias)
    return [y.reshaped(*ctx.outputs[0].shape)]


@NUMBA.kernel("FCGradient")
def fully_connected_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    assert isinstance(op.forward, FC)
    x, w, dy = ctx.inputs
    dy = _matrix(ctx, dy, -1)
    db = reduce_axes(ctx, "Sum", dy, [0])
    grads = [_product(ctx, dy.transpose((1, 0)), _matrix(ctx, x, op.forward.axis)), db]
    if any(ctx.wanted[2:]):
        grads.append(_product(ctx, dy, _matrix(ctx, w, op.forward.axis_w)))
    return [grad.reshaped(*spec.shape) for grad, spec in zip(grads, ctx.outputs)]


@NUMBA.kernel("MatMul", after=ADDED_THEN_RELU)
def matmul(op: MatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b = ctx.inputs[:2]
    y = _product(ctx, _matrix(ctx, a, op.axis_a, op.trans_a), _matrix(ctx, b, op.axis_b, op.trans_b))
    return [y.reshaped(*ctx.outputs[0].shape)]
