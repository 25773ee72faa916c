"""Dropout."""

from collections.abc import Sequence

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import BOOL, Array, Spec, require
from recaffe.operators.tensor.fills import Generator, unit_uniform


@operator("x -> y mask?", gradient="dy mask:bool? -> dx", gradient_name="DropoutGrad")
class Dropout(Operator):
    """Zero a share `ratio` of the values and scale up the rest.

    With `is_test`, y is x and mask is unwritten.
    """

    keeps_type = True
    elementwise = True  # which gives its gradient a kernel

    ratio: float = 0.5
    is_test: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.ratio < 1, f"ratio must be in [0, 1), got {self.ratio}")

    @property
    def random(self) -> bool:
        return not self.is_test

    def written(self, outputs: int) -> int:
        return 1 if self.is_test else outputs

    def is_identity(self, *inputs: Spec | None) -> bool:
        return self.is_test

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        return x.like(), Spec(x.shape, BOOL)

    def reference(self, x: Array, rng: Generator | None = None) -> tuple[Array, ...]:
        if rng is None:
            return (x,)
        mask = unit_uniform(rng, x.shape) >= self.ratio
        return self.backward(x, mask), mask

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(self.is_test or len(g.outputs) == 2, "its gradient needs the mask as a second output")
        return [g.dy] if self.is_test else super().gradient(g)

    def backward(self, dy: Array, mask: Array | None = None) -> Array:
        require(self.is_test or mask is not None, "needs the mask")
        return dy if self.is_test else dy * mask / dy.dtype.type(1 - self.ratio)
