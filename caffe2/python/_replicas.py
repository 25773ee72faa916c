"""The replicas of a data-parallel model, and the operators that keep them in step."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from caffe2.python import core, scope
from caffe2.python.core import BlobReference, CreateOperator, GradientSlice
from recaffe.operators import OPERATORS
from recaffe.proto import OperatorDef, RecaffeError, make_argument
from recaffe.runtime.graph.host import HostOperator
from recaffe.runtime.inference import infer_shapes

# Gradients go in about this many buckets. A large one would start late. Sending one beside the backward
# pass costs that some milliseconds, which a small one would not repay.
_BUCKETS, _LEAST_BYTES, _MOST_BYTES = 4, 2**22, 2**25

Group = dict[int, BlobReference]  # one blob of each replica, by device; the first is the master's


class Replicas:
    """One for each of `devices`, in each shard of the `rendezvous`."""

    def __init__(
        self,
        devices: Sequence[int],
        device_type: int,
        prefix: str,
        rendezvous: Mapping[str, Any] | None,
        timeout: float | None,
    ) -> None:
        assert devices and len(set(devices)) == len(devices), f"needs devices, with none twice; got {devices}"
        self.devices, self.device_type, self.prefix = list(devices), device_type, prefix
        self.shards = int(rendezvous["num_shards"]) if rendezvous else 1
        self._shard = int(rendezvous["shard_id"]) if rendezvous else 0
        self.count, self._timeout = len(devices) * self.shards, timeout or 0
        self.world: BlobReference | None = None

    def option(self, device: int) -> Any:
        return core.DeviceOption(self.device_type, device)

    @contextmanager
    def scope(self, device: int) -> Iterator[None]:
        with scope.DeviceScope(self.option(device)), scope.NameScope(f"{self.prefix}_{device}"):
            yield

    def blob(self, device: int, name: Any) -> BlobReference:
        return BlobReference(f"{self.prefix}_{device}/{name}")

    def split(self, blob: Any) -> tuple[int | None, str]:
        """A blob's device, if it is a replica's, and the rest of its name."""
        match = re.match(rf"{self.prefix}_(\d+)/(.*)", str(blob))
        return (int(match[1]), match[2]) if match and int(match[1]) in self.devices else (None, str(blob))

    def grouped(self, blobs: Iterable[Any]) -> dict[str, Group]:
        found = set(map(str, blobs := list(blobs)))
        names = dict.fromkeys(name for device, name in map(self.split, blobs) if device == self.devices[0])
        return {
            name: {device: blob for device in self.devices if (blob := self.blob(device, name)) in found}
            for name in names
        }

    def initialized(self, init_net: core.Net) -> dict[str, Group]:
        """The tensors that a net makes for the replicas: parameters, and what optimizers keep."""
        ops = (op for op in init_net.Proto().op if op.type not in ("CreateMutex", "CreateScope"))
        ops = (
            op
            for op in ops
            if op.type == "Load" or not issubclass(OPERATORS.get(op.type, object), HostOperator)
        )
        return self.grouped(name for op in ops for name in op.output)

    def join(self, net: core.Net) -> BlobReference | None:
        """Add the operator that connects the shards, if there are several."""
        if self.shards == 1:
            return None
        arguments = {"size": self.shards, "rank": self._shard, "timeout_ms": int(self._timeout * 1000)}
        return net.CreateCommonWorld([], BlobReference(f"{net}/common_world"), **arguments)  # type: ignore[no-any-return]

    def spread(self, net: core.Net, group: Group, world: Any = None) -> None:
        """Copy the master's blob to the others. With a world, the master is the first shard's."""
        (first, master), *others = group.items()
        if world:
            net.Broadcast([world, master], master, device_option=self.option(first))
        for device, blob in others:
            net.Copy(master, blob, device_option=self.option(device))

    def sum(self, net: core.Net, group: Group) -> BlobReference:
        """Sum over all replicas, into the master's blob."""
        first, master = next(iter(group.items()))
        if self.world:
            net.Allreduce([self.world, *group.values()], master, device_option=self.option(first))
        elif len(group) > 1:
            net.Sum(list(group.values()), master, device_option=self.option(first))
        return master

    def op(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any], **arguments: Any) -> OperatorDef:
        """An operator on the device of its first output."""
        device = self.split(outputs[0])[0]
        option = self.option(self.devices[0] if device is None else device)
        reads, writes = map(BlobReference, inputs), map(BlobReference, outputs)
        return CreateOperator(kind, reads, writes, device_option=option, **arguments)


