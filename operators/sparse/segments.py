"""Reducing each segment of a ragged batch to one row. The Sparse forms first look the rows up in a table."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from recaffe.operators.arrays import along_rows, combine_rows
from recaffe.operators.base import Backward, GradientSlice, Handle, Operator, named_tensors
from recaffe.operators.checks import row_count, vector_size
from recaffe.operators.registry import operator, operator_type, table_row
from recaffe.operators.signature import by_name
from recaffe.operators.spec import (
    FLOAT16,
    FLOAT32,
    Array,
    Spec,
    require,
    require_in_range,
    require_shape,
    wide,
)
from recaffe.operators.tensor.gathering import rows_reached
from recaffe.operators.tensor.lengths import checked_total, ids_of, positions_of, require_sorted


class Reducer(NamedTuple):
    """`n` is the number of rows in the segment. A segment with none gives 0."""

    noun: str
    combine: np.ufunc
    finish: Callable[[Array, Array], Array] = lambda total, n: total
    slope: Callable[[Any, Any, Array], Array] | None = None  # dy/dx, from x, y and n, if it is not 1


REDUCERS = {
    "Sum": Reducer("sum", np.add),
    "WeightedSum": Reducer("weighted sum", np.add),
    "Mean": Reducer("mean", np.add, lambda total, n: total / n, lambda x, y, n: 1 / n),
    "Max": Reducer("maximum", np.maximum, slope=lambda x, y, n: x == y),
    "LogSumExp": Reducer("log of the sum of exponentials", np.logaddexp, slope=lambda x, y, n: np.exp(x - y)),
    "LogMeanExp": Reducer(
        "log of the mean of exponentials",
        np.logaddexp,
        lambda total, n: total - np.log(n),
        lambda x, y, n: np.exp(x - y) / n,
    ),
}


class Segmented(Operator):
    """What the reductions and their gradients share. Each reads its inputs by the names of its ports."""

    kind: ClassVar[str]
    in_order: ClassVar[bool] = True  # whether segment_ids must be sorted

    grad_on_weights: bool = False
    num_segments: int = -1  # for unsorted ids; by default, just enough

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return by_name(self.signature.inputs, inputs)

    def entries(self, given: Mapping[str, Spec]) -> int:
        """How many rows go into the segments. Each input that has a value for each row must agree."""
        counts = {n: vector_size(n, given[n]) for n in ("indices", "weights", "segment_ids") if n in given}
        if "x" in given and "indices" not in given:
            counts["x"] = row_count("x", given["x"])
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        require(
            all(a == b for a, b in itertools.pairwise(counts.values())),
            f"the inputs should have as many rows as each other: {found}",
        )
        return max(counts.values()) if counts else checked_total(given["lengths"].array())

    def segments(self, given: Mapping[str, Array]) -> tuple[Array, Array]:
        """The segment of each row, and the size of each segment, taken as 1 for an empty one."""
        specs = {name: Spec.of(x) for name, x in given.items()}
        count = len(given["dy"]) if "dy" in given else self.segment_count(specs)
        if "lengths" in given:
            checked_total(given["lengths"], self.entries(specs))
            ids = ids_of(given["lengths"])
        else:
            ids = given["segment_ids"]
            require_in_range("segment_ids", ids, count)
            if self.in_order:
                require_sorted(ids)
        return ids, np.maximum(np.bincount(ids, minlength=count), 1).astype(FLOAT32)

    def segment_count(self, given: Mapping[str, Spec]) -> int:
        if "lengths" in given:
            return vector_size("lengths", given["lengths"])
        chosen = self.num_segments >= 0 and not self.in_order
        return self.num_segments if chosen else rows_reached("segment_ids", given["segment_ids"])


class SegmentReduction(Segmented):
    looks_up = True
    # Its gradient operator, and the one that gives the weights' gradient as well.
    gradients: ClassVar[Sequence[Any]] = ()

    def infer(self, *inputs: Spec) -> Spec:
        given, x = self.named(inputs), inputs[0]
        row_count("x", x)
        rows, count = self.entries(given), self.segment_count(given)
        require(count or not rows, f"there are {rows} rows, but no segments to put them in")
        half_table = x.dtype == FLOAT16 and "indices" in given  # stored small, but used in a float32 net
        return Spec((count, *x.shape[1:]), FLOAT32 if half_table else x.dtype)

    def reference(self, *inputs: Array) -> Array:
        given, reducer = self.named(inputs), REDUCERS[self.kind]
        (ids, sizes), rows = self.segments(given), _rows(given)
        if "weights" in given:
            rows = rows * along_rows(given["weights"], rows)
        return reducer.finish(combine_rows(reducer.combine, rows, ids, len(sizes)), along_rows(sizes, rows))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self.entries(self.named(inputs)) * math.prod(inputs[0].shape[1:])

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        both = self.grad_on_weights and self.kind == "WeightedSum"
        require(len(self.gradients) > both, "it has no gradient" + " for its weights" * both)
        op = self.gradients[both](**self.arguments())
        known = named_tensors(self, g.inputs, g.outputs) | {"dy": g.dy}
        dx, *dweights = g.emitter.emit(op, *(known[p.name] for p in op.signature.inputs), outputs=1 + both)
        return [GradientSlice(known["indices"], dx) if "indices" in known else dx, *dweights]


class SegmentGradient(Segmented):
    """`dx` has a row for each that went into a segment, so for a table it is a sparse gradient's values."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        given = self.named(inputs)
        dy, count = given["dy"], row_count("dy", given["dy"])
        for name, shape in (("lengths", (count,)), ("y", dy.shape)):
            if name in given:
                require_shape(name, given[name], shape)
        if "x" in given and ("y" in given or "weights" in given):  # otherwise only its rows are counted
            require_shape("x", given["x"], (row_count("x", given["x"]), *dy.shape[1:]))
        dx = dy.like((self.entries(given), *dy.shape[1:]))
        return (dx, given["weights"].like()) if len(self.signature.outputs) == 2 else (dx,)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        given, slope = self.named(inputs), REDUCERS[self.kind].slope
        ids, sizes = self.segments(given)
        dx = given["dy"].take(ids, 0)
        if slope:
            y = given["y"][ids] if "y" in given else None
            return (dx * slope(given.get("x"), y, along_rows(sizes[ids], dx)),)
        if "weights" not in given:
            return (dx,)
        dweights = [wide(dx * _rows(given)).sum(tuple(range(1, dx.ndim)))] if "x" in given else []
        return dx * along_rows(given["weights"], dx), *dweights


