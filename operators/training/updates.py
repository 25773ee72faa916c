"""The steps that optimizers take on whole parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_one_value
from recaffe.operators.registry import operator
from recaffe.operators.signature import Signature, beside_float32, by_name
from recaffe.operators.spec import FLOAT16, FLOAT32, FLOAT64, Array, Spec, require, require_shape, wide
from recaffe.operators.training.schedules import iteration


@operator("pairs:float* -> y")
class WeightedSum(Operator):
    """x0 * w0 + x1 * w1 + ..., from the inputs x0, w0, x1, w1 and so on. Each weight is one value.

    The weights have gradients only with `grad_on_w`.
    """

    elementwise = True

    grad_on_w: bool = False

    def infer(self, *pairs: Spec) -> Spec:
        require(len(pairs) % 2 == 0, "the inputs should be pairs of a tensor and its weight")
        Signature.parse("pairs* ->").check_types([beside_float32(x, pairs[1]) for x in pairs], "float")
        require(all(weight.size == 1 for weight in pairs[1::2]), "each weight should be one value")
        for index, term in enumerate(pairs[::2]):
            require_shape(f"x{index}", term, pairs[0].shape)
        return pairs[0].like()

    def reference(self, *pairs: Array) -> Array:
        return functools.reduce(np.add, (x * w.reshape(()) for x, w in zip(pairs[::2], pairs[1::2])))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        terms = len(g.inputs) // 2
        backward = WeightedSumGradient(grad_on_w=self.grad_on_w)
        grads = g.emitter.emit(backward, g.dy, *g.inputs, outputs=terms * (1 + self.grad_on_w))
        return [grad for pair in zip(grads[:terms], grads[terms:] or [None] * terms) for grad in pair]


@operator("dy pairs* -> grads*")
class WeightedSumGradient(Operator):
    """The gradient of each of WeightedSum's tensors and then, with `grad_on_w`, of each weight."""

    grad_on_w: bool = False

    def infer(self, dy: Spec, *pairs: Spec) -> tuple[Spec, ...]:
        require_shape("dy", dy, WeightedSum().infer(*pairs).shape)
        return tuple(spec.like() for spec in pairs[::2] + pairs[1::2] * self.grad_on_w)

    def reference(self, dy: Array, *pairs: Array) -> tuple[Array, ...]:
        of_weights = [np.sum(wide(x) * dy) for x in pairs[::2] * self.grad_on_w]
        return (*(dy * weight.reshape(()) for weight in pairs[1::2]), *of_weights)


@operator("x norm:float extra:float? -> y")
class ClipTensorByScaling(Operator):
    """x * threshold / norm if `norm` is above the threshold, and else x. `extra` scales the threshold."""

    elementwise = True

    threshold: float = 0.0

    def infer(self, x: Spec, norm: Spec, extra: Spec | None = None) -> Spec:
        require(self.threshold > 0, f"threshold should be positive, got {self.threshold}")
        require_one_value(norm=norm, extra=extra)
        return x.like()

    def reference(self, x: Array, norm: Array, extra: Array | None = None) -> Array:
        limit = self.threshold * (1 if extra is None else extra.reshape(()))
        return np.where(norm.reshape(()) > limit, x * (limit / norm.reshape(())), x)


class Update(Operator):
    """Works element by element. `lr` and `count` are one value each, and all else has one shape."""

    elementwise = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        for name, spec in by_name(self.signature.inputs, inputs).items():
            if name in ("lr", "count"):
                require_one_value(**{name: spec})
            else:
                require_shape(name, spec, inputs[0].shape)
        return (inputs[0].like(),) * len(self.signature.outputs)


class WithMomentum(Operator):
    momentum: float = 0.0
    nesterov: bool = False

    def descend(self, grad: Array, moment: Array, lr: Array) -> tuple[Array, Array]:
        """The step to subtract from the parameter, and the new moment."""
        new = self.momentum * moment + lr.reshape(()) * grad
        return (1 + self.momentum) * new - self.momentum * moment if self.nesterov else new, new


