import numpy as np
from helpers import normal

from samples import sample


def inference(kind, *inputs, **arguments):
    return sample(kind, *inputs, differentiable=False, **arguments)


def samples(n):
    x, ints = normal(n, 2, 4, 5), np.int64
    yield inference("OnnxCheckShape", x, shape=[-1, 2, -1, 5])
    yield inference("OnnxMatMul", x, normal(5, 3))
    yield inference("OnnxSqueeze", x[:, :1], ints([-3]))
    yield inference("OnnxUnsqueeze", x, ints([-1, 1]))
    yield inference("OnnxSlice", x, ints([-1, 1]), ints([-9, 3]), ints([3, 2]), ints([-2, 1]))
    yield inference("OnnxPad", x, ints([2, -1, 0, 3]), np.zeros((), "f4"), ints([2, 3]), mode="wrap")
    yield inference("OnnxPad", x, ints([2, 0, 0, 3]), np.ones((), "f4"), ints([2, 3]))
    yield inference("OnnxReduce", x, ints([1, -1]), reducer="LogSumExp", keepdims=0)
    yield inference("OnnxLogSoftmax", x, axis=1)
    yield inference("OnnxMod", x, np.float32([0.3]), fmod=1)
    yield inference("OnnxPoolIndex", np.full((n, 2, 1, 1), 7, "i4"), x, storage_order=1)
    yield inference("OnnxResize", x, np.float32([1, 1, 1.5, 0.6]), mode="cubic", antialias=1)
    yield inference("OnnxResize", x, ints([3, 9]), axes=[2, 3])
