"""Blobs to and from BlobProtos, and the records of a database that hold them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from recaffe.operators import Array
from recaffe.operators.quantized import Quantization, quantization_of, quantized_type
from recaffe.operators.registry import load_families
from recaffe.operators.training.schedules import MUTEX
from recaffe.proto import BlobProto, FormatError, WorkspaceError, to_tensor_proto
from recaffe.proto.caffe2_pb2 import PROTO_CUDA, DBReaderProto, DeviceOption, QTensorProto
from recaffe.proto.databases import Reader, Record
from recaffe.proto.files import parse_binary
from recaffe.proto.tensors import data_type, in_shape, numpy_type, stored_values
from recaffe.runtime.graph.host import Resource
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor, holding

_TENSOR, _QUANTIZED, _STRING, _READER = "Tensor", "Int8TensorCPU", "std::string", "DBReader"
_PIECE = b"#%"  # in a key, between the blob's name and the number of the piece


def blob_protos(name: str, tensor: Tensor, chunk_size: int = 0) -> Iterator[BlobProto]:
    """A blob's messages. A tensor comes in pieces of `chunk_size` values, or with 0 in one."""
    if tensor is UNWRITTEN:
        raise WorkspaceError(f"blob {name!r} has no value to serialize")
    array = tensor.array
    if array.dtype.hasobject and not array.ndim:
        yield _object_proto(name, array.item())
    elif quantization := quantization_of(array.dtype):
        yield BlobProto(name=name, type=_QUANTIZED, qtensor=_quantized_proto(name, array, quantization))
    else:
        values, step = array.ravel(), chunk_size or array.size or 1
        for start in range(0, array.size or 1, step):
            piece = to_tensor_proto(values[start : start + step], name)
            piece.dims[:] = array.shape
            piece.segment.begin, piece.segment.end = start, min(start + step, array.size)
            piece.device_detail.CopyFrom(_device_option(tensor))
            yield BlobProto(name=name, type=_TENSOR, tensor=piece)


def blob_records(name: str, tensor: Tensor, chunk_size: int) -> Iterator[Record]:
    for number, blob in enumerate(blob_protos(name, tensor, chunk_size)):
        suffix = b"%s%d" % (_PIECE, number) if blob.type == _TENSOR else b""
        yield name.encode() + suffix, blob.SerializeToString()


def blob_name(key: bytes) -> str:
    """The blob that a record belongs to."""
    return key.partition(_PIECE)[0].decode(errors="replace")


def assemble(pieces: Sequence[BlobProto]) -> Array:
    """The value of a blob, from all its messages in any order."""
    first = pieces[0]
    if first.type not in ("", _TENSOR, _QUANTIZED, _STRING, _READER, MUTEX) and len(pieces) == 1:
        load_families()
        if kind := _resource_types().get(first.type):
            return holding(kind.from_proto(first))
    if all(piece.HasField("tensor") for piece in pieces):
        return _whole_tensor(pieces)
    if len(pieces) > 1:
        raise FormatError(f"blob {first.name!r} is there {len(pieces)} times")
    if first.type == _STRING:
        return holding(first.content)
    if first.type == _QUANTIZED:
        return _quantized_array(first.qtensor)
    if first.type == _READER:
        saved = parse_binary(DBReaderProto, first.content, f"blob {first.name!r}")
        if not all(isinstance(text, str) for text in (saved.db_type, saved.source, saved.key)):
            raise FormatError(f"blob {first.name!r} is a damaged database reader")
        return holding(Reader(saved.db_type, saved.source, first_key=saved.key.encode()))
    if first.type == MUTEX:
        return holding(MUTEX.encode())
    raise FormatError(f"blob {first.name!r} has the type {first.type!r}, which recaffe cannot read")


def _resource_types(base: type[Resource] = Resource) -> dict[str, type[Resource]]:
    derived = (_resource_types(kind).items() for kind in base.__subclasses__())
    return {name: kind for items in derived for name, kind in items} | {base.saved_type: base}


def _whole_tensor(blobs: Sequence[BlobProto]) -> Array:
    pieces, name = sorted((blob.tensor for blob in blobs), key=lambda t: t.segment.begin), blobs[0].name
    parts, end = [], 0
    for piece in pieces:
        parts.append(stored_values(piece))
        if (piece.dims, piece.data_type) != (pieces[0].dims, pieces[0].data_type):
            raise FormatError(f"the pieces of tensor {name!r} differ in shape or type")
        span, end = (end, end + parts[-1].size), end + parts[-1].size
        is_whole = len(pieces) == 1 and not piece.HasField("segment")
        if not is_whole and (piece.segment.begin, piece.segment.end) != span:
            raise FormatError(f"tensor {name!r} has a missing, repeated or damaged piece at value {span[0]}")
    return in_shape(np.concatenate(parts) if len(parts) > 1 else parts[0], pieces[0].dims, name)


def _device_option(tensor: Tensor) -> DeviceOption:
    if tensor.gpu is None:
        return DeviceOption(device_type=0)
    return DeviceOption(device_type=PROTO_CUDA, device_id=tensor.gpu.index)


def _object_proto(name: str, content: bytes | Reader | Resource) -> BlobProto:
    if isinstance(content, Resource):
        if not content.saved_type:
            raise WorkspaceError(f"blob {name!r} is {content.description}, which cannot be saved")
        message = content.to_proto()
        message.name, message.type = name, content.saved_type
        return message
    if content == MUTEX.encode():
        return BlobProto(name=name, type=MUTEX, content=b"")
    if isinstance(content, bytes):
        return BlobProto(name=name, type=_STRING, content=content)
    saved = DBReaderProto(name=name, source=content.path, db_type=content.db_type)
    if content.db_type.lower() == "lmdb":  # Caffe2 refuses a key for a minidb
        saved.key = content.peek()[0].decode(errors="replace")
    return BlobProto(name=name, type=_READER, content=saved.SerializeToString())


def _quantized_proto(name: str, array: Array, quantization: Quantization) -> QTensorProto:
    return QTensorProto(
        name=name,
        dims=array.shape,
        precision=8,
        scale=quantization.scale,
        bias=quantization.zero_point,
        is_signed=False,
        data_type=data_type(quantization.storage),
        data=array.view(quantization.storage).ravel().tolist(),
    )


def _quantized_array(saved: QTensorProto) -> Array:
    storage = numpy_type(saved.data_type)
    if storage.kind not in "iu" or not math.isfinite(saved.scale) or not abs(saved.bias) < 2**31:
        raise FormatError(f"quantized tensor {saved.name!r} has a damaged type, scale or zero point")
    values = in_shape(np.array(list(saved.data), np.int32).astype(storage), saved.dims, saved.name)
    return values.view(quantized_type(storage, saved.scale, int(saved.bias)))
