import numpy as np
from helpers import spaced

from samples import sample


def samples(n):
    x = spaced(n, 3, 4)
    for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2"):
        yield sample(f"Reduce{kind}", x)
        yield sample(f"Reduce{kind}", x, axes=[0, -1], keepdims=0)
        yield sample(f"Reduce{kind}", x, axes=[1])
    for kind in ("Sum", "Mean", "Max"):
        for count in (0, 2):
            yield sample(f"ReduceFront{kind}", x, num_reduce_dim=count)
            yield sample(f"ReduceBack{kind}", x, num_reduce_dim=count)
        yield sample(f"ReduceFront{kind}", x, np.int32([0, 1, 2, 3]) * n, num_reduce_dim=2)
        yield sample(f"ReduceBack{kind}", x, np.int32([7, 12, 1])[:n], num_reduce_dim=2)
    for average in (0, 1):
        yield sample("SumElements", x, average=average)
        yield sample("SumSqrElements", x, average=average)
        yield sample("LpNorm", x, p=1 + average, average=average)
    yield sample("RowwiseMax", x)
    yield sample("ColwiseMax", x)
    yield sample("Moments", x, outputs=2, axes=[0, 2], keepdims=0)
    yield sample("Moments", x, outputs=2, axes=[1], graded="y1")
    yield sample("ArgMax", x, differentiable=False)
    yield sample("ArgMin", x, axis=0, keepdims=0, differentiable=False)
    yield sample("SumElementsInt", np.arange(n, dtype=np.int32), differentiable=False)
    yield sample("SumReduceLike", x, spaced(3), axis=1, differentiable=False)
