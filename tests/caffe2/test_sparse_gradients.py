import numpy as np
import pytest
from helpers import net, normal, op

from caffe2.python import core
from caffe2.python.gradient_checker import check_gradients, check_second_gradients

Slice = core.GradientSlice


def spelled(operators):
    return [f"{o.type} {' '.join(o.input)} -> {' '.join(o.output)}" for o in operators]


def parsed(*lines):
    return [op(*line.split(": ")) for line in lines]


# As Caffe2 in PyTorch 1.10.2 gives them.
@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("Gather", "x i", {"dense_gradient": 1}, "SparseToDense i g x -> x_grad"),
        ("Gather", "x i", {"axis": 1}, "BatchGatherGradient x i g -> x_grad"),
        ("SparseToDense", "i x", {}, "Gather g i -> x_grad"),
        ("LengthsTile", "x n", {}, "LengthsSum g n -> x_grad"),
        ("LengthsMean", "x n", {}, "LengthsIndicesInGradientMeanGradient g n x -> x_grad"),
        ("LengthsMax", "x n", {}, "LengthsMaxWithMainInputAndForwardOutputGradient y g n x -> x_grad"),
        ("LengthsWeightedSum", "x w n", {}, "LengthsWeightedSumGradient w g n -> x_grad"),
        ("SortedSegmentRangeMax", "x s", {}, "SortedSegmentRangeMaxGradient x y g s -> x_grad"),
        ("SparseUnsortedSegmentSum", "x i s", {}, "UnsortedSegmentSumGradient g s -> x_grad_values"),
        ("SparseLengthsSum", "x i n", {}, "SparseLengthsIndicesInGradientSumGradient g n i -> x_grad_values"),
        (
            "SparseLengthsWeightedSum",
            "x w i n",
            {"grad_on_weights": 1},
            "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient"
            " w g n x i -> x_grad_values w_grad",
        ),
        ("LpNorm", "x", {}, "LpNormGradient x g -> x_grad"),
        ("SumElements", "x", {}, "SumElementsGradient x g -> x_grad"),
        ("RowwiseMax", "x", {}, "RowwiseMaxGradient x y g -> x_grad"),
    ],
)
def test_gradient_operators_have_caffe2s_inputs_and_outputs(kind, inputs, arguments, expected):
    made, grads = core.GradientRegistry.GetGradientForOp(op(kind, inputs, "y", **arguments), ["g"])
    assert spelled(made) == [expected]
    assert grads[inputs.split().index("x")] == (
        Slice("i", "x_grad_values") if "values" in expected else "x_grad"
    )


def test_gather_passes_its_gradient_on_as_a_slice():
    assert core.GradientRegistry.GetGradientForOp(op("Gather", "x i", "y"), ["g"]) == ([], [("i", "g"), None])


def test_slices_are_joined_on_their_operators_device():
    forward = parsed("Gather: x i: a", "Gather: x j: b", "Mul: a b: y")
    for each in forward:
        each.device_option.device_type = 1
    made, grads = core.GradientRegistry.GetBackwardPass(forward, {"y": "g"})
    assert spelled(made[1:]) == [
        "Concat j i -> x_grad_indices_concat x_grad_indices_concat_split",
        "Concat b_grad a_grad -> x_grad_values_concat x_grad_values_concat_split",
    ]
    assert [each.device_option.device_type for each in made] == [1, 1, 1]
    assert grads["x"] == Slice("x_grad_indices_concat", "x_grad_values_concat")
    assert isinstance(grads["x"].indices, core.BlobReference)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("CopyCPUToGPU", Slice("x_grad_indices", "x_grad_values")), ("EnsureDense", "x_grad")],
)
def test_a_slice_as_the_seed(kind, expected):
    assert (
        core.GradientRegistry.GetBackwardPass([op(kind, "x", "y")], {"y": Slice("i", "v")})[1]["x"]
        == expected
    )


@pytest.mark.parametrize(
    ("forward", "is_sparse"),
    [
        (parsed("Gather: x i: a", "Gather: x j: b", "Mul: a b: y"), True),
        (parsed("SparseLengthsSum: x i n: a", "SparseLengthsMean: x j n: b", "Mul: a b: y"), True),
        (parsed("Gather: x i: a", "Tanh: a: a", "Copy: j: i", "Gather: x i: b", "Mul: a b: y"), True),
        (parsed("Gather: x i: a", "Tanh: a: y", "Copy: j: i"), True),
        (parsed("CopyCPUToGPU: x: t", "Gather: t i: a", "Tanh: a: y"), True),
        (parsed("Gather: x i: a", "Tanh: x: b", "Gather: x j: c", "Mul: a b: d", "Mul: c d: y"), False),
        (parsed("Tanh: x: t", "Gather: t i: t", "Gather: t j: y"), False),
        (parsed("EnsureDense: x: x", "Gather: x i: a", "Tanh: a: y"), False),
    ],
)
def test_sparse_and_dense_gradients_add_up(forward, is_sparse):
    feeds = {"x": normal(4, 3).astype("f8"), "i": np.int32([3, 0, 3, 1]), "j": np.int32([2, 2, 0, 3])}
    feeds["n"] = np.int32([1, 3])
    assert isinstance(core.Net(net(*forward)).AddGradientOperators(["y"])["x"], Slice) == is_sparse
    assert check_gradients(forward, feeds, ["y"], tolerance=1e-6) == ["x"]
    if forward[0].type != "SparseLengthsSum":
        assert "x" in check_second_gradients(forward, feeds, ["y"], tolerance=1e-6)


@pytest.mark.parametrize("outputs", [["mean", "variance"], ["variance"]])
def test_moments_has_a_gradient_from_either_output(outputs):
    forward, x = op("Moments", "x", "mean variance", axes=[1], keepdims=0), normal(2, 5, 3).astype("f8")
    assert check_gradients([forward], {"x": x}, outputs, tolerance=1e-6) == ["x"]


@pytest.mark.parametrize("declared", ["y", ""])
@pytest.mark.parametrize(("kind", "body"), [("If", "then_net"), ("While", "loop_net")])
def test_a_bare_backward_pass_refuses_control_flow_even_with_no_declared_outputs(kind, body, declared):
    branch = op(kind, "condition", declared, **{body: net(op("Sqr", "y", "y"))})
    with pytest.raises(RuntimeError, match=r"control flow.*use Net.AddGradientOperators"):
        core.GradientRegistry.GetBackwardPass([op("Tanh", "x", "y"), branch], ["y"])
    assert "w" in core.GradientRegistry.GetBackwardPass([branch, op("Mul", "x w", "z")], ["z"])[1]
