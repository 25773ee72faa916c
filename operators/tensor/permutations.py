"""Putting a tensor's axes or channels in another order."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.base import Backward, Handle, Linear, Operator
from recaffe.operators.checks import require_groups
from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Shape, Spec, require


class Permutation(Operator):
    """An operator that reorders axes."""

    keeps_type = True
    types = "any"
    foldable = True

    def permutation(self, ndim: int) -> Shape:
        raise NotImplementedError

    def infer(self, x: Spec) -> Spec:
        axes = self.permutation(x.ndim)
        require(sorted(axes) == list(range(x.ndim)), f"{axes} is not an order of the axes of {x.shape}")
        return x.like(x.shape[axis] for axis in axes)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.permutation(x.ndim))


@operator("x -> y")
class Transpose(Permutation):
    """Put the axes in the order `axes`; by default, reverse them."""

    axes: tuple[int, ...] = ()

    def permutation(self, ndim: int) -> Shape:
        return self.axes or tuple(reversed(range(ndim)))

    def is_identity(self, *inputs: Spec | None) -> bool:
        if not self.axes:
            return inputs[0] is not None and inputs[0].ndim <= 1
        return self.axes == tuple(range(len(self.axes)))

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(Transpose(axes=tuple(np.argsort(self.axes).tolist())), g.dy)]


@operator("x -> y")
class NCHW2NHWC(Permutation):
    """Move the channels last."""

    def permutation(self, ndim: int) -> Shape:
        return (0, *range(2, ndim), 1)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(NHWC2NCHW(), g.dy)]


@operator("x -> y")
class NHWC2NCHW(Permutation):
    """Move the channels first."""

    def permutation(self, ndim: int) -> Shape:
        return (0, ndim - 1, *range(1, ndim - 1))

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(NCHW2NHWC(), g.dy)]


@operator("x -> y", gradient="dy -> dx")
class ChannelShuffle(Ordered, Linear):
    """Interleave the channels of `group` equal groups."""

    group: int = 1
    kernel: int = 1  # old nets carry it; it has no effect

    def infer(self, x: Spec) -> Spec:
        channels = self.split(x)[1]
        require_groups(channels, self.group)
        return x.like()

    def reference(self, x: Array) -> Array:
        return self._interleave(x, (self.group, -1))

    def backward(self, dy: Array) -> Array:
        return self._interleave(dy, (-1, self.group))

    def interleaving(self, x: Buffer, y: Buffer, groups: int) -> tuple[Buffer, Buffer]:
        """Views of the input and output such that a plain copy between them is the shuffle."""
        batch, channels, *space = self.to_nchw(x).shape
        grouped = self.to_nchw(x).reshaped(batch, groups, channels // groups, *space)
        swapped = grouped.transpose((0, 2, 1, *range(3, grouped.ndim)))
        return swapped, self.to_nchw(y).reshaped(*swapped.shape)

    def _interleave(self, x: Array, grid: Shape) -> Array:
        x = self.to_nchw(x)
        return self.from_nchw(x[:, np.arange(x.shape[1]).reshape(grid).T.ravel()])
