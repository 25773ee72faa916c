"""Feeding, running and fetching in the current workspace."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import Message

from caffe2.proto import caffe2_pb2
from caffe2.python import _import_c_extension, scope
from caffe2.python._costs import Cost, cost_of
from caffe2.python._handles import NAMED, Int8Tensor, as_message, as_plan
from caffe2.python._references import OBSERVERS, BlobReference
from caffe2.python._transforms import ApplyTransform, ApplyTransformIfFaster
from recaffe.operators import Spec
from recaffe.operators.quantized import quantization_of
from recaffe.proto import DeviceOption, NetDef, OperatorDef, TensorProto, load_net
from recaffe.proto.tensors import data_type, numpy_type
from recaffe.runtime.graph.parsing import parse_operator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor
from recaffe.runtime.inference import infer_shapes

__all__ = [
    "ApplyTransform",
    "ApplyTransformIfFaster",
    "BenchmarkNet",
    "BenchmarkNetOnce",
    "Blobs",
    "C",
    "Cost",
    "CreateBlob",
    "CreateNet",
    "CurrentWorkspace",
    "DeserializeBlob",
    "FeedBlob",
    "FeedImmediate",
    "FetchBlob",
    "FetchBlobs",
    "FetchDLPack",
    "FetchImmediate",
    "FetchInt8Blob",
    "FetchInt8BlobRealVal",
    "GetBlobSizeBytes",
    "GetCUDAVersion",
    "GetCuDNNVersion",
    "GetCudaPeerAccessPattern",
    "GetGpuPeerAccessPattern",
    "GetNameScope",
    "GetNetName",
    "GetOperatorCost",
    "GlobalInit",
    "GpuDeviceType",
    "HasBlob",
    "ImmediateBlobs",
    "InferShapesAndTypes",
    "Int8Tensor",
    "IsImmediate",
    "Nets",
    "NumCudaDevices",
    "NumGpuDevices",
    "Predictor",
    "RegisteredOperators",
    "ResetBlob",
    "ResetWorkspace",
    "RootFolder",
    "RunNet",
    "RunNetOnce",
    "RunOperatorImmediate",
    "RunOperatorMultiple",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "RunPlan",
    "RunPlanInBackground",
    "SerializeBlob",
    "StartImmediate",
    "StopImmediate",
    "StringifyBlobName",
    "StringifyNetName",
    "StringifyProto",
    "SwitchWorkspace",
    "Workspace",
    "WorkspaceGuard",
    "Workspaces",
    "blobs",
    "has_fbgemm",
    "has_hip_support",
    "is_asan",
]

BlobName = str | bytes | BlobReference

C = _import_c_extension
Workspace = C.Workspace
Blobs = C.blobs
BenchmarkNet = C.benchmark_net
BenchmarkNetOnce = C.benchmark_net_once
CurrentWorkspace = C.current_workspace
GetBlobSizeBytes = C.get_blob_size_bytes
GlobalInit = C.global_init
Nets = C.nets
RegisteredOperators = C.registered_operators
RootFolder = C.root_folder
SwitchWorkspace = C.switch_workspace
Workspaces = C.workspaces

has_hip_support, has_fbgemm, is_asan = C.has_hip_support, C.has_fbgemm, C.is_asan
__getattr__ = C.__getattr__  # for has_gpu_support and has_cuda_support
GpuDeviceType = caffe2_pb2.CUDA
NumCudaDevices = NumGpuDevices = C.num_cuda_devices


def GetCUDAVersion() -> int:
    """Always 0: recaffe is not built against a toolkit."""
    return 0


def GetCuDNNVersion() -> int:
    """Always 0: recaffe does not use cuDNN."""
    return 0


def GetGpuPeerAccessPattern() -> Any:
    """Which GPUs can read each other's memory. Here each reads only its own."""
    return np.eye(NumGpuDevices(), dtype=bool)


GetCudaPeerAccessPattern = GetGpuPeerAccessPattern  # its earlier name


def StringifyBlobName(name: BlobName) -> str:
    assert isinstance(name, BlobName), f"expected a string or BlobReference, got {type(name).__name__}"
    return name.decode() if isinstance(name, bytes) else str(name)


