"""Softmax."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import flattened
from recaffe.operators.base import Emitter, Handle, Operator
from recaffe.operators.math.binary import Div, Sub
from recaffe.operators.math.unary import Exp
from recaffe.operators.nn.standardizing import reduce_back, reshaped
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Spec, canonical_axis, wide
from recaffe.operators.tensor import sizes
from recaffe.operators.tensor.shapes import Flatten, StopGradient


@operator("x -> y", gradient="y dy -> dx")
class Softmax(Operator):
    """exp(x), divided by its sum over the axes from `axis` on."""

    keeps_type = True
    elementwise = True  # which gives its gradient a kernel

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

    def backward(self, y: Array, dy: Array) -> Any:
        y, dy = flattened(y, self.axis), flattened(dy, self.axis)
        return y * (dy - (y * dy).sum(1, FLOAT64, keepdims=True))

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
