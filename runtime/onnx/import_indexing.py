"""Import rules for operators on indices. Most are put together from a few, and so use their kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import require
from recaffe.operators.spec import FLOAT32, canonical_axis
from recaffe.runtime.onnx.files import numpy_type
from recaffe.runtime.onnx.reader import RULES, Known, Reader, constant, ints, rule

RULES |= {
    "GatherElements": lambda g, x, indices, *, axis: g("OnnxGatherElements", x, indices, axis=axis),
    "GatherND": lambda g, x, indices, *, batch_dims=0: g("OnnxGatherND", x, indices, batch_dims=batch_dims),
    "NonZero": lambda g, x: g.once("OnnxNonZero", x),  # each ends a partition, and exporters repeat them
    "Unique": lambda g, x, **settings: g.several("OnnxUnique", 4, x, **settings),
}


def _scatter(
    kind: str, g: Reader, x: Known, indices: Known, updates: Known, *, reduction: str = "none", **axis: int
) -> Known:
    if reduction != "mean":
        return g(kind, x, indices, updates, reduction=reduction, **axis)
    dtype = x.element if x.is_float and x.element.itemsize > 2 else np.float64
    total, count = (
        g(kind, own, indices, others, reduction="add", **axis)
        for own, others in (
            [g.cast(v, dtype) for v in (x, updates)],
            [g.full(v, 1, dtype) for v in (x, updates)],
        )
    )
    mean = g("Div", total, count)
    return g.cast(mean if x.is_float else g("Floor", mean), x.element)


RULES |= {f"Scatter{form}": functools.partial(_scatter, f"OnnxScatter{form}") for form in ("Elements", "ND")}
RULES["Scatter"] = RULES["ScatterElements"]


@rule("Compress")
def _compress(g: Reader, x: Known, condition: Known, *, axis: int | None = None) -> Known:
    indices = g("FlattenToVec", g("OnnxNonZero", condition))
    return g("Gather", g("FlattenToVec", x) if axis is None else x, indices, axis=axis or 0)


def _positions(g: Reader, count: Known, later_axes: int = 0) -> Known:
    """0, 1, 2 and so on, along an axis that has that many after it."""
    return g("Reshape", g("Range", count), shape=[-1, *[1] * later_axes])


def _later_axes(g: Reader, x: Known, axis: int, added: int = 0) -> tuple[Known, int]:
    """x, and how many axes follow `axis` once it has `added` more."""
    if axis < 0:
        return x, -1 - axis
    return g.checked(x), x.rank + added - 1 - canonical_axis(axis, x.rank + added)


def _diagonals(g: Reader, x: Known) -> Known:
    """For each place in the last two axes, how far it is above the main diagonal."""
    return g("Sub", _positions(g, g.size(x, -1)), _positions(g, g.size(x, -2), 1))


@rule("Trilu")
def _triangle(g: Reader, x: Known, k: Known | None = None, *, upper: int) -> Known:
    return g.where(g("GE" if upper else "LE", _diagonals(g, x), k or ints(0)), x, constant(0, x.element))


@rule("EyeLike")
def _eye(g: Reader, x: Known, *, k: int, dtype: int | None = None) -> Known:
    return g.cast(g("EQ", _diagonals(g, x), ints(k)), numpy_type(dtype) if dtype else x.element)


def _is_at(g: Reader, indices: Known, depth: Known, later_axes: int) -> Known:
    return g("EQ", g("OnnxUnsqueeze", indices, ints([-1 - later_axes])), _positions(g, depth, later_axes))


@rule("OneHot")
def _one_hot(g: Reader, indices: Known, depth: Known, values: Known, *, axis: int) -> Known:
    indices, later = _later_axes(g, indices, axis, 1)
    indices, depth = g.cast(indices, np.int64), g("Reshape", g.cast(depth, np.int64), shape=())
    if g.opset >= 11:
        indices = g("Add", indices, g("Mul", g.cast(g("LT", indices, ints(0)), np.int64), depth))
    return g("Gather", values, g.cast(_is_at(g, indices, depth, later), np.int64))


@rule("Hardmax")
def _hardmax(g: Reader, x: Known, *, axis: int) -> Known:
    rows, later = _later_axes(g, x, axis) if g.opset >= 13 else (g("Flatten", x, axis=axis), 0)
    largest = g("ArgMax", rows, axis=-1 - later, keepdims=False)
    return g("ResizeLike", g.cast(_is_at(g, largest, g.size(rows, -1 - later), later), x.element), x)


def _along(g: Reader, vector: Known, axis: int, rank: int) -> Known:
    return g("Reshape", vector, shape=[-1 if k == axis else 1 for k in range(rank)])


@rule("ReverseSequence")
def _reverse_sequences(g: Reader, x: Known, lengths: Known, *, batch_axis: int, time_axis: int) -> Known:
    require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1")
    x = g.checked(x)
    steps = _along(g, g("Range", g.size(x, time_axis)), time_axis, x.rank)
    back = g("Sub", _along(g, g("Sub", lengths, ints(1)), batch_axis, x.rank), steps)
    indices = g("Expand", g.where(g("LT", back, ints(0)), steps, back), g("Shape", x))
    return g("OnnxGatherElements", x, indices, axis=time_axis)


@rule("TensorScatter")
def _write_cache(
    g: Reader, cache: Known, update: Known, starts: Known | None = None, *, axis: int, mode: str
) -> Known:
    cache = g.checked(cache)
    axis = canonical_axis(axis, cache.rank)
    places = _along(g, g("Range", g.size(update, axis)), axis, cache.rank)
    places = g("Add", places, _along(g, starts, 0, cache.rank)) if starts else places
    places = g("OnnxMod", places, g.size(cache, axis)) if mode == "circular" else places
    return g("OnnxScatterElements", cache, g("Expand", places, g("Shape", update)), update, axis=axis)


@rule("MaxUnpool")
def _unpool(
    g: Reader, x: Known, indices: Known, shape: Known | None = None, *, kernel_shape: Sequence[int],
    strides: Sequence[int] = (), pads: Sequence[int] = (),
) -> Known:  # fmt: skip
    """The indices count through the whole tensor that was pooled, which has this `shape` if one is given."""
    strides, cut = strides or [1] * len(kernel_shape), np.reshape(pads or [0, 0], (2, -1)).sum(0)
    extra = np.subtract(kernel_shape, strides) - cut
    shape = shape or g("Add", g("Mul", g("Shape", x), ints([1, 1, *strides])), ints([0, 0, *extra]))
    zeros = g("Expand", constant(0, x.element), shape)
    flat = (g("FlattenToVec", each) for each in (zeros, indices, x))
    return g("ResizeLike", g("OnnxScatterElements", *flat), zeros)


@rule("NonMaxSuppression")
def _suppress(
    g: Reader, boxes: Known, scores: Known, most: Known | None = None, overlap: Known | None = None,
    least: Known | None = None, **form: Any,
) -> Known:  # fmt: skip
    settings = most or ints(0), overlap or constant(0, FLOAT32), least
    return g("OnnxNonMaxSuppression", boxes, scores, *settings, **form)


@rule("GridSample")
def _grid_sample(g: Reader, x: Known, grid: Known, *, mode: str, **settings: Any) -> Known:
    return g("OnnxGridSample", x, grid, mode=mode.removeprefix("bi"), **settings)


@rule("DFT")
def _fourier(
    g: Reader, x: Known, length: Known | None = None, axis: Known | None = None, **form: int
) -> Known:
    return g("OnnxDFT", x, axis or ints(-2), length, **form)


@rule("STFT")
def _short_time_fourier(
    g: Reader, x: Known, step: Known, window: Known | None = None, length: Known | None = None, *,
    onesided: int,
) -> Known:  # fmt: skip
    whole = g.size(x, 1)
    length = g.cast(length, np.int64) if length else g.size(window, 0) if window else whole
    starts = g("Range", ints(0), g("Add", g("Sub", whole, length), ints(1)), g.cast(step, np.int64))
    samples = g("Reshape", x, shape=[0, 0, -1], allowzero=False)  # exporters leave out the last axis
    frames = g("Gather", samples, g("Add", g("ExpandDims", starts, dims=[1]), g("Range", length)), axis=1)
    if window:
        # Rounded products would cancel to exactly 0 in a quiet bin, whose phase a vocoder takes as 0 / 0.
        frames = g("Mul", g.cast(frames, np.float64), g("ExpandDims", g.cast(window, np.float64), dims=[1]))
    y = g("OnnxDFT", frames, ints(2), onesided=onesided)
    y = g.cast(y, x.element) if window else y
    if y.array is None:
        y.dtype, y.sizes = x.dtype, (x.size(0), None, None, 2)
    return y
