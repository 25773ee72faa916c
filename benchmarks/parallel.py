"""Time what data parallelism and input queues cost ResNet-20, on two cores.

    python benchmarks/parallel.py

Each pair of contestants takes turns in the same processes. A figure is the median over the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import training
from processes import run_apart
from training import BATCH, MOMENTUM, RATE

from caffe2.python import brew, data_parallel_model, data_workers, model_helper, optimizer, workspace

LINK_BYTES_PER_SECOND, LINK_SECONDS = 10e9 / 8, 50e-6
IMAGES = np.random.RandomState(0).standard_normal((BATCH, 3, 32, 32)).astype("f4")
LABELS = np.arange(BATCH, dtype="i4") % 10


class Trainer(training.Caffe2):
    """A step takes a batch of 64 in each process, divided among its replicas."""

    def __init__(self, name, replicas=1, shard=0, shards=1, queued=False):
        self.brew, self.model, self.name, self.queued = brew, model_helper.ModelHelper(name), name, queued
        workspace.SwitchWorkspace(name, True)
        data_parallel_model.Parallelize_CPU(
            self.model,
            self.add_input,
            self.add_loss,
            optimizer_builder_fun=lambda model: optimizer.build_sgd(model, RATE, momentum=MOMENTUM),
            devices=range(replicas),
            rendezvous={"num_shards": shards, "shard_id": shard},
        )
        data_parallel_model.RunInitNet(self.model)
        data_workers.global_coordinator.start()
        self.feeds = {
            f"cpu_{replica}/{blob}": part
            for blob, batch in (("x", IMAGES), ("labels", LABELS))
            for replica, part in enumerate(np.split(batch, replicas))
        }
        self.seconds(5)

    def add_input(self, model):
        if self.queued:
            data_workers.init_data_input_workers(
                model, ["x", "labels"], lambda *_: [IMAGES, LABELS], BATCH, max_buffered_batches=4
            )

    def add_loss(self, model, scale):
        scores = training.resnet(self, "x")
        return model.SoftmaxWithLoss([scores, "labels"], ["probabilities", "loss"], scale=scale)[1:]

    def seconds(self, steps):
        """For one step."""
        workspace.SwitchWorkspace(self.name)
        began = time.perf_counter()
        for _ in range(steps):
            for blob, part in () if self.queued else self.feeds.items():
                workspace.FeedBlob(blob, part)
            data_parallel_model.RunNet(self.model, 1)
        return (time.perf_counter() - began) / steps


def one_process(rounds, steps):
    trainers = [Trainer("memory"), Trainer("queue", queued=True), Trainer("replicas", replicas=2)]
    times = np.median([[each.seconds(steps) for each in trainers] for _ in range(rounds)], 0)
    nbytes = sum(workspace.FetchBlob(param).nbytes for param in trainers[-1].model.GetParams("cpu_0"))
    print(json.dumps([*times, nbytes]))


def one_rank(rounds, steps):
    from mpi4py import MPI

    world, rates = MPI.COMM_WORLD, []
    trainers = [Trainer("apart"), Trainer("together", shard=world.rank, shards=world.size)]
    for trainer in trainers * rounds:
        world.Barrier()
        rates.append(world.allreduce(BATCH / trainer.seconds(steps)))
    if not world.rank:
        print(json.dumps(np.median(np.reshape(rates, (-1, 2)), 0).tolist()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("rounds", 15), ("steps", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = [str(options.rounds), str(options.steps)]
    memory, queue, replicas, nbytes = json.loads(
        run_apart(sys.executable, __file__, ["--process", *sizes], 2)
    )
    launch = [Path(sys.executable).with_name("mpiexec"), "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    env = {**os.environ, "RECAFFE_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [*launch, sys.executable, __file__, "--rank", *sizes], env=env, text=True
    )
    apart, together = json.loads(printed.splitlines()[-1])

    print("| | images a second | beside | images a second | ratio |\n|---|--:|---|--:|--:|")
    for name, rate, peer, peers_rate in (
        ("two ranks of one thread", together, "two processes that share nothing", apart),
        ("fed through a queue", BATCH / queue, "fed from memory", BATCH / memory),
        ("two replicas of half the batch", BATCH / replicas, "one replica", BATCH / memory),
    ):
        print(f"| {name} | {rate:.0f} | {peer} | {peers_rate:.0f} | {rate / peers_rate:.2f} |")
    step = 2 * BATCH / together
    print(f"\nA rank's step takes {1e3 * step:.0f} ms, and its gradients are {nbytes / 1e6:.2f} MB.")
    for ranks in (8, 64, 256):
        ring = 2 * (ranks - 1) * (nbytes / ranks / LINK_BYTES_PER_SECOND + LINK_SECONDS)
        print(
            f"Estimate for {ranks} ranks on 10 Gbit, with no overlap: {step / (step + ring):.0%} of linear."
        )


if __name__ == "__main__":
    roles = {"--process": one_process, "--rank": one_rank}
    roles[sys.argv[1]](*map(int, sys.argv[2:])) if sys.argv[1:2] and sys.argv[1] in roles else main()
