"""Pooling regions of interest to a fixed size, in the conventions of Caffe2, ONNX and Chainer.

One mechanism serves them all. Each bin of a region has candidates, each a weighted sum of pixels,
and its value is the largest. An average has one candidate; max pooling has one for each pixel.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from recaffe.operators.arrays import flat_planes
from recaffe.operators.checks import require_positive
from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, INT32, Array, Shape, Spec, require
from recaffe.proto import OperatorError

MAX_SAMPLING_RATIO = 1024


class Candidates(NamedTuple):
    """Both arrays have a row for each candidate, and a column for each pixel in its sum."""

    pixels: Array  # flat positions in a plane
    weights: Array


class RoIOperator(Ordered):
    """A row of `rois` is a box, after its image's index unless that is in `batch_indices` or is 0."""

    rows_are_boxes = True

    box_columns: ClassVar[int] = 4

    pooled_h: int = 1
    pooled_w: int = 1
    spatial_scale: float = 1.0
    box_order: Literal["xyxy", "yxyx"] = "xyxy"

    def __post_init__(self) -> None:
        require(min(self.pooled_h, self.pooled_w) >= 1, "pooled_h and pooled_w must be at least 1")
        require_positive("spatial_scale", self.spatial_scale)

    def bins(self, box: Array, size: Shape) -> Iterator[Candidates]:
        """The candidates of each bin, row by row, for an (x1, y1, x2, y2) box."""
        raise NotImplementedError

    def box_fault(self, box: Array) -> str | None:
        scaled = box * box.dtype.type(self.spatial_scale)
        finite = np.isfinite([*scaled, *(scaled[2:4] - scaled[:2])]).all()
        return None if finite else "a coordinate is not finite"

    def empty_value(self) -> float:
        """The value of a bin that has no candidates."""
        return 0.0

    def infer(self, x: Spec, rois: Spec, batch_indices: Spec | None = None) -> Spec | tuple[Spec, ...]:
        channels = self.split(x, space=2)[1]
        widths = [self.box_columns] if batch_indices else [self.box_columns, self.box_columns + 1]
        fits = rois.shape == (0,) or (rois.ndim == 2 and rois.shape[1] in widths)
        require(fits, f"rois should have {' or '.join(map(str, widths))} columns, got shape {rois.shape}")
        count = rois.shape[0]
        require(not batch_indices or batch_indices.size == count, f"batch_indices needs {count} values")
        return x.like(self.join(count, channels, (self.pooled_h, self.pooled_w)))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        """The true cost depends on the boxes. This counts four samples a bin and one look at the image."""
        return 32 * outputs[0].size + inputs[0].size * bool(outputs[0].size)

    def reference(
        self, x: Array, rois: Array, batch_indices: Array | None = None
    ) -> Array | tuple[Array, ...]:
        return self.pool(x, x, rois, batch_indices, self.empty_value())[0]

    def pool(
        self, source: Array, x: Array, rois: Array, indices: Array | None, empty: float
    ) -> tuple[Array, Array]:
        """Each bin's sum over `source`, for the candidate that wins on x, and that one's first pixel."""
        planes = flat_planes(self.to_nchw(source))
        shape = (len(rois), planes.shape[1], self.pooled_h, self.pooled_w)
        y, first = np.full(shape, empty, FLOAT64), np.full(shape, -1, INT32)
        for place, image, (pixels, weights) in self._winners(x, rois, indices):
            y[place] = _weighted(np.take_along_axis(planes[image], pixels, 1), weights).sum(1)
            first[place] = pixels[:, 0]
        return self.from_nchw(y), self.from_nchw(first)

    def backward(self, x: Array, rois: Array, dy: Array, batch_indices: Array | None = None) -> Array:
        shape, dy = self.to_nchw(x).shape, self.to_nchw(dy)
        dx, channels = flat_planes(np.zeros(shape, FLOAT64)), np.arange(shape[1])[:, None]
        for place, image, (pixels, weights) in self._winners(x, rois, batch_indices):
            np.add.at(dx[image], (channels, pixels), _weighted(dy[place][:, None], weights))
        return self.from_nchw(dx.reshape(shape))

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": self.pool(v["x"], given["x"], given["rois"], given.get("batch_indices"), 0)[0]}

    def _winners(self, x: Array, rois: Array, indices: Array | None) -> Iterator[tuple[Any, int, Candidates]]:
        """Each bin's place in y, its image, and its best candidate: one for all channels, or one for each."""
        x = self.to_nchw(x)
        planes, places = flat_planes(x), list(np.ndindex(self.pooled_h, self.pooled_w))
        for roi, (image, box) in enumerate(self._boxes(rois, indices, len(x))):
            for place, (pixels, weights) in zip(places, self.bins(box, x.shape[2:]) if x.size else ()):
                if len(pixels) > 1:
                    best = _weighted(planes[image][:, pixels], weights).sum(2).argmax(1)
                    pixels, weights = pixels[best], weights[best]
                if pixels.size:
                    yield (roi, slice(None), *place), image, Candidates(pixels, weights)

    def _boxes(self, rois: Array, indices: Array | None, batch: int) -> Iterator[tuple[int, Array]]:
        for roi, row in enumerate(rois):
            box = row[-self.box_columns :]
            box = box if self.box_order == "xyxy" else box[[1, 0, 3, 2, *range(4, len(box))]]
            image = indices.flat[roi] if indices is not None else row[0] if len(row) > len(box) else 0
            outside = f"its batch index {image:g} is outside a batch of {batch}"
            if fault := self.box_fault(box) if 0 <= image < batch else outside:
                raise OperatorError(f"RoI {roi}, {row.tolist()}, is invalid: {fault}")
            yield int(image), box


