"""Every RoI kernel, on boxes of all sizes in and around the image."""

import numpy as np
import pytest
from helpers import normal, run
from kernel_checks import agree


@pytest.mark.parametrize("seed", range(24))
def test_the_kernels_match_the_reference_on_random_boxes(seed):
    rng = np.random.RandomState(seed)
    channels, count, size = rng.choice([1, 5, 16, 40, 70]), rng.choice([1, 3, 40]), rng.randint(1, 60, 2)
    corners, sides = (
        rng.uniform(-10, size.max(), (count, 2)),
        rng.uniform(0, rng.choice([3, 20, 150]), (count, 2)),
    )
    rois = np.column_stack([np.sort(rng.randint(2, size=count)), corners, corners + sides]).astype("f4")
    order = rng.choice(["NCHW", "NHWC"])
    x = normal(2, channels, *size) if order == "NCHW" else normal(2, *size, channels)
    arguments = dict(pooled_h=rng.randint(1, 6), pooled_w=rng.randint(1, 6), aligned=seed % 2, order=order)
    arguments |= dict(sampling_ratio=rng.choice([0, 0, 1, 2, 5]), spatial_scale=rng.choice([1, 0.6]))
    agree("RoIAlign", x, rois, **arguments)
    agree("RoIAlignGradient", x, rois, run("RoIAlign", x, rois, **arguments), **arguments)
    turned = np.column_stack([rois[:, :3], sides, rng.uniform(-200, 200, count)]).astype("f4")[:5]
    agree("RoIAlignRotated", x, turned, **arguments)
    for mode in ("max", "max_corner"):
        agree("RoIAlign", x, rois[:5], mode=mode, **arguments)
    arguments.pop("sampling_ratio"), arguments.pop("aligned")
    arguments |= dict(
        mode=rng.choice(["max", "avg"]), rounding=rng.choice(["half_away", "half_even"]), inclusive=seed % 2
    )
    agree("RoIPool", x, rois, outputs=2, **arguments)
