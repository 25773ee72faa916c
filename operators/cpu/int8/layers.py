"""Int8 convolutions and fully connected layers: choosing a method for each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.int8 import depthwise, product, weights, winograd
from recaffe.operators.cpu.int8.requantize import AFTER, Epilogue
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.layout import Window, channels_last
from recaffe.operators.mobile.int8 import Product
from recaffe.operators.nn.convolution import Conv, ConvTranspose
from recaffe.operators.quantized import integers
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import INT64, Array


def convolve(
    ctx: LoweringContext, x: Buffer, w: Buffer, window: Window, groups: int, bias: Array, out: Epilogue
) -> None:
    filters = channels_last(w.reshaped(groups, len(bias) // groups, *w.shape[1:]))
    if 1 < groups == x.shape[-1] == len(bias):
        depthwise.convolve(ctx, x, window, w, bias, out)
    elif not out.tail and (tile := winograd.best_tile(ctx, x, window, filters)) > 1:
        winograd.convolve(ctx, x, window, filters[0], bias, out, tile)
    else:
        product.convolve(ctx, x, window, filters, bias, out)


def _convolve_transposed(ctx: LoweringContext, op: ConvTranspose, bias: Array, out: Epilogue) -> None:
    """An ordinary convolution for each phase of the stride. w is (channels, *kernel, outputs of a group)."""
    x, w = ctx.inputs[:2]
    window, rank = op.geometry(x.shape[1:-1], w.shape[1:-1]), x.ndim - 2
    filters = w.reshaped(op.group, w.shape[0] // op.group, *w.shape[1:])
    filters = filters.transpose((0, *range(2, 2 + rank), 1, 2 + rank))
    for where, taps, own in window.phases():
        product.convolve(ctx, x, own, filters[:, *taps], bias, replace(out, y=out.y[:, *where]))


def connect_fully(ctx: LoweringContext, x: Buffer, w: Buffer, bias: Array, out: Epilogue) -> None:
    """A convolution of one tap, along the rows."""
    depth = int(w.size) // len(bias)
    rows = x.size // depth
    window = Window((rows,), (rows,), (1,), (1,), (1,), (0,))
    filters = channels_last(w.reshaped(1, len(bias), 1, depth))
    product.convolve(ctx, x.reshaped(1, rows, depth), window, filters, bias, out)


@NUMBA.kernel(*types_derived_from(Product), after=AFTER)
def layer(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, w, *b), outputs = ctx.inputs, int(ctx.outputs[0].shape[-1])
    if getattr(op, "order", "NHWC") != "NHWC" or not all(map(ctx.compiler.is_constant, (w, *b))):
        return None
    bias = (weights.summary(ctx, integers, b[0]).ravel() if b else np.zeros(outputs)).astype(INT64)
    out = Epilogue.of(ctx, op, op.rescale(x.dtype, w.dtype))
    if out is None or w.size // outputs * 255**2 + int(np.abs(bias).max()) >= 2**31:  # a sum could overflow
        return None
    if isinstance(op, Conv):
        convolve(ctx, x, w, op.geometry(x.shape[1:-1], w.shape[1:-1]), op.group, bias, out)
    elif isinstance(op, ConvTranspose):
        _convolve_transposed(ctx, op, bias, out)
    else:
        connect_fully(ctx, x, w, bias, out)
    return [out.y]
