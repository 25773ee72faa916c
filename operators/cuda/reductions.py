"""Reductions and their gradients."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import (
    CUDA,
    FLAG,
    Groups,
    OptionalTensor,
    mapped,
    optional,
    per_element,
    per_group,
    read,
)
from recaffe.operators.cuda.movement import dense
from recaffe.operators.cuda.scalars import (
    INFINITY,
    ONE,
    ZERO,
    Divisor,
    Pointer,
    Real,
    device_function,
    divide,
    f32,
    narrow,
)
from recaffe.operators.cuda.templates import Map, PerElement, PerGroup
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.reductions import REDUCTIONS, Reduction
from recaffe.operators.spec import Shape

# Every reduction is the sum or the maximum of a term, and then a function of that and of the count.
_RULES: dict[str, tuple[Callable[[Real], Real], Callable[[Real, Real], Real]]] = {
    "Sum": (lambda x: x, lambda total, count: total),
    "Mean": (lambda x: x, lambda total, count: total / count),
    "Max": (lambda x: x, lambda total, count: total),
    "Min": (lambda x: -x, lambda total, count: -total),
    "L1": (lambda x: abs(x), lambda total, count: total),
    "L2": (lambda x: x * x, lambda total, count: math.sqrt(total)),
}
# An input's gradient. Min's is Max's.
_SLOPES: dict[str, Callable[[Real, Real, Real, Real], Real]] = {
    "Sum": lambda dy, x, y, count: dy,
    "Mean": lambda dy, x, y, count: dy / count,
    "Max": lambda dy, x, y, count: dy if x == y else ZERO,
    "L1": lambda dy, x, y, count: dy * (ONE if x > ZERO else -ONE if x < ZERO else x),
    "L2": lambda dy, x, y, count: dy * (x / y if y > ZERO else ZERO),
}


class Reduced(NamedTuple):
    """A tensor seen as (outer, length, inner). Of each result's values, the first `lengths` count."""

    length: Divisor
    inner: Divisor
    lengths: OptionalTensor


@functools.cache
def _reducing(name: str) -> PerGroup:
    term, result = device_function(_RULES[name][0]), device_function(_RULES[name][1])
    maximum = name in ("Max", "Min")
    nothing = -INFINITY if maximum else ZERO

    def reduce(group: int, k: int, x: Pointer, axes: Reduced, y: Pointer) -> tuple[Real]:
        outer, column = divide(group, axes.inner)
        value = term(x[narrow((outer * axes.length.size + k) * axes.inner.size + column)])
        return (value if k < narrow(read(axes.lengths, group)) else nothing,)

    def finish(group: int, totals: tuple[Real], x: Pointer, axes: Reduced, y: Pointer) -> None:
        count = read(axes.lengths, group)
        y[group] = result(totals[0], f32(count)) if count else ZERO

    return PerGroup(reduce, name, finish=device_function(finish), maximum=maximum)


@PerElement
def _check_lengths(i: int, lengths: Pointer, most: int, flag: Pointer) -> None:
    if not 0 <= lengths[i] <= most:
        flag[0] = 1


def _arrangement(shape: Shape, axes: Iterable[int]) -> tuple[list[int], Shape]:
    """An order of the axes that groups them as (outer, reduced, inner), and those three sizes."""
    reduced = sorted(axes)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    after = [axis for axis in kept if axis > max(reduced, default=-1)]
    groups = [axis for axis in kept if axis not in after], reduced, after
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return [axis for group in groups for axis in group], sizes


def _as_three_axes(ctx: LoweringContext, x: Buffer, axes: Iterable[int]) -> Buffer:
    order, sizes = _arrangement(x.shape, axes)
    return dense(ctx, x.transpose(order)).reshaped(*sizes)


def _reduced(ctx: LoweringContext, sizes: Shape, lengths: Buffer | None) -> Reduced:
    if lengths:
        per_element(ctx, _check_lengths, lengths.size, lengths, sizes[1], FLAG)
    return Reduced(Divisor.of(sizes[1]), Divisor.of(sizes[2]), optional(ctx, lengths, np.int32(sizes[1])))


def reduce_axes(
    ctx: LoweringContext, name: str, x: Buffer, axes: Iterable[int], lengths: Buffer | None = None
) -> Buffer:
    """A flat buffer of the results."""
    x = _as_three_axes(ctx, x, axes)
    (outer, length, inner), y = x.shape, Buffer.new((x.size // x.shape[1],))
    groups = Groups(outer * inner, length, inner)
    per_group(ctx, _reducing(name), groups, y, x, _reduced(ctx, x.shape, lengths), y)
    return y


def sum_to(ctx: LoweringContext, x: Buffer, shape: Shape) -> Buffer:
    """Sum over the axes along which a tensor of `shape` was broadcast to give x."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return (reduce_axes(ctx, "Sum", x, axes) if axes else x).reshaped(*shape)


@CUDA.kernel(*REDUCTIONS)
def reduce(op: Reduction, ctx: LoweringContext) -> Sequence[Buffer]:
    x, *lengths = ctx.inputs
    return [reduce_axes(ctx, op.kind, x, op.reduced_axes(x.ndim), *lengths).reshaped(*ctx.outputs[0].shape)]


@functools.cache
def _spreading(name: str) -> Map:
    slope = device_function(_SLOPES[name])

    def spread(i: int, x: Pointer, y: Pointer, dy: Pointer, axes: Reduced) -> tuple[int, Real]:
        rest, column = divide(i, axes.inner)
        outer, k = divide(rest, axes.length)
        group = narrow(outer * axes.inner.size + column)
        count = narrow(read(axes.lengths, group))
        grad = slope(dy[group], x[i] if uses_values else ZERO, y[group], f32(count))
        return i, grad if k < count else ZERO

    uses_values = name not in ("Sum", "Mean")
    return Map(spread, name)


@CUDA.kernel(*(f"{name}Gradient" for name in REDUCTIONS))
def reduce_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    assert isinstance(op.forward, Reduction)
    given, shape = op.named(ctx.inputs), ctx.outputs[0].shape
    axes, dy = op.forward.reduced_axes(len(shape)), given["dy"]
    order, sizes = _arrangement(shape, axes)
    x, y = (_as_three_axes(ctx, given["x"], axes), given["y"]) if "y" in given else (dy, dy)
    kernel, dx = _spreading(op.forward.kind.replace("Min", "Max")), Buffer.new(shape, order=order)
    return [dense(ctx, mapped(ctx, kernel, dx, x, y, dy, _reduced(ctx, sizes, given.get("lengths"))))]
