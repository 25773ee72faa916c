"""Sub-nets with blobs of their own, and the builders of If and While."""

import numpy as np
import pytest
from helpers import ENGINES, net, op, run, workspace_on

from caffe2.python import core, workspace
from caffe2.python.control_ops_util import add_if_op, add_while_op, get_external_blob_names
from recaffe.proto import OperatorError, WorkspaceError
from recaffe.runtime import Predictor, optimize


def do(body, inputs="x", outputs="y", inner_blobs=("a", "b"), outer_blobs_idx=(0, 1)):
    arguments = dict(net=body, inner_blobs=inner_blobs, outer_blobs_idx=outer_blobs_idx)
    return net(op("CreateScope", "", "scope"), op("Do", f"{inputs} scope", f"{outputs} scope", **arguments))


def test_is_empty_and_conditional():
    assert [run("IsEmpty", np.zeros(shape, "f")).item() for shape in [(0, 3), (2,), ()]] == [
        True,
        False,
        False,
    ]
    rows = np.arange(4).reshape(2, 2)
    assert run("Conditional", np.array([False, True]), rows, -rows).tolist() == [[0, -1], [2, 3]]
    with pytest.raises(OperatorError, match=r"condition should have shape \(2,\)"):
        run("Conditional", np.array([True]), rows, rows)


@pytest.mark.parametrize("engine", ENGINES)
def test_do_shares_only_the_blobs_that_it_binds(engine):
    body = net(op("Scale", "a", "x", scale=2.0), op("Add", "x a", "own"), op("Copy", "own", "b"))
    blobs = workspace_on(engine, x=np.float32([1, 2]))
    blobs.run_net_once(do(body))
    assert (blobs.fetch_blob("x").tolist(), blobs.fetch_blob("y").tolist()) == ([1, 2], [3, 6])
    assert sorted(blobs.blobs()) == ["scope", "x", "y"]


@pytest.mark.parametrize("engine", ENGINES)
def test_dos_that_reuse_a_workspace_keep_their_own_blobs(engine):
    def reusing(*operators):
        arguments = dict(inner_blobs=["a", "b"], outer_blobs_idx=[0, 1], reuse_workspace=True)
        return net(op("Do", "x scope", "y scope", net=net(*operators), **arguments))

    blobs = workspace_on(engine, x=np.float32([1]))
    blobs.run_operator_once(op("CreateScope", "", "scope"))
    blobs.run_net_once(reusing(op("Copy", "a", "total"), op("Scale", "a", "step", scale=2.0)))
    counter = blobs.create_net(reusing(op("Add", "total step", "total"), op("Copy", "total", "b")))
    for expected in (3, 5, 7):
        counter.run()
        assert blobs.fetch_blob("y").item() == expected
    blobs.run_operator_once(op("CreateScope", "", "scope"))
    with pytest.raises(WorkspaceError, match="'total' has no value"):
        counter.run()


def test_do_cannot_read_a_blob_that_it_does_not_bind():
    blobs = workspace_on("REFERENCE", x=np.float32([1]), other=np.float32([1]))
    with pytest.raises(WorkspaceError, match="'other' has no value"):
        blobs.run_net_once(do(net(op("Add", "a other", "b"))))


@pytest.mark.parametrize(
    ("indices", "fault"), [((0, 2), r"outer_blobs_idx\[1\] is 2"), ((0,), "one of"), ((0, 0), "same outer")]
)
def test_do_checks_its_bindings(indices, fault):
    with pytest.raises(OperatorError, match=fault):
        workspace_on("REFERENCE").create_net(do(net(op("Copy", "a", "b")), outer_blobs_idx=indices))


def branches(with_else=True):
    outer, then, otherwise = core.Net("outer"), core.Net("then"), core.Net("else")
    then.Copy(then.Scale("x", "doubled", scale=2.0), "y")
    otherwise.Negative("x", "y")
    add_if_op(outer, "c", {"x", "y"}, then, otherwise if with_else else None)
    outer.Scale("y", "z", scale=10.0)
    return outer


@pytest.mark.parametrize(("with_else", "expected"), [(True, [60, -30, 60]), (False, [60, 60, 60])])
def test_an_if_runs_one_branch_and_hides_its_blobs(with_else, expected):
    outer = branches(with_else)
    workspace.FeedBlob("x", np.float32([3]))
    workspace.CreateNet(outer)
    for condition, z in zip([True, False, True], expected):
        workspace.FeedBlob("c", np.array(condition))
        workspace.RunNet(outer)
        assert workspace.FetchBlob("z").item() == z
    assert not workspace.HasBlob("doubled")


def test_what_both_branches_write_is_not_an_input_even_after_passes():
    model = branches().Proto()
    model.external_output[:] = ["z"]
    predictor = Predictor(net(), optimize(model))
    assert predictor.inputs == ["c", "x"]
    assert predictor.run([np.array(False), np.float32([3])])[0].item() == -30


def test_a_loop_with_a_branch_inside_it():
    outer, body, test, late = (core.Net(name) for name in ("outer", "body", "test", "late"))
    late.Add(["total", "i"], "total")
    body.Add(["i", "one"], "i")
    add_if_op(body, body.GT(["i", "one"], "is_late"), {"total", "i"}, late)
    test.LT(["i", "limit"], "go")
    add_while_op(outer, "go", {"i", "one", "limit", "total"}, body, test)
    for limit, total in [(4, 2 + 3 + 4), (1, 0), (0, 0)]:
        for name, value in dict(i=0, one=1, limit=limit, total=0).items():
            workspace.FeedBlob(name, np.float32([value]))
        workspace.RunNetOnce(outer)
        assert (workspace.FetchBlob("i").item(), workspace.FetchBlob("total").item()) == (limit, total)


def test_a_body_may_read_only_what_is_in_scope():
    body = core.Net("body")
    body.Copy(body.Add(["x", "w"], "own"), "y")
    assert get_external_blob_names(body, ["x", "w", "y", "unused"]) == ({"x", "w"}, {"y"})
    with pytest.raises(AssertionError, match="reads w"):
        get_external_blob_names(body, ["x", "y"])
