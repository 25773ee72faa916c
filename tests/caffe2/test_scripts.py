"""The old API, as scripts use it."""

import threading
import types

import numpy as np
import pytest
from helpers import normal

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, scope, utils, workspace


@pytest.mark.parametrize(
    "array",
    [
        normal(3, 4).T,
        normal(4, 4)[::2, ::-1],
        np.array(2.5),
        np.zeros((0, 3), "i2"),
        np.arange(3, dtype=">i4"),
        np.array([True]),
    ],
)
def test_arrays_round_trip(array):
    assert workspace.FeedBlob("x", array)
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    for fetched in workspace.FetchBlobs(["x", core.BlobReference("y")]):
        assert fetched.dtype == array.dtype.newbyteorder("=") and fetched.flags.writeable
        np.testing.assert_array_equal(fetched, array)


def test_strings_come_back_as_bytes():
    workspace.blobs["one"], workspace.blobs["many"] = "é", np.array(["a", "bc"])
    assert workspace.blobs["one"] == "é".encode() and workspace.blobs["many"].tolist() == [b"a", b"bc"]
    assert caffe2_pb2.BlobProto.FromString(workspace.SerializeBlob("one")).type == "std::string"
    assert workspace.Blobs() == ["many", "one"] and len(workspace.blobs) == 2


@pytest.mark.parametrize("value", [[1.0], 1.0, None, np.float32(1), np.zeros(2, "c8"), np.array([{}])])
def test_what_is_not_a_tensor_is_refused(value):
    with pytest.raises(RuntimeError, match="blob 'x'"):
        workspace.FeedBlob("x", value)
    assert not workspace.HasBlob("x")


def test_missing_things_are_named_with_the_nearest():
    workspace.FeedBlob("conv1", normal(1))
    net = core.Net("predict")
    net.Relu("conv1", "y")
    workspace.CreateNet(net)
    for call, message in [
        (lambda: workspace.FetchBlob("conv_1"), "did you mean 'conv1'"),
        (lambda: workspace.RunNet("predikt"), "no net 'predikt'"),
        (lambda: workspace.CreateNet(net), "overwrite=True"),
        (lambda: workspace.CreateNet(caffe2_pb2.NetDef()), "needs a name"),
        (lambda: workspace.RunNetOnce(caffe2_pb2.NetDef(external_output=["z"])), "no operator writes it"),
        (lambda: workspace.RunNetOnce(caffe2_pb2.NetDef(type="fast")), "unknown type"),
        (lambda: workspace.RunNetOnce(net.Proto().SerializeToString()[:-3]), "truncated"),
        (lambda: workspace.RunPlan(b"\xff"), "the plan"),
        (lambda: workspace.SwitchWorkspace("elsewhere"), "create_if_missing"),
        (lambda: core.SetOpEnginePref("Rellu", {caffe2_pb2.CPU: ["NUMBA"]}), "did you mean 'Relu'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        net.ReLU("x")
    assert workspace.RunNet(net) and workspace.RunNet(net, 0)


def test_a_guard_switches_back_even_after_an_error():
    workspace.FeedBlob("x", normal(1))
    with pytest.raises(KeyError), workspace.WorkspaceGuard("other"):
        assert workspace.Blobs() == []
        raise KeyError
    assert workspace.CurrentWorkspace() == "default" and workspace.HasBlob("x")


def test_a_workspace_object_and_its_tensors():
    ws = workspace.C.Workspace()
    ws.create_blob("x").feed(np.float32([1, -2]))
    ws.blobs["x"].tensor().data[1] = 5
    ws.run(core.CreateOperator("Relu", "x", "y"))
    assert ws.blobs["y"].fetch().tolist() == [1, 5] and not workspace.HasBlob("y")
    assert workspace.C.OpSchema.get("InstanceNorm").max_output == 3


def test_scopes_name_and_place_operators_in_their_own_thread():
    net, seen = core.Net("scoped"), []
    with core.NameScope("a"), core.NameScope("b"), core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 1)):
        y = net.Relu(core.BlobReference("x"), "y")
        thread = threading.Thread(
            target=lambda: seen.append((scope.CurrentNameScope(), scope.CurrentDeviceScope()))
        )
        thread.start()
        thread.join()
    y.Relu()
    first, second = net.Proto().op
    assert (first.input, first.output, first.device_option.cuda_gpu_id, seen) == (
        ["x"],
        ["a/b/y"],
        1,
        [("", None)],
    )
    assert second.output == [f"{net.Name()}/Relu"] and not second.HasField("device_option")
    assert core.InferOpBlobDevicesAsDict(first)[1]["a/b/y"] == first.device_option
    assert net.Proto().external_input == ["x"] and core.Net("scoped").Name() != net.Name()
    assert utils.ArgsToDict(core.CreateOperator("A", [], [], a=[0.5], b=None, c="s").arg) == {
        "a": [0.5],
        "c": b"s",
    }


def test_cloning_and_appending():
    first = core.Net("first")
    first.Relu("x", "y")
    both = first.Clone("second", {"x": "a", "y": "x"}).AppendNet(first)
    assert [(op.input, op.output) for op in both.Proto().op] == [(["a"], ["x"]), (["x"], ["y"])]
    assert both.Proto().external_input == ["a"]


