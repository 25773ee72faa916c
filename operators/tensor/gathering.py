"""Picking rows by index, and adding them back where they came from."""

import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators.arrays import combine_rows
from recaffe.operators.base import Backward, GradientSlice, Handle, Linear, Operator
from recaffe.operators.checks import row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    INT32,
    INT64,
    Array,
    Shape,
    Spec,
    canonical_axis,
    require,
    require_in_range,
    specs_of,
)
from recaffe.operators.tensor.shapes import View

# Lengths, offsets and ids are int32, so nothing that they describe has more rows than this.
MOST_ROWS = 2**31 - 1


def rows_reached(name: str, indices: Spec) -> int:
    """How many rows it takes for every index to have one."""
    require_in_range(name, indices.array(), MOST_ROWS)
    return int(indices.array().max()) + 1 if indices.size else 0


class Gathering(Linear):
    """With `match_outer`, `indices` starts with x's axes before `axis`, and has its own for each entry."""

    types = "any"
    looks_up = True

    axis: int = 0
    match_outer: bool = False
    wrap_indices: bool | None = None  # whether -1 is the last; by default, only on axis 0
    dense_gradient: bool = False

    @property
    def wraps(self) -> bool:
        return self.axis == 0 if self.wrap_indices is None else self.wrap_indices

    def infer(self, x: Spec, indices: Spec) -> Spec:
        axis = canonical_axis(self.axis, x.ndim)
        outer, picked = x.shape[:axis], indices.shape[axis:] if self.match_outer else indices.shape
        require(
            not self.match_outer or indices.shape[:axis] == outer,
            f"with match_outer, the shape of indices should start with {outer}, got {indices.shape}",
        )
        if indices.size and not x.shape[axis]:  # as in Caffe2, an empty table gives nothing
            return x.like()
        return x.like(outer + picked + x.shape[axis + 1 :])

    def reference(self, x: Array, indices: Array) -> Array:
        return x.reshape(self._matrix(x.shape)).take(self._rows(x.shape, indices), 0)

    def backward(self, x: Array, indices: Array, dy: Array) -> Array:
        count, width = self._matrix(x.shape)
        return combine_rows(np.add, dy.reshape(-1, width), self._rows(x.shape, indices), count)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return outputs[0].size

    def _matrix(self, shape: Shape) -> tuple[int, int]:
        split = self.axis % len(shape) + 1
        return math.prod(shape[:split]), math.prod(shape[split:])

    def _rows(self, shape: Shape, indices: Array) -> Array:
        """The rows that are picked, when the axes up to and including `axis` are flattened."""
        outer, length = math.prod(shape[: self.axis]), shape[self.axis]
        require_in_range("indices", indices, length, -length if self.wraps else 0)
        within = indices.astype(INT64).reshape(outer if self.match_outer else 1, -1) % length
        return np.ravel(np.arange(outer)[:, None] * length + within)


@operator("x indices:int -> y", gradient="x indices:int dy -> dx")
class BatchGather(Gathering):
    """Gather along the second axis."""

    axis: int = 1


@operator("x indices:int -> y")
class Gather(Gathering):
    """The slices of x at `indices` along `axis`. Axis 0 has a sparse gradient, unless `dense_gradient`."""

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        if self.axis:
            same = BatchGather(axis=self.axis, match_outer=self.match_outer, wrap_indices=self.wrap_indices)
            return same.gradient(g)
        x, indices = g.inputs
        return [g(SparseToDense(), indices, g.dy, x) if self.dense_gradient else GradientSlice(indices, g.dy)]


@operator("indices:int values like:any? -> y")
class SparseToDense(Operator):
    """Zeros with each row of `values` added at its index.

    It has as many rows as `like`, or `output_first_dim`, or else just enough.
    """

    types = "number"

    output_first_dim: int = 0

    def infer(self, indices: Spec, values: Spec, like: Spec | None = None) -> Spec:
        require(
            values.shape[: indices.ndim] == indices.shape,
            f"values of shape {values.shape} should have a row for each of indices, of shape {indices.shape}",
        )
        count = self._count(indices, like)
        require(count or not indices.size, f"there are {indices.size} indices, but no rows to put them in")
        return values.like((count, *values.shape[indices.ndim :]))

    def reference(self, indices: Array, values: Array, like: Array | None = None) -> Array:
        count = self._count(*specs_of(indices, like))
        require_in_range("indices", indices, count)
        rows = values.reshape(indices.size, *values.shape[indices.ndim :])
        return combine_rows(np.add, rows, indices.ravel(), count)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [None, g(Gather(), g.dy, g.inputs[0])]

    def _count(self, indices: Spec, like: Spec | None = None) -> int:
        if like is None:
            return self.output_first_dim or rows_reached("indices", indices)
        require(not self.output_first_dim, "takes either `output_first_dim` or a third input, not both")
        require(like.ndim, "like needs at least one axis")
        return like.shape[0]


@operator("x indices:int updates -> y")
class Scatter(Operator):
    """x with each of `updates` put at its own position, but along `axis` at its index."""

    types = "any"

    axis: int = 1

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        axis = canonical_axis(self.axis, x.ndim)
        room = [(n, m) for k, (n, m) in enumerate(zip(indices.shape, x.shape)) if k != axis]
        fits = x.ndim == indices.ndim == updates.ndim and all(
            n <= m for n, m in (*room, *zip(indices.shape, updates.shape))
        )
        require(
            fits, f"indices of shape {indices.shape} do not fit x, {x.shape}, and updates, {updates.shape}"
        )
        return x.like()

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        require_in_range("indices", indices, x.shape[self.axis])
        y = x.copy()
        places: list[Array] = list(np.indices(indices.shape, sparse=True))
        places[self.axis] = indices
        y[tuple(places)] = updates[tuple(map(slice, indices.shape))]
        return y


@operator("x indices:int -> y")
class RemoveDataBlocks(Operator):
    """x without the rows at `indices`."""

    types = "any"

    def infer(self, x: Spec, indices: Spec) -> Spec:
        vector_size("indices", indices)
        require_in_range("indices", indices.array(), row_count("x", x))
        return x.like((x.shape[0] - np.unique(indices.array()).size, *x.shape[1:]))

    def reference(self, x: Array, indices: Array) -> Array:
        return np.delete(x, indices, 0)


@operator("x -> y")
class EnsureDense(View):
    """x, whose gradient will be dense even if that of y is sparse."""

    def infer(self, x: Spec) -> Spec:
        return x

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g.dy]


@operator("x:int -> y remapping?")
class Unique(Operator):
    """The different values of a vector, in increasing order, and where each of x is among them."""

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        vector_size("x", x)
        return self.infer_by_running(x)

    def reference(self, x: Array) -> tuple[Array, Array]:
        y, remapping = np.unique(x, return_inverse=True)
        return y, remapping.astype(INT32)
