"""ONNX's operators that read or write at indices, and those that find indices.

A negative index counts from the end of its axis.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value
from recaffe.operators.detection.boxes import areas, best_first, suppress
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    INT64,
    Array,
    Shape,
    Spec,
    canonical_axis,
    require,
    require_in_range,
    require_shape,
)

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Indexed(Operator):
    """Each index names a place on the leading axes of x, and so a slice of the others."""

    types = "any"
    foldable = True

    def picked(self, x: Spec, indices: Spec) -> Shape:
        """The shape of all those slices together."""
        raise NotImplementedError

    def places(self, x: Array, indices: Array) -> tuple[Array, ...]:
        """The same as NumPy's index."""
        raise NotImplementedError

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return outputs[0].size


class ByElement(Indexed):
    """An index stands for its own position, except along `axis`."""

    axis: int = 0

    def picked(self, x: Spec, indices: Spec) -> Shape:
        axis = canonical_axis(self.axis, x.ndim)
        fits = all(n <= m for k, (n, m) in enumerate(zip(indices.shape, x.shape)) if k != axis)
        require(fits and x.ndim == indices.ndim, f"indices of shape {indices.shape} do not fit x, {x.shape}")
        require(x.shape[axis] or not indices.size, f"there are indices, but axis {axis} of x is empty")
        return indices.shape

    def places(self, x: Array, indices: Array) -> tuple[Array, ...]:
        require_in_range("indices", indices, x.shape[self.axis], -x.shape[self.axis])
        places: list[Array] = list(np.indices(indices.shape, sparse=True))
        places[self.axis] = indices
        return tuple(places)


class ByTuple(Indexed):
    """The last axis of `indices` runs over the axes of x, after `batch_dims` that the two share."""

    batch_dims: int = 0

    def picked(self, x: Spec, indices: Spec) -> Shape:
        shared, fault = self.batch_dims, f"indices of shape {indices.shape} do not fit x, {x.shape}"
        require(0 <= shared < indices.ndim and indices.shape[:shared] == x.shape[:shared], fault)
        require((stop := shared + int(indices.shape[-1])) <= x.ndim, fault)
        require(all(x.shape[shared:stop]) or not indices.size, fault)
        return indices.shape[:-1] + x.shape[stop:]

    def places(self, x: Array, indices: Array) -> tuple[Array, ...]:
        columns = np.moveaxis(indices, -1, 0)
        for k, (column, size) in enumerate(zip(columns, x.shape[self.batch_dims :])):
            require_in_range(f"indices[..., {k}]", np.asarray(column), size, -size)
        return *np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims], *columns


class Reading(Indexed):
    def infer(self, x: Spec, indices: Spec) -> Spec:
        return x.like(self.picked(x, indices))

    def reference(self, x: Array, indices: Array) -> Array:
        return np.broadcast_to(x[self.places(x, indices)], self.picked(Spec.of(x), Spec.of(indices)))


class Writing(Indexed):
    """Where indices repeat, the last wins, unless there is a `reduction`."""

    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        require(self.reduction == "none" or x.dtype.kind != "O", "cannot reduce strings")
        require_shape("updates", updates, self.picked(x, indices))
        return x.like()

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        # The extra axis gives even an empty tuple something to index.
        y, own = x[None].copy(), self.places(x, indices)
        places = np.zeros(() if own else indices.shape[:-1], INT64), *own
        if self.reduction == "none":
            y[places] = updates
        else:
            _REDUCTIONS[self.reduction].at(y, places, updates)
        return y


@operator("x indices:int -> y")
class OnnxGatherElements(Reading, ByElement):
    """For each index, the value of x at its own position, but along `axis` at that index."""


@operator("x indices:int -> y")
class OnnxGatherND(Reading, ByTuple):
    """The slices of x at the tuples in the last axis of `indices`, for each of `batch_dims` shared axes."""


@operator("x indices:int updates -> y")
class OnnxScatterElements(Writing, ByElement):
    """x, with `updates` written where OnnxGatherElements would read."""


@operator("x indices:int updates -> y")
class OnnxScatterND(Writing, ByTuple):
    """x, with `updates` written where OnnxGatherND would read."""


@operator("x -> y")
class OnnxNonZero(Operator):
    """The positions of the values that are not 0, with a row for each axis."""

    types = "any"
    chooses = True

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return self.infer_by_running(x) if x.size else (Spec((x.ndim, 0), INT64),)

    def reference(self, x: Array) -> tuple[Array]:
        return (np.array(x.nonzero(), INT64) if x.ndim else np.empty((0, int(bool(x))), INT64),)


@operator("x -> y first? inverse? counts?")
class OnnxUnique(Operator):
    """The different values of x, or its different slices along `axis`, in order or else as they first occur.

    Then where each first occurs, where each of x is among them, and how often each occurs.
    """

    types = "number"
    chooses = True

    axis: int | None = None
    sorted: bool = True

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        if self.axis is not None:
            canonical_axis(self.axis, x.ndim)
        return self.infer_by_running(x)

    def reference(self, x: Array) -> tuple[Array, ...]:
        y, first, inverse, counts = np.unique(x, True, True, True, self.axis)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        places = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
        return y.take(order, self.axis or 0), *(each.astype(INT64) for each in places)


@operator("boxes scores most:int overlap:float least:float? -> y")
class OnnxNonMaxSuppression(Operator):
    """The (image, class, box) of each box that no better one of its class overlaps by more than `overlap`.

    A class keeps its `most` best, of those that score above `least`. A box is two opposite corners, or with
    `center_point_box` its centre and its size.
    """

    chooses = True

    center_point_box: bool = False

    def infer(self, boxes: Spec, scores: Spec, *settings: Spec) -> tuple[Spec, ...]:
        require(scores.ndim == 3, f"scores should be (images, classes, boxes), got shape {scores.shape}")
        require_shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
        require_one_value(**dict(zip(("most", "overlap", "least"), settings)))
        require(
            0 <= settings[1].values()[0] <= 1, f"overlap must be from 0 to 1, got {settings[1].values()[0]}"
        )
        if not scores.size:
            return (Spec((0, 3), INT64),)
        return self.infer_by_running(boxes, scores, *settings)

    def reference(self, boxes: Array, scores: Array, *settings: Array) -> tuple[Array]:
        most, overlap, least = (*(each.item() for each in settings), -math.inf)[:3]
        a, b = boxes[..., :2], boxes[..., 2:]
        corners = (a - b / 2, a + b / 2) if self.center_point_box else (np.minimum(a, b), np.maximum(a, b))
        sides, rows = np.concatenate(corners, -1).swapaxes(1, 2), [np.empty((0, 3), INT64)]
        passes = scores > least
        for image, kind in np.argwhere(passes.any(2)).tolist() if most > 0 else ():
            found = np.flatnonzero(passes[image, kind])
            found = found[best_first(scores[image, kind, found])]
            kept = found[_survivors(sides[image].take(found, 1), overlap, int(most))]
            rows.append(np.column_stack(np.broadcast_arrays(image, kind, kept)))
        return (np.concatenate(rows, dtype=INT64),)


def _survivors(boxes: Array, overlap: float, most: int) -> Array:
    """In ONNX a box with no area overlaps nothing."""
    stays = ~(areas(boxes, 0) > 0)
    solid = np.flatnonzero(~stays)
    stays[solid[suppress(boxes.take(solid, 1), overlap, 0, most)]] = True
    return np.flatnonzero(stays)[:most]
