"""Collectives between the processes of an MPI job. The engine that a net names makes no difference."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from recaffe.operators import Array, Operator, Spec, operator, require
from recaffe.operators.checks import require_one_shape
from recaffe.proto import BlobProto
from recaffe.proto.files import parse_binary
from recaffe.runtime.graph.host import HostCall, Resource, SharedOperator
from recaffe.runtime.graph.tensor import Tensor, holding, placed
from recaffe.runtime.graph.waiting import poll
from recaffe.runtime.host_ops.serialization import assemble, blob_protos
from recaffe.runtime.host_ops.world import World, finish, join, signature_of


class Collective(SharedOperator):
    """A failure is always an error, so `status_blob` is never written."""

    status_blob: str = ""
    gpu_direct: bool = False

    def require_rank(self, world: World, rank: int) -> None:
        require(0 <= rank < world.size, f"there is no rank {rank} in a world of {world.size}")

    def to_all(self, call: HostCall, x: Array) -> dict[str, Tensor]:
        """Each output stays on the device of the input in its place."""
        devices = [tensor.gpu for tensor in call.inputs[1:]]
        tensors = {gpu: placed(x, gpu) for gpu in devices}
        return {name: tensors[gpu] for name, gpu in zip(call.origin.outputs, devices)}


def _summed(world: World, kind: str, arrays: Sequence[Array]) -> Array:
    require_one_shape(*map(Spec.of, arrays))
    signature = signature_of(kind, arrays[:1])
    require(
        all(x.dtype == arrays[0].dtype != bool for x in arrays), "the inputs should be numbers of one type"
    )
    own = np.array(functools.reduce(np.add, arrays))
    return world.run(signature, lambda: world.sum(own))


@operator("store? -> world", aliases=["MPICreateCommonWorld"])
class CreateCommonWorld(Collective):
    """The `size` processes that mpiexec started, of which this is number `rank`. It needs no store.

    A collective fails after waiting `timeout_ms` for the other ranks, if that is not 0.
    """

    size: int = 0
    rank: int = -1
    timeout_ms: int = 0
    # These set up Gloo's transport. MPI's is chosen on mpiexec's command line.
    mpi_rendezvous: bool = False
    sync: bool = False
    transport: str = ""
    interface: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(join(self.size, self.rank, self.timeout_ms / 1000))


@operator("world -> copy")
class CloneCommonWorld(Collective):
    """The same ranks, for collectives on another thread."""

    sync: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world = call.held(World)
        return call.results(world.copy(world.timeout))


@operator("world -> same")
class DestroyCommonWorld(Collective):
    """Give up a world. Its blob can no longer be used."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(World)
        return call.results(holding(b"a common world that has been destroyed"))


@operator("world -> unused?*")
class Barrier(Collective):
    """Wait for all ranks."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(World).run("Barrier", lambda: None)
        return call.results(*(np.zeros(0, bool) for _ in call.origin.outputs))


@operator("world x* -> y*", aliases=["MPIBroadcast"])
class Broadcast(Collective):
    """Give every output the first x of the rank `root`. Shapes must agree."""

    root: int = 0

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world, x = call.held(World), call.inputs[1].array
        self.require_rank(world, self.root)
        signature = signature_of(f"Broadcast from {self.root}", [x])
        return self.to_all(call, world.run(signature, lambda: world.broadcast(x, self.root)))


@operator("world x* -> y*", aliases=["MPIAllreduce"])
class Allreduce(Collective):
    """Give every output the sum of all inputs of all ranks."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return self.to_all(call, _summed(call.held(World), "Allreduce", call.arrays[1:]))


@operator("world x -> y", aliases=["MPIReduce"])
class Reduce(Allreduce):
    """The sum over ranks, for the rank `root`. The others get it too."""

    root: int = 0


