"""The processes of one job, which MPI starts and connects."""

import atexit
import contextlib
import functools
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from recaffe.operators import Array, require
from recaffe.operators.spec import FLOAT16, FLOAT32, INT64
from recaffe.proto import OperatorError, RecaffeError
from recaffe.proto.errors import optional_module
from recaffe.runtime.graph.host import Resource
from recaffe.runtime.graph.waiting import poll, wait

T = TypeVar("T")

_EXITED = -1  # in place of a collective's signature
_LONGEST_SLEEP = 0.0002  # the last rank to arrive may have to wait this long for the others to wake
_worlds: list["World"] = []


class World(Resource):
    """Its collectives run in order on a thread of its own. One of a single rank has no communicator."""

    description = "a common world"

    def __init__(self, comm: Any, timeout: float = 0) -> None:
        self.comm, self.timeout, self.is_broken = comm, timeout, False
        self.rank, self.size = int(comm.rank) if comm else 0, int(comm.size) if comm else 1
        self._thread = ThreadPoolExecutor(1, "collectives")
        _worlds.extend([self] if comm else [])

    def start(self, signature: object, work: Callable[[], T]) -> "Future[T]":
        """Do `work` once all ranks have come to a collective with the same signature."""

        def run() -> T:
            if self.comm:
                self._meet(str(signature))
            return work()

        return self._thread.submit(run)

    def run(self, signature: object, work: Callable[[], T]) -> T:
        return finish(self.start(signature, work))

    def announce(self, code: int) -> tuple[Any, Array, Array]:
        """The request, the codes of all ranks once that is done, and a buffer to keep until then."""
        own, codes = np.array([code], INT64), np.empty(self.size, INT64)
        return self.comm.Iallgather(own, codes), codes, own

    def _meet(self, signature: str) -> None:
        """MPI's own waiting would keep a core busy, never time out, and not notice a mismatch."""
        require(not self.is_broken, "an earlier collective of this world has failed")
        self.is_broken = True
        request, codes, own = self._meeting = self.announce(zlib.crc32(signature.encode()))
        if not poll(request.Test, self.timeout, _LONGEST_SLEEP):
            raise OperatorError(f"rank {self.rank} waited {self.timeout:g} seconds for the others")
        for other in np.flatnonzero(codes != own):
            fault = (
                "has exited" if codes[other] == _EXITED else "is at another collective, or has other shapes"
            )
            raise OperatorError(f"rank {other} {fault}, while rank {self.rank} is at {signature:.200}")
        self.is_broken = False

    def copy(self, timeout: float, rank: int = -1) -> "World":
        """The same processes, for collectives that need not keep in order with this one's."""
        rank = self.rank if rank < 0 else rank

        def split() -> Any:
            ranks = self.gather(np.array([rank], INT64)).tolist()
            require(
                sorted(ranks) == list(range(self.size)),
                f"the processes claim the shards {ranks}; give each its own, as in: "
                f"mpiexec -n {self.size} sh -c 'python train.py --shard_id $OMPI_COMM_WORLD_RANK'",
            )
            return self.comm and self.comm.Split(0, rank)

        return World(self.run("CreateCommonWorld", split), timeout)

    def receive(self, rank: int, tag: int) -> tuple[bytes, int, int]:
        """A message, its sender and its tag. A negative rank or tag matches any."""
        mpi, found = _mpi(), list[Any]([None])
        status, wanted = mpi.Status(), (mpi.ANY_SOURCE if rank < 0 else rank, mpi.ANY_TAG if tag < 0 else tag)

        def probe() -> Any:
            found[0] = self.comm.Improbe(*wanted, status)
            return found[0]

        require(poll(probe, self.timeout, _LONGEST_SLEEP), f"nothing came in {self.timeout:g} seconds")
        data = bytearray(status.Get_count())
        found[0].Recv(data)
        return bytes(data), status.source, status.tag

    # The rest are work for `start`.

    def sum(self, x: Array) -> Array:
        """It may overwrite x."""
        total = x.astype(FLOAT32) if x.dtype == FLOAT16 else x
        if self.comm and x.size:
            self.comm.Allreduce(_mpi().IN_PLACE, total.reshape(-1))
        return total.astype(x.dtype, copy=False)

    def broadcast(self, x: Array, root: int) -> Array:
        copy = x.copy()
        if self.comm:
            self.comm.Bcast(_bytes(copy), root)
        return copy

    def gather(self, x: Array) -> Array:
        """Joined along the first axis, whose size may differ between ranks."""
        if not self.comm:
            return x
        rows = np.empty(self.size, INT64)
        self.comm.Allgather(np.array([len(x)], INT64), rows)
        joined = np.empty((rows.sum(), *x.shape[1:]), x.dtype)
        self.comm.Allgatherv(_bytes(x), [_bytes(joined), (rows * joined[:1].nbytes).tolist()])
        return joined


def _bytes(x: Array) -> Array:
    return x.reshape(-1).view(np.uint8)


def finish(future: "Future[T]") -> T:
    done = threading.Condition()

    def notify(_: object) -> None:
        with done:
            done.notify()

    future.add_done_callback(notify)
    with done:
        wait(done, future.done)
    return future.result()


def signature_of(kind: str, arrays: Sequence[Array], first_axis: int = 0) -> str:
    for x in arrays:
        require(x.dtype.kind in "fiub", f"only numbers can go between ranks, got {x.dtype}")
    return f"{kind} of {[f'{x.dtype.char}{x.shape[first_axis:]}' for x in arrays]}"


def join(size: int, rank: int, timeout: float) -> World:
    """A new world of all the processes, which must be `size` unless that is 0."""
    require(size != 1 or rank <= 0, f"there is no rank {rank} in a world of one")
    if size == 1:
        return World(None)
    command = f"start it with: mpiexec -n {size or 2} python {sys.argv[0] or 'train.py'}"
    try:
        everyone = _everyone()
    except RecaffeError as error:
        raise OperatorError(f"{error}; then {command}") from None
    require(
        size in (0, everyone.size), f"it asks for {size} shards, and the job has {everyone.size}; {command}"
    )
    return everyone.copy(timeout, rank)


def _mpi() -> Any:
    return optional_module("mpi4py.MPI", "mpi")


@functools.cache
def _everyone() -> World:
    everyone, report = World(_mpi().COMM_WORLD.Dup()), sys.excepthook

    def abort(*error: Any) -> None:
        report(*error)
        _abort()

    if everyone.size > 1:
        sys.excepthook = abort
        atexit.register(_leave)
    return everyone


def _leave() -> None:
    """Tell any rank that waits for this one, or else both would wait for ever."""
    if _mpi().Is_finalized():
        return
    if any(world.is_broken for world in _worlds):
        _abort()
    meetings = [world.announce(_EXITED) for world in _worlds]
    poll(lambda: _mpi().Request.Testall([request for request, _, _ in meetings]))


def _abort() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _mpi().COMM_WORLD.Abort(1)
