"""Time single operators, their gradients and whole nets on a GPU, beside PyTorch with cuDNN.

    python benchmarks/gpu.py operators nets --kernels

Both work in float32 without TensorFloat-32, on inputs that are on the device but not in its cache. A call is
timed until the device is idle again. Kernel times are sums from CUDA's profiler, and their share is the
least traffic that the job needs, over what a large copy moves in the same time.
"""

import argparse
import collections
import functools
import statistics
import sys
import time

import models
import numpy as np
import torch
import torchvision
from torch.nn import functional

from caffe2.python.utils import ArgsToDict
from recaffe.proto import NetDef, make_argument
from recaffe.runtime import Workspace

GROUPS = ("operators", "gradients", "nets")


@functools.cache
def large_block():
    return torch.ones(1 << 14, 1 << 14, dtype=torch.int32, device="cuda")


def empty_the_cache():
    """By reading, which leaves nothing to be written back while the next run is timed."""
    large_block()[:4096].amax(1)
    torch.cuda.synchronize()


def call_ms(work, feed=lambda: None, runs=40):
    times = []
    for _ in range(runs + 5):
        feed()
        empty_the_cache()
        began = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[5:])


def kernel_ms(work, runs=10):
    """Milliseconds for each run, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(runs):
            empty_the_cache()
            work()
    events = [event for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA]
    emptying, times = min(events, key=lambda event: event.time_range.start).name, collections.Counter()
    for event in events:
        times[event.name] += event.device_time / 1e3 / runs
    del times[emptying]
    return times


def roi_settings(a):
    return a["spatial_scale"], a["pooled_h"], a["pooled_w"], a["sampling_ratio"], bool(a.get("aligned"))


def in_torch(op, x, *others):
    """A function that does the operator's work. Images are channels-first, in whatever memory order."""
    a = ArgsToDict(op.arg)
    match op.type:
        case "Conv":
            return lambda x, *w: functional.conv2d(x, *w, a["stride"], a["pad"], groups=a["group"])
        case "SpatialBN":
            return lambda x, *others: functional.batch_norm(x, *others[2:], *others[:2])
        case "InstanceNorm":
            return lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias)
        case "InstanceNormGradient":
            inputs = [each.detach().requires_grad_() for each in (x, *others[:2])]
            y = functional.instance_norm(inputs[0], weight=inputs[1], bias=inputs[2])
            return lambda *given: torch.autograd.grad(y, inputs, given[3], retain_graph=True)[0]
        case "MaxPool":
            return lambda x: functional.max_pool2d(x, a["kernel"], a["stride"], a["pad"])
        case "AveragePool":
            return lambda x: x.mean((2, 3))
        case "Concat":
            return lambda *parts: torch.cat(parts, 1)
        case "ReduceFrontSum":
            return functools.partial(torch.sum, dim=tuple(range(a["num_reduce_dim"])))
        case "ReduceFrontSumGradient":
            return lambda dy, x: dy.expand_as(x).contiguous()
        case "RoIAlign":
            settings = roi_settings(a)
            return lambda x, rois: torch.ops.torchvision.roi_align(x, rois, *settings)
        case "RoIAlignGradient":
            settings = *roi_settings(a)[:3], *x.shape, *roi_settings(a)[3:]
            return lambda x, rois, dy: torch.ops.torchvision._roi_align_backward(dy, rois, *settings)
    return {"Relu": torch.relu, "Sum": torch.add, "FC": functional.linear}[op.type]


def contestants(job, channels_last):
    """A run of recaffe and its feed, a run of PyTorch, and the least bytes that a run has to move."""
    tensors = {"x": torch.randn(job.shape, device="cuda")}
    tensors |= {name: torch.from_numpy(x).cuda() for name, x in job.weights.items()}
    definition, workspace = NetDef(name="job", op=job.operators), Workspace(device="cuda")
    for name, x in tensors.items():
        if channels_last and x.ndim == 4:
            tensors[name] = x.contiguous(memory_format=torch.channels_last)
            x = tensors[name].permute(0, 2, 3, 1)
        workspace.feed_blob(name, x)
    steps = []
    for op in definition.op:
        inputs = [tensors[name] for name in op.input]
        steps.append((in_torch(op, *inputs), list(op.input), op.output[0]))
        tensors[op.output[0]] = theirs = steps[-1][0](*inputs)
        op.arg.extend([make_argument("order", "NHWC")] * channels_last)

    def peer():
        for function, inputs, output in steps:
            tensors[output] = function(*map(tensors.get, inputs))
        torch.cuda.synchronize()

    def feed():
        """A new input for each run, as in real use, so that nothing stays bound to one."""
        workspace.feed_blob("x", workspace.fetch_dlpack("x"))

    net = workspace.create_net(definition)
    net.run()
    ours = torch.from_dlpack(workspace.fetch_dlpack(steps[-1][2]))
    ours = ours.permute(0, 3, 1, 2) if channels_last else ours.reshape(theirs.shape)
    if not (ours - theirs).abs().max() <= 2e-3 * theirs.abs().max():
        sys.exit(f"recaffe and PyTorch disagree on {definition.op[-1].type} of {job.shape}")
    return (
        net.run,
        feed,
        peer,
        ours.nbytes + sum(tensors[name].nbytes for name in ("x", "dy") if name in tensors),
    )


def jobs(group):
    """By name, with whether each is to run channels-last."""
    if group == "nets":
        nets = ("resnet50", "mobilenet_v2", "squeezenet")
        return {f"{name}, batch {n}": (models.NETS[name](n), False) for name in nets for n in (1, 32)}
    listed = models.operators(large=True)[group == "gradients"]
    images = [name for name in listed if name.startswith(("roi_300", "roi_1000", "norm_64", "norm_512"))]
    found = {name: (job, False) for name, job in listed.items()}
    return found | {f"{name}, NHWC": (listed[name], True) for name in images}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--kernels", action="store_true", help="list recaffe's slowest kernels for each job")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    races = {
        name: contestants(*job) for group in options.groups or GROUPS for name, job in jobs(group).items()
    }
    # All calls come first, as launches stay slower once the profiler has been on.
    calls = {name: (call_ms(ours, feed), call_ms(theirs)) for name, (ours, feed, theirs, _) in races.items()}
    bytes_per_ms = 2 * large_block().nbytes / kernel_ms(large_block().clone).total()
    print(f"{torch.cuda.get_device_name()}, copying at {bytes_per_ms / 1e6:.0f} GB/s")
    print(f"PyTorch {torch.__version__}, torchvision {torchvision.__version__}, NumPy {np.__version__}\n")
    print("| µs | call | PyTorch's | ratio | kernels | PyTorch's | ratio | share |\n|---|" + "--:|" * 7)
    for name, (ours, _, theirs, moved) in races.items():
        ours, theirs = kernel_ms(ours), kernel_ms(theirs)
        pairs = calls[name], (ours.total(), theirs.total())
        cells = [f"{1e3 * a:,.0f} | {1e3 * b:,.0f} | {b / a:.2f}" for a, b in pairs]
        share = "" if "batch" in name else f"{moved / ours.total() / bytes_per_ms:.0%}"
        print(f"| {name} | {' | '.join(cells)} | {share} |", flush=True)
        for kernel, ms in ours.most_common(8 * options.kernels):
            print(f"{1e3 * ms:12.1f} {kernel[:70]}")


if __name__ == "__main__":
    main()
