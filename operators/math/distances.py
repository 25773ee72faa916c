"""How far apart, or how alike, the rows of two tensors are."""

import math
from typing import Any

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require_shape, wide

PORTS, GRADIENT = "a b -> y", "a b dy -> da db"
LEAST_SQUARED_NORM = 1e-12


class RowComparison(Operator):
    """One value for each pair of rows. A row is everything after the first axis."""

    elementwise = True

    def compare(self, a: Array, b: Array) -> Any:
        raise NotImplementedError

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        """The derivatives of `compare` in a and in b."""
        raise NotImplementedError

    def infer(self, a: Spec, b: Spec) -> Spec:
        require_shape("b", b, a.shape)
        return a.like(a.shape[:1] or [1])

    def reference(self, a: Array, b: Array) -> Any:
        return self.compare(_rows(a), _rows(b))

    def backward(self, a: Array, b: Array, dy: Array) -> tuple[Array, ...]:
        return tuple(slope * dy.reshape(dy.size, 1) for slope in self.slopes(_rows(a), _rows(b)))


def _rows(x: Array) -> Array:
    return wide(x).reshape(math.prod(x.shape[:1]), math.prod(x.shape[1:]))


def _dot(a: Array, b: Array) -> Any:
    return (a * b).sum(1, keepdims=True)


@operator(PORTS, gradient=GRADIENT)
class SquaredL2Distance(RowComparison):
    """Half the sum of the squared differences in each row."""

    def compare(self, a: Array, b: Array) -> Any:
        return _dot(a - b, a - b) / 2

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a - b, b - a


@operator(PORTS, gradient=GRADIENT)
class L1Distance(RowComparison):
    """The sum of the absolute differences in each row."""

    def compare(self, a: Array, b: Array) -> Any:
        return np.abs(a - b).sum(1)

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return np.sign(a - b), np.sign(b - a)


@operator(PORTS, gradient=GRADIENT)
class DotProduct(RowComparison):
    """The sum of the products in each row."""

    def compare(self, a: Array, b: Array) -> Any:
        return _dot(a, b)

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return b, a


@operator(PORTS, gradient=GRADIENT)
class CosineSimilarity(RowComparison):
    """The cosine of the angle between each pair of rows. A row's length counts as at least 1e-6."""

    def compare(self, a: Array, b: Array) -> Any:
        return _dot(a, b) / (_length(a) * _length(b))

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        cosine, along_a, along_b = self.compare(a, b), a / _length(a), b / _length(b)
        return (along_b - cosine * along_a) / _length(a), (along_a - cosine * along_b) / _length(b)


def _length(rows: Array) -> Any:
    return np.sqrt(np.maximum(_dot(rows, rows), LEAST_SQUARED_NORM))
