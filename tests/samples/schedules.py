import numpy as np

from samples import sample


def samples(n):
    count = np.array([n])
    yield sample("CreateMutex", differentiable=False)
    yield sample("Iter", count, differentiable=False)
    yield sample("LearningRate", count, base_lr=0.1, policy="linearWarmup", num_iter=5, differentiable=False)
