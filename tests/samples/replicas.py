import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    xs = normal(2, n, 3), normal(2, n, 3, seed=1)
    for kind in ("NCCLAllreduce", "NCCLBroadcast", "NCCLAllGather", "NCCLReduceScatter"):
        yield sample(kind, *xs, outputs=2, differentiable=False)
    yield sample("NCCLReduce", *xs, differentiable=False)
    grad, moment, param = (normal(n, 4, seed=seed) for seed in range(3))
    arguments = dict(momentum=0.9, weight_decay=0.1, outputs=3, differentiable=False)
    yield sample("FP32MomentumSGDUpdate", grad, moment, np.float32([0.1]), param, **arguments)
