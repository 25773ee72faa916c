"""Operators that read training data from a database."""

import os
from collections.abc import Mapping

import numpy as np

from recaffe.operators import Array, Spec, operator, require
from recaffe.proto import FormatError, from_tensor_proto
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.databases import Reader, Record
from recaffe.proto.files import parse_binary
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import Tensor, holding, placed

_MOST_RECORDS = 2**24  # in a batch


def reader_in(tensor: Tensor) -> Reader:
    content = tensor.array.item() if tensor.spec == Spec((), np.dtype(object)) else None
    require(isinstance(content, Reader), f"expected a database reader from CreateDB, got {tensor.spec}")
    assert isinstance(content, Reader)
    return content


@operator("-> reader")
class CreateDB(HostOperator):
    """Open the database `db` for reading: every `num_shards`-th record, from `shard_id` on."""

    db: str = ""
    db_type: str = "leveldb"
    num_shards: int = 1
    shard_id: int = 0

    def __post_init__(self) -> None:
        require(self.db, "needs a `db` argument")
        require(
            0 <= self.shard_id < self.num_shards, f"there is no shard {self.shard_id} of {self.num_shards}"
        )

    @property
    def touches_files(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        reader = Reader(self.db_type, os.path.abspath(self.db), self.num_shards, self.shard_id)
        reader.peek()  # so that a missing database is found now
        return {call.origin.outputs[0]: Tensor(holding(reader))}


@operator("reader:any -> tensors*")
class TensorProtosDBInput(HostOperator):
    """Stack the next `batch_size` records, each a TensorProtos with one tensor for each output.

    After the last record comes the first again. A batch_size of 0 gives one record, with no batch axis.
    """

    batch_size: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.batch_size <= _MOST_RECORDS, f"batch_size {self.batch_size} is out of range")

    @property
    def touches_files(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        reader, names = reader_in(call.inputs[0]), call.origin.outputs
        records = reader.take(self.batch_size or 1)
        rows = [_tensors(reader, record, len(names)) for record in records]
        for record, row in zip(records, rows):
            for name, first, other in zip(names, rows[0], row):
                if (first.shape, first.dtype) != (other.shape, other.dtype):
                    fault = f"{name!r} is {Spec.of(other)}, but {Spec.of(first)} at the start of the batch"
                    raise FormatError(f"{_label(reader, record)}: {fault}")
        columns = map(np.stack, zip(*rows)) if self.batch_size else rows[0]
        return {name: placed(column, call.origin.gpu) for name, column in zip(names, columns)}


def _label(reader: Reader, record: Record) -> str:
    return f"record {record[0].decode(errors='replace')!r:.80} of {reader.path}"


def _tensors(reader: Reader, record: Record, count: int) -> list[Array]:
    try:
        protos = parse_binary(TensorProtos, record[1], "it").protos
        if len(protos) != count:
            raise FormatError(f"it holds {len(protos)} tensors, and the operator has {count} outputs")
        return list(map(from_tensor_proto, protos))
    except FormatError as error:
        raise FormatError(f"{_label(reader, record)}: {error}") from None
