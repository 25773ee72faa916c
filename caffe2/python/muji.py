"""Device options by name, and summing blobs across GPUs."""

from collections.abc import Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from recaffe.proto import DeviceOption, RecaffeError

__all__ = [
    "Allreduce",
    "Allreduce2",
    "Allreduce4",
    "Allreduce4Group2",
    "Allreduce8",
    "AllreduceFallback",
    "OnCPU",
    "OnGPU",
]


def OnCPU() -> DeviceOption:
    return DeviceOption(device_type=caffe2_pb2.CPU)


def OnGPU(gpu_id: int) -> DeviceOption:
    return DeviceOption(device_type=caffe2_pb2.CUDA, device_id=gpu_id)


def Allreduce(
    net: Any, blobs: Sequence[Any], reduced_affix: str = "_reduced", gpu_indices: Sequence[int] | None = None
) -> list[Any]:
    """The sum of the blobs, on each one's GPU, under its name with the affix."""
    gpus = range(len(blobs)) if gpu_indices is None else gpu_indices
    if len(gpus) != len(blobs):
        raise RecaffeError(f"there are {len(blobs)} blobs but {len(gpus)} GPUs")
    total = net.Sum(blobs, blobs[0] + reduced_affix, device_option=OnGPU(gpus[0]))
    others = zip(blobs[1:], gpus[1:])
    return [total, *(net.Copy(total, blob + reduced_affix, device_option=OnGPU(gpu)) for blob, gpu in others)]


# Caffe2 had a way for each topology.
Allreduce2 = Allreduce4 = Allreduce4Group2 = Allreduce8 = AllreduceFallback = Allreduce
