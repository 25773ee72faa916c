"""Arrays to and from TensorProto."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recaffe.proto.caffe2_pb2 import TensorProto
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
    """A message with the array's shape, type and values."""
    array = plain_array(array)
    tensor = TensorProto(dims=array.shape, data_type=data_type(array.dtype), name=name)
    values = array.ravel()
    if array.dtype == np.float32 and array.size:
        tensor.MergeFromString(_floats_header(array.size) + values.astype("<f4", copy=False).tobytes())
        return tensor
    if array.dtype == np.float16:
        values = values.view(np.uint16)
    elif array.dtype == np.bool_:
        values = values.view(np.uint8)
    getattr(tensor, _TYPES[tensor.data_type][1]).extend(values.tolist())
    return tensor


def from_tensor_proto(tensor: TensorProto) -> Array:
    """A new array with the message's shape, type and values."""
    return in_shape(stored_values(tensor), tensor.dims, tensor.name)


def in_shape(values: Array, dims: Sequence[int], name: str) -> Array:
    """A flat array in the shape that a file claims for it."""
    shape = tuple(dims)
    if min(shape, default=0) >= 0:
        with contextlib.suppress(ValueError):  # the sizes differ, or NumPy has no such shape
            return values.reshape(shape)
    raise FormatError(f"tensor {name!r} has shape {shape!s:.200} but holds {values.size} values")


def stored_values(tensor: TensorProto) -> Array:
    """The values in a flat array. One piece of a saved tensor has fewer than its shape says."""
    dtype = numpy_type(tensor.data_type)
    if dtype == np.float32 and tensor.data_format == TensorProto.FMT_BFLOAT16:
        bits: Array = _from_bytes(tensor, tensor.raw_data, np.dtype("u2")).astype("u4") << 16
        return bits.view(np.float32)
    if tensor.byte_data and dtype.itemsize < 4 and dtype != np.bool_:
        return _from_bytes(tensor, tensor.byte_data, dtype)
    if dtype == np.float32:
        return _floats(tensor)
    stored = list(getattr(tensor, _TYPES[tensor.data_type][1]))
    if dtype == np.float16:
        return np.array(stored, np.int32).astype(np.uint16).view(np.float16)
    return np.array(stored, np.int32).astype(dtype) if dtype.itemsize < 4 else np.array(stored, dtype)


def _from_bytes(tensor: TensorProto, data: bytes, dtype: np.dtype[Any]) -> Array:
    if len(data) % dtype.itemsize:
        raise FormatError(
            f"tensor {tensor.name!r} has {len(data)} bytes, for values of {dtype.itemsize} each"
        )
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)


def _floats_header(count: int) -> bytes:
    """What comes before that many floats on the wire: the field's tag, and their length as a varint."""
    length = 4 * count
    digits = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2, *(d | 0x80 for d in digits[:-1]), digits[-1]])


def _floats(tensor: TensorProto) -> Array:
    """Weights come this way, so read them from the wire form and make no Python float for each."""
    count = len(tensor.float_data)
    wire, header = tensor.SerializePartialToString(), _floats_header(count)
    start = TensorProto(dims=tensor.dims).ByteSize() + 2 * tensor.HasField("data_type")
    if not wire.startswith(header, start):
        return np.fromiter(tensor.float_data, np.float32, count)
    return np.frombuffer(wire, "<f4", count, start + len(header)).astype(np.float32)
