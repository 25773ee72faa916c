"""The quantized kernels give the reference's every bit."""

import numpy as np
import pytest
from helpers import kernels, net, normal, op, run, workspace_on
from kernel_checks import kernels_only, tuned
from samples.int8 import assert_same, bias, quantized

from recaffe.operators.cpu.int8 import winograd
from recaffe.operators.quantized import integers, quantized_type

NHWC = {"order": "NHWC"}


def typed(values, scale, zero_point, storage="u1"):
    return np.asarray(values).astype(storage).view(quantized_type(storage, scale, zero_point))


def mostly_small(*shape, zero_point, seed):
    """Like trained weights, of which only a few are large enough to saturate a product of bytes."""
    rng = np.random.RandomState(seed)
    spread = np.where(rng.rand(*shape) < 0.002, 200, 18)
    return typed((zero_point + spread * rng.randn(*shape)).clip(0, 255), 0.05, zero_point)


def layer_kernels(feeds, *operators):
    """Checks the last operator's output, and gives the kernels that made it."""
    last = operators[-1].output[0]
    plain, fast = (workspace_on(engine, **feeds) for engine in ("REFERENCE", "NUMBA"))
    plain.create_net(net(*operators, outputs=[last])).run()
    with kernels_only():
        fast.create_net(net(*operators, outputs=[last])).run()
    assert_same(fast.fetch_blob(last), plain.fetch_blob(last))
    return kernels(fast)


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
        ("Conv", (1, 8, 7, 64), (64, 3, 3, 4), {"group": 16, "pad": 1}),
        ("Conv", (2, 9, 9, 40), (40, 2, 2, 1), {"group": 40, "dilation": 2}),
        ("Conv", (1, 11, 23, 20), (20, 6, 7, 1), {"group": 20, "pad": 2}),
        ("Conv", (3, 15, 15, 16), (24, 1, 1, 16), {"stride": 2}),
        ("Conv", (2, 19, 7), (40, 3, 7), {}),
        ("Conv", (1, 4, 5, 6, 7), (9, 2, 3, 2, 7), {"pad": 1}),
        ("ConvTranspose", (2, 12, 12, 81), (81, 4, 4, 81), {"stride": 2, "pad": 1}),
        ("ConvTranspose", (1, 5, 1, 6), (6, 2, 2, 5), {"stride": 3, "adj": 1, "group": 2}),
        ("ConvTranspose", (1, 4, 5, 3), (3, 3, 3, 4), {"stride": 2, "dilation": 2}),
        ("FC", (1, 1001), (1000, 1001), {}),
        ("FCRelu", (121, 1, 1, 160), (81, 160), {}),
    ],
)
@pytest.mark.parametrize("weights", [quantized, mostly_small])
def test_product_kernels_equal_the_reference(kind, x, w, arguments, weights):
    outputs = w[-1] * arguments.get("group", 1) if kind == "ConvTranspose" else w[0]
    inputs = quantized(*x), weights(*w, zero_point=131, seed=1), bias(outputs)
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


@pytest.mark.parametrize("x_zero", [0, 255])
@pytest.mark.parametrize("w_zero", [0, 128, 255])
def test_the_largest_products_do_not_saturate(x_zero, w_zero):
    w = np.full((40, 256), w_zero)
    w[:, :8] = np.random.RandomState(0).choice([0, 255], (40, 8))
    inputs = typed(np.random.RandomState(1).choice([0, 255], (30, 256)), 1, x_zero), typed(w, 1, w_zero)
    assert_same(*(way("Int8FC", *inputs, Y_scale=4100.0, Y_zero_point=128) for way in (tuned, run)))
    inputs = inputs[0][:, :240].reshape(1, 12, 15, 40), inputs[1][:, :9].reshape(40, 3, 3, 1)
    depthwise = {"group": 40, "Y_scale": 4700.0, "Y_zero_point": 128, **NHWC}
    assert_same(*(way("Int8Conv", *inputs, **depthwise) for way in (tuned, run)))


