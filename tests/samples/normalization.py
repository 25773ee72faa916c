import numpy as np
from helpers import normal, positive

from samples import last, sample


def samples(n):
    vectors = [normal(6), normal(6, seed=1), normal(6, seed=2), positive(6)]
    for x in (normal(n, 6), normal(n, 6, 5), normal(n, 6, 3, 4), normal(n, 6, 2, 3, 2)):
        yield sample("InstanceNorm", x, *vectors[:2], outputs=3, epsilon=0.01)
        yield sample("InstanceNorm", last(x), *vectors[:2], order="NHWC", epsilon=0.01)
    for order, x in (("NCHW", normal(n, 6, 3, 4)), ("NHWC", normal(n, 3, 4, 6))):
        yield sample("GroupNorm", x, *vectors[:2], outputs=3, group=2, order=order)
        yield sample("SpatialBN", x, *vectors, is_test=1, order=order)
        yield sample("SpatialBN", x, *vectors, outputs=5, is_test=0, order=order)
        yield sample("AffineChannel", x, *vectors[:2], is_learnable=1, order=order)
        yield sample("LRN", x, size=3, alpha=0.5, beta=0.75, order=order)
        yield sample("LRN", x, size=4, alpha=0.5, beta=0.4, bias=2.0, order=order)
    yield sample("AffineChannel", normal(n, 6, 2), *vectors[:2])
    yield sample("LayerNorm", normal(n, 3, 4), outputs=3)
    yield sample("LayerNorm", normal(n, 3, 6), *vectors[:2], outputs=3, axis=-1, elementwise_affine=1)
    yield sample("Softmax", normal(n, 3, 7))
    yield sample("Softmax", normal(n, 3, 7), axis=2)
    for kind in ("Normalize", "NormalizeL1"):
        yield sample(kind, normal(n, 3, 4))
        yield sample(kind, normal(n, 3, 4), axis=1)
    yield sample("RMSNorm", normal(n, 3, 2), *vectors[:2], outputs=2)
    yield sample("RMSNorm", normal(n, 3, 6), *vectors[:2], axis=-1, eps=0.1)
    x = normal(n, 6, 3, 4)
    yield sample("ChannelStats", x, outputs=2, differentiable=False)
    yield sample("ChannelBackpropStats", x, *vectors[2:], x * x, outputs=2, differentiable=False)
    mean, std = np.float32([[1, -2]]), np.float32([[2, 0.5]])
    yield sample("NormalizePlanarYUV", normal(n, 2, 3, 4), mean, std, differentiable=False)
