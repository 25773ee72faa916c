"""The gradient of a convolution's filters, by Winograd's method.

Tiles of the input and of the output's gradient are both transformed. Their products, summed over all tiles,
are the gradient of the transformed filters. The adjoint of the filters' transform takes that to the taps.
"""

import math

from recaffe.operators.backend.buffer import Buffer, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv import winograd
from recaffe.operators.cpu.conv.transforms import Planes, mix_planes, transform_gradient, transform_input
from recaffe.operators.cpu.conv.winograd import Tiling
from recaffe.operators.cpu.gemm import IndirectMatrix, runs_of, sum_over_rows
from recaffe.operators.cpu.image import ImageView
from recaffe.operators.cpu.jit.target import CACHE_BYTES, LANES, PANEL, PRODUCTS_PER_CYCLE
from recaffe.operators.cpu.launch import Pointer, filled, launch, split_range
from recaffe.operators.cpu.records import Groups, Rows
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.layout import Window
from recaffe.operators.symbolic import arange, cheapest

_FEWEST_TILES = 64  # in a task, to repay writing out its sums


def _tasks(ctx: LoweringContext, tiling: Tiling, x: Buffer, dy: Buffer) -> tuple[int, int]:
    """How many tiles there are, and how many tasks share them."""
    tiles, tile_bytes = (
        x.shape[0] * math.prod(tiling.counts()),
        4 * tiling.planes * (x.shape[-1] + dy.shape[-1]),
    )
    return tiles, round_up(-(-tiles // max(_FEWEST_TILES, CACHE_BYTES // tile_bytes)), ctx.compiler.threads)


def best_tiling(ctx: LoweringContext, window: Window, x: Buffer, dy: Buffer) -> Tiling | None:
    """The quickest by the cost model, or None if the direct method is quicker."""
    channels, vectors = x.shape[-1], -(-dy.shape[-1] // LANES)
    offers = [tiling for tiling in winograd.tilings(window, channels) if len(tiling.summed_taps) == 1]
    if not offers:
        return None
    products = channels * vectors / PRODUCTS_PER_CYCLE
    costs: dict[Tiling | None, float] = {None: dy.size / dy.shape[-1] * window.taps * products}
    for tiling in offers:
        tiles, tasks = _tasks(ctx, tiling, x, dy)
        each = products + winograd.TRANSFORM_CYCLES * (-(-channels // LANES) + vectors)
        sums = 8 * LANES * winograd.MEMORY_BYTE_CYCLES * tasks + window.taps
        costs[tiling] = tiling.planes * (tiles * each + sums * channels * vectors)
    return cheapest(costs)  # type: ignore[no-any-return]


def filter_gradient(ctx: LoweringContext, x: Buffer, tiling: Tiling, dy: Buffer) -> Buffer:
    """As (*kernel, channels, outputs)."""
    channels, outputs = x.shape[-1], dy.shape[-1]
    first, count = split_range(*_tasks(ctx, tiling, x, dy))
    v, u = (winograd.planes_for(ctx, tiling.planes, count, length) for length in (channels, outputs))
    tiles, zeros = tiling.run(first, count), filled(ctx, 0, max(channels, outputs))
    image, grads = tiling.inputs(ImageView.whole(x), zeros, *tiling.summed_taps), tiling.outputs(dy, zeros)
    calls = [
        transform_input(*tiling.methods)(tiles=tiles, channels=channels, x=image, v=winograd.as_planes(v))
    ]
    for column in range(0, outputs, PANEL):  # it takes the place of packed weights
        width, part = min(PANEL, outputs - column), grads._replace(data=Pointer(dy, column))
        panel = Planes(data=Pointer(u, column * count), pitch=round_up(width, LANES), plane=u.strides[0])
        calls.append(transform_gradient(*tiling.methods)(tiles=tiles, channels=width, x=part, v=panel))
    sums, task = Buffer.new((first.size, tiling.planes, channels, outputs)), arange(first.size)
    by_channel = IndirectMatrix(
        rows=Rows(data=v, offsets=ctx.compiler.table(arange, channels)),
        runs=Pointer(Buffer.holding(runs_of(0 * count, count)), 2 * task),
        run_count=1,
        pitch=v.strides[1],
    )
    planes = Groups(number=tiling.planes, x_step=v.strides[0], w_step=u.strides[0], y_step=sums.strides[1])
    own = Pointer(sums, task * sums.strides[0])
    launch(ctx, *calls, sum_over_rows(ctx, channels, outputs, by_channel, u, own, planes))
    total = reduce_axes(ctx, "Sum", sums, [0]).reshaped(tiling.planes, channels * outputs)
    taps = mix_planes(ctx, winograd.filter_transform(*tiling.methods).T, total)
    return taps.reshaped(*tiling.window.kernel, channels, outputs)
