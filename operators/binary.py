"""Arithmetic between tensors, under NumPy's broadcasting rule or Caffe2's older one."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Shape, Spec, require, wide
from recaffe.proto import OperatorError


class Binary(Operator):
    """With `broadcast`, b matches a run of a's axes that starts at `axis` (by default, the last ones)."""

    types = "number"
    foldable = True

    broadcast: bool = False
    axis: int = -1
    axis_str: str = ""
    order: str = "NCHW"

    def __post_init__(self) -> None:
        require(
            len(self.axis_str) <= 1 and self.axis_str in self.order,
            f"axis_str is not a letter of {self.order}",
        )

    def first_axis(self, a_rank: int, b_rank: int) -> int:
        """With `broadcast`, the axis of a that b's first axis matches."""
        axis = self.order.index(self.axis_str) if self.axis_str else self.axis
        return a_rank - b_rank if axis == -1 else axis

    def is_scalar(self, b: Shape, a_rank: int) -> bool:
        """Whether b is one value, which leaves a's shape as it is."""
        return math.prod(b) == 1 and (self.broadcast or len(b) <= a_rank)

    def spread(self, b: Shape, a_rank: int) -> dict[int, int] | None:
        """The axes of a along which b varies, and its size on each.

        None if b does not fit within a's axes.
        """
        start = self.first_axis(a_rank, len(b)) if self.broadcast else a_rank - len(b)
        fits = 0 <= start <= a_rank - len(b)
        return {start + axis: size for axis, size in enumerate(b) if size != 1} if fits else None

    def aligned(self, a: Shape, b: Shape) -> Shape:
        """The shape to give b so that NumPy's rule does the right thing."""
        if not self.broadcast:
            return b
        if math.prod(b) == 1:
            return ()
        axis = self.first_axis(len(a), len(b))
        shape = (*[1] * axis, *b, *[1] * (len(a) - len(b) - axis))
        fits = axis >= 0 and len(shape) == len(a) and all(n in (1, m) for n, m in zip(shape, a))
        require(fits, f"b of shape {b} does not match a of shape {a} from axis {axis}")
        return shape

    def infer(self, a: Spec, b: Spec) -> Spec:
        try:
            return a.like(np.broadcast_shapes(a.shape, self.aligned(a.shape, b.shape)))
        except ValueError:
            raise OperatorError(f"shapes {a.shape} and {b.shape} cannot be broadcast together") from None

    def apply(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def slopes(self, a: Array, b: Array) -> tuple[Array | int, Array | int]:
        """dy/da and dy/db."""
        raise NotImplementedError

    def curves(self, a: Array, b: Array) -> tuple[Array | int, Array | int]:
        """d2y/dadb and d2y/db2. All four operations are linear in a."""
        return 0, 0

    def reference(self, a: Array, b: Array) -> Array:
        return self.apply(a, b.reshape(self.aligned(a.shape, b.shape)))

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {}

    def backward(self, a: Array, b: Array, dy: Array) -> tuple[Array, Array]:
        b = b.reshape(self.aligned(a.shape, b.shape))
        by_a, by_b = self.slopes(a, b)
        return sum_to(dy * by_a, a.shape), sum_to(dy * by_b, b.shape)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        a, dy, va = given["a"], given["dy"], v["a"]
        b, vb = (x.reshape(self.aligned(a.shape, x.shape)) for x in (given["b"], v["b"]))
        (by_a, by_b), (mixed, twice_by_b) = self.slopes(a, b), self.curves(a, b)
        return {
            "dy": np.broadcast_to(va * by_a + vb * by_b, dy.shape),
            "a": sum_to(dy * vb * mixed, a.shape),
            "b": sum_to(dy * (va * mixed + vb * twice_by_b), b.shape),
        }


@operator("a b -> y", gradient="dy a b -> da db")
class Add(Binary):
    """a + b."""

    def apply(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b)

    def slopes(self, a: Array, b: Array) -> tuple[int, int]:
        return 1, 1


@operator("a b -> y", gradient="dy a b -> da db")
class Sub(Binary):
    """a - b."""

    def apply(self, a: Array, b: Array) -> Array:
        return np.asarray(a - b)

    def slopes(self, a: Array, b: Array) -> tuple[int, int]:
        return 1, -1


@operator("a b -> y", gradient="dy a b -> da db")
class Mul(Binary):
    """a * b."""

    def apply(self, a: Array, b: Array) -> Array:
        return np.asarray(a * b)

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return b, a

    def curves(self, a: Array, b: Array) -> tuple[int, int]:
        return 1, 0


@operator("a b -> y", gradient="dy a b y? -> da db")
class Div(Binary):
    """a / b. Integers round towards zero."""

    def apply(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return np.asarray(a / b)
        require(b.all(), "integer division by zero")
        return np.asarray((a - np.fmod(a, b)) // b)

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return 1 / b, -a / b / b

    def curves(self, a: Array, b: Array) -> tuple[Array, Array]:
        return -1 / b / b, 2 * a / b / b / b


@operator("terms* -> y")
class Sum(Operator):
    """Add tensors of one shape."""

    types = "number"
    foldable = True

    def infer(self, *terms: Spec) -> Spec:
        shapes = [term.shape for term in terms]
        require(len(set(shapes)) == 1, f"the inputs must have one shape, got {', '.join(map(str, shapes))}")
        return terms[0].like()

    def reference(self, *terms: Array) -> Array:
        return functools.reduce(np.add, terms)

    def is_identity(self, *inputs: Spec | None) -> bool:
        return len(inputs) == 1

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g.dy] * len(g.inputs)


def sum_to(x: Array, shape: Shape) -> Array:
    """Sum over the axes along which a tensor of `shape` was broadcast to give x."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return np.asarray(wide(x).sum(axes) if axes else x).reshape(shape)