def _weighted(values: Array, weights: Array) -> Array:
    """A pixel of weight 0 is not read, so its NaN does not spread."""
    return np.where(weights == 0, 0, values * weights)


def _interpolate(at: Array, size: int) -> Candidates:
    """For each position along an axis, the two pixels around it and their weights."""
    at = at.clip(0, size - 1)
    low = at.astype(np.intp)
    return Candidates(
        np.stack([low, np.minimum(low + 1, size - 1)], -1), np.stack([1 - (at - low), at - low], -1)
    )


def _samples(start: float, step: float, count: float, low: float, high: float) -> Array:
    """Those of `count` cell centres that lie in [low, high], found without visiting the others."""
    first, most = 0.0, count
    if step > 0:
        first = max(0.0, np.floor((low - start) / step - 0.5))
        most = min(count - first, (high - low) / step + 3)
    at = start + (first + np.arange(int(max(most, 0))) + 0.5) * step
    return at[(at >= low) & (at <= high)]


class Aligning(RoIOperator):
    """Samples each bin on a grid, `sampling_ratio` to a side or else about one to a pixel."""

    sampling_ratio: int = -1
    sampling_ratio_h: int | None = None
    sampling_ratio_w: int | None = None
    aligned: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            max(self.ratios) <= MAX_SAMPLING_RATIO, f"a sampling ratio cannot exceed {MAX_SAMPLING_RATIO}"
        )

    @property
    def ratios(self) -> tuple[int, int]:
        """The samples along a bin's height and width; 0 where that follows its size."""
        height, width = (
            self.sampling_ratio if r is None else r for r in (self.sampling_ratio_h, self.sampling_ratio_w)
        )
        return max(height, 0), max(width, 0)

    def grid(self, extent: Any, axis: int) -> tuple[float, float]:
        """A bin's size and number of samples. The count is rounded in the box's own type, as in Caffe2."""
        bins = (self.pooled_h, self.pooled_w)[axis]
        extent = extent if self.aligned else max(extent, type(extent)(1))
        return float(extent) / bins, float(self.ratios[axis] or np.ceil(extent / type(extent)(bins)))


