"""Preparing the weights of int8 layers, which happens once, while a net is compiled."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer, aligned_empty
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.gemm import pack
from recaffe.operators.cpu.jit.target import BYTE_PRODUCTS, IS_ARM, LANES, PANEL, SATURATING_PRODUCTS
from recaffe.operators.quantized import UINT8, integers, quantization
from recaffe.operators.spec import INT32, INT64, Array, DType

INT16 = np.dtype("int16")
# What this processor's direct products may multiply.
OPERANDS: list[DType] = [UINT8] if BYTE_PRODUCTS else [UINT8, INT16] if SATURATING_PRODUCTS else [INT16]
_LOWEST = 0 if IS_ARM else -128  # of a weight in a byte
_MOST_REPEATS = 0.3  # of the lanes; with more, int16 is quicker


def summary(ctx: LoweringContext, function: Callable[..., Array], weights: Buffer, *settings: Any) -> Array:
    """A function of constant weights, for use while lowering."""
    return np.asarray(ctx.compiler.prepared(function, weights, *settings).block.array)


def centred_weights(w: Array) -> Array:
    return np.subtract(integers(w), quantization(w.dtype).zero_point, dtype=INT16)


def _sums(w: Array) -> Array:
    return centred_weights(w).sum(tuple(range(1, w.ndim - 1)), INT64).ravel()  # type: ignore[no-any-return]


def uncentred(ctx: LoweringContext, bias: Array, x: Buffer, filters: Buffer) -> Array:
    """The bias for sums that leave the zero point in x. `filters` is (groups, ..., outputs)."""
    return bias - quantization(x.dtype).zero_point * summary(ctx, _sums, filters)  # type: ignore[no-any-return]


def padded_bias(bias: Array) -> Buffer:
    """With room for a whole panel to be read from any column."""
    padded = aligned_empty((len(bias) + PANEL,), INT32)
    padded[: len(bias)], padded[len(bias) :] = bias, 0
    return Buffer.holding(padded)


def in_lanes(w: Array, per_lane: int) -> Array:
    """From (groups, runs, values, columns) to (groups, lanes, columns, per_lane). A run takes whole lanes."""
    w = np.pad(w, [(0, 0), (0, 0), (0, -w.shape[2] % per_lane), (0, 0)]) if w.shape[2] % per_lane else w
    return w.reshape(len(w), -1, per_lane, w.shape[3]).transpose(0, 1, 3, 2)


def packed(lanes: Array) -> Array:
    words = np.ascontiguousarray(lanes).view(np.float32)  # which `pack` only moves
    return pack(words, words.shape[:3])


def _matrices(filters: Array, merged: int, runs: int) -> Array:
    """Centred, as (groups, runs, values, columns). Merged groups lie on the diagonal of a larger filter."""
    groups, *kernel, channels, outputs = filters.shape
    w, taps = centred_weights(filters), math.prod(max(n, 1) for n in kernel)
    if merged > 1 or not w.size:
        own = w.reshape(groups // merged, merged, math.prod(kernel), channels, outputs)
        w = np.zeros((len(own), taps, merged, channels, merged, outputs), INT16)
        for k in range(merged if own.size else 0):
            w[:, :, k, :, k] = own[:, k]
    return w.reshape(len(w), runs, -1, merged * outputs)


def _shift(filters: Array) -> Array:
    """The least that has to come off the centred weights for them to fit in bytes."""
    w = centred_weights(filters)
    return np.array([min(int(w.min(initial=0)) - _LOWEST, 0) + max(int(w.max(initial=0)) - _LOWEST - 255, 0)])


def _pieces(lanes: Array) -> Array:
    """For each (group, panel, lane), into how many equal parts its weights must be cut not to saturate.

    Two of a part's neighbours then add up to at most 128, and 128 * 255 fits in int16.
    """
    a, b = lanes[..., ::2], lanes[..., 1::2]
    sizes = np.maximum(np.maximum(abs(a), abs(b)), abs(a + b))
    largest = np.maximum.reduceat(
        np.maximum(sizes[..., 0], sizes[..., 1]), range(0, lanes.shape[2], PANEL), 2
    )
    return np.maximum(-((1 - largest) // 126), 1).transpose(0, 2, 1)  # type: ignore[no-any-return]


def _repeated(filters: Array, merged: int, runs: int) -> Array:
    """For each (group, panel), a lane's number for every part of it after the first, and then -1."""
    extra = _pieces(in_lanes(_matrices(filters, merged, runs), 4)) - 1
    table = np.full((*extra.shape[:2], extra.sum(2).max()), -1, INT64)
    for index in np.ndindex(extra.shape[:2]):
        table[index][: extra[index].sum()] = np.repeat(np.arange(extra.shape[2]), extra[index])
    return table


