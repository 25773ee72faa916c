"""Device options by name. The reductions across GPUs are missing."""

from caffe2.proto import caffe2_pb2
from recaffe.proto import DeviceOption

__all__ = ["OnCPU", "OnGPU"]


def OnCPU() -> DeviceOption:
    return DeviceOption(device_type=caffe2_pb2.CPU)


def OnGPU(gpu_id: int) -> DeviceOption:
    return DeviceOption(device_type=caffe2_pb2.CUDA, device_id=gpu_id)
