import numpy as np
import pytest
from helpers import normal, op

from caffe2.python import core, workspace
from caffe2.python.gradient_checker import check_gradients, check_second_gradients


def spelled(operators):
    return [f"{o.type} {' '.join(o.input)} -> {' '.join(o.output)}" for o in operators]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (op("Conv", "x w b", "y"), "ConvGradient x w g -> w_grad b_grad x_grad"),
        (op("Conv2D", "x w", "y"), "Conv2DGradient x w g -> w_grad x_grad"),
        (op("FC", "x w b", "y"), "FCGradient x w g -> w_grad b_grad x_grad"),
        (op("Relu", "x", "y"), "ReluGradient y g -> x_grad"),
        (op("MaxPool", "x", "y"), "MaxPoolGradient x y g -> x_grad"),
        (op("ReduceFrontSum", "x n", "y"), "ReduceFrontSumGradient g x n -> x_grad"),
        (op("ReduceBackMax", "x", "y"), "ReduceBackMaxGradient g x y -> x_grad"),
        (op("ReduceL2", "x", "y"), "ReduceL2Gradient g x y -> x_grad"),
        (op("InstanceNorm", "x s b", "y m"), "InstanceNormGradient x s b g m -> x_grad s_grad b_grad"),
        (op("RoIAlign", "x r", "y"), "RoIAlignGradient x r g -> x_grad"),
        (op("RoIPool", "x r", "y a"), "RoIPoolGradient x r a g -> x_grad"),
        (op("ResizeNearest", "x", "y"), "ResizeNearestGradient g x -> x_grad"),
        (op("Div", "a b", "y"), "DivGradient g a b y -> a_grad b_grad"),
        (op("Concat", "a b", "y n"), "Split g n -> a_grad b_grad"),
        (op("Dropout", "x", "y m"), "DropoutGrad g m -> x_grad"),
    ],
)
def test_gradient_operators_have_caffe2s_inputs_and_outputs(forward, expected):
    forward.engine, forward.device_option.device_type = "CUDNN", 1
    (made,), _ = core.GradientRegistry.GetGradientForOp(forward, ["g", None][: len(forward.output)])
    assert spelled([made]) == [expected]
    assert (made.engine, made.device_option.device_type, made.is_gradient_op) == ("CUDNN", 1, True)


def test_a_chain_is_named_as_in_caffe2():
    net = core.Net("chain")
    net.FC(["x", "w", "b"], "y").Relu([], "y").ReduceSum([], "loss")
    grads = net.AddGradientOperators(["loss"])
    assert spelled(net.Proto().op[3:]) == [
        "ConstantFill loss -> loss_autogen_grad",
        "ReduceSumGradient loss_autogen_grad y loss -> y_grad",
        "ReluGradient y y_grad -> y_grad",
        "FCGradient x w y_grad -> w_grad b_grad x_grad",
    ]
    assert grads == {name: f"{name}_grad" for name in "xwby"} | {"loss": "loss_autogen_grad"}


def test_stop_gradient_stops_it():
    net = core.Net("stopped")
    net.Mul([net.StopGradient("a", "fixed"), "b"], "y")
    assert "a" not in net.AddGradientOperators(["y"])


@pytest.mark.parametrize("seed", range(30))
def test_shared_inputs_and_in_place_operators(seed):
    """Random arithmetic on few names, so that they are read twice and overwritten all the time."""
    rng, names, operators = (
        np.random.RandomState(seed),
        ["a", "b"],
        [op("Copy", "x", "a"), op("Tanh", "w", "b")],
    )
    for _ in range(8):
        kind = rng.choice(["Mul", "Add", "Sub", "Sum", "Tanh", "Sqr", "Alias", "Sigmoid"])
        output = rng.choice(["a", "b", "c"])
        operators.append(
            op(kind, rng.choice([*names, "x"], 2 if kind in ("Mul", "Add", "Sub", "Sum") else 1), [output])
        )
        names = sorted({*names, output})
    operators.append(op("Sum", [*names, "x", "w"], "y"))
    feeds = {name: normal(2, 3, seed=k).astype("f8") / 2 for k, name in enumerate("xw")}
    assert check_gradients(operators, feeds, ["y"], tolerance=1e-6) == ["x", "w"]
    assert "y_first" in check_second_gradients(operators, feeds, ["y"], tolerance=1e-6)


def test_a_second_backward_pass_does_not_overwrite_the_first():
    net = core.Net("twice")
    first = net.AddGradientOperators([net.Pow("x", "y", exponent=3.0)])["x"]
    second = net.AddGradientOperators([first])["x"]
    workspace.FeedBlob("x", np.float64([2]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlobs([first, second]) == [12, 12] and first != second


def test_what_cannot_be_differentiated_says_why():
    net = core.Net("bad")
    net.Cast("x", "y", to=2)
    net.InstanceNorm(["x", "s", "b"], ["z", "mean"])
    for ys, cause in (
        (["y"], "Cast .*from_type"),
        (["mean"], "only its first output"),
        (["nothing"], "'nothing'"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            net.AddGradientOperators(ys)
    assert len(net.Proto().op) == 2
    with pytest.raises(RuntimeError, match="overwrites 'x'"):
        core.GradientRegistry.GetBackwardPass([op("Sqr", "x", "x")], ["x"])


def test_a_registered_rule_comes_first(monkeypatch):
    monkeypatch.setattr(core.GradientRegistry, "gradient_registry_", {})

    @core.GradientRegistry.RegisterGradient("Relu")
    def straight_through(forward, g_output):
        grad = forward.input[0] + "_grad"
        return [core.CreateOperator("Copy", g_output, grad)], [grad]

    operators, grads = core.GradientRegistry.GetBackwardPass([op("Relu", "x", "y")], {"y": "g"})
    assert (spelled(operators), grads["x"]) == (["Copy g -> x_grad"], "x_grad")


def test_another_losss_gradients_take_the_usual_names():
    net = core.Net("two_losses")
    losses = net.Sqr("x", "a"), net.Tanh("x", "b")
    assert [net.AddGradientOperators([loss])["x"] for loss in losses] == ["x_grad", "x_grad"]
