"""Feeding a net from Python threads, which fetch chunks of any size while it runs."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffe2.python import core, scope, workspace
from caffe2.python._references import references
from caffe2.python.parallel_workers import (
    GlobalWorkerCoordinator,
    Metrics,
    State,
    Worker,
    WorkerCoordinator,
    run_worker,
)
from recaffe.operators import Array
from recaffe.proto import RecaffeError

__all__ = ["GlobalCoordinator", "global_coordinator", "init_data_input_workers"]

_READY_BATCHES, _PATIENCE = 4, 0.05  # how many wait for the net; seconds between looks at whether to stop


class _Feeder(State):
    """Cuts chunks into batches, and puts those in a queue for the net."""

    def __init__(
        self,
        names: Sequence[Any],
        batch_size: int,
        chunks: "queue.Queue[Any]",
        axes: Sequence[int] | None,
        timeout: float,
    ) -> None:
        self.batch_size, self.namescope, self._names = batch_size, scope.CurrentNameScope(), references(names)
        self._chunks, self._axes, self._timeout, self._is_stopped = chunks, axes, timeout, False
        self._workspace, self._device = workspace.C.current(), scope.CurrentDeviceScope()
        self._rest: list[Sequence[Array]] = []
        start = core.Net("data_workers")
        self._queue = start.CreateBlobsQueue([], capacity=_READY_BATCHES, num_blobs=len(names))
        self._workspace.run(start)
        self._scratch = [self._queue + f"/{number}" for number in range(len(names))]
        self._enqueue = core.CreateOperator(
            "SafeEnqueueBlobs", [self._queue, *self._scratch], [*self._scratch, self._queue + "/closed"]
        )
        # The workspace may have been reset by the time that it is stopped.
        self._held: Any = self._workspace.inner.blob(str(self._queue)).read().held
        self._inputs = 0  # rows so far

    def read_into(self, net: Any) -> None:
        net.DequeueBlobs(self._queue, self._names, timeout_secs=float(self._timeout))

    def stop(self) -> None:
        self._is_stopped = True
        self._held.close()

    def put(self, chunk: Sequence[Array] | None) -> None:
        if chunk is None:
            return
        if len(chunk) != len(self._names) or not all(isinstance(x, np.ndarray) for x in chunk):
            raise RecaffeError(
                f"the fetcher should give a NumPy array for each of {list(map(str, self._names))}"
            )
        if self._axes and len({x.shape[axis] for x, axis in zip(chunk, self._axes)}) > 1:
            raise RecaffeError(
                f"the fetcher's arrays differ in their batch sizes: {[x.shape for x in chunk]}"
            )
        copies = [x.copy() for x in chunk]  # the fetcher may fill the same arrays again
        while not self._is_stopped:
            with contextlib.suppress(queue.Full):
                self._chunks.put(copies, timeout=_PATIENCE)
                break

    def feed_one(self, _: int) -> None:
        while not self._has_batch():
            if self._is_stopped:
                return
            with contextlib.suppress(queue.Empty):
                self._rest.append(self._chunks.get(timeout=_PATIENCE))
        for name, array in zip(self._scratch, self._next_batch()):
            self._workspace.feed_blob(name, array, self._device)
        self._inputs += self.batch_size
        self._workspace.run(self._enqueue)

    def _has_batch(self) -> bool:
        if self._axes is None:
            return bool(self._rest)
        return sum(chunk[0].shape[self._axes[0]] for chunk in self._rest) >= self.batch_size

    def _next_batch(self) -> Sequence[Array]:
        if self._axes is None:
            return self._rest.pop()
        joined = (
            np.concatenate(x, axis) if len(x) > 1 else x[0] for x, axis in zip(zip(*self._rest), self._axes)
        )
        batch, rest = zip(*(np.split(x, [self.batch_size], axis) for x, axis in zip(joined, self._axes)))
        self._rest = [rest] if rest[0].shape[self._axes[0]] else []
        return list(batch)


class GlobalCoordinator(GlobalWorkerCoordinator):
    def __init__(self) -> None:
        super().__init__()
        self._queues: dict[str, queue.Queue[Any]] = {}

    def get_queue(self, queue_name: str, max_buffered_batches: int) -> "queue.Queue[Any]":
        """The chunks of one source, which the replicas of a model share."""
        if all(each._worker_name != queue_name for each in self._coordinators):
            self._queues[queue_name] = queue.Queue(max_buffered_batches)
        return self._queues[queue_name]

    def reset_data_input(self, namescope: str, name: str, net: Any, batch_size: int) -> None:
        """Have a source's workers feed another net, in batches of a new size after those that are ready."""
        for coordinator in self._coordinators:
            feeder: Any = coordinator._state
            if (coordinator._worker_name, feeder.namescope) == (name, namescope):
                feeder.batch_size = batch_size
                feeder.read_into(net)


global_coordinator = GlobalCoordinator()


def init_data_input_workers(
    net: Any,
    input_blob_names: Sequence[Any],
    fetch_fun: Callable[[int, int], Any],
    batch_size: int,
    num_worker_threads: int = 2,
    input_source_name: str = "train",
    max_buffered_batches: int = 800,
    init_fun: Callable[..., Any] | None = None,
    external_loggers: Sequence[Any] | None = None,
    dont_rebatch: bool = False,
    batch_columns: Sequence[int] | None = None,
    timeout: float = 600,
) -> GlobalCoordinator:
    """Add to `net` the operator that gets each batch. Call `start` on the result before running it.

    `fetch_fun(worker_id, batch_size)` gives an array for each blob. `batch_columns` are their batch axes.
    If it raises, the error is logged and the net fails at its next batch.
    """
    axes = None if dont_rebatch else batch_columns or [0] * len(input_blob_names)
    chunks = global_coordinator.get_queue(input_source_name, max_buffered_batches)
    feeder, metrics = _Feeder(input_blob_names, batch_size, chunks, axes, timeout), Metrics(external_loggers)
    feeder.read_into(net)
    ids = [global_coordinator.get_new_worker_id() for _ in range(num_worker_threads)]
    coordinator = WorkerCoordinator(input_source_name, ids, init_fun, feeder)

    def fetch(worker_id: int) -> None:
        feeder.put(fetch_fun(worker_id, feeder.batch_size))

    workers = [Worker(coordinator, worker_id, fetch, metrics) for worker_id in ids]
    for worker in [*workers, Worker(coordinator, -1, feeder.feed_one)]:
        coordinator._add_thread(run_worker, coordinator, worker)
    global_coordinator.add(coordinator)
    return global_coordinator
