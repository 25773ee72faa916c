"""How near RoIAlign, InstanceNorm and ReduceFrontSum come to the speed of memory.

    python benchmarks/memory_limit.py

The limit is the time of the plainest kernels that move the same bytes: a negation for as many as are both
read and written, and a sum or a fill for the rest. RoIAlign need only read the pixels under its boxes.
The two are timed in turns, each on a freshly fed input.
"""

import statistics
import time

import models
import numpy as np

from caffe2.python import core
from caffe2.python.utils import ArgsToDict
from recaffe.proto import NetDef
from recaffe.runtime import Workspace


def timer(operators, inputs, weights):
    """A function that feeds the inputs and gives the milliseconds of a run, and its workspace."""
    workspace = Workspace()
    for name, value in (inputs | weights).items():
        workspace.feed_blob(name, value)
    net = workspace.create_net(NetDef(name="job", op=operators))

    def once():
        for name, value in inputs.items():
            workspace.feed_blob(name, value)
        began = time.perf_counter()
        net.run()
        return 1e3 * (time.perf_counter() - began)

    return once, workspace


def values_read(job):
    if "rois" not in job.weights:
        return int(np.prod(job.shape))
    covered, scale = (
        np.zeros((job.shape[0], *job.shape[2:]), bool),
        ArgsToDict(job.operators[0].arg)["spatial_scale"],
    )
    for image, *corners in job.weights["rois"]:
        left, top, right, bottom = np.int64(np.multiply(corners, scale))
        covered[int(image), top : bottom + 2, left : right + 2] = True
    return int(covered.sum()) * job.shape[1]


def plain_moves(read, written):
    both = min(read, written)
    operators, inputs = [core.CreateOperator("Negative", "a", "y")], {"a": np.ones(both, "f4")}
    if read > written:
        operators.append(core.CreateOperator("SumElements", "b", "z"))
        inputs["b"] = np.ones(read - both, "f4")
    elif written > read:
        operators.append(core.CreateOperator("ConstantFill", [], "z", shape=[written - both]))
    return timer(operators, inputs, {})[0]


def main():
    print("| operators, ms | recaffe | moving its bytes | share of the limit |\n|---|--:|--:|--:|")
    for name, job in models.operators()[0].items():
        ours, workspace = timer(job.operators, {"x": job.inputs()[0]}, job.weights)
        ours()
        limit = plain_moves(values_read(job), workspace.fetch_blob("y").size)
        turns = [[min(each() for _ in range(4)) for each in (ours, limit)] for _ in range(7)]
        own, least = map(statistics.median, zip(*turns))
        print(f"| {name} | {own:.3g} | {least:.3g} | {least / own:.0%} |", flush=True)


if __name__ == "__main__":
    main()
