"""Element-wise operators, slices, masks, encodings and fills: their values, and what they refuse."""

import math

import numpy as np
import pytest
from helpers import assert_close, net, normal, op, run, workspace_on

from caffe2.python import core

floats, ints, longs, nan, inf = np.float32, np.int32, np.int64, np.nan, np.inf
X = floats([[0, 1, 2], [3, 4, 5]])
SQUARE, CUBE = np.ones((3, 3), floats), np.ones((2, 2, 2), floats)


def bools(*values):
    return np.array(values, bool)


def by_kind(rows):
    return [pytest.param(*row, id=row[0]) for row in rows]


@pytest.mark.parametrize(
    ("kind", "formula"),
    {
        **{name.title(): getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
        **{name.title(): getattr(math, name) for name in ("sinh", "cosh", "erf", "cbrt", "floor", "ceil")},
        "Log1p": math.log1p,
        "Cube": lambda x: x**3,
        "Sign": lambda x: (x > 0) - (x < 0),
        "Softsign": lambda x: x / (1 + abs(x)),
        "Swish": lambda x: x / (1 + math.exp(-x)),
        "Mish": lambda x: x * math.tanh(math.log(1 + math.exp(x))),
    }.items(),
)
def test_a_function_follows_its_formula(kind, formula):
    x = [-0.9, -0.25, 0.0, 0.5]
    assert_close(run(kind, np.array(x)), [float(formula(value)) for value in x], 1e-14)


# What Caffe2 gives for the inputs -3, -1, 0, 1, 3 and 7.
@pytest.mark.parametrize(
    ("kind", "expected"),
    {
        "Elu": [-0.95021296, -0.63212055, 0, 1, 3, 7],
        "Selu": [-1.6705687, -1.1113306, 0, 1.050701, 3.152103, 7.354907],
        "HardSigmoid": [0, 0.3, 0.5, 0.7, 1, 1],
        "Logit": [-13.81551] * 3 + [13.802318] * 3,
        "Gelu": [-0.004049694, -0.15865526, 0, 0.8413447, 2.9959502, 7],
        "ReluN": [0, 0, 0, 1, 3, 6],
        "ThresholdedRelu": [0, 0, 0, 0, 3, 7],
        "Softplus": [0.04858733, 0.31326163, 0.6931472, 1.3132616, 3.0485873, 7.0009117],
    }.items(),
)
def test_an_activation_has_caffe2s_defaults_and_passes_nan_on(kind, expected):
    assert_close(run(kind, floats([-3, -1, 0, 1, 3, 7, nan])), [*expected, nan], 1e-6)


@pytest.mark.parametrize("kind", ["Softplus", "Swish", "Mish", "Gelu"])
def test_a_soft_relu_does_not_overflow(kind):
    assert run(kind, floats([-1000, 1000])).tolist() == [0, 1000]


A, B = ints([1, 2, 3]), ints([2])
P, Q = bools(0, 0, 1, 1), bools(0, 1, 0, 1)
BLANK = {"fill_val": 0.0}

# fmt: off
ANSWERS = [
    ("Gelu", [floats([1])], {"fast_gelu": 1}, floats([0.841192])),
    ("Clip", [X], {"min": 1.0, "max": 3.5}, floats([[1, 1, 2], [3, 3.5, 3.5]])),
    ("Clip", [floats([inf, -1])], {"min": 0.0}, floats([np.finfo(floats).max, 0])),
    ("ClipGradient", [floats([0, 0.5, 1]), floats([2, 2, 2])], {"min": 0.0, "max": 1.0}, floats([0, 2, 0])),
    ("Pow", [X, floats([1, 2])], {"broadcast": 1, "axis": 0}, floats([[0, 1, 2], [9, 16, 25]])),
    ("ElementwiseLinear", [X, floats([1, 2, 3]), floats([1, 0, 1])], {}, floats([[1, 2, 7], [4, 8, 16]])),
    ("Max", [floats([1, 5, nan]), floats([2, 4, 0])], {}, floats([2, 5, nan])),
    ("Min", [A, A[::-1], A + 1], {}, ints([1, 2, 1])),
    ("Mean", [X, X, 4 * X], {}, 2 * X),
    ("EQ", [A, B], {}, bools(0, 1, 0)),
    ("NE", [A, B], {}, bools(1, 0, 1)),
    ("LT", [A, B], {}, bools(1, 0, 0)),
    ("LE", [A, B], {}, bools(1, 1, 0)),
    ("GT", [A, B], {}, bools(0, 0, 1)),
    ("GE", [A, B], {}, bools(0, 1, 1)),
    ("And", [P, Q], {}, bools(0, 0, 0, 1)),
    ("Or", [P, Q], {}, bools(0, 1, 1, 1)),
    ("Xor", [P, Q], {}, bools(0, 1, 1, 0)),
    ("Not", [P], {}, bools(1, 1, 0, 0)),
    ("BitwiseAnd", [A, B], {}, ints([0, 2, 2])),
    ("BitwiseOr", [A, B], {}, ints([3, 2, 3])),
    ("BitwiseXor", [A, B], {}, ints([3, 0, 1])),
    ("Where", [bools(1, 0), X, -X], {"broadcast_on_rows": 1}, floats([[0, 1, 2], [-3, -4, -5]])),
    ("IsMemberOf", [np.array([b"a", b"b"])], {"value": ["a"]}, bools(1, 0)),
    ("IsNaN", [floats([inf, nan])], {}, np.uint8([0, 1])),
    ("ReplaceNaN", [floats([inf, nan])], {"value": 2.0}, floats([inf, 2])),
    ("Mod", [ints([-7, 7])], {"divisor": 3}, ints([-1, 1])),
    ("Mod", [ints([-7, 7])], {"divisor": -3, "sign_follow_divisor": 1}, ints([-1, -2])),
    ("Cast", [floats([1.5])], {"to": 4}, np.array([b"1.500000"], object)),
    ("Size", [X], {}, np.array(6)),
    ("PrependDim", [X], {"dim_size": 2}, X[:, None]),
    ("MergeDim", [X], {}, X.ravel()),
    ("Reshape", [floats([])], {"shape": [0, -1]}, np.empty((0, 0), floats)),
    ("Slice", [X], {"starts": [0, -2], "ends": [-1, -1]}, floats([[2], [5]])),
    ("Slice", [X], {"starts": [0, 5], "ends": [-1, 9]}, floats([[], []])),
    ("Slice", [X, ints([1]), ints([2])], {}, floats([[3, 4, 5]])),
    ("Slice", [X], {"starts": [1, 1], "ends": [2, 2]}, floats([[4]])),
    ("Expand", [X[:1], longs([2, 1, -1])], {}, floats([[[0, 1, 2]], [[0, 1, 2]]])),
    ("Expand", [X[:1], longs([0, 3])], {}, X[:0]),
    ("Tile", [X, ints([2])], {"axis": 1}, floats([[0, 1, 2, 0, 1, 2], [3, 4, 5, 3, 4, 5]])),
    ("NumpyTile", [ints([[1, 2]]), longs([2, 2])], {}, ints([[1, 2, 1, 2], [1, 2, 1, 2]])),
    ("Range", [floats([3])], {}, floats([0, 1, 2])),
    ("Range", [ints([5]), ints([0]), ints([-2])], {}, ints([5, 3, 1])),
    ("Range", [floats([1]), floats([0])], {}, floats([])),
    ("Range", [floats([0]), floats([0.3]), floats([0.1])], {}, floats([0, 0.1, 0.2])),
    ("DiagonalFill", [], {"shape": [4, 2], "value": 2, "dtype": 2}, ints([[2, 0], [0, 2], [0, 0], [2, 0]])),
    ("Float16ConstantFill", [], {"shape": [2], "value": 2}, np.float16([2, 2])),
    ("GivenTensorByteStringToUInt8Fill", [], {"shape": [2], "values": [b"a\0"]}, np.uint8([97, 0])),
    ("Bucketize", [floats([-3, -1, 0, 3, 7, nan])], {"boundaries": [-1, 1, 3]}, ints([0, 0, 1, 2, 3, 0])),
    ("OneHot", [longs([1, 0]), longs([3])], {}, floats([[0, 1, 0], [1, 0, 0]])),
    ("SegmentOneHot", [ints([2, 0, 1]), longs([1, 1, 0]), longs([2])], {}, floats([[0, 1], [0, 0], [1, 0]])),
    ("BatchOneHot", [longs([[1, 5], [2, 7]]), ints([2, 1]), longs([2, 1, 5])], {},
        longs([[0, 1, 1], [1, 0, 0]])),
    ("BatchBucketOneHot", [floats([[1, 5], [2, 7]]), ints([3, 1]), floats([1, 2, 2, 5])], {},
        floats([[1, 0, 0, 0, 1, 0], [0, 0, 1, 0, 0, 1]])),
    ("BooleanMask", [X, bools(0, 1)], {}, floats([[3, 4, 5]])),
    ("BooleanMaskLengths", [ints([1, 2]), bools(0, 1, 1)], {}, ints([0, 2])),
    ("BooleanUnmask", [bools(0, 1), floats([5]), bools(1, 1), floats([6])], {}, floats([6, 5])),
    ("SequenceMask", [SQUARE], {"mode": "upper", **BLANK}, np.tril(SQUARE)),
    ("SequenceMask", [SQUARE], {"mode": "lower", **BLANK}, np.triu(SQUARE)),
    ("SequenceMask", [SQUARE], {"mode": "upperdiag", **BLANK}, np.tril(SQUARE, -1)),
    ("SequenceMask", [SQUARE], {"mode": "lowerdiag", **BLANK}, np.triu(SQUARE, 1)),
    ("SequenceMask", [X, ints([1, 5])], {"mode": "sequence"}, floats([[0, -inf, -inf], [3, 4, 5]])),
    ("SequenceMask", [SQUARE, ints([0, 1, 5])], {"mode": "window", "radius": 1, **BLANK},
        floats([[1, 1, 0], [1, 1, 1], [0, 0, 0]])),
    ("SequenceMask", [CUBE, ints([0, 1])], {"mode": "sequence", "batch": 0, "axis": 2, **BLANK},
        floats([[[0, 0], [1, 0]], [[0, 0], [1, 0]]])),
    ("SequenceMask", [CUBE, ints([0, 1])], {"mode": "sequence", "repeat_from_axis": 2, **BLANK},
        floats([[[0, 0], [0, 0]], [[1, 1], [0, 0]]])),
]

FAULTS = [
    ("Div", [A, ints([1, 0, 1])], {}, r"division by zero: b\[1\] is 0"),
    ("Mod", [A], {"divisor": 0}, "division by zero"),
    ("Pow", [X, X], {"exponent": 2.0}, "either an `exponent` argument or a second input"),
    ("Max", [X, X[0]], {}, r"one shape, got \(2, 3\), \(3,\)"),
    ("BitwiseOr", [X, X], {}, "takes integers or bools"),
    ("Where", [bools(1, 0), X, X], {}, r"condition should have shape \(2, 3\)"),
    ("NanCheck", [floats([0, inf, nan]), A], {}, r"x\[1\] is inf, and 2 of 3 .* input 1 starts \[1 2 3\]"),
    ("Slice", [X], {"starts": [0, 2], "ends": [-1, 1]}, "axis 1 would go from 2 to 1"),
    ("Slice", [X, B], {}, "needs `starts` and `ends`"),
    ("Expand", [X, longs([2])], {}, "cannot expand"),
    ("Tile", [X], {"tiles": -1}, "cannot repeat"),
    ("Range", [B, B, 0 * B], {}, "step must not be 0"),
    ("Range", [floats([inf])], {}, "cannot count from 0 to inf"),
    ("UniqueUniformFill", [A, B], {"min": 1, "max": 3}, "cannot draw 3 different values from 2"),
    ("Bucketize", [X], {"boundaries": [1.0, 0.0]}, "rising order"),
    ("OneHot", [A, longs([3])], {}, r"indices\[2\] is 3, outside \[0, 3\)"),
    ("SegmentOneHot", [ints([1, 3]), A, longs([4])], {}, r"should add up to 3, but lengths\[1\] is 3"),
    ("SplitByLengths", [X, ints([4, -1])], {}, r"lengths\[1\] is -1"),
    ("TopKGradient", [X, longs(X), X], {}, r"indices\[3\] is 3"),
    ("BooleanUnmask", [bools(1, 0), B], {}, "no mask is true at position 1"),
    ("SequenceMask", [X, B], {"mode": "sequence"}, "a value for each of 2 rows, got 1"),
]
# fmt: on


@pytest.mark.parametrize(("kind", "inputs", "arguments", "expected"), by_kind(ANSWERS))
def test_known_answers(kind, inputs, arguments, expected):
    y = run(kind, *inputs, **arguments)
    assert y.dtype == expected.dtype
    assert_close(y, expected, 1e-6)


@pytest.mark.parametrize(("kind", "inputs", "arguments", "cause"), by_kind(FAULTS))
def test_a_fault_is_explained(kind, inputs, arguments, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, **arguments)


def test_top_k_keeps_ties_in_order_puts_nan_first_and_pads():
    values, indices, flat = run("TopK", floats([[1, 3, 3], [2, nan, 0]]), outputs=3, k=4)
    assert_close(values, [[3, 3, 1, 0], [nan, 2, 0, 0]], 0)
    assert indices.tolist() == [[1, 2, 0, -1], [1, 0, 2, -1]]
    assert flat.tolist() == [1, 2, 0, -1, 4, 3, 5, -1]


def test_split_by_lengths_adds_up_groups_or_scales_them():
    parts = run("SplitByLengths", X, ints([1, 0, 1, 1]), outputs=2)
    assert [part.tolist() for part in parts] == [[[0], [3]], [[1, 2], [4, 5]]]
    parts = run("SplitByLengths", X.ravel(), ints([1, 2]), outputs=2, axis=0, use_scaling_lengths=1)
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3, 4, 5]]


