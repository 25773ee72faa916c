"""The steps that optimizers take."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape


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
