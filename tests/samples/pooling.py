import numpy as np
from helpers import normal, spaced

from samples import sample


def samples(n):
    for kind in ("MaxPool", "AveragePool", "LpPool", "MaxPoolWithIndex"):
        yield sample(kind, spaced(n, 3, 7), kernels=[3], strides=[2], pads=[1, 1])
        yield sample(kind, spaced(n, 3, 5, 6), kernel=3, stride=2, legacy_pad=3)
        yield sample(kind, spaced(n, 5, 6, 3), kernel=2, pad=1, order="NHWC")
        yield sample(kind, spaced(n, 2, 3, 4, 3), kernels=[2, 2, 2], strides=[1, 2, 1])
        yield sample(kind, spaced(n, 3, 4, 3), global_pooling=1)
    yield sample("AveragePool", spaced(n, 3, 5, 6), kernel=3, pad=1, count_include_pad=1)
    yield sample("LpPool", spaced(n, 3, 5, 6), kernel=2, p=3.0)
    index = np.tile(np.int32([[1, 2], [12, 11]]), (n, 3, 1, 1))
    yield sample("MaxUnpool", normal(n, 3, 2, 2), index, kernel=2, stride=2)
    yield sample("MaxUnpool", normal(n, 3, 2, 2), index, normal(n, 3, 5, 4))
    yield sample("SpatialPyramidPool", spaced(n, 2, 9, 8), pyramid_height=2)
    for order in ("NCHW", "NHWC"):
        x = normal(n, 5, 4, 6)
        for mode in ("constant", "reflect", "edge"):
            yield sample("PadImage", x, pads=[1, 2, -1, 3], mode=mode, value=0.5, order=order)
        for kind in ("ResizeNearest", "UpsampleBilinear"):
            yield sample(kind, x, height_scale=1.7, width_scale=2.0, order=order)
        yield sample("UpsampleNearest", x, scale=3, order=order)
