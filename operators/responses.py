"""Weighing each value against its neighbours: LRN and Softmax."""

from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators import sizes
from recaffe.operators.arrays import flattened
from recaffe.operators.base import Emitter, Handle, Operator
from recaffe.operators.binary import Div, Sub
from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.shapes import Flatten, StopGradient
from recaffe.operators.spec import FLOAT64, Array, Spec, canonical_axis, require, wide
from recaffe.operators.standardizing import (
    reduce_back,
    reshaped,
)
from recaffe.operators.unary import Exp


@operator("x -> y scale?", gradient="x y dy -> dx")
class LRN(Ordered):
    """Divide by (bias + alpha * the mean square of `size` neighbouring channels) to the power beta."""

    per_sample = True

    size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0

    def __post_init__(self) -> None:
        require(self.size >= 1, f"size must be at least 1, got {self.size}")

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        self.split(x)
        return x.like(), x.like()

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return (self.size + 4) * inputs[0].size

    def reference(self, x: Array) -> tuple[Array, Array]:
        scale = self.bias + self.alpha / self.size * self._neighbours(x * x, (self.size - 1) // 2)
        return x * scale**-self.beta, scale

    def backward(self, x: Array, dy: Array) -> Array:
        y, scale = self.reference(x)
        pull = self._neighbours(dy * y / scale, self.size // 2)
        return np.asarray(dy * scale**-self.beta - 2 * self.alpha * self.beta / self.size * x * pull)

    def _neighbours(self, x: Array, before: int) -> Array:
        """The sum of `size` channels, starting `before` below each one."""
        x = self.to_nchw(x)
        total, channels = np.zeros_like(x), x.shape[1]
        for shift in range(max(-before, 1 - channels), min(self.size - before, channels)):
            up, down = max(0, shift), max(0, -shift)
            total[:, down : channels - up] += x[:, up : channels - down]
        return self.from_nchw(total)


@operator("x -> y", gradient="y dy -> dx")
class Softmax(Operator):
    """exp(x), divided by its sum over the axes from `axis` on."""

    keeps_type = True

    axis: int = 1

    def infer(self, x: Spec) -> Spec:
        canonical_axis(self.axis, x.ndim)
        return x.like()

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 4 * outputs[0].size

    def reference(self, x: Array) -> Array:
        rows = flattened(x, self.axis)
        powers = np.exp(rows - rows.max(1, keepdims=True))
        return np.asarray(powers / powers.sum(1, FLOAT64, keepdims=True))

    def backward(self, y: Array, dy: Array) -> Array:
        y, dy = flattened(y, self.axis), flattened(dy, self.axis)
        return np.asarray(y * (dy - (y * dy).sum(1, FLOAT64, keepdims=True)))

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        y, dy, along = (wide(flattened(part, self.axis)) for part in (given["y"], given["dy"], v["x"]))
        by_y = along * (dy - (y * dy).sum(1, keepdims=True)) - dy * (y * along).sum(1, keepdims=True)
        return {"dy": self.backward(given["y"], v["x"]), "y": by_y}

    def decompose(self, g: Emitter, x: Handle) -> Sequence[Handle]:
        rows = g(Flatten(axis=self.axis), x)
        largest = g(StopGradient(), reduce_back(g, "Max", rows))
        powers = g(Exp(), g(Sub(broadcast=True, axis=0), rows, largest))
        shares = g(Div(broadcast=True, axis=0), powers, reduce_back(g, "Sum", powers))
        return reshaped(g, shares, g(sizes.Shape(), x))[:1]
