"""How an operator is to run: its device option, and its engine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recaffe.operators import operator_type
from recaffe.operators.registry import USER_DEFINITIONS
from recaffe.proto import DeviceError, DeviceOption, RecaffeError, caffe2_pb2

CPU, CUDA, HIP = caffe2_pb2.PROTO_CPU, caffe2_pb2.PROTO_CUDA, caffe2_pb2.PROTO_HIP
REFERENCE, NUMBA = "REFERENCE", "NUMBA"
ENGINES = (REFERENCE, NUMBA)

ON_THE_CPU = (CPU, caffe2_pb2.PROTO_MKLDNN, caffe2_pb2.PROTO_IDEEP)

EnginesByDevice = Mapping[int, Sequence[str]]


def inherited(outer: DeviceOption, inner: DeviceOption) -> DeviceOption:
    """An operator's option within a net's: field by field, and the operator's wins."""
    merged = DeviceOption()
    merged.CopyFrom(outer)
    merged.MergeFrom(inner)
    return merged


def device_name(device_type: int) -> str:
    names = {int(number): name.removeprefix("PROTO_") for name, number in caffe2_pb2.DeviceTypeProto.items()}
    return names.get(device_type, f"type {device_type}")


@dataclass
class EnginePreferences:
    """Engine names to try, by device type. Names that recaffe lacks, such as CUDNN, are passed over."""

    general: dict[int, list[str]] = field(default_factory=dict)
    by_operator: dict[tuple[int, str], list[str]] = field(default_factory=dict)

    def set_global(self, preferences: EnginesByDevice) -> None:
        """Replace the preferences that hold for all operators."""
        self.general = _checked(preferences)

    def set_per_operator(self, preferences: Mapping[int, Mapping[str, Sequence[str]]]) -> None:
        """Replace the preferences for particular operator types."""
        fresh = EnginePreferences()
        for device, by_type in preferences.items():
            for name, engines in by_type.items():
                fresh.set_for(name, {device: engines})
        self.by_operator = fresh.by_operator

    def set_for(self, type_name: str, preferences: EnginesByDevice) -> None:
        """Update the preferences for one operator type."""
        operator_type(type_name)
        self.by_operator |= {(device, type_name): names for device, names in _checked(preferences).items()}

    def choose(self, type_name: str, listed: str, device_type: int) -> str | None:
        """The engine for an operator whose own list is `listed`. None leaves it to the size of the work."""
        names = [name.strip() for name in listed.split(",")] if listed else []
        names += self.by_operator.get((device_type, type_name), []) + self.general.get(device_type, [])
        first = next((name for name in names if name in (*ENGINES, "", "DEFAULT")), None)
        return forced_engine() or (first if first in ENGINES else None)


def forced_engine() -> str | None:
    """With numba's compiler turned off, as for a debugger, there are no kernels."""
    can_compile = os.environ.get("NUMBA_DISABLE_JIT", "").strip() in ("", "0")
    return setting("RECAFFE_ENGINE", ENGINES) if can_compile else REFERENCE


def settings_key(preferences: EnginePreferences) -> str:
    """Differs whenever the same net might be compiled differently."""
    return f"{preferences} {forced_engine()} {os.environ.get('RECAFFE_GPU')} {len(USER_DEFINITIONS)}"


def _checked(preferences: EnginesByDevice) -> dict[int, list[str]]:
    for device, names in preferences.items():
        if int(device) not in (*ON_THE_CPU, CUDA, HIP):
            raise DeviceError(f"device {device_name(int(device))} has no engines")
        if isinstance(names, str):
            raise TypeError(f"engine preferences are lists of names, got {names!r}")
    return {int(device): list(names) for device, names in preferences.items()}


def setting(variable: str, choices: Sequence[str]) -> str | None:
    text = os.environ.get(variable)
    if not text:
        return None
    for choice in choices:
        if text.lower() == choice.lower():
            return choice
    raise RecaffeError(f"{variable} should be {' or '.join(choices)}, got {text!r}")
