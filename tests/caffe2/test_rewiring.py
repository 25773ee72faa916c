"""Cutting, cloning and rewriting nets, and printing them."""

import numpy as np
import pytest
from helpers import assert_close, normal

from caffe2.python import core, net_printer, schema, task, workspace
from caffe2.python.transformations import Transformer


def chain():
    net = core.Net("chain")
    net.Relu(net.Sum([net.Sum(["a", "b"], "d"), "c"], "e"), "e")
    net.AddExternalOutput(net.Sum(["e", "w"], "f"), net.Relu("a", "g"))
    return net


def text(net):
    return net_printer.to_string(net, c2_syntax=False).splitlines()[1:]


def test_a_part_has_only_the_operators_between_its_ends():
    part, outputs = chain().ClonePartial("p", {"d": "x"}, ["f", "d"])
    assert text(part) == ["p/e = Sum(x, c)", "p/e = Relu(p/e)", "p/f = Sum(p/e, w)"]
    assert outputs == ["p/f", "x"] and part.external_inputs == ["x", "c", "w"]
    assert text(chain().ClonePartial("p", ["e"], ["f"])[0]) == ["p/f = Sum(e, w)"]


def test_a_bound_clone_reads_the_given_record_and_shares_the_weights():
    net = core.Net("net")
    record = net.set_input_record(schema.Struct(("x", schema.Scalar(np.float32))))
    net.set_output_record(schema.Struct(("y", schema.Scalar(np.float32, net.Sum([record.x(), "w"], "y")))))
    mine = schema.Struct(("x", schema.Scalar(np.float32, core.BlobReference("mine"))))
    clone, names = core.clone_and_bind_net(net, "clone", "pre/", inputs=mine)
    assert text(clone) == ["pre/y = Sum(mine, w)"] and names["y"] == "pre/y"
    assert clone.output_record().field_blobs() == ["pre/y"]


def test_a_clone_renames_inside_its_branches():
    branch, net = core.Net("branch"), core.Net("net")
    branch.Negative("x", "y")
    net.If(["flag", "x"], ["y"], then_net=branch.Proto())
    workspace.FeedBlob("flag", np.array(True))
    workspace.FeedBlob("other", np.float32([2]))
    workspace.RunNetOnce(net.Clone("clone", {"x": "other", "y": "z"}))
    assert workspace.FetchBlob("z") == -2 and not workspace.HasBlob("y")


def test_rerouting_changes_the_chosen_readers_and_the_outputs():
    net = chain()
    net.reroute_tensor("a", core.CreateOperator("Tanh", "a", "t"), [net.Proto().op[4]])
    net.reroute_tensor("f", core.CreateOperator("Abs", "f", "h"))
    assert text(net)[:2] == ["t = Tanh(a)", "d = Sum(a, b)"] and text(net)[-2:] == [
        "h = Abs(f)",
        "g = Relu(t)",
    ]
    assert net.external_outputs == ["h", "g"]


def test_an_error_can_give_the_line_that_added_the_operator():
    net = chain()
    net.PopulateProtoWithFileName()
    with pytest.raises(RuntimeError, match=r"test_rewiring.py:\d+:chain"):
        workspace.RunNetOnce(net)


def test_an_input_is_declared_once():
    with pytest.raises(AssertionError, match="already contains an input named a"):
        chain().AddExternalInput("a")


def test_a_plan_is_rebuilt_from_its_message():
    net = core.Net("double")
    net.Add(["x", "x"], "x")
    plan = core.Plan(
        core.execution_step("outer", [core.execution_step("inner", net, num_iter=3)], num_iter=2)
    )
    workspace.FeedBlob("x", np.float32([1]))
    workspace.RunPlan(core.Plan.create_from_proto(plan.Proto()))
    assert workspace.FetchBlob("x") == 64


def test_transforms_shorten_a_net_and_keep_its_result():
    net, transformer = core.Net("net"), Transformer()
    net.SpatialBN([net.Conv(["x", "w"], "c", kernel=3), "s", "s", "s", "s"], "n", is_test=1)
    net.Tanh("x", "dead")
    net.AddExternalOutput(net.Relu("n", "y"))
    for name, array in dict(x=normal(1, 2, 4, 4), w=normal(3, 2, 3, 3), s=np.float32([1, 2, 3])).items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(net)
    want = workspace.FetchBlob("y")
    for name in ("DeadCodeElim", "FuseConvBN", "AddNNPACK", "FuseNNPACKConvRelu"):
        getattr(transformer, name)(net)
    assert [(op.type, op.engine) for op in net.Proto().op] == [("Conv", "NNPACK")]
    workspace.ResetBlob("y")
    workspace.RunNetOnce(net)
    assert_close(workspace.FetchBlob("y"), want)


def test_a_step_prints_as_a_program():
    net = core.Net("printed")
    net.FC(["a/x", "a/w"], "y", axis=1, note="n" * 70, device_option=core.DeviceOption(1, 2))
    step = core.execution_step(
        "all",
        [core.execution_step(name, net, num_iter=n) for name, n in (("a", 3), ("b", 1))],
        concurrent_substeps=True,
    )
    settings = f"axis=1, note={'n' * 64!r}...<+len=6>, device_option=DeviceOption(1, 2, '')"
    assert net_printer.to_string(net).splitlines()[1] == f"{net}.FC(['a/x', 'a/w'], ['y'], {settings})"
    lines = net_printer.to_string(step, factor_prefixes=True, c2_syntax=False).splitlines()
    assert lines[:3] == ["with parallel():", "    with step(a):", "        with loop(3):"]
    assert lines[5:] == [
        "    with step(b):",
        f"        # net: {net}",
        f"        y = FC(a/[x, w], {settings})",
    ]


def test_analysis_finds_undefined_and_contested_blobs():
    fill, use = core.Net("fill"), core.Net("use")
    use.Relu(fill.ConstantFill([], "x", shape=[1]), "y")
    with task.TaskGroup() as group:
        task.Task(step=core.execution_step("in turn", [fill, use]))
    net_printer.analyze(group)
    assert "with TaskGroup():\n    with Task(node=local" in net_printer.to_string(group)
    for nets, fault in (([fill, use], "Blob undefined: x"), ([fill, fill], "multiple parallel steps")):
        steps = [core.execution_step("part", net) for net in nets]
        with pytest.raises(AssertionError, match=fault):
            net_printer.analyze(core.execution_step("at once", steps, concurrent_substeps=True))


def test_a_debug_net_names_each_operator_as_it_runs(capsys):
    for name in "abcw":
        workspace.FeedBlob(name, np.float32([1]))
    workspace.RunNetOnce(net_printer.debug_net(chain()))
    assert workspace.FetchBlob("f") == 4 and "f = Sum(e, w)" in capsys.readouterr().err
