"""Operators that only rearrange. Most become another view of the same memory."""

from collections.abc import Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import copy, reshaped
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.registry import types_derived_from
from recaffe.operators.tensor.permutations import ChannelShuffle, Permutation
from recaffe.operators.tensor.shapes import Concat, Split, View
from recaffe.operators.tensor.slicing import Slice


@NUMBA.kernel(*types_derived_from(View), "Dropout")
def view(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    return None if op.random else [reshaped(ctx, ctx.inputs[0], *ctx.outputs[0].shape)]


@NUMBA.kernel(*types_derived_from(Permutation))
def permute(op: Permutation, ctx: LoweringContext) -> Sequence[Buffer]:
    return [ctx.inputs[0].transpose(op.permutation(ctx.inputs[0].ndim))]


@NUMBA.kernel("Split")
def split(op: Split, ctx: LoweringContext) -> Sequence[Buffer]:
    return op.pieces(ctx.inputs[0], ctx.outputs)


@NUMBA.kernel("Slice")
def crop(op: Slice, ctx: LoweringContext) -> Sequence[Buffer] | None:
    x, *bounds = ctx.inputs
    return None if bounds else [x[op.window(x.shape)]]


@NUMBA.kernel("Concat")
def concat(op: Concat, ctx: LoweringContext) -> Sequence[Buffer]:
    """Producers were offered their piece of the output to write in. Those that did not are copied."""
    y = ctx.output(range(ctx.outputs[0].ndim) if op.add_axis else ctx.inputs[0].order)
    for part, piece in zip(ctx.inputs, op.pieces(y, [part.spec for part in ctx.inputs])):
        if part != piece:
            copy(ctx, part, piece)
    return [y]


@NUMBA.kernel("ChannelShuffle")
def channel_shuffle(op: ChannelShuffle, ctx: LoweringContext) -> Sequence[Buffer]:
    y = ctx.output(ctx.inputs[0].order)
    copy(ctx, *op.interleaving(ctx.inputs[0], y, op.group))
    return [y]
