"""Quantized operators: outputs recorded from Caffe2, and bad input."""

import json

import numpy as np
import pytest
from helpers import ENGINES, ROOT, net, normal, op, run, workspace_on
from kernel_checks import tuned
from samples.int8 import assert_same, quantized

from recaffe.operators.quantized import dequantize, integers, quantization_of, quantized_type

RECORDED = json.loads((ROOT / "tests/recorded/int8.json").read_text())
X, NHWC = quantized(2, 5, 4, 6), {"order": "NHWC"}


def tensor(values, scale=1.0, zero_point=0, storage="u1"):
    return np.array(values, storage).view(quantized_type(storage, scale, zero_point))


def recorded(entry):
    values = np.array(entry["values"], entry["type"]).reshape(entry["shape"])
    return tensor(values, entry["scale"], entry["zero_point"], entry["type"]) if "scale" in entry else values


def test_a_type_holds_its_scale_and_zero_point():
    assert quantization_of(quantized_type("u1", 0.1, 3)) == (np.uint8, float(np.float32(0.1)), 3)
    assert quantized_type("u1", 0.1, 3) != quantized_type("u1", 0.1, 4)
    assert quantization_of(np.dtype("u1")) is quantization_of(np.dtype([("a", "u1")])) is None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", RECORDED, ids=[case["type"] for case in RECORDED])
def test_every_bit_is_as_caffe2_computed_it(case, engine):
    y = run(case["type"], *map(recorded, case["inputs"]), engine=engine, **case["arguments"])
    assert_same(y, recorded(case["output"]))


@pytest.mark.parametrize("engine", ENGINES)
def test_quantizing_rounds_halves_to_even_and_saturates(engine):
    x = np.float32([0.25, 0.75, -0.25, -0.75, 1e30, np.inf, -np.inf, np.nan])
    y = run("Int8Quantize", x, Y_scale=0.5, Y_zero_point=11, engine=engine)
    assert_same(y, tensor([11, 13, 11, 9, 255, 255, 0, 0], 0.5, 11))
    assert run("Int8Dequantize", y, engine=engine).tolist() == [0, 1, 0, -1, 122, 122, -5.5, -5.5]


def test_fills():
    y = run("Int8GivenTensorFill", shape=[2, 2], values=b"\0\xff\x80a", Y_scale=0.5, Y_zero_point=3)
    assert_same(y, tensor([[0, 255], [128, 97]], 0.5, 3))
    y = run("Int8GivenIntTensorFill", shape=[2], values=[-(2**31), 7], Y_scale=0.25)
    assert_same(y, tensor([-(2**31), 7], 0.25, 0, "i4"))


def test_concat_converts_parts_to_its_own_scale():
    y = run("Int8Concat", tensor([1, 2], 0.5, 1), tensor([3, 200], 1.0, 2))
    assert_same(y, tensor([1, 2, 3, 255], 0.5, 1))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("depth", [2_000, 40_000])
def test_sums_are_exact_past_float32_and_past_int32(depth, engine):
    """The bias cancels all that it can of the products."""
    x, w, total = tensor(np.full((1, depth), 255)), tensor(np.full((1, depth), 255)), depth * 255**2
    b = max(77 - total, -(2**31))
    scale = 1.0 if total + b == 77 else 2.0**22
    y = run("Int8FC", x, w, tensor([b], storage="i4"), Y_scale=scale, engine=engine)
    assert integers(y).item() == round((total + b) / scale)


@pytest.mark.parametrize("way", [run, tuned])
@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_roi_align_is_the_float_one_rounded(order, way):
    x, rois = quantized(2, 20, 19, 21), np.float32([[0, 1, 2, 13, 15], [1, -3, 0, 27.5, 9]])
    arguments = {"pooled_h": 3, "pooled_w": 2, "spatial_scale": 0.5, "order": order}
    y = way("Int8RoIAlign", x, rois, Y_scale=0.021, Y_zero_point=125, **arguments)
    assert np.abs(dequantize(y) - run("RoIAlign", dequantize(x), rois, **arguments)).max() < 0.501 * 0.021


def test_a_net_follows_a_new_scale_and_keeps_its_inner_blobs():
    ops = [
        op("Int8Conv", ["x", "w"], "a", Y_scale=0.1, Y_zero_point=128, **NHWC),
        op("Int8Flatten", "a", "b"),
        op("Int8Dequantize", "b", "y"),
    ]
    w = quantized(3, 1, 1, 6)
    workspace = workspace_on("NUMBA", x=X, w=w)
    workspace.create_net(net(*ops))
    for x in (X, tensor(integers(X), 0.01, 100)):
        workspace.feed_blob("x", x)
        workspace.run_net("net")
        want = run("Int8Conv", x, w, Y_scale=0.1, Y_zero_point=128, **NHWC)
        np.testing.assert_array_equal(workspace.fetch_blob("y"), dequantize(want).reshape(2, -1))
        assert_same(workspace.fetch_blob("a"), want)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "cause"),
    [
        ("Int8Relu", [normal(3)], {}, "expected quantized uint8 for x, got float32"),
        ("Relu", [X], {}, r"got quantized uint8 \(scale=0.02 zero_point=120\)"),
        ("Int8FC", [X, quantized(3, 120), quantized(3)], {}, "expected quantized int32 for b"),
        ("Int8FC", [X, quantized(3, 7)], {}, "x has 120 features in each row, but w expects 7"),
        ("Int8Sum", [X, X[:1]], {}, "must have one shape"),
        ("Int8Sum", [X, X], {"Y_scale": 1e-44}, "too far apart"),
        ("Int8Relu", [X], {"Y_scale": 0.5}, "must be those of its input, 0.02 and 120"),
        ("Int8Quantize", [normal(3)], {"Y_scale": 0.0}, "scale of the output must be positive, got 0"),
        ("Int8Quantize", [normal(3)], {"Y_zero_point": 256}, "zero point of the output is 256"),
        ("Int8Dequantize", [tensor([1], np.nan)], {}, "scale of x must be positive, got nan"),
        ("Int8GivenTensorFill", [], {"shape": [3], "values": b"ab"}, r"has 2 values for shape \(3,\)"),
        ("Int8GivenIntTensorFill", [], {"shape": [2], "values": [0, 2**31]}, r"values\[1\] is 2147483648"),
        ("Int8RoIAlign", [X, np.float32([[2, 0, 0, 1, 1]])], {}, "batch index 2 is outside a batch of 2"),
    ],
)
def test_faults(kind, inputs, arguments, cause, engine):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, engine=engine, **arguments)


@pytest.mark.parametrize("engine", ENGINES)
def test_slicing_and_transposing_keep_the_quantization(engine):
    x = tensor([[[[0, 1, 2], [3, 4, 5]]]], 0.5, 2)
    y = run("Int8Transpose", x, axes=[0, 3, 1, 2], engine=engine)
    assert_same(y, tensor([[[[0, 3]], [[1, 4]], [[2, 5]]]], 0.5, 2))
    y = run("Int8Slice", x, starts=[0, 0, 0, 1], ends=[-1, -1, -1, 3], engine=engine)
    assert_same(y, tensor([[[[1, 2], [4, 5]]]], 0.5, 2))
