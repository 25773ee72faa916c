"""Python values to and from Argument messages."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from google.protobuf.message import Message

from recaffe.proto.caffe2_pb2 import Argument, NetDef, TensorProto
from recaffe.proto.tensors import Array

# `floats` is not packed: on the wire each value follows a one-byte tag.
_TAGGED_FLOAT = np.dtype([("tag", np.uint8), ("value", "<f4")])
_FLOATS_TAG = Argument.FLOATS_FIELD_NUMBER << 3 | 5


def make_argument(name: str, value: Any) -> Argument:
    """An Argument with `value` in the field that its type calls for."""
    argument = Argument(name=name)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        argument.MergeFromString(_encode_floats(value))
        return argument
    if isinstance(value, np.ndarray | np.generic):
        value = value.ravel().tolist() if isinstance(value, np.ndarray) else value.item()
    if isinstance(value, Integral):
        argument.i = int(value)
    elif isinstance(value, Real):
        argument.f = float(value)
    elif isinstance(value, NetDef):
        argument.n.CopyFrom(value)
    elif isinstance(value, str | bytes | Message):
        argument.s = _as_bytes(value)
    elif isinstance(value, Iterable):
        _set_list(argument, [item.item() if isinstance(item, np.generic) else item for item in value])
    else:
        raise ValueError(f"argument {name!r} cannot hold a {type(value).__name__}")
    return argument


def argument_value(argument: Argument) -> Any:
    """What an Argument holds: a scalar, a message, a list, or for `floats` a float32 array."""
    for field in ("f", "i", "s", "n", "t"):
        if argument.HasField(field):
            return getattr(argument, field)
    if argument.floats:
        return _decode_floats(argument)
    return list(argument.ints or argument.strings or argument.nets or argument.tensors)


def sub_nets(argument: Argument) -> list[NetDef]:
    """The nets that an Argument holds, in either field."""
    return [argument.n, *argument.nets] if argument.HasField("n") else list(argument.nets)


def _set_list(argument: Argument, items: list[Any]) -> None:
    if all(isinstance(item, Integral) for item in items):
        argument.ints.extend(map(int, items))
    elif all(isinstance(item, Real) for item in items):
        argument.floats.extend(map(float, items))
    elif all(isinstance(item, NetDef) for item in items):
        argument.nets.extend(items)
    elif all(isinstance(item, TensorProto) for item in items):
        argument.tensors.extend(items)
    elif all(isinstance(item, str | bytes | Message) for item in items):
        argument.strings.extend(map(_as_bytes, items))
    else:
        kinds = sorted({type(item).__name__ for item in items})
        raise ValueError(f"argument {argument.name!r} cannot hold a list of {' and '.join(kinds)}")


def _as_bytes(value: str | bytes | Message) -> bytes:
    if isinstance(value, Message):
        return value.SerializeToString()
    return value.encode() if isinstance(value, str) else value


def _encode_floats(values: Array) -> bytes:
    records = np.empty(values.size, _TAGGED_FLOAT)
    records["tag"], records["value"] = _FLOATS_TAG, values.ravel()
    return records.tobytes()


def _decode_floats(argument: Argument) -> Array:
    """Weights come this way, so read them from the wire form and make no Python float for each."""
    wire, count = argument.SerializeToString(), len(argument.floats)
    start = Argument(name=argument.name).ByteSize()
    if len(wire) != start + count * _TAGGED_FLOAT.itemsize:
        return np.fromiter(argument.floats, np.float32, count)
    return np.frombuffer(wire, _TAGGED_FLOAT, count, start)["value"].astype(np.float32)
