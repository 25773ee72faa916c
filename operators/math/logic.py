"""Comparisons and logic, choosing by a condition, integer arithmetic, and looking for NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import along_rows
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_one_shape, row_count
from recaffe.operators.math.binary import Broadcasting
from recaffe.operators.math.unary import Unary
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import BOOL, Array, Spec, require, require_shape
from recaffe.operators.tensor.shapes import ZerosLike
from recaffe.proto import OperatorError


class Predicate(Broadcasting):
    """Says yes or no for each pair of values."""

    def infer(self, a: Spec, b: Spec) -> Spec:
        return Spec(super().infer(a, b).shape, BOOL)


class Bitwise(Broadcasting):
    types = "any"

    def infer(self, a: Spec, b: Spec) -> Spec:
        require(a.dtype.kind in "iub", f"takes integers or bools, got {a.dtype}")
        return super().infer(a, b)


for _name, _base, _types, _doc, _apply in (
    ("EQ", Predicate, "any", "a == b.", np.equal),
    ("NE", Predicate, "any", "a != b.", np.not_equal),
    ("LT", Predicate, "any", "a < b.", np.less),
    ("LE", Predicate, "any", "a <= b.", np.less_equal),
    ("GT", Predicate, "any", "a > b.", np.greater),
    ("GE", Predicate, "any", "a >= b.", np.greater_equal),
    ("And", Predicate, "bool", "a and b.", np.logical_and),
    ("Or", Predicate, "bool", "a or b.", np.logical_or),
    ("Xor", Predicate, "bool", "a or b, but not both.", np.logical_xor),
    ("BitwiseAnd", Bitwise, "any", "a & b.", np.bitwise_and),
    ("BitwiseOr", Bitwise, "any", "The bits that are set in a or b.", np.bitwise_or),
    ("BitwiseXor", Bitwise, "any", "a ^ b.", np.bitwise_xor),
):
    operator("a b -> y")(table_row(_name, _base, _doc, types=_types, apply=_apply))


@operator("condition:bool a b -> y")
class Where(Operator):
    """a where the condition holds, and b elsewhere. With `broadcast_on_rows` it chooses whole rows."""

    types = "any"
    elementwise = True
    foldable = True

    broadcast_on_rows: bool = False

    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        require_one_shape(a, b)
        require_shape("condition", condition, a.shape[:1] if self.broadcast_on_rows else a.shape)
        return a.like()

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(along_rows(condition, a), a, b)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        condition, zeros = g.inputs[0], g(ZerosLike(), g.outputs[0])
        return [None, g(self, condition, g.dy, zeros), g(self, condition, zeros, g.dy)]


@operator("condition:bool if_true if_false -> y")
class Conditional(Where):
    """Take each row from `if_true` or from `if_false`, as that row's condition says.

    It has a gradient, which Caffe2 silently drops.
    """

    broadcast_on_rows: bool = True

    def infer(self, condition: Spec, a: Spec, b: Spec) -> Spec:
        row_count("if_true", a)
        return super().infer(condition, a, b)


@operator("x -> y")
class IsMemberOf(Operator):
    """Whether each value is one of those listed in `value`."""

    types = "any"
    foldable = True

    value: Array | None = None
    dtype: int | str | None = None  # x's own type is used

    def infer(self, x: Spec) -> Spec:
        listed = self.value is not None and self.value.size
        fits = not listed or (np.asarray(self.value).dtype.kind == "O") == (x.dtype.kind == "O")
        require(fits, "cannot compare strings with numbers")
        return Spec(x.shape, BOOL)

    def reference(self, x: Array) -> Array:
        return np.isin(x, [] if self.value is None else self.value)


@operator("x -> y")
class Mod(Unary):
    """The remainder after dividing by `divisor`. It has x's sign, unless `sign_follow_divisor`."""

    types = "int"

    divisor: int = 0
    sign_follow_divisor: bool = False

    def __post_init__(self) -> None:
        require(self.divisor, "integer division by zero: needs a `divisor` other than 0")

    def reference(self, x: Array) -> Array:
        return np.asarray((np.mod if self.sign_follow_divisor else np.fmod)(x.astype(np.int64), self.divisor))


@operator("x -> y")
class IsNaN(Operator):
    """1 for NaN and 0 for the rest, as uint8."""

    elementwise = True
    foldable = True

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, np.dtype(np.uint8))

    def reference(self, x: Array) -> Any:
        return np.isnan(x)


@operator("x -> y")
class ReplaceNaN(Unary):
    """x, with `value` in place of NaN."""

    value: float = 0.0

    def reference(self, x: Array) -> Array:
        return np.where(np.isnan(x), self.value, x)


@operator("x others:any?* -> y")
class NanCheck(Operator):
    """x, or an error if it holds NaN or infinity. The error shows the start of any other inputs."""

    has_effects = True

    def infer(self, x: Spec, *others: Spec) -> Spec:
        return x.like()

    def reference(self, x: Array, *others: Array) -> Array:
        wrong = np.flatnonzero(~np.isfinite(x))
        if wrong.size:
            shown = "".join(f"; input {k} starts {other.ravel()[:8]}" for k, other in enumerate(others, 1))
            tally = f"{wrong.size} of {x.size} values are not finite"
            raise OperatorError(f"x[{wrong[0]}] is {x.flat[wrong[0]]}, and {tally}{shown}")
        return x

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(self, g.dy)]
