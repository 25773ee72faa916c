"""Converting a tensor to another element type."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.arguments import element_type
from recaffe.operators.base import Backward, Handle
from recaffe.operators.math.unary import Unary
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT16, FLOAT32, Array, DType, Spec, require
from recaffe.proto import TensorProto


class Conversion(Unary):
    """An operator that changes the element type."""

    types = "any"

    @property
    def target(self) -> DType:
        raise NotImplementedError

    def guess_type(self, given: DType | None) -> DType:
        return self.target

    def infer(self, x: Spec) -> Spec:
        require(x.dtype.kind != "O" or self.target.kind == "O", "cannot convert strings to numbers")
        return Spec(x.shape, self.target)

    def reference(self, x: Array) -> Array:
        if self.target.kind == "O" and x.dtype.kind != "O":
            form = b"%f" if x.dtype.kind == "f" else b"%d"
            return np.array([form % value for value in x.ravel().tolist()], object)
        return x


@operator("x -> y")
class Cast(Conversion):
    """Convert to the type `to`: a TensorProto.DataType number or name. The gradient needs `from_type`."""

    to: int | str = TensorProto.FLOAT
    from_type: int | str | None = None

    def __post_init__(self) -> None:
        element_type(self.to)

    @property
    def target(self) -> DType:
        return element_type(self.to)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        require(self.from_type is not None, "its gradient needs a `from_type` argument")
        return [g(Cast(to=self.from_type or 0, from_type=self.to), g.dy)]


@operator("x:float -> y")
class FloatToHalf(Conversion):
    """Convert to float16."""

    @property
    def target(self) -> DType:
        return FLOAT16

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(HalfToFloat(), g.dy)]


@operator("x:float -> y")
class HalfToFloat(Conversion):
    """Convert to float32."""

    @property
    def target(self) -> DType:
        return FLOAT32

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(FloatToHalf(), g.dy)]
