"""Count the bytes that InstanceNorm, ReduceFrontSum and RoIAlign move on a GPU, over the least possible.

    python benchmarks/gpu_traffic.py [NAME ...]

It needs no GPU and times nothing: the emulator runs the kernels and counts what each warp asks for, as if
there were no cache. The least is to read each input value that matters once, and to write each output once.
The jobs are those of `race.py operators gradients`, scaled down where they are large, then boxes that all
cover the same pixels, and planes that are too large for shared memory.
"""

import argparse
import os
from dataclasses import replace
from typing import NamedTuple

import models
import numpy as np

from recaffe.proto import NetDef, make_argument
from recaffe.runtime import Workspace
from recaffe.runtime.graph.devices import find_gpu, parse_device

# For each job that is scaled down: the axis that is cut, and what is left of it.
CUTS = {
    "roi_300_boxes": (1, 64),
    "norm_64_mb": (0, 1),
    "sum_wide": (1, 16),
    "sum_tall": (0, 256),
}
# The image, the box, how often it is repeated, and the samples along a bin.
SAME_BOXES = {
    "roi_64_points": ((1, 16, 32, 32), (4, 4, 4, 4), 64, 2),
    "roi_32_same_boxes": ((1, 32, 128, 128), (16, 16, 48, 48), 32, 0),
}
LARGE_PLANES = {"norm_4_mb_plane": (1, 1, 1024, 1024), "norm_32_mb_plane": (1, 1, 2048, 4096)}


class Count(NamedTuple):
    """Both are over the least possible bytes."""

    moved: float
    in_sectors: float


def cut(job, axis, size):
    """The job with one axis of its input cut short."""
    return replace(job, shape=(*job.shape[:axis], size, *job.shape[axis + 1 :]))


def norm(shape):
    return models.single(
        "InstanceNorm", shape, "x scale bias", scale=np.ones(shape[1]), bias=np.ones(shape[1])
    )


def same_boxes(shape, box, count, ratio):
    rois = np.column_stack([np.zeros(count), box + np.linspace(0, 0.5, count)[:, None]])
    arguments = dict(pooled_h=7, pooled_w=7, spatial_scale=1.0, sampling_ratio=ratio, aligned=1)
    return models.single("RoIAlign", shape, "x rois", "y", arguments, rois=rois)


def jobs():
    found = {
        name: cut(job, *CUTS[name]) if name in CUTS else job for name, job in models.operators()[0].items()
    }
    huge = found["roi_huge_box_2x2"]
    found["roi_huge_box_2x2"] = replace(
        huge, shape=(1, 8, 512, 512), weights={"rois": huge.weights["rois"] / 4}
    )
    found |= {name: same_boxes(*case) for name, case in SAME_BOXES.items()}
    return found | {name: norm(shape) for name, shape in LARGE_PLANES.items()}


def counted(operator, feeds):
    """One operator's outputs on the emulator, and the traffic of its launches."""
    workspace = Workspace(device="cuda")
    for name, value in feeds.items():
        workspace.feed_blob(name, value)
    with find_gpu(parse_device("cuda")).counting() as launches:
        workspace.run_net_once(NetDef(op=[operator], external_output=operator.output))
    assert launches, f"{operator.type} did not run on the GPU"
    return [workspace.fetch_blob(name) for name in operator.output], launches


def over(least, launches):
    return Count(*(sum(getattr(each, field) for each in launches) / least for field in Count._fields))


def measure(job, order):
    """The counts of a job and of its gradient."""
    (forward,) = NetDef(op=job.operators).op
    feeds = {"x": job.inputs()[0], **job.weights}
    if order == "NHWC":
        feeds["x"] = np.ascontiguousarray(np.moveaxis(feeds["x"], 1, -1))
        forward.arg.append(make_argument("order", order))
    (y,), launches = counted(forward, feeds)
    x, small = feeds["x"].nbytes, sum(value.nbytes for value in job.weights.values())

    backward = type(forward)(type=f"{forward.type}Gradient", arg=forward.arg)
    backward.input.extend(["dy", "x"] if forward.type == "ReduceFrontSum" else [*forward.input, "dy"])
    backward.output.extend(["dx", "dscale", "dbias"] if forward.type == "InstanceNorm" else ["dx"])
    (dx, *_), back_launches = counted(backward, feeds | {"dy": np.ones_like(y)})

    # With dy all ones, RoIAlign's gradient is not zero at just the pixels that its boxes read.
    needed = 4 * np.count_nonzero(dx) if forward.type == "RoIAlign" else x
    back_least = x + y.nbytes + small + (x + small // 2 if forward.type == "InstanceNorm" else 0)
    return over(needed + y.nbytes + small, launches), over(back_least, back_launches)


def orders(job):
    return ["NCHW", "NHWC"] if job.operators[0].type != "ReduceFrontSum" and job.shape[1] > 1 else ["NCHW"]


def row(name, job, order):
    ratios = [f"{ratio:.2f}" for count in measure(job, order) for ratio in count]
    cells = [f"`{name}`", " x ".join(map(str, job.shape)), order if len(orders(job)) > 1 else "", *ratios]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="count only the jobs that start with one of these"
    )
    names = tuple(parser.parse_args().names or [""])
    os.environ["RECAFFE_GPU"] = "emulate"
    print(
        "| Job | Input | Order | Bytes | In sectors | Gradient's bytes | In sectors |\n|---|---|---|"
        + "--:|" * 4
    )
    for name, job in jobs().items():
        for order in orders(job) if name.startswith(names) else ():
            print(row(name, job, order), flush=True)


if __name__ == "__main__":
    main()
