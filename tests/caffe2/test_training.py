"""Whole training runs."""

import json

import numpy as np
import pytest
from helpers import ENGINES, ROOT, normal
from recorded.losses import NETS, train

from caffe2.python import brew, core, model_helper, optimizer, workspace

RECORDED = json.loads((ROOT / "tests/recorded/losses.json").read_text())


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", request.param)


def start(seed, ratio):
    """A model that is ready to run, in an empty workspace."""
    workspace.ResetWorkspace()
    model = model_helper.ModelHelper("seeded")
    x = brew.dropout(model, brew.fc(model, "x", "hidden", 5, 16), "dropped", ratio=ratio, is_test=False)
    model.SoftmaxWithLoss([brew.fc(model, x, "scores", 16, 2), "label"], ["probabilities", "loss"])
    model.AddGradientOperators(["loss"])
    optimizer.build_adam(model, 0.01)
    model.param_init_net.set_rand_seed(1)
    model.net.set_rand_seed(seed)
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("x", normal(4, 5))
    workspace.FeedBlob("label", np.int32([0, 1, 1, 0]))
    workspace.CreateNet(model.net)
    return model.net


def losses(net):
    return [float(workspace.FetchBlob("loss")) for _ in range(4) if workspace.RunNet(net)]


@pytest.mark.parametrize("name", NETS)
def test_twenty_steps_follow_the_recorded_losses(name, engine):
    np.testing.assert_allclose(train(name), RECORDED[name], rtol=0, atol=1e-3)


def test_a_run_with_dropout_repeats_for_its_seed(engine):
    first, again, other = (losses(start(seed, 0.5)) for seed in (7, 7, 100))
    assert first == again != other


def test_training_resumes_from_a_checkpoint_of_all_blobs(engine, tmp_path):
    file = dict(db=str(tmp_path / "all.minidb"), db_type="minidb", absolute_path=1)
    net = start(1, 0.0)
    early = losses(net)
    assert {"iteration_mutex", "optimizer_iteration"} <= set(workspace.Blobs())
    workspace.RunOperatorOnce(core.CreateOperator("Save", workspace.Blobs(), [], **file))
    late, net = losses(net), start(1, 0.0)
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], load_all=1, **file))
    assert losses(net) == pytest.approx(late, rel=1e-5) and late[0] < early[-1]
    assert workspace.FetchBlob("optimizer_iteration") == 8
