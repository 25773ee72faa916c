"""Arrays to and from TensorProto and BlobProto."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recaffe.proto.caffe2_pb2 import BlobProto, TensorProto
from recaffe.proto.errors import FormatError

Array = NDArray[Any]

# Each data type's NumPy type, and the TensorProto field that holds its values.
_TYPES: dict[int, tuple[np.dtype[Any], str]] = {
    TensorProto.FLOAT: (np.dtype(np.float32), "float_data"),
    TensorProto.DOUBLE: (np.dtype(np.float64), "double_data"),
    TensorProto.FLOAT16: (np.dtype(np.float16), "int32_data"),
    TensorProto.INT64: (np.dtype(np.int64), "int64_data"),
    TensorProto.INT32: (np.dtype(np.int32), "int32_data"),
    TensorProto.INT16: (np.dtype(np.int16), "int32_data"),
    TensorProto.INT8: (np.dtype(np.int8), "int32_data"),
    TensorProto.UINT16: (np.dtype(np.uint16), "int32_data"),
    TensorProto.UINT8: (np.dtype(np.uint8), "int32_data"),
    TensorProto.BYTE: (np.dtype(np.uint8), "byte_data"),
    TensorProto.BOOL: (np.dtype(np.bool_), "int32_data"),
    TensorProto.STRING: (np.dtype(object), "string_data"),
}
_STRING_BLOB = "std::string"


def numpy_type(data_type: int) -> np.dtype[Any]:
    """The NumPy type of a TensorProto.DataType number."""
    if data_type not in _TYPES:
        raise FormatError(f"{data_type} is not the number of a tensor data type")
    return _TYPES[data_type][0]


def data_type(dtype: DTypeLike) -> Any:
    """The TensorProto.DataType number of a NumPy type."""
    for number, (known, _) in _TYPES.items():
        if known == dtype:
            return number
    raise FormatError(f"Caffe2's format has no type for {np.dtype(dtype)}")


def plain_array(array: Array) -> Array:
    """The array in native byte order, with any strings as bytes objects. It copies only if it must."""
    if array.dtype.kind in "SUO":
        items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
        if not all(isinstance(item, bytes) for item in items):
            raise FormatError("an array of objects must hold only strings")
        return np.array(items, object).reshape(array.shape)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_tensor_proto(array: Array, name: str | None = None) -> TensorProto:
    array = plain_array(array)
    tensor = TensorProto(dims=array.shape, data_type=data_type(array.dtype), name=name)
    values = array.ravel()
    if array.dtype == np.float16:
        values = values.view(np.uint16)
    elif array.dtype == np.bool_:
        values = values.view(np.uint8)
    getattr(tensor, _TYPES[tensor.data_type][1]).extend(values.tolist())
    return tensor


def from_tensor_proto(tensor: TensorProto) -> Array:
    dtype = numpy_type(tensor.data_type)
    stored = getattr(tensor, _TYPES[tensor.data_type][1])
    if isinstance(stored, bytes):
        values = np.frombuffer(stored, np.uint8).copy()
    elif dtype == np.float16:
        values = np.array(stored, np.int32).astype(np.uint16).view(np.float16)
    elif dtype.itemsize < 4:
        values = np.array(stored, np.int32).astype(dtype)
    else:
        values = np.array(list(stored), dtype)
    shape = tuple(tensor.dims)
    if min(shape, default=0) < 0 or values.size != math.prod(shape):
        raise FormatError(f"tensor {tensor.name!r} has shape {shape} but holds {values.size} values")
    return values.reshape(shape)


def to_blob_proto(name: str, content: Array | bytes) -> BlobProto:
    if isinstance(content, bytes):
        return BlobProto(name=name, type=_STRING_BLOB, content=content)
    blob = BlobProto(name=name, type="Tensor", tensor=to_tensor_proto(content, name))
    blob.tensor.device_detail.device_type = 0
    blob.tensor.segment.begin, blob.tensor.segment.end = 0, content.size
    return blob


def from_blob_proto(blob: BlobProto) -> Array | bytes:
    if blob.type == _STRING_BLOB:
        return blob.content
    if not blob.HasField("tensor"):
        raise FormatError(f"blob {blob.name!r} has type {blob.type!r}, which is neither tensor nor string")
    return from_tensor_proto(blob.tensor)
