"""Reading and writing nets and other messages, in binary or text form."""

import codecs
import itertools
import os
import re
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from recaffe.proto.arguments import sub_nets
from recaffe.proto.atomic_write import AtomicFile, file_errors
from recaffe.proto.atomic_write import FilePath as FilePath
from recaffe.proto.caffe2_pb2 import NetDef
from recaffe.proto.errors import FormatError
from recaffe.proto.old_names import modernize
from recaffe.proto.sniffing import CAFFE_1, GET_IT_AGAIN, ONNX, is_caffe_1, is_onnx, other_format

M = TypeVar("M", bound=Message)
NetSource = NetDef | bytes | FilePath

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit on a message
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")
_UNKNOWN_FIELD = re.compile(r'has no field named "(\w+)"')


def load_net(source: NetSource) -> NetDef:
    """The net in a file or byte string, binary or text. A NetDef is returned as it is."""
    if isinstance(source, NetDef):
        return source
    if isinstance(source, bytes):
        return parse(NetDef, source, "the serialized net")
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"expected a NetDef, its bytes or a path, got {type(source).__name__}")
    data = read_file(source)
    if not data:
        raise FormatError(f"{source} is empty (0 bytes); {GET_IT_AGAIN}")
    return parse(NetDef, data, str(source))


def save_net(net: NetDef, path: FilePath) -> None:
    """Write a net: as text if the name ends in .pbtxt, .prototxt or .txt, else in binary."""
    as_text = Path(path).suffix in _TEXT_SUFFIXES
    write_file(path, text_format.MessageToString(net).encode() if as_text else net.SerializeToString())


def parse(kind: type[M], data: bytes, label: str) -> M:
    """Parse binary or text, whichever `data` is. `label` names it in errors."""
    text = _as_text(data)
    if known := other_format(data if text is None else text[:1024].encode()):
        raise FormatError(f"{label} {known}")
    if text is None:
        return parse_binary(kind, data, label)
    try:
        return _parse_text(kind, modernize(text), label)
    except (text_format.ParseError, RecursionError, ValueError, OverflowError) as error:
        fault = f"{label} is not a valid text {kind.__name__}: {str(error)[:300]}"
    try:
        return parse_binary(kind, data, label)  # a short binary message can be all printable
    except FormatError:
        raise FormatError(fault) from None


def parse_binary(kind: type[M], data: bytes, label: str) -> M:
    fault = f"{label} is truncated, damaged or not a Caffe2 {kind.__name__} ({len(data)} bytes)"
    fault += f"; {GET_IT_AGAIN}"
    if kind is NetDef and is_onnx(data):
        raise FormatError(f"{label} {ONNX}")
    try:
        message = kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(fault) from None
    if isinstance(message, NetDef) and is_caffe_1(message):
        raise FormatError(f"{label} {CAFFE_1}")
    if (data and not message.ListFields()) or (isinstance(message, NetDef) and not _has_text_names(message)):
        raise FormatError(fault)
    return message


def _parse_text(kind: type[M], text: str, label: str) -> M:
    """A field that the schema lacks has no number to be kept under, so it is left out, with a warning."""
    try:
        return text_format.Merge(text, kind())
    except text_format.ParseError as error:
        if not (unknown := _UNKNOWN_FIELD.search(str(error))):
            raise
        if kind is NetDef and re.search(r"^[ \t]*layers?[ :]*\{", text, re.MULTILINE):
            raise FormatError(f"{label} {CAFFE_1}") from None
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


def decode_text(data: bytes) -> str:
    """UTF-16 if it starts with that byte-order mark, and otherwise UTF-8, with or without one."""
    return data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")


def _as_text(data: bytes) -> str | None:
    """The decoded text, or None if the bytes are binary."""
    if not data.startswith(_UTF16_MARKS) and any(byte < 32 and byte not in b"\t\n\r" for byte in data[:1024]):
        return None
    try:
        return decode_text(data)
    except UnicodeDecodeError:
        return None
