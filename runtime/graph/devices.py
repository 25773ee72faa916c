"""Finding the device that serves a DeviceOption. A GPU is None where the CPU is meant."""

import functools
import importlib.util
import re
import warnings
from typing import Any

from recaffe.operators.backend.device import Device
from recaffe.proto import DeviceError, DeviceOption, caffe2_pb2
from recaffe.runtime.graph.placement import CUDA, HIP, ON_THE_CPU, device_name, setting

_USE_THE_CPU = "pass device='cpu' to Predictor or Workspace, or --device cpu on the command line"


def gpu_mode() -> str | None:
    return setting("RECAFFE_GPU", ("cpu", "emulate"))


def gpu_count() -> int:
    """The GPUs that nets can use. With RECAFFE_GPU=cpu that is none, though their options are served."""
    try:
        return _count()
    except DeviceError as error:
        if gpu_mode():
            raise
        # Scripts ask this before they choose the CPU, so a broken GPU install must not stop them.
        warnings.warn(str(error), stacklevel=2)
        return 0


def _count() -> int:
    if gpu_mode() == "emulate":
        from recaffe.operators.cuda.emulator import DEVICE_COUNT

        return DEVICE_COUNT
    return 0 if gpu_mode() or not (hardware := _hardware()) else int(hardware.census()[0])


def all_gpus() -> list[Device]:
    return [_device(gpu_mode(), index) for index in range(gpu_count())]


def parse_device(text: str) -> DeviceOption:
    """The option for "cpu", "cuda" or "cuda:1"."""
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,6}))?", text)
    if match is None:
        raise DeviceError(f"there is no device {text!r}; choose cpu, cuda or cuda:ID")
    if text == "cpu":
        return DeviceOption(device_type=caffe2_pb2.PROTO_CPU)
    return DeviceOption(device_type=CUDA, device_id=int(match[1] or 0))


def find_gpu(option: DeviceOption, override: str | None = None) -> Device | None:
    """The GPU for `option`, or an error that names the way out. `override` is a device that takes all."""
    option = parse_device(override) if override else option
    if option.device_type in ON_THE_CPU or (option.device_type in (CUDA, HIP) and gpu_mode() == "cpu"):
        return None
    kind = device_name(option.device_type)
    if option.device_type not in (CUDA, HIP):
        raise DeviceError(f"device {kind} is not supported; to use the CPU, {_USE_THE_CPU}")
    index, count = option.device_id or (option.hip_gpu_id if option.device_type == HIP else 0), _count()
    if not count:
        lack = (
            f"there is no GPU to serve it ({_hardware().census()[1] or 'CUDA found none'})"
            if _hardware()
            else "GPU support is not installed (recaffe[cuda])"
        )
        way_out = f"to run on the CPU, set RECAFFE_GPU=cpu, or {_USE_THE_CPU}"
        raise DeviceError(f"it asks for a {kind} device, and {lack}; {way_out}")
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU {index}; the ids are 0 to {count - 1}")
    return _device(gpu_mode(), index)


@functools.cache
def _device(mode: str | None, index: int) -> Device:
    if mode == "emulate":
        from recaffe.operators.cuda.emulator import Emulator

        return Emulator(index)
    return _hardware().Hardware(index)  # type: ignore[no-any-return]


@functools.cache
def _hardware() -> Any:
    """The module for real GPUs, if what it needs is installed."""
    if not all(map(importlib.util.find_spec, ("cupy", "numba_cuda"))):
        return None
    try:
        return importlib.import_module("recaffe.operators.cuda.hardware")
    except ImportError as error:
        raise DeviceError(
            f"GPU support is installed but does not load ({error}); RECAFFE_GPU=cpu uses the CPU"
        ) from None
