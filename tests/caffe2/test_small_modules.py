"""The small modules that scripts import."""

import importlib
import pkgutil
import threading

import numpy as np
import pytest
from helpers import assert_close, net, normal, op, run

from caffe2.proto.metanet_pb2 import MetaNetDef
from caffe2.python import brew, core, helpers, model_helper, workspace
from caffe2.python.functional import Functional
from caffe2.python.onnx import helper
from caffe2.python.predictor import predictor_py_utils, serde
from recaffe.runtime.graph.writing import fill_for

X = normal(2, 4, 3, 3)


def test_an_operator_is_a_function_that_leaves_no_blobs():
    with core.NameScope("scope"):
        joined, sizes = result = Functional.Concat(X, X, axis=0)
    assert joined.shape == (4, 4, 3, 3) and result["output_1"] is result.output_1 is sizes
    assert_close(Functional.Split(X, num_output=2)[1], X[:, 2:])
    assert not workspace.Blobs()
    with pytest.raises(ValueError, match="num_output"):
        Functional.Split(X)


def test_each_helper_is_the_layer_that_brew_has():
    for found in pkgutil.iter_modules(helpers.__path__):
        module = importlib.import_module(f"{helpers.__name__}.{found.name}")
        for name in getattr(module, "__all__", ()) if found.name != "arg_scope" else ():
            assert getattr(brew, name).__wrapped__ is getattr(module, name)


def test_the_first_grouped_convolution_equals_the_later_one():
    model = model_helper.ModelHelper("model")
    brew.group_conv_deprecated(model, "x", "y", 4, 6, 3, group=2, pad=1)
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    w = np.concatenate(workspace.FetchBlobs(["y_gconv_0_w", "y_gconv_1_w"]))
    assert_close(workspace.FetchBlob("y"), run("Conv", X, w, group=2, pad=1))


def test_nets_run_and_are_saved_apart_from_the_current_workspace(tmp_path):
    predict = net(op("Sub", "w x", "gpu/y"), outputs=["gpu/y"])
    predict.external_input[:] = ["w", "x"]
    helper.save_caffe2_net(predict, tmp_path / "net.pb", output_txt=True)
    assert helper.load_caffe2_net(tmp_path / "net.pbtxt") == predict
    own, outputs = helper.c2_native_run_net(net(fill_for("w", 3 * X)), predict, [X])
    assert_close(outputs["gpu/y"], 2 * X)
    assert_close(helper.c2_native_run_op(predict.op[0], [X, 3 * X])[1][0], -2 * X)
    assert own.HasBlob("w") and not workspace.Blobs()


def test_a_stored_net_is_both_a_net_and_its_message():
    model = MetaNetDef()
    predictor_py_utils.AddNet(model, "key", net(op("Relu", "x", "y"), name="stored"))
    stored = predictor_py_utils.GetNet(model, "key")
    stored.type = "dag"
    assert (stored.name, stored.Proto().type, core.Net(stored).Proto().op[0].type) == (
        "stored",
        "dag",
        "Relu",
    )
    assert (
        serde.deserialize_protobuf_struct(serde.serialize_protobuf_struct(model), MetaNetDef)
        .nets[0]
        .value.type
        == "dag"
    )


def test_a_net_that_waits_can_be_cancelled_and_run_again():
    own = workspace.C.Workspace()
    own.run(op("CreateBlobsQueue", [], "queue", capacity=1, num_blobs=1))
    waiting = own.create_net(net(op("DequeueBlobs", "queue", "y", timeout_secs=20.0)))
    threading.Timer(0.05, own.nets["net"].cancel).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        waiting.run()
    own.feed_blob("x", X)
    threading.Timer(0.05, own.run, [op("EnqueueBlobs", "queue x", "x")]).start()
    waiting.run()
    assert_close(own.fetch_blob("y"), X)


TABLE, ROWS = normal(9, 3), np.int32([1, 2])


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "want"),
    [
        ("FC", [normal(2, 3), normal(4, 3), normal(4)], 1, (56, 32, 88)),
        ("Concat", [TABLE, TABLE], 2, (0, 224, 216)),
        ("Sum", [TABLE] * 3, 1, (54, 108, 324)),
        ("SparseLengthsSum", [TABLE, ROWS, np.int32([2])], 1, (6, 12, 36)),
        ("SparseAdagrad", [TABLE, TABLE, ROWS, normal(2, 3), normal(1)], 2, (42, 48, 84)),
    ],
)
def test_a_cost_counts_arithmetic_and_the_rows_that_are_touched(kind, inputs, outputs, want):
    names = [f"x{k}" for k in range(len(inputs))]
    list(map(workspace.FeedBlob, names, inputs))
    assert workspace.GetOperatorCost(op(kind, names, names[:outputs]), names) == want
