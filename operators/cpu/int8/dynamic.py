"""Layers whose input is quantized as the net runs, so that its scale and zero point are not known before.

They multiply the bytes as they are. Each task then runs a generated loop over its sums, which takes the zero
point's share off them, and goes on with whatever was fused after the layer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense, evaluate
from recaffe.operators.cpu.int8 import layers
from recaffe.operators.cpu.int8.elementwise import emit_quantize
from recaffe.operators.cpu.int8.requantize import Epilogue
from recaffe.operators.cpu.int8.vector import BYTES, STEP, Raw, as_bytes, store_bytes
from recaffe.operators.cpu.int8.weights import centred_weights
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import VectorType
from recaffe.operators.cpu.jit.target import LINE
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    Simd,
    at_least,
    instruction,
    largest,
    load_wide,
    splat_wide,
    total,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, last_axis_order, launch, split_range, task_count
from recaffe.operators.cpu.loops import Loop
from recaffe.operators.layout import Window, channels_last
from recaffe.operators.onnx.quantization import OnnxConvInteger
from recaffe.operators.quantized import UINT8, quantized_type
from recaffe.operators.spec import INT32, INT64, Array
from recaffe.operators.symbolic import arange

_BYTES_AS_THEY_ARE = quantized_type(UINT8, 1, 0)


@Microkernel
def _extremes(count: int, x: Floats, found: Floats) -> bool:
    """How far the values reach below 0 and above it. It declines any that is not finite."""
    below = above = check = splat_wide(0.0)
    for i in range(0, count, WIDE):
        values = load_wide(x, i, count - i)
        below, above, check = at_least(below, 0 - values), at_least(above, values), check + values * 0
    found[0], found[1] = largest(below), largest(above)
    return total(check) != 0  # type: ignore[no-any-return]


@instruction(VectorType("uint8", STEP))
def _quantized(simd: Simd, x: Any, index: Any, count: Any, scale: Any, zero: Any) -> Any:
    return emit_quantize(simd, simd.load(simd.at(x, index), count, STEP), scale, zero)


@Microkernel
def _quantize(count: int, x: Floats, parts: int, found: Floats, y: Raw, scales: Floats, zeros: Raw) -> bool:
    """Every task works out the same scale and zero point. It declines a scale that float32 cannot hold."""
    below = above = np.float32(0)
    for at in range(0, parts * LINE, LINE):
        below, above = max(below, found[at]), max(above, found[at + 1])
    scale = (above + below) / np.float32(255) if above + below else np.float32(1)
    if not 1e-37 < scale < math.inf:
        return True
    zero = min(int(np.rint(below / scale)), 255)
    scales[0], as_bytes(zeros)[0] = scale, zero
    for i in range(0, count, STEP):
        store_bytes(y, i, _quantized(x, i, count - i, scale, zero), count - i)
    return False


@NUMBA.kernel("OnnxDynamicQuantize", any_type=True)
def quantize(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """An image keeps its layout, which is the one that a convolution will want."""
    (x,) = ctx.inputs
    if x.dtype != ctx.outputs[1].dtype:
        return None
    order = last_axis_order(x.ndim, 1) if x.ndim > 2 and x.order[-1] == 1 else range(x.ndim)
    x, y = dense(ctx, x.transpose(order)), Buffer.new(x.shape, UINT8, order)
    first, count = split_range(x.size, task_count(ctx, x.size), BYTES)
    # Each task has a cache line for its extremes.
    found, scale, zero = Buffer.new((first.size, LINE)), Buffer.new(()), Buffer.new((), UINT8)
    launch(ctx, _extremes(count, Pointer(x, first), Pointer(found, arange(first.size) * LINE)))
    launch(ctx, _quantize(count, Pointer(x, first), first.size, found, Pointer(y, first), scale, zero))
    return [y, scale, zero]


def _weights(ctx: LoweringContext) -> Buffer | None:
    """As a quantized tensor, if they are constant and have one zero point."""
    w, zero = ctx.inputs[1], ctx.inputs[3]
    if not (ctx.compiler.is_constant(w) and ctx.compiler.is_constant(zero)) or zero.size != 1:
        return None
    return replace(w, dtype=quantized_type(w.dtype, 1, ctx.setting(3).array().item()))


def _unsigned(x: Buffer) -> Any:
    """int8 is uint8 with another zero point."""
    return tensor(x) if x.dtype == UINT8 else tensor(x).astype(UINT8) ^ 128


def _as_operand(ctx: LoweringContext, x: Buffer) -> Buffer:
    x = x if x.dtype == UINT8 and x.is_dense else evaluate(ctx, Buffer.new(x.shape, UINT8), _unsigned(x))
    return replace(x, dtype=_BYTES_AS_THEY_ARE)


def _padded(ctx: LoweringContext, x: Buffer, window: Window) -> tuple[Buffer, Window]:
    """x with the padding that its windows cover, which holds its zero point."""
    if not any(window.before) and all(reach <= size for reach, size in zip(window.reach, window.size)):
        return _as_operand(ctx, x), window
    image = Buffer.new((x.shape[0], *window.reach, x.shape[-1]), UINT8)
    evaluate(ctx, image, _unsigned(ctx.inputs[2].reshaped()))
    inside = image[:, *(slice(first, first + n) for first, n in zip(window.before, window.size))]
    if inside.size:
        evaluate(ctx, inside, _unsigned(x[tuple(map(slice, inside.shape))]))
    return _as_operand(ctx, image), replace(window, size=window.reach, before=(0,) * len(window.size))


def _filter_sums(w: Array) -> Array:
    return centred_weights(w).reshape(len(w), -1).sum(1, INT32)  # type: ignore[no-any-return]


def _ending(
    ctx: LoweringContext, y: Buffer, w: Buffer, axis: int, view: Callable[[Buffer], Buffer]
) -> Epilogue:
    """For an output with its channels along `axis`, which `view` moves last. w has them first."""
    sums, shares = replace(y, dtype=INT32), ctx.compiler.prepared(_filter_sums, w)
    zero = _unsigned(ctx.inputs[2].reshaped()).astype(INT32)
    exact = tensor(sums) - zero * tensor(shares.reshaped(shares.size, *[1] * (y.ndim - 1 - axis)))
    tail = Loop.of([y], [ctx.epilogue(exact) if ctx.epilogue else exact])
    return Epilogue(view(sums), None, tail=tail.viewed(view))


@NUMBA.kernel("OnnxMatMulInteger", any_type=True, epilogue=True)
def product(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    w = _weights(ctx)
    if w is None or w.ndim != 2 or ctx.inputs[2].size != 1:
        return None
    y, w = ctx.output(range(ctx.outputs[0].ndim)), w.transpose((1, 0))
    x, out = _as_operand(ctx, ctx.inputs[0]), _ending(ctx, y, w, y.ndim - 1, lambda each: each)
    layers.connect_fully(ctx, x, w, np.zeros(int(w.shape[0]), INT64), out)
    return [y]


@NUMBA.kernel("OnnxConvInteger", any_type=True, epilogue=True)
def convolution(op: OnnxConvInteger, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if (w := _weights(ctx)) is None:
        return None
    spec, order = ctx.outputs[0], last_axis_order(w.ndim, 1)
    y = ctx.output(order) if ctx.epilogue else Buffer.new(spec.shape, INT32, order)
    x, window = _padded(ctx, channels_last(ctx.inputs[0]), op.geometry(ctx.inputs[0].shape[2:], w.shape[2:]))
    bias, out = np.zeros(int(w.shape[0]), INT64), _ending(ctx, y, w, 1, channels_last)
    layers.convolve(ctx, x, channels_last(w), window, op.group, bias, out)
    return [y if ctx.epilogue else dense(ctx, y)]
