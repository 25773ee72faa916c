"""Convolution and its transpose, in one to three dimensions."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle
from recaffe.operators.layout import Window, Windowed, along_channels, other_than_channels, per_axis
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Shape, Spec, require

_OTHER = {"NCHW": "NHWC", "NHWC": "NCHW"}


class Convolution(Windowed):
    """What Conv and ConvTranspose share. Each is the other's gradient with respect to its input."""

    per_sample = is_layer = True

    group: int = 1
    no_bias: bool = False  # read by the gradient, which is not given the bias
    no_gradient_to_input: bool = False

    def __post_init__(self) -> None:
        require(self.group >= 1, f"group must be at least 1, got {self.group}")

    def output_channels(self, w: Spec) -> int:
        raise NotImplementedError

    def geometry(self, size: Shape, kernel: Shape) -> Window:
        """The window that slides over the larger-strided side: Conv's input, ConvTranspose's output."""
        return self.window(size, kernel)

    def check_weights(self, x: Spec, w: Spec, b: Spec | None) -> Window:
        require(
            x.ndim == w.ndim, f"x has shape {x.shape} but w has {w.ndim} axes; is the batch axis missing?"
        )
        window = self.geometry(self.split(x)[2], self.split(w, "w")[2])
        require(w.shape[0] % self.group == 0, f"{w.shape[0]} filters do not divide into {self.group} groups")
        channels = self.output_channels(w)
        require(b is None or b.size == channels, f"b needs a value for each of {channels} output channels")
        return window

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return super(Convolution, self.replace(no_bias=len(g.inputs) < len(self.signature.inputs))).gradient(
            g
        )

    def gradient_ports(self) -> str:
        return f"x w dy -> dw {'' if self.no_bias else 'db'} {'' if self.no_gradient_to_input else 'dx?'}"

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        self.split(given["w"], "w")
        return {"b": given["w"].like([self.output_channels(given["w"])])}

    def finish(self, y: Array, b: Array | None) -> Array:
        return self.from_nchw(y if b is None else y + along_channels(b, y.ndim))

    def correlate(self, window: Window, x: Array, w: Array) -> Array:
        y = np.empty((len(x), len(w), *window.output), x.dtype)
        filters = self._grouped(w)
        for n in range(len(x)):
            y[n] = (filters @ self._columns(window, x[n : n + 1])).reshape(y.shape[1:])
        return y

    def spread(self, window: Window, y: Array, w: Array) -> Array:
        """The adjoint of `correlate` in x."""
        channels, rank = w.shape[1] * self.group, len(window.size)
        x = np.empty((len(y), channels, *window.size), y.dtype)
        filters = self._grouped(w).transpose(0, 2, 1)
        for n in range(len(y)):
            columns = (filters @ self._grouped(y[n])).reshape(1, channels, *window.kernel, *window.output)
            x[n] = window.scatter(np.moveaxis(columns, range(2, 2 + rank), range(-rank, 0)))[0]
        return x

    def filter_gradient(self, window: Window, x: Array, y: Array, w: Array) -> Array:
        """The adjoint of `correlate` in w."""
        dw = np.zeros(self._grouped(w).shape, FLOAT64)
        for n in range(len(x)):
            dw += self._grouped(y[n]) @ self._columns(window, x[n : n + 1]).transpose(0, 2, 1)
        return dw.reshape(w.shape)

    def _grouped(self, a: Array) -> Array:
        return a.reshape(self.group, len(a) // self.group, math.prod(a.shape[1:]))

    def _columns(self, window: Window, image: Array) -> Array:
        """im2col: for each group, a row for each (channel, tap) and a column for each output."""
        rank = len(window.size)
        patches: Array = np.moveaxis(window.patches(image)[0], range(-rank, 0), range(1, 1 + rank))
        return patches.reshape(self.group, len(patches) // self.group * window.taps, math.prod(window.output))


@operator("x w b? -> y", gradient="x w dy -> dw db dx?", aliases=["Conv1D", "Conv2D", "Conv3D"])
class Conv(Convolution):
    """Correlate x with filters w, of shape (output channels, channels / group, *kernel), and add b."""

    def output_channels(self, w: Spec) -> int:
        return w.shape[0]

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        window = self.check_weights(x, w, b)
        (batch, channels, _), expected = self.split(x), self.split(w)[1] * self.group
        hint = f"; transpose it from {_OTHER[self.order]}" if expected in (x.shape[1], x.shape[-1]) else ""
        require(
            channels == expected, f"x has {channels} channels as {self.order}, but w expects {expected}{hint}"
        )
        return x.like(self.join(batch, w.shape[0], window.output))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * math.prod(inputs[1].shape[1:])

    def reference(self, x: Array, w: Array, b: Array | None = None) -> Array:
        x, w = self.to_nchw(x), self.to_nchw(w)
        return self.finish(self.correlate(self.geometry(x.shape[2:], w.shape[2:]), x, w), b)

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        x, w, dy = map(self.to_nchw, (x, w, dy))
        window = self.geometry(x.shape[2:], w.shape[2:])
        dx, dw = self.spread(window, dy, w), self.filter_gradient(window, x, dy, w)
        return self.from_nchw(dx), self.from_nchw(dw), dy.sum(other_than_channels(dy), FLOAT64)


@operator("x w b? -> y", gradient="x w dy -> dw db dx?")
class ConvTranspose(Convolution):
    """Spread each pixel through filters w, of shape (channels, output channels / group, *kernel)."""

    adj: int | None = None
    adjs: tuple[int, ...] = ()
    adj_h: int | None = None
    adj_w: int | None = None

    def output_channels(self, w: Spec) -> int:
        return self.split(w)[1] * self.group

    def geometry(self, size: Shape, kernel: Shape) -> Window:
        kernel, stride, dilation = self.steps(len(size), kernel)
        before, after = ((0,) * len(size),) * 2 if self.legacy_pad else self.padding(len(size))
        extra = per_axis("adj", len(size), self.adjs, self.adj, (self.adj_h, self.adj_w), 0)
        require(min(before + after) >= 0, f"pads cannot be negative, got {before + after}")
        fits = all(0 <= e <= max(s, d) for e, s, d in zip(extra, stride, dilation))
        require(fits, f"adjs must be from 0 to the strides {stride}, got {extra}")
        axes = zip(size, kernel, stride, dilation, before, after, extra)
        full = tuple((n - 1) * s + (k - 1) * d + 1 - b - a + e if n else 0 for n, k, s, d, b, a, e in axes)
        fits = all(out >= 1 or not n for out, n in zip(full, size))
        require(fits, f"pads {before + after} leave nothing of the output, which would be {full}")
        return Window(full, size, kernel, stride, dilation, before).bounded()

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        window = self.check_weights(x, w, b)
        batch, channels, _ = self.split(x)
        require(
            channels == w.shape[0], f"x has {channels} channels as {self.order}, but w expects {w.shape[0]}"
        )
        return x.like(self.join(batch, self.output_channels(w), window.size))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * inputs[0].size * math.prod(inputs[1].shape[1:])

    def reference(self, x: Array, w: Array, b: Array | None = None) -> Array:
        x, w = self.to_nchw(x), self.to_nchw(w)
        return self.finish(self.spread(self.geometry(x.shape[2:], w.shape[2:]), x, w), b)

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        x, w, dy = map(self.to_nchw, (x, w, dy))
        window = self.geometry(x.shape[2:], w.shape[2:])
        dx, dw = self.correlate(window, dy, w), self.filter_gradient(window, dy, x, w)
        return self.from_nchw(dx), self.from_nchw(dw), dy.sum(other_than_channels(dy), FLOAT64)
