"""Queues of records between the tasks of a pipeline, and adding queue operators to a net."""

from collections.abc import Sequence
from typing import Any

from caffe2.python import core, dataio
from caffe2.python.schema import Field
from caffe2.python.task import TaskGroup

__all__ = ["Queue", "QueueWrapper", "close_queue", "dequeue", "enqueue"]


def enqueue(net: core.Net, queue: Any, data_blobs: Sequence[Any], status: Any = None) -> Any:
    """Gives the blob that is true if the queue is closed."""
    status = status or net.NextName("status")
    return net.SafeEnqueueBlobs([queue, *data_blobs], [*data_blobs, status])[-1]


def dequeue(
    net: core.Net,
    queue: Any,
    num_blobs: int,
    status: Any = None,
    field_names: Sequence[str] | None = None,
    num_records: int = 1,
) -> tuple[list[Any], Any]:
    """Gives the blobs, and one that is true if the queue is closed and empty."""
    assert field_names is None or len(field_names) == num_blobs, "needs a field name for each blob"
    names = (
        map(net.NextName, field_names) if field_names else (net.NextName("data", k) for k in range(num_blobs))
    )
    outputs = net.SafeDequeueBlobs(queue, [*names, status or net.NextName("status")], num_records=num_records)
    return list(outputs[:-1]), outputs[-1]


def close_queue(step: Any, *queues: Any) -> core.ExecutionStep:
    """A step that runs `step`, and then closes the queues."""
    net = core.Net("close_queue_net")
    for queue in queues:
        net.CloseBlobsQueue(queue, [])
    return core.execution_step(f"{step}_and_close", [step, core.to_execution_step(net)])


class _QueueReader(dataio.Reader):
    def __init__(self, wrapper: "QueueWrapper") -> None:
        assert wrapper.schema() is not None, "the queue needs a schema, or a writer, before it can be read"
        super().__init__(wrapper.schema())
        self._wrapper = wrapper

    def setup_ex(self, init_net: core.Net, exit_net: core.Net) -> None:
        exit_net.CloseBlobsQueue(self._wrapper.queue(), [])

    def read(self, net: core.Net) -> tuple[Any, Any]:
        self._wrapper._new_reader(net)
        names, count = self.schema().field_names(), self._wrapper._num_dequeue_records
        fields, status = dequeue(net, self._wrapper.queue(), len(names), None, names, count)
        return status, fields


class _QueueWriter(dataio.Writer):
    def __init__(self, wrapper: "QueueWrapper") -> None:
        self._wrapper = wrapper

    def commit(self, finish_net: core.Net) -> None:
        finish_net.CloseBlobsQueue(self._wrapper.queue(), [])

    def write(self, writer_net: core.Net, fields: Sequence[Any], status: Any = None) -> Any:
        self._wrapper._new_writer(self.schema(), writer_net)
        return enqueue(writer_net, self._wrapper.queue(), fields, status)

    def write_ex(
        self, fields: Sequence[Any], local_init_net: core.Net, local_finish_net: core.Net, status: Any
    ) -> list[Any]:
        net = core.Net("enqueue")
        self.write(net, fields, status)
        return [net]


class QueueWrapper(dataio.Pipe):
    """The queue in the blob `handler`. It is closed when a task that reads or writes it ends."""

    def __init__(self, handler: Any, schema: Field | None = None, num_dequeue_records: int = 1) -> None:
        super().__init__(schema, TaskGroup.LOCAL_SETUP)
        self._queue, self._num_dequeue_records = handler, num_dequeue_records

    def queue(self) -> Any:
        return self._queue

    def reader(self) -> dataio.Reader:
        return _QueueReader(self)

    def writer(self) -> dataio.Writer:
        return _QueueWriter(self)


class Queue(QueueWrapper):
    """A queue that its task group creates. With no schema, it takes that of its first writer."""

    def __init__(
        self, capacity: int, schema: Field | None = None, name: str = "queue", num_dequeue_records: int = 1
    ) -> None:
        super().__init__(core.BlobReference(f"{core.Net(name)}/handler"), schema, num_dequeue_records)
        self.capacity = capacity

    def setup(self, global_init_net: core.Net) -> None:
        assert self._schema is not None, "the queue has neither a schema nor a writer"
        names = self._schema.field_names()
        global_init_net.CreateBlobsQueue(
            [], self._queue, capacity=self.capacity, num_blobs=len(names), field_names=names
        )
