"""A dataset in the workspace's memory, with readers and a writer for nets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, workspace
from caffe2.python.dataio import Reader, Writer
from caffe2.python.schema import Field, InitEmptyRecord, NewRecord, from_blob_list, from_column_list

__all__ = ["Const", "Dataset", "execution_step_with_progress"]


class _DatasetReader(Reader):
    def __init__(self, dataset: "Dataset", name: str | None, **arguments: Any) -> None:
        super().__init__(dataset.content())
        self.dataset, self.name, self._arguments = dataset, name or f"{dataset.name}_cursor", arguments
        self.cursor: Any = None

    def setup_ex(self, init_net: core.Net, exit_net: Any) -> None:
        if self.cursor is None:
            fields = self.dataset.field_names()
            self.cursor = init_net.CreateTreeCursor([], init_net.NextScopedBlob(self.name), fields=fields)

    def _inputs(self, *more: Any) -> list[Any]:
        assert self.cursor is not None, (
            "the reader has no cursor; give an init_net to the method that made it"
        )
        return [self.cursor, *more, *self.dataset.get_blobs()]

    def _read(self, net: core.Net, op_type: str, *more: Any) -> tuple[Any, Any]:
        with core.NameScope(net.NextName(self.name)):
            fields = NewRecord(net, self.schema()).field_blobs()
        getattr(net, op_type)(self._inputs(*more), fields, **self._arguments)
        return net.IsEmpty(fields[0]), fields

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        return self._read(read_net, "ReadNextBatch")

    def reset(self, net: core.Net) -> None:
        net.ResetCursor(self._inputs()[0], [])


class _DatasetRandomReader(_DatasetReader):
    indices: Any = None
    offsets: Any = None

    def computeoffset(self, net: core.Net) -> None:
        """Must run before reading."""
        self.reset(net)
        self.offsets = net.ComputeOffset(self._inputs(), net.NextScopedBlob("offsets"))

    def sort_and_shuffle(
        self, net: core.Net, sort_by_field: str | None = None, shuffle_size: int = 1, batch_size: int = 1
    ) -> None:
        names = self.dataset.field_names()
        assert sort_by_field is None or sort_by_field in names, (
            f"there is no field {sort_by_field!r} in {names}"
        )
        self.reset(net)
        self.indices = net.SortAndShuffle(
            self._inputs(),
            net.NextScopedBlob("indices"),
            sort_by_field_idx=names.index(sort_by_field) if sort_by_field else -1,
            shuffle_size=shuffle_size,
            batch_size=batch_size,
        )

    def read(self, read_net: core.Net) -> tuple[Any, Any]:
        assert self.indices is not None, "the reader needs indices; pass them, or call sort_and_shuffle"
        assert self.offsets is not None, "call computeoffset before reading"
        return self._read(read_net, "ReadRandomBatch", self.indices, self.offsets)


class _DatasetWriter(Writer):
    def __init__(self, content: Field) -> None:
        self._content, self.mutex = content, None

    def setup_ex(self, init_net: core.Net, exit_net: Any) -> None:
        self.mutex = self.mutex or init_net.CreateMutex([])

    def write(self, writer_net: core.Net, fields: Sequence[Any]) -> None:
        assert self.mutex is not None, "the writer has no mutex; give an init_net to Dataset.writer"
        blobs = self._content.field_blobs()
        assert len(fields) == len(blobs), f"the dataset has {len(blobs)} fields, but got {len(fields)}"
        writer_net.CheckDatasetConsistency(fields, [], fields=self._content.field_names())
        writer_net.AtomicAppend([self.mutex, *blobs, *fields], blobs)


class Dataset:
    """`fields` is a schema, a record whose blobs hold the data, or a list of field names."""

    def __init__(self, fields: Any, name: str | None = None) -> None:
        self.schema: Field = fields if isinstance(fields, Field) else from_column_list(fields)
        self.fields, self.name = self.schema.field_names(), name or "dataset"
        self.field_blobs = self.schema.field_blobs() if self.schema.has_blobs() else None

    def field_names(self) -> list[str]:
        return self.fields

    def field_types(self) -> list[Any]:
        return self.schema.field_types()

    def get_blobs(self) -> list[Any]:
        assert self.field_blobs is not None, "the dataset has no blobs yet; call init_empty"
        return self.field_blobs

    def content(self) -> Any:
        """The record of its blobs."""
        return from_blob_list(self.schema, self.get_blobs())

    def init_empty(self, init_net: core.Net) -> None:
        self.field_blobs = InitEmptyRecord(init_net, self.schema.clone_schema()).field_blobs()

    def init_from_dataframe(self, net: core.Net, dataframe: Any) -> None:
        """Feed a pandas table's columns, in their order."""
        assert len(self.fields) == len(dataframe.columns), f"expected a column for each of {self.fields}"
        columns = zip(self.fields, dataframe.columns)
        self.field_blobs = [Const(net, np.asarray(dataframe[column]), name=name) for name, column in columns]

    def trim(self, net: core.Net, multiple_of: int) -> None:
        net.TrimDataset(self.get_blobs(), self.get_blobs(), fields=self.fields, multiple_of=multiple_of)

    def reader(
        self,
        init_net: core.Net | None = None,
        cursor_name: str | None = None,
        batch_size: int = 1,
        enforce_batch_size: bool = False,
    ) -> _DatasetReader:
        """Reads in order. Without an `init_net`, a pipeline sets it up."""
        reader = _DatasetReader(
            self, cursor_name, batch_size=batch_size, enforce_batch_size=enforce_batch_size
        )
        return _set_up(reader, init_net)  # type: ignore[no-any-return]

    def random_reader(
        self,
        init_net: core.Net | None = None,
        indices: Any = None,
        cursor_name: str | None = None,
        batch_size: int = 1,
        loop_over: bool = False,
        enforce_batch_size: bool = False,
    ) -> _DatasetRandomReader:
        """Reads in the order of the blob `indices`."""
        reader = _DatasetRandomReader(
            self,
            cursor_name,
            batch_size=batch_size,
            loop_over=loop_over,
            enforce_batch_size=enforce_batch_size,
        )
        reader.indices = indices
        return _set_up(reader, init_net)  # type: ignore[no-any-return]

    def writer(self, init_net: core.Net | None = None) -> _DatasetWriter:
        """Appends. Threads can share it."""
        return _set_up(_DatasetWriter(self.content()), init_net)  # type: ignore[no-any-return]


def _set_up(end: Any, init_net: core.Net | None) -> Any:
    if init_net is not None:
        end.setup_ex(init_net, None)
    return end


def Const(net: core.Net, value: Any, dtype: Any = None, name: str | None = None) -> Any:
    """Feed a new blob now, and make it an input of the net."""
    blob = net.AddExternalInput(net.NextName(name))
    workspace.FeedBlob(blob, np.array(value, dtype))
    return blob


def execution_step_with_progress(
    name: str, init_net: core.Net, substeps: Any, rows_read: Any
) -> core.ExecutionStep:
    """Run steps at the same time, and print a blob every five seconds."""
    report = core.Net("report_net")
    report.Print([rows_read], [])
    return core.execution_step(name, substeps, report_net=report, concurrent_substeps=True, report_interval=5)
