"""Dividing vectors by their own size, without centring them first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import flattened, mean_over
from recaffe.operators.base import Operator
from recaffe.operators.checks import require_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, as_matrix, canonical_axis, require, wide

LEAST_LENGTH = 1e-12


class ByNorm(Operator):
    """Divides each vector along `axis` by its norm."""

    elementwise = True

    axis: int = -1

    def norms(self, x: Array) -> Array:
        raise NotImplementedError

    def slopes(self, y: Array) -> Array:
        """The derivative of the norm in x, from the result."""
        raise NotImplementedError

    def infer(self, x: Spec) -> Spec:
        canonical_axis(self.axis, x.ndim)
        return x.like()

    def reference(self, x: Array) -> Any:
        return x / self.norms(wide(x))

    def backward(self, x: Array, dy: Array) -> Any:
        norms = self.norms(wide(x))
        y = x / norms
        return (dy - self.slopes(y) * (y * dy).sum(self.axis, keepdims=True)) / norms


@operator("x -> y", gradient="x dy -> dx")
class Normalize(ByNorm):
    """Divide each vector along `axis` by its length, which counts as at least 1e-12."""

    def norms(self, x: Array) -> Any:
        return np.maximum(np.sqrt((x * x).sum(self.axis, keepdims=True)), LEAST_LENGTH)

    def slopes(self, y: Array) -> Array:
        return y


@operator("x -> y", gradient="x dy -> dx")
class NormalizeL1(ByNorm):
    """Divide each vector along `axis` by the sum of its absolute values. One of zeros stays as it is."""

    def norms(self, x: Array) -> Array:
        totals = np.abs(x).sum(self.axis, keepdims=True)
        return np.where(totals == 0, 1.0, totals)

    def slopes(self, y: Array) -> Any:
        return np.sign(y)


@operator("x scale bias -> y rrms?", gradient="dy x scale rrms -> dx dscale dbias")
class RMSNorm(Operator):
    """Multiply by rrms, which is 1 / sqrt(eps + the mean square from `axis` on), then scale and shift."""

    elementwise = True

    axis: int = 1
    eps: float = 0.0

    def __post_init__(self) -> None:
        require(self.eps >= 0, f"eps cannot be negative, got {self.eps}")

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> tuple[Spec, Spec]:
        width = as_matrix(x.shape, canonical_axis(self.axis, x.ndim))[1]
        require_size(width, scale=scale, bias=bias)
        return x.like(), x.like(x.shape[: self.axis])

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 4 * outputs[0].size

    def reference(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
        unit, rrms = self._rescaled(x)
        return unit * scale.ravel() + bias.ravel(), rrms

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"bias": given["scale"].like()}

    def backward(self, x: Array, scale: Array, dy: Array) -> tuple[Array, ...]:
        unit, rrms = self._rescaled(x)
        dy = wide(dy).reshape(unit.shape)
        dunit = dy * scale.ravel()
        return rrms * (dunit - unit * mean_over(dunit * unit, (1,))), (dy * unit).sum(0), dy.sum(0)

    def _rescaled(self, x: Array) -> tuple[Array, Array]:
        rows = flattened(wide(x), self.axis)
        rrms = 1 / np.sqrt(mean_over(rows * rows, (1,)) + self.eps)
        return rows * rrms, rrms
