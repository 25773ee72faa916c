"""Softmax and cross entropy in one operator, which is steadier than the two apart.

The loss is the second output, and the gradient has an optional input in the middle, so the gradients are
classes of their own.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from recaffe.operators.arrays import flattened
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_one_value, require_per_row, require_size
from recaffe.operators.nn.losses import IGNORED, LEAST_PROBABILITY
from recaffe.operators.registry import operator, operator_type
from recaffe.operators.signature import InputTypeError
from recaffe.operators.spec import (
    FLOAT64,
    Array,
    Spec,
    as_matrix,
    canonical_axis,
    require,
    require_in_range,
    require_shape,
    wide,
)


class Classification(Operator):
    """Reads its inputs as cases to classify, each with a row of scores, a label and a weight."""

    scale: float = 1.0

    def check(self, x: Spec, labels: Spec, weights: Spec | None = None) -> None:
        raise NotImplementedError

    def to_rows(self, x: Array) -> Array:
        raise NotImplementedError

    def from_rows(self, rows: Array, x: Array) -> Array:
        return rows

    def targets(self, labels: Array, classes: int, weights: Array | None = None) -> tuple[Array, Array]:
        """The class of each case, or its row of probabilities, and the case's share of the loss."""
        raise NotImplementedError

    @property
    def least_log(self) -> float:
        """The floor under the log of a probability. Caffe2 has one, except with a class for each row."""
        return math.log(LEAST_PROBABILITY)

    def shares(self, weights: Array, total: float) -> Array:
        return weights * (self.scale / total if total else 0.0)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 4 * inputs[0].size


class ByRow(Classification):
    """Each row is a case."""

    axis: int = 1
    label_prob: bool = False
    average_by_batch_size: bool = False
    only_loss: bool = False  # let Caffe2's GPU gradient overwrite the softmax; it changes no value

    def check(self, x: Spec, labels: Spec, weights: Spec | None = None) -> None:
        cases = as_matrix(x.shape, canonical_axis(self.axis, x.ndim))[0]
        if self.label_prob != (labels.dtype.kind == "f"):
            fault = f"labels is {labels.dtype}, but should be integers, or floats with label_prob"
            raise InputTypeError(fault, 1)
        if self.label_prob:
            require_size(x.size, labels=labels)
        require_per_row(cases, labels=None if self.label_prob else labels, weights=weights)

    def to_rows(self, x: Array) -> Array:
        return flattened(x, self.axis)

    def targets(self, labels: Array, classes: int, weights: Array | None = None) -> tuple[Array, Array]:
        if self.label_prob:
            labels = _distributions(labels, classes)
        else:
            require_in_range("labels", labels, classes)
            labels = labels.ravel()
        weights = np.ones(len(labels)) if weights is None else wide(weights).ravel()
        return labels, self.shares(weights, len(labels) if self.average_by_batch_size else weights.sum())

    @property
    def least_log(self) -> float:
        return super().least_log if self.label_prob else -math.inf


def _distributions(labels: Array, classes: int) -> Array:
    require(classes, "there are no classes to give probabilities to")
    rows = labels.reshape(-1, classes)
    for index in np.flatnonzero(rows < 0)[:1]:
        require(False, f"labels[{index}] is {rows.flat[index]:.7g}, but a probability cannot be negative")
    totals = rows.sum(1, FLOAT64)
    for index in np.flatnonzero(~(abs(totals - 1) < 1e-3))[:1]:  # loose enough for float16
        require(False, f"row {index} of labels adds up to {totals[index]:.7g}, not 1")
    return rows


