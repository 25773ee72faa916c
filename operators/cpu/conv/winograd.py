"""Winograd's convolution, which trades most multiplications for additions.

Tiles run along the last two axes on which the kernel is longer than 1, and the taps along any earlier axis
are summed like more channels. A dilated layer's tiles have gaps between their pixels. A task transforms a
block of tiles, multiplies, and transforms back, all in its own scratch space.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer, aligned_empty, round_up
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.conv.toom_cook import Method
from recaffe.operators.cpu.conv.transforms import (
    Planes,
    TileEpilogue,
    Tiles,
    mix_planes,
    transform_input,
    transform_output,
)
from recaffe.operators.cpu.elementwise import reshaped
from recaffe.operators.cpu.epilogue import Epilogue
from recaffe.operators.cpu.gemm import PackedWeights, pack, product_call
from recaffe.operators.cpu.image import ImageView, tap_table
from recaffe.operators.cpu.jit.target import (
    CACHE_BYTES,
    LANES,
    PANEL,
    PRODUCTS_PER_CYCLE,
    SHARED_CACHE_BYTES,
    TILE_ROWS,
)
from recaffe.operators.cpu.launch import Pointer, filled, launch, scratch, split_range, task_grid
from recaffe.operators.cpu.records import Groups, PaddedImage, rows_of
from recaffe.operators.layout import Window
from recaffe.operators.spec import Array, Shape
from recaffe.operators.symbolic import arange, cheapest, greatest, least, select, typical

# The cost model, in cycles. One core transforms a vector of a tile; all together bring in a byte of weights.
TRANSFORM_CYCLES, _CACHED_BYTE_CYCLES, MEMORY_BYTE_CYCLES = 14 / PRODUCTS_PER_CYCLE, 0.05, 0.14
_USUAL_BOXES = 32


@dataclass(frozen=True, eq=False)
class Tiling:
    """A convolution's outputs, cut into tiles with this side along each of `axes`."""

    window: Window
    axes: Sequence[int]
    tile: int

    @property
    def methods(self) -> list[Method]:
        """For the rows of a tile, and for its columns."""
        own = (Method(self.tile, int(self.window.kernel[k]), int(self.window.stride[k])) for k in self.axes)
        return [Method(), *own][-2:]

    @property
    def planes(self) -> int:
        return math.prod(sum(method.sizes) for method in self.methods)

    @property
    def summed_taps(self) -> list[Shape]:
        """The taps along the axes that have no tiles."""
        lengths = (1 if axis in self.axes else n for axis, n in enumerate(self.window.kernel))
        return list(itertools.product(*map(range, lengths)))

    @property
    def label(self) -> str:
        return f"winograd {'x'.join([str(self.tile)] * len(self.axes))}"

    def counts(self, output: Sequence[int] | None = None) -> list[int]:
        """The tiles along each axis."""
        blocks = (
            (n, d, d * self._side(k))
            for k, (n, d) in enumerate(zip(output or self.window.output, self.window.dilation))
        )
        return [n // block * d + least(n % block, d) for n, d, block in blocks]

    def run(self, first: Array, count: Array) -> Tiles:
        return Tiles(first=first, number=count, across=math.prod(self.counts()[self.axes[-1] :]))

    def _side(self, axis: int) -> int:
        return self.tile if axis in self.axes else 1

    def _starts(self) -> list[Array]:
        """Along each axis, each tile's first output. Tiles that are dilated interleave."""
        pairs = enumerate(zip(map(arange, self.counts()), self.window.dilation))
        return [
            at // d * (d * self._side(k)) + at % d if d > 1 else at * self._side(k) for k, (at, d) in pairs
        ]

    def _output_offsets(self, image: ImageView) -> list[Array]:
        pairs = enumerate(zip(self._starts(), self.window.dilation))
        return [image.axis_offsets(k, np.add.outer(at, np.arange(self._side(k)) * d)) for k, (at, d) in pairs]

    def _image(self, x: Buffer, axes: Sequence[Array], padding: Buffer, column: Any = 0) -> PaddedImage:
        """With the rows of each row of tiles in turn, through the whole batch, and likewise the columns."""
        ys = tap_table(arange(x.shape[0]) * x.strides[0], axes[: self.axes[-1]])
        xs = tap_table(arange(1), axes[self.axes[-1] :])
        return PaddedImage(
            data=Pointer(x, column), ys=Buffer.holding(ys), xs=Buffer.holding(xs), padding=padding
        )

    def inputs(self, image: ImageView, padding: Buffer, tap: Sequence[int]) -> PaddedImage:
        window, axes = self.window, []
        for k, starts in enumerate(self._starts()):
            span = (self.tile - 1) * int(window.stride[k]) + int(window.kernel[k]) if k in self.axes else 1
            within = (tap[k] + np.arange(span)) * window.dilation[k]
            axes.append(
                image.axis_offsets(k, np.add.outer(starts * window.stride[k] - window.before[k], within))
            )
        return self._image(image.x, axes, padding)

    def outputs(self, y: Buffer, padding: Buffer, column: Any = 0) -> PaddedImage:
        return self._image(y, self._output_offsets(ImageView.whole(y)), padding, column)

    def pixel_order(self, batch: int) -> Array:
        """The number of each pixel of each tile in turn. It is negative for one outside the image."""
        numbers = Buffer.new((batch, *self.window.output, 1))
        starts = arange(batch) * numbers.strides[0]
        return tap_table(starts, self._output_offsets(ImageView.whole(numbers))).ravel()


def tilings(window: Window, channels: int) -> list[Tiling]:
    """Those on offer. Rounding grows with the products along each axis, and the two axes multiply it."""
    axes = [axis for axis, kernel in enumerate(window.kernel) if kernel > 1][-2:]
    if not axes or 2 * channels < LANES or any(window.stride[k] > 2 or window.kernel[k] > 7 for k in axes):
        return []

    def is_accurate(method: Method) -> bool:
        most = 8 if len(axes) == 1 or method.kernel == 5 else 6
        return method.exists and max(method.sizes) <= most and sum(method.sizes) <= 9

    offers = (Tiling(window, axes, tile) for tile in (2, 3, 4, 6))
    return [tiling for tiling in offers if all(map(is_accurate, tiling.methods))]


def best_tiling(ctx: LoweringContext, window: Window, batch: int, w: Buffer, exact: bool) -> Tiling | None:
    """The quickest by the cost model, or None if the direct method is quicker.

    With `exact` it must round no worse than the direct method, which only the smallest transform does.
    """
    groups, *_, channels, outputs = w.shape
    offers = tilings(window, channels)
    offers = [t for t in offers if not exact or (t.tile == 2 and max(m.sizes[0] for m in t.methods) <= 4)]
    if not offers:
        return None
    batch, image = _USUAL_BOXES if ctx.on_boxes else typical(batch), list(map(typical, window.output))
    cached = ctx.compiler.weight_bytes < SHARED_CACHE_BYTES / 2
    vector_cycles = 4 * LANES * ctx.compiler.threads * (_CACHED_BYTE_CYCLES if cached else MEMORY_BYTE_CYCLES)
    tap_vectors = groups * channels * -(-outputs // LANES)

    def cycles(rows: int, taps: int) -> float:
        arithmetic, memory = (
            taps * tap_vectors * each for each in (rows / PRODUCTS_PER_CYCLE, vector_cycles)
        )
        return greatest(arithmetic, memory) + least(arithmetic, memory) / 4  # type: ignore[no-any-return]

    costs: dict[Tiling | None, float] = {None: cycles(batch * math.prod(image), window.taps)}
    for tiling in offers:
        tiles, summed = batch * math.prod(tiling.counts(image)), len(tiling.summed_taps)
        spills = 1.5 if tiling.planes > 36 else 1  # its transforms run out of registers
        transformed = summed * -(-groups * channels // LANES) + -(-groups * outputs // LANES)
        costs[tiling] = (
            cycles(tiles, tiling.planes * summed)
            + tiles * tiling.planes * transformed * TRANSFORM_CYCLES * spills
        )
        if not ctx.compiler.is_constant(w):
            costs[tiling] += tiling.planes * tap_vectors * (window.taps + summed * vector_cycles)
    return cheapest(costs)  # type: ignore[no-any-return]


def filter_transform(down: Method, across: Method) -> Array:
    """How much of each tap goes into each plane of the transformed weights."""
    return np.kron(down.transforms.weights, across.transforms.weights).astype(np.float32)


def _transformed(w: Array, shape: Shape, down: Method, across: Method) -> Array:
    mixtures = filter_transform(down, across)
    taps = pack(w, shape).reshape(mixtures.shape[1], -1)
    planes = aligned_empty((len(mixtures), taps.shape[1]))
    return np.einsum("pt,tk->pk", mixtures, taps, out=planes)  # BLAS would leave its threads spinning


def _weights(ctx: LoweringContext, w: Buffer, tiling: Tiling) -> PackedWeights:
    """A matrix for each plane and group. Constant weights are transformed once, and others on each run."""
    groups, outputs, taps = w.shape[0], w.shape[-1], math.prod(method.kernel for method in tiling.methods)
    tiled = [1 + axis for axis in tiling.axes]
    w = w.transpose([*tiled, *(axis for axis in range(w.ndim) if axis not in tiled)])
    shape = taps * groups, w.size // (taps * groups * outputs), outputs
    if ctx.compiler.is_constant(w):
        planes = ctx.compiler.prepared(_transformed, w, shape, *tiling.methods)
    else:
        panels = PackedWeights.pack(ctx, reshaped(ctx, w, *shape)).panels
        planes = mix_planes(
            ctx, filter_transform(*tiling.methods), panels.reshaped(taps, panels.size // taps)
        )
    return PackedWeights(planes, tiling.planes * groups, *shape[1:])


def _split(
    ctx: LoweringContext, tiles: int, tile_bytes: int, w: PackedWeights, is_grouped: bool
) -> list[Array]:
    """Blocks of tiles whose scratch space fits the cache, but which are long enough to repay reading w."""
    threads, rows = ctx.compiler.threads, TILE_ROWS[min(-(-w.columns // LANES), len(TILE_ROWS)) - 1]
    cached = w.nbytes < CACHE_BYTES * 5 // 4
    most = rows * max(2 if cached else 5, CACHE_BYTES // (4 if cached else 1) // (tile_bytes * rows))
    blocks, panels = -(-tiles // most), -(-w.columns // PANEL)
    idle = (blocks < 2 * threads) & ((blocks % threads != 0) | (tiles < 4 * rows * threads))
    by_columns = not (cached or is_grouped) and panels % threads == 0 and idle
    column, width, first, count = task_grid(
        split_range(w.columns, select(by_columns, threads, 1), PANEL),
        split_range(
            tiles,
            select(by_columns, blocks, round_up(blocks, threads)),
            select(blocks > 4 * threads, rows, 1),
        ),
    )
    return [first, count, column, width]


def as_planes(space: Buffer) -> Planes:
    return Planes(data=space, pitch=space.strides[1], plane=space.strides[0])


def planes_for(ctx: LoweringContext, planes: int, counts: Array, length: int) -> Buffer:
    """Scratch space for a task's tiles, as (planes, tiles, length)."""
    # An odd number of cache lines apart, so that a tile's planes do not all fall in one cache set.
    rows, pitch = counts.max(), round_up(length, LANES)
    plane = round_up(rows * pitch, 32) + 16
    return scratch(ctx, planes * plane).view((planes, rows, length), (plane, pitch, 1))


def convolve(ctx: LoweringContext, source: ImageView, tiling: Tiling, w: Buffer, out: Epilogue) -> None:
    """w is (groups, *kernel, channels of a group, outputs of a group)."""
    (groups, *_, depth, columns), batch, channels = w.shape, source.x.shape[0], source.channels
    weights, taps, pitch = _weights(ctx, w, tiling), tiling.summed_taps, round_up(channels, LANES)
    tile_bytes = 4 * tiling.planes * (len(taps) * channels + groups * columns)
    first, count, column, width = _split(
        ctx, batch * math.prod(tiling.counts()), tile_bytes, weights, groups > 1
    )
    tiles, zeros = tiling.run(first, count), filled(ctx, 0, max(channels, groups * columns))
    v, sums = (planes_for(ctx, tiling.planes, count, n) for n in (len(taps) * pitch, groups * width.max()))
    calls = [
        transform_input(*tiling.methods)(
            tiles, channels, tiling.inputs(source, zeros, tap), as_planes(v[..., k * pitch :])
        )
        for k, tap in enumerate(taps)
    ]
    each = Groups(
        number=weights.groups, x_step=v.strides[0], w_step=weights.size, y_step=sums.strides[0],
        parts=groups, x_part=depth, y_part=columns,
    )  # fmt: skip
    window, panels = v.view((len(taps), depth), (pitch, 1)), Pointer(weights.panels, column * weights.depth)
    calls.append(
        product_call(
            ctx, count, width, rows_of(ctx, v[0]), window, panels, Epilogue(sums[0]).params(ctx, 0), each
        )
    )
    y = tiling.outputs(out.y, scratch(ctx, groups * columns), column)
    ending = TileEpilogue(
        y=y,
        bias=Pointer(out.bias or zeros, column),
        residual=tiling.outputs(out.residual, zeros, column) if out.residual else y,
        has_residual=bool(out.residual),
        clamp=out.clamp,
    )
    calls.append(transform_output(*tiling.methods)(tiles, groups * width, as_planes(sums), ending))
    if out.tail:
        area = tiling.tile ** len(tiling.axes)
        calls += out.finish(
            ctx, (first * area, count * area, column, groups * width), tiling.pixel_order(batch)
        )
    launch(ctx, *calls)
    ctx.label = tiling.label
