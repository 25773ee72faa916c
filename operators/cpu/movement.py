"""Operators that only rearrange or fill. Most become another view of the same memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import number, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import NARROW, copy, dense, evaluate, reshaped
from recaffe.operators.cpu.gathering import padded_from_within
from recaffe.operators.cpu.launch import NUMBA, last_axis_order
from recaffe.operators.onnx.forms import OnnxPad
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import BOOL, FLOAT32, INT64, Spec
from recaffe.operators.tensor.permutations import ChannelShuffle, Permutation
from recaffe.operators.tensor.shapes import Concat, Split, View
from recaffe.operators.tensor.slicing import Tiling


def _views(ctx: LoweringContext, *views: Buffer) -> list[Buffer]:
    """The kernels that read indices and lengths take those to be dense."""
    return [x if x.dtype in (FLOAT32, BOOL) else dense(ctx, x) for x in views]


def _settings(ctx: LoweringContext) -> list[Spec]:
    return [ctx.setting(k) for k in range(1, len(ctx.inputs))]


@NUMBA.kernel(*types_derived_from(View), "Dropout", any_type=True)
def view(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if op.random:
        return None
    x, shape = ctx.inputs[0], ctx.outputs[0].shape
    # An image that has to be copied, as after a shuffle of its channels or pixels, keeps its channels last.
    if x.dtype == FLOAT32 and 3 < len(shape) < x.ndim and x.order.index(1) > 1 and not x.reshape(shape):
        y = Buffer.new(shape, order=last_axis_order(len(shape), 1))
        if shape[1] > NARROW and (split := y.reshape(x.shape)):
            copy(ctx, x, split)
            return [y]
    return [reshaped(ctx, x, *shape)]


@NUMBA.kernel(*types_derived_from(Permutation), any_type=True)
def permute(op: Permutation, ctx: LoweringContext) -> Sequence[Buffer]:
    return _views(ctx, ctx.inputs[0].transpose(op.permutation(ctx.inputs[0].ndim)))


@NUMBA.kernel("Split", any_type=True)
def split(op: Split, ctx: LoweringContext) -> Sequence[Buffer]:
    return _views(ctx, *op.pieces(ctx.inputs[0], ctx.outputs))


@NUMBA.kernel("Slice", "OnnxSlice", any_type=True)
def crop(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _views(ctx, ctx.inputs[0][op.window(ctx.inputs[0].shape, *_settings(ctx))])


@NUMBA.kernel("Expand", any_type=True)
def expand(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return _views(ctx, ctx.inputs[0].broadcast_to(ctx.outputs[0].shape))


@NUMBA.kernel("Tile", "NumpyTile", any_type=True)
def tile(op: Tiling, ctx: LoweringContext) -> Sequence[Buffer]:
    x = ctx.inputs[0]
    y = ctx.output(x.order if x.dtype == FLOAT32 else range(x.ndim))
    shape = tuple(itertools.chain(*((whole // n, n) for whole, n in zip(y.shape, x.shape))))
    repeated = x.view(shape, list(itertools.chain(*((0, stride) for stride in x.strides))))
    copy(ctx, repeated, y.reshaped(*shape))
    return [y]


@NUMBA.kernel("Concat", any_type=True)
def concat(op: Concat, ctx: LoweringContext) -> Sequence[Buffer]:
    """Producers were offered their piece of the output to write in. Those that did not are copied."""
    spec = ctx.outputs[0]
    y = ctx.output(range(spec.ndim) if op.add_axis or spec.dtype != FLOAT32 else ctx.inputs[0].order)
    for part, piece in zip(ctx.inputs, op.pieces(y, [part.spec for part in ctx.inputs])):
        if part != piece:
            copy(ctx, part, piece)
    return [y]


@NUMBA.kernel("ChannelShuffle")
def channel_shuffle(op: ChannelShuffle, ctx: LoweringContext) -> Sequence[Buffer]:
    y = ctx.output(ctx.inputs[0].order)
    copy(ctx, *op.interleaving(ctx.inputs[0], y, op.group))
    return [y]


@NUMBA.kernel("OnnxPad")
def pad(op: OnnxPad, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, _, value), (pads, _, *axes) = ctx.inputs[:3], _settings(ctx)
    amounts = op.amounts(x.ndim, pads, *axes)
    if any(amount < 0 for pair in amounts for amount in pair):
        return None
    if op.mode != "constant":
        return [padded_from_within(op, ctx, amounts)]
    inner = y = ctx.output(x.order)
    for axis, (n, (before, after)) in enumerate(zip(x.shape, amounts)):
        leading = [slice(None)] * axis
        for amount, edge in ((before, slice(before)), (after, slice(before + n, None))):
            if amount:
                evaluate(ctx, inner[*leading, edge], tensor(value.reshaped()))
        inner = inner[*leading, before : before + n]
    copy(ctx, x, inner)
    return [y]


@NUMBA.kernel("ConstantFill", "ZerosLike", any_type=True)
def fill(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    spec = ctx.outputs[0]
    if len(ctx.inputs) > 1 or not (spec.dtype == FLOAT32 or np.can_cast(spec.dtype, INT64)):
        return None
    value = np.asarray(getattr(op, "value", None) or 0).astype(spec.dtype)
    return [evaluate(ctx, ctx.output(range(spec.ndim)), number(value, spec.dtype))]
