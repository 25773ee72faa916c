import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op

from caffe2.python import brew, core, model_helper, workspace
from caffe2.python.control_ops_util import add_if_op
from caffe2.python.predictor import mobile_exporter, predictor_exporter, predictor_py_utils
from caffe2.python.predictor_constants import predictor_constants
from recaffe.proto import OperatorError, WorkspaceError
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


def exported(value):
    workspace.FeedBlob("w", value)
    init_net, _ = mobile_exporter.Export(workspace, net(op("Copy", "w", "y")), ["w"])
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init_net.SerializeToString())
    return workspace.FetchBlob("w")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_a_tensor_keeps_its_type_and_every_bit(dtype, engine, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    array = np.frombuffer(np.random.default_rng(0).bytes(4096), dtype)
    array = array[array == array].reshape(1, -1)
    for part in (array, array[:0], array[0, :1].reshape(())):
        back = exported(part)
        assert (back.dtype, back.shape, back.tobytes()) == (part.dtype, part.shape, part.tobytes())


def test_the_extremes_of_float64_survive():
    limits = np.finfo("f8")
    array = np.array([0.1, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny, -5e-324, 2**24 + 1])
    assert exported(array).tobytes() == array.tobytes()


@pytest.mark.parametrize("value", [b"text\0", np.array([b"a", b""], object), np.array([True, False])])
def test_strings_and_flags_survive(value):
    np.testing.assert_array_equal(exported(value), value, strict=True)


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


READER = predictor_constants.PREDICTOR_DBREADER


@pytest.mark.parametrize(
    "swap",
    [
        op("Load", READER, READER, source_blob_names=["w"]),
        op("Copy", "w", READER),
        op("If", "yes", "", then_net=net(op("Copy", "w", READER))),
        op("Load", READER, "", load_all=True, add_prefix=READER, strip_prefix="w"),
    ],
    ids=["loaded", "copied", "in a branch", "renamed"],
)
def test_a_saved_reader_opens_no_other_database(swap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace.FeedBlob("private", np.float32([42]))
    workspace.FeedBlob("yes", np.array(True))
    workspace.RunOperatorOnce(op("Save", "private", "", db="other", db_type="minidb"))
    workspace.RunOperatorOnce(op("CreateDB", "", "w", db="other", db_type="minidb"))
    meta = predictor_exporter.PredictorExportMeta(net(op("Relu", "x", "y")), ["w", "yes"], ["x"], ["y"])
    meta.shapes, meta.extra_init_net = {"x": [1], "y": [1]}, net(swap, op("Load", READER, "private"))
    predictor_exporter.save_to_db("minidb", "model", meta)
    workspace.ResetWorkspace()
    with pytest.raises(RuntimeError, match=r"allow_files=True|model has no blob 'private'"):
        predictor_exporter.prepare_prediction_net("model", "minidb")
    assert isinstance(workspace.FetchBlob("private") if workspace.HasBlob("private") else b"", bytes)
    predictor_exporter.prepare_prediction_net("model", "minidb", allow_files=True)
    assert workspace.FetchBlob("private") == 42


def test_a_predictor_can_be_given_any_blob_that_exists():
    predictor = workspace.Predictor(
        net(op("ConstantFill", "", "unread", shape=[1])), net(op("Abs", "x", "y"))
    )
    assert_close(predictor.run({"x": X, "unread": X})[0], abs(X))
    with pytest.raises(WorkspaceError, match="no input 'other'"):
        predictor.run({"x": X, "other": X})
