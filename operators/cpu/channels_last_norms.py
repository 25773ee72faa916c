"""Normalizing images that have their channels last: InstanceNorm, GroupNorm, and SpatialBN as it trains."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense, in_rows
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.image import from_pixels, output_pixels, pixels
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    WIDE,
    Doubles,
    Floats,
    Ints,
    advance,
    at_least,
    clamped,
    load,
    load_wide,
    splat,
    splat_wide,
    store,
    widen,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, scratch, split_range, task_count, task_grid
from recaffe.operators.cpu.records import Affine, EpilogueParams, Rows, Statistics, rows_of
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.gradient import Gradient
from recaffe.operators.nn.normalization import GroupedNorm, SpatialBN
from recaffe.operators.spec import FLOAT64, Array
from recaffe.operators.symbolic import arange, greatest, least


class _Coefficients(NamedTuple):
    """y = (x - mean) * gain + shift, for each channel."""

    means: Floats
    gains: Floats
    shifts: Floats


class _Moments(NamedTuple):
    means: Floats
    variances: Floats


@Microkernel
def _pixel_moments(count: int, channels: int, x: Rows, out: Floats) -> None:
    """For each channel of some pixels: a centre, and the sums of the distances from it and of their
    squares.
    """
    for c in range(0, channels, WIDE):
        left, sums = channels - c, splat_wide(0.0)
        for pixel in range(count):
            sums += load_wide(x.data, x.offsets[pixel] + c, left)
        centre = sums / count
        sums = spread = splat_wide(0.0)
        for pixel in range(count):
            offset = load_wide(x.data, x.offsets[pixel] + c, left) - centre
            sums, spread = sums + offset, spread + offset * offset
        store(out, c, centre, left)
        store(out, channels + c, sums, left)
        store(out, 2 * channels + c, spread, left)


@Microkernel
def _merge_moments(parts: int, counts: Ints, channels: int, moments: Floats, merged: Doubles) -> None:
    """`merged` gets each channel's mean, and then each one's variance."""
    for c in range(0, channels, LANES):
        left, size = channels - c, 0
        origin = widen(load(moments, c, left))
        sums = squares = widen(splat(0.0))
        for part in range(parts):
            at, count = 3 * channels * part + c, counts[part]
            gap, offsets = widen(load(moments, at, left)) - origin, widen(load(moments, at + channels, left))
            squares += widen(load(moments, at + 2 * channels, left)) + gap * (2 * offsets + gap * count)
            sums, size = sums + offsets + gap * count, size + count
        store(merged, c, origin + sums / size, left)
        store(merged, channels + c, at_least((squares - sums * sums / size) / size, 0.0), left)


@Microkernel
def _group_coefficients(
    channels: int, width: int, merged: Doubles, affine: Affine, epsilon: float, out: _Coefficients,
    moments: _Moments, rstds: Floats,
) -> None:  # fmt: skip
    """For groups of `width` channels."""
    for group in range(channels // width):
        mean = variance = 0.0
        for c in range(group * width, (group + 1) * width):
            mean += merged[c] / width
        for c in range(group * width, (group + 1) * width):
            variance += (merged[channels + c] + (merged[c] - mean) * (merged[c] - mean)) / width
        rstd, centre = 1 / math.sqrt(variance + epsilon), np.float32(mean)
        moments.means[group], moments.variances[group], rstds[group] = mean, variance, rstd
        for c in range(group * width, (group + 1) * width):
            gain = rstd * affine.scale[c]
            out.means[c], out.gains[c], out.shifts[c] = centre, gain, affine.bias[c] - (mean - centre) * gain


@Microkernel
def _normalize_pixels(
    count: int, channels: int, x: Rows, coefficients: _Coefficients, out: EpilogueParams
) -> None:
    """Of the epilogue, it applies all but the bias."""
    means, gains, shifts = coefficients
    for pixel in range(count):
        source, target = advance(x.data, x.offsets[pixel]), advance(out.y.data, out.y.offsets[pixel])
        residual = advance(out.residual.data, out.residual.offsets[pixel])
        for c in range(0, channels, LANES):
            left = channels - c
            value = (load(source, c, left) - load(means, c, left)) * load(gains, c, left) + load(
                shifts, c, left
            )
            if out.has_residual:
                value += load(residual, c, left)
            store(target, c, clamped(value, out.clamp), left)


def _parts(ctx: LoweringContext, pixels: int) -> tuple[Array, Array]:
    """Runs of pixels that are short enough to be summed in float32."""
    return split_range(pixels, greatest(-(-pixels // 256), least(pixels // 32, ctx.compiler.threads)))


def normalize_pixels(
    op: GroupedNorm | SpatialBN,
    ctx: LoweringContext,
    x: Buffer,
    scale: Buffer,
    bias: Buffer,
    batch: int,
    groups: int,
) -> list[Buffer]:
    """The output, the means, 1 / the deviations and the variances, for `batch` equal runs of pixels."""
    channels = x.shape[-1]
    size = x.size // (batch * channels)
    starts, counts = _parts(ctx, size)
    sample, _, start, count = task_grid(split_range(batch, batch), (starts, counts))
    moments = Buffer.new((batch, starts.size, 3, channels))
    own = Pointer(moments, arange(sample.size) * 3 * channels)
    launch(ctx, _pixel_moments(count, channels, x=rows_of(ctx, x, sample * size + start), out=own))

    means, rstds, variances = (Buffer.new((batch, groups)) for _ in range(3))
    vectors, each = [Buffer.new((batch, channels)) for _ in _Coefficients._fields], arange(batch)

    def coefficients(sample: Array) -> _Coefficients:
        return _Coefficients(*(Pointer(vector, sample * channels) for vector in vectors))

    merged, own = scratch(ctx, 2, channels, dtype=FLOAT64), Pointer(moments, each * moments.strides[0])
    finish = _group_coefficients(
        channels=channels,
        width=channels // groups,
        merged=merged,
        affine=Affine(scale=scale, bias=bias),
        epsilon=op.epsilon,
        out=coefficients(each),
        moments=_Moments(means=Pointer(means, each * groups), variances=Pointer(variances, each * groups)),
        rstds=Pointer(rstds, each * groups),
    )
    launch(ctx, _merge_moments(starts.size, Buffer.holding(counts), channels, own, merged), finish)

    out = Epilogue.of(
        ctx, output_pixels(op, ctx), (), functools.partial(pixels, op), ("residual", "floor", "ceiling")
    )
    tasks = out.task_count(ctx, x.size / 4)
    sample, _, start, count = task_grid(split_range(batch, batch), split_range(size, -(-tasks // batch)))
    row = sample * size + start
    launch(
        ctx,
        _normalize_pixels(count, channels, rows_of(ctx, x, row), coefficients(sample), out.params(ctx, row)),
        *out.finish(ctx, (row, count, 0, channels)),
    )
    ctx.label = "pixels"
    return [from_pixels(op, out.y), means, rstds, variances]


@Microkernel
def _update_running_statistics(
    channels: int, share: float, unbias: float, batch: _Moments, old: _Moments, new: _Moments
) -> None:
    for c in range(channels):
        new.means[c] = old.means[c] + share * (batch.means[c] - old.means[c])
        new.variances[c] = old.variances[c] + share * (batch.variances[c] * unbias - old.variances[c])


@NUMBA.kernel("SpatialBN", epilogue=True)
def batch_norm(op: SpatialBN, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """At test time it has become an AffineChannel, if its parameters are constant."""
    if op.is_test or len(ctx.inputs) != 5:
        return None
    x, (scale, bias, *running) = (
        in_rows(ctx, pixels(op, ctx.inputs[0])),
        (dense(ctx, b) for b in ctx.inputs[1:]),
    )
    y, mean, rstd, variance = normalize_pixels(op, ctx, x, scale, bias, 1, scale.size)
    updated, count = [Buffer.new(b.shape) for b in running], x.size // scale.size
    update = _update_running_statistics(
        channels=scale.size,
        share=1 - op.momentum,
        unbias=count / greatest(count - 1, 1),
        batch=_Moments(means=mean, variances=variance),
        old=_Moments(means=running[0], variances=running[1]),
        new=_Moments(means=updated[0], variances=updated[1]),
    )
    launch(ctx, update)
    return [y, *updated, *(b.reshaped(*running[0].shape) for b in (mean, rstd))]


@Microkernel
def _gradient_sums(count: int, channels: int, x: Rows, dy: Rows, saved: Statistics, sums: Floats) -> None:
    """Some pixels' shares of the gradients of the scale and the bias."""
    for c in range(0, channels, WIDE):
        left = channels - c
        centre, weighted, plain = load_wide(saved.means, c, left), splat_wide(0.0), splat_wide(0.0)
        for pixel in range(count):
            grad = load_wide(dy.data, dy.offsets[pixel] + c, left)
            weighted, plain = (
                weighted + grad * (load_wide(x.data, x.offsets[pixel] + c, left) - centre),
                plain + grad,
            )
        store(sums, c, weighted * load_wide(saved.rstds, c, left), left)
        store(sums, channels + c, plain, left)


