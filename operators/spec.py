"""What is known about a tensor before it is computed, and the checks that shape rules make."""

import itertools
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.operators.symbolic import Symbol, hint, is_symbolic
from recaffe.proto import OperatorError
from recaffe.proto.tensors import Array as Array

Shape = tuple[int, ...]
DType = np.dtype[Any]

FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
INT32, INT64, BOOL = map(np.dtype, ("int32", "int64", "bool"))
MOST_AXES = 32  # as in NumPy 1


class NeedsData(Exception):
    """Raised by a shape rule whose answer depends on values that are not known yet."""


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor's shape and type. `data` holds its values too, where those are known."""

    shape: Shape
    dtype: DType = FLOAT32
    data: Array | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, array: Array) -> "Spec":
        return cls(array.shape, array.dtype, array)

    @classmethod
    def of_sizes(cls, sizes: Any, dtype: DType = INT64) -> "Spec":
        """For a tensor that holds a size or a list of them. If any is a symbol, `data` holds objects."""
        flat, data = list(sizes) if isinstance(sizes, tuple | list) else [sizes], np.array(hint(sizes), dtype)
        if any(map(is_symbolic, flat)):
            data = np.fromiter(flat, object).reshape(data.shape)
        return cls(data.shape, dtype, data)

    @property
    def is_symbolic(self) -> bool:
        """Whether its values are known as symbols."""
        return self.data is not None and self.data.dtype != self.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def like(self, shape: Iterable[Any] | None = None) -> "Spec":
        """The spec of another tensor of this type, and by default of this shape."""
        sizes: list[Any] = [n if type(n) is Symbol else int(n) for n in (() if shape is None else shape)]
        return Spec(self.shape if shape is None else tuple(sizes), self.dtype)

    def without(self, axes: Container[int], keepdims: bool = False) -> "Spec":
        """The spec that is left when `axes` are dropped, or with `keepdims` shrunk to 1."""
        return self.like(1 if k in axes else n for k, n in enumerate(self.shape) if keepdims or k not in axes)

    def sized(self, size_of: Callable[[Any], int]) -> "Spec":
        """With a real size for each symbol."""
        data = self.data
        if data is not None and self.is_symbolic:
            data = np.array(list(map(size_of, data.flat)), self.dtype).reshape(data.shape)
        return Spec(tuple(map(size_of, self.shape)), self.dtype, data)

    def array(self) -> Array:
        """The values, for a shape rule that depends on them."""
        if self.data is None:
            raise NeedsData
        return self.data.astype(self.dtype) if self.is_symbolic else self.data

    def values(self) -> list[Any]:
        """The same in a flat list, in which sizes stay symbols."""
        return list((self.array() if self.data is None else self.data).ravel().tolist())

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


def specs_of(*arrays: Array | None) -> list[Spec]:
    """The specs of those that are given, for a reference that calls on its shape rule."""
    return [Spec.of(x) for x in arrays if x is not None]


def require(condition: object, fault: str) -> None:
    """State only the fault: the runtime adds the net, the operator and the blob names."""
    if not condition:
        raise OperatorError(fault)


def require_shape(name: str, spec: Spec, shape: Shape) -> None:
    require(spec.shape == shape, f"{name} should have shape {shape}, got {spec.shape}")


def require_in_range(name: str, values: Array, stop: int, start: int = 0) -> None:
    """Check values that will be used as indices, and say which one is wrong."""
    wrong = np.flatnonzero(np.logical_not((values >= start) & (values < stop)))  # NaN is wrong too
    if wrong.size:
        raise OperatorError(f"{name}[{wrong[0]}] is {values.flat[wrong[0]]}, outside [{start}, {stop})")


def canonical_axis(axis: int, ndim: int, name: str = "axis") -> int:
    require(-ndim <= axis < ndim, f"{name} {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def as_matrix(shape: Shape, axis: int, name: str = "axis") -> tuple[int, int]:
    """The rows and columns left by flattening the axes before `axis`, and those from it on."""
    require(-len(shape) <= axis <= len(shape), f"{name} {axis} is out of range for shape {shape}")
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    """NumPy's rule. NumPy's own function would pin symbols."""
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
    require(all(1 in (m, n) or m == n for m, n in pairs), f"shapes {a} and {b} cannot be broadcast together")
    return tuple(n if m == 1 else m for m, n in pairs)


def wide(x: Array) -> Array:
    """Floats as float64, for long sums. Integers stay exact as they are."""
    return x.astype(FLOAT64, copy=False) if x.dtype.kind == "f" else x