def _rows(given: Mapping[str, Array]) -> Array:
    rows = given["x"]
    if "indices" in given:
        require_in_range("indices", given["indices"], len(rows))
        rows = rows.take(given["indices"], 0)
    return rows.astype(FLOAT32) if rows.dtype == FLOAT16 else rows


def _gradient(name: str, kind: str, inputs: str, in_order: bool = True) -> Any:
    outputs = "dx dweights" if "weights" in inputs and " x" in inputs else "dx"
    doc = f"The gradient of each row that went into a segment's {REDUCERS[kind].noun}."
    row = table_row(f"{name}Gradient", SegmentGradient, doc, kind=kind, in_order=in_order)
    return operator(f"{inputs} -> {outputs}")(row)


def _reduction(prefix: str, kind: str, inputs: str, gradients: Sequence[Any], in_order: bool = True) -> None:
    rows = "the rows of the table x at `indices`" if "indices" in inputs else "the rows of x"
    doc = f"The {REDUCERS[kind].noun} over each segment of {rows}."
    row = table_row(prefix + kind, SegmentReduction, doc, kind=kind, in_order=in_order, gradients=gradients)
    operator(f"{inputs} -> y")(row)


def _register() -> None:
    """The gradients' names and the order of their inputs are those that saved training nets have."""
    for kind in ("Sum", "Mean", "WeightedSum"):
        weights = "weights:float" * (kind == "WeightedSum")
        for prefix, in_order in (("SortedSegment", True), ("UnsortedSegment", False)):
            grads = [_gradient(prefix + kind, kind, f"{weights} dy segment_ids:int", in_order)]
            _gradient(f"Sparse{prefix}{kind}", kind, f"{weights} dy segment_ids:int", in_order)
            _reduction(prefix, kind, f"x {weights} segment_ids:int", grads, in_order)
            _reduction(f"Sparse{prefix}", kind, f"x {weights} indices:int segment_ids:int", grads, in_order)

        start = f"{weights} dy lengths:int"
        dense = [_gradient(f"Lengths{kind}", kind, start)]
        sparse = [_gradient(f"SparseLengthsIndicesInGradient{kind}", kind, f"{start} indices:int")]
        _gradient(f"SparseLengths{kind}", kind, start)
        if weights:
            name, inputs = f"{kind}WithMainInput", f"{start} x:float"
            dense.append(_gradient(f"Lengths{name}", kind, inputs))
            sparse.append(_gradient(f"SparseLengthsIndicesInGradient{name}", kind, f"{inputs} indices:int"))
            _gradient(f"SparseLengths{name}", kind, f"{inputs} indices:int")
        else:
            dense = [_gradient(f"LengthsIndicesInGradient{kind}", kind, f"{start} x:any")]
        _reduction("Lengths", kind, f"x {weights} lengths:int", dense)
        _reduction("SparseLengths", kind, f"x {weights} indices:int lengths:int", sparse)

    grads = [_gradient("LengthsMaxWithMainInputAndForwardOutput", "Max", "y dy lengths:int x")]
    _reduction("Lengths", "Max", "x lengths:int", grads)
    _reduction("SparseLengths", "Max", "x indices:int lengths:int", [])
    for kind in ("Sum", "Mean", "Max", "LogSumExp", "LogMeanExp"):
        grads = [_gradient(f"SortedSegmentRange{kind}", kind, "x y dy segment_ids:int")]
        _reduction("SortedSegmentRange", kind, "x segment_ids:int", grads)


_register()


@operator("x by_position:float indices:int lengths:int -> y")
class SparseLengthsPositionalWeightedSum(SegmentReduction):
    """SparseLengthsWeightedSum, with a weight for each place within a segment."""

    kind = "Sum"

    def reference(self, *inputs: Array) -> Array:
        x, by_position, indices, lengths = inputs
        require_in_range("lengths", lengths, by_position.size + 1)
        checked_total(lengths, indices.size)
        weights = by_position.take(positions_of(lengths))
        return operator_type("SparseLengthsWeightedSum")()(x, weights, indices, lengths)[0]
