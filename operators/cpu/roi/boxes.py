"""Reading boxes and laying out their samples, for all the RoI kernels.

A kernel that meets an invalid box declines its data, and the reference then says what is wrong.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import Floats, TaskInt, advance, load, store
from recaffe.operators.cpu.launch import Pointer, filled
from recaffe.operators.cpu.records import Matrix
from recaffe.operators.detection.roi import RoIAlign, RoIAlignRotated, RoIOperator
from recaffe.operators.spec import FLOAT32


class Boxes(NamedTuple):
    """A task's boxes, and the image of each."""

    number: TaskInt
    corners: Matrix
    swap: int  # 1 if y comes before x
    images: Matrix
    scale: float


class FeatureMap(NamedTuple):
    data: Floats
    batch: int
    height: int
    width: int
    channels: int


class Bins(NamedTuple):
    down: int
    across: int


class Sampling(NamedTuple):
    """A ratio is the samples along one side of a bin, or 0 for about one to a pixel."""

    aligned: bool
    ratio_h: int
    ratio_w: int


def feature_map(x: Buffer) -> FeatureMap:
    batch, height, width, channels = x.shape
    return FeatureMap(data=x, batch=batch, height=height, width=width, channels=channels)


def bins_of(op: RoIOperator) -> Bins:
    return Bins(down=op.pooled_h, across=op.pooled_w)


def sampling_of(op: RoIAlign | RoIAlignRotated) -> Sampling:
    return Sampling(aligned=op.aligned, ratio_h=op.ratios[0], ratio_w=op.ratios[1])


def boxes_of(
    op: RoIOperator, ctx: LoweringContext, rois: Buffer, indices: Sequence[Buffer], first: Any, count: Any
) -> Boxes:
    """For tasks that take `count` boxes from number `first`."""
    rois, columns = dense(ctx, rois), rois.shape[1]
    if indices:
        images, pitch = ctx.compiler.converted(indices[0], FLOAT32), 1
    else:
        images, pitch = (rois, columns) if columns > op.box_columns else (filled(ctx, 0, 1), 0)
    return Boxes(
        number=count,
        corners=Matrix(data=Pointer(rois, (first + 1) * columns - op.box_columns), pitch=columns),
        swap=int(op.box_order == "yxyx"),
        images=Matrix(data=Pointer(images, first * pitch), pitch=pitch),
        scale=op.spatial_scale,
    )


@inline
def image_of(boxes: Boxes, roi: int) -> Any:
    """As a float, and not yet checked."""
    return boxes.images.data[roi * boxes.images.pitch]


@inline
def corners_of(boxes: Boxes, roi: int) -> Floats:
    return advance(boxes.corners.data, roi * boxes.corners.pitch)


@inline
def scaled_box(boxes: Boxes, roi: int, spare: Floats) -> tuple[Any, ...]:
    """x1, y1, x2 and y2.

    They pass through memory, so that they are rounded as in the reference and not fused.
    """
    store(spare, 0, load(corners_of(boxes, roi), 0, 4) * boxes.scale, 4)
    swap = boxes.swap
    return spare[swap], spare[1 - swap], spare[2 + swap], spare[3 - swap]


@inline
def aligned_box(boxes: Boxes, roi: int, aligned: bool, spare: Floats) -> tuple[Any, ...]:
    """Whether it is valid, then its top, left, height and width."""
    box, (x1, y1, x2, y2) = corners_of(boxes, roi), scaled_box(boxes, roi, spare)
    shift, least = np.float32(0.5 if aligned else 0.0), np.float32(0.0 if aligned else 1.0)
    tall, wide = (y2 - shift) - (y1 - shift), (x2 - shift) - (x1 - shift)
    inverted = aligned and (box[2] < box[0] or box[3] < box[1])
    valid = math.isfinite(tall) and math.isfinite(wide) and not inverted
    return valid, y1 - shift, x1 - shift, max(tall, least), max(wide, least)


@inline
def grid(extent: Any, bins: int, ratio: int) -> tuple[Any, Any]:
    """A bin's size, and its number of samples."""
    count = np.float64(ratio) if ratio else np.float64(np.ceil(extent / np.float32(bins)))
    return np.float64(extent) / bins, count


@inline
def sample_run(start: float, span: float, count: float, low: float, high: float) -> tuple[float, float, int]:
    """The first position, the step and the length of a run of a bin's samples that has all those in
    [low, high].
    """
    step, skipped, most = span / max(count, 1.0), 0.0, count
    if step > 0:
        skipped = max(0.0, np.floor((low - start) / step - 0.5))
        most = min(count - skipped, (high - low) / step + 3)
    return start + (skipped + 0.5) * step, step, int(max(most, 0.0))
