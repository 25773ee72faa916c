"""Replicas in one process and MPI ranks on this machine, against one model on the whole batch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import replicated
from helpers import assert_close, net, normal, op
from replicated import build, train, weights

from caffe2.python import brew, core, model_helper, muji, optimizer, utils, workspace
from caffe2.python import data_parallel_model as parallel
from caffe2.python.modeling.initializers import Initializer, PseudoFP16Initializer
from caffe2.python.models import resnet, shufflenet
from recaffe.proto.files import write_file


@pytest.fixture(autouse=True)
def by_reference(clean_slate, monkeypatch):
    """So that each rank need not compile kernels."""
    monkeypatch.setenv("RECAFFE_ENGINE", "REFERENCE")


@pytest.fixture
def whole_batch(by_reference):
    train(model := build([0]))
    expected = weights(model)
    workspace.ResetWorkspace()
    return expected


def assert_same(got, expected):
    assert set(got) == set(expected)
    for name in expected:
        assert_close(got[name], expected[name], label=name)


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("NUMBA", {}),
        ("REFERENCE", {"shared_model": True}),
        ("REFERENCE", {"parallelize": parallel.Parallelize_GPU}),
    ],
)
def test_replicas_train_like_one_model_on_the_whole_batch(whole_batch, monkeypatch, engine, options):
    monkeypatch.setenv("RECAFFE_GPU", "cpu")
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    train(model := build([0, 1, 2], **options))
    assert_same(weights(model, 0 if "shared_model" in options else 2), whole_batch)
    assert utils.GetGPUMemoryUsageStats()["max_by_gpu"].min() > 10**6


def test_training_resumes_from_the_checkpoint_params(whole_batch):
    train(model := build([0, 1]), steps=[0])
    saved = {blob: workspace.FetchBlob(blob) for blob in parallel.GetCheckpointParams(model)}
    assert "optimizer_iteration" in saved and not any("cpu_1" in str(blob) for blob in saved)
    workspace.ResetWorkspace()
    model = build([0, 1])
    for blob, value in saved.items():
        workspace.FeedBlob(blob, value)
    parallel.FinalizeAfterCheckpoint(model)
    train(model, steps=[1, 2])
    assert_same(weights(model, 1), whole_batch)


def linear(model, scale):
    y = brew.fc(model, "data", "fc", 1, 1, weight_init=("ConstantFill", {"value": 1.0}))
    return [model.Scale(model.AveragedLoss(y, "mean"), "loss", scale=scale)]


def test_block_updates_average_the_replicas_changes_with_momentum_and_a_test_net_sees_them():
    def descend(model):
        for param in model.GetParams():
            model.Sub([param, model.param_to_grad[param]], param)

    model, test = model_helper.ModelHelper(), model_helper.ModelHelper(init_params=False)
    parallel.Parallelize_CPU_BMUF(model, lambda _: None, linear, descend, devices=[0, 1])
    parallel.Parallelize_CPU(test, lambda _: None, linear, devices=[0, 1])
    for device, value in enumerate([2, 6]):
        workspace.FeedBlob(f"cpu_{device}/data", np.float32([[value]]))
    parallel.RunInitNet(model)
    for _ in range(2):
        parallel.RunNet(model, 3)
    # Each block moves the weight by -3 * (1 + 3) / 2 and the bias by -3 / 2, and the momentum is 1 / 2.
    predictor, params = parallel.ExtractPredictorNet(test, ["data"], ["fc"], muji.OnCPU())
    workspace.FeedBlob("data", np.float32([[1]]))
    workspace.RunNetOnce(predictor)
    assert workspace.FetchBlob("cpu_1/fc_w") == 1 - 6 - 9 and workspace.FetchBlob("fc") == -14 - 1.5 - 2.25
    assert params == ["cpu_0/fc_w", "cpu_0/fc_b"]


def losses_in(precision):
    def read(model):
        model.net.Const(normal(8, 3), "data")
        model.net.Const(np.int32(normal(8, 3)[:, 0] > 0), "label")

    def forward(model, scale):
        x, kind = (
            (model.FloatToHalf("data", "half"), PseudoFP16Initializer) if is_half else ("data", Initializer)
        )
        start = "GivenTensorFill", {"values": normal(6)}
        x = brew.fc(model, x, "fc", 3, 2, start, WeightInitializer=kind, BiasInitializer=kind)
        y = brew.spatial_bn(model, x, "bn", 2, is_test=False)
        y = model.HalfToFloat(y, "y") if is_half else y
        return model.SoftmaxWithLoss([y, "label"], ["softmax", "loss"], scale=scale)[1:]

    def optimize(model):
        optimizer.add_weight_decay(model, 0.01)
        return optimizer.build_multi_precision_sgd(model, 0.5)

    model, is_half = model_helper.ModelHelper(), precision == "float16"
    parallel.Parallelize_CPU(model, read, forward, None, optimize, devices=[0, 1], combine_spatial_bn=True)
    assert [x.output[0] for x in model.Proto().op[2:4]] == ["cpu_1/data", "cpu_1/label"]  # before any layer
    parallel.RunInitNet(model)
    losses = [parallel.RunNet(model, 2) or workspace.FetchBlob("cpu_1/loss") for _ in range(5)]
    assert workspace.FetchBlob("cpu_1/fc_w").dtype == precision
    return np.array(losses)


def test_replicas_train_in_mixed_precision_as_in_float32():
    exact = losses_in("float32")
    assert exact[-1] < exact[0] / 2
    assert_close(losses_in("float16"), exact, 5e-3)  # some roundings to 11 bits


def test_muji_and_nccl_sum_across_gpus(monkeypatch):
    monkeypatch.setenv("RECAFFE_GPU", "emulate")
    built, xs = core.Net("sum"), [normal(2, 3, seed=seed) for seed in range(2)]
    for gpu, x in enumerate(xs):
        workspace.FeedBlob(f"x{gpu}", x, muji.OnGPU(gpu))
    sums = muji.Allreduce(built, ["x0", "x1"])
    rows = built.NCCLReduceScatter(["x0", "x1"], 2, device_option=muji.OnGPU(0))
    sums += built.NCCLAllreduce(["x0", "x1"], ["x0", "x1"], device_option=muji.OnGPU(0))
    workspace.RunNetOnce(built)
    assert (np.array([*workspace.FetchBlobs(sums), workspace.FetchBlobs(rows)]) == xs[0] + xs[1]).all()


def mpiexec(folder, *arguments):
    launcher = Path(sys.executable).with_name("mpiexec")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = [launcher, *options, sys.executable, replicated.__file__, folder, *arguments]
    # A rank that went on waiting would do so for 300 seconds.
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ)


def test_ranks_end_with_the_weights_of_one_process(whole_batch, tmp_path):
    done = mpiexec(tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (dict(np.load(tmp_path / f"weights_{rank}.npz")) for rank in range(2))
    assert_same(first, whole_batch)
    assert all((first[name] == second[name]).all() for name in first)
    assert np.load(tmp_path / "restored_1.npy").tolist() == [7] * 4
    assert {name: x.tolist() for name, x in np.load(tmp_path / "collectives_1.npz").items()} == {
        "sum": [22, 44, 66],
        "from_1": [10, 20, 30],
        "gathered": [[0, 0], [1, 1], [1, 1]],
        "scattered": [22, 33, 11],
        "sent": [1, 2, 3],
        "tag": 5,
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [("killed", "signal 9"), ("raises", "ZeroDivisionError"), ("exits", "rank 1 has exited")],
)
def test_a_rank_that_fails_ends_the_job_and_leaves_a_whole_checkpoint(tmp_path, fault, message):
    done = mpiexec(tmp_path, fault)
    assert done.returncode and message in done.stdout + done.stderr
    path = str(tmp_path / "checkpoint")
    workspace.RunOperatorOnce(
        op("Load", [], [], db=path, db_type="minidb", absolute_path=True, load_all=True)
    )
    assert workspace.FetchBlob("optimizer_iteration") in (4, 5) and workspace.HasBlob(
        "cpu_0/wider_w_momentum"
    )


def test_shards_without_mpiexec_are_told_the_command():
    script = "import replicated; replicated.build([0], 0, 4)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(replicated.__file__).parent
    )
    assert "asks for 4 shards, and the job has 1; start it with: mpiexec -n 4 python" in done.stderr


def test_a_bucket_is_sent_before_the_backward_pass_ends(monkeypatch):
    monkeypatch.setattr(parallel, "RunInitNet", lambda _: None)
    model = build([0], 0, 2)
    workspace.RunNetOnce(
        net(*(x for x in model.InitProto().op if x.type not in ("CreateCommonWorld", "Broadcast")))
    )
    workspace.RunOperatorOnce(op("CreateCommonWorld", [], str(model._replicas.world), size=1))
    workspace.CreateNet(model.net)
    train(model, steps=[0])
    steps = []
    workspace.C.current().inner.net(model.net.Name()).run(lambda step, _: steps.append(step.work.origin))
    kinds = [each.type for each in steps if each.type == "ConvGradient" or "_grad_ticket" in each.outputs[0]]
    assert kinds[0] == kinds[-1] == "StartAllreduce" and "ConvGradient" in kinds


@pytest.mark.parametrize(
    ("create", "size", "count"),
    [
        (lambda model: resnet.create_resnet50(model, "data", 3, 1000, no_bias=1), 224, 25_557_032),
        (lambda model: resnet.create_resnext(model, "data", 3, 1000, 50, 32, 4), 224, 25_028_904),
        (lambda model: shufflenet.create_shufflenet(model, "data", 3, 1000, no_loss=True), 224, 2_284_598),
    ],
)
def test_the_models_have_their_known_sizes(create, size, count):
    model = model_helper.ModelHelper()
    output = create(model)
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"data": [2, 3, size, size]})
    assert shapes[str(output)] == [2, 1000] and sum(np.prod(shapes[str(x)]) for x in model.params) == count


def test_a_folder_of_saved_nets_is_a_module(tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    write_file(
        tmp_path / "tiny/init_net.pb",
        net(op("ConstantFill", [], "b", shape=[1], value=2.0)).SerializeToString(),
    )
    write_file(
        tmp_path / "tiny/predict_net.pb", net(op("Add", ["x", "b"], "y"), outputs=["y"]).SerializeToString()
    )
    monkeypatch.setenv("CAFFE2_MODELS", str(tmp_path))
    from caffe2.python.models import tiny

    assert workspace.Predictor(tiny.init_net, tiny.predict_net).run({"x": np.float32([1])})[0] == 3
