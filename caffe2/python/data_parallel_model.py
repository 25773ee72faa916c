"""Training replicas of one model on parts of a batch: on several devices, and in the processes of an MPI job.

Replica k has the name scope cpu_k or gpu_k. Arguments that tuned Caffe2's scheduler, memory or transport are
accepted and change nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core, model_helper, scope, workspace
from caffe2.python._references import as_list
from caffe2.python._replicas import Replicas, reduce_gradients, share_batch_statistics, share_parameters
from recaffe.operators.machine import usable_cpus

__all__ = [
    "AddBlobSync",
    "AddDistributedBlobSync",
    "ConvertNetForDevice",
    "CreateNet",
    "ExtractPredictorNet",
    "FinalizeAfterCheckpoint",
    "GetCheckpointParams",
    "GetLearningRateBlobNames",
    "OptimizeGradientMemory",
    "Parallelize",
    "Parallelize_BMUF",
    "Parallelize_CPU",
    "Parallelize_CPU_BMUF",
    "Parallelize_GPU",
    "Parallelize_GPU_BMUF",
    "Parallelize_iDeep",
    "RunInitNet",
    "RunNet",
    "RunWarmup",
    "Synchronize",
    "stripBlobName",
]

Builder = Callable[..., Any]
_PREFIXES: dict[int, str] = {caffe2_pb2.CPU: "cpu", caffe2_pb2.IDEEP: "ideep"}


def _replicate(
    model: Any,
    devices: Sequence[int] | None,
    device_type: int,
    rendezvous: Any,
    timeout: float | None,
    net_type: str,
) -> Replicas:
    if devices is None:
        devices = range(usable_cpus() if device_type in _PREFIXES else workspace.NumGpuDevices() or 1)
    replicas = Replicas(devices, device_type, _PREFIXES.get(device_type, "gpu"), rendezvous, timeout)
    model.net.Proto().type = net_type
    # Scripts read these, private though they are.
    model._devices, model._device_type, model._device_prefix = replicas.devices, device_type, replicas.prefix
    model._replicas, model._rendezvous, model._optimizer = replicas, rendezvous, None
    model._data_parallel_model_init_nets, model._data_parallel_model_nets = (
        [model.param_init_net],
        [model.net],
    )
    return replicas


def _on_each(model: Any, build: Builder, devices: Sequence[int] | None = None) -> dict[int, Any]:
    results = {}
    for device in devices or model._devices:
        with model._replicas.scope(device):
            results[device] = build(model)
    return results


def _add_forward(model: Any, input_builder_fun: Builder, forward_pass_builder_fun: Builder) -> None:
    spans = []

    def build(_: Any) -> Any:
        start = len(model.net.Proto().op)
        input_builder_fun(model)
        spans.append(range(start, len(model.net.Proto().op)))
        return forward_pass_builder_fun(model, 1.0 / model._replicas.count)

    model._losses_by_gpu = _on_each(model, build)
    # A reader between two replicas would split the net, and the first's activations would all be stored.
    ops = model.net.Proto().op
    for position, index in enumerate(itertools.chain(*spans[1:]), spans[0].stop):
        ops.insert(position, ops.pop(index))
    model.Validate()
    model._device_grouped_blobs = model._replicas.grouped(model.GetAllParams(""))


def _add_backward(model: Any) -> None:
    seeds = {}
    for device, losses in model._losses_by_gpu.items():
        assert losses, "to be trained, the forward pass must give a list of losses"
        with scope.DeviceScope(model._replicas.option(device)):
            for loss in map(core.BlobReference, as_list(losses)):
                seeds[loss] = model.net.ConstantFill(loss, loss + "_grad", value=1.0)
    model.AddGradientOperators(seeds)


def _start_alike(model: Any, shared: bool = False) -> None:
    """Replicas that share their parameters keep whatever else they start with."""
    for group in model._replicas.initialized(model.param_init_net).values():
        blobs = dict(list(group.items())[:1]) if shared else group
        model._replicas.spread(model.param_init_net, blobs, model._replicas.world)


def Parallelize(
    model_helper_obj: Any,
    input_builder_fun: Builder,
    forward_pass_builder_fun: Builder,
    param_update_builder_fun: Builder | None = None,
    optimizer_builder_fun: Builder | None = None,
    post_sync_builder_fun: Builder | None = None,
    pre_grad_net_transformer_fun: Builder | None = None,
    net_transformer_fun: Builder | None = None,
    devices: Sequence[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Any = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float | None = 300,
) -> None:
    """Build a replica on each device, sum their gradients, and update them all alike.

    `input_builder_fun(model)` and `forward_pass_builder_fun(model, loss_scale)`, which gives the losses, are
    called for each replica. So is `param_update_builder_fun(model)`, whereas `optimizer_builder_fun(model)`
    is called once. With neither it is a test net. `rendezvous` has `num_shards` and `shard_id`; a shard waits
    `barrier_net_timeout_sec` for the others.
    """
    model, trains = model_helper_obj, param_update_builder_fun or optimizer_builder_fun
    assert not (param_update_builder_fun and optimizer_builder_fun), (
        "give one function for the updates, not both"
    )
    kind = caffe2_pb2.CPU if cpu_device else caffe2_pb2.IDEEP if ideep else workspace.GpuDeviceType
    replicas = _replicate(model, devices, kind, rendezvous, barrier_net_timeout_sec, net_type)
    _add_forward(model, input_builder_fun, forward_pass_builder_fun)
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    if trains:
        _add_backward(model)
    if net_transformer_fun:
        net_transformer_fun(model, len(replicas.devices), replicas.prefix, kind)
    if not trains:
        if shared_model:
            share_parameters(model, replicas)
        return
    replicas.world = replicas.join(model.param_init_net)
    if combine_spatial_bn and replicas.count > 1:
        share_batch_statistics(model.net, replicas)
    reduce_gradients(model, replicas, shared_model)
    for group in replicas.grouped(model.GetComputedParams("")).values() if broadcast_computed_params else ():
        replicas.spread(model.net, group)
    if shared_model:
        share_parameters(model, replicas)
    if param_update_builder_fun:
        _on_each(model, param_update_builder_fun, replicas.devices[:1] if shared_model else None)
    elif optimizer_builder_fun:
        model._optimizer = optimizer_builder_fun(model)
    _start_alike(model, shared_model)
    if post_sync_builder_fun:
        _on_each(model, post_sync_builder_fun)


def Parallelize_BMUF(
    model_helper_obj: Any,
    input_builder_fun: Builder,
    forward_pass_builder_fun: Builder,
    param_update_builder_fun: Builder,
    block_learning_rate: float = 1.0,
    block_momentum: float | None = None,
    devices: Sequence[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    master_device: int | None = None,
    use_nccl: bool = False,
    nesterov: bool = False,
    optimize_gradient_memory: bool = False,
    reset_momentum_sgd: bool = False,
    warmup_iterations: int | None = None,
    max_concurrent_distributed_ops: int = 4,
    add_blobs_to_sync: Sequence[Any] | None = None,
    num_threads_per_device: int = 4,
    cpu_device: bool = False,
    barrier_net_timeout_sec: float | None = 300,
) -> None:
    """Blockwise model-update filtering (Chen and Huo, 2016): replicas train apart for each call of `RunNet`.

    Their average change is then applied to all of them, with momentum.
    """
    model, kind = model_helper_obj, caffe2_pb2.CPU if cpu_device else workspace.GpuDeviceType
    replicas = _replicate(model, devices, kind, rendezvous, barrier_net_timeout_sec, net_type)
    replicas.devices.sort(key=lambda device: device != master_device)
    _add_forward(model, input_builder_fun, forward_pass_builder_fun)
    _add_backward(model)
    _on_each(model, param_update_builder_fun)
    replicas.world = replicas.join(model.param_init_net)
    _start_alike(model)
    start, update, warm = (
        core.Net(name) for name in ("global_model_init", "global_model", "warmup_broadcast")
    )
    momentum = 1 - 1 / replicas.count if block_momentum is None else block_momentum
    for group in replicas.grouped(model.params).values():
        with scope.DeviceScope(replicas.option(replicas.devices[0])):
            param = replicas.sum(update, group)
            _filter_block(start, update, param, 1 / replicas.count, block_learning_rate, momentum, nesterov)
            replicas.spread(warm, group, replicas.world)
            warm.Copy(param, param + "_g")
        replicas.spread(update, group)
    AddBlobSync(model, add_blobs_to_sync or (), update)
    for op in model.net.Proto().op if reset_momentum_sgd else ():
        if op.type == "MomentumSGDUpdate":
            moment = core.BlobReference(op.input[1])
            update.ConstantFill(moment, moment, value=0.0, device_option=op.device_option)
    model._global_model_init_net, model._global_model_param_updates_net = start, update
    model._warmup_broadcast, model._warmup_iterations = warm, warmup_iterations
    model._data_parallel_model_init_nets.append(start)
    model._data_parallel_model_nets.append((update, 1))


def _filter_block(
    start: core.Net, net: core.Net, total: Any, share: float, rate: float, momentum: float, nesterov: bool
) -> None:
    """`total` is the sum of a parameter over the replicas, and becomes its next value."""
    agreed, velocity = start.Copy(total, total + "_g"), start.ConstantFill(total, total + "_v", value=0.0)
    change = net.Scale(net.Sub([net.Scale(total, scale=share), agreed]), scale=float(rate))
    faster = net.Add([net.Scale(velocity, scale=float(momentum)), change])
    net.Add([agreed, faster], agreed)
    if nesterov:
        net.Sub([agreed, net.Scale(net.Sub([faster, velocity]), scale=float(momentum))], agreed)
    net.Copy(faster, velocity)
    net.Copy(agreed, total)


Parallelize_CPU = functools.partial(Parallelize, cpu_device=True)
Parallelize_GPU = functools.partial(Parallelize, cpu_device=False)
Parallelize_iDeep = functools.partial(Parallelize, ideep=True)
Parallelize_CPU_BMUF = functools.partial(Parallelize_BMUF, cpu_device=True)
Parallelize_GPU_BMUF = functools.partial(Parallelize_BMUF, cpu_device=False)


def _nets(model: Any) -> list[tuple[core.Net, int | None]]:
    return [each if isinstance(each, tuple) else (each, None) for each in model._data_parallel_model_nets]


def CreateNet(model: Any, overwrite: bool = False) -> None:
    for net, _ in _nets(model):
        workspace.CreateNet(net, overwrite)


def RunInitNet(model: Any) -> None:
    """Initialize the model, and create its nets."""
    for net in model._data_parallel_model_init_nets:
        workspace.RunNetOnce(net)
    CreateNet(model)


def RunNet(model: Any, num_iterations: int) -> None:
    for net, times in _nets(model):
        workspace.RunNet(net, times or num_iterations)


def RunWarmup(model: Any) -> None:
    """For BMUF: train for `warmup_iterations`, and start all replicas from the master's result."""
    assert model._warmup_iterations is not None, "the model was built without warmup_iterations"
    workspace.RunNet(model.net, model._warmup_iterations)
    workspace.RunNetOnce(model._warmup_broadcast)


