"""Products, windows and norms: values and gradient wiring recorded from Caffe2 1.10.2, and wrong input."""

import numpy as np
import pytest
from helpers import ENGINES, assert_close, normal, op, positive, run

from caffe2.python import core
from caffe2.python.gradient_checker import check_gradients, check_second_gradients

X, W, THREE = normal(1, 3, 5, 5), normal(3, 3, 3, 3), positive(3)
ROWS = np.float32([[1, -2, 3], [-0.5, 0.3, 0]])


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "shape", "start"),
    [
        ("BatchMatMul", [ramp(3), ramp(3)], {}, (1,), [5]),
        ("BatchMatMul", [ramp(3), ramp(4, 3, 2)], {}, (4, 2), [10, 13, 28, 31]),
        ("BatchMatMul", [ramp(5, 1, 2, 3), ramp(4, 3, 2)], {"broadcast": 1}, (5, 4, 2, 2), [10, 13, 28, 40]),
        ("FCTransposed", [ramp(2, 3), ramp(3, 2, 2), ramp(4)], {}, (2, 4), [20, 24, 28, 32, 56]),
        (
            "Im2Col",
            [ramp(1, 3, 4, 3)],
            {"kernel": 2, "kernel_h": 1, "dilation_w": 2},
            (1, 6, 4, 1),
            [0, 3, 6, 9, 2],
        ),
        ("Im2Col", [ramp(1, 2, 3, 3)], {"kernel": 2, "order": "NHWC"}, (1, 1, 2, 12), [0, 1, 2, 3, 4, 5, 9]),
        ("Col2Im", [ramp(1, 8, 2, 2), ramp(1, 2, 3, 3)], {"kernel": 2}, (1, 2, 3, 3), [0, 5, 5, 10, 30, 20]),
        ("Normalize", [ROWS], {"axis": 0}, (2, 3), [0.8944272, -0.9889364, 1, -0.4472136]),
        ("Normalize", [ROWS * np.float32(1e-14)], {}, (2, 3), [0.01, -0.02, 0.03, -0.005]),
        ("NormalizeL1", [ROWS], {}, (2, 3), [0.1666667, -0.3333333, 0.5, -0.625]),
        ("RMSNorm", [ROWS, ramp(3) + 1, np.ones(3, "f4")], {}, (2, 3), [1.46291, -0.8516402, 5.1661906]),
        ("RMSNorm", [ROWS, *np.ones((2, 3), "f4")], {"eps": 1.0}, (2, 3), [1.420084, 0.1598319, 2.2602522]),
    ],
)
def test_values_match_caffe2(kind, inputs, arguments, shape, start):
    y = run(kind, *inputs, **arguments)
    assert y.shape == shape
    assert_close(y.ravel()[: len(start)], start, 1e-6)


def test_normalize_l1_leaves_zeros_alone():
    assert run("NormalizeL1", np.float32([[0, 0], [1, -3]])).tolist() == [[0, 0], [0.25, -0.75]]


@pytest.mark.parametrize(
    ("forward", "arguments", "backward"),
    [
        ("Conv x w b : y", {}, "x w dy : w b x"),
        ("Conv x w : y", {}, "x w dy : w x"),
        ("ConvTranspose x w b : y", {"no_gradient_to_input": 1}, "x w dy : w b"),
        ("FC x w b : y", {}, "x w dy : w b x"),
        ("FCTransposed x w b : y", {}, "x w dy : w b x"),
        ("MaxPool2D x : y", {}, "x y dy : x"),
        ("AveragePool x : y", {}, "x y dy : x"),
        ("LpPool x : y", {}, "x y dy : x"),
        ("LRN x : y scale", {"size": 3}, "x y dy : x"),
        ("Softmax x : y", {}, "y dy : x"),
        ("AffineChannel x s b : y", {}, "dy s : x"),
        ("AffineChannel x s b : y", {"is_learnable": 1}, "dy x s : x s b"),
        ("InstanceNorm x s b : y mean rstd", {}, "x s b dy mean rstd : x s b"),
        ("GroupNorm x s b : y mean rstd", {}, "dy x s b mean rstd : x s b"),
        ("LayerNorm x : y mean std", {}, "dy y mean std x : x"),
        ("LayerNorm x s b : y mean std", {"elementwise_affine": 1}, "dy y mean std x s : x s b"),
        ("RMSNorm x s b : y rrms", {}, "dy x s rrms : x s b"),
        ("SpatialBN x s b m v : y m v mean rstd", {"is_test": 0}, "x s dy mean rstd : x s b"),
        ("SpatialBN x s b m v : y", {"is_test": 1}, "x s dy m v : x s b"),
        ("Normalize x : y", {}, "x dy : x"),
        ("SoftmaxWithLoss x labels : p y", {}, "x labels p dy : x"),
        ("SpatialSoftmaxWithLoss x labels w : p y", {}, "x labels w p dy : x"),
        ("LabelCrossEntropy x labels : y", {}, "x labels dy : x"),
        ("CrossEntropy x labels : y", {}, "x labels dy : x"),
        ("AveragedLoss x : y", {}, "x dy : x"),
        ("MakeTwoClass x : y", {}, "dy : x"),
        ("SigmoidCrossEntropyWithLogits x t : y", {}, "dy x t : x"),
        ("WeightedSigmoidCrossEntropyWithLogits x t w : y", {}, "dy x t w : x"),
        ("MarginRankingCriterion a b signs : y", {}, "a b signs dy : a b"),
        ("SquaredL2Distance a b : y", {}, "a b dy : a b"),
        ("CosineSimilarity a b : y", {}, "a b dy : a b"),
    ],
)
def test_gradients_are_wired_as_in_caffe2(forward, arguments, backward):
    ((kind, *inputs), outputs), (read, differentiated) = (
        [side.split() for side in text.split(":")] for text in (forward, backward)
    )
    grads = ["dy" if name == "y" else None for name in outputs]
    (made,), _ = core.GradientRegistry.GetGradientForOp(op(kind, inputs, outputs, **arguments), grads)
    assert (made.type, made.input) == (f"{kind}Gradient", read)
    assert made.output == [f"{name}_grad" for name in differentiated]


