"""Evaluating expressions, and the one kernel of all element-wise operators, made from their references."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import (
    Expression,
    Sum,
    formulas,
    rewritten,
    shortened,
    tensor,
    tensors_of,
)
from recaffe.operators.backend.kernel import KernelDef, LoweringContext
from recaffe.operators.base import Operator, as_tuple
from recaffe.operators.cuda.generated import elementwise_kernel, reducing_kernel
from recaffe.operators.cuda.launch import CUDA, FLAG, Groups, Launch, per_group
from recaffe.operators.cuda.scalars import UNROLL
from recaffe.operators.cuda.source import Source, Target, is_stored, placeholders
from recaffe.operators.cuda.templates import THREADS
from recaffe.operators.spec import FLOAT32, Shape, Spec, broadcast_shapes
from recaffe.operators.symbolic import power_of_two

_MOST_TENSORS, _MOST_TARGETS = 24, 8  # of one launch
_MOST_SUMS = 2  # of one launch; more would not fit a large block's registers


def evaluate(ctx: LoweringContext, y: Buffer, value: Expression) -> Buffer:
    """Write an expression, which is broadcast to y's shape."""
    evaluate_all(ctx, [(y, value)])
    return y


def evaluate_all(ctx: LoweringContext, stores: Sequence[tuple[Target, Expression]]) -> None:
    """In one pass. The buffers have one shape, and all values are broadcast to that."""
    _launch(ctx, [y for y, _ in stores], _ready(ctx, [value for _, value in stores]))