@operator("x rois:float batch_indices:int? -> y", gradient="x rois:float dy batch_indices:int? -> dx")
class RoIAlign(Aligning):
    """Pool interpolated samples in each bin of each box.

    `mode` "avg" is their mean, "max" the largest of those inside the image, and "max_corner" the largest
    weighted corner of any, which is what ONNX Runtime calls max.
    """

    mode: Literal["avg", "max", "max_corner"] = "avg"

    def box_fault(self, box: Array) -> str | None:
        inverted = self.aligned and (box[2:] < box[:2]).any()
        return super().box_fault(box) or ("an aligned box cannot be inverted" if inverted else None)

    def empty_value(self) -> float:
        return -math.inf if self.mode == "max" else 0.0

    def bins(self, box: Array, size: Shape) -> Iterator[Candidates]:
        x1, y1, x2, y2 = box * box.dtype.type(self.spatial_scale) - box.dtype.type(0.5 * self.aligned)
        rows, columns = list(self._axis(y1, y2, 0, size[0])), list(self._axis(x1, x2, 1, size[1]))
        for ((ys, y_weights), y_whole), ((xs, x_weights), x_whole) in itertools.product(rows, columns):
            shape = (len(ys) * len(xs), ys.shape[1] * xs.shape[1])
            pixels = (ys[:, None, :, None] * size[1] + xs[None, :, None, :]).reshape(shape)
            weights = (y_weights[:, None, :, None] * x_weights[None, :, None, :]).reshape(shape)
            if self.mode == "max_corner":
                outside = [] if y_whole and x_whole else [0]  # a sample outside the image counts as 0
                pixels, weights = (
                    np.append(a, np.array(outside, a.dtype))[:, None] for a in (pixels, weights)
                )
            yield Candidates(pixels, weights)

    def _axis(self, start: Any, end: Any, axis: int, size: int) -> Iterator[tuple[Candidates, bool]]:
        """For each bin along one axis, its samples, and whether all of them are inside the image."""
        extent, count = self.grid(end - start, axis)
        for index in range((self.pooled_h, self.pooled_w)[axis]):
            at = _samples(float(start) + index * extent, extent / max(count, 1), count, -1, size)
            pixels, weights = _interpolate(at, size)
            if self.mode == "avg":  # a mean is separable, so each pixel is needed once
                totals = np.bincount(pixels.ravel(), weights.ravel()) / max(count, 1)
                pixels = np.flatnonzero(totals)[None]
                weights = totals[pixels]
            yield Candidates(pixels, weights), len(at) == count


@operator("x rois:float batch_indices:int? -> y")
class RoiAlign(RoIAlign):
    """RoIAlign under ONNX's name, with its attributes and defaults.

    It takes `output_height`, `output_width`, `mode` ("avg" or "max") and `coordinate_transformation_mode`
    ("half_pixel" or "output_half_pixel").
    """

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        names = {"output_height": "pooled_h", "output_width": "pooled_w"}
        given = {names.get(name, name): value for name, value in arguments.items()}
        convention = given.pop("coordinate_transformation_mode", "half_pixel")
        convention = convention.decode(errors="replace") if isinstance(convention, bytes) else str(convention)
        require(
            convention in ("half_pixel", "output_half_pixel"),
            f"unknown coordinate_transformation_mode {convention!r}",
        )
        op = super().from_arguments({"aligned": convention == "half_pixel", **given})
        return op.replace(mode="max_corner") if op.mode == "max" else op

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"aligned": self.aligned}


RoiAlign.gradient_type = RoIAlign.gradient_type


