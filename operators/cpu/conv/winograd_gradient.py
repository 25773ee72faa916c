"""The gradient of a convolution's filters, by Winograd's method.

Tiles of the input and of the output's gradient are both transformed. Their products, summed over all tiles,
are the gradient of the transformed filters. The adjoint of the filters' transform takes that to the taps.
"""

import math

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv import winograd
from recaffe.operators.cpu.gemm import IndirectMatrix, runs_of, sum_over_rows
from recaffe.operators.cpu.image import ImageView
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL
from recaffe.operators.cpu.launch import Pointer, filled, launch, split_range
from recaffe.operators.cpu.records import Groups, Rows
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.layout import Window
from recaffe.operators.symbolic import arange, cheapest

_FEWEST_TILES = 64  # in a task, to repay writing out its sums


def _tasks(ctx: LoweringContext, window: Window, x: Buffer, dy: Buffer, tile: int) -> tuple[int, int]:
    """How many tiles there are, and how many tasks share them."""
    tiles = x.shape[0] * math.prod(-(-n // tile) for n in window.output)
    tile_bytes = 4 * (tile + window.kernel[0] - 1) ** 2 * (x.shape[-1] + dy.shape[-1])
    return tiles, round_up(-(-tiles // max(_FEWEST_TILES, CACHE_BYTES // tile_bytes)), ctx.compiler.threads)


def best_tile(ctx: LoweringContext, window: Window, x: Buffer, dy: Buffer) -> int | None:
    """The quickest tile size by the cost model, or None if the direct method is quicker."""
    channels, vectors = x.shape[-1], -(-dy.shape[-1] // LANES)
    if not winograd.suits(window, channels):
        return None
    costs: dict[int | None, float] = {None: dy.size / dy.shape[-1] * window.taps * channels * vectors / 2}
    for tile in winograd.TILES[window.kernel[0]]:
        tiles, tasks = _tasks(ctx, window, x, dy, tile)
        each = channels * vectors / 2 + winograd.TRANSFORM_CYCLES * (-(-channels // LANES) + vectors)
        sums = 8 * LANES * winograd.MEMORY_BYTE_CYCLES * tasks + window.taps
        costs[tile] = (tile + window.kernel[0] - 1) ** 2 * (tiles * each + sums * channels * vectors)
    return cheapest(costs)  # type: ignore[no-any-return]


def filter_gradient(ctx: LoweringContext, x: Buffer, window: Window, dy: Buffer, tile: int) -> Buffer:
    """As (kernel, kernel, channels, outputs)."""
    kernel, channels, outputs = window.kernel[0], x.shape[-1], dy.shape[-1]
    size, corners = tile + kernel - 1, winograd.tile_corners(window, tile)
    first, count = split_range(*_tasks(ctx, window, x, dy, tile))
    v, u = (winograd.planes_for(ctx, size, count, length) for length in (channels, outputs))
    tiles = winograd.Tiles(first=first, number=count, across=corners[1].size)
    zeros, starts = (
        filled(ctx, 0, max(channels, outputs)),
        [at - pad for at, pad in zip(corners, window.before)],
    )
    image, grads = (
        winograd.tiled(ImageView.whole(x), starts, size, zeros),
        winograd.tiled(ImageView.whole(dy), corners, tile, zeros),
    )
    calls = [winograd.transform_input(size)(tiles=tiles, channels=channels, x=image, v=winograd.as_planes(v))]
    for column in range(0, outputs, PANEL):  # it takes the place of packed weights
        width, part = min(PANEL, outputs - column), grads._replace(data=Pointer(dy, column))
        panel = winograd.Planes(
            data=Pointer(u, column * count), pitch=round_up(width, LANES), plane=u.strides[0]
        )
        calls.append(winograd.transform_gradient(tile, kernel)(tiles=tiles, channels=width, x=part, v=panel))
    sums, task = Buffer.new((first.size, size * size, channels, outputs)), arange(first.size)
    by_channel = IndirectMatrix(
        rows=Rows(data=v, offsets=ctx.compiler.table(arange, channels)),
        runs=Pointer(Buffer.holding(runs_of(0 * count, count)), 2 * task),
        run_count=1,
        pitch=v.strides[1],
    )
    planes = Groups(number=size * size, x_step=v.strides[0], w_step=u.strides[0], y_step=sums.strides[1])
    own = Pointer(sums, task * sums.strides[0])
    launch(ctx, *calls, sum_over_rows(ctx, channels, outputs, by_channel, u, own, planes))
    total = reduce_axes(ctx, "Sum", sums, [0]).reshaped(size * size, channels * outputs)
    taps = winograd.mix_planes(ctx, winograd.filter_transform(tile, kernel).T, total)
    return taps.reshaped(kernel, kernel, channels, outputs)
