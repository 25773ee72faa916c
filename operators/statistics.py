"""Reductions that do not fit the table in `reductions`: positions, moments and sums of powers."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.binary import Binary, sum_to
from recaffe.operators.reductions import OverAxes
from recaffe.operators.registry import operator, operator_type, table_row
from recaffe.operators.spec import INT64, Array, Shape, Spec, canonical_axis, require_shape, wide


class ArgExtreme(Operator):
    """Of equal values the first counts, and an empty axis gives 0."""

    types = "number"
    find: ClassVar[Callable[..., Array]]

    axis: int = -1
    keepdims: bool = True

    def infer(self, x: Spec) -> Spec:
        axis = canonical_axis(self.axis, x.ndim)
        return Spec(x.shape[:axis] + (1,) * self.keepdims + x.shape[axis + 1 :], INT64)

    def reference(self, x: Array) -> Array:
        return type(self).find(x, self.axis) if x.size else np.zeros(self.infer(Spec.of(x)).shape)


for _name, _word, _find in (("ArgMax", "largest", np.argmax), ("ArgMin", "smallest", np.argmin)):
    operator("x -> y")(table_row(_name, ArgExtreme, f"Where the {_word} value is along `axis`.", find=_find))


class Centring(OverAxes):
    def mean(self, x: Array) -> Array:
        return np.asarray(wide(x).sum(self.reduced_axes(x.ndim), keepdims=True) / self.count(x.shape))

    def count(self, shape: Shape) -> int:
        return max(math.prod(shape[axis] for axis in self.reduced_axes(len(shape))), 1)


@operator("x -> mean variance")
class Moments(Centring):
    """The mean and the biased variance over `axes`, by default all of them."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return self.reduced(x), self.reduced(x)

    def reference(self, x: Array) -> tuple[Array, Array]:
        mean = self.mean(x)
        return mean, self.mean((x - mean) ** 2)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        zeros = operator_type("ZerosLike")()
        grads = [g(zeros, y) if grad is None else grad for y, grad in zip(g.outputs, g.output_grads)]
        return [g(MomentsGradient(**self.arguments()), *grads, g.inputs[0], g.outputs[0])]


@operator("dmean dvariance x mean -> dx")
class MomentsGradient(Centring):
    """The gradient of Moments."""

    def infer(self, dmean: Spec, dvariance: Spec, x: Spec, mean: Spec) -> Spec:
        for name, spec in (("dmean", dmean), ("dvariance", dvariance), ("mean", mean)):
            require_shape(name, spec, self.reduced(x).shape)
        return x.like()

    def reference(self, dmean: Array, dvariance: Array, x: Array, mean: Array) -> Array:
        kept = self.replace(keepdims=True).reduced(Spec.of(x)).shape
        dmean, dvariance, mean = (each.reshape(kept) for each in (dmean, dvariance, mean))
        return np.asarray((dmean + 2 * dvariance * (x - mean)) / self.count(x.shape))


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
        self._aligned(x.shape, like.shape)
        return x.like(like.shape)

    def reference(self, x: Array, like: Array) -> Array:
        return sum_to(x, self._aligned(x.shape, like.shape))

    def _aligned(self, x: Shape, like: Shape) -> Shape:
        return Binary(broadcast=True, axis=self.axis, axis_str=self.axis_str, order=self.order).aligned(
            x, like
        )
