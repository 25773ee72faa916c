"""Arithmetic between tensors, under NumPy's broadcasting rule or Caffe2's older one."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.arrays import sum_to
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_divisor, require_one_shape
from recaffe.operators.gradient import Gradient, SecondGradient
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import Array, DType, Shape, Spec, broadcast_shapes, require, wide
from recaffe.operators.tensor.shapes import Parted, grads_or_zeros


class Broadcasting(Operator):
    """With `broadcast`, b matches a run of a's axes that starts at `axis` (by default, the last ones)."""

    types = "number"
    elementwise = True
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
        fits = 0 <= axis <= len(a) - len(b) and all(n in (1, m) for n, m in zip(b, a[axis:]))
        require(fits, f"b of shape {b} does not match a of shape {a} from axis {axis}")
        return (*[1] * axis, *b, *[1] * (len(a) - len(b) - axis))

    def infer(self, a: Spec, b: Spec) -> Spec:
        return a.like(broadcast_shapes(a.shape, self.aligned(a.shape, b.shape)))

    def apply(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def reference(self, a: Array, b: Array) -> Array:
        return self.apply(a, b.reshape(self.aligned(a.shape, b.shape)))


class Binary(Broadcasting):
    """Arithmetic, which keeps the element type and has gradients."""

    def guess_type(self, given: DType | None) -> DType | None:
        return given

    def slopes(self, a: Array, b: Array) -> tuple[Array | int, Array | int]:
        """dy/da and dy/db."""
        raise NotImplementedError

    def curves(self, a: Array, b: Array) -> tuple[Array | int, Array | int, Array | int]:
        """d2y/da2, d2y/dadb and d2y/db2."""
        return 0, 0, 0

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {}

    def backward(self, a: Array, b: Array, dy: Array) -> tuple[Array, Array]:
        b = b.reshape(self.aligned(a.shape, b.shape))
        by_a, by_b = self.slopes(a, b)
        return sum_to(dy * by_a, a.shape), sum_to(dy * by_b, b.shape)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        a, dy, va = given["a"], given["dy"], v["a"]
        b, vb = (x.reshape(self.aligned(a.shape, x.shape)) for x in (given["b"], v["b"]))
        (by_a, by_b), (twice_by_a, mixed, twice_by_b) = self.slopes(a, b), self.curves(a, b)
        return {
            "dy": np.broadcast_to(va * by_a + vb * by_b, dy.shape),
            "a": sum_to(dy * (va * twice_by_a + vb * mixed), a.shape),
            "b": sum_to(dy * (va * mixed + vb * twice_by_b), b.shape),
        }


@operator("a b -> y", gradient="dy a b -> da db")
class Add(Binary):
    """a + b."""

    def batched_inputs(self, inputs: Sequence[Spec], y: Spec) -> int:
        return len(inputs) if all(x == y for x in inputs) else 0

    def apply(self, a: Array, b: Array) -> Any:
        return a + b

    def slopes(self, a: Array, b: Array) -> tuple[int, int]:
        return 1, 1


@operator("a b -> y", gradient="dy a b -> da db")
class Sub(Binary):
    """a - b."""

    def apply(self, a: Array, b: Array) -> Any:
        return a - b

    def slopes(self, a: Array, b: Array) -> tuple[int, Array]:
        return 1, np.array(-1, np.int8)  # NumPy will not multiply unsigned values by a plain -1


@operator("a b -> y", gradient="dy a b -> da db")
class Mul(Binary):
    """a * b."""

    def apply(self, a: Array, b: Array) -> Any:
        return a * b

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return b, a

    def curves(self, a: Array, b: Array) -> tuple[int, int, int]:
        return 0, 1, 0


@operator("a b -> y")
class Div(Binary):
    """a / b. Integers round towards zero."""

    def apply(self, a: Array, b: Array) -> Any:
        require_divisor(b)
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def slopes(self, a: Array, b: Array) -> tuple[Array, Array]:
        return 1 / b, -a / b / b

    def curves(self, a: Array, b: Array) -> tuple[int, Array, Array]:
        return 0, -1 / b / b, 2 * a / b / b / b

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {} if "a" in given else {"a": given["y"].like()}

    def backward(self, a: Array, b: Array, dy: Array, y: Any = None) -> tuple[Array, Array]:
        """From y and not a, which an in-place Div has overwritten."""
        b = b.reshape(self.aligned(a.shape, b.shape))
        return sum_to(dy / b, a.shape), sum_to(-dy * y / b, b.shape)


@operator("dy a b y? -> da db")
class DivGradient(Gradient):
    """The gradient of Div. With three inputs it is the older form, which takes b, y and dy."""

    forward_type = Div
    elementwise = True

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(("b", "y", "dy"), inputs)) if len(inputs) == 3 else super().named(inputs)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(len(g.inputs) == 4, "its older form, with three inputs, has no gradient")
        return super().gradient(g)