@operator("x rois:float batch_indices:int? -> y", gradient="x rois:float dy batch_indices:int? -> dx")
class RoIAlignRotated(Aligning):
    """RoIAlign for boxes given as centre x, centre y, width, height and degrees anticlockwise."""

    box_columns = 5

    def box_fault(self, box: Array) -> str | None:
        inverted = self.aligned and (box[2:4] < 0).any()
        return super().box_fault(box) or ("an aligned box cannot have a negative size" if inverted else None)

    def bins(self, box: Array, size: Shape) -> Iterator[Candidates]:
        cx, cy, width, height = box[:4] * box.dtype.type(self.spatial_scale)
        centre = np.array([cy, cx], FLOAT64) - 0.5 * self.aligned
        sin, cos = math.sin(math.radians(box[4])), math.cos(math.radians(box[4]))
        turn = np.array([[cos, -sin], [sin, cos]])  # from the box's (down, across) to the image's (y, x)
        corners = (np.array(list(itertools.product((-2, size[0] + 1), (-2, size[1] + 1)))) - centre) @ turn
        axes, total = [], 1.0
        for axis, (extent, bins) in enumerate(((height, self.pooled_h), (width, self.pooled_w))):
            span, count = self.grid(extent, axis)
            reach = corners[:, axis].min(), corners[:, axis].max()
            axes.append(
                [_samples((i - bins / 2) * span, span / max(count, 1), count, *reach) for i in range(bins)]
            )
            total *= max(count, 1)
        for down, across in itertools.product(*axes):
            points = np.stack(np.meshgrid(down, across), -1).reshape(-1, 2) @ turn.T + centre
            points = points[((points >= -1) & (points <= size)).all(1)]
            (ys, y_weights), (xs, x_weights) = (_interpolate(points[:, axis], size[axis]) for axis in (0, 1))
            pixels = ys[:, :, None] * size[1] + xs[:, None, :]
            weights = y_weights[:, :, None] * x_weights[:, None, :] / total
            yield Candidates(pixels.reshape(1, -1), weights.reshape(1, -1))


@operator(
    "x rois:float batch_indices:int? -> y argmax?",
    gradient="x rois:float argmax:int dy batch_indices:int? -> dx",
    aliases=["RoIPoolF"],
)
class RoIPool(RoIOperator):
    """Round each box to whole pixels, and take the maximum or mean of each bin.

    `rounding` says where halves go, `inclusive` whether the far corner is part of the box, and `empty`
    what a bin outside the image gives. `argmax` is each maximum's flat position in its plane, or -1.
    """

    mode: Literal["max", "avg"] = "max"
    rounding: Literal["half_away", "half_even"] = "half_away"
    inclusive: bool = True
    empty: float = 0.0

    def empty_value(self) -> float:
        return self.empty

    def infer(self, x: Spec, rois: Spec, batch_indices: Spec | None = None) -> tuple[Spec, Spec]:
        y = super().infer(x, rois, batch_indices)
        assert isinstance(y, Spec)
        return y, Spec(y.shape, INT32)

    def reference(self, x: Array, rois: Array, batch_indices: Array | None = None) -> tuple[Array, Array]:
        y, first = self.pool(x, x, rois, batch_indices, self.empty)
        return y, first if self.mode == "max" else np.full_like(first, -1)

    def bins(self, box: Array, size: Shape) -> Iterator[Candidates]:
        scaled = (box * box.dtype.type(self.spatial_scale)).astype(FLOAT64)
        away = self.rounding == "half_away"
        x1, y1, x2, y2 = np.trunc(scaled + np.copysign(0.5, scaled)) if away else np.rint(scaled)
        spans = self._axis(y1, y2, self.pooled_h, size[0]), self._axis(x1, x2, self.pooled_w, size[1])
        for ys, xs in itertools.product(*spans):
            pixels = np.add.outer(ys * size[1], xs).reshape((-1, 1) if self.mode == "max" else (1, -1))
            yield Candidates(pixels, np.full(pixels.shape, 1 / max(pixels.shape[1], 1)))

    def _axis(self, start: float, end: float, bins: int, size: int) -> list[Array]:
        # An edge that should be whole can round either way. Caffe2 works it out in float32 and Chainer,
        # which rounds halves to even, in float64.
        real: Any = np.float32 if self.rounding == "half_away" else np.float64
        edges = np.arange(bins + 1, dtype=real) * (real(max(end - start + self.inclusive, 1)) / real(bins))
        firsts, stops = (
            (e.astype(FLOAT64) + start).clip(0, size) for e in (np.floor(edges[:-1]), np.ceil(edges[1:]))
        )
        return [np.arange(int(first), int(stop)) for first, stop in zip(firsts, stops)]
