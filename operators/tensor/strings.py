"""Tensors of strings, which are bytes: cutting, comparing and joining them."""

from typing import Any, ClassVar, Literal

import numpy as np

from recaffe.operators.arrays import flattened
from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import BOOL, Array, DType, Spec, require

STRING = np.dtype(object)


def checked_strings(x: Array) -> list[bytes]:
    """A reader, a queue or an index is held in the same type."""
    strings: list[bytes] = x.ravel().tolist()
    require(all(isinstance(each, bytes) for each in strings), "expected strings, got another kind of object")
    return strings


class EachString(Operator):
    types = "any"
    result: ClassVar[DType] = BOOL

    def apply(self, string: bytes) -> Any:
        raise NotImplementedError

    def infer(self, x: Spec) -> Spec:
        require(x.dtype == STRING, f"x should hold strings, got {x.dtype}")
        return Spec(x.shape, self.result)

    def reference(self, x: Array) -> Array:
        return np.array(list(map(self.apply, checked_strings(x))), self.result)


@operator("x -> y")
class StringPrefix(EachString):
    """The first `length` bytes of each string."""

    result = STRING
    length: int = 3

    def __post_init__(self) -> None:
        require(self.length >= 0, f"length cannot be negative, got {self.length}")

    def apply(self, string: bytes) -> bytes:
        return string[: self.length]


@operator("x -> y")
class StringSuffix(StringPrefix):
    """The last `length` bytes of each string."""

    def apply(self, string: bytes) -> bytes:
        return string[max(len(string) - self.length, 0) :]


@operator("x -> y")
class StringStartsWith(EachString):
    """Whether each string starts with `prefix`."""

    prefix: bytes = b""

    def apply(self, string: bytes) -> bool:
        return string.startswith(self.prefix)


@operator("x -> y")
class StringEndsWith(EachString):
    """Whether each string ends with `suffix`."""

    suffix: bytes = b""

    def apply(self, string: bytes) -> bool:
        return string.endswith(self.suffix)


@operator("x -> y")
class StringEquals(EachString):
    """Whether each string is `text`."""

    text: bytes = b""

    def apply(self, string: bytes) -> bool:
        return string == self.text


@operator("x -> y")
class StringJoin(Operator):
    """A string for each row, or with `axis` 1 each column, in which `delimiter` follows every value.

    A float has six digits, and an 8-bit integer is a character.
    """

    types = "any"

    delimiter: bytes = b","
    axis: Literal[0, 1] = 0

    def infer(self, x: Spec) -> Spec:
        require(x.ndim in (1, 2), f"x should be a vector or a matrix, got shape {x.shape}")
        return Spec(((*x.shape, 1)[self.axis],), STRING)

    def reference(self, x: Array) -> Array:
        form = b"%s" if x.dtype == STRING else b"%g" if x.dtype.kind == "f" else b"%d"
        if x.dtype == STRING:
            checked_strings(x)
        elif x.dtype in (np.int8, np.uint8):
            x, form = x.astype(np.uint8), b"%c"
        rows = np.moveaxis(flattened(x, 1), self.axis, 0).tolist()
        return np.array([b"".join(form % value + self.delimiter for value in row) for row in rows], STRING)
