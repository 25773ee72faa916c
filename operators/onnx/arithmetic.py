"""The arithmetic that ONNX has and Caffe2 lacks."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value
from recaffe.operators.math.binary import Broadcasting
from recaffe.operators.math.unary import Pointwise
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import Array, Spec, canonical_axis, require, specs_of

FUNCTIONS = {
    "Round": ("The nearest whole number, with halves to even.", np.rint),
    "Expm1": ("exp(x) - 1.", np.expm1),
    "Asinh": ("The inverse hyperbolic sine.", np.arcsinh),
    "Acosh": ("The inverse hyperbolic cosine.", np.arccosh),
    "Atanh": ("The inverse hyperbolic tangent.", np.arctanh),
}
for _name, (_doc, _function) in FUNCTIONS.items():
    operator("x -> y")(table_row(f"Onnx{_name}", Pointwise, _doc, function=_function))


@operator("a b -> y")
class OnnxBitShift(Broadcasting):
    """a, with its bits moved b places."""

    types = "int"

    direction: Literal["LEFT", "RIGHT"] = "LEFT"

    def apply(self, a: Array, b: Array) -> Any:
        return a << b if self.direction == "LEFT" else a >> b


@operator("x axis:int -> y")
class OnnxCumulative(Operator):
    """Running sums or products along an axis. With `exclusive`, each leaves its own value out.

    They have x's own precision, as in other runtimes, since a long sum may be the phase of a wave.
    """

    types = "number"
    foldable = True

    reducer: Literal["Sum", "Prod"] = "Sum"
    exclusive: bool = False
    reverse: bool = False

    def along(self, ndim: int, axis: Spec) -> int:
        require_one_value(axis=axis)
        return canonical_axis(int(axis.values()[0]), ndim)

    def infer(self, x: Spec, axis: Spec) -> Spec:
        self.along(x.ndim, axis)
        return x.like()

    def reference(self, x: Array, axis: Array) -> Array:
        ufunc, step = np.add if self.reducer == "Sum" else np.multiply, -1 if self.reverse else 1
        y = ufunc.accumulate(np.moveaxis(x, axis.item(), 0)[::step], dtype=x.dtype)
        if self.exclusive:
            y = np.concatenate([np.full_like(y[:1], ufunc.identity), y[:-1]])
        return np.moveaxis(y[::step], 0, axis.item())


@operator("x axis:int length:int? -> y")
class OnnxDFT(Operator):
    """The discrete Fourier transform along an axis, which is first cut or padded to `length`.

    The last axis has the real part and any imaginary one. With `onesided`, the signal is real, and the
    spectrum only its first half.
    """

    inverse: bool = False
    onesided: bool = False

    def geometry(self, x: Spec, axis: Spec, length: Spec | None = None) -> tuple[int, int]:
        """The axis, and the length of the signal."""
        require_one_value(axis=axis, length=length)
        at = canonical_axis(int(axis.values()[0]), x.ndim)
        require(at < x.ndim - 1, "the last axis holds the parts of a number, and cannot be transformed")
        parts = (1, 2) if not self.onesided else (2,) if self.inverse else (1,)
        require(x.shape[-1] in parts, f"the last axis should have a size in {parts}, got shape {x.shape}")
        own = 2 * x.shape[at] - 2 if self.onesided and self.inverse else x.shape[at]
        size = length.values()[0] if length else own
        require(size > 0 and x.shape[at], f"cannot transform {x.shape[at]} values to a length of {size}")
        return at, size

    def infer(self, x: Spec, *settings: Spec) -> Spec:
        axis, size = self.geometry(x, *settings)
        size = size // 2 + 1 if self.onesided and not self.inverse else size
        return x.like((*x.shape[:axis], size, *x.shape[axis + 1 : -1], 2 - (self.onesided and self.inverse)))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 16 * outputs[0].size  # it grows only with the logarithm of the length

    def reference(self, x: Array, *settings: Array) -> Array:
        axis, size = self.geometry(*specs_of(x, *settings))
        signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        y = getattr(np.fft, "i" * self.inverse + "r" * self.onesided + "fft")(signal, size, axis)
        return np.stack([y.real, y.imag] if y.dtype.kind == "c" else [y], -1)
