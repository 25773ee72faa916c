"""How the values of one or more tensors are spread."""

import math

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT64, Array, Spec, require


@operator("tensors:float* -> counts")
class Histogram(Operator):
    """How many values lie from each of the rising `bin_edges` up to, but not at, the next."""

    bin_edges: tuple[float, ...] = ()

    def infer(self, *tensors: Spec) -> Spec:
        edges = np.array(self.bin_edges, np.float32)
        require(edges.size >= 2, f"bin_edges needs at least two values, got {edges.size}")
        require((edges[:-1] < edges[1:]).all(), "bin_edges must be strictly increasing")
        return Spec((edges.size - 1,), INT64)

    def reference(self, *tensors: Array) -> Array:
        edges = np.array(self.bin_edges, np.float32)
        return np.asarray(sum(bin_counts(x, edges)[1:-1] for x in tensors))


def bin_counts(x: Array, edges: Array) -> Array:
    """With a first bin for what is below all the edges, and a last for the rest, NaN included."""
    return np.bincount(np.searchsorted(edges, x.ravel(), "right"), minlength=edges.size + 1)


@operator("tensors* -> y")
class Quantile(Operator):
    """A value that the share `quantile` of all the values, or with `abs` magnitudes, do not exceed.

    As in Caffe2, bisection stops at the first that has just that share, or within the relative `tol`.
    """

    quantile: float = -1.0
    abs: bool = True
    tol: float = 1e-3

    def infer(self, *tensors: Spec) -> Spec:
        require(0 <= self.quantile <= 1, f"quantile must be from 0 to 1, got {self.quantile}")
        require(self.tol > 0, f"tol must be positive, got {self.tol}")
        return tensors[0].like([1])

    def reference(self, *tensors: Array) -> Array:
        values = np.concatenate([np.abs(x.ravel()) if self.abs else x.ravel() for x in tensors])
        if not values.size:
            return np.zeros(1)
        rank = min(max(math.ceil(np.float32(values.size) * np.float32(self.quantile)), 1), values.size) - 1
        values = np.sort(values)
        low, least, high = values[[0, rank, -1]]
        if low == least or not np.isfinite(high - low):
            return np.asarray(least)
        while high - low > self.tol * (abs(high) + abs(low)) and low < (middle := low / 2 + high / 2) < high:
            if np.searchsorted(values, middle, "right") == rank + 1:
                return np.asarray(middle)
            low, high = (low, middle) if middle >= least else (middle, high)
        return np.asarray(high)
