import numpy as np
import pytest
from helpers import assert_close, net, normal, op

from caffe2.python import brew, core, model_helper, workspace
from caffe2.python.control_ops_util import add_if_op
from caffe2.python.predictor import mobile_exporter, predictor_exporter, predictor_py_utils
from caffe2.python.predictor_constants import predictor_constants
from recaffe.proto import NetDef, OperatorError, WorkspaceError
from recaffe.runtime import Predictor

X = normal(2, 3, 5, 5)


@pytest.fixture
def trained():
    """A model whose running statistics are not their defaults, and its output for X."""
    model = model_helper.ModelHelper("model")
    normed = brew.spatial_bn(model, brew.conv(model, "data", "conv", 3, 4, 3), "bn", 4, is_test=True)
    brew.relu(model, brew.fc(model, normed, "y", 36, 8), "y")
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("bn_rm", np.float32([1, 2, 3, 4]))
    workspace.FeedBlob("bn_riv", np.float32([4, 3, 2, 1]))
    workspace.FeedBlob("data", X)
    workspace.RunNetOnce(model.net)
    assert "bn_rm" not in model.params
    return model, workspace.FetchBlob("y")


def test_a_mobile_export_has_the_running_statistics(trained):
    model, y = trained
    init_net, predict_net = mobile_exporter.Export(workspace, model.net, model.params)
    assert (predict_net.external_input[0], predict_net.external_output) == ("data", ["y"])
    assert_close(Predictor(init_net, predict_net).run([X])[0], y)


def test_statistics_are_found_inside_a_branch(trained):
    model, y = trained
    outer = core.Net("outer")
    add_if_op(outer, "c", {"y", *model.net.Proto().external_input}, model.net)
    predictor = Predictor(*mobile_exporter.Export(workspace, outer, model.params))
    assert_close(predictor.run({"c": np.array(True), "data": X})[predictor.outputs.index("y")], y)


@pytest.mark.parametrize("dtype", ["f4", "i4", "i8", "u1", "?"])
def test_a_tensor_keeps_its_type(dtype):
    init_net, array = NetDef(), np.array([[0, 1, 200]]).astype(dtype)
    mobile_exporter.add_tensor(init_net, "t", array)
    workspace.RunNetOnce(init_net)
    np.testing.assert_array_equal(workspace.FetchBlob("t"), array, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i4"])
def test_a_quantized_parameter_keeps_its_scale(dtype):
    workspace.FeedBlob("w", workspace.Int8Tensor(np.array([[1, 200]], dtype), 0.5, 3))
    init_net, _ = mobile_exporter.Export(workspace, net(op("Int8Dequantize", "w", "y")), ["w"])
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init_net)
    data, scale, zero_point = workspace.FetchInt8Blob("w")
    assert (data.dtype, data.tolist(), scale, zero_point) == (dtype, [[1, 200]], 0.5, 3)


def test_a_parameter_without_a_value_is_refused():
    workspace.CreateBlob("w")
    with pytest.raises(WorkspaceError, match="cannot export blob 'w'"):
        mobile_exporter.Export(workspace, net(op("Add", "x w", "y")), ["w"])


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_a_model_in_a_database_predicts_the_same(trained, tmp_path, db_type):
    model, y = trained
    meta = predictor_exporter.PredictorExportMeta(model.net.Proto(), model.params, ["data"], ["y"])
    predictor_exporter.save_to_db(db_type, tmp_path / "model", meta)
    workspace.ResetWorkspace()
    predict_net = predictor_exporter.prepare_prediction_net(tmp_path / "model", db_type)
    assert workspace.FetchBlob("data").shape == X.shape
    workspace.FeedBlob("data", X)
    workspace.RunNet(predict_net)
    assert_close(workspace.FetchBlob("y"), y)
    description = predictor_exporter.load_from_db(tmp_path / "model", db_type)
    assert predictor_py_utils.GetBlobs(description, predictor_constants.OUTPUTS_BLOB_TYPE) == ["y"]


def test_a_model_in_a_database_may_touch_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra = net(op("Save", "x", "", db="stolen", db_type="minidb"))
    meta = predictor_exporter.PredictorExportMeta(
        net(op("Relu", "x", "y")), [], ["x"], ["y"], extra_init_net=extra
    )
    with pytest.raises(WorkspaceError, match="shape of 'x' is unknown"):
        predictor_exporter.save_to_db("minidb", "model", meta)
    meta.shapes = {"x": [1], "y": [1]}
    predictor_exporter.save_to_db("minidb", "model", meta)
    with pytest.raises(OperatorError, match="allow_files=True"):
        predictor_exporter.prepare_prediction_net("model", "minidb")
    assert not (tmp_path / "stolen").exists()
    predictor_exporter.prepare_prediction_net("model", "minidb", allow_files=True)
    assert (tmp_path / "stolen").exists()