def test_matmul_has_gradients_when_given_a_shape_and_so_second_gradients():
    feeds = {"a": normal(4, 3), "b": normal(3, 1, 2), "like": normal(2, 4)}
    assert check_gradients([op("MatMul", list(feeds), "y")], feeds, ["y"]) == ["a", "b"]
    del feeds["like"]
    assert set(check_second_gradients([op("MatMul", list(feeds), "y")], feeds, ["y"])) == {
        "a",
        "b",
        "y_first",
    }


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_two_batches_normalized_together_equal_one_large_batch(order, engine):
    def call(kind, *inputs, outputs, **arguments):
        return run(kind, *inputs, outputs=outputs, order=order, engine=engine, **arguments)

    x, dy, parameters = normal(4, 3, 3, 3) + 1, normal(4, 3, 3, 3, seed=1), list(positive(4, 3))
    y, *statistics = call("SpatialBN", x, *parameters, outputs=5)
    saved = statistics[2:]
    dx, *dparameters = call("SpatialBNGradient", x, parameters[0], dy, *saved, outputs=3)
    halves = (slice(0, 2), slice(2, 4))
    sums = np.sum([call("ChannelStats", x[half], outputs=2) for half in halves], 0)
    dsums = np.sum([call("ChannelBackpropStats", x[half], *saved, dy[half], outputs=2) for half in halves], 0)
    for half in halves:
        got = call("SpatialBN", x[half], *parameters, *sums, outputs=5, num_batches=2)
        got += call(
            "SpatialBNGradient", x[half], parameters[0], dy[half], *saved, *dsums, outputs=3, num_batches=2
        )
        for part, want in zip(got, [y[half], *statistics, dx[half], *np.divide(dparameters, 2)], strict=True):
            assert_close(part, want)


def test_batch_norm_keeps_its_running_statistics_finite_on_no_sample_or_one():
    _, mean, var, *saved = run("SpatialBN", X[:0], *[THREE] * 4, outputs=5)
    assert (mean == THREE).all() and (var == THREE).all() and not np.any(saved)
    assert_close(run("SpatialBN", X[:, :, 0, 0], *[THREE] * 4, outputs=5)[2], 0.9 * THREE)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stride_far_beyond_the_image_takes_the_first_window(engine):
    assert (
        run("MaxPool", X, kernel=2, stride=2**30, engine=engine).ravel() == X[0, :, :2, :2].max((1, 2))
    ).all()


HUGE = {"kernel": 10**6, "pad": 10**6 - 1, "stride": 10**6}


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "cause"),
    [
        ("Conv", [X, W], {"pad": -1}, "pads cannot be negative"),
        ("Conv", [X, W], {"stride": 2**40}, r"stride must be below 2\*\*31"),
        (
            "Conv",
            [X, W],
            {"pad": 10**6, "dilation": 10**6},
            r"\(5, 5\) would be padded to \(2000005, 2000005\)",
        ),
        ("ConvGradient", [X, W, X], {"outputs": 3}, r"dy should have shape \(1, 3, 3, 3\)"),
        ("ConvTranspose", [X, W], {"pad": 4}, "leave nothing of the output"),
        ("ConvTranspose", [X, W], {"stride": 2, "adj": 3}, "adjs must be from 0 to the strides"),
        ("MaxPool", [X], HUGE, "would be padded to"),
        ("AveragePool", [X], {"kernel": 500, "pad": 499}, "far larger than an image"),
        ("MaxUnpool", [X, X.astype("i4")], {"kernel": 2, "pad": -1}, "pads cannot be negative"),
        ("Im2Col", [X], {}, "kernel must be at least 1"),
        ("Im2Col", [X[0]], {"kernel": 2}, "with a batch axis"),
        ("Col2Im", [X, X], {"kernel": 2}, r"x should have shape \(1, 12, 4, 4\)"),
        ("BatchMatMul", [ramp(2, 3), ramp(2, 3)], {}, "3 values meet 2"),
        ("BatchMatMul", [ramp(1, 2, 3), ramp(4, 3, 2)], {}, "set broadcast=1"),
        ("BatchMatMul", [ramp(2, 2, 3), ramp(4, 3, 2)], {"broadcast": 1}, "cannot be broadcast"),
        ("FCTransposed", [ROWS, ROWS, THREE], {}, "x has 3 features in each row, but w expects 2"),
        ("RMSNorm", [ROWS, THREE[:2], THREE], {}, "scale needs 3 values"),
        ("LayerNorm", [ROWS], {"epsilon": -1.0}, "epsilon cannot be negative"),
        ("SpatialBN", [X, *[THREE] * 4], {"momentum": 1.5}, "momentum must be from 0 to 1"),
        ("SpatialBN", [X, *[THREE] * 4], {"num_batches": 2}, "sums and sumsq go with"),
        ("SpatialBN", [X, *[THREE] * 5, THREE[:2]], {"num_batches": 2}, "sumsq needs a value for each of 3"),
        ("Normalize", [ROWS], {"axis": 2}, "axis 2 is out of range"),
    ],
)
def test_a_fault_is_found_before_any_kernel_runs(kind, inputs, arguments, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, engine="NUMBA", **arguments)
