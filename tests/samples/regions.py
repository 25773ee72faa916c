import numpy as np
from helpers import spaced

from samples import last, sample


def samples(n):
    x, images = spaced(n, 3, 12, 8), np.int32([0, 2, 1, 0, 2])[: 5 * bool(n)]
    corners = [(1, 1, 6, 6), (6, 2, 7, 11), (3, 1, 5, 10), (3, 3, 3, 3), (1.1, 2.2, 3.3, 4.4)]
    boxes = np.float32(corners)[: len(images)]
    rois, bins = (
        np.column_stack([images, boxes]).astype("f4"),
        dict(pooled_h=5, pooled_w=7, spatial_scale=0.6),
    )
    yield sample("RoIAlign", x, rois, **bins)
    yield sample("RoIAlign", x, boxes, aligned=1, sampling_ratio=2, **bins)
    yield sample("RoIAlign", last(x), rois, order="NHWC", **bins)
    yield sample(
        "RoIAlign", x, boxes, images, box_order="yxyx", sampling_ratio_h=1, sampling_ratio_w=2, **bins
    )
    yield sample("RoIAlign", x, boxes, images, mode="max", sampling_ratio=2, **bins)
    for mode in ("avg", "max"):
        yield sample("RoiAlign", x, boxes, images.astype("u4"), output_height=5, output_width=7, mode=mode)
        yield sample("RoIPool", x, boxes, images, mode=mode, rounding="half_even", inclusive=0, **bins)
    yield sample("RoIPool", x, rois, outputs=2, **bins)
    yield sample("RoIPool", last(x), rois, outputs=2, order="NHWC", **bins)
    turned = np.column_stack([rois, 40 * np.arange(len(rois))]).astype("f4")
    yield sample("RoIAlignRotated", x, turned, **bins)
    yield sample("RoIAlignRotated", last(x), turned, aligned=1, sampling_ratio=2, order="NHWC", **bins)
    yield sample(
        "PSRoIPool", spaced(n, 8, 6, 5), rois, outputs=2, group_size=2, output_dim=2, spatial_scale=0.6
    )