@pytest.mark.parametrize("kind", ["Int8FC", "Int8FCRelu"])
@pytest.mark.parametrize(
    "factor", [1e6, 7.3, 1, 0.5, 0.4999, 0.25, 2**-3, 0.0123, 2**-12, 2**-16, 3e-5, 1.5e-5, 1.7e-7]
)
def test_sums_on_either_side_of_every_step_round_as_the_reference_does(kind, factor):
    """The biases are the sums, and the rows move them across each step of the output."""
    steps = np.rint((np.arange(-140, 141) + 0.5) / factor)
    sums = typed([*steps, 2**30, -(2**30)], 1, 0, "i4")
    inputs = typed(np.arange(9)[:, None], factor, 4), typed(np.ones((sums.size, 1)), 1, 0), sums
    assert_same(*(way(kind, *inputs, Y_scale=1.0, Y_zero_point=120) for way in (tuned, run)))


@pytest.mark.parametrize("scales", [(1, 1), (0.5, 0.25), (1.5, 1e-4), (0.37, 0.81), (1e-3, 2e-3), (3e4, 1)])
def test_every_pair_of_values_is_added_as_the_reference_does(scales):
    a, b = map(typed, np.indices((256, 256)), scales, (100, 255))
    assert_same(*(way("Int8Add", a, b, Y_scale=1.0, Y_zero_point=128) for way in (tuned, run)))


@pytest.mark.parametrize("tile", winograd.TILES)
@pytest.mark.parametrize(
    ("x", "outputs", "pads"), [((2, 29, 18, 35), 70, [1] * 4), ((1, 7, 7, 64), 256, [0, 2, 3, 0])]
)
def test_winograd_is_exact(tile, x, outputs, pads, monkeypatch):
    """Values at both ends of their range make the transforms as large as they get."""
    monkeypatch.setattr(winograd, "best_tile", lambda *given: tile)
    rng = np.random.RandomState(0)
    x, w = (rng.choice([0, 255], shape) for shape in (x, (outputs, 3, 3, x[-1])))
    w[0], w[1], x[0, :6, :6] = 255, 0, 255
    feeds = {"x": typed(x, 1, 128), "w": typed(w, 1, 127), "b": bias(outputs)}
    conv = op("Int8Conv", ["x", "w", "b"], "y", pads=pads, Y_scale=9000.0, Y_zero_point=128, **NHWC)
    assert layer_kernels(feeds, conv) == [f"NUMBA int8 winograd {tile}"]


@pytest.mark.parametrize(("weight", "is_exact"), [(228, True), (229, False)])
def test_winograd_is_chosen_only_if_the_largest_sum_fits(weight, is_exact):
    """That is 9 * 64 * 255 * weight, which the larger tile makes 64 times too large."""
    feeds = {
        "x": typed(np.full((1, 28, 28, 64), 255), 1, 0),
        "w": typed(np.full((64, 3, 3, 64), weight), 1, 0),
    }
    conv = op("Int8Conv", ["x", "w"], "y", pad=1, Y_scale=2e5, **NHWC)
    assert (layer_kernels(feeds, conv) == ["NUMBA int8 winograd 4"]) == is_exact