def reduce_gradients(model: Any, replicas: Replicas, shared: bool) -> None:
    """Give every replica the sum of all replicas' gradients. With `shared`, only the master needs it."""
    dense: dict[BlobReference, tuple[Group, BlobReference]] = {}  # two parameters may have the same gradient
    for name, params in replicas.grouped(model.params).items():
        grads = {device: model.param_to_grad[x] for device, x in params.items() if x in model.param_to_grad}
        kinds = {isinstance(grad, GradientSlice) for grad in grads.values()}
        if grads and (len(grads) < len(params) or len(kinds) > 1):
            raise RecaffeError(
                f"the parameter {name!r} should have the same kind of gradient on every device"
            )
        if True in kinds:
            _gather_slices(model, replicas, params)
        elif grads:
            dense[next(iter(grads.values()))] = grads, next(iter(params.values()))
    if replicas.world:
        _sum_in_buckets(model, replicas, list(dense.values()))
    for grads, _ in dense.values():
        if not replicas.world:
            replicas.sum(model.net, grads)
        if not shared:
            replicas.spread(model.net, grads)


def _gather_slices(model: Any, replicas: Replicas, params: Group) -> None:
    """Under new names, as the indices are usually an input of the model."""
    master, parts = next(iter(params.values())), []
    with scope.DeviceScope(replicas.option(replicas.devices[0])):
        for part in GradientSlice._fields:
            blobs = [getattr(model.param_to_grad[param], part) for param in params.values()]
            joined = model.net.Concat(
                blobs, [master + f"_grad_{part}_all", master + f"_grad_{part}_split"], axis=0
            )[0]
            parts.append(model.net.Allgather([replicas.world, joined], joined) if replicas.world else joined)
    for param in params.values():
        model.param_to_grad[param] = model.grad_map[param] = GradientSlice(*parts)
        if info := model.get_param_info(param):
            info.grad = model.param_to_grad[param]