def StringifyNetName(name: Any) -> str:
    assert isinstance(name, str | bytes) or hasattr(name, "Name"), (
        f"expected a string or Net, got {type(name).__name__}"
    )
    return StringifyBlobName(name) if isinstance(name, str | bytes) else str(name.Name())


def GetNetName(net: Any) -> str:
    return net.name if isinstance(net, NetDef) else StringifyNetName(net)


def StringifyProto(obj: Any) -> bytes:
    """The serialized form of a message or of a builder such as core.Net."""
    message = _message(obj)
    return message if isinstance(message, bytes) else message.SerializeToString()


def _message(obj: Any) -> Message | bytes:
    message = as_message(obj)
    if not isinstance(message, Message | bytes):
        raise ValueError(f"expected a protobuf message, its bytes or a builder, got {type(obj).__name__}")
    return message


def GetNameScope() -> str:
    return scope.CurrentNameScope()


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Drop all blobs and nets. A root folder that is given is created."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
    return C.reset_workspace(root_folder or C.root_folder())


@contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    """Work in another workspace, creating it if need be, and switch back however the block ends."""
    outer = CurrentWorkspace()
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(outer)


def HasBlob(name: BlobName) -> bool:
    return C.has_blob(StringifyBlobName(name))


def CreateBlob(name: BlobName) -> bool:
    """Make an unwritten blob. One that exists keeps its value."""
    return C.create_blob(StringifyBlobName(name))


def ResetBlob(name: BlobName) -> None:
    """Drop a blob's value, and keep its name."""
    C.reset_blob(StringifyBlobName(name))


def FeedBlob(name: BlobName, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Store a copy of `arr`. The device is by default that of the current scope."""
    # A small net takes no longer than a few calls, so this, RunNet and FetchBlob make no more than they must.
    current, name = NAMED.workspaces[NAMED.current], name if type(name) is str else StringifyBlobName(name)
    feed = current.inner.feed_blob if type(arr) is np.ndarray else current.feed_blob
    feed(name, arr, device_option or scope._scopes.device)
    return True


def FetchBlob(name: BlobName) -> Any:
    """A copy of a blob: an array, or bytes for a string."""
    return NAMED.workspaces[NAMED.current].fetch_blob(name if type(name) is str else StringifyBlobName(name))


def FetchInt8Blob(name: BlobName) -> Int8Tensor:
    """A quantized blob's integers, scale and zero point."""
    return C.current().fetch_int8_blob(StringifyBlobName(name))


def FetchInt8BlobRealVal(name: BlobName) -> Any:
    """The float32 values that a quantized blob stands for."""
    data, scale, zero_point = FetchInt8Blob(name)
    return (data.astype(np.int64) - zero_point).astype(np.float32) * np.float32(scale)


def FetchDLPack(name: BlobName) -> Any:
    """A copy of a blob on the device where it lives, for `torch.from_dlpack` and the like."""
    return C.current().inner.fetch_dlpack(StringifyBlobName(name))


def FetchBlobs(names: Iterable[BlobName]) -> list[Any]:
    return [FetchBlob(name) for name in names]


def SerializeBlob(name: BlobName) -> bytes:
    """A blob as a serialized BlobProto."""
    return C.serialize_blob(StringifyBlobName(name))


def DeserializeBlob(name: BlobName, data: bytes) -> None:
    C.deserialize_blob(StringifyBlobName(name), data)


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[BlobName] | None = None) -> bool:
    """Keep a net under its name, for `RunNet`. `input_blobs` are created first."""
    for name in input_blobs or ():
        CreateBlob(name)
    return C.create_net(_message(net), overwrite)


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net, given as itself or by name. A failure raises, whatever `allow_fail` says."""
    NAMED.workspaces[NAMED.current].inner.run_net(
        name if type(name) is str else StringifyNetName(name), num_iter
    )
    return True


def RunNetOnce(net: Any) -> bool:
    """Run a net without keeping it."""
    return C.run_net_once(_message(net))


def RunOperatorOnce(operator: Any) -> bool:
    return C.run_operator_once(_message(operator))


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    return all(map(RunOperatorOnce, operators))


def RunOperatorMultiple(operator: Any, num_runs: int) -> bool:
    return RunOperatorsOnce([operator] * num_runs)


def RunPlan(plan_or_step: Any) -> bool:
    """Run a Plan, or an ExecutionStep with the nets that it names."""
    return C.run_plan(_message(as_plan(plan_or_step)))


def RunPlanInBackground(plan_or_step: Any) -> C.BackgroundPlan:
    return C.run_plan_in_background(StringifyProto(as_plan(plan_or_step)))


def Predictor(
    init_net: Any, predict_net: Any, *, device: str | None = None, allow_files: bool = False
) -> C.Predictor:
    """A model to call with `run`, in a child of the current workspace."""
    return C.Predictor(as_message(init_net), as_message(predict_net), device=device, allow_files=allow_files)


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Each blob's shape and DataType, starting from the given dimensions or else from the workspace.

    As in Caffe2, a blob whose type is not given is reported as float, even where it has to be an integer.
    """
    definitions, untyped = [load_net(as_message(net)) for net in nets], set[str]()
    if blob_dimensions is None:
        blobs = (blob for blob in map(C.current().inner.blob, Blobs()) if blob.content is not UNWRITTEN)
        # A shape rule may read values, but a deferred blob is not computed for that.
        known = {
            b.name: Spec.of(b.content.array) if isinstance(b.content, Tensor) else b.spec() for b in blobs
        }
    else:
        types = {str(name): number for name, number in (blob_types or {}).items()}
        known = {
            str(name): Spec(tuple(map(int, shape)), numpy_type(types.get(str(name), TensorProto.FLOAT)))
            for name, shape in blob_dimensions.items()
        }
        untyped = known.keys() - types.keys()
    specs = {
        name: spec
        for name, spec in infer_shapes(definitions, known, untyped).items()
        if spec.dtype not in ("u4", "u8")
    }
    return {name: list(s.shape) for name, s in specs.items()}, {
        name: data_type(q.storage if (q := quantization_of(s.dtype)) else s.dtype)
        for name, s in specs.items()
    }


