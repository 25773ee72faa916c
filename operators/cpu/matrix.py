"""FC, its gradient, and the products of plain matrices."""

from collections.abc import Sequence

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import ADDED_THEN_RELU, Site
from recaffe.operators.cpu.elementwise import in_rows, reshaped
from recaffe.operators.cpu.gemm import Epilogue, PackedWeights, multiply, split_product
from recaffe.operators.cpu.launch import NUMBA, launch
from recaffe.operators.cpu.records import rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.matrix import FC, MatMul
from recaffe.operators.spec import as_matrix


def _matrix(site: Site, x: Buffer, axis: int, transposed: bool = False) -> Buffer:
    return reshaped(site, x, *as_matrix(x.shape, axis)).transpose((1, 0) if transposed else (0, 1))


def _product(site: Site, x: Buffer, w: Buffer, bias: Sequence[Buffer] = ()) -> Buffer:
    """x @ w + bias, and whatever was fused after the operator."""
    x, weights = in_rows(site, x), PackedWeights.pack(site, w.reshaped(1, *w.shape))
    y = Buffer.new((x.shape[0], w.shape[1]))
    out = Epilogue.of(site, y, bias, lambda residual: reshaped(site, residual, *y.shape))
    tasks = split_product(site, x.shape[0], 4 * x.shape[1], weights)
    launch(site, multiply(site, rows_of(site, x, tasks[0]), x[0], weights, out, tasks))
    site.label = "gemm"
    return y


@NUMBA.kernel("FC", after=ADDED_THEN_RELU)
def fully_connected(op: FC, site: Site) -> Sequence[Buffer]:
    x, w, *bias = site.inputs
    y = _product(site, _matrix(site, x, op.axis), _matrix(site, w, op.axis_w, True), bias)
    return [y.reshaped(*site.outputs[0].shape)]


@NUMBA.kernel("FCGradient")
def fully_connected_gradient(op: Gradient, site: Site) -> Sequence[Buffer]:
    assert isinstance(op.forward, FC)
    x, w, dy = site.inputs
    dy = _matrix(site, dy, -1)
    db = reduce_axes(site, "Sum", dy, [0])
    grads = [_product(site, dy.transpose((1, 0)), _matrix(site, x, op.forward.axis)), db]
    if any(site.wanted[2:]):
        grads.append(_product(site, dy, _matrix(site, w, op.forward.axis_w)))
    return [grad.reshaped(*spec.shape) for grad, spec in zip(grads, site.outputs)]


@NUMBA.kernel("MatMul", after=ADDED_THEN_RELU)
def matmul(op: MatMul, site: Site) -> Sequence[Buffer]:
    a, b = site.inputs[:2]
    y = _product(site, _matrix(site, a, op.axis_a, op.trans_a), _matrix(site, b, op.axis_b, op.trans_b))
    return [y.reshaped(*site.outputs[0].shape)]
