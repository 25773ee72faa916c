"""Ragged batches. Rows lie one after another, and `lengths` or `segment_ids` says whose they are."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle, NoGradient, Operator
from recaffe.operators.checks import require_per_row, require_positive, row_count, vector_size
from recaffe.operators.registry import operator, operator_type
from recaffe.operators.spec import FLOAT32, INT32, INT64, Array, Spec, require, require_in_range
from recaffe.operators.tensor.gathering import MOST_ROWS, rows_reached
from recaffe.proto import OperatorError


def checked_total(lengths: Array, rows: int | None = None) -> int:
    """The sum of `lengths`, which must be `rows` if that is given."""
    require_in_range("lengths", lengths, MOST_ROWS)
    ends = np.cumsum(lengths, dtype=INT64)
    total = int(ends[-1]) if ends.size else 0
    require(total <= MOST_ROWS, f"lengths add up to {total}, which is more than int32 can count")
    if rows is None or total == rows:
        return total
    require(ends.size, f"lengths is empty, but should add up to {rows}")
    at = min(int(np.searchsorted(ends, rows, "right")), ends.size - 1)
    raise OperatorError(
        f"lengths should add up to {rows}, but lengths[{at}] is {lengths[at]} and brings them to {ends[at]}"
    )


def require_sorted(ids: Array) -> None:
    for at in np.flatnonzero(ids[1:] < ids[:-1])[:1] + 1:
        raise OperatorError(f"segment_ids[{at}] is {ids[at]}, after {ids[at - 1]}; they should be sorted")


def starts_of(lengths: Array) -> Array:
    return np.asarray(np.cumsum(lengths, dtype=INT64) - lengths)


def ids_of(lengths: Array) -> Array:
    """Each row's segment."""
    return np.repeat(np.arange(lengths.size), lengths)


def positions_of(lengths: Array) -> Array:
    """Each row's place within its segment."""
    starts = np.repeat(starts_of(lengths), lengths)
    return np.asarray(np.arange(starts.size) - starts)


def falling_order(values: Array, ids: Array) -> Array:
    """Each segment's rows from its largest value down. NaN comes first, and ties stay in order."""
    return np.lexsort((-values, ~np.isnan(values), ids))


def _total(lengths: Spec) -> int:
    vector_size("lengths", lengths)
    return checked_total(lengths.array())


@operator("lengths:int -> y")
class LengthsToSegmentIds(Operator):
    """The segment of each row: [2, 0, 1] gives [0, 0, 2]."""

    def infer(self, lengths: Spec) -> Spec:
        return Spec((_total(lengths),), INT32)

    def reference(self, lengths: Array) -> Array:
        return ids_of(lengths)


@operator("lengths:int -> y")
class LengthsRangeFill(NoGradient, LengthsToSegmentIds):
    """The place of each row within its segment: [2, 0, 1] gives [0, 1, 0]."""

    def reference(self, lengths: Array) -> Array:
        return positions_of(lengths)


@operator("lengths:int -> y")
class LengthsToWeights(Operator):
    """For each row, 1 / (the length of its segment) ** `power`."""

    power: float = 0.5

    def infer(self, lengths: Spec) -> Spec:
        return Spec((_total(lengths),), FLOAT32)

    def reference(self, lengths: Array) -> Array:
        return np.repeat(lengths.astype(float) ** -self.power, lengths)


@operator("lengths:int -> y")
class LengthsToOffsets(Operator):
    """Where each segment starts, and with `include_last_offset` where the last one ends."""

    include_last_offset: bool = False

    def infer(self, lengths: Spec) -> Spec:
        return Spec((vector_size("lengths", lengths) + self.include_last_offset,), INT32)

    def reference(self, lengths: Array) -> Array:
        total = checked_total(lengths)
        return np.append(starts_of(lengths), total) if self.include_last_offset else starts_of(lengths)


@operator("lengths:int -> y")
class LengthsToRanges(Operator):
    """A row of (start, length) for each segment."""

    def infer(self, lengths: Spec) -> Spec:
        return Spec((vector_size("lengths", lengths), 2), INT32)

    def reference(self, lengths: Array) -> Array:
        checked_total(lengths)
        return np.stack([starts_of(lengths), lengths], 1)


