"""Operators that make tensors from their arguments or from random numbers."""

import math
import random
import sys
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.arguments import element_type
from recaffe.operators.base import NoGradient
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    Shape,
    Spec,
    require,
    specs_of,
)

Generator = np.random.RandomState


class Fill(NoGradient):
    """The shape is `shape`; or the input's shape, or with `input_as_shape` its values, then `extra_shape`."""

    foldable = True
    default_type: ClassVar[DType] = FLOAT32

    shape: tuple[int, ...] = ()
    extra_shape: tuple[int, ...] = ()
    input_as_shape: bool = False
    dtype: int | str | None = None

    @property
    def element(self) -> DType:
        return self.default_type if self.dtype is None else element_type(self.dtype)

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        require(all(setting.size == 1 for setting in settings), "inputs after the first must hold one value")
        if like is None:
            require(
                not self.extra_shape and not self.input_as_shape,
                "extra_shape and input_as_shape need an input",
            )
            return Spec(self.shape, self.element)
        require(not self.shape, "takes a `shape` argument or an input, not both")
        is_shape = like.ndim == 1 and like.dtype.kind in "iu"
        require(is_shape or not self.input_as_shape, f"input_as_shape needs a vector of integers, got {like}")
        return Spec(
            (*(like.values() if self.input_as_shape else like.shape), *self.extra_shape), self.element
        )

    def output_shape(self, *inputs: Array | None) -> Shape:
        return self.infer(*specs_of(*inputs)).shape


@operator("like:any? value:any? -> y")
class ConstantFill(Fill):
    """Fill with `value`. Without `dtype`, a float gives float32 and an integer int64.

    With `dtype_from_input` it has the type of a float input, as the seed of a gradient must.
    """

    value: int | float | bytes | None = None
    dtype_from_input: bool = False

    @property
    def element(self) -> DType:
        return INT64 if self.dtype is None and isinstance(self.value, int) else super().element

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        strings = self.element.kind == "O"
        require(self.value is None or isinstance(self.value, bytes) == strings, f"value is no {self.element}")
        require(
            all((s.dtype.kind == "O") == strings for s in settings), f"the value input is no {self.element}"
        )
        spec = super().infer(like, *settings)
        return like.like(spec.shape) if self.dtype_from_input and like and like.dtype.kind == "f" else spec

    def reference(self, like: Array | None = None, value: Array | None = None) -> Array:
        given = self.value if value is None else value.item()
        default = b"" if self.element.kind == "O" else 0
        return np.full(
            self.output_shape(like), np.asarray(given or default).astype(self.element), self.element
        )


@operator("like:any? -> y")
class Float16ConstantFill(ConstantFill):
    """Fill with `value`, as float16."""

    @property
    def element(self) -> DType:
        return FLOAT16


@operator("like:any? -> y")
class DiagonalFill(ConstantFill):
    """Zeros, with `value` on the diagonal. In a tall matrix that starts again below, after a row's gap."""

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        spec = super().infer(like)
        require(spec.dtype.kind != "O", "cannot fill with strings")
        fits = spec.ndim == 2 or (spec.ndim > 2 and len(set(spec.shape)) == 1)
        require(fits, f"the shape must have two axes, or more of one size, got {spec.shape}")
        return spec

    def reference(self, like: Array | None = None, value: Array | None = None) -> Array:
        y = np.zeros(self.output_shape(like), self.element)
        np.fill_diagonal(y, np.asarray(self.value or 0).astype(y.dtype), wrap=True)
        return y


@operator("like:any? -> y")
class GivenTensorFill(Fill):
    """Fill with the listed `values`. `dtype` may also be "uint32" or "uint64", which have no number."""

    values: Array | None = None

    @property
    def element(self) -> DType:
        return np.dtype(str(self.dtype)) if self.dtype in ("uint32", "uint64") else super().element

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        spec, values = super().infer(like), self.reference()
        require(values.size == spec.size, f"has {values.size} values for shape {spec.shape}")
        require(
            not values.size or (values.dtype.kind == "O") == (spec.dtype.kind == "O"),
            f"values are no {spec.dtype}",
        )
        return spec

    def reference(self, like: Array | None = None) -> Array:
        return np.empty(0) if self.values is None else self.values


for _name, _type in {
    "Double": FLOAT64,
    "Int": INT32,
    "Int16": np.dtype("i2"),
    "Int64": INT64,
    "Bool": BOOL,
    "String": np.dtype("O"),
}.items():
    _doc = f"Fill with the listed `values`, as {_name.lower()}s."
    operator("like:any? -> y")(
        table_row(f"GivenTensor{_name}Fill", GivenTensorFill, _doc, default_type=_type)
    )


@operator("like:any? -> y")
class GivenTensorByteStringToUInt8Fill(GivenTensorFill):
    """Fill with the bytes of the one string in `values`."""

    @property
    def element(self) -> DType:
        return np.dtype(np.uint8)

    def reference(self, like: Array | None = None) -> Array:
        strings = super().reference().tolist()
        require(len(strings) == 1 and isinstance(strings[0], bytes), "values must hold one string")
        return np.frombuffer(strings[0], np.uint8)


