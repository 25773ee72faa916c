"""RetinaNet's softmax head and box loss, and picking out the rows of positive labels."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value, require_positive, require_size, row_count
from recaffe.operators.detection.losses import DetectionLoss
from recaffe.operators.nn.losses import IGNORED
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_in_range, require_shape, wide


@operator("x labels:int -> y", gradient="x labels:int dy -> dx")
class SampleAs(Operator):
    """The rows of x whose labels are positive."""

    def infer(self, x: Spec, labels: Spec) -> Spec:
        require_size(row_count("x", x), labels=labels)
        return x.like((int((labels.array() > 0).sum()), *x.shape[1:]))

    def reference(self, x: Array, labels: Array) -> Array:
        return x[labels.ravel() > 0]

    def backward(self, x: Array, labels: Array, dy: Array) -> Array:
        dx = np.zeros_like(x)
        dx[labels.ravel() > 0] = dy
        return dx


class ByAnchor(Operator):
    """x is (batch, anchors * `num_classes`, height, width)."""

    num_classes: int = 81

    def anchor_shape(self, x: Spec) -> tuple[int, ...]:
        fits = x.ndim == 4 and self.num_classes > 0 and x.shape[1] % self.num_classes == 0
        require(
            fits, f"x should be NCHW with {self.num_classes} channels for each anchor, got shape {x.shape}"
        )
        return (x.shape[0], x.shape[1] // self.num_classes, *x.shape[2:])

    def grouped(self, x: Array) -> Array:
        return wide(x).reshape(len(x), x.shape[1] // self.num_classes, self.num_classes, *x.shape[2:])

    def log_softmax(self, x: Array) -> Array:
        shifted = self.grouped(x) - self.grouped(x).max(2, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(2, keepdims=True)))


@operator("x -> y", gradient="y dy -> dx")
class GroupSpatialSoftmax(ByAnchor):
    """A softmax over each anchor's `num_classes` channels, at each pixel."""

    def infer(self, x: Spec) -> Spec:
        self.anchor_shape(x)
        return x.like()

    def reference(self, x: Array) -> Array:
        return np.exp(self.log_softmax(x))

    def backward(self, y: Array, dy: Array) -> Array:
        y, dy = self.grouped(y), self.grouped(dy)
        return np.asarray(y * (dy - (y * dy).sum(2, keepdims=True)))


@operator("x labels:int normalizer:float -> y p", gradient="x labels:int normalizer:float p dy -> dx")
class SoftmaxFocalLoss(ByAnchor, DetectionLoss):
    """SigmoidFocalLoss with a softmax over each anchor's classes, of which 0 is the background.

    p is GroupSpatialSoftmax of x.
    """

    alpha: float = 0.25
    gamma: float = 1.0

    def infer(self, x: Spec, labels: Spec, normalizer: Spec) -> tuple[Spec, Spec]:
        require_shape("labels", labels, self.anchor_shape(x))
        require_one_value(normalizer=normalizer)
        return x.like(()), x.like()

    def reference(self, x: Array, labels: Array, normalizer: Array) -> tuple[Array, Array]:
        log_p, _, right, weight = self._terms(x, labels, normalizer)
        return -(weight * (-np.expm1(right)) ** self.gamma * right).sum(), np.exp(log_p)

    def backward(self, x: Array, labels: Array, normalizer: Array, dy: Array) -> Array:
        log_p, is_right, right, weight = self._terms(x, labels, normalizer)
        miss = -np.expm1(right)
        slope = miss**self.gamma * (self.gamma * np.exp(right) * np.where(miss > 0, right / miss, -1) - 1)
        return np.asarray(dy * weight * slope * (is_right - np.exp(log_p)))

    def _terms(self, x: Array, labels: Array, normalizer: Array) -> tuple[Array, ...]:
        """Each class's log p and whether it is right. Each anchor's right log p, and its weight."""
        require_in_range("labels", labels, self.num_classes, IGNORED)
        labels, log_p = labels[:, :, None], self.log_softmax(x)
        weight = np.where(labels > 0, self.alpha, 1 - self.alpha) * (labels != IGNORED)
        is_right = labels == np.arange(self.num_classes)[:, None, None]
        right = np.take_along_axis(log_p, np.maximum(labels, 0), 2)
        return log_p, is_right, right, weight * self.scale / max(normalizer.item(), 1)


@operator(
    "x targets places:number normalizer:float -> y",
    gradient="x targets places:number normalizer:float dy -> dx",
)
class SelectSmoothL1Loss(DetectionLoss):
    """SmoothL1Loss's f, summed over chosen boxes and divided by `normalizer` or at least 1.

    Each row of `places` is an image, the first of four channels, a row and a column of x.
    """

    beta: float = 1.0

    def infer(self, x: Spec, targets: Spec, places: Spec, normalizer: Spec) -> Spec:
        require_positive("beta", self.beta)
        require(x.ndim == 4, f"x should be NCHW, got shape {x.shape}")
        require(targets.size % 4 == 0, f"targets should have four values for each box, got {targets.shape}")
        require_size(targets.size, places=places)
        require_one_value(normalizer=normalizer)
        return x.like(())

    def reference(self, x: Array, targets: Array, places: Array, normalizer: Array) -> Array:
        error = abs(wide(x[self._index(x, places)]) - targets.reshape(-1, 4))
        curved = np.minimum(error, self.beta)
        total = (curved * curved / (2 * self.beta) + error - curved).sum()
        return np.asarray(total * self.scale / max(normalizer.item(), 1))

    def backward(self, x: Array, targets: Array, places: Array, normalizer: Array, dy: Array) -> Array:
        index, dx = self._index(x, places), np.zeros_like(x)
        slope = ((wide(x[index]) - targets.reshape(-1, 4)) / self.beta).clip(-1, 1)
        np.add.at(dx, index, dy * slope * self.scale / max(normalizer.item(), 1))
        return dx

    def _index(self, x: Array, places: Array) -> tuple[Array, ...]:
        image, channel, row, column = places.reshape(-1, 4, 1).astype(np.int64).transpose(1, 0, 2)
        index = image, channel + np.arange(4), row, column
        for values, size in zip(index, x.shape):
            require_in_range("places", values, size)
        return index
