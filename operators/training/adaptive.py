"""Rarer optimizers: Adadelta, FTRL, STORM and WNGrad, each for a whole parameter and for some of its rows."""

import math

import numpy as np

from recaffe.operators.arrays import soft_threshold
from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value, require_size, row_count
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape, wide
from recaffe.operators.training.schedules import iteration
from recaffe.operators.training.sparse_updates import SparseUpdate, rounds
from recaffe.operators.training.updates import Update


class WithAdadelta(Operator):
    epsilon: float = 1e-5
    decay: float = 0.95

    def __post_init__(self) -> None:
        require(self.epsilon >= 0, f"epsilon cannot be negative, got {self.epsilon}")
        require(0 < self.decay < 1, f"decay must lie between 0 and 1, got {self.decay}")

    def step(self, param: Array, squares: Array, moves: Array, grad: Array, lr: Array) -> tuple[Array, ...]:
        squares = self.decay * squares + (1 - self.decay) * grad * grad
        move = grad * np.sqrt(moves + self.epsilon) / np.sqrt(squares + self.epsilon)
        return param + lr.reshape(()) * move, squares, self.decay * moves + (1 - self.decay) * move * move


@operator("param squares moves grad lr:float -> new_param new_squares new_moves")
class Adadelta(WithAdadelta, Update):
    """Add lr * grad * sqrt(moves / squares), from running means of the squared moves and gradients."""

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return self.step(*inputs)


@operator("param squares moves indices:int grad lr:float -> new_param new_squares new_moves")
class SparseAdadelta(WithAdadelta, SparseUpdate):
    """Adadelta for the rows that `indices` names."""

    tables = (0, 1, 2)

    def update(
        self, param: Array, squares: Array, moves: Array, indices: Array, grad: Array, lr: Array
    ) -> None:
        for rows, places in rounds(param, indices):
            found = self.step(param[rows], squares[rows], moves[rows], grad[places], lr)
            param[rows], squares[rows], moves[rows] = found


@operator("param first second grad lr:float count:int -> new_param new_first new_second")
class DecayAdagrad(Update):
    """Adagrad on a running mean of the gradient, with weight decay added after the scaling."""

    beta1: float = 0.9
    beta2: float = 0.999  # which its optimizer passes, and nothing reads
    epsilon: float = 1e-5
    weight_decay: float = 0.0
    bias_correction_first: bool = True

    def reference(
        self, param: Array, first: Array, second: Array, grad: Array, lr: Array, count: Array
    ) -> tuple[Array, ...]:
        first, second = self.beta1 * first + (1 - self.beta1) * grad, second + grad * grad
        warmth = 1 - float(np.power(self.beta1, iteration(count) + 1)) if self.bias_correction_first else 1
        direction = first / warmth / (np.sqrt(second) + self.epsilon) + self.weight_decay * param
        return param + lr.reshape(()) * direction, first, second


class WithFtrl(Operator):
    """`state` has a pair for each weight: the sum of its squared gradients, and the linear term z."""

    alpha: float = 0.005
    beta: float = 1.0
    lambda1: float = 0.001
    lambda2: float = 0.001

    def step(self, param: Array, state: Array, grad: Array, alpha: Array | None) -> tuple[Array, Array]:
        rate, pairs = self.alpha if alpha is None else alpha.reshape(()), state.reshape(*param.shape, 2)
        squares = pairs[..., 0] + grad * grad
        z = pairs[..., 1] + grad - param * (np.sqrt(squares) - np.sqrt(pairs[..., 0])) / rate
        pull = self.shrunk(z)
        weights = np.where(pull == 0, 0, -pull / ((self.beta + np.sqrt(squares)) / rate + self.lambda2))
        return weights, np.stack([squares, z], -1).reshape(state.shape)

    def shrunk(self, z: Array) -> Array:
        """What the L1 penalty leaves of z."""
        return soft_threshold(z, self.lambda1)


@operator("param state grad alpha:float? -> new_param new_state")
class Ftrl(WithFtrl):
    """Follow the regularized leader, with the L1 and L2 penalties `lambda1` and `lambda2`.

    `state` has a pair of values for each weight. The input `alpha` overrides the argument.
    """

    def infer(self, param: Spec, state: Spec, grad: Spec, alpha: Spec | None = None) -> tuple[Spec, Spec]:
        require_shape("grad", grad, param.shape)
        require_size(2 * param.size, state=state)
        require_one_value(alpha=alpha)
        return param.like(), state.like()

    def reference(
        self, param: Array, state: Array, grad: Array, alpha: Array | None = None
    ) -> tuple[Array, Array]:
        return self.step(param, state, grad, alpha)


