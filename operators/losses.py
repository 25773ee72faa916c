"""Losses, and how well a classifier does."""

from collections.abc import Mapping

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Spec, as_matrix, require, require_in_range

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
