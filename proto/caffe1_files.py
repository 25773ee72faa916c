"""Reading Caffe 1's files: a .prototxt, a .caffemodel and a .binaryproto."""

import contextlib
import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from recaffe.proto import caffe1_pb2
from recaffe.proto.errors import FormatError, suggestion
from recaffe.proto.files import as_text
from recaffe.proto.sniffing import GET_IT_AGAIN, other_format
from recaffe.proto.tensors import Array

_NO_LAYERS = "has no layers; give the net's deploy.prototxt, not a solver's"
_UNKNOWN_FIELD = re.compile(r'(\d+):\d+ : .*\.(\w+)" has no field named "(\w+)"')


def parse_prototxt(
    data: bytes, label: str, encoding: str | None = None, types: Collection[str] = (), partial: bool = False
) -> Any:
    """A NetParameter. A field that Caffe lacks is an error, as it may change what a layer does.

    `types` are the known types of layer, so that the error can name another as the cause.
    With `partial`, a net that has another type cannot run anyway, so its unknown fields are passed over.
    """
    text = as_text(data, label, "a Caffe 1 .prototxt", encoding)
    try:
        net = text_format.Merge(text, caffe1_pb2.NetParameter())
    except (text_format.ParseError, ValueError, OverflowError) as error:
        if partial and (known := _known_fields(text)) and any(x.type not in types for x in known.layer):
            return known
        fault = _why_unknown(text, str(error), types) or f"{error!s:.300}"
        raise FormatError(f"{label} is not a valid Caffe 1 .prototxt: {fault}") from None
    if not (net.layer or net.layers):
        raise FormatError(f"{label} {_NO_LAYERS if data else f'is empty (0 bytes); {GET_IT_AGAIN}'}")
    return net


def unknown_layer(name: str, kind: str, types: Collection[str]) -> str:
    return f"layer {name!r} has the type {kind!r}, which recaffe cannot translate{suggestion(kind, types)}"


def _known_fields(text: str) -> Any:
    with contextlib.suppress(text_format.ParseError, ValueError, OverflowError, RecursionError):
        return text_format.Merge(text, caffe1_pb2.NetParameter(), allow_unknown_field=True)
    return None


def _why_unknown(text: str, error: str, types: Collection[str]) -> str | None:
    if not (unknown := _UNKNOWN_FIELD.match(error)):
        return None
    line, message, field = unknown.groups()
    if (message, field) == ("V1LayerParameter", "layer"):
        return "it is in Caffe's first format; rewrite it with Caffe's upgrade_net_proto_text"
    if (net := _known_fields(text)) is not None:
        if not (net.layer or net.layers):
            return f"it {_NO_LAYERS}"
        for layer in net.layer:
            if layer.type not in types:
                return unknown_layer(layer.name, layer.type, types)
    return (
        f"line {line}: {message} has no field {field!r}; if it is a fork's and changes no result, delete it"
    )


def parse_weights(data: bytes, label: str) -> dict[str, Any]:
    """The BlobProtos of a .caffemodel, by the name of their layer."""
    if data.startswith(b"\x89HDF"):
        raise FormatError(f"{label} is an HDF5 snapshot; load it in Caffe, and save it as a .caffemodel")
    net = _parse_binary(caffe1_pb2.Weights, data, label, ".caffemodel")
    if not (net.layer or net.layers):
        raise FormatError(f"{label} has no layers, so it is not a .caffemodel")
    return weights_by_layer(net)


def weights_by_layer(net: Any) -> dict[str, Any]:
    """The same, from a parsed net. A layer may be listed again, for another phase."""
    old = (x.layer if hasattr(x, "layer") and x.HasField("layer") else x for x in net.layers)
    return {
        layer.name.decode(errors="replace") if isinstance(layer.name, bytes) else layer.name: layer.blobs
        for layer in (*old, *net.layer)
        if layer.blobs
    }


def parse_binaryproto(data: bytes, label: str) -> Array:
    """The tensor in a .binaryproto, such as a mean image."""
    blob = _parse_binary(caffe1_pb2.BlobProto, data, label, ".binaryproto")
    try:
        return blob_array(blob)
    except FormatError as error:
        raise FormatError(f"{label} is not a whole .binaryproto: {error}") from None


def blob_array(blob: Any) -> Array:
    """A BlobProto's values as float32. They are read from the wire form, with no Python float for each."""
    packed = caffe1_pb2.PackedBlob.FromString(blob.SerializeToString())
    chunks, dtype = (packed.double_data, "<f8") if packed.double_data else (packed.data, "<f4")
    values = np.frombuffer(b"".join(chunks), dtype).astype(np.float32)
    four = (blob.num, blob.channels, blob.height, blob.width)
    shape = four if any(four) else tuple(blob.shape.dim)
    if min(shape, default=0) < 0 or len(shape) > 32 or math.prod(shape) != values.size or not values.size:
        raise FormatError(f"a blob of shape {shape} holds {values.size} values")
    return values.reshape(shape)


def _parse_binary(kind: Any, data: bytes, label: str, what: str) -> Any:
    if known := other_format(data):
        raise FormatError(f"{label} {known}")
    try:
        if data:
            return kind.FromString(data)
    except DecodeError:
        pass
    raise FormatError(f"{label} is truncated, damaged or not a {what} ({len(data)} bytes); {GET_IT_AGAIN}")
