"""Caffe2's schema, and reading and writing nets and tensors."""

from recaffe.proto.arguments import argument_value, make_argument
from recaffe.proto.caffe2_pb2 import Argument, BlobProto, DeviceOption, NetDef, OperatorDef, TensorProto
from recaffe.proto.errors import DeviceError, FormatError, OperatorError, RecaffeError, WorkspaceError
from recaffe.proto.files import NetSource, load_net, save_net
from recaffe.proto.old_names import alias_cuda_gpu_id
from recaffe.proto.tensors import from_tensor_proto, to_tensor_proto

alias_cuda_gpu_id()

__all__ = [
    "Argument",
    "BlobProto",
    "DeviceError",
    "DeviceOption",
    "FormatError",
    "NetDef",
    "NetSource",
    "OperatorDef",
    "OperatorError",
    "RecaffeError",
    "TensorProto",
    "WorkspaceError",
    "argument_value",
    "from_tensor_proto",
    "load_net",
    "make_argument",
    "save_net",
    "to_tensor_proto",
]
