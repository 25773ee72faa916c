"""ONNX operators in their general forms, for imported models. Settings are tensors, as they are there.

The importer uses Caffe2's own operator wherever that means the same. These are for inference.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from recaffe.operators.arrays import mean_over
from recaffe.operators.base import Operator
from recaffe.operators.checks import require_divisor, require_one_value
from recaffe.operators.math.binary import Broadcasting
from recaffe.operators.math.matrix import BatchMatMul
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    INT64,
    Array,
    Shape,
    Spec,
    canonical_axis,
    require,
    require_in_range,
    specs_of,
    wide,
)
from recaffe.operators.symbolic import greatest, least, select
from recaffe.operators.tensor.shapes import View


def distinct_axes(axes: list[int] | Shape, ndim: int) -> Shape:
    found = tuple(canonical_axis(axis, ndim) for axis in axes)
    require(len(set(found)) == len(found), f"axes {list(axes)} name an axis twice")
    return found


@operator("x -> y")
class OnnxCheckShape(View):
    """x, which must have `shape`. A size of -1 stands for any."""

    shape: tuple[int, ...] = ()

    def fits(self, x: Spec) -> bool:
        return x.ndim == len(self.shape) and all(n < 0 or n == size for n, size in zip(self.shape, x.shape))

    def infer(self, x: Spec) -> Spec:
        sizes = ", ".join("?" if n < 0 else str(n) for n in self.shape)
        fault = f"the shapes that the model declares call for ({sizes}) here, not {x.shape}"
        require(self.fits(x), f"{fault}; feed inputs of those shapes, or declare their sizes free")
        return x.like()

    def is_identity(self, *inputs: Spec | None) -> bool:
        return inputs[0] is not None and self.fits(inputs[0])


@operator("x axes:int? -> y")
class OnnxSqueeze(View):
    """Remove `axes`, or else all axes of size 1."""

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        ones = [axis for axis, size in enumerate(x.shape) if size == 1]
        gone = distinct_axes(axes.values(), x.ndim) if axes else ones
        require(set(gone) <= set(ones), f"axes {list(gone)} of {x.shape} do not all have size 1")
        return x.without(gone)


@operator("x axes:int -> y")
class OnnxUnsqueeze(View):
    """Insert axes of size 1, so that they end up at `axes`."""

    def infer(self, x: Spec, axes: Spec) -> Spec:
        rank, sizes = x.ndim + axes.size, iter(x.shape)
        new = distinct_axes(axes.values(), rank)
        return x.like(1 if axis in new else next(sizes) for axis in range(rank))


def _length(part: slice, size: int) -> Any:
    """`len(range(size)[part])`, for symbols too."""
    if part.step is None:
        return size
    low, high = (0, size) if part.step > 0 else (-1, size - 1)
    start, end = (least(greatest(select(n < 0, n + size, n), low), high) for n in (part.start, part.stop))
    return greatest(-((start - end) // part.step), 0)


@operator("x starts:int ends:int axes:int steps:int? -> y")
class OnnxSlice(Operator):
    """Python's x[start:end:step] along each of `axes`."""

    types = "any"
    foldable = True

    def window(self, shape: Shape, *settings: Spec) -> tuple[slice, ...]:
        starts, ends, axes, *rest = (setting.values() for setting in settings)
        steps = rest[0] if rest else [1] * len(axes)
        require(len(starts) == len(ends) == len(axes) == len(steps), "needs as many bounds and steps as axes")
        require(all(steps), "a step cannot be 0")
        window = [slice(None)] * len(shape)
        for axis, start, end, step in zip(distinct_axes(axes, len(shape)), starts, ends, steps):
            # Unlike Python, a start before the first element is the first element, whichever way it steps.
            window[axis] = slice(greatest(start, -shape[axis]), end, step)
        return tuple(window)

    def infer(self, x: Spec, *settings: Spec) -> Spec:
        return x.like(map(_length, self.window(x.shape, *settings), x.shape))

    def reference(self, x: Array, *settings: Array) -> Array:
        return np.asarray(x[self.window(x.shape, *specs_of(*settings))], x.dtype)


@operator("x pads:int value axes:int? -> y")
class OnnxPad(Operator):
    """Pad `axes`, by default all. `pads` has the amounts in front, then behind; a negative one crops."""

    types = "any"
    foldable = True

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"

    def amounts(self, ndim: int, pads: Spec, axes: Spec | None = None) -> list[tuple[int, int]]:
        chosen = distinct_axes(axes.values(), ndim) if axes else range(ndim)
        require(pads.size == 2 * len(chosen), f"pads needs {2 * len(chosen)} values, got {pads.size}")
        given = dict(zip(chosen, zip(pads.values(), pads.values()[len(chosen) :])))
        return [given.get(axis, (0, 0)) for axis in range(ndim)]

    def infer(self, x: Spec, pads: Spec, value: Spec, axes: Spec | None = None) -> Spec:
        require_one_value(value=value)
        amounts = self.amounts(x.ndim, pads, axes)
        for size, pair in zip(x.shape, amounts):
            fits = size + min(pair) > 0 or max(pair) <= 0 or self.mode == "constant"
            require(fits, f"pads {pair} leave nothing of an axis of {size} to pad with in {self.mode} mode")
        return x.like(size + sum(pair) for size, pair in zip(x.shape, amounts))

    def reference(self, x: Array, pads: Array, value: Array, axes: Array | None = None) -> Array:
        amounts = self.amounts(x.ndim, *specs_of(pads, axes))
        if not amounts:
            return x
        crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in amounts)
        if self.mode == "constant":  # a crop may reach into the padding at the other end
            return np.pad(x, np.maximum(amounts, 0), constant_values=value.item())[crop]
        return np.pad(x[crop], np.maximum(amounts, 0), self.mode)