@operator("grad moment lr:float -> step new_moment")
class MomentumSGD(WithMomentum, Update):
    """new_moment = momentum * moment + lr * grad. `step` is that too, or with `nesterov` looks ahead."""

    def reference(self, grad: Array, moment: Array, lr: Array) -> tuple[Array, ...]:
        return self.descend(grad, moment, lr)


# As a side output, `step` is stored only if something reads it.
@operator("grad moment lr:float param -> step? new_moment new_param")
class MomentumSGDUpdate(WithMomentum, Update):
    """MomentumSGD, which also subtracts its step from the parameter."""

    def reference(self, grad: Array, moment: Array, lr: Array, param: Array) -> tuple[Array, ...]:
        step, new = self.descend(grad, moment, lr)
        return step, new, param - step


def adagrad_moment(param: Spec, moment: Spec) -> Spec:
    """The new moment has the parameter's type, as scripts start from NumPy's default zeros."""
    overflows = param.dtype == FLOAT16 and moment.dtype in (FLOAT32, FLOAT64)
    require(not overflows, f"moment is {moment.dtype} but param is float16; convert one so that they match")
    return Spec(moment.shape, param.dtype)


@operator("param moment:number grad lr:float -> new_param new_moment effective_lr? update?")
class Adagrad(Update):
    """Add lr * grad / (sqrt(new_moment) + epsilon), where the moment sums the squared gradients."""

    epsilon: float = 1e-5
    decay: float = 1.0
    weight_decay: float = 0.0

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        param, _, *others = super().infer(*inputs)
        return param, adagrad_moment(param, inputs[1]), *others

    def reference(self, param: Array, moment: Array, grad: Array, lr: Array) -> tuple[Array, ...]:
        grad = grad + self.weight_decay * param
        new = self.decay * moment + grad * grad
        rate = lr.reshape(()) / (np.sqrt(new) + self.epsilon)
        return param + rate * grad, new, rate, rate * grad


class WithAdamMoments(Operator):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-5

    def moments(self, first: Array, second: Array, grad: Array, square: Array) -> tuple[Array, Array]:
        return self.beta1 * first + (1 - self.beta1) * grad, self.beta2 * second + (1 - self.beta2) * square

    def correction(self, t: int) -> float:
        """What allows, at step `t` from 1, for the moments having started at 0."""
        return float(np.sqrt(1 - np.power(self.beta2, t)) / (1 - np.power(self.beta1, t)))

    def direction(self, first: Array, second: Array, t: int) -> Array:
        """The way to go at step `t`."""
        return np.asarray(self.corrected(first, second, self.correction(t)))

    def corrected(self, first: Array, second: Array, correction: Any) -> Any:
        return correction * first / (np.sqrt(second) + self.epsilon)


@operator("param first second grad lr:float count:int -> new_param new_first new_second direction?")
class Adam(WithAdamMoments, Update):
    """Add lr * direction: the running mean of the gradient over the root of that of its square."""

    def reference(
        self, param: Array, first: Array, second: Array, grad: Array, lr: Array, count: Array
    ) -> tuple[Array, ...]:
        return self.step(param, first, second, grad, lr, self.correction(iteration(count) + 1))

    def step(
        self, param: Array, first: Array, second: Array, grad: Array, lr: Array, correction: Any
    ) -> tuple[Any, ...]:
        first, second = self.moments(first, second, grad, grad * grad)
        direction = self.corrected(first, second, correction)
        return param + lr.reshape(()) * direction, first, second, direction


@operator("grad squares moment lr:float -> step new_squares new_moment")
class RmsProp(Update):
    """step = new_moment = momentum * moment + lr * grad / sqrt(new_squares + epsilon).

    `squares` is a running mean of the squared gradient.
    """

    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-5

    def reference(self, grad: Array, squares: Array, moment: Array, lr: Array) -> tuple[Array, ...]:
        squares = squares + (1 - self.decay) * (grad * grad - squares)
        moment = self.momentum * moment + lr.reshape(()) * grad / np.sqrt(squares + self.epsilon)
        return moment, squares, moment * 1  # a copy
