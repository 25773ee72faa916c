"""Losses, and how well a classifier does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recaffe.operators.base import Linear, Operator
from recaffe.operators.checks import require_per_row, require_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    FLOAT64,
    Array,
    Shape,
    Spec,
    as_matrix,
    require,
    require_in_range,
    require_shape,
    wide,
)

LEAST_PROBABILITY = 1e-20
IGNORED = -1  # the label of a pixel or anchor that takes no part


def _matrix(shape: Shape) -> tuple[int, int]:
    """The rows and classes in a tensor of probabilities. A vector is one row."""
    return as_matrix(shape, int(len(shape) > 1))


@operator("x labels:int -> y", gradient="x labels:int dy -> dx")
class LabelCrossEntropy(Operator):
    """-log of the probability that each row of x gives its label. A vector is one row."""

    def infer(self, x: Spec, labels: Spec) -> Spec:
        rows = _matrix(x.shape)[0]
        require_per_row(rows, labels=labels)
        return x.like([rows])

    def reference(self, x: Array, labels: Array) -> Array:
        return np.asarray(-np.log(self._chosen(x, labels)))

    def backward(self, x: Array, labels: Array, dy: Array) -> Array:
        dx = np.zeros(_matrix(x.shape), x.dtype)
        dx[np.arange(labels.size), labels.ravel()] = -dy / self._chosen(x, labels)
        return dx

    def _chosen(self, x: Array, labels: Array) -> Array:
        x = x.reshape(_matrix(x.shape))
        require_in_range("labels", labels, x.shape[1])
        return np.asarray(np.maximum(x[np.arange(len(x)), labels.ravel()], LEAST_PROBABILITY))


@operator("x labels -> y", gradient="x labels dy -> dx")
class CrossEntropy(Operator):
    """The sum of -labels * log(x) in each row, where both hold probabilities. A vector is one row."""

    def infer(self, x: Spec, labels: Spec) -> Spec:
        fits = _matrix(labels.shape) == _matrix(x.shape)
        require(fits, f"labels should have shape {x.shape}, got {labels.shape}")
        return x.like(_matrix(x.shape)[:1])

    def reference(self, x: Array, labels: Array) -> Array:
        return np.asarray(-(self._rows(labels) * np.log(self._floored(x))).sum(1, FLOAT64))

    def backward(self, x: Array, labels: Array, dy: Array) -> Array:
        return np.asarray(-dy[:, None] * self._rows(labels) / self._floored(x))

    def _rows(self, x: Array) -> Array:
        return x.reshape(_matrix(x.shape))

    def _floored(self, x: Array) -> Array:
        return np.asarray(np.maximum(self._rows(x), LEAST_PROBABILITY))


@operator("x -> y", gradient="dy -> dx")
class MakeTwoClass(Operator):
    """1 - x and x, along a new last axis."""

    def infer(self, x: Spec) -> Spec:
        return x.like((*x.shape, 2))

    def reference(self, x: Array) -> Array:
        return np.stack([1 - x, x], -1)

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"x": given["dy"].like(given["dy"].shape[:-1])}

    def backward(self, dy: Array) -> Array:
        return np.asarray(dy[..., 1] - dy[..., 0])


class LogitLoss(Operator):
    """The weighted mean, over the last axis, of what each logit costs.

    A logit x costs `down` * log(1 + exp(x)) + `up` * log(1 + exp(-x)), and its target sets those two.
    """

    def pulls(self, targets: Array) -> tuple[Array | float, Array]:
        """`down` and `up`."""
        return 1 - targets, targets

    def infer(self, x: Spec, targets: Spec, weights: Spec | None = None) -> Spec:
        require_shape("targets", targets, x.shape)
        require_shape("weights", weights or x, x.shape)
        return x.like(x.shape[:-1])

    def costs(self, x: Array, targets: Array, weights: Array | float = 1.0) -> Any:
        down, up = self.pulls(targets)
        return (_times(down, np.logaddexp(x, 0)) + _times(up, np.logaddexp(-x, 0))) * weights

    def slopes(self, x: Array, targets: Array, weights: Array | float = 1.0) -> Any:
        down, up = self.pulls(targets)
        return (down / (1 + np.exp(-x)) - up / (1 + np.exp(x))) * weights

    def reference(self, x: Array, targets: Array, weights: Array | float = 1.0) -> Array:
        return np.asarray(np.atleast_1d(self.costs(wide(x), wide(targets), weights)).sum(-1) / _width(x))

    def backward(self, x: Array, targets: Array, dy: Array, weights: Array | float = 1.0) -> Array:
        return np.asarray(self.slopes(wide(x), wide(targets), weights) * dy[..., None] / _width(x))


def _times(factor: Array | float, cost: Array) -> Array:
    """An infinite logit on the right side of its target costs nothing."""
    return np.where((cost == np.inf) & (factor == 0), 0, factor * cost)


def _width(x: Array) -> int:
    return max((1, *x.shape[-1:]))


@operator("x targets -> y", gradient="dy x targets -> dx")
class SigmoidCrossEntropyWithLogits(LogitLoss):
    """The cross entropy of sigmoid(x) against targets, as a mean over the last axis.

    `log_D_trick` gives a GAN generator's (1 - 2 * targets) * log(sigmoid(x)) instead. `unjoined_lr_loss` is
    for data in which each positive example also came as a negative one, which it takes back.
    """

    log_D_trick: bool = False
    unjoined_lr_loss: bool = False

    def __post_init__(self) -> None:
        require(not (self.log_D_trick and self.unjoined_lr_loss), "choose log_D_trick or unjoined_lr_loss")

    def pulls(self, targets: Array) -> tuple[Array | float, Array]:
        if self.log_D_trick:
            return 0.0, 2 * targets - 1
        return (1 - 2 * targets, targets) if self.unjoined_lr_loss else super().pulls(targets)


@operator("x targets weights -> y", gradient="dy x targets weights -> dx")
class WeightedSigmoidCrossEntropyWithLogits(LogitLoss):
    """SigmoidCrossEntropyWithLogits with a weight for each value."""


@operator("a b signs:int -> y", gradient="a b signs:int dy -> da db")
class MarginRankingCriterion(Operator):
    """max(0, margin - signs * (a - b)), where a sign of 1 says that a should rank higher, and -1 lower."""

    margin: float = 1.0

    def infer(self, a: Spec, b: Spec, signs: Spec) -> Spec:
        require_size(a.size, b=b, signs=signs)
        return a.like()

    def reference(self, a: Array, b: Array, signs: Array) -> Array:
        return np.asarray(np.maximum(self._shortfall(a, b, signs), 0))

    def backward(self, a: Array, b: Array, signs: Array, dy: Array) -> tuple[Array, Array]:
        db = np.where(self._shortfall(a, b, signs) < 0, 0, signs.ravel() * dy.ravel())
        return -db, db

    def _shortfall(self, a: Array, b: Array, signs: Array) -> Array:
        return np.asarray(self.margin - signs.ravel().astype(a.dtype) * (a.ravel() - b.ravel()))


@operator("x signs:int -> y", gradient="x signs:int dy -> dx")
class CosineEmbeddingCriterion(Operator):
    """For cosines x: 1 - x where the sign is 1, for a pair that is alike, and else max(0, x - margin)."""

    margin: float = 0.0

    def infer(self, x: Spec, signs: Spec) -> Spec:
        require_size(x.size, signs=signs)
        return x.like()

    def reference(self, x: Array, signs: Array) -> Array:
        return np.where(signs.reshape(x.shape) == 1, 1 - x, np.maximum(x - self.margin, 0))

    def backward(self, x: Array, signs: Array, dy: Array) -> Array:
        return np.where(signs.reshape(x.shape) == 1, -dy, dy * (x >= self.margin))


@operator("x targets -> y", gradient="dy x targets -> dx")
class BernoulliJSD(Operator):
    """The Jensen-Shannon divergence between coins whose chances are x and `targets`."""

    def infer(self, x: Spec, targets: Spec) -> Spec:
        require_size(x.size, targets=targets)
        return x.like()

    def reference(self, x: Array, targets: Array) -> Array:
        x, targets = wide(x).ravel(), wide(targets).ravel()
        return np.asarray(_entropy((x + targets) / 2) - (_entropy(x) + _entropy(targets)) / 2)

    def backward(self, x: Array, targets: Array, dy: Array) -> Array:
        x, targets = wide(x).ravel(), wide(targets).ravel()
        return np.asarray(dy.ravel() * (_logit(x) - _logit((x + targets) / 2)) / 2)


def _entropy(p: Array) -> Array:
    return np.where(np.minimum(p, 1 - p) < LEAST_PROBABILITY, 0, -p * np.log(p) - (1 - p) * np.log1p(-p))


def _logit(p: Array) -> Array:
    return np.asarray(np.log(np.maximum(p, LEAST_PROBABILITY) / np.maximum(1 - p, LEAST_PROBABILITY)))


@operator("x -> y", gradient="x dy -> dx")
class AveragedLoss(Linear):
    """The mean of all values."""

    def infer(self, x: Spec) -> Spec:
        return x.like(())

    def reference(self, x: Array) -> Array:
        return np.asarray(x.sum(dtype=FLOAT64) / max(x.size, 1))

    def backward(self, x: Array, dy: Array) -> Array:
        return np.full(x.shape, dy / x.size)


@operator("x labels:int -> y")
class Accuracy(Operator):
    """The share of rows whose label is among their `top_k` largest scores.

    Of equal scores the earlier ranks higher. A row with a NaN is wrong.
    """

    top_k: int = 1

    def __post_init__(self) -> None:
        require(self.top_k >= 1, f"top_k must be at least 1, got {self.top_k}")

    def infer(self, x: Spec, labels: Spec) -> Spec:
        require(x.ndim >= 2, f"x needs a row of scores for each label, got shape {x.shape}")
        require_per_row(x.shape[0], labels=labels)
        return x.like(())

    def reference(self, x: Array, labels: Array) -> Array:
        x, labels = x.reshape(_matrix(x.shape)), labels.reshape(len(x), 1)
        require_in_range("labels", labels, x.shape[1])
        chosen = np.take_along_axis(x, labels.astype(np.intp), 1)
        ahead = np.where(np.arange(x.shape[1]) < labels, x >= chosen, x > chosen).sum(1)
        right = (ahead < self.top_k) & ~np.isnan(x).any(1)
        return np.asarray(right.sum() / max(len(x), 1))
