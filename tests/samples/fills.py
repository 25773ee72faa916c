import numpy as np
from helpers import normal

from samples import sample


def samples(n):
    def fill(kind, *inputs, **arguments):
        return sample(kind, *inputs, differentiable=False, **arguments)

    for kind in (
        "ConstantFill",
        "RangeFill",
        "UniformFill",
        "UniformIntFill",
        "GaussianFill",
        "XavierFill",
        "MSRAFill",
    ):
        yield fill(kind, shape=[n, 3, 2])
        yield fill(kind, normal(n, 2), extra_shape=[3])
    yield fill("ConstantFill", np.int64([n, 2]), input_as_shape=1, value=3)
    for kind in ("", "Double", "Int", "Int16", "Int64", "Bool"):
        yield fill(f"GivenTensor{kind}Fill", shape=[n, 2], values=[1, 0] * n)
    yield fill("GivenTensorStringFill", shape=[n], values=["a"] * n)
    yield fill("GivenTensorByteStringToUInt8Fill", shape=[n, 2], values=[b"ab" * n])
    for kind in ("Float16ConstantFill", "DiagonalFill"):
        yield fill(kind, shape=[n, 2], value=2.0)
    yield fill("Float16UniformFill", shape=[n, 2])
    yield fill("UniqueUniformFill", normal(n, 2), np.int32([3]), min=1, max=9)
    yield fill("Range", np.float32([1]), np.float32([1 + n]), np.float32([0.5]))
