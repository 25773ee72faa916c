"""A queue that threads fill from a reader, for plans that are put together by hand."""

from collections.abc import Callable
from typing import Any

from caffe2.python import core, workspace
from caffe2.python.dataio import Reader
from caffe2.python.queue_util import Queue
from caffe2.python.schema import Field, from_column_list

__all__ = ["RecordQueue"]


class RecordQueue:
    """`fields` is a schema or a list of field names. It is created at once, in the current workspace."""

    def __init__(
        self,
        fields: Any,
        name: str | None = None,
        capacity: int = 1,
        enforce_unique_name: bool = False,
        num_threads: int = 1,
    ) -> None:
        self.schema: Field = fields if isinstance(fields, Field) else from_column_list(fields)
        self.name, self.num_threads = name or "queue", num_threads
        queue, start, finish = Queue(capacity, self.schema, self.name), core.Net("open"), core.Net("close")
        queue.setup(start)
        workspace.RunNetOnce(start)
        self.blobs_queue, self.reader, self.writer = queue.queue(), queue.reader(), queue.writer()
        self.writer.commit(finish)
        self.exit_step = core.execution_step(f"{self.name}_close_step", finish)

    def build(
        self, reader: Reader, process: Callable[..., Any] | None = None
    ) -> tuple[Reader, core.ExecutionStep, core.ExecutionStep, Field]:
        """The queue's reader, the step that fills it, the step that closes it, and its schema.

        `process(net, record)` gives the record to enqueue.
        """
        producers = []
        for number in range(self.num_threads):
            read, write = core.Net(f"reader_{number}"), core.Net(f"queue_writer_{number}")
            should_stop, record = reader.read_record(read)
            record = process(write, record) if process else record
            blobs = record.field_blobs() if isinstance(record, Field) else record
            write.Copy(self.writer.write(write, blobs), should_stop)
            producers.append(
                core.execution_step(f"producer_{number}", [read, write], should_stop_blob=should_stop)
            )
        step = core.execution_step("producers", producers, concurrent_substeps=True)
        return self.reader, step, self.exit_step, self.schema
