"""Functions of one tensor, element by element."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.layout import Ordered, other_than_channels
from recaffe.operators.math.binary import Binary, Div, Mul
from recaffe.operators.math.erf import erf, erf_slope
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import BOOL, FLOAT64, Array, Spec, require

Function = Callable[[Array], Array]


class Unary(Operator):
    """An operator that keeps the shape and type of its input."""

    elementwise = True
    per_sample = True
    keeps_type = True
    foldable = True

    def infer(self, x: Spec) -> Spec:
        return x.like()


class Pointwise(Unary):
    """y = function(x). `slope` is dy/dx and `curve` its derivative, both in terms of the `saved` tensor."""

    @property
    def saved(self) -> str:
        """The gradient operator is given x, or else y."""
        return "x" if "x" in self.gradient_ports().split() else "y"

    def function(self, x: Array, /) -> Any:
        raise NotImplementedError

    def slope(self, saved: Array, /) -> Any:
        raise NotImplementedError

    def curve(self, saved: Array, /) -> Any:
        return 0

    def reference(self, x: Array) -> Any:
        return self.function(x)

    def backward(self, dy: Array, x: Array, y: Array | None = None) -> Any:
        slope = self.slope(x if y is None or self.saved == "x" else y)
        return np.where(slope, dy, 0) if slope.dtype == BOOL else dy * slope

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        saved = given[self.saved]
        return {"dy": v["x"] * self.slope(saved), self.saved: v["x"] * given["dy"] * self.curve(saved)}


def _row(
    name: str, doc: str, function: Function, ports: str = "", *derivatives: Function, types: str = "float"
) -> type[Pointwise]:
    """`ports` are the inputs of the gradient operator, if it has one. Then come the slope and any curve."""
    members = dict(zip(("slope", "curve"), derivatives))
    row = table_row(name, Pointwise, doc, function=function, types=types, **members)
    return operator("x -> y", gradient=ports and f"{ports} -> dx")(row)  # type: ignore[no-any-return]


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


# fmt: off
Relu = _row("Relu", "max(x, 0).", lambda x: np.maximum(x, 0), "y dy", lambda y: y > 0)
Sigmoid = _row("Sigmoid", "1 / (1 + exp(-x)).", sigmoid, "y dy", lambda y: y * (1 - y), lambda y: 1 - 2 * y)
Tanh = _row("Tanh", "The hyperbolic tangent.", np.tanh, "y dy", lambda y: 1 - y * y, lambda y: -2 * y)
Abs = _row("Abs", "The absolute value.", np.abs, "x dy", np.sign)
Reciprocal = _row("Reciprocal", "1 / x.", lambda x: 1 / x, "y dy", lambda y: -y * y, lambda y: -2 * y)
Rsqrt = _row("Rsqrt", "1 / sqrt(x).", lambda x: 1 / np.sqrt(x),
    "dy y", lambda y: -(y**3) / 2, lambda y: -1.5 * y * y)
_row("Softplus", "log(1 + exp(x)).", lambda x: np.logaddexp(x, 0),
    "y dy", lambda y: -np.expm1(-y), lambda y: np.exp(-y))
_row("Softsign", "x / (1 + |x|).", lambda x: x / (1 + abs(x)),
    "x dy", lambda x: (1 + abs(x)) ** -2, lambda x: -2 * np.sign(x) / (1 + abs(x)) ** 3)
_row("Erf", "The error function.", erf, "x dy", erf_slope, lambda x: -2 * x * erf_slope(x))
_row("Log1p", "log(1 + x).", np.log1p, "x dy", lambda x: 1 / (1 + x), lambda x: -((1 + x) ** -2))
_row("Cbrt", "The cube root.", np.cbrt, "dy y", lambda y: y**-2 / 3, lambda y: -2 * y**-3 / 3)
_row("Cube", "x cubed.", lambda x: x * x * x, "dy x", lambda x: 3 * x * x, lambda x: 6 * x, types="number")
_row("Sin", "The sine.", np.sin, "x dy", np.cos, lambda x: -np.sin(x))
_row("Cos", "The cosine.", np.cos, "x dy", lambda x: -np.sin(x), lambda x: -np.cos(x))
_row("Tan", "The tangent.", np.tan,
    "x dy", lambda x: np.cos(x) ** -2, lambda x: 2 * np.tan(x) / np.cos(x) ** 2)
_row("Asin", "The inverse sine.", np.arcsin,
    "x dy", lambda x: (1 - x * x) ** -0.5, lambda x: x * (1 - x * x) ** -1.5)
_row("Acos", "The inverse cosine.", np.arccos,
    "x dy", lambda x: -((1 - x * x) ** -0.5), lambda x: -x * (1 - x * x) ** -1.5)
_row("Atan", "The inverse tangent.", np.arctan,
    "x dy", lambda x: 1 / (1 + x * x), lambda x: -2 * x / (1 + x * x) ** 2)
_row("Sinh", "The hyperbolic sine.", np.sinh, "dy x", np.cosh, np.sinh)
_row("Cosh", "The hyperbolic cosine.", np.cosh, "dy x", np.sinh, np.cosh)
_row("Floor", "Round down.", np.floor)
_row("Ceil", "Round up.", np.ceil)
_row("Sign", "-1, 0 or 1.", np.sign, types="number")
_row("Not", "Logical negation.", np.logical_not, types="bool")
# fmt: on


class Composed(Unary):
    """A row of the table below. Caffe2 spells these gradients out in other operators."""

    function: ClassVar[Function]
    rule: ClassVar[Callable[[Backward, Handle, Handle], Handle]]

    def reference(self, x: Array) -> Array:
        return type(self).function(x)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [type(self).rule(g, g.inputs[0], g.outputs[0])]


def _composed(
    name: str,
    doc: str,
    function: Function,
    rule: Callable[[Backward, Handle, Handle], Handle],
    types: str = "float",
) -> type[Composed]:
    row = table_row(name, Composed, doc, function=function, rule=rule, types=types)
    return operator("x -> y")(row)  # type: ignore[no-any-return]


Exp = _composed("Exp", "e to the power x.", np.exp, lambda g, x, y: g(Mul(), y, g.dy))
Log = _composed("Log", "The natural logarithm.", np.log, lambda g, x, y: g(Div(), g.dy, x))
Sqr = _composed("Sqr", "x squared.", np.square, lambda g, x, y: g(Mul(), g(Scale(scale=2), g.dy), x))
Sqrt = _composed("Sqrt", "The square root.", np.sqrt, lambda g, x, y: g(Div(), g(Scale(scale=0.5), g.dy), y))
Negative: type[Composed] = _composed(
    "Negative", "-x.", np.negative, lambda g, x, y: g(Negative(), g.dy), "number"
)


@operator("x -> y", gradient="y dy -> dx")
class LeakyRelu(Unary):
    """x where it is positive, and alpha times x elsewhere."""

    alpha: float = 0.01

    def reference(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * x)

    def backward(self, y: Array, dy: Array) -> Array:
        return np.where(y > 0, dy, self.alpha * dy)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": self.backward(given["y"], v["x"])}


@operator("x slope -> y", gradient="y dy x slope -> dx dslope")
class PRelu(Ordered):
    """LeakyRelu with a learned slope: one for each channel, or one for all."""

    elementwise = True
    per_sample = True

    def infer(self, x: Spec, slope: Spec) -> Spec:
        if slope.size != 1:
            self.require_per_channel(x, slope=slope)
        return x.like()

    def reference(self, x: Array, slope: Array) -> Array:
        return np.where(x > 0, x, x * self._spread(slope, x.ndim))

    def backward(self, x: Array, slope: Array, dy: Array) -> tuple[Array, Array]:
        terms = np.where(x > 0, 0, x * dy)
        total = (
            terms.sum(dtype=FLOAT64)
            if slope.size == 1
            else self.to_nchw(terms).sum(other_than_channels(x), FLOAT64)
        )
        return np.where(x > 0, dy, dy * self._spread(slope, x.ndim)), total

    def _spread(self, slope: Array, ndim: int) -> Array:
        return slope.reshape(() if slope.size == 1 else self.channel_shape(slope.size, ndim))


@operator("x -> y")
class Scale(Unary):
    """x * scale + bias, or (x + bias) * scale if `bias_after_scale` is 0."""

    scale: float = 1.0
    bias: float = 0.0
    bias_after_scale: bool = True

    @property
    def shift(self) -> float:
        """What is added after scaling."""
        return self.bias if self.bias_after_scale else self.bias * self.scale

    def reference(self, x: Array) -> Array:
        if not self.bias:
            return x * self.scale
        return x * self.scale + self.bias if self.bias_after_scale else (x + self.bias) * self.scale

    def is_identity(self, *inputs: Spec | None) -> bool:
        return self.scale == 1 and self.bias == 0

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(Scale(scale=self.scale), g.dy)]


@operator("a b? -> y", gradient="dy a b -> da db")
class Pow(Binary):
    """a to the power b, or to the power `exponent`."""

    types = "float"

    exponent: float | None = None

    def infer(self, a: Spec, b: Spec | None = None) -> Spec:
        require(
            (b is None) != (self.exponent is None), "needs either an `exponent` argument or a second input"
        )
        return a.like() if b is None else super().infer(a, b)

    def reference(self, a: Array, b: Array | None = None) -> Any:
        return a ** (self.exponent or 0.0) if b is None else super().reference(a, b)

    def apply(self, a: Array, b: Array) -> Any:
        return a**b

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return b * a ** (b - 1), a**b * np.log(a)

    def curves(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        return b * (b - 1) * a ** (b - 2), a ** (b - 1) * (1 + b * np.log(a)), a**b * np.log(a) ** 2

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        if self.exponent is None:
            return super().gradient(g)
        if not self.exponent:
            return [g(Scale(scale=0), g.dy)]
        slope = g(Pow(exponent=self.exponent - 1), g.inputs[0])
        return [g(Scale(scale=self.exponent), g(Mul(), slope, g.dy))]
