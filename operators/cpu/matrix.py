"""FC, its gradient, and the products of plain matrices."""

from collections.abc import Sequence

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import in_rows, reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights, multiply, split_product
from recaffe.operators.cpu.launch import NUMBA, launch
from recaffe.operators.cpu.records import rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.matrix import FC, FCTransposed, MatMul
from recaffe.operators.spec import as_matrix


def _matrix(ctx: LoweringContext, x: Buffer, axis: int, transposed: bool = False) -> Buffer:
    return reshaped(ctx, x, *as_matrix(x.shape, axis)).transpose((1, 0) if transposed else (0, 1))


def _multiply(ctx: LoweringContext, x: Buffer, w: Buffer, out: Epilogue) -> Buffer:
    x, weights = in_rows(ctx, x), PackedWeights.pack(ctx, w.reshaped(1, *w.shape))
    tasks = split_product(ctx, x.size // w.shape[0], 4 * w.shape[0], weights, bool(out.tail))
    launch(ctx, *multiply(ctx, rows_of(ctx, x, tasks[0]), x.view(w.shape[:1], (1,)), weights, out, tasks))
    ctx.label = "gemm"
    return out.y


def _plain_product(ctx: LoweringContext, x: Buffer, w: Buffer) -> Buffer:
    return _multiply(ctx, x, w, Epilogue(Buffer.new((x.shape[0], w.shape[1]))))


def product(ctx: LoweringContext, x: Buffer, w: Buffer, bias: Sequence[Buffer] = ()) -> Buffer:
    """The operator's output: x @ w + bias for a matrix w, and whatever was fused after that."""
    shape, spec = (*x.shape[:-1], w.shape[1]), ctx.outputs[0]
    is_its_shape = shape == spec.shape
    y = ctx.output(range(spec.ndim)) if is_its_shape else Buffer.new(shape)
    _multiply(ctx, x, w, Epilogue.of(ctx, y, bias, lambda tensor: reshaped(ctx, tensor, *shape)))
    return y if is_its_shape else y.reshaped(*spec.shape)


@NUMBA.kernel("FC", "FCTransposed", epilogue=True)
def fully_connected(op: FC | FCTransposed, ctx: LoweringContext) -> Sequence[Buffer]:
    x, w, *bias = ctx.inputs
    rows = reshaped(ctx, x, *x.shape[: op.axis], as_matrix(x.shape, op.axis)[1])
    return [product(ctx, rows, _matrix(ctx, w, op.axis_w, isinstance(op, FC)), bias)]


@NUMBA.kernel("FCGradient")
def fully_connected_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    assert isinstance(op.forward, FC)
    x, w, dy = ctx.inputs
    dy = _matrix(ctx, dy, -1)
    db = reduce_axes(ctx, "Sum", dy, [0])
    grads = [_plain_product(ctx, dy.transpose((1, 0)), _matrix(ctx, x, op.forward.axis)), db]
    if any(ctx.wanted[2:]):
        grads.append(_plain_product(ctx, dy, _matrix(ctx, w, op.forward.axis_w)))
    return [grad.reshaped(*spec.shape) for grad, spec in zip(grads, ctx.outputs)]


@NUMBA.kernel("MatMul", epilogue=True)
def matmul(op: MatMul, ctx: LoweringContext) -> Sequence[Buffer]:
    a, b = ctx.inputs[:2]
    return [product(ctx, _matrix(ctx, a, op.axis_a, op.trans_a), _matrix(ctx, b, op.axis_b, op.trans_b))]
