"""The arithmetic of Winograd's method along one axis.

m outputs of r taps take m + r - 1 multiplications in place of m r. With a stride, every so many taps read
every so many pixels, and each such phase is a convolution of its own.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from recaffe.operators.spec import Array

# Where the polynomials are evaluated, by the number of products. Points near 1 keep rounding small.
_POINTS = {
    3: (0, -1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.75, -0.75, 1.5, -1.5),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Transforms(NamedTuple):
    """y = outputs @ (inputs @ x * weights @ w)."""

    inputs: Array
    weights: Array
    outputs: Array


class Method(NamedTuple):
    """A way to work out `tile` neighbouring outputs together. By default it does nothing."""

    tile: int = 1
    kernel: int = 1
    stride: int = 1

    @property
    def span(self) -> int:
        """The pixels that a tile reads."""
        return (self.tile - 1) * self.stride + self.kernel

    @property
    def sizes(self) -> list[int]:
        """The products of each phase."""
        phases = range(min(self.stride, self.kernel))
        return [self.tile + len(range(phase, self.kernel, self.stride)) - 1 for phase in phases]

    @property
    def exists(self) -> bool:
        return all(size in _POINTS or size == self.tile for size in self.sizes)

    @property
    def transforms(self) -> Transforms:
        return _transforms(self)

    def __str__(self) -> str:
        return f"f{self.tile}k{self.kernel}s{self.stride}"


@functools.cache
def _transforms(method: Method) -> Transforms:
    inputs, weights, outputs = [], [], []
    for phase, size in enumerate(method.sizes):
        own = _toom_cook(method.tile, size - method.tile + 1)
        inputs.append(own.inputs @ np.eye(method.span)[phase :: method.stride][:size])
        weights.append(own.weights @ np.eye(method.kernel)[phase :: method.stride])
        outputs.append(own.outputs)
    return Transforms(np.vstack(inputs), np.vstack(weights), np.hstack(outputs))


def _toom_cook(tile: int, kernel: int) -> Transforms:
    """With a last point at infinity."""
    if kernel == 1:
        return Transforms(np.eye(tile), np.ones((tile, 1)), np.eye(tile))
    points = np.array(_POINTS[tile + kernel - 1], float)
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = [
        *(np.append(polynomial.polyfromroots(rest), 0) for rest in others),
        polynomial.polyfromroots(points),
    ]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)])
    weights = np.vstack([np.vander(points, kernel, increasing=True) / scales[:, None], np.eye(kernel)[-1]])
    outputs = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return Transforms(np.array(inputs), weights, outputs)
