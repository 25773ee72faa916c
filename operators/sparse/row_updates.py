"""Operators that change a few rows of a large table."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.arrays import along_rows, combine_rows
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import matrix_shape, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_in_range, require_shape


class RowUpdate(Operator):
    """Defined by what it does in place, so that a net that overwrites a table need not copy it."""

    # The inputs that its leading outputs replace, in the outputs' order.
    tables: ClassVar[tuple[int, ...]]

    @property
    def indexed_tables(self) -> tuple[int, ...]:
        """An update may overwrite its gradient too, whose rows are not those at the indices."""
        return tuple(k for k in self.tables if self.signature.inputs[k].name != "grad")

    def update(self, *inputs: Any, **_: Any) -> None:
        """Edit the tables in place. Indices are checked first, so that a failure changes nothing."""
        raise NotImplementedError

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        own = [x.copy() if index in self.tables else x for index, x in enumerate(inputs)]
        self.update(*own)
        return tuple(own[index] for index in self.tables)


@operator("x indices:int slices -> y")
class ScatterAssign(RowUpdate):
    """x with the rows at `indices` replaced by `slices`. Of a repeated index, the last counts."""

    types = "any"
    tables = (0,)

    def infer(self, x: Spec, indices: Spec, slices: Spec) -> Spec:
        _require_rows("slices", slices, x, indices)
        return x.like()

    def update(self, x: Array, indices: Array, slices: Array) -> None:
        require_in_range("indices", indices, len(x))
        x[indices.ravel()] = slices.reshape(indices.size, *x.shape[1:])


@operator("x decay:float indices:int pairs:float* -> y")
class ScatterWeightedSum(RowUpdate):
    """Scale the rows of x at `indices` by `decay`, then add x1 * w1 + ... from the inputs x1, w1 and so on.

    A repeated index counts each time, in both steps. Each weight is one value.
    """

    tables = (0,)

    def infer(self, x: Spec, decay: Spec, indices: Spec, *pairs: Spec) -> Spec:
        require(len(pairs) % 2 == 0, "indices should be followed by pairs of a tensor and its weight")
        require(all(weight.size == 1 for weight in (decay, *pairs[1::2])), "each weight should be one value")
        for number, term in enumerate(pairs[::2], 1):
            _require_rows(f"x{number}", term, x, indices)
        return x.like()

    def update(self, x: Array, decay: Array, indices: Array, *pairs: Array) -> None:
        require_in_range("indices", indices, len(x))
        found, targets, repeats = np.unique(indices.ravel(), return_inverse=True, return_counts=True)
        terms = [
            term.reshape(indices.size, *x.shape[1:]) * weight.reshape(())
            for term, weight in zip(pairs[::2], pairs[1::2])
        ]
        added = combine_rows(np.add, sum(terms[1:], terms[0]), targets, found.size)
        factors = (decay.reshape(()) ** repeats).astype(x.dtype)
        x[found] = x[found] * along_rows(factors, x) + added


@operator("x indices:int row -> y")
class CopyRowsToTensor(RowUpdate):
    """The matrix x with `row` at each of `indices`. As in Caffe2, the gradient goes to every row of x."""

    types = "number"
    tables = (0,)

    def infer(self, x: Spec, indices: Spec, row: Spec) -> Spec:
        vector_size("indices", indices)
        require_shape("row", row, matrix_shape("x", x)[1:])
        return x.like()

    def update(self, x: Array, indices: Array, row: Array) -> None:
        require_in_range("indices", indices, len(x))
        x[indices] = row

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(CopyRowsToTensorGradient(), g.dy)]


@operator("dy -> dx")
class CopyRowsToTensorGradient(Operator):
    """A copy of the gradient."""

    def infer(self, dy: Spec) -> Spec:
        return dy.like()

    def reference(self, dy: Array) -> Array:
        return dy


def _require_rows(name: str, rows: Spec, x: Spec, indices: Spec) -> None:
    require(x.ndim, "x needs at least one axis")
    require(x.shape[0] or not indices.size, f"there are {indices.size} indices, but x has no rows")
    require(
        rows.size == indices.size * math.prod(x.shape[1:]),
        f"{name} should hold {indices.size} rows of shape {x.shape[1:]}, got shape {rows.shape}",
    )