@Microkernel
def _input_gradient(
    count: int,
    channels: int,
    x: Rows,
    dy: Rows,
    saved: Statistics,
    scale: Floats,
    sums: Floats,
    share: float,
    dx: Floats,
) -> None:
    for pixel in range(count):
        for c in range(0, channels, LANES):
            left = channels - c
            inverse = load(saved.rstds, c, left)
            unit = (load(x.data, x.offsets[pixel] + c, left) - load(saved.means, c, left)) * inverse
            common = unit * (load(sums, c, left) * share) + load(sums, channels + c, left) * share
            grad = load(dy.data, dy.offsets[pixel] + c, left) - common
            store(dx, pixel * channels + c, grad * inverse * load(scale, c, left), left)


@NUMBA.kernel("SpatialBNGradient")
def batch_norm_gradient(op: Gradient, ctx: LoweringContext) -> Sequence[Buffer] | None:
    norm = op.forward
    assert isinstance(norm, SpatialBN)
    if norm.is_test or len(ctx.inputs) != 5:
        return None
    x, dy = (in_rows(ctx, pixels(norm, ctx.inputs[k])) for k in (0, 2))
    scale, mean, rstd = (dense(ctx, ctx.inputs[k]) for k in (1, 3, 4))
    channels, size, dx = scale.size, x.size // scale.size, Buffer.new(x.shape)

    def read(row: Array) -> dict[str, object]:
        saved = Statistics(means=mean, rstds=rstd)
        return {
            "channels": channels,
            "x": rows_of(ctx, x, row),
            "dy": rows_of(ctx, dy, row),
            "saved": saved,
        }

    row, count = _parts(ctx, size)
    parts = Buffer.new((row.size, 2 * channels))
    launch(ctx, _gradient_sums(count, **read(row), sums=Pointer(parts, arange(row.size) * 2 * channels)))
    sums = reduce_axes(ctx, "Sum", parts, [0])
    row, count = split_range(size, task_count(ctx, x.size / 2))
    launch(
        ctx,
        _input_gradient(
            count, **read(row), scale=scale, sums=sums, share=1 / size, dx=Pointer(dx, row * channels)
        ),
    )
    ctx.label = "pixels"
    return [
        from_pixels(norm, dx),
        *(part.reshaped(*scale.shape) for part in (sums[:channels], sums[channels:])),
    ]
