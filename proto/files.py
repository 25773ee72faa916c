"""Reading and writing nets and other messages, in binary or text form."""

import itertools
import json
import os
import re
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from recaffe.proto.arguments import sub_nets
from recaffe.proto.atomic_write import AtomicFile, file_errors
from recaffe.proto.atomic_write import FilePath as FilePath
from recaffe.proto.caffe2_pb2 import NetDef
from recaffe.proto.errors import FormatError
from recaffe.proto.old_names import modernize
from recaffe.proto.sniffing import (
    DATUM,
    GET_IT_AGAIN,
    ONNX,
    Caffe1Error,
    bad_download,
    is_caffe_1,
    is_datum,
    is_onnx,
    other_format,
)
from recaffe.proto.text import decode_text

M = TypeVar("M", bound=Message)
NetSource = NetDef | bytes | FilePath

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit on a message
MAX_NESTING = 24  # of sub-nets
TOO_DEEP = f"sub-nets are nested more than {MAX_NESTING} deep"
# A control byte near the start, unless a byte-order mark says that it is half a character.
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff).{0,1023}?[\x00-\x08\x0e-\x1f]", re.DOTALL)
_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")
_UNKNOWN_FIELD = re.compile(r'has no field named "(\w+)"')


def is_binary(data: bytes) -> bool:
    return bool(_BINARY.match(data))


def load_net(source: NetSource, encoding: str | None = None) -> NetDef:
    """The net in a file or byte string, binary or text. A NetDef is returned as it is."""
    if isinstance(source, NetDef):
        return source
    if isinstance(source, bytes):
        return parse(NetDef, source, "the serialized net", encoding)
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"expected a NetDef, its bytes or a path, got {type(source).__name__}")
    data = read_file(source)
    if not data:
        raise FormatError(f"{source} is empty (0 bytes); {GET_IT_AGAIN}")
    return parse(NetDef, data, str(source), encoding)


def save_net(net: NetDef, path: FilePath) -> None:
    """Write a net: as text if the name ends in .pbtxt, .prototxt or .txt, else in binary."""
    as_text = Path(path).suffix in _TEXT_SUFFIXES
    write_file(path, text_format.MessageToString(net).encode() if as_text else net.SerializeToString())


def parse(kind: type[M], data: bytes, label: str, encoding: str | None = None) -> M:
    """Parse binary or text, whichever `data` is. `label` names it in errors."""
    _refuse_other_format(data, label)
    if _BINARY.match(data):
        return parse_binary(kind, data, label)
    try:
        text = decode_text(data, label, encoding)
        _refuse_other_format(text[:1024].encode(errors="replace"), label)
        return _parse_text(kind, modernize(text), label, data)
    except Caffe1Error:
        raise
    except FormatError as error:
        fault = str(error)
    except RecursionError:
        fault = f"{label} cannot be read: {TOO_DEEP}"
    except (text_format.ParseError, ValueError, OverflowError) as error:
        fault = f"{label} is not a valid text {kind.__name__}: {str(error)[:300]}"
    try:
        return parse_binary(kind, data, label)  # a short binary message can be all printable
    except FormatError:
        raise FormatError(fault) from None


def _refuse_other_format(data: bytes, label: str) -> None:
    if known := other_format(data):
        raise FormatError(f"{label} {known}")


def parse_binary(kind: type[M], data: bytes, label: str) -> M:
    fault = f"{label} is truncated, damaged or not a Caffe2 {kind.__name__} ({len(data)} bytes)"
    fault += f"; {GET_IT_AGAIN}"
    if kind is NetDef and is_onnx(data):
        raise FormatError(f"{label} {ONNX}")
    try:
        message = kind.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        is_deep = "depth" in str(error).lower()  # protobuf's own limit, which is above ours
        raise FormatError(f"{label} cannot be read: {TOO_DEEP}" if is_deep else fault) from None
    if isinstance(message, NetDef) and is_caffe_1(message):
        raise Caffe1Error(label, data)
    if (data and not message.ListFields()) or (isinstance(message, NetDef) and not _has_text_names(message)):
        raise FormatError(f"{label} {DATUM}" if is_datum(data) else fault)
    return message


def _parse_text(kind: type[M], text: str, label: str, data: bytes) -> M:
    """A field that the schema lacks has no number to be kept under, so it is left out, with a warning."""
    try:
        return text_format.Merge(text, kind())
    except text_format.ParseError as error:
        if not (unknown := _UNKNOWN_FIELD.search(str(error))):
            raise
        if kind is NetDef and re.search(r"(?m)(^|[\s}])layers?\s*(:\s*)?[{<\[]", text):
            raise Caffe1Error(label, data) from None
        message = text_format.Merge(text, kind(), allow_unknown_field=True)
        if not (message.op if isinstance(message, NetDef) else message.ListFields()):
            raise
        warnings.warn(
            f"{label} has unknown fields, which are left out; the first is {unknown[1]!r}", stacklevel=2
        )
        return message


def _has_text_names(net: NetDef) -> bool:
    """protobuf gives a name that is not UTF-8 as bytes."""
    names = [net.name, net.type, *net.external_input, *net.external_output]
    inner: list[NetDef] = []
    for op in net.op:
        names += [op.type, op.name, op.engine, *op.input, *op.output]
        for argument in op.arg:
            names.append(argument.name)
            inner += sub_nets(argument)
    return all(isinstance(name, str) for name in names) and all(map(_has_text_names, inner))


def read_file(path: FilePath) -> bytes:
    with file_errors("read", path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe, which may never end
        data = b"" if size > MAX_FILE_BYTES else file.read(size) if size else _drained(file)
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise FormatError(f"{path} is over the limit of 2 GiB for one file; larger weights go in a database")
    return data


def _drained(pipe: BinaryIO) -> bytes:
    pieces = iter(partial(pipe.read, 2**20), b"")
    return b"".join(itertools.islice(pieces, MAX_FILE_BYTES // 2**20 + 1))


def write_file(path: FilePath, data: bytes) -> None:
    """Replace a file in one step."""
    with file_errors("write", path), closing(AtomicFile(path)) as pending:
        pending.file.write(data)
        pending.publish()


def read_text(path: FilePath, expected: str, encoding: str | None = None) -> str:
    """`expected` says what the file should be, in case it is binary."""
    return as_text(read_file(path), path, expected, encoding)


def as_text(data: bytes, path: FilePath, expected: str, encoding: str | None = None) -> str:
    if fault := bad_download(data):
        raise FormatError(f"{path} {fault}")
    if not encoding and _BINARY.match(data) and b"\0" in data:
        raise FormatError(f"{path} is not {expected}: it is binary, or needs its --encoding named")
    return decode_text(data, str(path), encoding)


def read_json(path: FilePath, encoding: str | None = None) -> Any:
    try:
        data = json.loads(read_text(path, "valid JSON", encoding))
        json.dumps(data, ensure_ascii=False).encode()  # an escape may stand for half a character
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deep" if isinstance(error, RecursionError) else error
        raise FormatError(f"{path} is not valid JSON: {cause}") from None
    return data