@operator("first second? step? -> y")
class Range(NoGradient):
    """Like Python's range: the inputs are stop; or start and stop; or start, stop and step."""

    types = "number"
    foldable = True

    def infer(self, *inputs: Spec) -> Spec:
        require(all(spec.size == 1 for spec in inputs), "each input must hold one value")
        start, stop, step = self.bounds([spec.values()[0] for spec in inputs])
        require(step != 0, "step must not be 0")
        if inputs[0].dtype.kind in "iu":
            return inputs[0].like([max(-((start - stop) // step), 0)])
        # Counted in the inputs' precision, so that steps of 0.1 up to 0.3 are three.
        number = np.promote_types(inputs[0].dtype, FLOAT32).type
        with np.errstate(all="ignore"):
            count = np.ceil((number(stop) - number(start)) / number(step))
        require(np.isfinite(count), f"cannot count from {start} to {stop} in steps of {step}")
        return inputs[0].like([max(count, 0)])

    def reference(self, *inputs: Array) -> Array:
        start, _, step = self.bounds([x.item() for x in inputs])
        return np.asarray(start + step * np.arange(self.infer(*map(Spec.of, inputs)).size))

    def bounds(self, given: list[Any]) -> list[Any]:
        return [0, given[0], 1] if len(given) == 1 else [*given, 1][:3]


@operator("like:any? -> y")
class RangeFill(Fill):
    """Fill with 0, 1, 2 and so on."""

    def reference(self, like: Array | None = None) -> Array:
        return np.arange(math.prod(self.output_shape(like)))


class RandomFill(Fill):
    @property
    def random(self) -> bool:
        return True


@operator("like:any? min:number? max:number? -> y")
class UniformFill(RandomFill):
    """Draw from [min, max). Bounds given as inputs with min above max give no rows."""

    min: float = 0.0
    max: float = 1.0

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        spec = super().infer(like, *settings)
        require(len(settings) != 1, "takes both min and max as inputs, or neither")
        require(settings or self.min <= self.max, f"min {self.min} is above max {self.max}")
        if settings and settings[0].values() > settings[1].values():
            return spec.like((0, *spec.shape[1:]))
        return spec

    def reference(self, *inputs: Array, rng: Generator) -> Array:
        low, high = (bound.item() for bound in inputs[1:]) if inputs[1:] else (self.min, self.max)
        return self.draw(rng, self.output_shape(*inputs), low, high)

    def draw(self, rng: Generator, shape: Shape, low: float, high: float) -> Array:
        return low + (high - low) * unit_uniform(rng, shape)


@operator("like:any? min:int? max:int? -> y")
class UniformIntFill(UniformFill):
    """Draw integers from min to max, both included."""

    default_type = INT32

    min: int = 0
    max: int = 1

    def draw(self, rng: Generator, shape: Shape, low: float, high: float) -> Array:
        return rng.randint(int(low), int(high) + 1, shape, INT64)


@operator("like:any? min:float? max:float? -> y")
class Float16UniformFill(UniformFill):
    """Draw from [min, max), and round to float16."""

    @property
    def element(self) -> DType:
        return FLOAT16


@operator("like:any? avoid:int? -> y")
class UniqueUniformFill(RandomFill):
    """Draw different integers from min to max, both included, and none that is in `avoid`."""

    default_type = INT32

    min: int = 0
    max: int = 0

    def infer(self, like: Spec | None = None, *settings: Spec) -> Spec:
        require(self.element.kind in "iu", f"dtype must be an integer type, got {self.element}")
        limits = np.iinfo(self.element)
        fits = limits.min <= self.min <= self.max <= limits.max and self.max - self.min < sys.maxsize
        require(fits, f"cannot draw {self.element} values from {self.min} to {self.max}")
        return super().infer(like)

    def reference(self, like: Array | None = None, avoid: Array | None = None, *, rng: Generator) -> Array:
        count, choices = math.prod(self.output_shape(like)), range(self.min, self.max + 1)
        banned = {n for n in ([] if avoid is None else avoid.ravel().tolist()) if n in choices}
        left = len(choices) - len(banned)
        require(count <= left, f"cannot draw {count} different values from {left}")
        # Unlike NumPy's, this sampler does not list the whole range.
        drawn = random.Random(rng.bytes(16)).sample(choices, count + len(banned))
        return np.array([n for n in drawn if n not in banned][:count])


@operator("like:any? -> y")
class GaussianFill(RandomFill):
    """Draw from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0

    def reference(self, like: Array | None = None, *, rng: Generator) -> Array:
        return self.mean + self.std * np.asarray(rng.standard_normal(self.output_shape(like)))


@operator("like:any? -> y")
class XavierFill(RandomFill):
    """Draw uniformly with variance 1 / fan-in, the size of all axes but the first."""

    def reference(self, like: Array | None = None, *, rng: Generator) -> Array:
        shape = self.output_shape(like)
        return np.asarray((2 * unit_uniform(rng, shape) - 1) * math.sqrt(3 / math.prod(shape[1:])))


@operator("like:any? -> y")
class MSRAFill(RandomFill):
    """Draw normally with variance 2 / fan-out, the size of all axes but the second."""

    def reference(self, like: Array | None = None, *, rng: Generator) -> Array:
        shape = self.output_shape(like)
        return np.asarray(rng.standard_normal(shape)) * math.sqrt(2 / math.prod(shape[:1] + shape[2:]))


def unit_uniform(rng: Generator, shape: Shape) -> Array:
    """Values in [0, 1): the low 24 bits of each draw, so that a seed gives what it gave in Caffe2."""
    bits = rng.randint(0, 1 << 32, shape, np.uint32)
    return np.asarray((bits & 0xFFFFFF).astype(FLOAT32) / np.float32(1 << 24))
