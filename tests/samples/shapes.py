import numpy as np
from helpers import normal, spaced

from samples import sample


def samples(n):
    x = normal(n, 4, 1, 3)
    for kind in ("Copy", "Alias", "Flatten", "FlattenToVec", "Transpose", "NCHW2NHWC", "NHWC2NCHW"):
        yield sample(kind, x)
    for kind in ("StopGradient", "Shape", "ZerosLike"):
        yield sample(kind, x, differentiable=False)
    yield sample("Transpose", normal(n, 18, 21), axes=[2, 0, 1])
    yield sample("Reshape", x, outputs=2, shape=[0, -1, 2])
    yield sample("Reshape", x, np.int64([-1, 6]), outputs=2)
    yield sample("ResizeLike", x, normal(n, 12))
    yield sample("ExpandDims", x, dims=[1, 5])
    yield sample("Squeeze", x, dims=[2])
    yield sample("ChannelShuffle", normal(n, 6, 2, 3), group=2)
    yield sample("ChannelShuffle", normal(n, 2, 3, 6), group=3, order="NHWC")
    yield sample("Concat", x, normal(n, 2, 1, 3), outputs=2)
    yield sample("Concat", x, x + 1, outputs=2, axis=-1, add_axis=1)
    yield sample("Split", x, outputs=2, split=[1, 3])
    yield sample("Split", x, outputs=3, axis=3, add_axis=1)
    yield sample("Size", x, differentiable=False)
    yield sample("PrependDim", normal(2 * n, 3), dim_size=2)
    yield sample("MergeDim", x)
    yield sample("Slice", x, starts=[0, 1], ends=[-1, -2])
    yield sample("Slice", x, np.int32([0, 1, 0, 1]), np.int32([-1, 3, 1, 9]))
    yield sample("SplitByLengths", x, np.int32([1, 0, 2, 1]), outputs=2)
    yield sample("Expand", x, np.int64([2, 1, -1, 5, 3]))
    yield sample("Tile", x, tiles=2, axis=1)
    yield sample("Tile", x, np.int32([3]), np.int32([-1]))
    yield sample("NumpyTile", x, np.int64([2, 1, 3, 2]))
    yield sample("TopK", spaced(n, 5, 2), outputs=3, k=2, axis=1)
    yield sample("TopK", spaced(n, 3), np.int64([4]), outputs=2)
