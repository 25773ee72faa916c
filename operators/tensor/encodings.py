"""Turning values into categories: buckets and one-hot rows."""

import numpy as np

from recaffe.operators.base import NoGradient
from recaffe.operators.checks import require_one_value, require_positive, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_in_range, require_shape
from recaffe.operators.tensor.lengths import checked_total, ids_of, starts_of


@operator("x -> y")
class Bucketize(NoGradient):
    """How many of the rising `boundaries` lie below each value."""

    boundaries: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require((np.diff(self.boundaries) >= 0).all(), "boundaries must be in rising order")

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, INT32)

    def reference(self, x: Array) -> Array:
        return np.where(np.isnan(x), 0, np.searchsorted(np.array(self.boundaries, x.dtype), x))


@operator("indices:int size:int -> y")
class OneHot(NoGradient):
    """A row of `size` floats for each index, with 1 at that index."""

    def infer(self, indices: Spec, size: Spec) -> Spec:
        return Spec((vector_size("indices", indices), _width(size)))

    def reference(self, indices: Array, size: Array) -> Array:
        return _ones_at(np.arange(indices.size), indices, indices.size, size.item())


@operator("lengths:int indices:int size:int -> y")
class SegmentOneHot(NoGradient):
    """A row of `size` floats for each segment, with 1 at each of its indices."""

    def infer(self, lengths: Spec, indices: Spec, size: Spec) -> Spec:
        vector_size("indices", indices)
        return Spec((vector_size("lengths", lengths), _width(size)))

    def reference(self, lengths: Array, indices: Array, size: Array) -> Array:
        checked_total(lengths, indices.size)
        return _ones_at(ids_of(lengths), indices, lengths.size, size.item())


@operator("x lengths:int values -> y")
class BatchOneHot(NoGradient):
    """Compare each column of x with its own run of `values`, whose sizes are `lengths`."""

    types = "number"

    def infer(self, x: Spec, lengths: Spec, values: Spec) -> Spec:
        return x.like((_rows(x, lengths), vector_size("values", values)))

    def reference(self, x: Array, lengths: Array, values: Array) -> Array:
        checked_total(lengths, values.size)
        return np.asarray(x[:, ids_of(lengths)] == values)


@operator("x lengths:int boundaries -> y")
class BatchBucketOneHot(NoGradient):
    """One-hot buckets for each column of x, between its own run of rising `boundaries`.

    A value equal to several boundaries goes in the middle one of the buckets that they make.
    """

    def infer(self, x: Spec, lengths: Spec, boundaries: Spec) -> Spec:
        return x.like((_rows(x, lengths), vector_size("boundaries", boundaries) + lengths.size))

    def reference(self, x: Array, lengths: Array, boundaries: Array) -> Array:
        checked_total(lengths, boundaries.size)
        y = np.zeros((len(x), boundaries.size + lengths.size), x.dtype)
        for column, (start, length) in enumerate(zip(starts_of(lengths), lengths)):
            values, run = x[:, column, None], boundaries[start : start + length]
            bucket = ((run < values).sum(1) + length - (run > values).sum(1)) // 2
            y[np.arange(len(x)), start + column + bucket] = 1
        return y


def _width(size: Spec) -> int:
    require_one_value(size=size)
    width = int(size.values()[0])
    require_positive("size", width)
    return width


def _ones_at(rows: Array, indices: Array, height: int, width: int) -> Array:
    require_in_range("indices", indices, width)
    y = np.zeros((height, width), np.float32)
    y[rows, indices] = 1
    return y


def _rows(x: Spec, lengths: Spec) -> int:
    require(x.ndim == 2, f"x should be a matrix, got shape {x.shape}")
    require_shape("lengths", lengths, x.shape[1:])
    return x.shape[0]
