"""InstanceNorm and its gradient, LayerNorm, GroupNorm and LRN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.channels_last_norms import normalize_pixels
from recaffe.operators.cpu.elementwise import dense, in_rows, reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.image import from_pixels, output_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES, SHARED_CACHE_BYTES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Floats,
    Vector,
    advance,
    at_least,
    fence,
    keep,
    load,
    load_wide,
    prefetch,
    splat,
    splat_wide,
    sqrt,
    store,
    stream,
    total,
)
from recaffe.operators.cpu.jit.vector_math import exp, log
from recaffe.operators.cpu.launch import NUMBA, Pointer, filled, launch, scratch, split_range, task_count
from recaffe.operators.cpu.records import Affine, Matrix, Output, Rows, Statistics, rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.nn.lrn import LRN
from recaffe.operators.nn.normalization import GroupedNorm, InstanceNorm, LayerNorm
from recaffe.operators.spec import as_matrix

_RUN = 32 * WIDE  # values summed in float32 before the total moves to float64


@inline
def _moments(x: Floats, size: int, epsilon: float) -> tuple[float, float]:
    """The mean and 1 / sqrt(variance + epsilon), in one pass over memory.

    Each run is centred on its own mean while it is in cache, and the runs are merged in float64.
    """
    mean = squares = 0.0
    for first in range(0, size, _RUN):
        count, run = min(_RUN, size - first), advance(x, first)
        sums = splat_wide(0.0)
        for i in range(0, count, WIDE):
            sums += load_wide(run, i, count - i)
        centre = np.float32(total(sums) / count)
        sums = spread = splat_wide(0.0)
        for i in range(0, count, WIDE):
            prefetch(run, i + _RUN)
            prefetch(run, i + _RUN + LANES)
            offset = keep(load_wide(run, i, count - i) - centre, count - i, 0.0)
            sums, spread = sums + offset, spread + offset * offset
        drift = np.float64(total(sums)) / count
        gap, share = centre + drift - mean, count / (first + count)
        mean += gap * share
        squares += total(spread) - drift * drift * count + gap * gap * first * share
    return mean, 1 / math.sqrt(abs(squares) / size + epsilon)


@inline
def _write(y: Floats, index: int, value: Vector, count: int, streaming: bool) -> None:
    if streaming:
        stream(y, index, value)
    else:
        store(y, index, value, count)


def _output(y: Buffer, plane: int) -> Output:
    """It is streamed if it is too large to stay in cache, and each plane is whole, aligned vectors."""
    return Output(data=y, streaming=(y.spec.nbytes > SHARED_CACHE_BYTES) & (plane % WIDE == 0))


@inline
def _write_normalized(
    x: Floats, size: int, mean: float, gain: float, bias: float, floor: float, y: Floats, streaming: bool
) -> None:
    centre = np.float32(mean)
    shift = bias - (mean - centre) * gain  # what rounding the mean left out
    for i in range(0, size, WIDE):
        if streaming:  # have memory read the next plane while it writes this one
            prefetch(x, size + i)
            prefetch(x, size + i + LANES)
        value = at_least((load_wide(x, i, size - i) - centre) * gain + shift, floor)
        _write(y, i, value, size - i, streaming)


class _Grouping(NamedTuple):
    groups: int  # in a sample
    planes: int  # in a group
    size: int  # of a plane


@Microkernel
def _normalize_groups(
    first: int, count: int, grouping: _Grouping, x: Floats, affine: Affine, epsilon: float, floor: float,
    y: Output, statistics: Statistics,
) -> None:  # fmt: skip
    groups, planes, size = grouping
    for index in range(first, first + count):
        mean, rstd = _moments(advance(x, index * planes * size), planes * size, epsilon)
        statistics.means[index], statistics.rstds[index] = mean, rstd
        for plane in range(planes):
            at, channel = (index * planes + plane) * size, index % groups * planes + plane
            gain, bias, out = rstd * affine.scale[channel], affine.bias[channel], advance(y.data, at)
            _write_normalized(advance(x, at), size, mean, gain, bias, floor, out, y.streaming)
    fence()


@Microkernel
def _normalize_rows(
    count: int, size: int, x: Rows, affine: Affine, epsilon: float, y: Rows, means: Floats, stds: Floats
) -> None:
    for row in range(count):
        source, target = advance(x.data, x.offsets[row]), advance(y.data, y.offsets[row])
        mean, rstd = _moments(source, size, epsilon)
        means[row], stds[row], centre = mean, 1 / rstd, np.float32(mean)
        shift = (centre - mean) * rstd
        for i in range(0, size, WIDE):
            unit, left = (load_wide(source, i, size - i) - centre) * rstd + shift, size - i
            store(target, i, unit * load_wide(affine.scale, i, left) + load_wide(affine.bias, i, left), left)


def _vectors(ctx: LoweringContext, buffers: Sequence[Buffer]) -> list[Buffer]:
    return [dense(ctx, buffer) for buffer in buffers]


@NUMBA.kernel("InstanceNorm", "GroupNorm", epilogue=True)
def grouped_norm(op: GroupedNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    x, (scale, bias) = op.to_nchw(ctx.inputs[0]), _vectors(ctx, ctx.inputs[1:])
    batch, channels = x.shape[:2]
    if isinstance(op, InstanceNorm) and channels > 1 and x.runs_along(1):
        return normalize_pixels(op, ctx, pixels(op, ctx.inputs[0]), scale, bias, batch)
    groups, y, size = op.groups(channels), Buffer.new(x.shape), x.size // (batch * channels)
    means, rstds = Buffer.new((batch, groups)), Buffer.new((batch, groups))

    def as_planes(tensor: Buffer) -> Buffer:
        return reshaped(ctx, op.to_nchw(tensor), batch, channels, size)

    out, planes = (
        Epilogue.of(ctx, y.reshaped(batch, channels, size), (), as_planes, ["floor"]),
        channels // groups,
    )
    first, count = split_range(batch * groups, out.task_count(ctx, x.size / 2))
    call = _normalize_groups(
        first=first,
        count=count,
        grouping=_Grouping(groups=groups, planes=planes, size=size),
        x=dense(ctx, x),
        affine=Affine(scale=scale, bias=bias),
        epsilon=op.epsilon,
        floor=out.floor,
        y=Output(data=y, streaming=False) if out.tail else _output(y, size),
        statistics=Statistics(means=means, rstds=rstds),
    )
    launch(ctx, call, *out.finish(ctx, (first * planes, count * planes, 0, size)))
    ctx.label = "planes"
    return [op.from_nchw(y), means, rstds]


@NUMBA.kernel("LayerNorm", epilogue=True)
def layer_norm(op: LayerNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, *affine), (y, means, stds) = ctx.inputs, (Buffer.new(spec.shape) for spec in ctx.outputs)
    rows, size = as_matrix(x.shape, op.axis)

    def as_rows(tensor: Buffer) -> Buffer:
        return reshaped(ctx, tensor, *x.shape[: op.axis], size)

    out = Epilogue.of(ctx, as_rows(y), (), as_rows, native=())
    row, count = split_range(rows, out.task_count(ctx, x.size / 2))
    scale, bias = _vectors(ctx, affine) or [filled(ctx, 1, size), filled(ctx, 0, size)]
    call = _normalize_rows(
        count=count,
        size=size,
        x=rows_of(ctx, in_rows(ctx, as_rows(x)), row),
        affine=Affine(scale=scale, bias=bias),
        epsilon=op.epsilon,
        y=rows_of(ctx, out.y, row),
        means=Pointer(means, row),
        stds=Pointer(stds, row),
    )
    launch(ctx, call, *out.finish(ctx, (row, count, 0, size)))
    return [y, means, stds]


@Microkernel
def _norm_backward(
    first: int, count: int, grouping: _Grouping, x: Floats, scale: Floats, dy: Floats, epsilon: float,
    dx: Output, grads: Affine,
) -> None:  # fmt: skip
    """Each group is one plane. `grads` takes each plane's share of the parameters' gradients."""
    channels, _, size = grouping
    for plane in range(first, first + count):
        at = plane * size
        mean, rstd = _moments(advance(x, at), size, epsilon)
        centre, plain, weighted = np.float32(mean), 0.0, 0.0
        for start in range(at, at + size, _RUN):
            sums = products = splat_wide(0.0)
            for i in range(start, min(start + _RUN, at + size), WIDE):
                prefetch(dy, i + _RUN)
                prefetch(dy, i + _RUN + LANES)
                grad = load_wide(dy, i, at + size - i)
                sums, products = sums + grad, products + grad * (load_wide(x, i, at + size - i) - centre)
            plain, weighted = plain + total(sums), weighted + total(products)
        weighted = (weighted - (mean - np.float64(centre)) * plain) * rstd
        grads.scale[plane], grads.bias[plane], gain = weighted, plain, rstd * scale[plane % channels]
        slope = -weighted * rstd / size
        average = plain / size + slope * (mean - centre)
        for i in range(at, at + size, WIDE):
            left = at + size - i
            rest = load_wide(dy, i, left) - average + (load_wide(x, i, left) - centre) * slope
            _write(dx.data, i, rest * gain, left, dx.streaming)
    fence()


@NUMBA.kernel("InstanceNormGradient")
def instance_norm_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer]:
    norm, (x, scale, _, dy) = op.forward, ctx.inputs[:4]
    assert isinstance(norm, InstanceNorm)
    x, scale, dy = _vectors(ctx, [norm.to_nchw(x), scale, norm.to_nchw(dy)])
    planes, dx, sums = (
        x.shape[0] * x.shape[1],
        Buffer.new(x.shape),
        [Buffer.new(x.shape[:2]) for _ in range(2)],
    )
    (first, count), size = split_range(planes, task_count(ctx, x.size)), x.size // planes
    call = _norm_backward(
        first=first,
        count=count,
        grouping=_Grouping(groups=x.shape[1], planes=1, size=size),
        x=x,
        scale=scale,
        dy=dy,
        epsilon=norm.epsilon,
        dx=_output(dx, size),
        grads=Affine(scale=sums[0], bias=sums[1]),
    )
    launch(ctx, call)
    totals = [
        reduce_axes(ctx, "Sum", part, [0]).reshaped(*spec.shape) for part, spec in zip(sums, ctx.outputs[1:])
    ]
    ctx.label = "planes"
    return [norm.from_nchw(dx), *totals]


class _LRNParams(NamedTuple):
    size: int
    alpha: float  # over the size
    beta: float
    bias: float


@Microkernel
def _lrn(count: int, channels: int, x: Rows, params: _LRNParams, space: Matrix, y: Rows) -> None:
    """Several pixels are squared before any is summed, as a load just after overlapping stores would
    stall.
    """
    (size, alpha, beta, bias), (squares, pitch) = params, space
    for i in range(0, 8 * pitch, LANES):
        store(squares, i, splat(0.0))
    for first in range(0, count, 8):
        for pixel in range(first, min(first + 8, count)):
            for c in range(0, channels, LANES):
                value = load(x.data, x.offsets[pixel] + c, channels - c)
                store(squares, (pixel - first) * pitch + (size - 1) // 2 + c, value * value)
        for pixel in range(first, min(first + 8, count)):
            for c in range(0, channels, WIDE):
                sums = splat_wide(0.0)
                for k in range(size):
                    sums += load_wide(squares, (pixel - first) * pitch + c + k)
                base, value = sums * alpha + bias, load_wide(x.data, x.offsets[pixel] + c, channels - c)
                if beta == 0.75:  # nearly every net's choice
                    value /= sqrt(base * sqrt(base))
                else:
                    value *= exp(log(base) * -beta)
                store(y.data, y.offsets[pixel] + c, value, channels - c)


@NUMBA.kernel("LRN")
def lrn(op: LRN, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if any(ctx.wanted[1:]) or not (op.bias > 1e-20 and op.alpha >= 0 and op.beta > 0) or op.size > 1024:
        return None
    x, y = in_rows(ctx, pixels(op, ctx.inputs[0])), output_pixels(op, ctx)
    channels = x.shape[-1]
    row, count = split_range(x.size // channels, task_count(ctx, x.size))
    pitch = round_up(channels, WIDE) + round_up(op.size, LANES)
    params = _LRNParams(size=op.size, alpha=op.alpha / op.size, beta=op.beta, bias=op.bias)
    space = Matrix(data=scratch(ctx, 8 * pitch), pitch=pitch)
    launch(
        ctx,
        _lrn(count, channels, x=rows_of(ctx, x, row), params=params, space=space, y=rows_of(ctx, y, row)),
    )
    return [from_pixels(op, y)]
