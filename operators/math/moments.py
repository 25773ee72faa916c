"""Reductions that do not fit the table in `reductions`: moments, sums of powers and sums to a shape."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from recaffe.operators.arrays import mean_over, sum_to
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.math.binary import Binary
from recaffe.operators.math.reductions import OverAxes
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Shape, Spec, require_shape, wide
from recaffe.operators.tensor.shapes import grads_or_zeros


@operator("x -> mean variance")
class Moments(OverAxes):
    """The mean and the biased variance over `axes`, by default all of them."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return self.reduced(x), self.reduced(x)

    def reference(self, x: Array) -> tuple[Array, Array]:
        axes = self.reduced_axes(x.ndim)
        mean = mean_over(x, axes)
        return mean, mean_over((x - mean) ** 2, axes)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(MomentsGradient(**self.arguments()), *grads_or_zeros(g), g.inputs[0], g.outputs[0])]


@operator("dmean dvariance x mean -> dx")
class MomentsGradient(OverAxes):
    """The gradient of Moments."""

    def infer(self, dmean: Spec, dvariance: Spec, x: Spec, mean: Spec) -> Spec:
        for name, spec in (("dmean", dmean), ("dvariance", dvariance), ("mean", mean)):
            require_shape(name, spec, self.reduced(x).shape)
        return x.like()

    def reference(self, dmean: Array, dvariance: Array, x: Array, mean: Array) -> Array:
        kept = self.replace(keepdims=True).reduced(Spec.of(x)).shape
        dmean, dvariance, mean = (each.reshape(kept) for each in (dmean, dvariance, mean))
        return np.asarray((dmean + 2 * dvariance * (x - mean)) / (x.size // mean.size))


@operator("x -> y", gradient="x dy -> dx")
class LpNorm(Operator):
    """The sum of |x| ** p, or with `average` its mean, as a vector of one value. No root is taken."""

    p: Literal[1, 2] = 2
    average: bool = False

    def infer(self, x: Spec) -> Spec:
        return x.like([1])

    def reference(self, x: Array) -> Array:
        return np.asarray((np.abs(wide(x)) ** self.p).sum() / self._divisor(x))

    def backward(self, x: Array, dy: Array) -> Array:
        return np.asarray((np.sign(x) if self.p == 1 else 2 * x) * (dy.reshape(()) / self._divisor(x)))

    def _divisor(self, x: Array) -> int:
        return max(x.size, 1) if self.average else 1


@operator("x -> y", gradient="x dy -> dx")
class SumSqrElements(Operator):
    """The sum of the squares of all values, or with `average` their mean."""

    average: bool = False

    def infer(self, x: Spec) -> Spec:
        return x.like(())

    def reference(self, x: Array) -> Array:
        return LpNorm(average=self.average).reference(x)

    def backward(self, x: Array, dy: Array) -> Array:
        return LpNorm(average=self.average).backward(x, dy)


@operator("x:int -> y")
class SumElementsInt(Operator):
    """The sum of all values, for integers."""

    def infer(self, x: Spec) -> Spec:
        return x.like(())

    def reference(self, x: Array) -> Array:
        return np.asarray(x.sum())


@operator("x like:any -> y")
class SumReduceLike(Operator):
    """Sum x down to the shape of `like`, which matches a run of its axes as it would in Add."""

    types = "number"

    broadcast: bool = True  # always taken to be set
    axis: int = -1
    axis_str: str = ""
    order: str = "NCHW"

    def infer(self, x: Spec, like: Spec) -> Spec:
        self.aligned(x.shape, like.shape)
        return x.like(like.shape)

    def reference(self, x: Array, like: Array) -> Array:
        return sum_to(x, self.aligned(x.shape, like.shape))

    def aligned(self, x: Shape, like: Shape) -> Shape:
        return Binary(**self.arguments()).replace(broadcast=True).aligned(x, like)
