"""Queues of blobs between threads.

An operator waits while its queue is full or empty, until that is closed.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators import Array, operator, require
from recaffe.operators.base import NoGradient
from recaffe.operators.checks import require_positive
from recaffe.proto import OperatorError
from recaffe.proto.databases import Record
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource, SharedOperator
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.waiting import wait

Entry = Sequence[Tensor]


class Queue(Resource):
    """Tensors never change, so it holds them without copying."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity, self._width, self.is_closed = capacity, width, False
        self._entries: deque[Entry] = deque()
        self._changed = threading.Condition()

    def require_width(self, count: int) -> None:
        require(count == self._width, f"the queue was made for {self._width} blobs at a time, not {count}")

    def put(self, entry: Entry) -> bool:
        """False if it is closed and full. As in Caffe2, a closed queue takes what it has room for."""
        self.require_width(len(entry))
        with self._changed:
            wait(self._changed, lambda: len(self._entries) < self._capacity or self.is_closed)
            if has_room := len(self._entries) < self._capacity:
                self._entries.append(entry)
                self._changed.notify_all()
            return has_room

    def take(self, count: int = 1, timeout: float = 0) -> list[Entry]:
        """Fewer only if it is closed. If the wait fails, those that were taken go back."""
        taken: list[Entry] = []
        with self._changed:
            try:
                while len(taken) < count:
                    if not wait(self._changed, lambda: self._entries or self.is_closed, timeout):
                        raise OperatorError(f"the queue stayed empty for {timeout:g} seconds")
                    if not self._entries:
                        break
                    taken.append(self._entries.popleft())
                    self._changed.notify_all()
            except BaseException:
                self._entries.extendleft(reversed(taken))
                self._changed.notify_all()
                raise
        return taken

    def take_some(self, count: int = 1, timeout: float = 0) -> list[Entry]:
        taken = self.take(count, timeout)
        require(taken, "the queue is closed and empty")
        return taken

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()


class BlobsQueue(Queue):
    description = "a queue from CreateBlobsQueue"


class RebatchingQueue(Queue):
    description = "a queue from CreateRebatchingQueue"


def _columns(entries: Sequence[Entry], stack: bool) -> list[Array]:
    columns = [[tensor.array for tensor in column] for column in zip(*entries)]
    for column in columns:
        forms = {f"{x.dtype} {x.shape if stack else x.shape[1:]}" for x in column}
        require(len(forms) == 1, f"cannot make one batch of rows of {' and '.join(sorted(forms)[:2])}")
        require(stack or all(x.ndim for x in column), "cannot join records that have no batch axis")
    return [np.stack(column) if stack else np.concatenate(column) for column in columns]


class CreatesQueue(HostOperator):
    capacity: int = 1
    num_blobs: int = 1

    def __post_init__(self) -> None:
        require_positive("capacity", self.capacity)
        require(self.num_blobs >= 0, f"num_blobs cannot be negative, got {self.num_blobs}")


@operator("-> queue")
class CreateBlobsQueue(CreatesQueue):
    """A queue of up to `capacity` entries, of `num_blobs` blobs each."""

    enforce_unique_name: bool = False
    field_names: tuple[str, ...] = ()

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(BlobsQueue(self.capacity, self.num_blobs))


@operator("queue ->")
class CloseBlobsQueue(SharedOperator):
    """Wake all who wait for a queue. What is in it can still be taken."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(BlobsQueue).close()
        return {}


@operator("queue blobs* -> same*")
class EnqueueBlobs(SharedOperator, NoGradient):
    """Add an entry to a queue. The blobs keep their values."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require(call.origin.outputs == call.origin.inputs[1:], "its outputs should be the blobs that it adds")
        require(call.held(BlobsQueue).put(call.inputs[1:]), "the queue is closed")
        return {}


