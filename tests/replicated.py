"""A small model for data-parallel tests, and as a script one rank of an MPI job."""

import os
import signal
import sys
from unittest import mock

import numpy as np

from caffe2.python import brew, core, data_parallel_model, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import Initializer

BATCH, STEPS = 12, 3


def batch(step):
    rng = np.random.RandomState(step)
    return {
        "data": rng.randn(BATCH, 3, 4, 4).astype("f4"),
        "word": rng.randint(5, size=BATCH),
        "label": rng.randint(4, size=BATCH).astype("i4"),
    }


def forward(model, loss_scale):
    x = brew.spatial_bn(
        model, brew.conv(model, "data", "conv", 3, 4, 3, no_bias=True), "bn", 4, is_test=False
    )
    x = brew.fc(
        model, brew.fc(model, model.Tanh(x, "tanh"), "wide", 16, 40), "wider", 40, 40
    )  # fills a bucket
    words = model.Gather([model.create_param("table", [5, 4], Initializer("XavierFill")), "word"], "words")
    x = model.Add([brew.fc(model, x, "fc", 40, 4), words], "logits")
    return [model.SoftmaxWithLoss([x, "label"], ["softmax", "loss"], scale=loss_scale)[1]]


@mock.patch("caffe2.python._replicas._LEAST_BYTES", 1024)  # so that there are several buckets
def build(devices, shard=0, shards=1, parallelize=data_parallel_model.Parallelize_CPU, **options):
    """Each shard would draw other weights."""
    model = model_helper.ModelHelper("replicated")
    rendezvous = dict(kv_handler=None, num_shards=shards, shard_id=shard, engine="GLOO", mpi_rendezvous=True)
    parallelize(
        model,
        lambda _: None,
        forward,
        optimizer_builder_fun=lambda model: optimizer.build_sgd(
            model, 0.1, momentum=0.9, sparse_dedup_aggregator="sum"
        ),
        devices=devices,
        rendezvous=rendezvous,
        combine_spatial_bn=True,
        **options,
    )
    model.param_init_net.Proto().device_option.random_seed = shard
    data_parallel_model.RunInitNet(model)
    return model


def train(model, shard=0, shards=1, steps=range(STEPS)):
    for step in steps:
        for name, array in batch(step).items():
            for device, part in zip(
                model._devices, np.split(np.split(array, shards)[shard], len(model._devices))
            ):
                workspace.FeedBlob(f"{model._device_prefix}_{device}/{name}", part)
        data_parallel_model.RunNet(model, 1)


def weights(model, device=0):
    params = model.GetAllParams(f"{model._device_prefix}_{device}")
    return {data_parallel_model.stripBlobName(param): workspace.FetchBlob(param) for param in params}


def collectives(rank, world):
    net, x = core.Net("collectives"), np.float32([1, 2, 3]) * 10**rank
    workspace.FeedBlob("x", x)
    workspace.FeedBlob("ragged", np.full((rank + 1, 2), rank))
    net.Allreduce([net.CloneCommonWorld(world), "x", "x"], "sum")
    net.Broadcast([world, "x"], "from_1", root=1)
    net.Allgather([world, "ragged"], "gathered")
    net.ReduceScatter([world, "x", net.Const(np.int32([1, 2]))], "scattered")
    net.ReceiveTensor([world], ["sent", "source", "tag"]) if rank else net.SendTensor(
        [world, "x"], [], dst=1, tag=5
    )
    workspace.RunNetOnce(net)
    names = ["sum", "from_1", "gathered", "scattered", *["sent", "tag"] * rank]
    return dict(zip(names, workspace.FetchBlobs(names)))


def main(folder, fault=""):
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{what}"]) for what in ("RANK", "SIZE"))
    model = build([0, 1], 0 if fault == "same shard" else rank, size)
    train(model, rank, size)
    np.savez(f"{folder}/weights_{rank}.npz", **weights(model))
    if not fault:
        np.savez(f"{folder}/collectives_{rank}.npz", **collectives(rank, model._replicas.world))
        workspace.FeedBlob("cpu_0/fc_b", np.full(4, rank + 7, "f4"))
        data_parallel_model.FinalizeAfterCheckpoint(model)
        np.save(f"{folder}/restored_{rank}.npy", workspace.FetchBlob("cpu_1/fc_b"))
        return
    params = sorted(data_parallel_model.GetCheckpointParams(model), key=str)
    save = core.CreateOperator(
        "Save", params, [], db=f"{folder}/checkpoint", db_type="minidb", absolute_path=True
    )
    for step in range(10**6):
        if rank == 0:
            workspace.RunOperatorOnce(save)
        elif step == 2:
            {
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "raises": lambda: 1 / 0,
                "exits": sys.exit,
            }[fault]()
        train(model, rank, size, [step])


if __name__ == "__main__":
    main(*sys.argv[1:])
