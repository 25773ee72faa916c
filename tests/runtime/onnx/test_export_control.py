"""If, Do and While, exported."""

import numpy as np
import pytest
from helpers import net, normal, op
from onnx_checks import check, dimensions, fills

from caffe2.python import core
from caffe2.python.net_builder import NetBuilder, ops
from recaffe.operators import Spec
from recaffe.proto import NetDef
from recaffe.runtime.onnx import UntranslatableError, to_onnx


def choices(**shapes):
    """Feeds for each way that the conditions `a` and `b` may go."""
    given = {name: normal(*shape) for name, shape in shapes.items()}
    return [given | {"a": np.array([a]), "b": np.array(b)} for a in (True, False) for b in (True, False)]


def test_a_blob_that_a_branch_leaves_alone_keeps_its_value():
    inner = op("If", "b", "", then_net=net(op("Mul", "x w", "y"), op("Negative", "x", "t")))
    predict = net(
        op("Relu", "x", "y"),
        op("If", "a", "", then_net=net(inner), else_net=net(op("Add", "y w", "x"), op("Tanh", "x", "t"))),
        op("Sigmoid", "x", "t"),
        op("Sub", "t y", "z"),
        outputs=["y", "z"],
    )
    model = check(fills(w=normal(3)), predict, *choices(x=(2, 3)))
    assert dimensions(model.graph.output)["z"][1:] == [3]


def test_branches_may_give_other_sizes():
    then_net, else_net = net(op("Concat", "x x", "y sizes")), net(op("Copy", "x", "y"))
    predict = net(
        op("If", "a", "y", then_net=then_net, else_net=else_net), op("Softmax", "y", "p"), outputs=["p"]
    )
    predict.external_input[:] = ["x", "a", "b"]
    assert dimensions(check(NetDef(), predict, *choices(x=(2, 3))).graph.output)["p"][1] == 0


def test_a_constant_condition_leaves_one_branch():
    choice = op("If", "on", "y", then_net=net(op("Relu", "x", "y")), else_net=net(op("Tanh", "x", "y")))
    model = check(fills(on=np.array(False)), net(choice, outputs=["y"]), {"x": normal(2)})
    assert {node.op_type for node in model.graph.node} - {"Identity"} == {"Tanh"}


def test_the_scopes_of_a_built_net():
    with NetBuilder(initial_scope=["x", "a", "b"], _use_control_ops=True) as builder:
        y = ops.Relu("x", "y")
        with ops.IfNet(core.BlobReference("a")), ops.IfNet(core.BlobReference("b")):
            ops.Tanh(ops.Negative("x", "local"), y)
        with ops.Else():
            ops.Add([ops.Sqr("x", "local"), y], y)
    predict = net(*(each for step in builder.get() for each in step.Proto().op), outputs=["y"])
    assert "Do" in str(predict)
    check(NetDef(), predict, *choices(x=(2, 3)))


@pytest.mark.parametrize("has_cond_net", [False, True])
def test_a_while_whose_state_grows(has_cond_net):
    test = [op("ReduceSum", "y", "total", keepdims=0), op("LT", "total limit", "more")]
    step = [op("Concat", "y x", "y sizes", axis=0), op("Scale", "y", "y", scale=1.5)]
    nets = (
        dict(loop_net=net(*step), cond_net=net(*test)) if has_cond_net else dict(loop_net=net(*step, *test))
    )
    predict = net(op("Copy", "x", "y"), *test, op("While", "more", "", **nets), outputs=["y", "total"])
    feeds = ({"x": np.float32([[1, 2]]), "limit": np.array(limit, "f4")} for limit in (50, 0, 4))
    assert dimensions(check(NetDef(), predict, *feeds).graph.output) == {"y": [0, 2], "total": []}


def test_a_while_that_counts_from_a_constant():
    step = net(op("Add", "i one", "i"), op("Mul", "y x", "y"))
    loop = op("While", "more", "", cond_net=net(op("LT", "i stop", "more")), loop_net=step)
    init = fills(i=np.int64([0]), one=np.int64([1]), stop=np.int64([4]))
    predict = net(
        op("ConstantFill", "", "more", value=0, dtype=5, shape=[1]), op("Copy", "x", "y"), loop, outputs=["y"]
    )
    check(init, predict, {"x": normal(2, 3)})


@pytest.mark.parametrize(
    ("else_net", "fault"),
    [
        (net(), "'y' has no value after its else_net"),
        (net(op("Shape", "x", "y")), "give 'y' different types"),
    ],
)
def test_what_an_onnx_if_cannot_give_is_refused(else_net, fault):
    predict = net(op("If", "a", "y", then_net=net(op("Relu", "x", "y")), else_net=else_net), outputs=["y"])
    with pytest.raises(UntranslatableError, match=fault):
        to_onnx(NetDef(), predict, {"x": Spec((2,)), "a": Spec((), np.dtype(bool))})
