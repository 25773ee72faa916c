"""Reading ONNX models and their tensors."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from recaffe.operators import Array, require
from recaffe.operators.spec import DType
from recaffe.proto import FormatError
from recaffe.proto.files import FilePath, read_file
from recaffe.proto.sniffing import GET_IT_AGAIN, other_format

ModelSource = ModelProto | bytes | FilePath

_ELEMENTS = ("FLOAT", "DOUBLE", "FLOAT16", "INT64", "INT32", "INT16", "INT8", "UINT16", "UINT8", "BOOL")


def load_model(source: ModelSource) -> tuple[ModelProto, Path | None]:
    """The model without its external data, and the path of its file."""
    if isinstance(source, ModelProto):
        return source, None
    if not isinstance(source, bytes | str | os.PathLike):
        raise FormatError(f"expected an ONNX ModelProto, its bytes or a path, got {type(source).__name__}")
    data, label = (
        (source, "the serialized model") if isinstance(source, bytes) else (read_file(source), source)
    )
    try:
        model = ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    if not model.graph.output or not all(isinstance(name, str) for name in _names(model.graph)):
        damage = "truncated, damaged or not an ONNX model" if data else "empty"
        fault = other_format(data) or f"is {damage} ({len(data)} bytes); {GET_IT_AGAIN}"
        raise FormatError(f"{label} {fault}")
    return model, None if isinstance(source, bytes) else Path(source).absolute()


def _names(graph: GraphProto) -> Iterator[str | bytes]:
    """Protocol buffers give a name as bytes if it is not valid UTF-8."""
    yield graph.name
    for entries in (graph.input, graph.output, graph.initializer):
        yield from (entry.name for entry in entries)
    for node in graph.node:
        yield from (node.op_type, node.domain, node.name, *node.input, *node.output)
        for attribute in node.attribute:
            yield from _names(attribute.g)


def numpy_type(element: int) -> DType:
    """The NumPy type of an ONNX element type that a blob can hold."""
    name = TensorProto.DataType.Name(element) if element in TensorProto.DataType.values() else str(element)
    require(name in _ELEMENTS, f"tensors of type {name.lower()} are not supported")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def read_tensor(tensor: TensorProto, model: Path | None) -> Array:
    dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != TensorProto.EXTERNAL:
            return np.asarray(numpy_helper.to_array(tensor))
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = _beside(model, entries.get("location", ""), tensor.name)
        offset, count = int(entries.get("offset", 0)), int(np.prod(shape, dtype=object))
        if not 0 <= offset <= path.stat().st_size - count * dtype.itemsize:
            raise ValueError(f"{path} is too short")
        return np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset).astype(dtype).reshape(shape)
    except (ValueError, OSError) as error:
        raise FormatError(f"cannot read tensor {tensor.name!r} of shape {shape}: {error}") from None


def _beside(model: Path | None, location: str, name: str) -> Path:
    """A model may name any file as its weights, so only those in its own folder are read.

    In a hub's cache the model and its weights are both links, to files that lie side by side.
    """
    fault = f"tensor {name!r} is kept in the file {location!r}"
    if model is None:
        raise FormatError(f"{fault}; pass the model's path, so that the file can be found")
    folder = Path(os.path.realpath(model.parent))
    path = Path(os.path.realpath(folder / location))
    is_named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
    is_cached = is_named_inside and path.parent == Path(os.path.realpath(model)).parent
    if not (path.is_relative_to(folder) or is_cached):
        raise FormatError(f"{fault}, which is outside the model's folder")
    if not path.is_file():
        raise FormatError(f"{fault}, which should be in {folder}")
    return path
