"""Where blobs live, what is copied, and what goes wrong."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, net, normal, op, workspace_on

from caffe2.proto import caffe2_pb2
from caffe2.python import core, device_checker, workspace
from recaffe.operators.backend.device import Address
from recaffe.operators.cuda import elementwise
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.spec import FLOAT32
from recaffe.proto import DeviceError, DeviceOption
from recaffe.runtime import Predictor, Workspace
from recaffe.runtime.cli import main
from recaffe.runtime.demo import detector_head, detector_inputs
from recaffe.runtime.graph.devices import find_gpu

GPU, SECOND_GPU, CPU = (core.DeviceOption(*where) for where in ((1, 0), (1, 1), (0,)))
X = normal(2, 3, 8, 8)


def where(name):
    return workspace.C.current().inner.blob_device(name)


def test_blobs_live_where_their_operators_run_and_are_copied_when_they_do_not(gpu):
    model = core.Net("placed")
    with core.DeviceScope(GPU):
        workspace.FeedBlob("fed", X)
        model.CopyCPUToGPU("host", "moved").Add(["fed"], "sum").Mul(["host"], "product").CopyGPUToCPU(
            [], "back"
        )
        model.Cbrt("sum", "no_kernel").EnsureCPUOutput([], "ensured")
    model.Relu("product", "on_cpu")
    workspace.FeedBlob("host", X)
    workspace.RunNetOnce(model)
    assert [where(name) for name in ("fed", "moved", "sum", "product", "no_kernel")] == [gpu.name] * 5
    assert [where(name) for name in ("host", "back", "ensured", "on_cpu")] == ["cpu"] * 4
    for name, expected in {
        "back": 2 * X * X,
        "on_cpu": 2 * X * X,
        "ensured": np.cbrt(2 * X),
        "sum": 2 * X,
    }.items():
        assert_close(workspace.FetchBlob(name), expected)


def test_the_old_queries_and_hip_options(gpu):
    assert (
        workspace.has_gpu_support
        and workspace.NumCudaDevices() >= 1
        and workspace.GpuDeviceType == caffe2_pb2.CUDA
    )
    model = core.Net("all")
    model.Relu("x", "y")
    workspace.FeedBlob("x", X, DeviceOption(device_type=caffe2_pb2.HIP, hip_gpu_id=0))
    model.RunAllOnGPU(use_cudnn=True)
    workspace.RunNetOnce(model)
    assert where("x") == where("y") == gpu.name


def test_two_devices_copy_between_them_without_the_host(emulator):
    workspace.FeedBlob("x", X, GPU)
    before = emulator.downloaded
    workspace.RunOperatorOnce(core.CreateOperator("Negative", "x", "y", device_option=SECOND_GPU))
    workspace.FeedBlob("z", workspace.FetchDLPack("x"))
    assert (where("y"), where("z"), emulator.downloaded) == ("emulated cuda:1", "emulated cuda:0", before)
    assert (workspace.FetchBlob("y") == -workspace.FetchBlob("z")).all()
    with pytest.raises(DeviceError, match="the host has to copy it"):
        np.asarray(workspace.FetchDLPack("x"))


def test_an_array_comes_back_through_dlpack(gpu):
    workspace.FeedBlob("x", X, GPU)
    workspace.FeedBlob("y", workspace.FetchDLPack("x"), GPU)
    workspace.FeedBlob("z", workspace.FetchDLPack("y"), CPU)
    assert workspace.FetchDLPack("x").__dlpack_device__() == (2, 0) and where("z") == "cpu"
    assert (np.from_dlpack(workspace.FetchDLPack("z")) == X).all()


def test_a_bad_id_and_lack_of_memory_leave_the_workspace_usable(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "capacity", 1 << 30, raising=False)  # an emulator's memory is the host's
    workspace.FeedBlob("x", X, GPU)
    with pytest.raises(DeviceError, match="no GPU 99; the ids are 0 to"):
        workspace.FeedBlob("x", -X, core.DeviceOption(caffe2_pb2.CUDA, 99))
    hog = core.Net("hog")
    for index in range(100):
        hog.ConstantFill([], f"big{index}", shape=[2 * 10**9], device_option=GPU)
    with pytest.raises(DeviceError, match=r"ConstantFill .* out of memory"):
        workspace.RunNetOnce(hog)
    workspace.RunOperatorOnce(core.CreateOperator("Relu", "x", "y", device_option=GPU))
    assert (workspace.FetchBlob("y") == np.maximum(X, 0)).all()


def test_a_tensor_too_large_for_a_kernel_and_for_the_host_is_an_error():
    ws = Workspace(device="cuda")
    with pytest.raises(RuntimeError, match=r"ConstantFill .* of memory is available"):
        ws.run_net_once(net(op("ConstantFill", [], "y", shape=[10**7] * 2)))


def test_a_predictor_matches_the_cpu_and_its_report_names_the_device(gpu):
    on_gpu, inputs = Predictor(*detector_head(), device="cuda"), detector_inputs(1)
    assert_close(*on_gpu.run(inputs), *Predictor(*detector_head()).run(inputs), 1e-4)
    report = on_gpu.workspace.benchmark("detector_head", 0, 1)
    assert report.device == gpu.name and not any(layer.fell_back for layer in report.layers)
    assert report.layers[2].fused_into == 1 and report.layers[0].ms.median > 0


def test_the_report_shows_what_fell_back(capsys):
    ws = Workspace(device="cuda")
    ws.feed_blob("x", X)
    ws.create_net(net(op("Relu", "x", "a"), op("Cbrt", "a", "b"), op("Tanh", "b", "c")))
    ws.benchmark_net("net", 1, 1, True)
    assert "Ran on the CPU: #1 Cbrt\nDevice: " in capsys.readouterr().out


def test_empty_work_launches_and_copies_nothing(emulator):
    ws = Workspace(device="cuda")
    ws.feed_blob("x", X[:0])
    ws.feed_blob("w", normal(4, 3, 3, 3))
    before = emulator.launches, emulator.downloaded
    ws.run_net_once(net(op("Conv", "x w", "a"), op("Relu", "a", "b"), op("MaxPool", "b", "y", kernel=2)))
    assert (emulator.launches, emulator.downloaded) == before and ws.fetch_blob("y").shape == (0, 4, 5, 5)


def test_a_training_step_stays_on_the_device_and_follows_the_cpu(emulator):
    model, vector = core.Net("train"), np.ones(4, "f4")
    y = model.Conv(["x", "w", "b"], "conv", kernel=3).SpatialBN(
        ["gain", "shift", "mean", "var"], ["bn", "mean", "var", "m", "r"]
    )[0]
    y = (
        y.Relu([], y)
        .MaxPool([], "pool", kernel=2, stride=2)
        .FC(["fc_w", "fc_b"], "logits")
        .Softmax([], "prob")
    )
    grads = model.AddGradientOperators([y.LabelCrossEntropy(["labels"], "losses").AveragedLoss([], "loss")])
    weights = {
        "w": normal(4, 3, 3, 3),
        "gain": vector,
        "shift": vector,
        "fc_w": normal(5, 36) / 9,
        "fc_b": normal(5),
    }
    for name in weights:
        model.MomentumSGDUpdate(
            [grads[name], f"{name}_v", "lr", name], [grads[name], f"{name}_v", name], momentum=0.9
        )
    model.WeightedSum(["b", "one", grads["b"], "lr"], "b")
    feeds = {
        "x": X,
        "labels": np.int32([4, 1]),
        "lr": np.float32([0.01]),
        "one": np.float32([1]),
        "b": vector,
    }
    feeds |= {"mean": vector, "var": vector, **weights, **{f"{name}_v": 0 * w for name, w in weights.items()}}
    on_cpu, on_gpu = workspace_on("REFERENCE", **feeds), Workspace(device="cuda")
    for name, value in feeds.items():
        on_gpu.feed_blob(name, value)
    for ws in (on_cpu, on_gpu):
        ws.create_net(model.Proto()).run()
    first, before = on_cpu.fetch_blob("loss"), emulator.uploaded + emulator.downloaded
    for ws in (on_cpu, on_gpu):
        ws.run_net(model.Name(), 5)
    assert emulator.uploaded + emulator.downloaded == before
    for name in (*weights, "loss", "var"):
        assert_close(on_gpu.fetch_blob(name), on_cpu.fetch_blob(name), 1e-4, name)
    assert on_gpu.fetch_blob("loss") < first / 2


def test_the_test_kit_compares_the_gpu_with_the_cpu(monkeypatch):
    check = device_checker.DeviceChecker(1e-4, [CPU, GPU]).CheckSimple
    assert check(op("Tanh", "x", "y"), [X], [0])
    monkeypatch.setattr(elementwise, "formulas", lambda op, inputs, outputs: [np.sin(inputs[0])])
    assert not check(op("Tanh", "x", "y"), [X], [0])


def test_the_command_line(gpu, capsys):
    assert main(["bench", "--device", "cuda", "--runs", "1", "--warmup", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["device"] == gpu.name


def test_a_cpu_user_imports_no_gpu_library(monkeypatch):
    monkeypatch.delenv("RECAFFE_GPU", raising=False)
    code = """
import sys
from caffe2.python import core, workspace
from helpers import *
run("Relu", normal(3), engine="NUMBA")
assert not {"cupy", "numba.cuda", "recaffe.operators.cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path!r}{code}"], check=True)


def test_the_emulator_refuses_what_a_gpu_would_get_wrong(emulator):
    @PerElement
    def fill(i, y):
        y[i] = 1

    small, other = (find_gpu(each).empty((4,), FLOAT32) for each in (GPU, SECOND_GPU))
    for array, blocks, count, error in (
        (small, 1, 5, IndexError),
        (small, 0, 4, DeviceError),
        (other, 1, 4, DeviceError),
    ):
        with pytest.raises(error):
            arguments = count, (Address(array, 0, FLOAT32),)
            emulator.submit([emulator.pack_launch(fill, blocks, 256, arguments)], ())