def test_unique_draws_differ_and_avoid_what_they_are_told_to():
    assert sorted(run("UniqueUniformFill", normal(4), ints([2, 9]), min=1, max=5)) == [1, 3, 4, 5]
    assert len(set(run("UniqueUniformFill", shape=[50], min=0, max=1 << 60, dtype=10))) == 50


def test_every_term_that_ties_for_the_maximum_gets_the_gradient():
    grads = run("MaxGradient", floats([1, 4]), floats([2, 3]), floats([1, 0]), floats([1, 4]), outputs=2)
    assert [grad.tolist() for grad in grads] == [[2, 0], [2, 3]]


def test_div_gradient_needs_only_the_shape_of_a_and_takes_its_older_form():
    b, y, dy = floats([2, 4]), floats([[1, 2], [3, 4]]), floats([[2, 2], [2, 2]])
    for inputs in ([dy, 0 * y, b, y], [b, y, dy]):
        da, db = run("DivGradient", *inputs, outputs=2)
        assert da.tolist() == [[1, 0.5], [1, 0.5]] and db.tolist() == [-4, -3]


def test_negate_gradient_changes_only_the_gradient():
    forward = op("NegateGradient", "x", "y")
    backward, (dx,) = core.GradientRegistry.GetGradientForOp(forward, ["y"])
    workspace = workspace_on("REFERENCE", x=X)
    for definition in (forward, *backward):
        workspace.run_operator_once(definition)
    assert (workspace.fetch_blob("y") == X).all() and (workspace.fetch_blob(dx) == -X).all()


