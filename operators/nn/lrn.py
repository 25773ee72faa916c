"""Local response normalization."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require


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
