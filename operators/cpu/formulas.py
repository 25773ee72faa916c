"""The one kernel of all element-wise operators, which is generated from their references."""

from collections.abc import Sequence

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import (
    Expression,
    NotElementwise,
    formulas,
    shortened,
    tensor,
    tensors_of,
)
from recaffe.operators.backend.kernel import KernelDef, LoweringContext
from recaffe.operators.base import Operator
from recaffe.operators.cpu.elementwise import copy, dense, evaluate, evaluate_all, reshaped
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.spec import FLOAT32, Shape

_MOST_TENSORS = 16  # in one loop


def generate(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    try:
        values = formulas(op, list(map(ctx.expression, ctx.inputs)), ctx.outputs)
    except NotElementwise:  # it flattens a tensor that is not laid out for that
        inputs = [
            ctx.expression(x) if x.block in ctx.prologues else tensor(dense(ctx, x)) for x in ctx.inputs
        ]
        values = formulas(op, inputs, ctx.outputs)
    return write_outputs(ctx, values)


NUMBA.elementwise = KernelDef(NUMBA, generate, any_type=True)


def write_outputs(ctx: LoweringContext, values: Sequence[Expression]) -> list[Buffer]:
    """Compute those that are wanted. All that have one shape share a loop."""
    outputs = [Buffer.new(spec.shape, spec.dtype) for spec in ctx.outputs]
    wanted = [k for k, is_wanted in enumerate(ctx.wanted) if is_wanted]
    waiting = dict(zip(wanted, _ready(ctx, [values[k] for k in wanted], set())))
    for k in wanted:
        if waiting[k].name == "tensor":
            outputs[k] = waiting.pop(k).source
    while waiting:
        first = next(iter(waiting.values()))
        group = {k: waiting.pop(k) for k, y in list(waiting.items()) if y.shape == first.shape}
        order = _order(ctx, list(group.values()))
        for k, y in group.items():
            is_main = k == 0 and y.shape == ctx.outputs[0].shape
            outputs[k] = ctx.output(order) if is_main else Buffer.new(y.shape, y.dtype, order)
        evaluate_all(ctx, [outputs[k] for k in group], list(group.values()))
    return [reshaped(ctx, y, *spec.shape) for y, spec in zip(outputs, ctx.outputs)]


def _order(ctx: LoweringContext, values: Sequence[Expression]) -> Shape:
    """A result will have to be dense, as must all but floats for the kernels that read them."""
    whole = (x.source for x in tensors_of(values) if x.shape == values[0].shape)
    if any(y.dtype != FLOAT32 for y in values) or (ctx.gives_result and any(x.is_dense for x in whole)):
        return tuple(range(values[0].ndim))
    return values[0].order


def _ready(ctx: LoweringContext, values: Sequence[Expression], summed: set[object]) -> list[Expression]:
    """With their sums worked out, and as many of their parts as it takes to leave one short loop."""
    for terms, axes, total in (x.summed for x in tensors_of(values) if x.summed):
        if total.block not in summed:
            summed.add(total.block)
            copy(ctx, reduce_axes(ctx, "Sum", _ready(ctx, [terms], summed)[0], axes), total)
    return shortened(values, _MOST_TENSORS, lambda x: evaluate(ctx, Buffer.new(x.shape, x.dtype, x.order), x))
