"""Int8 conversions, sums and functions, and RoIAlign, which is the float kernel between two conversions.

Every quantized buffer in an executable is dense, as no kernel makes any other kind.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.int8.requantize import ROUNDER, Addition, emit_addition
from recaffe.operators.cpu.int8.vector import (
    BYTES,
    I8,
    STEP,
    Raw,
    as_bytes,
    as_floats,
    joined,
    larger_bytes,
    load_as_ints,
    load_bytes,
    of,
    put_bytes,
    splat_bytes,
    store_bytes,
)
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import VectorType
from recaffe.operators.cpu.jit.vector import FLOAT, I32, I64, Floats, Simd, advance, instruction, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, split_range, task_count, task_grid
from recaffe.operators.detection.roi import RoIAlign
from recaffe.operators.mobile.int8 import Int8RoIAlign, Weighted
from recaffe.operators.quantized import UINT8, integers, quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import Array, DType, Spec

PLANES = range(1, 5)  # the channels of a photo, which are interleaved as they are quantized


def emit_quantize(simd: Simd, x: Any, scale: Any, zero: Any) -> Any:
    """NaN gives 0."""
    b, rounder = simd.builder, simd.splat(ROUNDER, STEP)
    rounded = b.fadd(b.fdiv(x, simd.splat(scale, STEP)), rounder)
    values = b.fadd(rounded, b.fsub(simd.splat(b.sitofp(zero, FLOAT), STEP), rounder))
    for comparison, bound in ((">", x.type(0.0)), ("<", x.type(255.0))):
        values = b.select(b.fcmp_ordered(comparison, values, bound), values, bound)
    return b.trunc(b.fptosi(values, of(I32, x)), of(I8, x))


@functools.cache
def quantize_microkernel(planes: int) -> Microkernel:
    @instruction("void")
    def interleave(simd: Simd, count: Any, x: Any, pitch: Any, scale: Any, zero: Any, y: Any) -> None:
        b = simd.builder
        floats = (simd.load(simd.at(x, b.mul(pitch, I64(k))), count, STEP) for k in range(planes))
        parts = [emit_quantize(simd, values, scale, zero) for values in floats]
        whole, total = joined(simd, (parts * 4)[:4]), b.mul(count, I64(planes))
        for first in range(0, planes * STEP, STEP):
            lanes = [at % planes * STEP + at // planes for at in range(first, first + STEP)]
            with b.if_then(b.icmp_signed(">", total, I64(first)), likely=True):
                put_bytes(
                    simd, simd.at(y, first), simd.shuffle(whole, whole, lanes), b.sub(total, I64(first))
                )

    def quantize(count: int, x: Floats, pitch: int, scale: float, zero: int, y: Raw) -> None:
        for i in range(0, count, STEP):
            interleave(count - i, advance(x, i), pitch, scale, zero, advance(as_bytes(y), i * planes))

    return Microkernel(quantize, planes)


@Microkernel
def _dequantize(count: int, x: Raw, scale: float, zero: int, y: Floats) -> None:
    for i in range(0, count, STEP):
        store(y, i, as_floats(load_as_ints(x, i, count - i) - zero) * scale, count - i)


_added = instruction(VectorType("uint8", STEP))(emit_addition)


@Microkernel
def _add(count: int, a: Raw, b: Raw, rule: Addition, y: Raw) -> None:
    for i in range(0, count, STEP):
        left = count - i
        store_bytes(y, i, _added(load_as_ints(a, i, left), load_as_ints(b, i, left), rule), left)


@Microkernel
def _rectify(count: int, x: Raw, zero: int, y: Raw) -> None:
    for i in range(0, count, BYTES):
        store_bytes(y, i, larger_bytes(load_bytes(x, i, count - i), splat_bytes(zero)), count - i)


@Microkernel
def _look_up(count: int, x: Raw, table: Raw, y: Raw) -> None:
    source, values, target = as_bytes(x), as_bytes(table), as_bytes(y)
    for i in range(count):
        target[i] = values[source[i]]


def _tasks(ctx: LoweringContext, size: int) -> tuple[Array, Array]:
    return split_range(size, task_count(ctx, size / 2), BYTES)


def _quantized(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x as the operator's output."""
    y, planar = Buffer.new(x.shape, ctx.outputs[0].dtype), None
    if not x.is_dense and x.ndim > 2 and x.shape[-1] <= PLANES[-1]:
        planar = x.reshape((x.shape[0], x.size // x.shape[0] // x.shape[-1], x.shape[-1]))
    x = planar if planar and planar.runs_along(1) else dense(ctx, x).reshaped(1, x.size, 1)
    (batch, pixels, planes), tasks = x.shape, task_count(ctx, x.size / 2)
    sample, _, first, count = task_grid(
        split_range(batch, batch), split_range(pixels, -(-tasks // batch), BYTES)
    )
    source, target = Pointer(x, sample * x.strides[0] + first), Pointer(y, (sample * pixels + first) * planes)
    launch(
        ctx,
        quantize_microkernel(int(planes))(count, source, x.strides[2], *quantization(y.dtype)[1:], target),
    )
    return y


def _dequantized(ctx: LoweringContext, x: Buffer) -> Buffer:
    y, (first, count) = Buffer.new(x.shape), _tasks(ctx, x.size)
    launch(ctx, _dequantize(count, Pointer(x, first), *quantization(x.dtype)[1:], Pointer(y, first)))
    return y


def every_value(dtype: DType) -> Array:
    return np.arange(256, dtype=UINT8).view(dtype)


def looked_up(ctx: LoweringContext, x: Buffer, table: Array) -> Buffer:
    """`table` has the result for `every_value`."""
    y, (first, count) = Buffer.new(x.shape, table.dtype), _tasks(ctx, x.size)
    launch(ctx, _look_up(count, Pointer(x, first), Buffer.holding(integers(table)), Pointer(y, first)))
    return y


@NUMBA.kernel("Int8Quantize")
def quantize(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_quantized(ctx, ctx.inputs[0])]


@NUMBA.kernel("Int8Dequantize")
def dequantize(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    return [_dequantized(ctx, ctx.inputs[0])]


@NUMBA.kernel(*types_derived_from(Weighted))
def add(op: Weighted, ctx: LoweringContext) -> Sequence[Buffer] | None:
    a, b = ctx.inputs
    if a.shape != b.shape or (rule := Addition.of(op, a.dtype, b.dtype)) is None:
        return None
    y, (first, count) = Buffer.new(a.shape, ctx.outputs[0].dtype), _tasks(ctx, a.size)
    launch(ctx, _add(count, Pointer(a, first), Pointer(b, first), rule, Pointer(y, first)))
    return [y]


@NUMBA.kernel("Int8Relu")
def relu(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,) = ctx.inputs
    y, (first, count) = Buffer.new(x.shape, x.dtype), _tasks(ctx, x.size)
    launch(ctx, _rectify(count, Pointer(x, first), quantization(x.dtype).zero_point, Pointer(y, first)))
    return [y]


@NUMBA.kernel("Int8Sigmoid", "Int8LeakyRelu")
def function(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,) = ctx.inputs
    with np.errstate(all="ignore"):
        return [looked_up(ctx, x, op.reference(every_value(x.dtype)))]


@NUMBA.kernel("Int8RoIAlign")
def roi_align(op: Int8RoIAlign, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, rois), y = ctx.inputs, Spec(ctx.outputs[0].shape)
    inner = replace(ctx, inputs=[_dequantized(ctx, x), rois], outputs=[y])  # it shares the list of launches
    pooled = NUMBA.kernels[RoIAlign].lower(op, inner)
    ctx.scratch_bytes = inner.scratch_bytes
    return pooled and [_quantized(ctx, pooled[0])]