def _world(model: Any) -> Any:
    """That of the init net. If that has not run, or it is a test net, the shards are connected now."""
    replicas = model._replicas
    if replicas.shards > 1 and not (replicas.world and workspace.HasBlob(replicas.world)):
        net = core.Net("connect")
        joined = replicas.join(net)
        replicas.world = net.Copy(joined, replicas.world) if replicas.world else joined
        workspace.RunNetOnce(net)
    return replicas.world


def Synchronize(model: Any, timeout_sec: float = 300) -> None:
    """Wait for all shards, for as long as the model's `barrier_net_timeout_sec` allows."""
    if world := _world(model):
        workspace.RunOperatorOnce(core.CreateOperator("Barrier", world, []))


def _counters(model: Any) -> list[core.BlobReference]:
    names = (op.output[0] for op in model.net.Proto().op if op.type in ("Iter", "AtomicIter"))
    return [core.BlobReference(name) for name in names if model._replicas.split(name)[0] is None]


def GetCheckpointParams(model: Any) -> set[core.BlobReference]:
    """The blobs to save: the first replica's parameters and optimizer state, and the iteration count."""
    groups = model._device_grouped_blobs | model._replicas.initialized(model.param_init_net)
    return {*(next(iter(group.values())) for group in groups.values()), *_counters(model)}