def _limits(x: Array) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


def _log_sum_exp(x: Array, axes: Shape) -> Any:
    largest = np.nan_to_num(x.astype(float).max(axes, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    return np.log(np.exp(x - largest).sum(axes)) + largest.squeeze(axes)


_REDUCERS: dict[str, Callable[[Array, Shape], Any]] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Mean": mean_over,
    "Max": lambda x, axes: x.max(axes, initial=_limits(x)[0]),
    "Min": lambda x, axes: x.min(axes, initial=_limits(x)[1]),
    "L1": lambda x, axes: np.abs(x).sum(axes),
    "L2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "SumSquare": lambda x, axes: (x * x).sum(axes),
    "LogSum": lambda x, axes: np.log(x.sum(axes)),
    "LogSumExp": _log_sum_exp,
}
REDUCER_NAMES = tuple(_REDUCERS)


@operator("x axes:int? -> y")
class OnnxReduce(Operator):
    """Apply one of ONNX's reducers over `axes`. No axes means all, or with `noop_with_empty_axes` none.

    The largest of nothing is the lowest value of the type, and likewise the smallest.
    """

    types = "any"

    reducer: str = "Sum"
    keepdims: bool = True
    noop_with_empty_axes: bool = False

    def __post_init__(self) -> None:
        require(self.reducer in _REDUCERS, f"reducer {self.reducer!r} is none of {', '.join(_REDUCERS)}")

    def reduced(self, ndim: int, axes: Spec | None = None) -> Shape:
        given = distinct_axes(axes.values(), ndim) if axes else ()
        return given if given or self.noop_with_empty_axes else tuple(range(ndim))

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        require(x.dtype.kind != "O", "cannot reduce strings")
        return x.without(self.reduced(x.ndim, axes), self.keepdims)

    def reference(self, x: Array, axes: Array | None = None) -> Array:
        return np.asarray(_REDUCERS[self.reducer](wide(x), self.reduced(x.ndim, *specs_of(axes))))


@operator("x -> y")
class OnnxLogSoftmax(Operator):
    """The logarithm of the softmax along one axis."""

    axis: int = -1

    def infer(self, x: Spec) -> Spec:
        canonical_axis(self.axis, x.ndim)
        return x.like()

    def reference(self, x: Array) -> Array:
        shifted = wide(x) - x.max(self.axis, keepdims=True)
        powers = np.exp(shifted)
        # The largest term is 1. Leaving it to log1p keeps the digits of the others.
        largest = x.argmax(self.axis, keepdims=True)
        np.put_along_axis(powers, largest, np.take_along_axis(powers, largest, self.axis) - 1, self.axis)
        return np.asarray(shifted - np.log1p(powers.sum(self.axis, keepdims=True)))


@operator("a b -> y")
class OnnxMod(Broadcasting):
    """The remainder of a / b. It has b's sign, or with `fmod` a's."""

    fmod: bool = False

    def apply(self, a: Array, b: Array) -> Array:
        require_divisor(b)
        return np.asarray(np.fmod(a, b) if self.fmod else np.mod(a, b))


@operator("a b -> y")
class OnnxMatMul(Operator):
    """NumPy's matmul, which takes integers too."""

    types = "number"

    def infer(self, a: Spec, b: Spec) -> Spec:
        return a.like(()) if a.shape == b.shape and a.ndim == 1 else BatchMatMul(broadcast=True).infer(a, b)

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)


@operator("index:int x:any -> y")
class OnnxPoolIndex(Operator):
    """Turn MaxPoolWithIndex's positions in each plane into positions in all of x.

    With `storage_order` the planes are counted column by column.
    """

    storage_order: bool = False

    def infer(self, index: Spec, x: Spec) -> Spec:
        fits = index.ndim == x.ndim > 2 and index.shape[:2] == x.shape[:2]
        require(fits, f"index, of shape {index.shape}, was not pooled from an x of shape {x.shape}")
        return Spec(index.shape, INT64)

    def reference(self, index: Array, x: Array) -> Array:
        size = math.prod(x.shape[2:])
        require_in_range("index", index, size)
        if self.storage_order:
            index = np.arange(size).reshape(x.shape[:1:-1]).T.ravel()[index]
        planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        return np.asarray(index + planes * size)
