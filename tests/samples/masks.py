import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    def plain(kind, *inputs, **arguments):
        return sample(kind, *inputs, differentiable=False, **arguments)

    x, counts, mask = normal(n, 2, 3), np.arange(n, dtype=np.int32), np.arange(n) != 1
    yield sample("BooleanMask", x, mask, outputs=2)
    yield plain("BooleanMaskLengths", counts, mask)
    yield plain("BooleanUnmask", mask, counts[mask], ~mask, counts[~mask])
    yield sample("SequenceMask", x, counts, mode="sequence", fill_val=2.0, repeat_from_axis=2)
    yield sample("SequenceMask", x, counts, mode="window", fill_val=2.0, radius=1)
    yield sample("SequenceMask", x, mode="upper", fill_val=2.0, batch=0, axis=2)
    yield plain("Bucketize", x, boundaries=[-1.0, 0.5])
    yield plain("OneHot", counts, np.int64([4]))
    yield plain("SegmentOneHot", counts, counts, np.int64([4]))
    yield plain("BatchOneHot", np.int64(normal(n, 2)), np.int32([2, 1]), np.int64([0, 1, 0]))
    yield plain("BatchBucketOneHot", normal(n, 2), np.int32([2, 1]), np.float32([0, 1, 0]))
