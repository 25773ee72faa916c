"""How well a model does, beyond plain accuracy."""

import numpy as np

from recaffe.operators.arrays import mean_over
from recaffe.operators.base import Operator
from recaffe.operators.checks import matrix_shape, require_per_row, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_in_range, wide


@operator("x labels:int -> accuracies counts")
class MultiClassAccuracy(Operator):
    """For each class, the share of its rows that score it highest, and how many rows it has.

    Ties and NaN count as in Accuracy.
    """

    def infer(self, x: Spec, labels: Spec) -> tuple[Spec, Spec]:
        rows, classes = matrix_shape("x", x)
        require_per_row(rows, labels=labels)
        require(classes or not rows, "x has no classes")
        return x.like([classes]), Spec((classes,), INT32)

    def reference(self, x: Array, labels: Array) -> tuple[Array, Array]:
        labels, classes = labels.ravel(), x.shape[1]
        require_in_range("labels", labels, classes)
        counts, right = np.bincount(labels, minlength=classes), (x.argmax(1) == labels) & ~np.isnan(x).any(1)
        return np.bincount(labels[right], minlength=classes) / np.maximum(counts, 1), counts


@operator("probabilities -> y")
class Perplexity(Operator):
    """1 over the geometric mean of the probabilities that a model gave to the right answers."""

    def infer(self, probabilities: Spec) -> Spec:
        vector_size("probabilities", probabilities)
        return probabilities.like(())

    def reference(self, probabilities: Array) -> Array:
        return np.asarray(np.exp(-mean_over(np.log(wide(probabilities)), (0,))))
