"""Time the headline operators and ResNet-50 on a GPU, beside PyTorch and torchvision.

Inputs start on the device, and a time runs until the device is idle again. PyTorch works in float32, without
TensorFloat-32. The share is of the bandwidth that a large copy on the same GPU reaches.
"""

import statistics
import sys
import time

import models
import numpy as np
import torch
import torchvision
from torch.nn import functional

from caffe2.python.utils import ArgsToDict
from recaffe.proto import NetDef
from recaffe.runtime import Workspace


def milliseconds(work, runs=30):
    times = []
    for _ in range(runs + 5):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[5:])


def in_torch(op, x, *others):
    a = ArgsToDict(op.arg)
    match op.type:
        case "Conv":
            return functional.conv2d(x, *others, a["stride"], a["pad"], groups=a["group"])
        case "SpatialBN":
            return functional.batch_norm(x, *others[2:], *others[:2])
        case "InstanceNorm":
            return functional.instance_norm(x, weight=others[0], bias=others[1])
        case "MaxPool":
            return functional.max_pool2d(x, a["kernel"], a["stride"], a["pad"])
        case "AveragePool":
            return x.mean((2, 3))
        case "FC":
            return functional.linear(x, *others)
        case "ReduceFrontSum":
            return x.sum(tuple(range(a["num_reduce_dim"])))
        case "RoIAlign":
            settings = (
                (a["pooled_h"], a["pooled_w"]),
                a["spatial_scale"],
                a["sampling_ratio"],
                bool(a.get("aligned")),
            )
            return torchvision.ops.roi_align(x, *others, *settings)
    return {"Relu": torch.relu, "Sum": torch.add}[op.type](x, *others)


def race(job):
    """recaffe's milliseconds, PyTorch's, and the bytes of the input and output."""
    feeds = {"x": np.random.RandomState(1).standard_normal(job.shape).astype("f4"), **job.weights}
    tensors, workspace = (
        {name: torch.from_numpy(x).cuda() for name, x in feeds.items()},
        Workspace(device="cuda"),
    )
    for name, tensor in tensors.items():
        workspace.feed_blob(name, tensor)
    net, output = workspace.create_net(NetDef(name="job", op=job.operators)), job.operators[-1].output[0]

    def peer():
        for op in job.operators:
            tensors[op.output[0]] = in_torch(op, *(tensors[name] for name in op.input))

    times = milliseconds(net.run), milliseconds(peer)
    ours, theirs = torch.from_dlpack(workspace.fetch_dlpack(output)), tensors[output]
    if not (ours - theirs).abs().max() <= 2e-3 * theirs.abs().max():
        sys.exit("recaffe and PyTorch disagree")
    return *times, feeds["x"].nbytes + 4 * ours.numel()


def main():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    block = torch.zeros(1 << 28, device="cuda")
    bytes_per_ms = 2 * 4 * block.numel() / milliseconds(block.clone)
    print(f"{torch.cuda.get_device_name()}, copying at {bytes_per_ms / 1e6:.0f} GB/s\n")
    print("| ms | recaffe | share | PyTorch | share | PyTorch / recaffe |\n|---|--:|--:|--:|--:|--:|")
    for name, job in (models.operators()[0] | {"resnet50, batch 32": models.resnet50(32)}).items():
        ours, theirs, moved = race(job)
        shares = ["" if job.is_net else f"{moved / ms / bytes_per_ms:.0%}" for ms in (ours, theirs)]
        print(f"| {name} | {ours:.3g} | {shares[0]} | {theirs:.3g} | {shares[1]} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
