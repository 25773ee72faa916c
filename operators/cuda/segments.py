"""Looking rows up, and adding rows together by segment or by index, with their gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import stored, write_outputs
from recaffe.operators.cuda.indices import along, checked_indices, picked, ranks, rows_at, sort, starts_of
from recaffe.operators.cuda.launch import CUDA, OptionalTensor, optional, per_element, read
from recaffe.operators.cuda.movement import as_bits, forward_of, zeros
from recaffe.operators.cuda.scalars import INFINITY, ONE, ZERO, Divisor, Pointer, divide, f32, larger, narrow
from recaffe.operators.cuda.source import positions, take
from recaffe.operators.cuda.templates import PerElement, add_compensated
from recaffe.operators.registry import operator_type, types_derived_from
from recaffe.operators.sparse.segments import REDUCERS, Segmented, SegmentGradient, SegmentReduction
from recaffe.operators.spec import FLOAT32, INT64, Shape
from recaffe.operators.tensor.gathering import Gathering

_SUM, _MEAN, _MAX = range(3)
_KINDS = {"Sum": _SUM, "WeightedSum": _SUM, "Mean": _MEAN, "Max": _MAX}


class Members(NamedTuple):
    """The rows that go into the segments, in the order of those."""

    starts: Pointer
    total: int
    rows: Pointer
    weights: OptionalTensor


@PerElement
def _combine(i: int, x: Pointer, width: Divisor, members: Members, kind: int, y: Pointer) -> None:
    """A thread has one column of one segment, so a warp reads each row in one piece."""
    segment, column = divide(i, width)
    start, stop = members.starts[segment], min(members.starts[segment + 1], members.total)
    running, largest = (ZERO, ZERO), -INFINITY
    for k in range(start, stop):
        value = x[narrow(members.rows[k] * width.size + column)] * read(members.weights, k)
        running, largest = add_compensated(running, value), larger(largest, value)
    total = running[0] / f32(stop - start) if kind == _MEAN else largest if kind == _MAX else running[0]
    y[i] = total if start < stop else ZERO


def _combined(ctx: LoweringContext, x: Buffer, members: Members, kind: int = _SUM) -> Sequence[Buffer]:
    y = Buffer.new(ctx.outputs[0].shape)
    per_element(ctx, _combine, y.size, x, Divisor.of(y.size // (members.starts.size - 1)), members, kind, y)
    return [y]


def _by_index(ctx: LoweringContext, targets: Buffer, count: int) -> Members:
    """Row k goes to `targets[k]`, which is one of `count`."""
    keys, places = sort(ctx, targets)
    return Members(ranks(ctx, keys, 0, count + 1), keys.size, places, optional(ctx, None, ONE))


def _picks(op: Gathering, ctx: LoweringContext, shape: Shape, indices: Buffer) -> tuple[Shape, Any]:
    """x as (outer, length, inner), and checked indices that broadcast along the first and the last."""
    axis = op.axis % len(shape)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    sets = outer if op.match_outer else 1
    given = tensor(indices.reshaped(sets, indices.size // sets, 1)).astype(INT64)
    given = np.where(given < 0, given + length, given) if op.wraps else given
    return (outer, length, inner), tensor(checked_indices(ctx, given, length))


@CUDA.kernel("Gather", "BatchGather", any_type=True)
def gather(op: Gathering, ctx: LoweringContext) -> Sequence[Buffer]:
    x, indices = ctx.inputs
    shape, picks = _picks(op, ctx, x.shape, indices)
    y = stored(ctx, picked(as_bits(x).reshaped(*shape), picks))
    return [replace(y, dtype=x.dtype).reshaped(*ctx.outputs[0].shape)]


@CUDA.kernel("BatchGatherGradient")
def gather_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    x, indices, dy = ctx.inputs
    (outer, length, _), picks = _picks(forward_of(op), ctx, x.shape, indices)
    targets = stored(ctx, positions((outer, 1, 1), (length, 0, 0)) + picks)
    return _combined(ctx, dy, _by_index(ctx, targets, outer * length))


@CUDA.kernel("SparseToDense", any_type=True, takes_empty=True)
def sparse_to_dense(op: Any, ctx: LoweringContext) -> Sequence[Buffer] | None:
    (indices, values, *_), shape = ctx.inputs, ctx.outputs[0].shape
    if values.dtype != FLOAT32:
        return None
    if not indices.size:
        return [zeros(ctx, shape)]
    return _combined(ctx, values, _by_index(ctx, checked_indices(ctx, tensor(indices), shape[0]), shape[0]))


def _types(base: type[Segmented]) -> list[str]:
    """Sorted ids give a shape that depends on them, so those operators run between partitions."""
    kinds: dict[str, Any] = {name: operator_type(name) for name in types_derived_from(base)}
    return [
        name
        for name, kind in kinds.items()
        if ("lengths" in kind.ports or not kind.in_order) and "by_position" not in kind.ports
    ]


@CUDA.kernel(*_types(SegmentReduction), takes_empty=True)
def reduce_segments(op: SegmentReduction, ctx: LoweringContext) -> Sequence[Buffer] | None:
    given, (count, *_) = op.named(ctx.inputs), ctx.outputs[0].shape
    x, entries = given["x"], given.get("indices", given["x"]).shape[0]
    if entries and not x.size:
        return None
    rows = checked_indices(ctx, tensor(given["indices"]), x.shape[0]) if "indices" in given else None
    if "lengths" in given:
        starts, weights = starts_of(ctx, given["lengths"], entries), given.get("weights")
        rows = rows or stored(ctx, along((entries,), 0))
    else:
        starts, _, places, _ = _by_index(
            ctx, checked_indices(ctx, tensor(given["segment_ids"]), count), count
        )
        weights = stored(ctx, take(given["weights"], tensor(places))) if "weights" in given else None
        rows = stored(ctx, take(rows, tensor(places))) if rows else places
    return _combined(ctx, x, Members(starts, entries, rows, optional(ctx, weights, ONE)), _KINDS[op.kind])


def _segment_ids(
    op: Segmented, ctx: LoweringContext, given: Mapping[str, Buffer]
) -> tuple[Any, Buffer | None]:
    """The segment of each row and, if the gradient needs their sizes, where the segments start."""
    count, entries = given["dy"].shape[0], ctx.outputs[0].shape[0]
    if "lengths" in given:
        starts = starts_of(ctx, given["lengths"], entries)
        return tensor(ranks(ctx, starts[1:count], 1, entries)), starts
    ids = checked_indices(ctx, tensor(given["segment_ids"]), count)
    return tensor(ids), _by_index(ctx, ids, count).starts if op.kind == "Mean" else None


@CUDA.kernel(*_types(SegmentGradient))
def segment_gradient(op: SegmentGradient, ctx: LoweringContext) -> Sequence[Buffer]:
    given, slope = op.named(ctx.inputs), REDUCERS[op.kind].slope
    ids, starts = _segment_ids(op, ctx, given)
    dx, x = rows_at(given["dy"], ids), None
    if "x" in given and ("y" in given or "weights" in given):
        rows = (
            tensor(checked_indices(ctx, tensor(given["indices"]), given["x"].shape[0]))
            if "indices" in given
            else None
        )
        x = tensor(given["x"]).reshape(dx.shape) if rows is None else rows_at(given["x"], rows)
    if slope and starts:
        sizes = np.maximum(take(starts, ids + 1) - take(starts, ids), 1).astype(FLOAT32).reshape(ids.size, 1)
        return write_outputs(ctx, [dx * slope(x, rows_at(given["y"], ids) if "y" in given else None, sizes)])
    if "weights" not in given:
        return write_outputs(ctx, [dx])
    return write_outputs(
        ctx, [dx * tensor(given["weights"]).reshape(ids.size, 1), *([] if x is None else [(dx * x).sum(1)])]
    )