@operator(DivGradient.ports)
class DivGradientGradient(SecondGradient):
    """The gradient of DivGradient."""

    first_type = DivGradient

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        require(len(inputs) == len(self.present) + 4, "needs all four inputs of DivGradient")
        return super().infer(*inputs)


Div.gradient_type, DivGradient.gradient_type = DivGradient, DivGradientGradient


class Combination(Operator):
    """An operator on any number of tensors of one shape."""

    types = "number"
    elementwise = True
    foldable = True

    def infer(self, *terms: Spec) -> Spec:
        require_one_shape(*terms)
        return terms[0].like()

    def is_identity(self, *inputs: Spec | None) -> bool:
        return len(inputs) == 1


@operator("terms* -> y", aliases=["SumInt"])
class Sum(Combination):
    """Add tensors of one shape."""

    keeps_type = True

    def batched_inputs(self, inputs: Sequence[Spec], y: Spec) -> int:
        return len(inputs) if all(x == y for x in inputs) else 0

    def reference(self, *terms: Array) -> Array:
        return functools.reduce(np.add, terms)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g.dy] * len(g.inputs)


@operator("terms* -> y")
class Mean(Combination):
    """The mean of tensors of one shape."""

    types = "float"

    def reference(self, *terms: Array) -> Any:
        return sum(map(wide, terms)) / len(terms)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return g.emitter.emit(MeanGradient(parts=len(g.inputs)), g.dy, outputs=len(g.inputs))


@operator("dy -> dterms*")
class MeanGradient(Parted):
    """The gradient of Mean."""

    def infer(self, dy: Spec) -> tuple[Spec, ...]:
        return (dy.like(),) * self.parts

    def reference(self, dy: Array) -> tuple[Array, ...]:
        return tuple(dy / self.parts for _ in range(self.parts))

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(Mean(), *grads_or_zeros(g))]


class ExtremeGradient(Operator):
    """The gradient of Max or Min. Every term that equals the result gets all of it."""

    elementwise = True

    def infer(self, y: Spec, dy: Spec, *terms: Spec) -> tuple[Spec, ...]:
        require_one_shape(y, dy, *terms)
        return tuple(term.like() for term in terms)

    def reference(self, y: Array, dy: Array, *terms: Array) -> tuple[Array, ...]:
        return tuple(np.where(term == y, dy, 0) for term in terms)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        y, _, *terms = g.inputs
        shares = [g(self, y, grad, term) for grad, term in zip(grads_or_zeros(g), terms)]
        return [None, g(Sum(), *shares), *[None] * len(terms)]


class Extreme(Combination):
    choose: ClassVar[Callable[[Array, Array], Array]]
    chosen_by: ClassVar[Callable[[], ExtremeGradient]]

    def reference(self, *terms: Array) -> Array:
        return functools.reduce(type(self).choose, terms)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return g.emitter.emit(type(self).chosen_by(), g.outputs[0], g.dy, *g.inputs, outputs=len(g.inputs))


for _name, _word, _choose in (("Max", "largest", np.maximum), ("Min", "smallest", np.minimum)):
    _gradient = table_row(f"{_name}Gradient", ExtremeGradient, f"The gradient of {_name}.")
    operator("y dy terms* -> dterms*")(_gradient)
    _doc = f"The {_word} of tensors of one shape, element by element."
    operator("terms* -> y")(table_row(_name, Extreme, _doc, choose=_choose, chosen_by=_gradient))
