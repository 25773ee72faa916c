"""Small pieces of NumPy that the references of several families share."""

import math
from typing import Any

import numpy as np

from recaffe.operators.spec import Array, Shape, as_matrix, wide
from recaffe.operators.symbolic import greatest


def flattened(x: Array, axis: int) -> Array:
    """x as a matrix, whose rows are the axes before `axis`."""
    return x.reshape(as_matrix(x.shape, axis))


def flat_planes(x: Array) -> Array:
    """A channels-first tensor with its spatial axes as one."""
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def along_rows(values: Array, like: Array) -> Array:
    """Values for the leading axes of `like`, shaped to broadcast against it."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def mean_over(x: Array, axes: Shape) -> Any:
    """The mean in float64, with `axes` kept. That of nothing is 0."""
    return wide(x).sum(axes, keepdims=True) / greatest(math.prod(x.shape[axis] for axis in axes), 1)


def sum_to(x: Array, shape: Shape) -> Array:
    """Sum over the axes along which a tensor of `shape` was broadcast to give x."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (wide(x).sum(axes) if axes else x).reshape(shape)


def combine_rows(how: np.ufunc, rows: Array, targets: Array, count: int) -> Array:
    """`count` rows, each made from the `rows` that have it as their target, or 0 if there are none."""
    order = np.argsort(targets, kind="stable")
    found, starts = np.unique(targets[order], return_index=True)
    y = np.zeros((count, *rows.shape[1:]), rows.dtype)
    y[found] = how.reduceat(wide(rows[order]), starts)
    return y


def soft_threshold(x: Array, amount: float) -> Array:
    """x moved towards 0 by `amount`, but not past it."""
    return np.asarray(x - np.clip(x, -amount, amount))


def last_positions(known: Array, queries: Array, missing: int = -1) -> Array:
    """Where each query last occurs in the vector `known`, or `missing`."""
    if not known.size:
        return np.full(queries.shape, missing)
    order = np.argsort(known, kind="stable")
    found = order[np.searchsorted(known[order], queries, "right") - 1]
    return np.where(known[found] == queries, found, missing)


def count_not_finite(array: Array) -> int:
    return int(np.count_nonzero(~np.isfinite(array))) if array.dtype.kind == "f" else 0