def _sum_in_buckets(model: Any, replicas: Replicas, dense: Sequence[tuple[Group, BlobReference]]) -> None:
    """Each bucket is sent as soon as its last gradient is there, and all are waited for at the end."""
    ops, specs = model.net.Proto().op, infer_shapes([model.param_init_net.Proto()], {})
    ends = {name: index + 1 for index, op in enumerate(ops) for name in op.output}
    ready = [(max(ends.get(str(x), 0) for x in grads.values()), grads, str(param)) for grads, param in dense]
    sizes = {param: specs[param].nbytes if param in specs else 0 for _, _, param in ready}
    enough = min(max(sum(sizes.values()) // _BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    starts, finishes, bucket, size = defaultdict[int, list[OperatorDef]](list), [], [], 0
    for number, (position, grads, param) in enumerate(sorted(ready, key=lambda each: each[0]), 1):
        master = next(iter(grads.values()))
        own = master + "_local" if len(grads) > 1 else master
        starts[position] += [replicas.op("Sum", list(grads.values()), [own])] * (len(grads) > 1)
        bucket.append((own, master))
        if (size := size + sizes[param]) >= enough or number == len(ready):
            (sent, sums), ticket = zip(*bucket), master + "_ticket"
            starts[position].append(replicas.op("StartAllreduce", [replicas.world, *sent], [ticket]))
            finishes.append(replicas.op("FinishAllreduce", [ticket, *sent], sums))
            bucket, size = [], 0
    for position in sorted(starts, reverse=True):
        for op in reversed(starts[position]):
            ops.insert(position, op)
    if not model.net.is_external_input(replicas.world):
        model.net.AddExternalInput(replicas.world)
    model.net.extend_ops(finishes)


def share_batch_statistics(net: core.Net, replicas: Replicas) -> None:
    """Have each SpatialBN measure all replicas' batches as one. They then take turns, layer by layer."""
    queues: dict[int, list[OperatorDef]] = {device: [] for device in replicas.devices}
    device, (ordered, _) = replicas.devices[0], next(_up_to_norms(net.Proto().op))
    for op in net.Proto().op[len(ordered) :]:
        owners = (replicas.split(name)[0] for name in (*op.output, *op.input))
        device = next((owner for owner in owners if owner is not None), device)
        queues[device].append(op)
    for turns in itertools.zip_longest(*map(_up_to_norms, queues.values()), fillvalue=([], None)):
        ordered += [op for before, _ in turns for op in before]
        if norms := [norm for _, norm in turns if norm]:
            if len({replicas.split(norm.output[0])[1] for norm in norms}) > 1 or len(norms) < len(turns):
                raise RecaffeError("combine_spatial_bn needs the same SpatialBN layers on every device")
            ordered += _as_one(norms, replicas)
    rewritten = type(net.Proto())(op=ordered)
    del net.Proto().op[:]
    net.extend_ops(rewritten.op)


def _up_to_norms(ops: Iterable[OperatorDef]) -> Iterator[tuple[list[OperatorDef], OperatorDef | None]]:
    before: list[OperatorDef] = []
    for op in ops:
        if op.type in ("SpatialBN", "SpatialBNGradient") and not any(
            a.name == "is_test" and a.i for a in op.arg
        ):
            yield before, op
            before = []
        else:
            before.append(op)
    yield before, None


def _as_one(norms: Sequence[OperatorDef], replicas: Replicas) -> Iterator[OperatorDef]:
    sums = [[f"{norm.output[0]}_{part}" for part in ("sums", "sums2")] for norm in norms]
    for norm, outputs in zip(norms, sums):
        kind, reads = (
            ("ChannelStats", [0]) if norm.type == "SpatialBN" else ("ChannelBackpropStats", [0, 3, 4, 2])
        )
        yield replicas.op(
            kind, [norm.input[k] for k in reads], outputs, arg=[a for a in norm.arg if a.name == "order"]
        )
    totals = [f"{name}_combined" for name in sums[0]]
    for total, parts in zip(totals, zip(*sums)):
        yield replicas.op("Sum", parts, [total])
    if replicas.world:
        yield replicas.op("StartAllreduce", [replicas.world, *totals], [f"{totals[0]}_ticket"])
        yield replicas.op("FinishAllreduce", [f"{totals[0]}_ticket", *totals], totals)
    for norm in norms:
        norm.input.extend(totals)
        norm.arg.append(make_argument("num_batches", replicas.count))
        yield norm


def share_parameters(model: Any, replicas: Replicas) -> None:
    """Have all replicas read the master's parameters, and drop their own."""
    groups = [list(group.values()) for group in replicas.grouped(model.params).values()]
    masters = {str(blob): str(master) for master, *others in groups for blob in others}
    for op in model.net.Proto().op:
        op.input[:] = [masters.get(name, name) for name in op.input]
    inputs, fills = model.net.Proto().external_input, model.param_init_net.Proto().op
    inputs[:] = [name for name in inputs if name not in masters]
    for index in reversed(range(len(fills))):
        if fills[index].output and fills[index].output[0] in masters:
            del fills[index]
    for params in (model.params, model.weights, model.biases):
        params[:] = [param for param in params if param not in masters]
    model.param_to_grad = {param: grad for param, grad in model.param_to_grad.items() if param not in masters}
