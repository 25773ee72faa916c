import numpy as np
from helpers import normal

from recaffe.operators.quantized import integers, quantized_type
from samples import sample


def quantized(*shape, scale=0.02, zero_point=120, seed=0):
    values = np.random.RandomState([seed, *shape]).randint(0, 256, shape)
    return values.astype("u1").view(quantized_type("u1", scale, zero_point))


def bias(count):
    return (normal(count) * 3000).astype("i4").view(quantized_type("i4", 4e-4, 0))


def assert_same(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(integers(got), integers(want), strict=True)


def samples(n):
    def int8(kind, *inputs, **arguments):
        return sample(f"Int8{kind}", *inputs, differentiable=False, **arguments)

    x, other = quantized(n, 5, 4, 6), quantized(n, 5, 4, 6, scale=0.03, zero_point=90, seed=1)
    y, rois = {"Y_scale": 0.21, "Y_zero_point": 130}, np.float32([[0, 0.3, 0.6, 2.9, 3.7]] * n).reshape(n, 5)
    pool = {"kernel": 3, "stride": 2, "pad": 1, "order": "NHWC"}
    yield int8("Quantize", normal(n, 7) * 20, **y)
    yield int8("Dequantize", x)
    yield int8("GivenTensorFill", shape=[n, 2], values=b"\0\xff" * n, **y)
    yield int8("GivenIntTensorFill", shape=[n, 2], values=[-70000, 3] * n, Y_scale=0.5)
    for relu in ("", "Relu"):
        yield int8(f"Conv{relu}", x, quantized(4, 3, 3, 3), bias(4), group=2, pad=1, order="NHWC", **y)
        yield int8(f"Conv{relu}", x, quantized(6, 3, 3, 1), bias(6), group=6, **pool, **y)
        yield int8(f"FC{relu}", x, quantized(7, 120), bias(7), **y)
        yield int8(f"Add{relu}", x, other, **y)
        yield int8(f"Sum{relu}", x, other, **y)
        yield int8(f"AveragePool{relu}", x, **pool, **y)
        yield int8(f"MaxPool{relu}", x, **pool)
    yield int8("Conv", x, quantized(4, 5, 2, 2), **y)
    yield int8("ConvTranspose", x, quantized(6, 3, 3, 2), bias(2), **pool, **y)
    yield int8("Relu", x)
    yield int8("LeakyRelu", x, alpha=0.3, **y)
    yield int8("Sigmoid", x, Y_scale=1 / 256)
    yield int8("Softmax", x, axis=3, Y_scale=1 / 256)
    yield int8("Concat", x, other, outputs=2, order="NHWC")
    yield int8("ChannelShuffle", x, group=2, order="NHWC")
    yield int8("Flatten", x)
    yield int8("Transpose", x, axes=[0, 3, 1, 2])
    yield int8("Slice", x, starts=[0, 0, 0, 1], ends=[-1, -1, -1, 4])
    yield int8("Reshape", x, outputs=2, shape=[0, -1, 3])
    yield int8("ResizeNearest", x, height_scale=1.5, width_scale=2.0)
    yield int8("RoIAlign", x, rois, pooled_h=2, pooled_w=2, **y)
