"""Injecting copies between devices."""

import numpy as np

from caffe2.python import core, workspace

CPU, GPU_0, GPU_1 = core.DeviceOption(0), core.DeviceOption(1, 0), core.DeviceOption(1, 1)


def listing(net):
    return [" ".join([op.type, *op.input, ">", *op.output]) for op in net.Proto().op]


def test_each_blob_is_copied_once_to_each_device_that_reads_it():
    init, net = core.Net("init"), core.Net("net")
    init.XavierFill([], "w", shape=[2])
    init.ConstantFill([], "c", shape=[2], device_option=GPU_1)
    with core.NameScope("in"), core.DeviceScope(GPU_0):
        a = net.Sum([core.BlobReference(name) for name in ("data", "w", "c")], "a")
        b = net.Add([a, core.BlobReference("w")], "b")
        net.Relu(b, "d", device_option=CPU)
        (_, placed), homes = core.InjectDeviceCopiesAmongNets([init, net], {"data": CPU})
    assert listing(placed) == [
        "CopyCPUToGPU data > data_gpu_0",
        "CopyCPUToGPU w > w_gpu_0",
        "Copy c > c_gpu_0",
        "Sum data_gpu_0 w_gpu_0 c_gpu_0 > in/a",
        "Add in/a w_gpu_0 > in/b",
        "CopyGPUToCPU in/b > in/b_cpu",
        "Relu in/b_cpu > in/d",
    ]
    assert [op.device_option.device_type for op in placed.Proto().op] == [1] * 6 + [0]
    assert (homes["c"], homes["c_gpu_0"], homes["in/b_cpu"]) == (GPU_1, GPU_0, CPU)


def test_no_operator_reads_a_stale_copy(monkeypatch):
    monkeypatch.setenv("RECAFFE_GPU", "cpu")
    random = np.random.RandomState(0)
    for _ in range(20):
        net = core.Net("net")
        for _ in range(12):
            a, b, y = random.choice(["p", "q", "r"], 3).tolist()
            net.Sub([a, b], y, device_option=[CPU, GPU_0, GPU_1][random.randint(3)])
        net.Concat(["p", "q", "r"], ["all", "sizes"], axis=0)
        results = []
        for version in (net, core.InjectCrossDeviceCopies(net)[0]):
            for name, value in zip("pqr", (1, 100, 10_000)):
                workspace.FeedBlob(name, np.float32([value]))
            workspace.RunNetOnce(version)
            results.append(workspace.FetchBlob("all").tolist())
        assert results[0] == results[1]
