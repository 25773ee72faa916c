"""The quantized kernels give the reference's every bit."""

import numpy as np
import pytest
from helpers import run
from kernel_checks import tuned
from samples.int8 import assert_same, bias, quantized

from recaffe.operators.quantized import integers

NHWC = {"order": "NHWC"}


@pytest.mark.parametrize(
    ("kind", "x", "w", "arguments"),
    [
        ("Conv", (2, 33, 31, 3), (32, 3, 3, 3), {"stride": 2, "pad": 1}),
        ("ConvRelu", (1, 40, 37, 45), (150, 1, 1, 45), {}),
        ("Conv", (1, 3, 2, 300), (330, 3, 3, 300), {"pad": 1}),
        ("Conv", (1, 9, 8, 111), (63, 2, 3, 37), {"group": 3, "dilation": 2, "pads": [3, 0, 1, 2]}),
        ("Conv", (1, 6, 6, 5), (10, 3, 3, 1), {"group": 5}),
        ("ConvRelu", (2, 30, 21, 75), (75, 3, 3, 1), {"group": 75, "pad": 1, "stride": 2}),
        ("Conv", (1, 7, 7, 5), (5, 5, 5, 1), {"group": 5, "pad": 5}),
        ("Conv", (2, 19, 7), (40, 3, 7), {}),
        ("Conv", (1, 4, 5, 6, 7), (9, 2, 3, 2, 7), {"pad": 1}),
        ("ConvTranspose", (2, 12, 12, 81), (81, 4, 4, 81), {"stride": 2, "pad": 1}),
        ("ConvTranspose", (1, 5, 1, 6), (6, 2, 2, 5), {"stride": 3, "adj": 1, "group": 2}),
        ("ConvTranspose", (1, 4, 5, 3), (3, 3, 3, 4), {"stride": 2, "dilation": 2}),
        ("FC", (1, 1001), (1000, 1001), {}),
        ("FCRelu", (121, 1, 1, 160), (81, 160), {}),
    ],
)
def test_product_kernels_equal_the_reference(kind, x, w, arguments):
    outputs = w[-1] * arguments.get("group", 1) if kind == "ConvTranspose" else w[0]
    inputs = quantized(*x), quantized(*w, zero_point=131, seed=1), bias(outputs)
    arguments = {**arguments, **NHWC, "Y_scale": 0.04 * (np.prod(w) / outputs) ** 0.5, "Y_zero_point": 117}
    want = run(f"Int8{kind}", *inputs, **arguments)
    assert len(np.unique(integers(want))) > 30
    assert_same(tuned(f"Int8{kind}", *inputs, **arguments), want)


@pytest.mark.parametrize("channels", [3, 75])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("MaxPool", {"kernel": 3, "stride": 2, "legacy_pad": 3}),
        ("MaxPoolRelu", {"kernel": 2, "pad": 1}),
        ("AveragePool", {"kernel": 3, "pad": 1, "Y_scale": 0.011, "Y_zero_point": 99}),
        ("AveragePoolRelu", {"global_pooling": 1, "Y_scale": 0.001, "Y_zero_point": 9}),
        ("ResizeNearest", {"height_scale": 2.0, "width_scale": 0.7}),
        ("Relu", {}),
        ("SumRelu", {"Y_scale": 0.031, "Y_zero_point": 50}),
        ("Add", {"Y_scale": 1e-5, "Y_zero_point": 50}),
    ],
)
def test_other_kernels_equal_the_reference(kind, arguments, channels):
    shape = 2, 26, 23, channels
    inputs = [quantized(*shape), quantized(*shape, scale=0.013, seed=1)][: 1 + (kind in ("SumRelu", "Add"))]
    assert_same(*(way(f"Int8{kind}", *inputs, **arguments, **NHWC) for way in (tuned, run)))