def FinalizeAfterCheckpoint(model: Any, blobs: Iterable[Any] | None = None, cpu_mode: bool = False) -> None:
    """Copy what the first replica of the first shard has loaded to all others. Every shard must call this."""
    replicas, net, world = model._replicas, core.Net("checkpoint_sync_net"), _world(model)
    for blob in sorted(map(str, GetCheckpointParams(model) if blobs is None else blobs)):
        device, name = replicas.split(blob)
        if device is not None:
            replicas.spread(net, {each: replicas.blob(each, name) for each in replicas.devices}, world)
        elif world:
            net.Broadcast([world, core.BlobReference(blob)], core.BlobReference(blob))
    workspace.RunNetOnce(net)


def GetLearningRateBlobNames(model: Any) -> list[str]:
    return list(dict.fromkeys(op.output[0] for op in model.net.Proto().op if op.type == "LearningRate"))


def AddBlobSync(model: Any, blobs: Iterable[Any], net: core.Net | None = None) -> None:
    """Copy the first replica's blobs, named without its scope, to the others of this shard at each run."""
    replicas = model._replicas
    for name in blobs:
        assert replicas.split(name)[0] is None, f"name the blob {str(name)!r} without its replica's scope"
        replicas.spread(
            net or model.net, {device: replicas.blob(device, name) for device in replicas.devices}
        )


