"""A classifier's loss, and the updates of stochastic gradient descent."""

from collections.abc import Mapping

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Spec, as_matrix, require, require_in_range, require_shape

LEAST_PROBABILITY = 1e-20


@operator("x labels:int -> y", gradient="x labels:int dy -> dx")
class LabelCrossEntropy(Operator):
    """-log of the probability that each row of x gives its label. A vector is one row."""

    def infer(self, x: Spec, labels: Spec) -> Spec:
        rows = self.matrix(x.shape)[0]
        require(
            labels.size == rows, f"labels needs a value for each of {rows} rows, got shape {labels.shape}"
        )
        return x.like([rows])

    def matrix(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return as_matrix(shape, int(len(shape) > 1))

    def reference(self, x: Array, labels: Array) -> Array:
        return np.asarray(-np.log(self._chosen(x, labels)))

    def backward(self, x: Array, labels: Array, dy: Array) -> Array:
        dx = np.zeros(self.matrix(x.shape), x.dtype)
        dx[np.arange(labels.size), labels.ravel()] = -dy / self._chosen(x, labels)
        return dx

    def _chosen(self, x: Array, labels: Array) -> Array:
        x = x.reshape(self.matrix(x.shape))
        require_in_range("labels", labels, x.shape[1])
        return np.asarray(np.maximum(x[np.arange(len(x)), labels.ravel()], LEAST_PROBABILITY))


@operator("x -> y", gradient="x dy -> dx")
class AveragedLoss(Operator):
    """The mean of all values."""

    def infer(self, x: Spec) -> Spec:
        return x.like(())

    def reference(self, x: Array) -> Array:
        return np.asarray(x.sum(dtype=FLOAT64) / max(x.size, 1))

    def backward(self, x: Array, dy: Array) -> Array:
        return np.full(x.shape, dy / x.size)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": self.reference(v["x"])}


@operator("pairs* -> y")
class WeightedSum(Operator):
    """x0 * w0 + x1 * w1 + ..., from the inputs x0, w0, x1, w1 and so on. Each weight is one value."""

    def infer(self, *pairs: Spec) -> Spec:
        require(len(pairs) % 2 == 0, "the inputs should be pairs of a tensor and its weight")
        require(all(weight.size == 1 for weight in pairs[1::2]), "each weight should be one value")
        for index, term in enumerate(pairs[::2]):
            require_shape(f"x{index}", term, pairs[0].shape)
        return pairs[0].like()

    def reference(self, *pairs: Array) -> Array:
        return np.asarray(sum(x * weight.reshape(()) for x, weight in zip(pairs[::2], pairs[1::2])))


@operator("grad moment lr param -> step new_moment new_param")
class MomentumSGDUpdate(Operator):
    """One step of descent with momentum. `step` is what was subtracted from the parameter."""

    momentum: float = 0.0
    nesterov: bool = False

    def infer(self, grad: Spec, moment: Spec, lr: Spec, param: Spec) -> tuple[Spec, ...]:
        require(lr.size == 1, f"lr should be one value, got shape {lr.shape}")
        require_shape("moment", moment, grad.shape)
        require_shape("param", param, grad.shape)
        return (grad.like(),) * 3

    def reference(self, grad: Array, moment: Array, lr: Array, param: Array) -> tuple[Array, ...]:
        new = self.momentum * moment + lr.reshape(()) * grad
        step = (1 + self.momentum) * new - self.momentum * moment if self.nesterov else new
        return step, new, param - step
