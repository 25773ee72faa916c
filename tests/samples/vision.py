import numpy as np
from helpers import normal, spaced

from samples import last, sample


def offsets(*shape):
    """Clear of whole numbers, where the gradient jumps."""
    return np.round(normal(*shape)) + 0.5 + spaced(*shape) / 4


def samples(n):
    x = normal(n, 2, 3, 4)
    yield sample("BatchMoments", x, outputs=2, graded="y1")
    yield sample("SpaceToBatch", x, pad_b=1)
    yield sample("BatchToSpace", normal(4 * n, 1, 2, 2), pad_l=1)
    yield sample("IntegralImage", x)
    yield sample("ResizeNearest3D", normal(n, 1, 2, 2, 2), temporal_scale=1.5, width_scale=2.0)
    yield sample("RMACRegions", x, differentiable=False)
    yield sample("LC", x, normal(1, 2, 3, 2, 2, 2), normal(1, 2, 3), kernel=2, stride=2)
    yield sample("LC1D", normal(n, 4, 2), normal(4, 1, 3, 2), kernels=[3], pads=[1, 1], order="NHWC")
    yield sample("ConvRelu", x, normal(3, 2, 2, 2), normal(3), kernel=2)
    yield sample("SumRelu", spaced(n, 4), spaced(n, 4) / 3)
    yield sample(
        "DeformConv", x, offsets(n, 8, 1, 2), normal(2, 1, 2, 2), normal(2), kernel=2, stride=2, group=2
    )
    window = {"kernels": [1, 2], "strides": [2, 2], "deformable_group": 2, "order": "NHWC"}
    yield sample("DeformPatches", last(x), offsets(n, 2, 2, 8), **window)
