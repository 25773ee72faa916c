"""The losses that train Detectron's models. Each gives one number, times `scale`."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value, require_positive, require_size
from recaffe.operators.nn.losses import IGNORED
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_in_range, require_shape, wide


def _log_sigmoid(x: Array) -> Array:
    return np.asarray(-np.logaddexp(0, -x))


class DetectionLoss(Operator):
    scale: float = 1.0

    def __post_init__(self) -> None:
        require(self.scale >= 0, f"scale cannot be negative, got {self.scale}")


@operator("x labels:int normalizer:float -> y", gradient="x labels:int normalizer:float dy -> dx")
class SigmoidFocalLoss(DetectionLoss):
    """The sum of -alpha (1 - p)^gamma log p over anchors and classes, divided by `normalizer` or at least 1.

    p is the probability given to the right answer, and alpha is 1 - `alpha` where that answer is no. x is
    (batch, anchors * `num_classes`, height, width). A label is a class from 1, 0 for none, or -1 to ignore.
    """

    alpha: float = 0.25
    gamma: float = 1.0
    num_classes: int = 80

    def infer(self, x: Spec, labels: Spec, normalizer: Spec) -> Spec:
        require(
            x.ndim == 4 and self.num_classes > 0 and x.shape[1] % self.num_classes == 0,
            f"x should be NCHW with {self.num_classes} channels for each anchor, got shape {x.shape}",
        )
        require_shape("labels", labels, (x.shape[0], x.shape[1] // self.num_classes, *x.shape[2:]))
        require_one_value(normalizer=normalizer)
        return x.like(())

    def reference(self, x: Array, labels: Array, normalizer: Array) -> Array:
        _, right, wrong, weight = self._terms(x, labels, normalizer)
        return np.asarray(-(weight * np.exp(self.gamma * wrong) * right).sum())

    def backward(self, x: Array, labels: Array, normalizer: Array, dy: Array) -> Array:
        sign, right, wrong, weight = self._terms(x, labels, normalizer)
        slope = np.exp(self.gamma * wrong) * (self.gamma * np.exp(right) * right - np.exp(wrong))
        return np.asarray(dy * sign * weight * slope)

    def _terms(self, x: Array, labels: Array, normalizer: Array) -> tuple[Array, ...]:
        """For each logit: 1 for yes or -1 for no, log p, log (1 - p), and its weight in the loss."""
        require_in_range("labels", labels, self.num_classes + 1, IGNORED)
        if not x.size:
            return x, x, x, x
        labels = labels[:, :, None]
        yes = labels == np.arange(1, self.num_classes + 1)[:, None, None]
        sign = np.where(yes, 1, -1)
        margin = sign * wide(x).reshape(yes.shape)
        weight = np.where(yes, self.alpha, 1 - self.alpha) * (labels != IGNORED)
        weight *= self.scale / max(normalizer.item(), 1)
        return sign, _log_sigmoid(margin), _log_sigmoid(-margin), weight


@operator("x targets:int -> y", gradient="x targets:int dy -> dx")
class SigmoidCrossEntropyLoss(DetectionLoss):
    """The cross entropy of logits with targets of 0 or 1, or -1 to ignore: its mean, or else its sum."""

    normalize: bool = True

    def infer(self, x: Spec, targets: Spec) -> Spec:
        require_size(x.size, targets=targets)
        return x.like(())

    def reference(self, x: Array, targets: Array) -> Array:
        sign, weight = self._terms(targets)
        return np.asarray(-(weight * _log_sigmoid(sign * wide(x).ravel())).sum())

    def backward(self, x: Array, targets: Array, dy: Array) -> Array:
        sign, weight = self._terms(targets)
        return np.asarray(-dy * sign * weight * np.exp(_log_sigmoid(-sign * wide(x).ravel())))

    def _terms(self, targets: Array) -> tuple[Array, Array]:
        """For each logit: 1 for yes or -1 for no, and its weight in the loss."""
        require_in_range("targets", targets, 2, IGNORED)
        counts = targets.ravel() != IGNORED
        share = self.scale / (max(counts.sum(), 1) if self.normalize else 1)
        return np.where(targets.ravel() == 1, 1, -1), counts * share


@operator("x targets inside outside -> y", gradient="x targets inside outside dy -> dx")
class SmoothL1Loss(DetectionLoss):
    """The sum of `outside` * f(`inside` * (x - targets)), divided by the batch size.

    f(d) is d² / (2 beta) where |d| < beta, and |d| - beta / 2 elsewhere. Only x has a gradient.
    """

    beta: float = 1.0

    def infer(self, x: Spec, targets: Spec, inside: Spec, outside: Spec) -> Spec:
        require_positive("beta", self.beta)
        require(x.ndim >= 1, "x needs a batch axis")
        require_size(x.size, targets=targets, inside=inside, outside=outside)
        return x.like(())

    def reference(self, x: Array, targets: Array, inside: Array, outside: Array) -> Array:
        error, weight = self._terms(x, targets, inside, outside)
        curved = np.minimum(abs(error), self.beta)
        return np.asarray((weight * (curved * curved / (2 * self.beta) + abs(error) - curved)).sum())

    def backward(self, x: Array, targets: Array, inside: Array, outside: Array, dy: Array) -> Array:
        error, weight = self._terms(x, targets, inside, outside)
        return np.asarray(dy * weight * inside.ravel() * (error / self.beta).clip(-1, 1))

    def _terms(self, x: Array, targets: Array, inside: Array, outside: Array) -> tuple[Array, Array]:
        """For each value: its error, and its weight in the loss."""
        error = inside.ravel() * (wide(x).ravel() - targets.ravel())
        return error, wide(outside).ravel() * (self.scale / max(len(x), 1))
