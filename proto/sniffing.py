"""Recognizing the files that people take for a Caffe2 model, to say what they have and what to do."""

import re
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from recaffe.proto.caffe2_pb2 import NetDef
from recaffe.proto.errors import FormatError

ONNX = (
    "is an ONNX model, not a Caffe2 net; give a command that file alone, under a name that ends in .onnx, "
    "or convert it with recaffe.runtime.onnx.from_onnx"
)
DATUM = "is a Caffe 1 Datum; read the database with ImageInput and use_caffe_datum=1"
GET_IT_AGAIN = "copy or download it again"

_BAD_DOWNLOADS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull` to fetch it",
    rb"<(!doctype html|html|head|\?xml)": "is a web page, not the file itself; download the raw file",
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ": "is compressed; unpack it first",
}
_OTHER_KINDS = {
    rb"PK\x03\x04": "is a zip archive or a PyTorch checkpoint; unpack or convert it first",
    rb"\x80[\x02-\x05][}\]c(\x95\x8a]": "is a Python pickle, which recaffe never loads",
    rb"\x93NUMPY": "is a NumPy array, not a net; a model is an init net and a predict net",
    rb"\xff\xd8\xff|\x89PNG": "is an image, not a net; a model is an init net and a predict net",
}
_CAFFE_1_LAYER, _CAFFE_1_OLD_TYPE, _VARINT = 100, 5, 0
# Field numbers and wire types: the pixels as bytes or floats; then three sizes, the label and `encoded`.
_DATUM_PIXELS = {(4, 2), (6, 2), (6, 5)}
_DATUM_FIELDS = _DATUM_PIXELS | {(number, _VARINT) for number in (1, 2, 3, 5, 7)}


class Caffe1Error(FormatError):
    """What was read as a NetDef is half of a Caffe 1 model. It keeps the bytes, as a pipe would not."""

    def __init__(self, label: str, data: bytes) -> None:
        advice = (
            "give its .prototxt and .caffemodel to a command or a Model, or convert it with caffe_translator"
        )
        super().__init__(f"{label} is part of a Caffe 1 model; {advice}")
        self.label, self.data = label, data

    def __reduce__(self) -> tuple[Any, ...]:
        return FormatError, self.args


def bad_download(data: bytes) -> str | None:
    """What is wrong with a file that only stands for the one that was wanted."""
    return _recognized(data, _BAD_DOWNLOADS)


def other_format(data: bytes) -> str | None:
    """What is wrong with a file that is plainly not a model."""
    return _recognized(data, _BAD_DOWNLOADS | _OTHER_KINDS)


def _recognized(data: bytes, openings: dict[bytes, str]) -> str | None:
    start = data[:1024].removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((fault for pattern, fault in openings.items() if re.match(pattern, start, re.I)), None)


def is_onnx(data: bytes) -> bool:
    """Such a file starts with its version, where a NetDef has a name."""
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", data))


def is_caffe_1(net: NetDef) -> bool:
    """It parses as a NetDef, but its layers are in a field that NetDef lacks, or have numbered types."""
    if not net.op:
        return any(field.field_number == _CAFFE_1_LAYER for field in _unknown(net))
    return any((f.field_number, f.wire_type) == (_CAFFE_1_OLD_TYPE, _VARINT) for f in _unknown(net.op[0]))


def is_datum(data: bytes) -> bool:
    """Whether a well-formed message is a record of Caffe 1's training data."""
    fields = {(field.field_number, field.wire_type) for field in _unknown(Empty.FromString(data))}
    return fields <= _DATUM_FIELDS and not fields.isdisjoint(_DATUM_PIXELS)


def _unknown(message: Message) -> list[Any]:
    fields: Any = UnknownFieldSet(message)
    return list(fields)