@operator("lengths:int -> y")
class LengthsToShape(Operator):
    """(how many segments, their length), for segments that all have one length."""

    def infer(self, lengths: Spec) -> Spec:
        vector_size("lengths", lengths)
        return Spec((2,), INT32)

    def reference(self, lengths: Array) -> Array:
        checked_total(lengths)
        for at in np.flatnonzero(lengths != lengths[:1])[:1]:
            raise OperatorError(f"lengths[{at}] is {lengths[at]}, but lengths[0] is {lengths[0]}")
        return np.array([lengths.size, lengths.max(initial=0)])


@operator("segment_ids:int like:any? -> y")
class SegmentIdsToLengths(Operator):
    """How often each id occurs among sorted ones, for as many ids as `like` has rows, if it is given."""

    def infer(self, segment_ids: Spec, like: Spec | None = None) -> Spec:
        vector_size("segment_ids", segment_ids)
        return Spec((row_count("like", like) if like else rows_reached("segment_ids", segment_ids),), INT32)

    def reference(self, segment_ids: Array, like: Array | None = None) -> Array:
        require_in_range("segment_ids", segment_ids, MOST_ROWS if like is None else len(like))
        require_sorted(segment_ids)
        return np.bincount(segment_ids, minlength=0 if like is None else len(like))


@operator("segment_ids:int like:any? -> y")
class SegmentIdsToRanges(SegmentIdsToLengths):
    """A row of (start, length) for each id, among sorted ones."""

    def infer(self, segment_ids: Spec, like: Spec | None = None) -> Spec:
        return Spec((*super().infer(segment_ids, like).shape, 2), INT32)

    def reference(self, segment_ids: Array, like: Array | None = None) -> Array:
        ranges = LengthsToRanges().reference(super().reference(segment_ids, like))
        ranges[ranges[:, 0] == segment_ids.size] = 0  # as in Caffe2, for those after the last id
        return ranges


@operator("x lengths:int -> y")
class LengthsTile(Operator):
    """Each row of x, as many times as `lengths` says."""

    types = "any"

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        require_per_row(row_count("x", x), lengths=lengths)
        return x.like((_total(lengths), *x.shape[1:]))

    def reference(self, x: Array, lengths: Array) -> Array:
        return np.repeat(x, lengths, 0)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(operator_type("LengthsSum")(), g.dy, g.inputs[1])]


@operator("x lengths:int indices:int -> y")
class LengthsGather(Operator):
    """The rows of the segments at `indices`, one segment after another."""

    types = "any"

    def infer(self, x: Spec, lengths: Spec, indices: Spec) -> Spec:
        require_in_range("indices", indices.array(), vector_size("lengths", lengths))
        checked_total(lengths.array(), row_count("x", x))
        return x.like((checked_total(lengths.array()[indices.array().ravel()]), *x.shape[1:]))

    def reference(self, x: Array, lengths: Array, indices: Array) -> Array:
        starts, chosen = starts_of(lengths)[indices.ravel()], lengths[indices.ravel()]
        rows: Array = np.repeat(starts, chosen) + positions_of(chosen)
        return x.take(rows, 0)


@operator("x lengths:int -> y")
class LengthsPad(Operator):
    """Each segment, followed by rows of `padding_value` up to `target_length`."""

    types = "number"

    target_length: int = 0
    padding_value: float = 0.0

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        require_positive("target_length", self.target_length)
        rows, count = row_count("x", x), vector_size("lengths", lengths)
        require(count or not rows, f"lengths is empty, but should add up to {rows}")
        return x.like((count * self.target_length, *x.shape[1:]))

    def reference(self, x: Array, lengths: Array) -> Array:
        require_in_range("lengths", lengths, self.target_length + 1)
        checked_total(lengths, len(x))
        y = np.full((lengths.size, self.target_length, *x.shape[1:]), self.padding_value, x.dtype)
        y[ids_of(lengths), positions_of(lengths)] = x
        return y
