"""Activations and other functions of one tensor that take arguments, or are too long for a table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import flattened
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.math.erf import erfc
from recaffe.operators.math.unary import Negative, Pointwise, sigmoid
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, DType, Spec, as_matrix, require, wide
from recaffe.operators.tensor.shapes import StopGradient


@operator("x -> y", gradient="y dy -> dx")
class Clip(Pointwise):
    """Keep x between `min` and `max`, which by default are the furthest finite numbers."""

    min: float | None = None
    max: float | None = None

    def bounds(self, dtype: DType) -> tuple[float, float]:
        largest = float(np.finfo(dtype).max)
        return -largest if self.min is None else self.min, largest if self.max is None else self.max

    def function(self, x: Array) -> Any:
        return np.clip(x, *self.bounds(x.dtype))

    def slope(self, y: Array) -> Any:
        low, high = self.bounds(y.dtype)
        return (low < y) & (y < high)


@operator("x -> y", gradient="y dy -> dx")
class ReluN(Pointwise):
    """Keep x between 0 and `n`."""

    n: float = 6.0

    def __post_init__(self) -> None:
        require(self.n > 0, f"n must be positive, got {self.n}")

    def function(self, x: Array) -> Any:
        return np.clip(x, 0, self.n)

    def slope(self, y: Array) -> Any:
        return (y > 0) & (y < self.n)


@operator("x -> y", gradient="y dy -> dx")
class ThresholdedRelu(Pointwise):
    """x where it is above `alpha`, and 0 elsewhere."""

    alpha: float = 1.0

    def function(self, x: Array) -> Any:
        return np.where(x <= self.alpha, 0, x)

    def slope(self, y: Array) -> Any:
        return y != 0


@operator("x -> y", gradient="y dy -> dx")
class HardSigmoid(Pointwise):
    """alpha * x + beta, kept between 0 and 1."""

    alpha: float = 0.2
    beta: float = 0.5

    def function(self, x: Array) -> Any:
        return np.clip(self.alpha * x + self.beta, 0, 1)

    def slope(self, y: Array) -> Any:
        return np.where((y > 0) & (y < 1), self.alpha, 0.0)


@operator("x -> y", gradient="y dy -> dx")
class Elu(Pointwise):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    def function(self, x: Array) -> Any:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def slope(self, y: Array) -> Any:
        return np.where(y > 0, 1, y + self.alpha)

    def curve(self, y: Array) -> Any:
        return y <= 0


@operator("x -> y", gradient="y dy -> dx")
class Selu(Elu):
    """Elu times `scale`. The defaults keep a mean of 0 and a variance of 1."""

    alpha: float = 1.6732632423543772
    scale: float = 1.0507009873554805

    def function(self, x: Array) -> Any:
        return self.scale * super().function(x)

    def slope(self, y: Array) -> Any:
        return np.where(y > 0, self.scale, y + self.scale * self.alpha)


@operator("x -> y", gradient="x dy -> dx")
class Logit(Pointwise):
    """log(x / (1 - x)), with x kept at least `eps` from 0 and 1."""

    eps: float = 1e-6

    def __post_init__(self) -> None:
        require(0 <= self.eps < 0.5, f"eps must be in [0, 0.5), got {self.eps}")

    def function(self, x: Array) -> Any:
        x = np.clip(x, self.eps, 1 - self.eps)
        return np.log(x / (1 - x))

    def slope(self, x: Array) -> Any:
        return np.where((x < self.eps) | (x > 1 - self.eps), 0, 1 / (x * (1 - x)))

    def curve(self, x: Array) -> Any:
        return (2 * x - 1) * self.slope(x) ** 2


class Gated(Pointwise):
    """x times a gate that goes from 0 to 1."""

    def gate(self, x: Array) -> Any:
        raise NotImplementedError

    def gate_derivatives(self, x: Array, gate: Array) -> tuple[Any, Any]:
        """The first and the second."""
        raise NotImplementedError

    def function(self, x: Array) -> Any:
        return x * self.gate(x)

    def slope(self, x: Array) -> Any:
        gate = self.gate(x)
        return gate + x * self.gate_derivatives(x, gate)[0]

    def curve(self, x: Array) -> Any:
        first, second = self.gate_derivatives(x, self.gate(x))
        return 2 * first + x * second


@operator("x -> y", gradient="x y dy -> dx")
class Swish(Gated):
    """x * sigmoid(x)."""

    def gate(self, x: Array) -> Any:
        return sigmoid(x)

    def gate_derivatives(self, x: Array, gate: Array) -> tuple[Any, Any]:
        first = gate * (1 - gate)
        return first, first * (1 - 2 * gate)


@operator("x -> y", gradient="x y dy -> dx")
class Mish(Gated):
    """x * tanh(log(1 + exp(x)))."""

    def gate(self, x: Array) -> Any:
        return np.tanh(np.logaddexp(x, 0))

    def gate_derivatives(self, x: Array, gate: Array) -> tuple[Any, Any]:
        inner = sigmoid(x)
        first = (1 - gate * gate) * inner
        return first, first * (1 - inner - 2 * gate * inner)


@operator("x -> y", gradient="dy x -> dx")
class Gelu(Gated):
    """x times the normal distribution's share below x. `fast_gelu` takes the usual tanh approximation."""

    fast_gelu: bool = False

    def gate(self, x: Array) -> Any:
        if self.fast_gelu:
            return sigmoid(_LINEAR * x + _CUBIC * x**3)
        return erfc(x * -math.sqrt(0.5)) * 0.5

    def gate_derivatives(self, x: Array, gate: Array) -> tuple[Any, Any]:
        if self.fast_gelu:
            outer, inner = gate * (1 - gate), _LINEAR + 3 * _CUBIC * x * x
            return outer * inner, outer * ((1 - 2 * gate) * inner * inner + 6 * _CUBIC * x)
        density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return density, -x * density


# The approximation's polynomial, doubled because (1 + tanh(u)) / 2 is sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@operator("x -> y")
class NegateGradient(StopGradient):
    """x, with the gradient that flows back to it negated."""

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(Negative(), g.dy)]


@operator("x w b -> y", gradient="dy x w -> dx dw db")
class ElementwiseLinear(Operator):
    """x * w + b, where w and b have a value for each position in the axes from `axis` on."""

    elementwise = True

    axis: int = 1

    def infer(self, x: Spec, w: Spec, b: Spec) -> Spec:
        columns = as_matrix(x.shape, self.axis)[1]
        fits = w.shape == b.shape == (columns,)
        require(fits, f"w and b should have shape {(columns,)}, got {w.shape} and {b.shape}")
        return x.like()

    def reference(self, x: Array, w: Array, b: Array) -> Any:
        return flattened(x, self.axis) * w + b

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"b": given["w"].like()}

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, Array, Array]:
        x, dy = flattened(x, self.axis), flattened(dy, self.axis)
        return dy * w, wide(dy * x).sum(0), wide(dy).sum(0)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        dx, dw, _ = self.backward(v["x"], v["w"], given["dy"])
        dy = self.reference(given["x"], v["w"], v["b"]) + self.reference(v["x"], given["w"], np.zeros(1))
        return {"x": dx, "w": dw, "dy": dy}
