"""Laying an image's windows out as columns, and adding them back."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle
from recaffe.operators.layout import Ordered, Window, Windowed
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Shape, Spec, require


class Patches(Ordered):
    """A window on a 2-D image. Unlike Conv's, an argument for one axis beats the one for both."""

    kernel: int = 0
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride: int = 1
    stride_h: int | None = None
    stride_w: int | None = None
    dilation: int = 1
    dilation_h: int | None = None
    dilation_w: int | None = None
    pad: int = 0

    def window(self, image: Shape) -> Window:
        return Windowed(
            order=self.order,
            kernels=_each(self.kernel, self.kernel_h, self.kernel_w),
            strides=_each(self.stride, self.stride_h, self.stride_w),
            dilations=_each(self.dilation, self.dilation_h, self.dilation_w),
            pad=self.pad,
        ).window(self.split(Spec(image), "the image", space=2)[2])

    def columns_shape(self, image: Spec) -> Shape:
        window, (batch, channels, _) = self.window(image.shape), self.split(image)
        return self.join(batch, channels * window.taps, window.output)

    @property
    def axes(self) -> Shape:
        """The order in which columns hold the axes of `Window.patches`."""
        return (0, 1, 4, 5, 2, 3) if self.order == "NCHW" else (0, 2, 3, 4, 5, 1)


def _each(both: int, *sides: int | None) -> Shape:
    return tuple(both if side is None else side for side in sides)


@operator("x -> y")
class Im2Col(Patches):
    """An image with a pixel for each window of x, whose channels are that window's values."""

    def infer(self, x: Spec) -> Spec:
        return x.like(self.columns_shape(x))

    def reference(self, x: Array) -> Array:
        return self.window(x.shape).patches(self.to_nchw(x)).transpose(self.axes).copy()

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(Col2Im(**self.arguments()), g.dy, g.inputs[0])]


@operator("x like:any -> y")
class Col2Im(Patches):
    """Add each value back to where Im2Col took it from, in an image shaped as `like`."""

    def infer(self, x: Spec, like: Spec) -> Spec:
        expected = x.like(self.columns_shape(like))
        require(x.size == expected.size, f"x should have shape {expected.shape}, got {x.shape}")
        return x.like(like.shape)

    def reference(self, x: Array, like: Array) -> Array:
        window = self.window(like.shape)
        shape = (*self.to_nchw(like).shape[:2], *window.output, *window.kernel)
        patches = x.reshape([shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes).tolist())
        return self.from_nchw(window.scatter(patches))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(Im2Col(**self.arguments()), g.dy)]
