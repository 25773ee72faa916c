"""The optimizers, against values recorded from Caffe2."""

import json

import numpy as np
import pytest
from helpers import ENGINES, ROOT, assert_close
from recorded.optimizers import RUNS, model_with_gradients, train

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import PseudoFP16Initializer
from caffe2.python.optimizer_context import UseOptimizer
from recaffe.proto import RecaffeError

RECORDED = json.loads((ROOT / "tests/recorded/optimizers.json").read_text())


def operators(net, kind):
    return [op for op in net.Proto().op if op.type == kind]


def one_step(model):
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("x", np.ones((5, 3), np.float32))
    workspace.FeedBlob("target", np.ones((5, 2), np.float32))
    before = workspace.FetchBlobs(model.params)
    workspace.RunNetOnce(model.net)
    return [new - old for new, old in zip(workspace.FetchBlobs(model.params), before)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("label", RUNS)
def test_ten_steps_end_with_the_recorded_blobs(label, engine, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    (blobs, auxiliary), (recorded, recorded_auxiliary) = train(*RUNS[label]), RECORDED[label]
    assert sorted(blobs) == sorted(recorded) and auxiliary == recorded_auxiliary
    for name, want in recorded.items():
        assert_close(blobs[name], want, 5e-5, name)


def test_a_parameter_may_have_its_own_optimizer():
    model = model_helper.ModelHelper("model")
    model.AddGradientOperators([brew.fc(model, "x", "y", 3, 2)])
    own = optimizer.SgdOptimizer(0.1)
    own.scale_learning_rate(3)
    model.get_param_info("y_b").optimizer = own
    optimizer.build_sgd(model, 0.1)
    dw, db = one_step(model)
    assert_close(dw, -0.1 * workspace.FetchBlob("y_w_grad"))
    assert_close(db, -0.3 * workspace.FetchBlob("y_b_grad"))


def test_a_block_chooses_optimizers_by_tag():
    model = model_helper.ModelHelper("model")
    with UseOptimizer(optimizer.SgdOptimizer(0.2)), UseOptimizer({"BIAS": optimizer.SgdOptimizer(0.3)}):
        brew.fc(model, "x", "h", 3, 2)
    model.AddGradientOperators([brew.fc(model, "h", "y", 2, 2)])
    optimizer.build_sgd(model, 0.1)
    for change, param, rate in zip(one_step(model), model.params, (0.2, 0.3, 0.1, 0.1), strict=True):
        assert_close(change, -rate * workspace.FetchBlob(param + "_grad"))


def test_an_injected_factor_of_zero_stops_training():
    model = model_with_gradients(sparse=False)
    optimizer.build_sgd(model, 0.1, allow_lr_injection=True)
    assert all(change.all() for change in one_step(model)) and optimizer.get_lr_injection() == 1
    optimizer.set_lr_injection(0)
    before = workspace.FetchBlob("w")
    workspace.RunNetOnce(model.net)
    np.testing.assert_array_equal(workspace.FetchBlob("w"), before)


def test_updates_run_on_the_device_of_their_parameter_and_the_count_on_the_cpu():
    optimizer.reset_optimizer_instance_count()
    model = model_helper.ModelHelper("model")
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 1)):
        model.AddGradientOperators([brew.fc(model, "x", "y", 3, 2)])
    optimizer.build_adam(model, 0.1)
    steps = operators(model.net, "Adam")
    assert [(op.device_option.device_id, op.input[4]) for op in steps] == [(1, "AdamOptimizer_0_lr_gpu1")] * 2
    assert [op.device_option.device_type for op in operators(model.net, "AtomicIter")] == [caffe2_pb2.CPU]


def test_steps_too_small_for_float16_add_up_in_the_float32_copy():
    model = model_helper.ModelHelper("model")
    w = model.create_param("w", [2], PseudoFP16Initializer("ConstantFill", value=1.0))
    model.AddGradientOperators([model.net.HalfToFloat(w, "y")])
    optimizer.build_multi_precision_sgd(model, 2**-14)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 16)
    assert workspace.FetchBlob(w).dtype == np.float16 and workspace.FetchBlob(w).tolist() == [1 - 2**-10] * 2


def test_a_step_counts_once_inside_a_name_scope():
    model = model_with_gradients(sparse=False)
    with core.NameScope("scope"):
        optimizer.build_adam(model, 0.1)
    one_step(model)
    assert workspace.FetchBlob("scope/optimizer_iteration") == 1


@pytest.mark.parametrize(
    ("build", "sparse", "keywords", "fault"),
    [
        (optimizer.build_rms_prop, True, {}, "needs dense gradients, but that of 'table' is sparse"),
        (optimizer.add_weight_decay, True, {}, "weight decay needs dense gradients"),
        (optimizer.build_adam, False, {"rowWise": True}, "rowWise needs sparse gradients"),
        (optimizer.build_sgd, False, {"lars": -0.5}, "lars should not be negative"),
        (
            optimizer.build_adagrad,
            False,
            {"swa_options": {"a": 1}},
            "does not support the option 'swa_options'",
        ),
        (optimizer.build_yellowfin, True, {}, "YellowFin needs dense gradients"),
        (optimizer.build_sgd, True, {"sparse_dedup_aggregator": "max"}, "should be 'sum' or 'mean'"),
    ],
)
def test_what_cannot_work_is_refused(build, sparse, keywords, fault):
    with pytest.raises(RecaffeError, match=fault):
        build(model_with_gradients(sparse), 0.1, **keywords)
