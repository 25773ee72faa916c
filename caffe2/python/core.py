"""Building nets: operators, blob references, devices, scopes and gradients."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import _import_c_extension as C
from caffe2.python import scope, utils, workspace
from caffe2.python._devices import (
    InferBlobDevices,
    InferOpBlobDevices,
    InferOpBlobDevicesAsDict,
    InferOpDeviceAsBlobDevices,
    InjectCrossDeviceCopies,
    InjectDeviceCopiesAmongNets,
    InjectDeviceCopiesAmongNetsWithoutB2D,
    RemapEntry,
    copy_func_between_devices,
    device_equal,
    remap_input,
)
from caffe2.python._execution import (
    ExecutionStep,
    Plan,
    execution_step,
    scoped_execution_step,
    to_execution_step,
)
from caffe2.python._gradient_registry import IR, GradientRegistry, GradientSlice
from caffe2.python._nets import Net
from caffe2.python._python_operators import CreatePythonOperator
from caffe2.python._records import clone_and_bind_net
from caffe2.python._references import BlobReference, CreateOperator, ScopedBlobReference, ScopedName
from caffe2.python._rewiring import control_op_remap, recurrent_network_op_remap
from caffe2.python._ssa import get_op_ids_in_path, get_output_producers, get_ssa, get_undefined_blobs
from caffe2.python.scope import DeviceScope, NameScope
from recaffe import proto
from recaffe.operators import OPERATORS
from recaffe.runtime.graph.placement import ENGINES

__all__ = [
    "IR",
    "BlobReference",
    "C",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GetGlobalInitArgs",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "InferBlobDevices",
    "InferOpBlobDevices",
    "InferOpBlobDevicesAsDict",
    "InferOpDeviceAsBlobDevices",
    "InjectCrossDeviceCopies",
    "InjectDeviceCopiesAmongNets",
    "InjectDeviceCopiesAmongNetsWithoutB2D",
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "RemapEntry",
    "ScopedBlobReference",
    "ScopedName",
    "SetEnginePref",
    "SetGlobalEnginePref",
    "SetOpEnginePref",
    "SetPerOpEnginePref",
    "caffe2_pb2",
    "clone_and_bind_net",
    "control_op_remap",
    "copy_func_between_devices",
    "device_equal",
    "device_option_equal",
    "execution_step",
    "get_net_name",
    "get_op_ids_in_path",
    "get_output_producers",
    "get_ssa",
    "get_undefined_blobs",
    "output_to_list",
    "recurrent_network_op_remap",
    "remap_input",
    "scope",
    "scoped_execution_step",
    "to_execution_step",
    "utils",
    "workspace",
]

DataType = enum.IntEnum("DataType", proto.TensorProto.DataType.items())  # type: ignore[misc]

SetEnginePref = C.set_engine_pref
SetGlobalEnginePref = C.set_global_engine_pref
SetOpEnginePref = C.set_op_engine_pref
SetPerOpEnginePref = C.set_per_op_engine_pref

_REGISTERED_OPERATORS = OPERATORS.keys()  # scripts look here, private though it is
_init_arguments: list[str] = []


def GlobalInit(args: Sequence[str]) -> None:
    """Note Caffe2's flags, which change nothing here. The first is the program's name."""
    _init_arguments.extend(args[1:])
    C.global_init(args)


def GetGlobalInitArgs() -> list[str]:
    """The flags that `GlobalInit` was given."""
    return list(_init_arguments)


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """There is nothing to do, as an operator is known from the moment that it is registered."""


def get_net_name(netlike: Net | proto.NetDef) -> str:
    return workspace.GetNetName(netlike)


def output_to_list(op_output: Any) -> list[Any]:
    """What adding an operator gave, as a list."""
    return list(op_output) if isinstance(op_output, list | tuple) else [op_output]


def IsOperator(op_type: str) -> bool:
    return op_type in OPERATORS


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Whether the operator exists and the engine is one of recaffe's."""
    return IsOperator(op_type) and engine in (*ENGINES, "", "DEFAULT")


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
    *,
    cuda_gpu_id: int | None = None,
    hip_gpu_id: int | None = None,
) -> proto.DeviceOption:
    """`cuda_gpu_id` and `hip_gpu_id` are older names for `device_id`."""
    return proto.DeviceOption(
        device_type=device_type,
        device_id=cuda_gpu_id or hip_gpu_id or device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def device_option_equal(
    opt1: proto.DeviceOption | None,
    opt2: proto.DeviceOption | None,
    ignore_node_name: bool = True,
    ignore_random_seed: bool = True,
) -> bool:
    """Whether two options mean the same device. The CPU's `device_id` does not count."""
    if opt1 is None or opt2 is None:
        return opt1 is opt2
    fields = ["device_type"] + ["device_id"] * bool(opt1.device_type)
    fields += ["node_name"] * (not ignore_node_name) + ["random_seed"] * (not ignore_random_seed)
    return all(getattr(opt1, name) == getattr(opt2, name) for name in fields)
