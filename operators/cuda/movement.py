"""Copies between layouts, and the operators that only move values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer, merged
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.base import Operator
from recaffe.operators.cuda.launch import CUDA, mapped, per_element
from recaffe.operators.cuda.scalars import ZERO, Divisor, Pointer, Real, divide, narrow, split
from recaffe.operators.cuda.templates import Map, PerElement
from recaffe.operators.layout import Ordered
from recaffe.operators.mobile.int8 import Int8
from recaffe.operators.registry import load_families, operator_type, types_derived_from
from recaffe.operators.spec import INT32, Array, Shape
from recaffe.operators.tensor.permutations import Permutation
from recaffe.operators.tensor.shapes import Concat, Split, View

_RANK = 4  # of one launch of a copy, once axes that can be joined have been


@Map
def _copy(i: int, x: Pointer, sizes: tuple[Divisor, ...], reads: Shape, writes: Shape) -> tuple[int, Real]:
    rest, d = divide(i, sizes[2])
    rest, c = divide(rest, sizes[1])
    a, b = divide(rest, sizes[0])
    value = x[narrow(a * reads[0] + b * reads[1] + c * reads[2] + d * reads[3])]
    return a * writes[0] + b * writes[1] + c * writes[2] + d * writes[3], value


def copy(ctx: LoweringContext, x: Buffer, y: Buffer) -> Buffer:
    """Copy between any two layouts. It writes y straight through, as the cache mends only scattered reads."""
    target, source = merged(y, x)
    for index in np.ndindex(source.shape[:-_RANK]) if y.size else ():
        a, b = (
            view[index].reshaped(*[1] * (_RANK - view.ndim), *view.shape[-_RANK:])
            for view in (source, target)
        )
        mapped(ctx, _copy, b, a, tuple(map(Divisor.of, a.shape[1:])), a.strides, b.strides)
    return y


def dense(ctx: LoweringContext, x: Buffer) -> Buffer:
    return x if x.is_dense else copy(ctx, x, Buffer.new(x.shape))


def planes(ctx: LoweringContext, op: Ordered, x: Buffer) -> Buffer:
    """A tensor in the operator's order, as the dense channels-first one that kernels read."""
    return dense(ctx, op.to_nchw(x))


def from_planes(ctx: LoweringContext, op: Ordered, y: Buffer) -> Buffer:
    return dense(ctx, op.from_nchw(y))


def new_planes(op: Ordered, ctx: LoweringContext, index: int = 0) -> Buffer:
    batch, channels, size = op.split(ctx.outputs[index])
    return Buffer.new((batch, channels, *size))


def forward_of(op: Any) -> Any:
    """The operator that a gradient belongs to. Any other operator is its own."""
    return getattr(op, "forward", op)


def _unquantized(base: type[Operator]) -> list[str]:
    """Quantized tensors stay on the CPU, where the rest of their operators run."""
    load_families("recaffe.operators")
    return [name for name in types_derived_from(base) if not issubclass(operator_type(name), Int8)]


@CUDA.kernel(*_unquantized(View), any_type=True)
def view(op: View, ctx: LoweringContext) -> Sequence[Buffer]:
    return [ctx.inputs[0].reshaped(*ctx.outputs[0].shape)]


@CUDA.kernel(*_unquantized(Permutation))
def permute(op: Permutation, ctx: LoweringContext) -> Sequence[Buffer]:
    return [dense(ctx, ctx.inputs[0].transpose(op.permutation(ctx.inputs[0].ndim)))]


@CUDA.kernel("Concat")
def concat(op: Concat, ctx: LoweringContext) -> Sequence[Buffer]:
    y = Buffer.new(ctx.outputs[0].shape)
    for part, piece in zip(ctx.inputs, op.pieces(y, [part.spec for part in ctx.inputs])):
        copy(ctx, part, piece)
    return [y]


@CUDA.kernel("Split")
def split_up(op: Split, ctx: LoweringContext) -> Sequence[Buffer]:
    return [copy(ctx, piece, Buffer.new(piece.shape)) for piece in op.pieces(ctx.inputs[0], ctx.outputs)]


@CUDA.kernel("ChannelShuffle", "ChannelShuffleGradient")
def channel_shuffle(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    shuffle, (x,) = forward_of(op), ctx.inputs
    groups, y = (
        shuffle.group if op is shuffle else shuffle.split(x.spec)[1] // shuffle.group,
        Buffer.new(x.shape),
    )
    copy(ctx, *shuffle.interleaving(x, y, groups))
    return [y]


@PerElement
def _select(
    i: int, x: Pointer, size: Shape, rows: Pointer, columns: Pointer, out: Shape, value: Real, y: Pointer
) -> None:
    rest, column = split(i, out[1])
    plane, row = split(rest, out[0])
    inside = rows[row] >= 0 and columns[column] >= 0
    y[i] = x[(plane * size[0] + rows[row]) * size[1] + columns[column]] if inside else value


@PerElement
def _collect(
    i: int, dy: Pointer, out: Shape, rows: Pointer, columns: Pointer, size: Shape, dx: Pointer
) -> None:
    rest, column = split(i, size[1])
    plane, row = split(rest, size[0])
    total = ZERO
    for a in range(rows[row], rows[row + 1]):
        for b in range(columns[column], columns[column + 1]):
            total += dy[(plane * out[0] + rows[a]) * out[1] + columns[b]]
    dx[i] = total


def _readers(sources: Array, size: int) -> Array:
    """For each input position, where in this same table its list of output positions starts; then the
    lists.
    """
    order = np.argsort(sources, kind="stable")
    return np.concatenate([np.searchsorted(sources[order], np.arange(size + 1)) + size + 1, order]).astype(
        INT32
    )


_SELECTIONS = ("PadImage", "ResizeNearest", "UpsampleNearest")


@CUDA.kernel(*_SELECTIONS)
def select_pixels(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if len(ctx.inputs) > 1:
        return None
    x, y = planes(ctx, op, ctx.inputs[0]), new_planes(op, ctx)
    tables = [Buffer.holding(sources.astype(INT32)) for sources in op.sources(x.shape[2:])]
    per_element(ctx, _select, y.size, x, x.shape[2:], *tables, y.shape[2:], getattr(op, "value", 0.0), y)
    return [from_planes(ctx, op, y)]


@CUDA.kernel(*(f"{name}Gradient" for name in _SELECTIONS))
def collect_pixels(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given = op.named(ctx.inputs)
    if "scales" in given:
        return None
    dy, dx = planes(ctx, op.forward, given["dy"]), new_planes(op.forward, ctx)
    tables = [Buffer.holding(_readers(*pair)) for pair in zip(op.forward.sources(dx.shape[2:]), dx.shape[2:])]
    per_element(ctx, _collect, dx.size, dy, dy.shape[2:], *tables, dx.shape[2:], dx)
    return [from_planes(ctx, op.forward, dx)]
