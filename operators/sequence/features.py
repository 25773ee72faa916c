"""Layers of convolutional and attention models of text."""

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import require_positive, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.sequence.units import sigmoid
from recaffe.operators.spec import INT64, Array, Spec, canonical_axis, require


@operator("x -> y", gradient="x dy -> dx")
class Glu(Operator):
    """The first half of axis `dim`, times the sigmoid of the second."""

    dim: int = -1

    def infer(self, x: Spec) -> Spec:
        axis = canonical_axis(self.dim, x.ndim, "dim")
        require(x.shape[axis] % 2 == 0, f"axis {axis} of {x.shape} cannot be halved")
        return x.like(n // 2 if k == axis else n for k, n in enumerate(x.shape))

    def reference(self, x: Array) -> Array:
        value, gate = np.split(x, 2, self.dim)
        return np.asarray(value * sigmoid(gate))

    def backward(self, x: Array, dy: Array) -> Array:
        value, gate = np.split(x, 2, self.dim)
        opened = sigmoid(gate)
        return np.concatenate([dy * opened, dy * value * opened * (1 - opened)], self.dim)


@operator("positions:int -> y")
class SinusoidPositionEncoding(NoGradient):
    """Value i for position p is `amplitude` times the sine, for odd i the cosine, of p / alpha^(i / size)."""

    embedding_size: int = 100
    alpha: float = 10000.0
    amplitude: float = 1.0

    def infer(self, positions: Spec) -> Spec:
        require_positive("embedding_size", self.embedding_size)
        require_positive("alpha", self.alpha)
        return Spec((*positions.shape, self.embedding_size))

    def reference(self, positions: Array) -> Array:
        index = np.arange(self.embedding_size)
        angles = positions[..., None] / self.alpha ** (index / self.embedding_size)
        return self.amplitude * np.where(index % 2, np.cos(angles), np.sin(angles))


@operator("x -> indices")
class FindDuplicateElements(NoGradient):
    """The positions in a vector of the values that have come before."""

    types = "any"

    def infer(self, x: Spec) -> Spec:
        vector_size("x", x)
        return Spec.of(self.reference(x.array()))

    def reference(self, x: Array) -> Array:
        firsts = np.unique(x, return_index=True, equal_nan=False)[1]
        return np.delete(np.arange(x.size, dtype=INT64), firsts)