class ByPixel(Classification):
    """Each pixel is a case, with its scores along the channels."""

    order: Literal["NCHW"] = "NCHW"

    def check(self, x: Spec, labels: Spec, weights: Spec | None = None) -> None:
        require(x.ndim >= 3, f"x needs batch, class and spatial axes, got shape {x.shape}")
        pixels = (x.shape[0], *x.shape[2:])
        require_shape("labels", labels, pixels)
        if weights is not None:
            require_shape("weights", weights, pixels)

    def to_rows(self, x: Array) -> Array:
        return np.moveaxis(x, 1, -1).reshape(len(x) * math.prod(x.shape[2:]), x.shape[1])

    def from_rows(self, rows: Array, x: Array) -> Array:
        return np.moveaxis(rows.reshape(len(x), *x.shape[2:], x.shape[1]), -1, 1)

    def targets(self, labels: Array, classes: int, weights: Array | None = None) -> tuple[Array, Array]:
        counted = labels.ravel() != IGNORED
        labels = np.where(counted, labels.ravel(), 0)
        require_in_range("labels", labels, classes)
        weights = np.where(counted, 1.0 if weights is None else wide(weights).ravel(), 0.0)
        return labels, self.shares(weights, weights.sum())


class Loss(Classification):
    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 2) -> Self:
        require(outputs == 2, f"has {outputs} outputs, but takes (softmax, loss)")
        return super().from_arguments(arguments, outputs)

    def infer(self, x: Spec, labels: Spec, *weights: Spec) -> tuple[Spec, Spec]:
        self.check(x, labels, *weights)
        return x.like(), x.like(())

    def reference(self, x: Array, labels: Array, *weights: Array) -> tuple[Array, Array]:
        rows = self.to_rows(x)
        targets, shares = self.targets(labels, rows.shape[1], *weights)
        shifted = rows - rows.max(1, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        totals = powers.sum(1, FLOAT64, keepdims=True)
        if targets.ndim == 1:
            logs = np.maximum(shifted[np.arange(len(rows)), targets] - np.log(totals[:, 0]), self.least_log)
        else:
            logs = (targets * np.maximum(shifted - np.log(totals), self.least_log)).sum(1)
        loss = np.where(shares == 0, 0, -logs * shares).sum()
        return self.from_rows(powers / totals.astype(x.dtype), x), loss

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        of_softmax, of_loss = g.output_grads
        require(of_loss is not None, "only its loss can be differentiated; use Softmax for the probabilities")
        if of_softmax is not None:
            warnings.warn(
                f"as in Caffe2, no gradient passes through {self.type_name}'s softmax", stacklevel=1
            )
        backward = operator_type(f"{self.type_name}Gradient")(**self.arguments())
        return [g(backward, *g.inputs, g.outputs[0], of_loss)]


class LossGradient(Classification):
    def infer(self, x: Spec, labels: Spec, *rest: Spec) -> Spec:
        *weights, softmax, dloss = rest
        self.check(x, labels, *weights)
        require_shape("softmax", softmax, x.shape)
        require_one_value(dloss=dloss)
        return x.like()

    def reference(self, x: Array, labels: Array, *rest: Array) -> Array:
        *weights, softmax, dloss = rest
        rows = self.to_rows(softmax).copy()
        targets, shares = self.targets(labels, rows.shape[1], *weights)
        if targets.ndim == 1:
            rows[np.arange(len(rows)), targets] -= 1
        else:
            rows -= targets
        rows *= (shares * dloss.ravel()).astype(rows.dtype)[:, None]
        return self.from_rows(rows, x)


@operator("x labels:number weights? -> softmax? loss")
class SoftmaxWithLoss(Loss, ByRow):
    """The softmax of x from `axis` on, and `scale` times its cross entropy, as a weighted mean over the rows.

    labels has a class for each row, or with `label_prob` a probability for each value.
    """


@operator("x labels:number weights? softmax dloss -> dx")
class SoftmaxWithLossGradient(LossGradient, ByRow):
    """The gradient of SoftmaxWithLoss."""


@operator("x labels:int weights? -> softmax? loss")
class SpatialSoftmaxWithLoss(Loss, ByPixel):
    """SoftmaxWithLoss over the channels of each pixel. A pixel whose label is -1 does not count."""


@operator("x labels:int weights? softmax dloss -> dx")
class SpatialSoftmaxWithLossGradient(LossGradient, ByPixel):
    """The gradient of SpatialSoftmaxWithLoss."""
