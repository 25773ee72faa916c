"""Matrix products."""

from collections.abc import Mapping, Sequence

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Spec, as_matrix, require


@operator("x w b? -> y", gradient="x w dy -> dw db dx?")
class FC(Operator):
    """x times the transpose of w, plus b. x is flattened to a matrix at `axis`, and w at `axis_w`."""

    axis: int = 1
    axis_w: int = 1

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        _, features = as_matrix(x.shape, self.axis)
        outputs, expected = as_matrix(w.shape, self.axis_w, "axis_w")
        require(features == expected, f"x has {features} features in each row, but w expects {expected}")
        require(b is None or b.size == outputs, f"b needs a value for each of {outputs} outputs")
        return x.like((*x.shape[: self.axis], outputs))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * as_matrix(inputs[0].shape, self.axis)[1]

    def reference(self, x: Array, w: Array, b: Array | None = None) -> Array:
        y: Array = _matrix(x, self.axis) @ _matrix(w, self.axis_w).T
        return y if b is None else y + b.ravel()

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"b": given["w"].like(as_matrix(given["w"].shape, self.axis_w)[:1])}

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        dy = _matrix(dy, -1)
        return dy @ _matrix(w, self.axis_w), dy.T @ _matrix(x, self.axis), dy.sum(0, FLOAT64)


@operator("a b like? -> y")
class MatMul(Operator):
    """The product of a and b, each flattened to a matrix and perhaps transposed, in the shape of `like`."""

    axis_a: int = 1
    axis_b: int = 1
    trans_a: bool = False
    trans_b: bool = False

    def dimensions(self, a: Spec, b: Spec) -> tuple[int, int, int]:
        """The rows, the length of each sum, and the columns."""
        rows, depth = as_matrix(a.shape, self.axis_a, "axis_a")[:: -1 if self.trans_a else 1]
        expected, columns = as_matrix(b.shape, self.axis_b, "axis_b")[:: -1 if self.trans_b else 1]
        require(depth == expected, f"cannot multiply {rows} x {depth} by {expected} x {columns}")
        return rows, depth, columns

    def infer(self, a: Spec, b: Spec, like: Spec | None = None) -> Spec:
        rows, _, columns = self.dimensions(a, b)
        require(like is None or like.size == rows * columns, f"like needs {rows} x {columns} values")
        return a.like(like.shape if like else (rows, columns))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * self.dimensions(*inputs[:2])[1]

    def reference(self, a: Array, b: Array, like: Array | None = None) -> Array:
        a, b = _matrix(a, self.axis_a), _matrix(b, self.axis_b)
        return (a.T if self.trans_a else a) @ (b.T if self.trans_b else b)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(len(g.inputs) == 2, "it has no gradient when it is given `like`")
        a, b = g.inputs
        if self.trans_a:
            da = g(MatMul(trans_a=self.trans_b, trans_b=True, axis_a=self.axis_b), b, g.dy, a)
        else:
            da = g(MatMul(trans_b=not self.trans_b, axis_b=self.axis_b), g.dy, b, a)
        if self.trans_b:
            return da, g(MatMul(trans_a=True, trans_b=self.trans_a, axis_b=self.axis_a), g.dy, a, b)
        return da, g(MatMul(trans_a=not self.trans_a, axis_a=self.axis_a), a, g.dy, b)


def _matrix(x: Array, axis: int) -> Array:
    return x.reshape(as_matrix(x.shape, axis))
