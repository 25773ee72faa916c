"""FC and the other matrix products on cuBLAS, with their gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from recaffe.operators.arrays import sum_to
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import finish, stored
from recaffe.operators.cuda.launch import CUDA, Product
from recaffe.operators.cuda.movement import dense
from recaffe.operators.math.matrix import FC, BatchMatMul, FCTransposed, MatMul
from recaffe.operators.spec import as_matrix, broadcast_shapes


def product(ctx: LoweringContext, a: Buffer, b: Buffer) -> Buffer:
    """a @ b in one call, with NumPy's rule for the axes before the last two."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = Buffer.new((*batch, a.shape[-2], b.shape[-1]))

    def stacked(x: Buffer) -> Buffer:
        x, shape = x.broadcast_to((*batch, *x.shape[-2:])), (math.prod(batch), *x.shape[-2:])
        return x.reshape(shape) or dense(ctx, x).reshaped(*shape)

    ctx.launches.append(Product(stacked(a), stacked(b), stacked(y)))
    ctx.label = "cublas"
    return y


def _turned(x: Buffer, turn: bool = True) -> Buffer:
    return x.transpose((*range(x.ndim - 2), -1, -2)) if turn else x


def matrix(x: Buffer, axis: int, transposed: bool = False) -> Buffer:
    return _turned(x.reshaped(*as_matrix(x.shape, axis)), transposed)


def _output(ctx: LoweringContext, sums: Buffer, bias: Sequence[Buffer] = ()) -> Sequence[Buffer]:
    sums = sums.reshaped(*ctx.outputs[0].shape)
    return [finish(ctx, sums, tensor(sums) + tensor(bias[0]).ravel() if bias else tensor(sums))]


@CUDA.kernel("FC", "FCTransposed", epilogue=True)
def fully_connected(op: FC | FCTransposed, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w, *bias = ctx.inputs
    return _output(ctx, product(ctx, matrix(x, op.axis), matrix(w, op.axis_w, isinstance(op, FC))), bias)


@CUDA.kernel("FCGradient", "FCTransposedGradient")
def fully_connected_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    layer, is_plain = op.forward, isinstance(op.forward, FC)
    x, w, dy = map(matrix, ctx.inputs, (layer.axis, layer.axis_w, -1))
    makers: Sequence[Callable[[], Buffer]] = (
        lambda: product(ctx, _turned(dy), x) if is_plain else product(ctx, _turned(x), dy),
        lambda: stored(ctx, tensor(dy).sum(0)),
        lambda: product(ctx, dy, _turned(w, not is_plain)),
    )
    return [
        make().reshaped(*spec.shape) if is_wanted else Buffer.new(spec.shape)
        for make, spec, is_wanted in zip(makers, ctx.outputs, ctx.wanted)
    ]


@CUDA.kernel("MatMul", epilogue=True)
def matmul(op: MatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    return _output(
        ctx, product(ctx, *map(matrix, ctx.inputs, (op.axis_a, op.axis_b), (op.trans_a, op.trans_b)))
    )


def _factors(op: BatchMatMul, a: Buffer, b: Buffer) -> tuple[Buffer, Buffer]:
    left = a.reshaped(1, a.size) if a.ndim == 1 else _turned(a, op.trans_a)
    return left, b.reshaped(b.size, 1) if b.ndim == 1 else _turned(b, op.trans_b)


@CUDA.kernel("BatchMatMul", epilogue=True)
def batch_matmul(op: BatchMatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    return _output(ctx, product(ctx, *_factors(op, *ctx.inputs)))


@CUDA.kernel("BatchMatMulGradient")
def batch_matmul_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    layer, (a, b, dy) = op.forward, ctx.inputs
    left, right = _factors(layer, a, b)
    dy = dy.reshaped(*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    da: Any = sum_to(tensor(product(ctx, dy, _turned(right))), left.shape)
    db: Any = sum_to(tensor(product(ctx, _turned(left), dy)), right.shape)
    return [
        dense(ctx, _turned(stored(ctx, grad), turn)).reshaped(*x.shape)
        for grad, turn, x in ((da, layer.trans_a, a), (db, layer.trans_b, b))
    ]
