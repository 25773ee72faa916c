"""How an int8 layer reads its image: in place, or from a padded band that each task copies for itself."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.image import pixel_taps
from recaffe.operators.cpu.int8.vector import (
    BYTES,
    Raw,
    as_bytes,
    as_shorts,
    load_as_shorts,
    load_bytes,
    splat_bytes,
    splat_shorts,
)
from recaffe.operators.cpu.int8.weights import INT16
from recaffe.operators.cpu.jit.compiler import Invocation, Microkernel
from recaffe.operators.cpu.jit.vector import Ints, store
from recaffe.operators.cpu.launch import Pointer, scratch
from recaffe.operators.layout import Window
from recaffe.operators.quantized import UINT8, quantization
from recaffe.operators.spec import Array, DType, Shape
from recaffe.operators.symbolic import arange, offsets, take


class _Lines(NamedTuple):
    """Each is `pitch` long when padded, and has `length` values from `before` on."""

    data: Raw
    size: int
    starts: Ints  # negative for one that is all padding
    pitch: int
    before: int
    length: int


@functools.cache
def band_microkernel(widens: bool) -> Microkernel:
    typed, load, splat = (
        (as_shorts, load_as_shorts, splat_shorts) if widens else (as_bytes, load_bytes, splat_bytes)
    )
    lanes = BYTES // (1 + widens)

    def copy_band(first: int, count: int, x: _Lines, zero: int, band: Raw) -> None:
        """It stores whole vectors, each of which covers what the last wrote too much."""
        y, centre = typed(band), zero * widens
        padding = splat(zero - centre)
        for line in range(first // x.pitch, (first + count - 1) // x.pitch + 1):
            origin, source = line * x.pitch - first, x.starts[line] - x.before
            start, stop = max(-origin, 0), min(count - origin, x.pitch)
            low = max(start, min(x.before, stop))
            high = max(low, min(x.before + x.length, stop)) if x.starts[line] >= 0 else low
            for at in range(start, low, lanes):
                store(y, origin + at, padding)
            for at in range(low, high, lanes):
                store(y, origin + at, load(x.data, source + at, x.size - source - at) - centre)
            for at in range(high, stop, lanes):
                store(y, origin + at, padding)

    return Microkernel(copy_band, widens)


@dataclass(frozen=True)
class Windows:
    """The windows of x, which is dense and has its channels last. As int16, its values are centred.

    Offsets are from the start of the padded image, in values.
    """

    x: Buffer
    window: Window
    dtype: DType
    overreads: bool = False  # whether its reader goes past a window's end

    @functools.cached_property
    def _in_place(self) -> bool:
        if self.dtype != UINT8 or self.overreads or any(self.window.before):
            return False
        return all(reach <= size for reach, size in zip(self.window.reach, self.window.size))

    @functools.cached_property
    def image(self) -> Buffer:
        shape = self.x.shape[0], *self.window.reach, self.x.shape[-1]
        return self.x if self._in_place else Buffer.new(shape, self.dtype)

    def _steps(self, steps: Shape) -> Shape:
        return tuple(step * stride for step, stride in zip(steps, self.image.strides[1:]))

    @property
    def _corners(self) -> tuple[Shape, Shape]:
        window = self.window
        return (self.x.shape[0], *window.output), (self.image.strides[0], *self._steps(window.stride))

    @property
    def span(self) -> int:
        """From a window's first value to past its last."""
        return self.taps()[-1] + self.x.shape[-1]  # type: ignore[no-any-return]

    def starts(self, ctx: LoweringContext, first: Array) -> Pointer:
        """Where each window starts, from each task's first on."""
        return Pointer(ctx.compiler.table(offsets, *self._corners), first)

    def taps(self, kernel: Shape | None = None) -> Array:
        """The offsets within a window, or within a smaller one."""
        return offsets(kernel or self.window.kernel, self._steps(self.window.dilation))  # type: ignore[no-any-return]

    def staged(
        self, ctx: LoweringContext, first: Array, count: Array
    ) -> tuple[Sequence[Invocation], Pointer]:
        """The calls that make ready `count` windows, and where the whole image would start."""
        if self._in_place:
            return [], Pointer(self.x)
        x, window, corners = self.x, self.window, offsets(*self._corners)
        start, channels = take(corners, first), x.shape[-1]
        length = take(corners, first + count - 1) + self.span - start
        band = scratch(ctx, length.max() + BYTES, dtype=self.dtype)
        lines = _Lines(
            data=x,
            size=x.size,
            starts=Buffer.holding(pixel_taps(x, map(self._positions, range(x.ndim - 3)))),
            pitch=window.reach[-1] * channels,
            before=window.before[-1] * channels,
            length=window.size[-1] * channels,
        )
        copy: Any = band_microkernel(self.dtype == INT16)
        return [copy(start, length, lines, quantization(x.dtype).zero_point, band)], Pointer(band, -start)

    def _positions(self, axis: int) -> Array:
        at = arange(self.window.reach[axis]) - self.window.before[axis]
        return np.where(at < self.window.size[axis], at, -1)[:, None]