@operator("param state grad alpha:float? -> new_param new_state")
class GFtrl(Ftrl):
    """Ftrl with a group lasso: the weights that differ only along the first axis go to 0 together."""

    def infer(self, param: Spec, state: Spec, grad: Spec, alpha: Spec | None = None) -> tuple[Spec, Spec]:
        row_count("param", param)
        return super().infer(param, state, grad, alpha)

    def shrunk(self, z: Array) -> Array:
        norms, limit = np.linalg.norm(wide(z), axis=0), self.lambda1 * math.sqrt(len(z))
        return np.where(norms <= limit, 0, z * (1 - limit / norms))


@operator("param state indices:int grad alpha:float? -> new_param new_state")
class SparseFtrl(WithFtrl, SparseUpdate):
    """Ftrl for the rows that `indices` names."""

    tables, single = (0, 1), ("alpha",)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        param, state, *others = inputs
        super().infer(param, param, *others)
        fits = state.shape[:1] == param.shape[:1] and state.size == 2 * param.size
        require(fits, f"state should have shape {(*param.shape, 2)}, got {state.shape}")
        return param.like(), state.like()

    def update(
        self, param: Array, state: Array, indices: Array, grad: Array, alpha: Array | None = None
    ) -> None:
        for rows, places in rounds(param, indices):
            param[rows], state[rows] = self.step(param[rows], state[rows], grad[places], alpha)


class WithStorm(Operator):
    momentum: float = 10.0
    beta: float = 0.1

    def step(self, param: Array, moment: Array, total: Array, grad: Array, lr: Array) -> tuple[Array, Array]:
        rate = lr.reshape(()) * (self.beta + total.reshape(())) ** (-1 / 3)
        moment = grad + (1 - self.momentum * rate * rate) * (moment - grad)
        return param + rate * moment, moment


@operator("param moment total grad lr:float -> new_param new_moment new_total")
class Storm(WithStorm):
    """Momentum whose rate is lr / cbrt(beta + total), where `total` sums all the squared gradients."""

    def infer(self, param: Spec, moment: Spec, total: Spec, grad: Spec, lr: Spec) -> tuple[Spec, ...]:
        require_shape("moment", moment, param.shape)
        require_shape("grad", grad, param.shape)
        require_one_value(total=total, lr=lr)
        return param.like(), param.like(), total.like()

    def reference(
        self, param: Array, moment: Array, total: Array, grad: Array, lr: Array
    ) -> tuple[Array, ...]:
        total = total + _sum_of_squares(grad)
        return *self.step(param, moment, total, grad, lr), total


@operator("param moment total grad indices:int lr:float -> new_param new_moment new_total")
class SparseStorm(WithStorm, SparseUpdate):
    """Storm for the rows that `indices` names."""

    tables, single = (0, 1, 2), ("total", "lr")

    def update(
        self, param: Array, moment: Array, total: Array, grad: Array, indices: Array, lr: Array
    ) -> None:
        new_total = total + _sum_of_squares(grad)
        for rows, places in rounds(param, indices):
            param[rows], moment[rows] = self.step(param[rows], moment[rows], new_total, grad[places], lr)
        total[...] = new_total


@operator("param scale grad lr:float -> new_param new_scale effective_lr? update?")
class Wngrad(Operator):
    """Add lr * grad / scale. Then `scale`, which is one value, grows by sum(grad²) / scale."""

    epsilon: float = 1e-5

    def infer(self, param: Spec, scale: Spec, grad: Spec, lr: Spec) -> tuple[Spec, ...]:
        require_shape("grad", grad, param.shape)
        require_one_value(scale=scale, lr=lr)
        return param.like(), scale.like(), scale.like(), param.like()

    def reference(self, param: Array, scale: Array, grad: Array, lr: Array) -> tuple[Array, ...]:
        divisor = scale.reshape(()) + self.epsilon
        rate = lr.reshape(()) / divisor
        return param + rate * grad, scale + _sum_of_squares(grad) / divisor, rate, rate * grad


@operator("param scale indices:int grad lr:float -> new_param new_scale")
class SparseWngrad(SparseUpdate):
    """Wngrad for the rows that `indices` names."""

    tables, single = (0, 1), ("scale", "lr")
    epsilon: float = 1e-5

    def update(self, param: Array, scale: Array, indices: Array, grad: Array, lr: Array) -> None:
        divisor = scale.reshape(()) + self.epsilon
        for rows, places in rounds(param, indices):
            param[rows] += lr.reshape(()) / divisor * grad[places]
        scale += _sum_of_squares(grad) / scale  # Caffe2 leaves epsilon out here


def _sum_of_squares(x: Array) -> Array:
    return np.asarray(np.square(wide(x)).sum(), x.dtype)
