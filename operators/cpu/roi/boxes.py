"""Reading boxes and laying out their samples, for all the RoI kernels.

A kernel that meets an invalid box declines its data, and the reference then says what is wrong.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.buffer import Buffer
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import inline
from recaffe.operators.cpu.jit.vector import Floats, load, store
from recaffe.operators.cpu.launch import Pointer, filled
from recaffe.operators.kernel import Site
from recaffe.operators.roi import RoIOperator
from recaffe.operators.spec import FLOAT32


def box_arguments(
    op: RoIOperator, site: Site, rois: Buffer, indices: Sequence[Buffer], first: Any
) -> list[Any]:
    """boxes, box_pitch, swap, images and image_pitch, for tasks that start at box number `first`."""
    rois, columns = dense(site, rois), rois.shape[1]
    if indices:
        images, pitch = site.plan.converted(indices[0], FLOAT32), 1
    else:
        images, pitch = (rois, columns) if columns > op.box_columns else (filled(site, 0, 1), 0)
    boxes = Pointer(rois, (first + 1) * columns - op.box_columns)
    return [boxes, columns, int(op.box_order == "yxyx"), Pointer(images, first * pitch), pitch]


@inline
def scaled_box(box: Floats, swap: int, scale: float, spare: Floats) -> tuple[Any, ...]:
    """x1, y1, x2 and y2.

    They pass through memory, so that they are rounded as in the reference and not fused.
    """
    store(spare, 0, load(box, 0, 4) * scale, 4)
    return spare[swap], spare[1 - swap], spare[2 + swap], spare[3 - swap]


@inline
def aligned_box(box: Floats, swap: int, scale: float, aligned: bool, spare: Floats) -> tuple[Any, ...]:
    """Whether it is valid, then its top, left, height and width."""
    x1, y1, x2, y2 = scaled_box(box, swap, scale, spare)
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