def test_a_plan_loops_over_its_nets_and_can_stop():
    start, step = core.Net("start"), core.Net("step")
    step.Scale(start.ConstantFill([], "n", shape=[1], value=-3.0), "n", bias=1.0).Relu().Cast(
        [], "done", to="BOOL"
    )
    plan = core.Plan("counting")
    plan.AddStep(core.execution_step("once", start))
    plan.AddStep(core.execution_step("until", step, should_stop_blob="done"))
    workspace.RunPlan(plan)
    assert workspace.FetchBlob("n") == 1
    workspace.RunPlan(core.execution_step("five", step, num_iter=5))
    assert workspace.FetchBlob("n") == 6 and step.Name() in workspace.Nets()


def test_shapes_are_inferred_without_running():
    model = model_helper.ModelHelper()
    brew.instance_norm(model, "x", "norm", 3).MaxPool([], "y", kernel=2, stride=2).Cast(
        [], "z", to=core.DataType.INT32
    )
    model.net.Proto().op.add(type="Unheard", input=["y"], output=["lost"])
    shapes, types = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"x": [2, 3, 8, 8]})
    assert (shapes["y"], shapes["norm_sm"], shapes["x"], types["z"]) == (
        [2, 3, 4, 4],
        [2, 3],
        [2, 3, 8, 8],
        2,
    )
    assert "lost" not in shapes and model.params == ["norm_s", "norm_b"]


def test_quantized_blobs_are_fed_and_fetched_with_their_scale():
    workspace.FeedBlob("q", workspace.Int8Tensor(np.uint8([1, 255]), 0.5, 3))
    workspace.FeedBlob("x", np.uint8([1]))
    data, scale, zero_point = workspace.FetchInt8Blob("q")
    assert (data.dtype, data.tolist(), scale, zero_point) == (np.uint8, [1, 255], 0.5, 3)
    assert workspace.FetchInt8BlobRealVal("q").tolist() == [-1, 126]
    for fetch, name in ((workspace.FetchBlob, "q"), (workspace.FetchInt8Blob, "x")):
        with pytest.raises(TypeError, match="fetch it with"):
            fetch(name)


@pytest.mark.parametrize(
    "protocol", [["__array__"], ["__array_interface__"], ["__dlpack__", "__dlpack_device__"]]
)
def test_anything_with_an_array_protocol_can_be_fed(protocol):
    array = np.float32([[1, 2], [3, 4]]).T
    workspace.FeedBlob("x", types.SimpleNamespace(**{name: getattr(array, name) for name in protocol}))
    assert workspace.FetchBlob("x").tolist() == [[1, 3], [2, 4]]


def test_immediate_mode_runs_operators_as_they_are_built():
    workspace.StartImmediate()
    try:
        workspace.FeedImmediate("x", np.float32([-1, 2]))
        core.Net("eager").Relu("x", "y")
        assert workspace.FetchImmediate("y").tolist() == [0, 2]
    finally:
        workspace.StopImmediate()
    core.Net("lazy").Relu("unfed", "z")
    assert workspace.Blobs() == workspace.ImmediateBlobs() == []


def test_an_operators_cost():
    workspace.FeedBlob("x", np.zeros((1, 2, 8, 8), "f4"))
    workspace.FeedBlob("w", np.zeros((1, 2, 3, 3), "f4"))
    conv = core.CreateOperator("Conv", ["x", "w"], "y", kernel=3, pad=1)
    assert workspace.GetOperatorCost(conv, ["x", "w"]) == (2 * 64 * 18, 4 * 64, 4 * (128 + 18))


def test_a_transform_gives_a_changed_copy():
    model = core.Net("model")
    model.Relu(model.Conv(["x", "w"], "h", kernel=1), "y")
    assert [op.engine for op in workspace.ApplyTransform("ConvToNNPack", model).op] == ["NNPACK", ""]
    assert not model.Proto().op[0].engine


@pytest.mark.parametrize("name", ["layers"])
def test_a_module_that_is_out_of_scope_says_so(name):
    with pytest.raises(ImportError, match=f"{name} is out of scope"):
        __import__("caffe2.python", fromlist=[name])


def test_one_external_input_is_a_list_only_when_it_is_scoped():
    built = core.Net("inputs")
    assert (built.AddExternalInputs("x"), built.AddScopedExternalInputs("y")) == ("x", ["y"])


@pytest.mark.parametrize(
    ("kind", "inputs", "shape"),
    [
        ("Gather", "table ids", [4, 3]),
        ("SparseLengthsSum", "table flat lengths", [2, 3]),
        ("LabelCrossEntropy", "table labels", [5]),
        ("Where", "mask table table", [5, 3]),
        ("And", "mask mask", [5, 3]),
        ("BitwiseOr", "ids ids", [4]),
        ("Add", "ids typed", [4]),
    ],
)
def test_inference_takes_an_untyped_blob_as_the_type_that_is_needed(kind, inputs, shape):
    first, second = core.Net("first"), core.Net("second")
    first.FlattenToVec("ids", "flat")
    getattr(second, kind)(inputs.split(), "y").Copy([], "z")
    sizes = dict(table=[5, 3], ids=[4], lengths=[2], labels=[5], mask=[5, 3], typed=[4])
    shapes, types = workspace.InferShapesAndTypes(
        [first, second], sizes, blob_types={"typed": core.DataType.INT64}
    )
    assert (shapes["z"], types["ids"]) == (shape, core.DataType.FLOAT)


def test_inference_keeps_to_a_type_that_is_given():
    lookup = core.Net("lookup")
    lookup.Gather(["table", "ids"], "y")
    given = {"ids": core.DataType.FLOAT}
    assert (
        "y" not in workspace.InferShapesAndTypes([lookup], dict(table=[5, 3], ids=[4]), blob_types=given)[0]
    )