def test_nan_check_runs_even_if_its_output_is_not_wanted():
    workspace = workspace_on("REFERENCE", x=floats([nan]))
    with pytest.raises(RuntimeError, match="not finite"):
        workspace.run_net_once(net(op("NanCheck", "x", "checked"), op("Relu", "x", "y"), outputs=["y"]))


@pytest.mark.parametrize("k", [1, 3, 8, 9])
def test_top_k_is_the_start_of_a_steady_sort(k):
    x = np.random.RandomState(k).choice(floats([-inf, -1, 0, 2, inf, nan]), (50, 9))
    ranked = [sorted(range(9), key=lambda i: (0, 0) if math.isnan(row[i]) else (1, -row[i])) for row in x]
    y, indices = run("TopK", x.T, k=k, axis=0, outputs=2)
    assert indices.T.tolist() == [row[:k] for row in ranked]
    np.testing.assert_array_equal(y.T, np.take_along_axis(x, indices.T, 1))


def test_erf_and_gelu_keep_their_digits_in_float64():
    x = np.append(np.random.RandomState(0).uniform(-9, 9, 2000), [0, 1e-300, -1e-5, 40, -1e300])
    np.testing.assert_allclose(run("Erf", x), list(map(math.erf, x)), rtol=1e-15)
    gelu = [value * math.erfc(value * -math.sqrt(0.5)) / 2 for value in x]
    np.testing.assert_allclose(run("Gelu", x), gelu, rtol=1e-14)
    np.testing.assert_array_equal(run("Erf", floats([inf, -inf, nan])), [1, -1, nan])


def test_planar_images_are_normalized_by_channel():
    x = np.arange(8, dtype=floats).reshape(1, 2, 2, 2)
    y = run("NormalizePlanarYUV", x, floats([[1, 2]]), floats([[2, 4]]))
    assert y.tolist() == [[[[-0.5, 0], [0.5, 1]], [[0.5, 0.75], [1, 1.25]]]]


def test_a_backward_pass_goes_by_a_frozen_8_bit_table():
    built = core.Net("frozen")
    built.Mul([built.SparseLengthsSumFused8BitRowwise(["table", "i", "n"], "rows"), "w"], "y")
    grads = built.AddGradientOperators({"y": "dy"})
    assert "w" in grads and "table" not in grads


def test_a_fault_in_data_gives_the_value_and_its_position():
    with pytest.raises(RuntimeError, match=r"b\[1\] is 0"):
        run("OnnxMod", ints([4, 4]), ints([3, 0]))
    with pytest.raises(RuntimeError, match=r"rois\[0\] is nan"):
        run("BBoxTransform", floats([[nan, 0, 0, 1, 1]]), floats([[0, 0, 0, 0]]), floats([[9, 9, 1]]))
