"""Int8 windows that keep channels apart: depthwise convolution, pools and resizing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.image import pixel_taps
from recaffe.operators.cpu.int8.requantize import Epilogue, Output, store_rows
from recaffe.operators.cpu.int8.staging import Windows
from recaffe.operators.cpu.int8.vector import (
    BYTES,
    I16,
    Raw,
    add_pair_products,
    cases,
    cast,
    larger_bytes,
    load_bytes,
    rolled_loop,
    splat_bytes,
    store_bytes,
)
from recaffe.operators.cpu.int8.weights import INT16, centred_weights, padded_bias
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, TILE_VECTORS
from recaffe.operators.cpu.jit.vector import I64, WIDE, Int32s, Ints, Simd, advance, instruction
from recaffe.operators.cpu.launch import Pointer, launch, scratch, split_range, task_count
from recaffe.operators.cpu.records import TapTable
from recaffe.operators.layout import Window
from recaffe.operators.spec import INT32, Array
from recaffe.operators.symbolic import greatest, least

_PIXELS = 2 * TILE_VECTORS  # that share the loads of the weights
# Two taps are interleaved within each 128 bits, as processors do it. These channels end up in each vector.
_HALVES = [[lane // 4 * 8 + side + lane % 4 for lane in range(LANES)] for side in (0, 4)]
_ORDER = np.ravel(_HALVES)


class _Taps(NamedTuple):
    """Pixel i's taps are at `data[starts[i] + offsets[t]]`, and come in pairs."""

    data: Raw
    starts: Ints
    offsets: Ints
    pairs: int


def _emit_pixels(simd: Simd, pixels: int, x: _Taps, channel: Any, w: Any, bias: Any, out: Any) -> None:
    b = simd.builder
    start = [simd.shuffle(*[simd.load(bias, None, WIDE)] * 2, channels) for channels in _HALVES]
    sums = [list(map(simd.variable, start)) for _ in range(pixels)]
    data = simd.at(cast(simd, x.data, I16), channel)
    sources = [simd.at(data, simd.read(x.starts, pixel)) for pixel in range(pixels)]
    with rolled_loop(simd, x.pairs) as pair:
        taps = [simd.read(simd.at(x.offsets, side), b.shl(pair, I64(1))) for side in (0, 1)]
        weights = [simd.load(simd.at(simd.at(w, side * LANES), b.mul(pair, I64(WIDE)))) for side in (0, 1)]
        for source, own in zip(sources, sums):
            first, second = (simd.load(simd.at(source, tap), None, WIDE) for tap in taps)
            for channels, weight, total in zip(_HALVES, weights, own):
                both = simd.shuffle(first, second, [c + side for c in channels for side in (0, WIDE)])
                b.store(add_pair_products(simd, b.load(total), both, weight), total)
    for pixel, (low, high) in enumerate(sums):
        in_order = simd.shuffle(b.load(low), b.load(high), np.argsort(_ORDER).tolist())
        simd.store(simd.at(out, pixel * WIDE), in_order)


@instruction("void")
def _sum_pixels(simd: Simd, count: Any, *arguments: Any) -> None:
    """The sums of WIDE channels, for up to _PIXELS pixels."""
    for pixels in cases(simd, count, range(1, _PIXELS + 1)):
        _emit_pixels(simd, pixels, *arguments)


@Microkernel
def _weigh(count: int, channels: int, x: _Taps, w: Int32s, bias: Int32s, out: Output, sums: Int32s) -> None:
    for first in range(0, count, _PIXELS):
        pixels, own = min(_PIXELS, count - first), _Taps(x.data, advance(x.starts, first), x.offsets, x.pairs)
        for c in range(0, channels, WIDE):
            _sum_pixels(pixels, own, c, advance(w, c * x.pairs), advance(bias, c), sums)
            store_rows(sums, WIDE, pixels, min(WIDE, channels - c), out, first, c)


def _paired(w: Array) -> Array:
    """From (channels, taps) to the order in which `_weigh` reads them."""
    w = np.pad(w, [(0, -len(w) % WIDE), (0, w.shape[1] % 2)])
    blocks = w.reshape(-1, WIDE, w.shape[1] // 2, 2)[:, _ORDER]
    return np.ascontiguousarray(blocks.transpose(0, 2, 1, 3)).view(INT32)


def _depthwise_weights(w: Array) -> Array:
    return _paired(centred_weights(w).reshape(len(w), -1))


def _unit_weights(channels: int, taps: int) -> Array:
    return _paired(np.ones((channels, taps), INT16))


def weigh(
    ctx: LoweringContext, x: Buffer, window: Window, w: Buffer | None, bias: Array, out: Epilogue
) -> None:
    """For each channel, the bias plus the weighted taps. w is (channels, *kernel); without it, all are 1."""
    channels, taps, source = len(bias), int(window.taps), Windows(x, window, INT16)
    weights = (
        ctx.compiler.prepared(_depthwise_weights, w)
        if w
        else ctx.compiler.table(_unit_weights, channels, taps)
    )
    offsets, image = source.taps(), source.image
    # A band should stay in cache, but not be mostly what its neighbours copy too.
    bands = math.ceil(2 * image.size / greatest(CACHE_BYTES / 4, 8 * offsets[-1]))
    tasks = task_count(ctx, (out.y.size * (taps + 8) + 2 * x.size) / WIDE)
    row, count = split_range(
        out.y.size // channels, greatest(tasks, round_up(bands, least(tasks, ctx.compiler.threads)))
    )
    calls, data = source.staged(ctx, row, count)
    paired = Buffer.holding(offsets[np.minimum(np.arange(round_up(taps, 2)), taps - 1)])
    own = _Taps(data=data, starts=source.starts(ctx, row), offsets=paired, pairs=-(-taps // 2))
    sums = scratch(ctx, _PIXELS, WIDE)
    launch(ctx, *calls, _weigh(count, channels, own, weights, padded_bias(bias), out.params(ctx, row), sums))
    ctx.label = "int8 windows"


@Microkernel
def _largest(count: int, channels: int, x: Raw, size: int, table: TapTable, floor: int, y: Raw) -> None:
    sources, taps = table
    for pixel in range(count):
        for c in range(0, channels, BYTES):
            top, at = splat_bytes(floor), pixel * channels + c
            for tap in range(pixel * taps, (pixel + 1) * taps):
                if sources[tap] >= 0:
                    top = larger_bytes(top, load_bytes(x, sources[tap] + c, size - sources[tap] - c))
            store_bytes(y, at, top, count * channels - at)  # the next pixel covers what is too much


def take_largest(ctx: LoweringContext, x: Buffer, positions: Sequence[Array], floor: int) -> Buffer:
    """Along each spatial axis, `positions` says where each (output, tap) is in x, or has -1."""
    y, channels = Buffer.new(ctx.outputs[0].shape, x.dtype), x.shape[-1]
    taps = math.prod(along.shape[1] for along in positions)
    row, count = split_range(y.size // channels, task_count(ctx, y.size * (taps + 2) / LANES))
    table = TapTable(offsets=Pointer(Buffer.holding(pixel_taps(x, positions)), row * taps), taps=taps)
    launch(ctx, _largest(count, channels, x, x.size, table, floor, Pointer(y, row * channels)))
    ctx.label = "int8 windows"
    return y
