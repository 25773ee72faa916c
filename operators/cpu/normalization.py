"""InstanceNorm and its gradient, LayerNorm and GroupNorm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.channels_last_norms import normalize_pixels
from recaffe.operators.cpu.elementwise import dense, in_rows, reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.image import pixels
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
    load,
    load_wide,
    prefetch,
    splat_wide,
    store,
    stream,
    total,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, filled, launch, scratch, split_range, task_count
from recaffe.operators.cpu.moments import RUN, block_moments, block_size, moments
from recaffe.operators.cpu.records import Affine, Output, Rows, Statistics, rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.nn.normalization import GroupedNorm, InstanceNorm, LayerNorm
from recaffe.operators.spec import as_matrix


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
    x: Floats, size: int, centre: float, gain: float, shift: float, floor: float, y: Floats, streaming: bool
) -> None:
    whole = size - size % WIDE
    for i in range(0, whole, WIDE):
        if streaming:  # have memory read the next plane while it writes this one
            prefetch(x, size + i)
            prefetch(x, size + i + LANES)
        _write(y, i, at_least((load_wide(x, i) - centre) * gain + shift, floor), WIDE, streaming)
    for i in range(whole, size, LANES):
        store(y, i, at_least((load(x, i, size - i) - centre) * gain + shift, floor), size - i)


class _Grouping(NamedTuple):
    groups: int  # in a sample
    planes: int  # in a group
    size: int  # of a plane


@Microkernel
def _normalize_groups(
    first: int, count: int, grouping: _Grouping, x: Rows, affine: Affine, epsilon: float, floor: float,
    y: Output, statistics: Statistics, found: Floats,
) -> None:  # fmt: skip
    """x is dense, with a row for each group."""
    groups, planes, size = grouping
    block, channel = block_size(planes * size), first % groups * planes
    for start in range(first, first + count, block):
        number = min(block, first + count - start)
        block_moments(Rows(x.data, advance(x.offsets, start)), number, planes * size, epsilon, found)
        for k in range(number):
            centre, rest, rstd = found[k], found[LANES + k], found[2 * LANES + k]
            statistics.means[start + k], statistics.rstds[start + k] = centre + rest, rstd
            for plane in range((start + k) * planes, (start + k + 1) * planes):
                gain, source, target = (
                    rstd * affine.scale[channel],
                    advance(x.data, plane * size),
                    advance(y.data, plane * size),
                )
                _write_normalized(
                    source, size, centre, gain, affine.bias[channel] - rest * gain, floor, target, y.streaming
                )
                channel = channel + 1 if channel + 1 < groups * planes else 0
    fence()


@Microkernel
def _normalize_rows(
    count: int, size: int, x: Rows, affine: Affine, epsilon: float, y: Rows, means: Floats, stds: Floats,
    found: Floats,
) -> None:  # fmt: skip
    block = block_size(size)
    for start in range(0, count, block):
        number = min(block, count - start)
        block_moments(Rows(x.data, advance(x.offsets, start)), number, size, epsilon, found)
        for k in range(number):
            centre, rest, rstd = found[k], found[LANES + k], found[2 * LANES + k]
            source, target = advance(x.data, x.offsets[start + k]), advance(y.data, y.offsets[start + k])
            means[start + k], stds[start + k] = centre + rest, 1 / rstd
            for i in range(0, size, WIDE):
                unit, left = (load_wide(source, i, size - i) - centre - rest) * rstd, size - i
                store(
                    target, i, unit * load_wide(affine.scale, i, left) + load_wide(affine.bias, i, left), left
                )


def _vectors(ctx: LoweringContext, buffers: Sequence[Buffer]) -> list[Buffer]:
    return [dense(ctx, buffer) for buffer in buffers]


@NUMBA.kernel("InstanceNorm", "GroupNorm", epilogue=True)
def grouped_norm(op: GroupedNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    x, (scale, bias) = op.to_nchw(ctx.inputs[0]), _vectors(ctx, ctx.inputs[1:])
    batch, channels = x.shape[:2]
    if channels > 1 and x.runs_along(1):
        return normalize_pixels(op, ctx, pixels(op, ctx.inputs[0]), scale, bias, batch, op.groups(channels))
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
        x=rows_of(ctx, dense(ctx, x).reshaped(batch * groups, planes * size)),
        affine=Affine(scale=scale, bias=bias),
        epsilon=op.epsilon,
        floor=out.floor,
        y=Output(data=y, streaming=False) if out.tail else _output(y, size),
        statistics=Statistics(means=means, rstds=rstds),
        found=scratch(ctx, 3, LANES),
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
        found=scratch(ctx, 3, LANES),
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
        mean, rstd = moments(advance(x, at), size, epsilon)
        centre, plain, weighted = np.float32(mean), 0.0, 0.0
        for start in range(at, at + size, RUN):
            sums = products = splat_wide(0.0)
            for i in range(start, min(start + RUN, at + size), WIDE):
                prefetch(dy, i + RUN)
                prefetch(dy, i + RUN + LANES)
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
