"""Conversions between protobuf messages and Python values."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from caffe2.proto import caffe2_pb2
from caffe2.python._nets import Net
from caffe2.python._references import BlobReference, ScopedName
from caffe2.python.scope import DeviceScope
from recaffe.operators import Array
from recaffe.operators.layout import channels_first, channels_last
from recaffe.proto import (
    Argument,
    DeviceOption,
    FormatError,
    OperatorDef,
    TensorProto,
    argument_value,
    from_tensor_proto,
    make_argument,
    to_tensor_proto,
)
from recaffe.proto.files import parse, read_file, write_file
from recaffe.runtime import Workspace

__all__ = [
    "ITERATION_MUTEX_NAME",
    "NCHW2NHWC",
    "NHWC2NCHW",
    "OPTIMIZER_ITERATION_NAME",
    "ArgsToDict",
    "BuildUniqueMutexIter",
    "Caffe2TensorToNumpyArray",
    "CaffeBlobToNumpyArray",
    "ConvertProtoToBinary",
    "DebugMode",
    "GetContentFromProto",
    "GetContentFromProtoString",
    "GetGPUMemoryUsageStats",
    "MakeArgument",
    "NumpyArrayToCaffe2Tensor",
    "OpAlmostEqual",
    "TryReadProtoWithClass",
    "debug",
    "raiseIfNotEqual",
]

OPTIMIZER_ITERATION_NAME = "optimizer_iteration"
ITERATION_MUTEX_NAME = "iteration_mutex"


def MakeArgument(key: str, value: Any) -> Argument:
    """An Argument, with the value in the field that suits its type."""
    return make_argument(key, value)


def ArgsToDict(args: Iterable[Argument]) -> dict[str, Any]:
    values = {argument.name: argument_value(argument) for argument in args}
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()
    }


def Caffe2TensorToNumpyArray(tensor: TensorProto) -> Array:
    return from_tensor_proto(tensor)


def NumpyArrayToCaffe2Tensor(arr: Array, name: str | None = None) -> TensorProto:
    return to_tensor_proto(arr, name)


def CaffeBlobToNumpyArray(blob: Any) -> Array:
    """The array in a Caffe 1 BlobProto, whose shape is in either of two forms."""
    shape = (blob.num, blob.channels, blob.height, blob.width) if blob.num else tuple(blob.shape.dim)
    return np.array(blob.data, np.float32).reshape(shape)


def NHWC2NCHW(tensor: Array) -> Array:
    return channels_first(tensor)


def NCHW2NHWC(tensor: Array) -> Array:
    return channels_last(tensor)


def OpAlmostEqual(op_a: OperatorDef, op_b: OperatorDef, ignore_fields: str | list[str] | None = None) -> bool:
    """Whether two operators are equal apart from the named fields."""
    ignored = [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or []
    a, b = ([(f.name, value) for f, value in op.ListFields() if f.name not in ignored] for op in (op_a, op_b))
    return a == b


def TryReadProtoWithClass(cls: type[Message], s: str | bytes) -> Message:
    """Parse text or binary."""
    return parse(cls, s.encode() if isinstance(s, str) else s, "the message")


def GetContentFromProto(obj: Message, function_map: Mapping[type[Message], Callable[[Any], Any]]) -> Any:
    """Apply the function for the message's type, if there is one."""
    return function_map[type(obj)](obj) if type(obj) in function_map else None


def GetContentFromProtoString(
    s: str | bytes, function_map: Mapping[type[Message], Callable[[Any], Any]]
) -> Any:
    """Apply the function for the first message type that `s` parses as."""
    for kind, function in function_map.items():
        try:
            message = TryReadProtoWithClass(kind, s)
        except FormatError:
            continue
        return function(message)
    raise FormatError(f"the message is none of {', '.join(kind.__name__ for kind in function_map)}")


def ConvertProtoToBinary(proto_class: type[Message], filename: str, out_filename: str) -> None:
    """Copy a file that holds a message, from text to binary."""
    write_file(out_filename, parse(proto_class, read_file(filename), filename).SerializeToString())


def GetGPUMemoryUsageStats() -> dict[str, Any]:
    """Bytes in use, and the most that have been. Where the CPU stands in for GPUs, they are the process's."""
    scratch = Workspace()
    scratch.run_operator_once(OperatorDef(type="GetGPUMemoryUsage", output=["usage"]))
    now, most = scratch.fetch_blob("usage")
    return {"total_by_gpu": now, "max_by_gpu": most, "total": now.sum(), "max_total": most.sum()}


def raiseIfNotEqual(a: Any, b: Any, msg: str) -> None:
    if a != b:
        raise ValueError(f"{msg}: {a} != {b}")


def BuildUniqueMutexIter(
    init_net: Net, net: Net, iter: str | None = None, iter_mutex: str | None = None, iter_val: int = 0
) -> BlobReference:
    """The iteration counter that all optimizers share. The first call adds the operators that keep it."""
    name = iter or OPTIMIZER_ITERATION_NAME
    for known in (name, ScopedName(name)):
        if init_net.BlobIsDefined(known):
            return init_net.GetBlobRef(known)
    cpu = DeviceOption(device_type=caffe2_pb2.CPU, device_id=0, extra_info=["device_type_override:cpu"])
    with DeviceScope(cpu):
        count: BlobReference = init_net.ConstantFill(
            [], name, shape=[1], value=iter_val, dtype=TensorProto.INT64
        )
        net.AtomicIter([init_net.CreateMutex([], iter_mutex or ITERATION_MUTEX_NAME), count], count)
    return count


class DebugMode:
    """Opens the debugger where a function fails, if there is a terminal to use it from."""

    @classmethod
    def run(cls, func: Callable[[], Any]) -> Any:
        try:
            return func()
        except Exception as error:
            if sys.stdin and sys.stdin.isatty():
                import pdb

                print(f"{type(error).__name__}: {error}", file=sys.stderr)
                pdb.post_mortem(error.__traceback__)
            raise


def debug(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function to run in `DebugMode`."""
    return functools.wraps(f)(lambda *args, **kwargs: DebugMode.run(lambda: f(*args, **kwargs)))
