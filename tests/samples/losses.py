import numpy as np
from helpers import positive

from samples import sample


def samples(n):
    x = positive(n, 4) / 4
    yield sample("LabelCrossEntropy", x, np.int32([3, 0, 1])[:n])
    yield sample("AveragedLoss", x)
