"""brew, the model helpers, and the modules that scripts use around them."""

import json
import sys
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT, normal
from recorded.layers import CASES, record

from caffe2.python import brew, cnn, core, dyndep, memonger, muji, visualize, workspace
from caffe2.python.model_helper import ExtractPredictorNet, ModelHelper
from recaffe.proto import NetDef

RECORDED = json.loads((ROOT / "tests/recorded/layers.json").read_text())


def kinds(net):
    return [op.type for op in net.Proto().op]


def classifier(**options):
    model = ModelHelper("classifier", **options)
    x = brew.spatial_bn(model, brew.conv(model, "x", "conv", 1, 2, 3), "bn", 2, is_test=not model.init_params)
    model.SoftmaxWithLoss([brew.fc(model, x, "scores", 2, 3), "label"], ["probabilities", "loss"])
    return model


@pytest.mark.parametrize("label", CASES)
def test_a_layer_has_the_recorded_names_shapes_and_arguments(label):
    assert record(label) == RECORDED[label]


def test_a_registered_layer_takes_scoped_arguments(monkeypatch):
    def amplify(model, x, gain=1.0):
        return model.Scale(x, "y", scale=gain)

    monkeypatch.setattr(brew, "_registry", dict(brew._registry))
    brew.Register(amplify)
    model = ModelHelper()
    with brew.arg_scope([brew.amplify], gain=3.0):
        brew.amplify(model, "x")
        brew.amplify(model, "x", 2.0)
    assert [op.arg[0].f for op in model.Proto().op] == [3, 2]
    with pytest.raises(AttributeError, match="already has"):
        brew.Register(amplify)


def test_mistakes_in_building_are_named():
    model = classifier()
    with pytest.raises(AttributeError, match="did you mean 'max_pool'"):
        brew.maxpool(model, "x", "y")
    with pytest.raises(RuntimeError, match="ModelHelper first"):
        brew.relu(model.net, "x", "y")
    with pytest.raises(AssertionError, match="conv_w has shape"):
        brew.conv(model, "x", "conv", 1, 5, 3)
    with pytest.raises(RuntimeError, match="no gradients yet"):
        model.GetOptimizationParamInfo()
    with pytest.raises(ValueError, match="order"):
        cnn.CNNModelHelper("CHWN")


def test_a_cnn_model_follows_its_settings_when_they_change():
    model = cnn.CNNModelHelper()
    model.Conv("x", "a", 1, 1, 1)
    model.use_cudnn = False
    model.Conv("x", "b", 1, 1, 1)
    assert [op.engine for op in model.Proto().op] == ["CUDNN", ""]
    assert (muji.OnCPU(), core.DeviceOption(1, 0)) == (model.CPU, model.GPU)


def test_parameters_are_listed_by_scope_and_shared_between_models():
    model = ModelHelper()
    for name in ("gpu_1", "gpu_10"):
        with core.NameScope(name):
            brew.spatial_bn(model, "x", "bn", 2, is_test=False)
    assert model.GetAllParams("gpu_1") == [f"gpu_1/bn_{part}" for part in ("s", "b", "rm", "riv")]
    other = ModelHelper(param_model=model)
    brew.fc(other, "x", "fc", 2, 2)
    assert model.params[-2:] == ["fc_w", "fc_b"] and kinds(model.param_init_net)[-2] == "XavierFill"


def test_a_complete_net_splits_into_its_parts_again():
    model, again = classifier(), ModelHelper()
    again.ConstructInitTrainNetfromNet(model.GetCompleteNet())
    assert (kinds(again.net), kinds(again.param_init_net)) == (kinds(model.net), kinds(model.param_init_net))
    assert again.net.external_inputs == model.net.external_inputs and "bn_rm" in again.net.external_inputs
    assert set(again.param_init_net.external_outputs) == set(model.GetAllParams())


def test_a_predictor_net_is_cut_from_a_test_model():
    net, params = ExtractPredictorNet(
        classifier(init_params=False).Proto(), ["x"], ["bn"], renames={"x": "in"}
    )
    assert kinds(net) == ["Conv", "SpatialBN"] and net.Proto().op[0].input[0] == "in"
    assert params == ["conv_w", "conv_b", "bn_s", "bn_b", "bn_rm", "bn_riv"]
    with pytest.raises(RuntimeError, match="is_test=0"):
        ExtractPredictorNet(classifier().Proto(), ["x"], ["bn"])