def GetOperatorCost(operator: Any, blobs: Iterable[BlobName]) -> Cost:
    """An operator's nominal work, with the named blobs as its inputs."""
    definition = OperatorDef.FromString(StringifyProto(operator))
    op = parse_operator(definition)
    inputs = [Spec.of(np.asarray(C.current().inner.fetch_blob(StringifyBlobName(name)))) for name in blobs]
    op.signature.check_counts(len(inputs), len(definition.output))
    outputs = op.output_specs(inputs)[: len(definition.output)]
    return cost_of(op, inputs, outputs)


_IMMEDIATE = "_CAFFE2_IMMEDIATE"
_immediate_root_folder = ""


def IsImmediate() -> bool:
    return bool(_immediate_root_folder)


def StartImmediate(i_know: bool = False) -> None:
    """For debugging: run each operator as it is built, in a workspace apart with a temporary root folder."""
    global _immediate_root_folder
    StopImmediate()
    _immediate_root_folder = tempfile.mkdtemp()
    with WorkspaceGuard(_IMMEDIATE):
        ResetWorkspace(_immediate_root_folder)
    OBSERVERS.append(RunOperatorImmediate)


def StopImmediate() -> None:
    global _immediate_root_folder
    if IsImmediate():
        OBSERVERS.remove(RunOperatorImmediate)
        with WorkspaceGuard(_IMMEDIATE):
            C.reset_workspace()
        shutil.rmtree(_immediate_root_folder)
        _immediate_root_folder = ""


# As a decorator, the guard holds for each call.
ImmediateBlobs = WorkspaceGuard(_IMMEDIATE)(Blobs)
FeedImmediate = WorkspaceGuard(_IMMEDIATE)(FeedBlob)
FetchImmediate = WorkspaceGuard(_IMMEDIATE)(FetchBlob)
RunOperatorImmediate = WorkspaceGuard(_IMMEDIATE)(RunOperatorOnce)


class _BlobDict:
    """The current workspace as a dictionary."""

    def __getitem__(self, name: BlobName) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: BlobName, value: Any) -> None:
        FeedBlob(name, value)

    def __contains__(self, name: BlobName) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())


blobs = _BlobDict()