def _cut_up(lanes: Array) -> Array:
    """The first part of each lane, and then the further parts, in the order of `_repeated`."""
    pieces, (groups, depth, *rest) = _pieces(lanes), lanes.shape
    parts = np.zeros((groups, depth + (pieces - 1).sum(2).max(), *rest), np.int8)
    for group, panel in np.ndindex(pieces.shape[:2]):
        own, columns = pieces[group, panel], slice(panel * PANEL, (panel + 1) * PANEL)
        again = np.repeat(np.arange(depth), own - 1)
        nth = 1 + np.arange(len(again)) - np.searchsorted(again, again)
        parts[group, :depth, columns] = lanes[group, :, columns] // own[:, None, None]
        further = (lanes[group, again, columns] + nth[:, None, None]) // own[again, None, None]
        parts[group, depth : depth + len(again), columns] = further
    return parts


def _panels(filters: Array, merged: int, runs: int, dtype: DType, shift: int) -> Array:
    lanes = in_lanes(_matrices(filters, merged, runs) - np.int16(shift), 4 // dtype.itemsize)
    return packed(lanes if dtype == INT16 else lanes.astype(UINT8) if BYTE_PRODUCTS else _cut_up(lanes))


class Filters(NamedTuple):
    """The weights of a direct product, whose rows are made of `runs` of `length` values.

    Where products of bytes saturate, a lane with large weights is multiplied several times, by a part of them
    each. Trained weights are mostly small, so that few lanes are `repeated`.
    """

    panels: Buffer
    dtype: DType  # of the rows
    groups: int
    outputs: int  # of a group
    runs: int
    length: int
    shift: int  # taken off the centred weights
    repeated: Array

    @property
    def words(self) -> int:
        """The lanes of a run."""
        return -(-self.length * self.dtype.itemsize // 4)

    @classmethod
    def prepare(cls, ctx: LoweringContext, filters: Buffer, taps_touch: bool) -> "Filters":
        """From (groups, *kernel, channels, outputs). `taps_touch` if a row's taps are neighbouring pixels."""
        groups, *kernel, channels, outputs = (max(int(n), 1) for n in filters.shape)
        # Narrow groups are taken several at a time, to fill a vector.
        merged = max(n for n in range(1, max(LANES // outputs, 1) + 1) if groups % n == 0)
        runs = math.prod(kernel[:-1] if taps_touch and merged == groups else kernel)
        length = math.prod(kernel) // runs * channels * merged
        groups = groups // merged
        outputs = outputs * merged
        dtype, shift, repeated = OPERANDS[-1], 0, np.empty((groups, -(-outputs // PANEL), 0), INT64)
        if BYTE_PRODUCTS:
            shift = int(summary(ctx, _shift, filters)[0])
        elif SATURATING_PRODUCTS:
            table = summary(ctx, _repeated, filters, merged, runs)
            if (table >= 0).sum(2).mean() <= _MOST_REPEATS * runs * length / 4:
                dtype, repeated = UINT8, table
        panels = ctx.compiler.prepared(_panels, filters, merged, runs, dtype, shift)
        return cls(panels, dtype, groups, outputs, runs, length, shift, repeated)
