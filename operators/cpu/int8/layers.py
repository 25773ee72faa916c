"""Int8 convolutions, fully connected layers, pools and resizing.

All read through one table, which says where each tap of each output pixel is. Where channels mix, a task
copies its pixels' taps into rows of int16 and multiplies those by packed weights, two values to a lane.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.gemm import PackedWeights, pack, split_product
from recaffe.operators.cpu.image import pixel_taps
from recaffe.operators.cpu.int8.vector import (
    Bytes,
    integer_max,
    load_bytes,
    overlap_tail,
    pair_products,
    read_rescale,
    rescale_table,
    store_rescaled,
    store_shorts,
    zeros,
)
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES, PANEL, TILE_ROWS
from recaffe.operators.cpu.jit.vector import (
    I32,
    I64,
    WIDE,
    Doubles,
    Int32s,
    Ints,
    Simd,
    advance,
    instruction,
    load,
    load_wide,
)
from recaffe.operators.cpu.launch import NUMBA, Pointer, launch, row_offsets, scratch, split_range, task_count
from recaffe.operators.cpu.records import Groups, TapTable
from recaffe.operators.layout import Window, channels_last
from recaffe.operators.mobile.int8 import Int8AveragePool, Int8MaxPool, Int8ResizeNearest, Product
from recaffe.operators.nn.convolution import Conv, ConvTranspose
from recaffe.operators.quantized import Rescale, centred, integers, quantization
from recaffe.operators.registry import types_derived_from
from recaffe.operators.spec import INT32, Array, Shape, as_matrix

_TALLEST = max(TILE_ROWS)


class _Input(NamedTuple):
    data: Bytes
    channels: int  # of a group
    zero: int
    table: TapTable


class _Output(NamedTuple):
    data: Bytes
    bias: Int32s
    rescale: Doubles


class _Panels(NamedTuple):
    data: Int32s
    depth: int  # in pairs


def _emit_tile(simd: Simd, vectors: int, x: Any, depth: Any, w: Any, out: Any) -> None:
    b, zero = simd.builder, simd.splat(I32(0))
    sums = [[simd.variable(zero) for _ in range(vectors)] for _ in range(TILE_ROWS[vectors - 1])]
    with simd.loop(I64(0), depth) as k:
        line = simd.at(w, b.mul(k, I64(vectors * LANES)))
        weights = [simd.load(simd.at(line, v * LANES)) for v in range(vectors)]
        for r, row in enumerate(sums):
            value = simd.splat(simd.read(simd.at(x, b.mul(depth, I64(r))), k))
            for weight, total in zip(weights, row):
                b.store(b.add(b.load(total), pair_products(simd, value, weight)), total)
    for r, row in enumerate(sums):
        for v, total in enumerate(row):
            simd.store(simd.at(out, r * PANEL + v * LANES), b.load(total))


@instruction("void")
def _tile(simd: Simd, vectors: Any, *arguments: Any) -> None:
    """The sums of a full tile of rows, for a panel that is `vectors` wide."""
    for width in range(1, len(TILE_ROWS) + 1):
        with simd.builder.if_then(simd.builder.icmp_signed("==", vectors, I64(width))):
            _emit_tile(simd, width, *arguments)


@inline
def _im2col(count: int, image: _Input, first: int, rows: Int32s, depth: int) -> None:
    """A row of x - zero for each pixel. What a vector writes past its tap is overwritten, or has weight 0."""
    x, channels, zero, (sources, taps) = image
    for pixel in range(count):
        for tap in range(taps):
            source, target = sources[pixel * taps + tap], 2 * pixel * depth + tap * channels
            for start in range(0, channels, WIDE):
                c = overlap_tail(start, channels, WIDE)
                values = zeros() if source < 0 else load_bytes(x, source + first + c, channels) - zero
                store_shorts(rows, target + c, values)


@Microkernel
def _multiply(
    count: int, columns: int, x: _Input, w: _Panels, groups: Groups, out: _Output, y_rows: Ints,
    rows: Int32s, sums: Int32s,
) -> None:  # fmt: skip
    """`rows` and `sums` are scratch space."""
    y, bias, rescale, depth = out.data, out.bias, read_rescale(out.rescale), w.depth
    for group in range(groups.number):
        _im2col(count, x, group * groups.x_step, rows, depth)
        for column in range(0, columns, PANEL):
            width, at = min(PANEL, columns - column), group * groups.y_step + column
            panel = advance(w.data, group * groups.w_step + column * depth)
            vectors = -(-width // LANES)
            height = TILE_ROWS[vectors - 1]
            for top in range(0, count, height):
                _tile(vectors, advance(rows, top * depth), depth, panel, sums)
                for start in range(0, width, LANES):
                    c = overlap_tail(start, width, LANES)
                    biases = load(bias, at + c, width)
                    for r in range(min(height, count - top)):
                        store_rescaled(
                            y, y_rows[top + r] + at + c, load(sums, r * PANEL + c) + biases, rescale, width
                        )


@Microkernel
def _slide(count: int, image: _Input, w: Int32s, w_step: int, largest: bool, out: _Output) -> None:
    """For each channel on its own, bias plus the weighted taps, or else the largest of them all."""
    x, channels, zero, (sources, taps) = image
    y, bias, rescale = out.data, out.bias, read_rescale(out.rescale)
    for pixel in range(count):
        for start in range(0, channels, WIDE):
            c = overlap_tail(start, channels, WIDE)
            sums = load_wide(bias, c, channels)
            for tap in range(taps):
                source = sources[pixel * taps + tap]
                if source >= 0:
                    values = load_bytes(x, source + c, channels) - zero
                    sums = (
                        integer_max(sums, values)
                        if largest
                        else sums + values * load_wide(w, tap * w_step + c, channels)
                    )
            store_rescaled(y, pixel * channels + c, sums, rescale, channels)


class _Layer(NamedTuple):
    """Both tensors are (batch, *space, channels)."""

    x: Buffer
    y: Buffer
    positions: Sequence[Array]  # along each spatial axis, where each (output, tap) is in x, or -1
    bias: Buffer
    rescale: Rescale

    @property
    def taps(self) -> int:
        return math.prod(along.shape[1] for along in self.positions)

    @property
    def pixels(self) -> int:
        return self.y.size // self.y.shape[-1]

    def _input(self, row: Array, channels: int) -> _Input:
        offsets = Pointer(Buffer.holding(pixel_taps(self.x, self.positions)), row * self.taps)
        zero, table = quantization(self.x.dtype).zero_point, TapTable(offsets=offsets, taps=self.taps)
        return _Input(data=self.x, channels=channels, zero=zero, table=table)

    def _output(self, start: Any, column: Any = 0) -> _Output:
        y, bias = Pointer(self.y, start + column), Pointer(self.bias, column)
        return _Output(data=y, bias=bias, rescale=rescale_table(self.rescale))

    def multiply(self, ctx: LoweringContext, filters: Buffer, taps: Shape | None = None) -> None:
        """`filters` is (groups, *kernel, channels, outputs). Of its taps, all or only some are read."""
        groups, *_, channels, outputs = filters.shape
        depth = -(-self.taps * channels // 2)
        w = PackedWeights(ctx.compiler.prepared(_packed, filters, taps), groups, depth, outputs)
        row, count, column, width = split_product(ctx, self.pixels, 4 * depth, w)
        call = _multiply(
            count=count,
            columns=width,
            x=self._input(row, channels),
            w=_Panels(data=Pointer(w.panels, column * depth), depth=depth),
            groups=Groups(number=groups, x_step=channels, w_step=w.panels.size // groups, y_step=outputs),
            out=self._output(0, column),
            y_rows=Pointer(row_offsets(ctx, self.y), row),
            rows=scratch(ctx, (count.max() + _TALLEST) * depth + WIDE),
            sums=scratch(ctx, _TALLEST, PANEL),
        )
        launch(ctx, call)
        ctx.label = "int8 product"

    def slide(self, ctx: LoweringContext, w: Buffer | None) -> None:
        """w is (taps, channels). Without it, take the largest."""
        channels = self.y.shape[-1]
        row, count = split_range(self.pixels, task_count(ctx, self.y.size * (self.taps + 4) / LANES))
        x, out, step = self._input(row, channels), self._output(row * channels), w.strides[0] if w else 0
        launch(ctx, _slide(count, x, w=w or self.bias, w_step=step, largest=w is None, out=out))
        ctx.label = "int8 windows"


def _packed(filters: Array, taps: Shape | None) -> Array:
    """Panels of w - zero, in which each 32 bits hold the weights of two neighbours in a row of x."""
    groups, *_, channels, outputs = filters.shape
    w: Array = centred(filters).astype(np.int16).reshape(groups, -1, channels, outputs)
    w = (w if taps is None else w[:, list(taps)]).reshape(groups, -1, outputs)
    w = np.pad(w, [(0, 0), (0, w.shape[1] % 2), (0, 0)]).reshape(groups, -1, 2, outputs)
    words = np.ascontiguousarray(w.transpose(0, 1, 3, 2)).view(np.float32)  # which `pack` only moves
    return pack(words, words.shape[:3])


def _tap_weights(w: Array) -> Array:
    return np.ascontiguousarray(centred(w).reshape(len(w), -1).T, INT32)


def _fits(terms: int, bias: Buffer) -> bool:
    """Whether no sum of that many products can overflow."""
    return terms * 255**2 + int(np.abs(np.asarray(bias.block.array, np.int64)).max()) < 2**31


def _filled(ctx: LoweringContext, value: int, count: int) -> Buffer:
    return ctx.compiler.table(np.full, count, value, INT32)


def _positions(window: Window) -> list[Array]:
    return [window.positions(axis) for axis in range(len(window.size))]


def _phases(window: Window, axis: int) -> Iterator[tuple[slice, Array, Array]]:
    """Along one axis of a ConvTranspose: outputs a stride apart, the taps that reach them, and from where."""
    stride, outputs = window.stride[axis], window.positions(axis)
    inputs = np.full((window.size[axis] + 1, outputs.shape[1]), -1, np.int64)  # padding lands in the last row
    inputs[outputs, np.arange(outputs.shape[1])] = np.arange(len(outputs))[:, None]
    for phase in range(min(stride, window.size[axis])):
        own = inputs[phase:-1:stride]
        taps = np.flatnonzero((own >= 0).any(0)) if (own >= 0).any() else np.array([0])
        yield slice(phase, None, stride), taps, own[:, taps]


def _convolve_transposed(ctx: LoweringContext, layer: _Layer, window: Window, w: Buffer, groups: int) -> None:
    """The transposed convolution. w is (channels, *kernel, outputs of a group)."""
    rank = len(window.size)
    filters = w.reshaped(groups, w.shape[0] // groups, *w.shape[1:])
    filters = filters.transpose((0, *range(2, 2 + rank), 1, 2 + rank))
    for phase in itertools.product(*(_phases(window, axis) for axis in range(rank))):
        where, taps, positions = zip(*phase)
        chosen = np.ravel_multi_index(np.ix_(*taps), window.kernel).ravel().tolist()
        layer._replace(y=layer.y[(slice(None), *where)], positions=positions).multiply(
            ctx, filters, tuple(chosen)
        )


@NUMBA.kernel(*types_derived_from(Product))
def product(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (x, w, *b), y = ctx.inputs, Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    if getattr(op, "order", "NHWC") != "NHWC" or not all(map(ctx.compiler.is_constant, (w, *b))):
        return None
    outputs = y.shape[-1]
    bias = ctx.compiler.prepared(integers, b[0]) if b else _filled(ctx, 0, outputs)
    if not _fits(w.size // outputs, bias):
        return None
    layer = _Layer(x, y, (), bias, op.rescale(x.dtype, w.dtype))
    if isinstance(op, ConvTranspose):
        _convolve_transposed(ctx, layer, op.geometry(x.shape[1:-1], w.shape[1:-1]), w, op.group)
    elif isinstance(op, Conv):
        layer = layer._replace(positions=_positions(op.geometry(x.shape[1:-1], w.shape[1:-1])))
        if 1 < op.group == x.shape[-1] == outputs:
            layer.slide(ctx, ctx.compiler.prepared(_tap_weights, w))
        else:
            layer.multiply(ctx, channels_last(w.reshaped(op.group, outputs // op.group, *w.shape[1:])))
    else:
        rows, depth = as_matrix(x.shape, op.axis)
        layer = layer._replace(x=x.reshaped(rows, depth), y=y.reshaped(rows, outputs))
        layer.multiply(ctx, channels_last(w.reshaped(1, outputs, depth)))
    return [y]


@NUMBA.kernel(*types_derived_from(Int8AveragePool), *types_derived_from(Int8MaxPool), "Int8ResizeNearest")
def pool(
    op: Int8AveragePool | Int8MaxPool | Int8ResizeNearest, ctx: LoweringContext
) -> Sequence[Buffer] | None:
    """Resizing takes the largest of one tap."""
    if op.order != "NHWC":
        return None
    (x,), y = ctx.inputs, Buffer.new(ctx.outputs[0].shape, ctx.outputs[0].dtype)
    size, channels = x.shape[1:-1], x.shape[-1]
    if isinstance(op, Int8ResizeNearest):
        positions = [along[:, None] for along in op.sources(size)]
    else:
        positions = _positions(op.geometry(size))
    layer = _Layer(x, y, positions, _filled(ctx, -256, channels), Rescale.to(y.dtype, 1.0, op.rectified))
    if not isinstance(op, Int8AveragePool):
        layer.slide(ctx, None)
    elif layer.taps * 255 < 2**31:
        layer = layer._replace(bias=_filled(ctx, 0, channels), rescale=op.rescale(x.dtype, layer.taps))
        layer.slide(ctx, _filled(ctx, 1, channels).broadcast_to((layer.taps, channels)))
    else:
        return None
    return [y]
