"""ONNX's Resize in full, for the imported models that Caffe2's own resizing operators cannot serve."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.nn.resampling import scaled
from recaffe.operators.onnx.forms import distinct_axes
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require
from recaffe.operators.symbolic import arange, greatest

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: -((0.5 - at) // 1),
    "round_prefer_ceil": lambda at: (at + 0.5) // 1,
    "floor": lambda at: at // 1,
    "ceil": lambda at: -(-at // 1),
}


def cubic_weights(d: Array, a: float) -> Any:
    """Keys' cubic with the coefficient a, at the distances d."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return np.select([d <= 1, d < 2], [near, far])


class _Axis(NamedTuple):
    axis: int
    size: int
    output: int
    scale: float
    start: float  # of the crop, as a share of the size
    end: float


@operator("x amounts:number roi:float? -> y")
class OnnxResize(Operator):
    """Resize `axes`, by default all. Float `amounts` are scales, and integer ones sizes.

    The arguments are ONNX's attributes. The `nearest_mode` "simple" is opset 10's, which rounds up where it
    shrinks and down elsewhere.
    """

    types = "number"

    axes: tuple[int, ...] = ()
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Coordinates = "half_pixel"
    nearest_mode: Rounding = "round_prefer_floor"
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def geometry(self, x: Spec, amounts: Spec, roi: Spec | None = None) -> list[_Axis]:
        axes = distinct_axes(self.axes, x.ndim) or range(x.ndim)
        sizes, given = [x.shape[axis] for axis in axes], amounts.values()
        require(len(given) == len(axes), f"needs a scale or size for each of {len(axes)} axes, got {given}")
        require(all(0 <= amount < 2**31 for amount in given), f"cannot resize by or to {given}")
        if amounts.dtype.kind == "f":
            scales, outputs = given, list(map(scaled, sizes, given))
        else:
            scales, outputs = [output / n if n else 1.0 for output, n in zip(given, sizes)], given
            if self.keep_aspect_ratio_policy != "stretch" and scales:
                scales = [(min if self.keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
                outputs = [int(n * scale + 0.5) for n, scale in zip(sizes, scales)]
        require(all(n or not output for n, output in zip(sizes, outputs)), "cannot enlarge an empty axis")
        if not self.crops and outputs == sizes:  # a copy, as in PyTorch and ONNX Runtime
            scales = [1.0] * len(axes)
        crop = roi.values() if roi and self.crops else [0.0] * len(axes) + [1.0] * len(axes)
        require(
            len(crop) == 2 * len(axes) and np.isfinite(crop).all(),
            f"{crop} is no start and end for each axis",
        )
        return list(map(_Axis, axes, sizes, outputs, scales, crop, crop[len(axes) :]))

    def infer(self, x: Spec, amounts: Spec, roi: Spec | None = None) -> Spec:
        outputs = {each.axis: each.output for each in self.geometry(x, amounts, roi)}
        return x.like(outputs.get(axis, size) for axis, size in enumerate(x.shape))

    def reference(self, x: Array, *settings: Array) -> Array:
        y, outside = x, np.zeros((), bool)
        for each in self.geometry(*map(Spec.of, (x, *settings))):
            at, along = self.positions(each), [-1, *[1] * (x.ndim - 1 - each.axis)]
            if np.array_equal(at, np.arange(each.size)):
                continue
            if self.mode == "nearest":
                y = y.take(self.nearest(each).clip(0, each.size - 1).astype(np.intp), each.axis)
            else:
                taps, weights = self._taps(at, each)
                weights = weights.astype(np.result_type(x.dtype, np.float32))
                terms = (y.take(tap, each.axis) * weight.reshape(along) for tap, weight in zip(taps, weights))
                y = functools.reduce(np.add, terms)
            if self.crops:
                outside = outside | ((at < 0) | (at > each.size - 1)).reshape(along)
        y = np.where(outside, self.extrapolation_value, y) if outside.any() else y
        if x.dtype.kind == "f" or y.dtype.kind != "f":
            return y
        return np.asarray(np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))

    def positions(self, each: _Axis) -> Any:
        """Where each output lies in the input."""
        steps, last = arange(each.output), each.size - 1
        centres = (steps + 0.5) / each.scale - 0.5
        match self.coordinate_transformation_mode:
            case "half_pixel_symmetric":
                return centres + (each.size - each.output / each.scale) / 2
            case "pytorch_half_pixel":
                return centres * (each.output > 1)
            case "asymmetric":
                return steps / each.scale
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "align_corners":
                return steps * last / greatest(each.output - 1, 1)
            case "tf_crop_and_resize":
                shares = steps / (each.output - 1) if each.output > 1 else np.array([0.5])
                return (each.start + shares * (each.end - each.start)) * last
        return centres

    def nearest(self, each: _Axis) -> Array:
        """The input that each output takes, or a place beyond the edge."""
        at = self.positions(each)
        if self.nearest_mode != "simple":
            return _ROUNDING[self.nearest_mode](at)
        # Scales are float32, in which 7 / 0.7 is 10 and no more.
        return _ROUNDING["ceil" if each.scale < 1 else "floor"](np.asarray(at, np.float32).astype(float))

    def _taps(self, at: Array, each: _Axis) -> tuple[Array, Array]:
        """The inputs that each output reads, and their weights. Both have a column for each output."""
        stretch = max(1 / each.scale, 1) if self.antialias else 1
        reach = math.ceil(stretch * (1 if self.mode == "linear" else 2))
        taps = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        d = np.abs(taps - at) / stretch
        weights = np.maximum(1 - d, 0) if self.mode == "linear" else cubic_weights(d, self.cubic_coeff_a)
        if self.exclude_outside:
            weights = weights * ((taps >= 0) & (taps < each.size))
        total = weights.sum(0)
        return taps.clip(0, each.size - 1).astype(np.intp), weights / np.where(total == 0, 1, total)
