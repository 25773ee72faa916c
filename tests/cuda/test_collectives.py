"""Replicas on the emulator's two devices."""

import numpy as np
import pytest
import replicated
from gpu_checks import COUNTERS_AND_RATES, GPU, fell_back
from helpers import assert_close, net, normal, op, run

from caffe2.python import core, data_parallel_model, workspace
from recaffe.runtime import Workspace
from recaffe.runtime.graph.devices import find_gpu

OPTIONS = GPU, core.DeviceOption(1, 1)


def traffic():
    return [(gpu.uploaded, gpu.downloaded) for gpu in map(find_gpu, OPTIONS)]


@pytest.mark.parametrize(
    ("kind", "arguments", "homes"),
    [
        ("NCCLAllreduce", {}, [0, 1]),
        ("NCCLBroadcast", {"root": 1}, [0, 1]),
        ("NCCLReduce", {"root": 1}, [1]),
        ("NCCLAllGather", {}, [0, 1]),
        ("NCCLReduceScatter", {}, [0, 1]),
    ],
)
def test_each_result_is_on_its_replicas_gpu_and_the_host_sees_none(kind, arguments, homes, emulator):
    blobs, names = Workspace(), [f"y{k}" for k in homes]
    definition = net(op(kind, "x0 x1", names, **arguments))
    definition.device_option.CopyFrom(GPU)
    blobs.create_net(definition)
    for width in (3, 5, 0, 4):
        xs = [normal(2, width, seed=seed) for seed in range(2)]
        for k, x in enumerate(xs):
            blobs.feed_blob(f"x{k}", x, OPTIONS[k])
        before = traffic()
        blobs.run_net("net")
        assert traffic() == before
        assert list(map(blobs.blob_device, names)) == [f"emulated cuda:{k}" for k in homes]
        expected = run(kind, *xs, outputs=len(homes), **arguments)
        assert_close(np.squeeze(list(map(blobs.fetch_blob, names))), np.squeeze(expected))


def test_two_replicas_train_like_one_model_on_the_whole_batch(emulator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RECAFFE_ENGINE", "REFERENCE")
        replicated.train(model := replicated.build([0]))
        expected = replicated.weights(model)
    workspace.ResetWorkspace()
    replicated.train(model := replicated.build([0, 1], parallelize=data_parallel_model.Parallelize_GPU))
    for device in (0, 1):
        assert workspace.C.current().inner.blob_device(f"gpu_{device}/fc_w") == f"emulated cuda:{device}"
        for name, value in replicated.weights(model, device).items():
            assert_close(value, expected[name], 1e-4, name)
    merging_rows = {"Unique", "UnsortedSegmentSum"}  # whose shapes depend on the indices
    assert fell_back(workspace.C.current().inner, model.net.Name()) <= COUNTERS_AND_RATES | merging_rows
