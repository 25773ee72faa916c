"""Deformable convolution (Dai and others, 2017), in which each tap of each window is moved by an offset."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import combine_rows
from recaffe.operators.base import Emitter, Handle, Operator
from recaffe.operators.checks import require_groups
from recaffe.operators.gradient import Gradient
from recaffe.operators.layout import Window, Windowed
from recaffe.operators.nn.convolution import Conv, Convolution
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require_shape


@operator("x offsets -> y", gradient="x offsets dy -> dx doffsets")
class DeformPatches(Windowed):
    """DeformConv's first half: an image of what each window reads, with the windows side by side."""

    deformable_group: int = 1

    def infer(self, x: Spec, offsets: Spec) -> Spec:
        batch, channels, size = self.split(x, space=2)
        window = self.window(size)
        require_groups(channels, self.deformable_group)
        require_shape(
            "offsets", offsets, self.join(batch, 2 * self.deformable_group * window.taps, window.output)
        )
        return x.like(self.join(batch, channels, tuple(n * k for n, k in zip(window.output, window.kernel))))

    def batched_inputs(self, inputs: Sequence[Spec], y: Spec) -> int:
        return 2

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 8 * outputs[0].size

    def reference(self, x: Array, offsets: Array) -> Array:
        pixels = self._pixels(x)
        y: Any = sum(pixels[at] * weight for at, weight, _ in self._corners(x, offsets))
        batch, _, rows, high, columns, broad, _ = y.shape
        return self._image(y, (batch, -1, rows * high, columns * broad))

    def backward(self, x: Array, offsets: Array, dy: Array) -> tuple[Array, Array]:
        pixels, dy = self._pixels(x), self._pixels(dy)[:-1]
        dx: Any = 0
        doffsets: Any = 0
        for at, weight, slopes in self._corners(x, offsets):
            dx += combine_rows(np.add, dy * weight.reshape(-1, 1), at.ravel(), len(pixels))
            pull = (pixels[at.ravel()] * dy).sum(1).reshape(at.shape)
            doffsets += slopes * np.where(at == len(pixels) - 1, 0, pull)[..., None]
        doffsets = doffsets.transpose(0, 1, 3, 5, 6, 2, 4).reshape(self.to_nchw(offsets).shape)
        grouped = dx[:-1].reshape(len(x), self.deformable_group, -1, dx.shape[1])
        return self._image(grouped, self.to_nchw(x).shape), self.from_nchw(doffsets)

    def _pixels(self, x: Array) -> Array:
        """A row for each (image, group, y, x), and a last one of zeros for what is outside."""
        x = self.to_nchw(x)
        rows = x.reshape(len(x) * self.deformable_group, x.shape[1] // self.deformable_group, -1).swapaxes(
            1, 2
        )
        return np.pad(rows.reshape(-1, rows.shape[2]), [(0, 1), (0, 0)])

    def _image(self, pixels: Array, shape: tuple[int, ...]) -> Array:
        return self.from_nchw(np.moveaxis(pixels, -1, 2).reshape(shape))

    def _corners(self, x: Array, offsets: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each corner of the samples: its row of `_pixels`, its weight, and that weight's two slopes.

        The axes are image, group, output row, tap row, output column and tap column.
        """
        window, groups = self.window(self.to_nchw(x).shape[2:]), self.deformable_group
        moves = self.to_nchw(offsets).reshape(len(x), groups, *window.kernel, 2, *window.output)
        down, across = moves.transpose(4, 0, 1, 5, 2, 6, 3)
        rows, columns = down + _grid(window, 0, down)[..., None, None], across + _grid(window, 1, across)
        height, width = window.size
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        planes = np.arange(len(x) * groups).reshape(-1, groups, 1, 1, 1, 1)
        sides = _neighbours(rows, inside, height), _neighbours(columns, inside, width)
        for (i, a, da), (j, b, db) in itertools.product(*sides):
            at = np.where(inside, (planes * height + i) * width + j, planes.size * height * width)
            yield at, (a * b)[..., None], np.stack([da * b, a * db], -1)


def _grid(window: Window, axis: int, like: Array) -> Array:
    """Where each (output, tap) would read along one axis, with no offset."""
    starts = np.arange(window.output[axis]) * window.stride[axis] - window.before[axis]
    return np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilation[axis]).astype(like.dtype)


def _neighbours(at: Array, inside: Array, size: int) -> list[tuple[Array, Array, int]]:
    """The pixel on each side, with its weight and that weight's slope. Past the last, both are the last."""
    at = np.where(inside, at, 0)
    low = np.floor(at)
    return [(low.astype(int), 1 - (at - low), -1), (np.minimum(low.astype(int) + 1, size - 1), at - low, 1)]


@operator("x offsets w b? -> y")
class DeformConv(Convolution):
    """Conv in 2-D, whose taps read x by bilinear interpolation. One that is moved out of the image reads 0.

    For each output pixel, `offsets` has a (down, across) pair for each tap, for each of `deformable_group`
    groups of channels.
    """

    runs_decomposed, per_sample = True, False

    deformable_group: int = 1

    def halves(self) -> tuple[DeformPatches, Conv]:
        own: dict[str, Any] = {"group": self.group, "no_bias": self.no_bias, "no_gradient_to_input": False}
        patches = DeformPatches(**{k: value for k, value in self.arguments().items() if k not in own})
        return patches, Conv(order=self.order, kernels=self.steps(2)[0], strides=self.steps(2)[0], **own)

    def infer(self, x: Spec, offsets: Spec, *weights: Spec) -> Spec:
        patches, conv = self.halves()
        return conv.infer(patches.infer(x, offsets), *weights)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        patches, conv = self.halves()
        between = patches.infer(*inputs[:2])
        return patches.flops(inputs, [between]) + conv.flops([between, inputs[2]], outputs)

    def reference(self, x: Array, offsets: Array, *weights: Array) -> Array:
        patches, conv = self.halves()
        return conv(patches(x, offsets)[0], *weights)[0]

    def decompose(self, g: Emitter, x: Handle, offsets: Handle, *weights: Handle) -> Sequence[Handle]:
        patches, conv = self.halves()
        return [g(conv, g(patches, x, offsets), *weights)]

    def gradient_ports(self) -> str:
        return super().gradient_ports().replace("x w dy ->", "x offsets w dy -> doffsets")

    def output_channels(self, w: Spec) -> int:
        return w.shape[0]


class _AtOnce(Emitter):
    def emit(self, op: Operator, *inputs: Array, outputs: int = 1) -> Sequence[Array]:
        return op(*inputs)[:outputs]


@operator("x offsets w dy -> doffsets dw db dx?")
class DeformConvGradient(Gradient):
    """The gradients of DeformConv's two halves, in turn."""

    forward_type, runs_decomposed = DeformConv, True
    forward: DeformConv

    def decompose(self, g: Emitter, x: Handle, offsets: Handle, w: Handle, dy: Handle) -> Sequence[Handle]:
        patches, conv = self.forward.halves()
        back = conv.gradient_type(forward=conv)
        *dweights, between = g.emit(back, g(patches, x, offsets), w, dy, outputs=3 - conv.no_bias)
        dx, doffsets = g.emit(patches.gradient_type(forward=patches), x, offsets, between, outputs=2)
        return [doffsets, *dweights, dx]

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(self.decompose(_AtOnce(), *inputs))


DeformConv.gradient_type = DeformConvGradient
