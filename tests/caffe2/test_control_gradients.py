"""Gradients of If, While and Do, and a While in compiled code."""

import _thread
import threading

import numpy as np
import pytest
from helpers import ENGINES, net, normal, op, workspace_on
from kernel_checks import references_run

from caffe2.python import core
from caffe2.python.control_ops_util import add_if_op, add_while_op
from caffe2.python.gradient_checker import check_gradients
from recaffe.runtime.reports import as_csv

FLOATS = {name: normal(2, 3, seed=k).astype("f8") / 2 for k, name in enumerate("xw")}
COUNTERS = {"i": np.int64([0]), "one": np.int64([1])}


def counted(*body, test=()):
    """A While that shares all its blobs, and runs until i is n."""
    condition = net(op("LT", "i n", "go"), *test, name="test")
    return op(
        "While", "go", "", loop_net=net(op("Add", "i one", "i"), *body, name="body"), cond_net=condition
    )


@pytest.mark.parametrize("n", [0, 1, 4])
def test_a_loop_that_overwrites_and_swaps_its_blobs(n):
    body = [op("Mul", "a w", "a"), op("Tanh", "a", "t"), op("Copy", "b", "a"), op("Add", "t scaled", "b")]
    loop = counted(*body, test=[op("Mul", "a x", "scaled")])
    operators = [op("Copy", "x", "a"), op("Sqr", "w", "b"), loop, op("Mul", "a b", "y")]
    feeds = FLOATS | COUNTERS | {"n": np.int64([n]), "go": np.array([False])}
    assert check_gradients(operators, feeds, ["y"], tolerance=1e-6) == ["x", "w"]


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("has_else", [False, True])
def test_a_branch_that_may_leave_a_blob_alone_or_look_up_rows(taken, has_else):
    otherwise = {"else_net": net(op("Gather", "w rows", "y"))} if has_else else {}
    branch = op("If", "c", "y", then_net=net(op("Mul", "y w", "y"), op("Exp", "y", "y")), **otherwise)
    feeds = FLOATS | {"c": np.array(taken), "rows": np.int32([1, 1])}
    assert check_gradients([op("Tanh", "x", "y"), branch], feeds, ["y"], tolerance=1e-6) == ["x", "w"]


def test_loops_and_branches_within_each_other_with_blobs_of_their_own():
    outer, body, test, odd, inner, inner_test = map(core.Net, "abcdef")
    visible = {"i", "j", "one", "n", "y", "w"}
    inner.Mul([inner.Tanh("y", "own"), "w"], "y"), inner.Add(["j", "one"], "j")
    inner_test.LT(["j", "i"], "more")
    odd.Sub(["i", "i"], "j")
    add_while_op(odd, "more", visible, inner, inner_test)
    body.Add(["i", "one"], "i"), body.Add(["y", "w"], "y")
    add_if_op(body, body.GT(["i", "one"], "is_late"), visible - {"j"}, odd)
    test.LT(["i", "n"], "go")
    outer.Sqr("x", "y")
    add_while_op(outer, "go", visible - {"j"}, body, test)
    feeds = FLOATS | COUNTERS | {"n": np.int64([3])}
    assert check_gradients(outer.Proto().op, feeds, ["y"], tolerance=1e-6) == ["x", "w"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gradient_sees_each_steps_own_dropout(engine):
    built = core.Net(net(op("Copy", "x", "y"), counted(op("Dropout", "y", "y mask", ratio=0.25))))
    grad = built.AddGradientOperators(["y"])["x"]
    blobs = workspace_on(engine, x=np.ones(99, "f"), n=np.int64([3]), **COUNTERS)
    blobs.run_net_once(built.Proto())
    y = blobs.fetch_blob("y")
    assert 0 < np.count_nonzero(y) < 99
    np.testing.assert_allclose(blobs.fetch_blob(str(grad)), y, 1e-6)


def test_a_branchs_gradient_as_caffe2_saved_it():
    def do(body, inputs, outputs, inner, **arguments):
        places = [f"{inputs} {outputs}".split().index(name) for name in inner.split()]
        arguments |= {"net": net(*body), "inner_blobs": inner.split(), "outer_blobs_idx": places}
        return net(op("Do", f"{inputs} scope", f"{outputs} scope", **arguments))

    forward = do([op("Sqr", "x", "t"), op("Mul", "t w", "y")], "w x", "y", "w x y")
    backward = do([op("MulGradient", "dy t w", "dt dw")], "dy w", "dw", "dy w dw", saved_fwd_blobs=["t"])
    blobs = workspace_on(
        "REFERENCE", c=np.array(True), x=np.float32([3]), w=np.float32([2]), dy=np.float32([5])
    )
    branches = op("If", "c", "y scope", then_net=forward), op("If", "c", "dw scope", then_net=backward)
    blobs.run_net_once(net(op("CreateScope", "", "scope"), *branches))
    assert blobs.fetch_blob("dw").item() == 45


def summing(n):
    blobs = workspace_on("NUMBA", total=np.zeros(2, "f"), x=np.float32([1, 2]), n=np.int64([n]), **COUNTERS)
    blobs.create_net(net(counted(op("Scale", "x", "twice", scale=2.0), op("Add", "total twice", "total"))))
    return blobs


def test_a_while_runs_in_compiled_code_and_leaves_every_blob():
    blobs = summing(5000)
    with references_run() as types:
        blobs.run_net("net")
    assert types == ["Scale"]  # once, while compiling
    found = [blobs.fetch_blob(name).tolist() for name in ("total", "twice", "i", "go")]
    assert found == [[10000, 20000], [2, 4], [5000], [False]]


def test_ctrl_c_stops_an_endless_while_and_changes_no_blob():
    blobs = summing(1)
    blobs.run_net("net")
    blobs.feed_blob("n", np.int64([2**62]))
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        blobs.run_net("net")
    assert blobs.fetch_blob("total").tolist() == [2, 4]


def test_a_while_whose_shapes_grow():
    blobs = workspace_on("NUMBA", y=np.float32([7]), n=np.int64([3]), **COUNTERS)
    blobs.run_net_once(net(counted(op("Concat", "y y", "y sizes", axis=0))))
    assert blobs.fetch_blob("y").tolist() == [7] * 8


def test_a_benchmark_shows_the_body_layer_by_layer():
    blobs = workspace_on(
        "NUMBA", x=normal(2, 8), w=normal(8, 8), n=np.int64([5]), start=np.int64([0]), **COUNTERS
    )
    blobs.create_net(net(op("Copy", "start", "i"), op("Copy", "x", "y"), counted(op("FC", "y w", "y"))))
    report = blobs.benchmark("net", 1, 3)
    loop, product = report.layers[2], report.inner[1]
    assert [row.label for row in report.rows[2:]] == [
        "#2",
        "#2 loop_net #0",
        "#2 loop_net #1",
        "#2 cond_net #0",
    ]
    assert (product.type, product.kernel, product.flops) == ("FC", "NUMBA gemm", 5 * 2 * 2 * 8 * 8)
    assert 0 < product.ms.mean < loop.ms.mean and len(report.caffe2_times()) == 4
    assert "In #2 loop_net: #1 (y, FC)" in report.caffe2_text() and "#2 loop_net" in as_csv(report)
