"""Fully connected layers and other matrix products."""

from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators.arrays import flattened, sum_to
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Shape, Spec, as_matrix, broadcast_shapes, require
from recaffe.operators.tensor.shapes import ResizeLike


@operator("x w b? -> y", gradient="x w dy -> dw db dx?")
class FC(Operator):
    """x times the transpose of w, plus b. x is flattened to a matrix at `axis`, and w at `axis_w`."""

    keeps_type = True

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
        y: Array = flattened(x, self.axis) @ flattened(w, self.axis_w).T
        return y if b is None else y + b.ravel()

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"b": given["w"].like(as_matrix(given["w"].shape, self.axis_w)[:1])}

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        dy = flattened(dy, -1)
        return dy @ flattened(w, self.axis_w), dy.T @ flattened(x, self.axis), dy.sum(0, FLOAT64)


@operator("x w b? -> y", gradient="x w dy -> dw db dx?")
class FCTransposed(Operator):
    """x times w, plus b: FC with its weights stored as (features, outputs)."""

    axis: int = 1
    axis_w: int = 1

    def infer(self, x: Spec, w: Spec, b: Spec | None = None) -> Spec:
        return FC(axis=self.axis).infer(x, w.like(as_matrix(w.shape, self.axis_w, "axis_w")[::-1]), b)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return FC(axis=self.axis).flops(inputs, outputs)

    def reference(self, x: Array, w: Array, b: Array | None = None) -> Array:
        return FC(axis=self.axis).reference(x, flattened(w, self.axis_w).T, b)

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"b": given["w"].like(as_matrix(given["w"].shape, self.axis_w, "axis_w")[1:])}

    def backward(self, x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        dx, dw, db = FC(axis=self.axis).backward(x, flattened(w, self.axis_w).T, dy)
        return dx, dw.T, db


@operator("a b like? -> y")
class MatMul(Operator):
    """The product of a and b, each flattened to a matrix and perhaps transposed, in the shape of `like`."""

    keeps_type = True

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
        a, b = flattened(a, self.axis_a), flattened(b, self.axis_b)
        return (a.T if self.trans_a else a) @ (b.T if self.trans_b else b)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        a, b, *like = g.inputs
        dy = g(ResizeLike(), g.dy, g(self, a, b)) if like else g.dy
        if self.trans_a:
            da = g(MatMul(trans_a=self.trans_b, trans_b=True, axis_a=self.axis_b), b, dy, a)
        else:
            da = g(MatMul(trans_b=not self.trans_b, axis_b=self.axis_b), dy, b, a)
        if self.trans_b:
            return da, g(MatMul(trans_a=True, trans_b=self.trans_a, axis_b=self.axis_a), dy, a, b)
        return da, g(MatMul(trans_a=not self.trans_a, axis_a=self.axis_a), a, dy, b)


@operator("a b -> y", gradient="a b dy -> da db")
class BatchMatMul(Operator):
    """The products of the matrices in the last two axes. The other axes match, unless `broadcast` is set.

    A vector is a row on the left and a column on the right, and needs `broadcast` for its gradient.
    """

    trans_a: bool = False
    trans_b: bool = False
    broadcast: bool = False

    def infer(self, a: Spec, b: Spec) -> Spec:
        require(a.ndim and b.ndim, f"a and b need at least one axis each, got shapes {a.shape} and {b.shape}")
        *rows, depth = a.shape[-2:][:: -1 if self.trans_a else 1]
        expected, *columns = b.shape[-2:][:: -1 if self.trans_b else 1]
        require(depth == expected, f"cannot multiply {a.shape} by {b.shape}: {depth} values meet {expected}")
        batch = self._batch(a.shape[:-2], b.shape[:-2]) if rows and columns else a.shape[:-2] + b.shape[:-2]
        return a.like((*batch, *rows, *columns) or [1])

    def _batch(self, left: Shape, right: Shape) -> Shape:
        rank = max(len(left), len(right))
        pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (left, right))))
        fault = f"the batch shapes {left} and {right}"
        require(self.broadcast or all(m == n for m, n in pairs), f"{fault} differ; set broadcast=1")
        require(all(m == n or 1 in (m, n) for m, n in pairs), f"{fault} cannot be broadcast")
        return tuple(n if m == 1 else m for m, n in pairs)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 2 * outputs[0].size * inputs[0].shape[-2:][0 if self.trans_a else -1]

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(np.matmul(*self._factors(a, b)))

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        if self.broadcast:  # for which Caffe2 has no gradient, so BatchMatMulGradient is recaffe's own
            return super().gradient(g)
        a, b = g.inputs
        if self.trans_a:
            da = g(BatchMatMul(trans_a=self.trans_b, trans_b=True), b, g.dy)
        else:
            da = g(BatchMatMul(trans_b=not self.trans_b), g.dy, b)
        if self.trans_b:
            return da, g(BatchMatMul(trans_a=True, trans_b=self.trans_a), g.dy, a)
        return da, g(BatchMatMul(trans_a=not self.trans_a), a, g.dy)

    def backward(self, a: Array, b: Array, dy: Array) -> tuple[Array, Array]:
        left, right = self._factors(a, b)
        dy = dy.reshape(*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        da = sum_to(dy @ _turned(right), left.shape)
        db = sum_to(_turned(left) @ dy, right.shape)
        return _turned(da, self.trans_a), _turned(db, self.trans_b)

    def _factors(self, a: Array, b: Array) -> tuple[Array, Array]:
        """a and b as the stacks of matrices that are multiplied."""
        left = a[None, :] if a.ndim == 1 else _turned(a, self.trans_a)
        return left, b[:, None] if b.ndim == 1 else _turned(b, self.trans_b)


def _turned(x: Array, turn: bool = True) -> Array:
    return x.swapaxes(-1, -2) if turn else x
