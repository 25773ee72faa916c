"""What the normalizations share: taking out the mean and variance, in NumPy and as decomposition rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import mean_over
from recaffe.operators.base import Emitter, Handle
from recaffe.operators.math.binary import Add, Sub
from recaffe.operators.math.unary import Pow, Scale, Sqr
from recaffe.operators.registry import operator_type
from recaffe.operators.spec import Array, Shape, require
from recaffe.operators.tensor.shapes import Reshape, StopGradient


def require_epsilon(epsilon: float) -> None:
    require(epsilon >= 0, f"epsilon cannot be negative, got {epsilon}")


def standardize(x: Array, axes: Shape, epsilon: float) -> tuple[Array, Array, Array]:
    """x with zero mean and unit variance over `axes`, its mean, and 1 / sqrt(variance + epsilon)."""
    mean = mean_over(x, axes)
    centred = x - mean
    rstd = 1 / np.sqrt(mean_over(centred * centred, axes) + epsilon)
    return centred * rstd, mean, rstd


def standardize_backward(unit: Array, rstd: Array, dunit: Array, axes: Shape) -> Any:
    """The gradient of `standardize`'s first result, `unit`, carried back to x."""
    return rstd * (dunit - mean_over(dunit, axes) - unit * mean_over(dunit * unit, axes))


# The rules use only operators that Caffe2 has, and need neither the rank nor the type of their inputs.


def reduce_back(g: Emitter, kind: str, x: Handle, axes: int = 1) -> Handle:
    return g(operator_type(f"ReduceBack{kind}").from_arguments({"num_reduce_dim": axes}), x)


def plus_epsilon(g: Emitter, x: Handle, epsilon: float) -> Handle:
    ones = g(Pow(exponent=0.0), g(StopGradient(), x))  # unlike a fill, this follows x's type
    return g(Add(), x, g(Scale(scale=epsilon), ones))


def moments_rule(g: Emitter, x: Handle, epsilon: float, axes: int = 1) -> tuple[Handle, Handle, Handle]:
    """x less its mean over the last `axes` axes, that mean, and the variance plus epsilon."""
    mean = reduce_back(g, "Mean", x, axes)
    centred = g(Sub(broadcast=True, axis=0), x, mean)
    return centred, mean, plus_epsilon(g, reduce_back(g, "Mean", g(Sqr(), centred), axes), epsilon)


def reshaped(g: Emitter, x: Handle, shape: Shape | Handle) -> Sequence[Handle]:
    """x in a shape that is given as a tuple or as a tensor, and its old shape."""
    if isinstance(shape, tuple):
        return g.emit(Reshape(shape=shape), x, outputs=2)
    return g.emit(Reshape(), x, shape, outputs=2)
