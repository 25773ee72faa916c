"""Sums, means, extremes and norms over chosen axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_size
from recaffe.operators.registry import operator, table_row, types_derived_from
from recaffe.operators.spec import Array, DType, Shape, Spec, canonical_axis, require, require_in_range, wide


@dataclass(frozen=True)
class Reducer:
    """How to reduce the rows of a matrix x. Only the entries where `mask` is true take part."""

    noun: str
    reduce: Callable[[Array, Array], Array]  # of x and mask, to a column
    slope: Callable[[Array, Array, Array], Array]  # dy/dx, from x, y and mask
    types: str = "float"


def _sum(x: Array, mask: Array) -> Array:
    return np.asarray(x.sum(1, np.float64 if x.dtype.kind == "f" else None, keepdims=True, where=mask))


def _count(x: Array, mask: Array) -> Array:
    """The entries in each row, or 1 for none, which makes the mean of nothing 0."""
    return np.asarray(np.maximum(mask.sum(1, keepdims=True) if mask.ndim else x.shape[1], 1))


def _extreme(pick: np.ufunc) -> Callable[[Array, Array], Array]:
    def reduce(x: Array, mask: Array) -> Array:
        if not x.shape[1]:
            return np.zeros((len(x), 1))
        if not mask.ndim:
            return np.asarray(pick.reduce(x, 1, keepdims=True))
        return np.where(mask[:, :1], pick.reduce(np.where(mask, x, x[:, :1]), 1, keepdims=True), 0)

    return reduce


def _l2(x: Array, mask: Array) -> Array:
    return np.asarray(np.sqrt(_sum(wide(x) ** 2, mask)))


REDUCERS = {
    "Sum": Reducer("sum", _sum, lambda x, y, mask: mask, "number"),
    "Mean": Reducer(
        "mean", lambda x, mask: _sum(x, mask) / _count(x, mask), lambda x, y, mask: mask / _count(x, mask)
    ),
    "Max": Reducer("maximum", _extreme(np.maximum), lambda x, y, mask: (x == y) & mask, "number"),
    "Min": Reducer("minimum", _extreme(np.minimum), lambda x, y, mask: (x == y) & mask, "number"),
    "L1": Reducer("sum of magnitudes", lambda x, mask: _sum(np.abs(x), mask), lambda x, y, mask: np.sign(x)),
    "L2": Reducer("Euclidean norm", _l2, lambda x, y, mask: np.where(y > 0, x / y, 0)),
}


class Reduction(Operator):
    """Every reduction works on a matrix with a row for each output and the reduced axes along it."""

    def guess_type(self, given: DType | None) -> DType | None:
        return given

    @property
    def kind(self) -> str:
        """Its row in `REDUCERS`."""
        raise NotImplementedError

    def reduced_axes(self, ndim: int) -> Shape:
        raise NotImplementedError

    def reference(self, x: Array, lengths: Array | None = None) -> Array:
        rows = self._rows(x)
        return REDUCERS[self.kind].reduce(rows, _mask(rows, lengths))

    def backward(self, x: Array, dy: Array, y: Array | None = None, lengths: Array | None = None) -> Array:
        rows, dy = self._rows(x), dy.reshape(-1, 1)
        slope = self._slope(rows, y, lengths)
        dx = np.where(slope, dy, 0) if slope.dtype == bool else dy * slope
        return self._unrows(np.broadcast_to(dx, rows.shape), x.shape)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        x, along = self._rows(given["x"]), self._rows(wide(v["x"]))
        slope = self._slope(x, given.get("y"), given.get("lengths"))
        tangent = (along * slope).sum(1, keepdims=True)
        if self.kind != "L2":  # the others are piecewise linear
            return {"dy": tangent}
        y, dy = (given[name].reshape(-1, 1) for name in ("y", "dy"))
        curve = np.where(y > 0, dy * (along - slope * tangent) / y, 0)
        return {"dy": tangent, "x": self._unrows(curve, given["x"].shape)}

    def _slope(self, rows: Array, y: Array | None, lengths: Array | None) -> Array:
        column = rows[:, :1] if y is None else y.reshape(-1, 1)
        return np.asarray(REDUCERS[self.kind].slope(rows, column, _mask(rows, lengths)))

    def _order(self, ndim: int) -> list[int]:
        reduced = self.reduced_axes(ndim)
        return [axis for axis in range(ndim) if axis not in reduced] + list(reduced)

    def _rows(self, x: Array) -> Array:
        moved, kept = x.transpose(self._order(x.ndim)), x.ndim - len(self.reduced_axes(x.ndim))
        return moved.reshape(math.prod(moved.shape[:kept]), math.prod(moved.shape[kept:]))

    def _unrows(self, rows: Array, shape: Shape) -> Array:
        order = self._order(len(shape))
        return rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _mask(rows: Array, lengths: Array | None) -> Array:
    if lengths is None:
        return np.array(True)
    require_in_range("lengths", lengths, rows.shape[1] + 1)
    return np.asarray(np.arange(rows.shape[1]) < lengths.reshape(-1, 1))


class OverAxes(Operator):
    """Reduces over `axes`, by default all of them."""

    axes: tuple[int, ...] = ()
    keepdims: bool = True

    def reduced_axes(self, ndim: int) -> Shape:
        return tuple(sorted({canonical_axis(axis, ndim) for axis in self.axes} or range(ndim)))

    def reduced(self, x: Spec) -> Spec:
        return x.without(self.reduced_axes(x.ndim), self.keepdims)


class AxesReduction(OverAxes, Reduction):
    def infer(self, x: Spec) -> Spec:
        return self.reduced(x)


class EndReduction(Reduction):
    """Reduces over the first or last `num_reduce_dim` axes. `lengths` gives each output a shorter run."""

    front: ClassVar[bool]

    num_reduce_dim: int = 1

    def reduced_axes(self, ndim: int) -> Shape:
        count = self.num_reduce_dim
        require(0 <= count <= ndim, f"num_reduce_dim is {count}, but x has {ndim} axes")
        return tuple(range(count) if self.front else range(ndim - count, ndim))

    def infer(self, x: Spec, lengths: Spec | None = None) -> Spec:
        y = x.without(self.reduced_axes(x.ndim))
        require_size(y.size, lengths=lengths)
        return y

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        x, dy = given["x"], given["dy"]
        if x.ndim == 1 and x.dtype == np.int64 and dy.dtype != np.int64:  # old nets pass x's shape, not x
            return {"x": dy.like(x.values())}
        return {} if x.dtype == dy.dtype else {"x": dy.like(x.shape)}

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return inputs[0].size


@operator("x -> y", gradient="x dy -> dx")
class SumElements(Reduction):
    """The sum of all values, or with `average` their mean."""

    average: bool = False

    @property
    def kind(self) -> str:
        return "Mean" if self.average else "Sum"

    def reduced_axes(self, ndim: int) -> Shape:
        return tuple(range(ndim))

    def infer(self, x: Spec) -> Spec:
        return x.like(())


class MatrixMax(Reduction):
    """The maximum along one axis of each matrix in a batch."""

    kind = "Max"
    along: ClassVar[int]

    def reduced_axes(self, ndim: int) -> Shape:
        return (self.along,)

    def infer(self, x: Spec) -> Spec:
        require(x.ndim == 3, f"x should be a batch of matrices, got shape {x.shape}")
        return x.without([self.along])


def _register() -> None:
    for name, noun, along in (("RowwiseMax", "row", 2), ("ColwiseMax", "column", 1)):
        row = table_row(name, MatrixMax, f"The maximum of each {noun} of a batch of matrices.", along=along)
        operator("x -> y", gradient="x y dy -> dx")(row)
    for kind, reducer in REDUCERS.items():
        doc = f"The {reducer.noun} over `axes`, by default all of them."
        row = table_row(f"Reduce{kind}", AxesReduction, doc, kind=kind, types=reducer.types)
        operator("x -> y", gradient="dy x y -> dx")(row)
    for kind, saved in (("Sum", "x:any"), ("Mean", "x:any"), ("Max", "x y")):
        for end, word in (("Front", "first"), ("Back", "last")):
            doc = (
                f"The {REDUCERS[kind].noun} over the {word} `num_reduce_dim` axes, up to `lengths` if given."
            )
            members = {"kind": kind, "types": REDUCERS[kind].types, "front": end == "Front"}
            row = table_row(f"Reduce{end}{kind}", EndReduction, doc, **members)
            operator("x lengths:int? -> y", gradient=f"dy {saved} lengths:int? -> dx")(row)


_register()
REDUCTIONS = types_derived_from(Reduction)