@operator("world inputs* -> y*")
class ReduceScatter(Collective):
    """Allreduce, with this rank's piece moved to the front. The last input has the size of each rank's."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world, (*arrays, counts) = call.held(World), call.arrays[1:]
        fits = arrays and counts.dtype.kind in "iu" and counts.shape == (world.size,) and counts.min() >= 0
        require(
            fits and counts.sum() == arrays[0].size, "the last input should divide the values among the ranks"
        )
        total = _summed(world, "ReduceScatter", arrays)
        return self.to_all(call, np.roll(total, -int(counts[: world.rank].sum())))


@operator("world x* -> y", aliases=["MPIAllgather"])
class Allgather(Collective):
    """All inputs of all ranks, in order, joined along the first axis. Its size may differ among them."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world, x = call.held(World), np.concatenate(list(map(np.atleast_1d, call.arrays[1:])))
        return call.results(world.run(signature_of("Allgather", [x], 1), lambda: world.gather(x)))


@operator("world x dst:int? tag:int? ->", aliases=["MPISendTensor"])
class SendTensor(Collective):
    """Send x to the rank `dst`. Inputs take the place of the arguments."""

    dst: int = -1
    tag: int = 0
    raw_buffer: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world, (rank, tag) = call.held(World), _address(call, self.dst, self.tag)
        self.require_rank(world, rank)
        require(rank != world.rank, "a rank cannot send to itself")
        (message,) = blob_protos("", call.inputs[1])
        request = world.comm.Isend(message.SerializeToString(), rank, tag)
        require(poll(request.Test, world.timeout), f"rank {rank} did not receive it in time")
        return {}


@operator("world unused? src:int? tag:int? -> y source used_tag", aliases=["MPIReceiveTensor"])
class ReceiveTensor(Collective):
    """Receive a tensor from the rank `src` with `tag`. For either, -1 means any."""

    src: int = -1
    tag: int = -1
    raw_buffer: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        world, (rank, tag) = call.held(World), _address(call, self.src, self.tag)
        require(world.size > 1 and rank < world.size, "there is no such rank to receive from")
        data, rank, tag = world.receive(rank, tag)
        return call.results(
            assemble([parse_binary(BlobProto, data, "the message")]), np.int32(rank), np.int32(tag)
        )


def _address(call: HostCall, *defaults: int) -> list[int]:
    given = [int(x.item()) for x in call.arrays[2:]]
    return [*given, *defaults[len(given) :]]


class Ticket(Resource):
    description = "a ticket from StartAllreduce"

    def __init__(self, total: "Future[Array]") -> None:
        self.total = total


# These two run within a segment, so that the backward pass around them is compiled as one.
@operator("world:any x:float* -> ticket")
class StartAllreduce(Operator):
    """Begin to sum each x over all ranks, as one message, while the net goes on."""

    has_effects = True

    def infer(self, world: Spec, *xs: Spec) -> Spec:
        return Spec((), np.dtype(object))

    def reference(self, world: Array, *xs: Array) -> Array:
        held = world.flat[0] if world.size else None
        require(isinstance(held, World), "its first input should be a common world")
        assert held is not None
        flat = np.concatenate([x.ravel() for x in xs])
        return holding(Ticket(held.start(signature_of("Allreduce", xs), lambda: held.sum(flat))))


@operator("ticket:any x:float* -> sums*")
class FinishAllreduce(Operator):
    """Wait for StartAllreduce, and give its sums in the shapes of the same inputs."""

    has_effects = True

    def infer(self, ticket: Spec, *xs: Spec) -> tuple[Spec, ...]:
        return tuple(x.like() for x in xs)

    def reference(self, ticket: Array, *xs: Array) -> tuple[Array, ...]:
        require(
            ticket.size and isinstance(ticket.flat[0], Ticket), "its first input should be StartAllreduce's"
        )
        return tuple(np.split(finish(ticket.flat[0].total), np.cumsum([x.size for x in xs[:-1]], dtype=int)))