def AddDistributedBlobSync(model: Any, blobs: Sequence[Any]) -> None:
    """Replace each of the blobs, at each run, with the sum of them all over all shards."""
    replicas = model._replicas
    replicas.world = replicas.world or replicas.join(model.param_init_net)
    if replicas.world:
        model.net.Allreduce([replicas.world, *blobs], blobs)


def OptimizeGradientMemory(
    model: Any, input_shapes: Any, excluded_blobs: Any, recycle_activations: Any
) -> None:
    """Leaves the net as it is, because every net's memory is planned when it is compiled."""


def stripBlobName(param: Any) -> str:
    """A blob's name without its replica's scope."""
    if isinstance(param, core.GradientSlice):
        return ":".join(map(stripBlobName, param))
    return str(param).split("/", 1)[-1]


def ExtractPredictorNet(
    model: Any, inputs: Sequence[Any], outputs: Sequence[Any], device: Any
) -> tuple[core.Net, list[str]]:
    """The first replica's net and the names of its parameters. Its inputs and outputs lose their scope."""
    ends = {model._replicas.blob(model._devices[0], name): name for name in (*inputs, *outputs)}
    reads, writes = ([blob for blob, name in ends.items() if name in side] for side in (inputs, outputs))
    return model_helper.ExtractPredictorNet(model.net.Proto(), reads, writes, device, ends)


def ConvertNetForDevice(net: core.Net, device: Any = None) -> core.Net:
    """A copy of a net as the replica on a device, by default that of the current scope."""
    device = device or scope.CurrentDeviceScope()
    assert device is not None, "needs a device, or a device scope"
    prefix = f"{_PREFIXES.get(device.device_type, 'gpu')}_{device.device_id}/"
    copy = net.Clone(net.Name(), {name: prefix + name for name in net.UsedBlobNames()})
    for op in copy.Proto().op:
        assert not any(arg.HasField("n") for arg in op.arg), f"cannot convert the sub-nets of {op.type}"
        op.device_option.CopyFrom(device)
    return copy
