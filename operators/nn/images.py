"""Images as blocks of a batch, and as running sums."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle
from recaffe.operators.checks import require_positive
from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape, wide


class Blocks(Ordered):
    """Unlike Conv's, the padding of one side beats `pad`."""

    block_size: int = 2
    pad: int = 0
    pad_t: int | None = None
    pad_l: int | None = None
    pad_b: int | None = None
    pad_r: int | None = None

    def __post_init__(self) -> None:
        require_positive("block_size", self.block_size)
        require(min(map(min, self.margins)) >= 0, f"pads cannot be negative, got {self.margins}")

    @property
    def margins(self) -> list[tuple[int, int]]:
        sides = (self.pad_t, self.pad_b, self.pad_l, self.pad_r)
        top, bottom, left, right = (self.pad if side is None else side for side in sides)
        return [(top, bottom), (left, right)]


@operator("x -> y")
class SpaceToBatch(Blocks):
    """Pad with zeros, then make a whole batch of smaller images from each position within the blocks."""

    def infer(self, x: Spec) -> Spec:
        (batch, channels, size), block = self.split(x, space=2), self.block_size
        size = tuple(n + sum(margin) for n, margin in zip(size, self.margins))
        require(not any(n % block for n in size), f"the padded image, {size}, is not whole blocks of {block}")
        return x.like(self.join(batch * block * block, channels, tuple(n // block for n in size)))

    def reference(self, x: Array) -> Array:
        x, block = np.pad(self.to_nchw(x), [(0, 0), (0, 0), *self.margins]), self.block_size
        channels, rows, columns = x.shape[1], x.shape[2] // block, x.shape[3] // block
        blocks = x.reshape(-1, channels, rows, block, columns, block).transpose(3, 5, 0, 1, 2, 4)
        return self.from_nchw(blocks.reshape(-1, channels, rows, columns))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(BatchToSpace(**self.arguments()), g.dy)]


@operator("x -> y")
class BatchToSpace(Blocks):
    """The inverse of SpaceToBatch, which crops the padding."""

    def infer(self, x: Spec) -> Spec:
        (batch, channels, size), block = self.split(x, space=2), self.block_size
        require(batch % block**2 == 0, f"a batch of {batch} does not fill blocks of {block} by {block}")
        size = tuple(n * block - sum(margin) for n, margin in zip(size, self.margins))
        return x.like(self.join(batch // block**2, channels, size))

    def reference(self, x: Array) -> Array:
        x, block = self.to_nchw(x), self.block_size
        _, channels, rows, columns = x.shape
        y = x.reshape(block, block, -1, channels, rows, columns).transpose(2, 3, 4, 0, 5, 1)
        y = y.reshape(-1, channels, rows * block, columns * block)
        (top, bottom), (left, right) = self.margins
        return self.from_nchw(y[..., top : y.shape[2] - bottom, left : y.shape[3] - right])

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(SpaceToBatch(**self.arguments()), g.dy)]


@operator("x -> y")
class IntegralImage(Ordered):
    """The sum of all that is above and to the left of each corner of a pixel."""

    def infer(self, x: Spec) -> Spec:
        batch, channels, (height, width) = self.split(x, space=2)
        return x.like(self.join(batch, channels, (height + 1, width + 1)))

    def reference(self, x: Array) -> Array:
        return self.from_nchw(
            np.pad(wide(self.to_nchw(x)), [(0, 0), (0, 0), (1, 0), (1, 0)]).cumsum(2).cumsum(3)
        )

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(IntegralImageGradient(order=self.order, exact=True), g.inputs[0], g.dy)]


@operator("x dy -> dx")
class IntegralImageGradient(Ordered):
    """With `exact`, IntegralImage's gradient. Without, Caffe2's, which sums from the wrong corner."""

    exact: bool = False

    def infer(self, x: Spec, dy: Spec) -> Spec:
        require_shape("dy", dy, IntegralImage(order=self.order).infer(x).shape)
        return x.like()

    def reference(self, x: Array, dy: Array) -> Array:
        way = np.s_[..., ::-1, ::-1] if self.exact else np.s_[..., :, :]
        return self.from_nchw(wide(self.to_nchw(dy))[way][..., :-1, :-1].cumsum(2).cumsum(3)[way])
