"""Recognizing the files that people take for a Caffe2 model, to say what they have and what to do."""

import re
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from recaffe.proto.caffe2_pb2 import NetDef

ONNX = "looks like an ONNX model, not a Caffe2 net; convert it first"
CAFFE_1 = "is a Caffe 1 model, which has layers; convert it to a Caffe2 init net and predict net first"

_OPENINGS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull` to fetch it",
    rb"<(!doctype html|html|head|\?xml)": "is a web page, not a model; download the raw file",
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ": "is compressed; unpack it first",
    rb"PK\x03\x04": "is a zip archive or a PyTorch checkpoint; unpack or convert it first",
    rb"\x80[\x02-\x05][}\]c(\x95\x8a]": "is a Python pickle, which recaffe never loads",
}
_CAFFE_1_LAYER, _CAFFE_1_OLD_TYPE, _VARINT = 100, 5, 0


def impostor(opening: bytes) -> str | None:
    """What is wrong with a file that starts so, if it is plainly of another kind."""
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((fault for pattern, fault in _OPENINGS.items() if re.match(pattern, start, re.I)), None)


def is_onnx(data: bytes) -> bool:
    """Such a file starts with its version, where a NetDef has a name."""
    return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", data))


def is_caffe_1(net: NetDef) -> bool:
    """It parses as a NetDef, but its layers are in a field that NetDef lacks, or have numbered types."""
    if not net.op:
        return any(field.field_number == _CAFFE_1_LAYER for field in _unknown(net))
    return any((f.field_number, f.wire_type) == (_CAFFE_1_OLD_TYPE, _VARINT) for f in _unknown(net.op[0]))


def _unknown(message: Message) -> list[Any]:
    fields: Any = UnknownFieldSet(message)
    return list(fields)