@operator("queue blobs* -> same* closed")
class SafeEnqueueBlobs(SharedOperator, NoGradient):
    """EnqueueBlobs with a last output, which is true where that would fail because the queue is closed."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        *same, closed = call.origin.outputs
        require(
            (*same,) == call.origin.inputs[1:], "its outputs should be the blobs that it adds, and a status"
        )
        return {closed: Tensor(np.array(not call.held(BlobsQueue).put(call.inputs[1:])))}


@operator("queue -> blobs*")
class DequeueBlobs(SharedOperator, NoGradient):
    """Take an entry from a queue. It fails after `timeout_secs`, if that is not 0."""

    timeout_secs: float = 0.0

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        queue = call.held(BlobsQueue)
        queue.require_width(len(call.origin.outputs))
        return dict(zip(call.origin.outputs, *queue.take_some(1, self.timeout_secs)))


@operator("queue -> blobs?* closed")
class SafeDequeueBlobs(SharedOperator, NoGradient):
    """Take up to `num_records` entries, joined along their first axis.

    If the queue is closed and empty, the last output is true and the others are left as they were.
    """

    num_records: int = 1

    def __post_init__(self) -> None:
        require_positive("num_records", self.num_records)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return self.take(call.held(BlobsQueue), call)

    def take(self, queue: Queue, call: HostCall) -> dict[str, Tensor]:
        *names, closed = call.origin.outputs
        queue.require_width(len(names))
        taken = queue.take(self.num_records)
        blobs = dict(zip(names, taken[0])) if len(taken) == 1 else call.results(*_columns(taken, stack=False))
        return blobs | {closed: Tensor(np.array(not taken))}


@operator("queues* -> blobs* closed")
class WeightedSampleDequeueBlobs(SafeDequeueBlobs):
    """SafeDequeueBlobs on a queue drawn by `weights`. Its number replaces the blob at `table_idx_blob`."""

    weights: tuple[float, ...] = ()
    table_idx_blob: int = -1

    @property
    def random(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        weights = np.array(self.weights or [1] * len(call.inputs), float)
        is_valid = len(weights) == len(call.inputs) and weights.min() >= 0 and 0 < weights.sum() < np.inf
        require(is_valid, "needs a weight for each queue, with none negative and not all 0")
        require(self.table_idx_blob < len(call.origin.outputs) - 1, "table_idx_blob is out of range")
        number = call.rng.choice(len(weights), p=weights / weights.sum())
        blobs = self.take(call.held(BlobsQueue, number), call)
        if self.table_idx_blob >= 0:
            blobs[call.origin.outputs[self.table_idx_blob]] = Tensor(np.array([number], np.int32))
        return blobs


@operator("-> queue")
class CreateRebatchingQueue(CreatesQueue):
    """A queue of up to `capacity` rows, which can leave in other batches than they came in."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(RebatchingQueue(self.capacity, self.num_blobs))


@operator("queue ->")
class CloseRebatchingQueue(SharedOperator):
    """Wake all who wait for a rebatching queue. Its rows can still be taken."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(RebatchingQueue).close()
        return {}


@operator("queue blobs* ->")
class EnqueueRebatchingQueue(SharedOperator):
    """Add the blobs as one row or, with `enqueue_batch`, each of their rows."""

    enqueue_batch: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        queue, entries = call.held(RebatchingQueue), [call.inputs[1:]]
        if self.enqueue_batch:
            arrays = call.arrays[1:]
            require(len({x.shape[:1] for x in arrays}) == 1 and arrays[0].ndim, "the batch sizes differ")
            entries = [[Tensor(x[row, ...]) for x in arrays] for row in range(len(arrays[0]))]
        for entry in entries:
            require(not queue.is_closed and queue.put(entry), "the queue is closed")
        return {}


@operator("queue -> blobs*")
class DequeueRebatchingQueue(SharedOperator, NoGradient):
    """Stack `num_elements` rows, or as many as are left once the queue is closed."""

    num_elements: int = 1

    def __post_init__(self) -> None:
        require_positive("num_elements", self.num_elements)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        queue = call.held(RebatchingQueue)
        queue.require_width(len(call.origin.outputs))
        return call.results(*_columns(queue.take_some(self.num_elements), stack=True))


class QueueReader(Resource):
    """A queue of strings, read like a database."""

    description, path = "a database reader", "a queue"

    def __init__(self, queue: Queue, key: int, value: int, timeout: float) -> None:
        self._queue, self._key, self._value, self._timeout = queue, key, value, timeout

    def take(self, count: int) -> list[Record]:
        entries = self._queue.take(count, self._timeout)
        require(len(entries) == count, "the queue is closed, and has too few records for a batch")
        return [(_string(x, self._key) if self._key >= 0 else b"", _string(x, self._value)) for x in entries]


def _string(entry: Entry, position: int) -> bytes:
    text = entry[position].array.flat[0] if position < len(entry) and entry[position].spec.size else None
    if not isinstance(text, bytes):
        raise OperatorError(f"blob {position} of each entry in the queue should be a string")
    return text


@operator("queue -> reader")
class CreateBlobsQueueDB(HostOperator):
    """A database reader whose keys and values are strings in a queue's entries."""

    key_blob_index: int = -1
    value_blob_index: int = 0
    timeout_secs: float = 0.0

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require(self.value_blob_index >= 0, "value_blob_index cannot be negative")
        positions = self.key_blob_index, self.value_blob_index
        return call.results(QueueReader(call.held(BlobsQueue), *positions, self.timeout_secs))
