"""What surrounds the kernels: starting up, stepping from one operator to the next, and memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np

from recaffe.operators import Spec
from recaffe.proto import NetDef, save_net
from recaffe.runtime import Workspace
from recaffe.runtime.graph.writing import fill_for, operator_def
from recaffe.runtime.inference import infer_shapes


def created(operators, **feeds):
    workspace = Workspace()
    for name, array in feeds.items():
        workspace.feed_blob(name, array)
    net = workspace.create_net(NetDef(op=operators))
    net.run()
    return net


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def start_up():
    job = models.squeezenet(1)
    with tempfile.TemporaryDirectory() as folder:
        save_net(NetDef(op=[fill_for(*weight) for weight in job.weights.items()]), Path(folder, "init.pb"))
        save_net(NetDef(op=job.operators), Path(folder, "predict.pb"))
        np.save(Path(folder, "x.npy"), job.inputs()[0])
        command = [
            Path(sys.executable).with_name("recaffe"),
            "run",
            "init.pb",
            "predict.pb",
            "--input",
            "x.npy",
        ]
        settings = dict(
            cwd=folder, env={**os.environ, "RECAFFE_CACHE_DIR": folder}, capture_output=True, check=True
        )
        first, *later = (seconds(lambda: subprocess.run(command, **settings)) for _ in range(4))
    print(f"SqueezeNet's first answer takes {min(later):.1f} s, or {first:.1f} s with nothing cached")


def tiny_operators():
    kinds = ("Relu", "Sigmoid", "Negative", "Tanh")
    net = created([operator_def(kinds[k % 4], f"b{k}", f"b{k + 1}") for k in range(200)], b0=np.ones(4, "f4"))
    each = np.median([seconds(net.run) for _ in range(999)]) / 200
    print(f"A chain of 200 tiny operators takes {1e6 * each:.2f} microseconds for each")


def most_bytes_alive(job):
    """With the operators run one at a time, and each blob dropped after its last use."""
    known = {name: Spec.of(array) for name, array in job.weights.items()} | {"x": Spec(job.shape)}
    specs, alive, most = infer_shapes([NetDef(op=job.operators)], known), set(), 0
    for op in reversed(job.operators):
        alive |= {*op.input, *op.output} - job.weights.keys()
        most = max(most, sum(specs[name].nbytes for name in alive))
        alive -= set(op.output)
    return most


def batches():
    jobs = [models.resnet50(batch) for batch in (1, 10)]
    nets = [created(job.operators, x=job.inputs()[0], **job.weights) for job in jobs]
    rounds = [[np.median([seconds(net.run) for _ in range(5)]) for net in nets] for _ in range(5)]
    one, ten = np.min(rounds, 0)
    print(f"ResNet-50 at batch 10 takes {ten / one:.1f} times as long as at batch 1")
    for job, net in zip(jobs, nets):
        arena, alive = net._context.arena.memory.size / 1e6, most_bytes_alive(job) / 1e6
        print(f"At batch {job.shape[0]} the arena has {arena:.1f} MB, and the live blobs {alive:.1f} MB")


if __name__ == "__main__":
    start_up()
    tiny_operators()
    batches()
