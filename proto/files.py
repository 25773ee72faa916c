"""Reading and writing nets and other messages, in binary or text form."""

import codecs
import os
import uuid
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from recaffe.proto.caffe2_pb2 import NetDef
from recaffe.proto.errors import FormatError
from recaffe.proto.old_names import modernize

M = TypeVar("M", bound=Message)
FilePath = str | os.PathLike[str]
NetSource = NetDef | bytes | FilePath

_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")
_IMPOSTORS = {
    "version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull` to fetch it",
    "<!doctype html": "is a web page, not a model; download the raw file",
    "<html": "is a web page, not a model; download the raw file",
}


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
        raise FormatError(f"{source} is empty (0 bytes); copy or download it again")
    return parse(NetDef, data, str(source))


def save_net(net: NetDef, path: FilePath) -> None:
    """Write a net: as text if the name ends in .pbtxt, .prototxt or .txt, else in binary."""
    as_text = Path(path).suffix in _TEXT_SUFFIXES
    write_file(path, text_format.MessageToString(net).encode() if as_text else net.SerializeToString())


def parse(kind: type[M], data: bytes, label: str) -> M:
    """Parse binary or text, whichever `data` is. `label` names it in errors."""
    text = _as_text(data)
    for opening, fault in _IMPOSTORS.items():
        if text is not None and text.lstrip()[:40].lower().startswith(opening):
            raise FormatError(f"{label} {fault}")
    fault = f"{label} is truncated, damaged or not a Caffe2 {kind.__name__} ({len(data)} bytes)"
    if text is not None:
        try:
            return text_format.Merge(modernize(text), kind())
        except text_format.ParseError as error:
            fault = f"{label} is not a valid text {kind.__name__}: {str(error)[:300]}"
    try:
        message = kind.FromString(data)  # a short binary message can be all printable
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(fault) from None
    if data and not message.ListFields():
        raise FormatError(fault)
    return message


def read_file(path: FilePath) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


def write_file(path: FilePath, data: bytes) -> None:
    """Replace a file in one step, so that a reader or a crash never meets half of it."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror}") from None


def _as_text(data: bytes) -> str | None:
    """The decoded text, or None if the bytes are binary."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and any(byte < 32 and byte not in b"\t\n\r" for byte in data[:1024]):
        return None
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