@pytest.mark.parametrize("ending", [["Add"], ["SumRelu"], ["Sum", "Relu"], ["Relu"]], ids="+".join)
@pytest.mark.parametrize(
    ("kind", "w", "arguments"),
    [
        ("ConvRelu", (72, 1, 1, 72), {}),
        ("Conv", (72, 3, 3, 72), {"pad": 1}),
        ("Conv", (72, 3, 3, 1), {"pad": 1, "group": 72}),
        ("ConvTranspose", (72, 2, 2, 72), {"stride": 2}),
        ("FC", (72, 72), {"axis": 3}),
    ],
)
def test_a_residual_and_a_relu_are_fused(kind, w, arguments, ending):
    x, stride = quantized(1, 20, 19, 72), arguments.get("stride", 1)
    other = quantized(1, 20 * stride, 19 * stride, 72, scale=0.7, zero_point=90)
    y = {"Y_scale": 0.04 * (np.prod(w) / 72) ** 0.5, "Y_zero_point": 117}
    operators = [op(f"Int8{kind}", ["x", "w"], "y", **arguments, **y, **NHWC)]
    for name in ending:
        inputs, own = (
            (["y"], {}) if name == "Relu" else (["other", "y"], {"Y_scale": 0.9, "Y_zero_point": 99})
        )
        operators.append(op(f"Int8{name}", inputs, "y", **own))
    found = layer_kernels({"x": x, "w": quantized(*w, seed=1), "other": other}, *operators)
    assert found[1:] == ["fused"] * len(ending)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_planes_are_interleaved_as_they_are_quantized(channels):
    quantize = op("Int8Quantize", "pixels", "y", Y_scale=0.02, Y_zero_point=100)
    layer_kernels({"x": normal(2, channels, 77, 131)}, op("NCHW2NHWC", "x", "pixels"), quantize)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("Transpose", ["x"], {"axes": [0, 2, 3, 1]}),
        ("ChannelShuffle", ["x"], {"group": 3, **NHWC}),
        ("ChannelShuffle", ["x"], {"group": 2}),
        ("Slice", ["x"], {"starts": [0, 1, 0, 70], "ends": [-1, -1, -1, 71]}),
        ("Slice", ["x"], {"starts": [1, 0, 2], "ends": [2, -1, 9]}),
        ("Concat", ["x", "other", "x"], NHWC),
        ("Concat", ["other", "x"], {"axis": 1, "add_axis": 1, "Y_scale": 0.05}),
        ("Sigmoid", ["x"], {"Y_scale": 1 / 256}),
        ("LeakyRelu", ["x"], {"alpha": 0.2, "Y_scale": 0.013, "Y_zero_point": 40}),
    ],
)
def test_the_next_kernel_finds_its_input_in_order(kind, inputs, arguments):
    feeds = {"x": quantized(2, 14, 11, 75), "other": quantized(2, 14, 11, 75, scale=0.03, seed=1)}
    layer_kernels(feeds, op(f"Int8{kind}", inputs, "t", **arguments), op("Int8Relu", "t", "y"))


def test_one_executable_serves_a_class_of_sizes(compiled):
    weights = {
        "first": mostly_small(64, 3, 3, 3, zero_point=99, seed=1),
        "square": mostly_small(64, 3, 3, 64, zero_point=128, seed=2),
        "planes": quantized(64, 3, 3, 1),
        "up": mostly_small(64, 4, 4, 6, zero_point=140, seed=3),
    }
    y = {"Y_zero_point": 128, **NHWC}
    definition = net(
        op("NCHW2NHWC", "x", "a"),
        op("Int8Quantize", "a", "a", Y_scale=0.02, Y_zero_point=128),
        op("Int8ConvRelu", ["a", "first"], "a", stride=2, pad=1, Y_scale=0.2, **y),
        op("Int8Conv", ["a", "square"], "b", pad=1, Y_scale=2.0, **y),
        op("Int8Add", ["a", "b"], "b", Y_scale=2.0, **y),
        op("Int8Conv", ["b", "planes"], "b", pad=1, group=64, Y_scale=9.0, **y),
        op("Int8MaxPool", "b", "b", kernel=2, stride=2, **NHWC),
        op("Int8ChannelShuffle", "b", "b", group=4, **NHWC),
        op("Int8ConvTranspose", ["b", "up"], "b", stride=2, pad=1, Y_scale=150.0, **y),
        op("Int8Concat", ["b", "b"], "y", **NHWC),
        outputs=["y"],
    )
    plain, fast = (workspace_on(engine, x=normal(2, 3, 8, 8), **weights) for engine in ("REFERENCE", "NUMBA"))
    nets, counts = [each.create_net(definition) for each in (plain, fast)], []
    for size in [(40, 41), (45, 50), (57, 36), (38, 63), (51, 51), (62, 44)]:
        for workspace, each in zip((plain, fast), nets):
            workspace.feed_blob("x", normal(2, 3, *size))
            before = len(compiled)
            each.run()
        counts.append(len(compiled) - before)
        assert_same(fast.fetch_blob("y"), plain.fetch_blob("y"))
    assert len(np.unique(integers(fast.fetch_blob("y")))) > 30
    assert counts[0] and not any(counts[2:])
