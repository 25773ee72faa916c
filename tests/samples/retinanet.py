import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    x, count = normal(n, 8, 2, 3), np.float32([2])
    labels = np.arange(n * 12, dtype=np.int32).reshape(n, 2, 2, 3) % 5 - 1
    yield sample("SampleAs", normal(n, 4), np.int32([1, 0, 2][:n]))
    yield sample("GroupSpatialSoftmax", x, num_classes=4)
    yield sample("SoftmaxFocalLoss", x, labels, count, outputs=2, num_classes=4, gamma=2.0)
    places = np.int32([[0, 4, 1, 2], [2, 0, 0, 0], [0, 4, 1, 2]])[:n]
    yield sample("SelectSmoothL1Loss", x, normal(n, 4), places, count, beta=0.5)
