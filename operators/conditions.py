"""Operators that make a condition, or choose by one, without running a sub-net."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape


@operator("x -> y")
class IsEmpty(Operator):
    """Whether x has no elements, as one bool."""

    types = "any"

    def infer(self, x: Spec) -> Spec:
        return Spec.of(np.array(x.size == 0))

    def reference(self, x: Array) -> Array:
        return np.array(x.size == 0)


@operator("condition:bool if_true if_false -> y")
class Conditional(Operator):
    """Take each row from `if_true` or from `if_false`, as that row's condition says."""

    types = "any"

    def infer(self, condition: Spec, if_true: Spec, if_false: Spec) -> Spec:
        require(if_true.ndim >= 1, "if_true needs an axis of rows, got a scalar")
        require_shape("if_false", if_false, if_true.shape)
        require_shape("condition", condition, if_true.shape[:1])
        return if_true.like()

    def reference(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition.reshape(len(condition), *[1] * (if_true.ndim - 1)), if_true, if_false)
