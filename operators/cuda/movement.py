"""Copies between layouts, and the operators that only move values or fill."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import number, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.base import Operator
from recaffe.operators.cuda.elementwise import evaluate, stored
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.layout import Ordered
from recaffe.operators.mobile.int8 import Int8
from recaffe.operators.registry import load_families, operator_type, types_derived_from
from recaffe.operators.spec import FLOAT32, INT64, DType, Shape
from recaffe.operators.tensor.permutations import Permutation
from recaffe.operators.tensor.shapes import Concat, Split, View
from recaffe.operators.tensor.slicing import Tiling


def as_bits(x: Buffer) -> Buffer:
    """Kernels have no type for other floats, but can move them."""
    is_plain = x.dtype == FLOAT32 or x.dtype.kind != "f"
    return x if is_plain else replace(x, dtype=np.dtype(f"u{x.dtype.itemsize}"))


def copy(ctx: LoweringContext, x: Buffer, y: Buffer) -> Buffer:
    """Copy between any two layouts. It writes y straight through, as the cache mends only scattered reads."""
    evaluate(ctx, as_bits(y), tensor(as_bits(x)))
    return y


CUDA.copy = copy


def dense(ctx: LoweringContext, x: Buffer) -> Buffer:
    return x if x.is_dense else copy(ctx, x, Buffer.new(x.shape, x.dtype))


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


@CUDA.kernel(*_unquantized(Permutation), any_type=True)
def permute(op: Permutation, ctx: LoweringContext) -> Sequence[Buffer]:
    return [dense(ctx, ctx.inputs[0].transpose(op.permutation(ctx.inputs[0].ndim)))]


@CUDA.kernel("Concat", any_type=True, takes_empty=True)
def concat(op: Concat, ctx: LoweringContext) -> Sequence[Buffer]:
    y = Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    for part, piece in zip(ctx.inputs, op.pieces(y, [part.spec for part in ctx.inputs])):
        copy(ctx, part, piece)
    return [y]


@CUDA.kernel("Split", any_type=True)
def split_up(op: Split, ctx: LoweringContext) -> Sequence[Buffer]:
    return [dense(ctx, piece) for piece in op.pieces(ctx.inputs[0], ctx.outputs)]


@CUDA.kernel("Slice", "OnnxSlice", any_type=True)
def crop(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, settings = ctx.inputs[0], map(ctx.setting, range(1, len(ctx.inputs)))
    return [dense(ctx, x[op.window(x.shape, *settings)])]


@CUDA.kernel("SliceGradient")
def crop_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    dx, settings = zeros(ctx, ctx.outputs[0].shape), map(ctx.setting, range(1, len(ctx.inputs) - 1))
    copy(ctx, ctx.inputs[-1], dx[op.forward.window(dx.shape, *settings)])
    return [dx]


@CUDA.kernel("Expand", any_type=True)
def expand(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [dense(ctx, ctx.inputs[0].broadcast_to(ctx.outputs[0].shape))]


def _by_tiles(whole: Buffer, tile: Shape) -> Buffer:
    """With each axis as two: which tile, and where in that."""
    return whole.reshaped(*itertools.chain(*((size // n, n) for size, n in zip(whole.shape, tile))))


@CUDA.kernel("Tile", "NumpyTile", any_type=True)
def tile(op: Tiling, ctx: LoweringContext) -> Sequence[Buffer]:
    x, y = ctx.inputs[0], Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    copy(ctx, _by_tiles(x, x.shape), _by_tiles(y, x.shape))
    return [y]


@CUDA.kernel("TileGradient", "NumpyTileGradient")
def tile_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    dy, shape = op.named(ctx.inputs)["dy"], ctx.outputs[0].shape
    return [stored(ctx, tensor(_by_tiles(dy, shape)).sum(tuple(range(0, 2 * dy.ndim, 2))))]


@CUDA.kernel("ChannelShuffle", "ChannelShuffleGradient")
def channel_shuffle(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    shuffle, (x,) = forward_of(op), ctx.inputs
    groups = shuffle.group if op is shuffle else shuffle.split(x.spec)[1] // shuffle.group
    copy(ctx, *shuffle.interleaving(x, y := Buffer.new(x.shape), groups))
    return [y]


def zeros(ctx: LoweringContext, shape: Shape, dtype: DType = FLOAT32) -> Buffer:
    return evaluate(ctx, Buffer.new(shape, dtype), number(0, dtype))


@CUDA.kernel("ConstantFill", "ZerosLike", any_type=True, takes_empty=True)
def constant(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    shape, dtype = ctx.outputs[0].shape, ctx.outputs[0].dtype
    if len(ctx.inputs) > 1 or not (dtype == FLOAT32 or np.can_cast(dtype, INT64)):
        return None
    value = np.asarray(getattr(op, "value", None) or 0).astype(dtype)
    return [evaluate(ctx, Buffer.new(shape, dtype), number(value, dtype))]