def extracted(steps, declared="x w label", outputs=("y",), **options):
    """Steps are written as "Mul x w h, Relu h y", each with one output."""
    operators = [
        core.CreateOperator(kind, blobs[:-1], blobs[-1]) for kind, *blobs in map(str.split, steps.split(","))
    ]
    definition = NetDef(name="net", op=operators, external_input=declared.split())
    net, params = ExtractPredictorNet(definition, ["x"], outputs, **options)
    return " ".join(kinds(net)), params


@pytest.mark.parametrize(
    ("steps", "kept", "params"),
    [
        ("Mul x w h, StopGradient h s, Add h s y", "Mul StopGradient Add", ["w"]),
        ("StopGradient x x, Relu x y, Tanh y z", "Relu", []),
        ("StopGradient x s, Relu x h, Add h s y", "StopGradient Relu Add", []),
        ("Relu x h, Tanh w v, ConstantFill c, Sum h v c y", "Relu Tanh ConstantFill Sum", ["w"]),
        ("Tanh w v, Exp w unused, Mul x v y", "Tanh Mul", ["w"]),
        ("Relu x h, Sub h label error, Abs error loss, Tanh h y", "Relu Tanh", []),
        ("Exp w x, Relu x y", "Relu", []),
    ],
)
@pytest.mark.parametrize("declared", ["x w label", ""])
def test_a_predictor_net_has_what_can_run_and_no_activation_is_a_parameter(steps, kept, params, declared):
    assert extracted(steps, declared, disabled_inputs=["label"]) == (kept, params)


def test_a_predictor_net_that_could_not_run_is_refused():
    with pytest.raises(RuntimeError, match="needs the blob 'label'"):
        extracted("Sub x label y", disabled_inputs=["label"])
    with pytest.raises(RuntimeError, match="no operator reads"):
        extracted("Relu w y")


def test_the_operators_between_blobs_are_found():
    net = core.Net("cut")
    y = net.Relu("x", "y").Add("w", "y")
    y.Mul(net.Relu("q", "r"), "z").Relu([], "x")
    ssa, versions = core.get_ssa(net)
    assert ssa[1] == ([("y", 1), ("w", 0)], [("y", 2)]) and core.get_output_producers(ssa)["x", 1] == 4
    assert core.get_undefined_blobs(ssa) == {"x", "w", "q"}
    assert core.get_op_ids_in_path(ssa, versions, ["r"], ["z"]) == [0, 1, 3]
    part = net.Clone("part", op_id_mask=[1, 3], update_external_list=True)
    assert (part.external_inputs, part.external_outputs) == (["y", "w", "r"], ["z"])


def test_memonger_gives_back_an_equal_copy_and_measures_blobs():
    model = classifier()
    model.AddGradientOperators(["loss"])
    copies = [
        memonger.share_grad_blobs(model.net, ["loss"], set(model.param_to_grad.values()), ""),
        memonger.optimize_inference_for_dag(model.net, ["x"]),
        memonger.optimize_inference_fast(model.Proto(), ["x"]),
        memonger.optimize_interference(model.Proto(), ["x"]).net,
        memonger.release_blobs_when_used(model.Proto(), ["loss"]),
    ]
    assert all(copy == model.Proto() and copy is not model.Proto() for copy in copies)
    model.net._net = copies[0]  # as scripts do
    workspace.FeedBlob("x", normal(4, 1, 3, 3))
    workspace.FeedBlob("label", np.int32([0, 1, 2, 0]))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    sizes = memonger.collect_blob_sizes(model.Proto())
    assert (sizes["x"], sizes["conv_w_grad"]) == (144, 72)


def test_detectrons_operators_need_no_library():
    dyndep.InitOpsLibrary("/absent/libcaffe2_detectron_ops_gpu.so")
    assert "/absent/libcaffe2_detectron_ops_gpu.so" in dyndep.GetImportedOpsLibraries()
    assert core.IsOperator("SigmoidFocalLoss")


def test_patches_are_shown_in_a_grid(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot := mock.Mock())
    batch = np.arange(6.0).reshape(3, 1, 1, 2)
    grid = [[0, 1, 2.5, 2, 3], [2.5] * 5, [4, 5, 2.5, 2.5, 2.5]]
    assert visualize.NCHW.ShowMultiple(batch).tolist() == grid
    assert visualize.NCHW.ShowChannels(batch[:, 0]).tolist() == grid
    np.testing.assert_allclose(pyplot.imshow.call_args.args[0], np.divide(grid, 5))
    with pytest.raises(ValueError, match="ShowChannels"):
        visualize.NCHW.ShowSingle(normal(5, 2, 2))
