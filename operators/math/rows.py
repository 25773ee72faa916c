"""Scaling and summing the rows of a tensor. A row is everything after the first axis."""

import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators.arrays import along_rows, flattened
from recaffe.operators.base import Backward, Handle, Linear, Operator
from recaffe.operators.checks import require_per_row, row_count, vector_size
from recaffe.operators.registry import operator, operator_type
from recaffe.operators.spec import Array, Spec, require, require_shape, wide
from recaffe.operators.tensor.sizes import Shape
from recaffe.proto import OperatorError


@operator("x w -> y")
class RowMul(Operator):
    """Each row of x times its own value of w."""

    def infer(self, x: Spec, w: Spec) -> Spec:
        require_per_row(row_count("x", x), w=w)
        return x.like()

    def reference(self, x: Array, w: Array) -> Array:
        return np.asarray(x * along_rows(w.ravel(), x))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        x, w = g.inputs
        return [g(self, g.dy, w), g(ReduceTailSum(), g(operator_type("Mul")(), g.dy, x))]


@operator("x -> y", gradient="x dy -> dx")
class ReduceTailSum(Linear):
    """The sum of each row."""

    def infer(self, x: Spec) -> Spec:
        return x.like([row_count("x", x)])

    def reference(self, x: Array) -> Array:
        return np.asarray(wide(flattened(x, 1)).sum(1))

    def backward(self, x: Array, dy: Array) -> Array:
        return np.broadcast_to(along_rows(dy, x), x.shape)


@operator("x scale:number -> y")
class SquareRootDivide(Operator):
    """Each row of x over the square root of its own `scale`, or as it is where that is 0."""

    def infer(self, x: Spec, scale: Spec) -> Spec:
        require_per_row(row_count("x", x), scale=scale)
        return x.like()

    def reference(self, x: Array, scale: Array) -> Array:
        for at in np.flatnonzero(scale < 0)[:1]:
            raise OperatorError(f"scale[{at}] is {scale.flat[at]}, which has no square root")
        return np.asarray(x / along_rows(np.sqrt(np.where(scale, scale, 1).ravel(), dtype=float), x))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(self, g.dy, g.inputs[1])]


@operator("x weights -> y")
class ReduceFrontWeightedSum(Operator):
    """The sum over the first `num_reduce_dim` axes, with a weight for each slice. Only x has a gradient."""

    num_reduce_dim: int = 1
    grad_on_weights: bool = False  # which Caffe2 does not obey here

    def infer(self, x: Spec, weights: Spec) -> Spec:
        require(0 <= self.num_reduce_dim <= x.ndim, f"cannot reduce {self.num_reduce_dim} axes of {x.shape}")
        require_shape("weights", weights, x.shape[: self.num_reduce_dim])
        return x.like(x.shape[self.num_reduce_dim :])

    def reference(self, x: Array, weights: Array) -> Array:
        return np.tensordot(wide(weights), wide(x), weights.ndim)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        backward = ReduceFrontWeightedSumGradient(**self.arguments())
        return [g(backward, g.inputs[1], g.dy, g(Shape(), g.inputs[0]))]


@operator("weights dy shape:int -> dx")
class ReduceFrontWeightedSumGradient(Operator):
    """The gradient of ReduceFrontWeightedSum, for an x of the given shape."""

    num_reduce_dim: int = 1
    grad_on_weights: bool = False

    def infer(self, weights: Spec, dy: Spec, shape: Spec) -> Spec:
        dx = dy.like(weights.shape + dy.shape)
        require(vector_size("shape", shape) == dx.ndim, f"shape should be that of x, {dx.shape}")
        return dx

    def reference(self, weights: Array, dy: Array, shape: Array) -> Array:
        return np.asarray(np.multiply.outer(weights, dy))


@operator("a b -> y", gradient="a b dy -> da db")
class DotProductWithPadding(Operator):
    """DotProduct for rows of two lengths. The shorter is padded with `pad_value`, or `replicate`d."""

    pad_value: float = 0.0
    replicate: bool = False

    def infer(self, a: Spec, b: Spec) -> Spec:
        require(row_count("a", a) == row_count("b", b), f"a has {a.shape[0]} rows, but b has {b.shape[0]}")
        short, long = sorted(math.prod(x.shape[1:]) for x in (a, b))
        tiles = short == long or (short and long % short == 0)
        require(tiles or not self.replicate, f"rows of {short} values cannot be replicated to {long}")
        return a.like(a.shape[:1])

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray((self._matched(a, b) * self._matched(b, a)).sum(1))

    def backward(self, a: Array, b: Array, dy: Array) -> tuple[Array, Array]:
        return self._folded(self._matched(b, a) * dy[:, None], a), self._folded(
            self._matched(a, b) * dy[:, None], b
        )

    def _matched(self, x: Array, other: Array) -> Array:
        """The rows of x, made at least as long as the other's."""
        rows = wide(flattened(x, 1))
        extra = [(0, 0), (0, max(flattened(other, 1).shape[1] - rows.shape[1], 0))]
        return (
            np.pad(rows, extra, "wrap")
            if self.replicate
            else np.pad(rows, extra, constant_values=self.pad_value)
        )

    def _folded(self, grad: Array, x: Array) -> Array:
        width = flattened(x, 1).shape[1]
        return np.asarray(grad.reshape(len(x), -1, width).sum(1)) if self.replicate else grad[:, :width]


@operator("tensors:float* -> scaled*")
class ScaleBlobs(Operator):
    """Scale for several tensors at once."""

    scale: float = 1.0

    def infer(self, *tensors: Spec) -> tuple[Spec, ...]:
        return tuple(x.like() for x in tensors)

    def reference(self, *tensors: Array) -> tuple[Array, ...]:
        return tuple(x * self.scale for x in tensors)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [None if dy is None else g(self, dy) for dy in g.output_grads]