def _launch(ctx: LoweringContext, targets: Sequence[Target], values: Sequence[Expression]) -> None:
    first = next((y for y in targets if isinstance(y, Buffer)), Buffer.new(values[0].shape))
    if not first.size:
        return
    source, given = Source(), placeholders([value.dtype for value in values])
    source.define("values", first.shape, [first.order], returns=values)
    source.define("store", first.shape, [first.order], stores=list(zip(targets, given)), takes_tuple=True)
    streams = sum(x.shape == first.shape and not x.source.is_broadcast for x in tensors_of(values))
    kernel = elementwise_kernel(source.text, max(1, UNROLL // power_of_two(max(streams, len(values)))))
    blocks = -(-first.size // (THREADS * kernel.unroll))
    ctx.launches.append(Launch(kernel, blocks, THREADS, (first.size, tuple(source.arguments))))


def stored(ctx: LoweringContext, value: Expression, faults: Iterable[Expression] = ()) -> Buffer:
    """A dense buffer of its values. Where a fault is true, the kernel declines."""
    checks: list[tuple[Target, Expression]] = [(FLAG, fault) for fault in faults]
    if is_stored(value) and not checks:
        return _ready(ctx, [value])[0].source  # type: ignore[no-any-return]
    evaluate_all(ctx, [(y := Buffer.new(value.shape, value.dtype), value), *checks])
    return y


def decline_where(ctx: LoweringContext, fault: Expression) -> None:
    evaluate_all(ctx, [(FLAG, fault)])


def reduced(
    ctx: LoweringContext,
    terms: Sequence[Any],
    axes: Iterable[int],
    then: Callable[..., Any] = lambda *totals: totals,
    maximum: bool = False,
) -> list[Any]:
    """The sums or maxima of one or two terms over `axes`, which are kept; or what `then` makes of those."""
    axes, values = tuple(axes), as_tuple(then(*placeholders([FLOAT32] * len(terms))))
    shape = Spec(broadcast_shapes(terms[0].shape, terms[-1].shape)).without(axes, True).shape
    outputs = [Buffer.new(shape, value.dtype) for value in values]
    _reduce(ctx, terms, axes, list(zip(outputs, _ready(ctx, values))), maximum)
    return list(map(tensor, outputs))


def _reduce(
    ctx: LoweringContext,
    terms: Sequence[Expression],
    axes: Shape,
    stores: Sequence[tuple[Buffer, Expression]],
    maximum: bool = False,
) -> None:
    shape, source, y = broadcast_shapes(terms[0].shape, terms[-1].shape), Source(), stores[0][0]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    source.define("terms", shape, [kept, sorted(axes)], returns=_ready(ctx, terms))
    source.define("finish", y.shape, [range(y.ndim)], stores=stores, takes_tuple=True)
    length, inner = math.prod(shape[axis] for axis in axes), math.prod(shape[max(axes, default=-1) + 1 :])
    kernel = reducing_kernel(source.text, len(terms), maximum)
    per_group(ctx, kernel, Groups(y.size, length, inner), *source.arguments)


def _ready(ctx: LoweringContext, values: Sequence[Expression]) -> list[Expression]:
    """With their sums worked out, and as many of their parts as it takes to leave one short kernel."""
    while sums := _innermost_sums(ctx, values):
        alike = [
            each for each in sums if (each.terms.shape, each.axes) == (sums[0].terms.shape, sums[0].axes)
        ]
        terms, axes, totals = zip(*alike[:_MOST_SUMS])
        _reduce(ctx, terms, axes[0], list(zip(totals, placeholders([FLOAT32] * len(terms)))))

    def store(part: Expression) -> Buffer:
        _launch(ctx, [y := Buffer.new(part.shape, part.dtype)], [part])
        return y

    return shortened(values, _MOST_TENSORS, store)


def _innermost_sums(ctx: LoweringContext, values: Sequence[Expression]) -> list[Sum]:
    """Those that no launch has written, and that wait for no other."""
    found, waiting = list[Sum](), _sums_in(values)
    written = {block for launch in ctx.launches for block in launch.blocks()} if waiting else set()
    seen = set(written)
    while waiting:
        if (each := waiting.pop()).total.block not in seen:
            seen.add(each.total.block)
            inner = [other for other in _sums_in([each.terms]) if other.total.block not in written]
            found, waiting = found + [each] * (not inner), waiting + inner
    return found[::-1]


def _sums_in(values: Sequence[Expression]) -> list[Sum]:
    return [x.summed for x in tensors_of(values) if x.summed]


def write_outputs(
    ctx: LoweringContext, values: Sequence[Any], faults: Sequence[Expression] = ()
) -> list[Buffer]:
    """Compute those that are wanted. All that have one shape share a pass, as do faults of one value.

    Each is broadcast to its output's shape, unless it has the size of that already.
    """
    specs, wanted = ctx.outputs[: len(values)], [k for k, is_wanted in enumerate(ctx.wanted) if is_wanted]
    outputs = [Buffer.new(x.shape if x.size == y.size else y.shape, y.dtype) for x, y in zip(values, specs)]
    waiting = dict(zip(wanted, _ready(ctx, [values[k].astype(specs[k].dtype) for k in wanted])))
    for k in wanted:
        if is_stored(waiting[k]) and waiting[k].shape == outputs[k].shape:
            outputs[k] = waiting.pop(k).source
    checks: list[tuple[Target, Expression]] = [(FLAG, fault) for fault in faults]
    while waiting or checks:
        group = [k for k in waiting if outputs[k].shape == outputs[next(iter(waiting))].shape]
        evaluate_all(ctx, [*((outputs[k], waiting.pop(k)) for k in group[:_MOST_TARGETS]), *checks])
        checks = []
    return [y.reshaped(*spec.shape) for y, spec in zip(outputs, specs)]


def with_epilogue(ctx: LoweringContext, value: Any) -> Any:
    """The operator's first output, which may have its axes split, after whatever was fused behind it."""
    if ctx.epilogue is None:
        return value
    unwritten = Buffer.new(ctx.outputs[0].shape)
    whole = ctx.epilogue(tensor(unwritten)).reshape(value.shape)
    return rewritten(
        [whole], lambda x: value if x.name == "tensor" and x.source.block is unwritten.block else x
    )[0]


def finish(ctx: LoweringContext, sums: Buffer, value: Expression) -> Buffer:
    """The pass after a product, if it needs one. `value` is its first output, in terms of `sums`."""
    value = with_epilogue(ctx, value)
    return evaluate(ctx, sums, value) if sums.is_dense and not is_stored(value) else stored(ctx, value)


def generate(op: Operator, ctx: LoweringContext) -> Sequence[Buffer]:
    return write_outputs(ctx, formulas(op, list(map(ctx.expression, ctx.inputs)), ctx.outputs))


CUDA.elementwise = KernelDef(CUDA, generate, any_type=True)
