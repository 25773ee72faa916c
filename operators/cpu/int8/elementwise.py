"""Int8 conversions and sums, and RoIAlign, which is the float kernel between two conversions.

Every quantized buffer in an executable is dense, as no kernel makes any other kind.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.int8.vector import (
    Bytes,
    as_floats,
    load_bytes,
    read_rescale,
    rescale_table,
    store_bytes,
    store_rescaled,
)
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import WIDE, Doubles, Floats, load_wide, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, split_range, task_count
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.mobile.int8 import Int8RoIAlign, Weighted
from recaffe.operators.quantized import Rescale, quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import Array, Spec

_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves no room for a fraction


@Microkernel
def _quantize(count: int, x: Floats, scale: float, zero: int, y: Bytes) -> None:
    for i in range(0, count, WIDE):
        rounded = load_wide(x, i, count - i) / scale + _ROUNDER
        store_bytes(y, i, rounded + (zero - _ROUNDER), np.float32(0), count - i)


@Microkernel
def _dequantize(count: int, x: Bytes, scale: float, zero: int, y: Floats) -> None:
    for i in range(0, count, WIDE):
        store(y, i, as_floats(load_bytes(x, i, count - i) - zero) * scale, count - i)


class _Term(NamedTuple):
    data: Bytes
    zero: int
    weight: int


@Microkernel
def _add(count: int, a: _Term, b: _Term, rule: Doubles, y: Bytes) -> None:
    rescale = read_rescale(rule)
    for i in range(0, count, WIDE):
        left = count - i
        sums = (load_bytes(a.data, i, left) - a.zero) * a.weight
        sums += (load_bytes(b.data, i, left) - b.zero) * b.weight
        store_rescaled(y, i, sums, rescale, left)


def _tasks(ctx: LoweringContext, size: int) -> tuple[Array, Array]:
    return split_range(size, task_count(ctx, size / 2), WIDE)


def _quantized(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x as the operator's output."""
    x, y, (first, count) = dense(ctx, x), Buffer.new(x.shape, ctx.outputs[0].dtype), _tasks(ctx, x.size)
    launch(ctx, _quantize(count, Pointer(x, first), *quantization(y.dtype)[1:], Pointer(y, first)))
    return y


def _dequantized(ctx: LoweringContext, x: Buffer) -> Buffer:
    y, (first, count) = Buffer.new(x.shape), _tasks(ctx, x.size)
    launch(ctx, _dequantize(count, Pointer(x, first), *quantization(x.dtype)[1:], Pointer(y, first)))
    return y


def _added(ctx: LoweringContext, terms: Sequence[Buffer], weights: Sequence[int], rescale: Rescale) -> Buffer:
    y, (first, count) = Buffer.new(terms[0].shape, ctx.outputs[0].dtype), _tasks(ctx, terms[0].size)
    a, b = (
        _Term(data=Pointer(x, first), zero=quantization(x.dtype).zero_point, weight=w)
        for x, w in zip(terms, weights)
    )
    launch(ctx, _add(count, a, b, rule=rescale_table(rescale), y=Pointer(y, first)))
    return y


@NUMBA.kernel("Int8Quantize")
def quantize(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_quantized(ctx, ctx.inputs[0])]


@NUMBA.kernel("Int8Dequantize")
def dequantize(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_dequantized(ctx, ctx.inputs[0])]


@NUMBA.kernel(*types_derived_from(Weighted))
def add(op: Weighted, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_added(ctx, ctx.inputs, *op.weights(*(x.dtype for x in ctx.inputs)))]


@NUMBA.kernel("Int8Relu")
def relu(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,) = ctx.inputs
    return [_added(ctx, (x, x), (1, 0), Rescale.to(x.dtype, 1.0, rectified=True))]


@NUMBA.kernel("Int8RoIAlign")
def roi_align(op: Int8RoIAlign, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, rois), y = ctx.inputs, Spec(ctx.outputs[0].shape)
    inner = replace(ctx, inputs=[_dequantized(ctx, x), rois], outputs=[y])  # it shares the list of launches
    pooled = NUMBA.kernels[RoIAlign].lower(op, inner)
    ctx.scratch_bytes = inner.scratch_bytes
    return pooled and [_quantized(ctx, pooled[0])]
