"""Where a net's blobs live, and the copies between devices. Scripts reach these through `core`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from caffe2.python._nets import Net
from caffe2.python._references import BlobReference
from recaffe.proto import DeviceOption, NetDef, OperatorDef, RecaffeError, caffe2_pb2
from recaffe.runtime.graph.parsing import TO_THE_CPU
from recaffe.runtime.graph.placement import device_name

Devices = dict[str, DeviceOption]

_GPUS = (caffe2_pb2.PROTO_CUDA, caffe2_pb2.PROTO_HIP)
# The input or output that is on the CPU wherever the operator runs: what is copied, a count or sizes.
_CPU_INPUT = {"CopyCPUToGPU": 0, "CopyFromCPUInput": 0, "LearningRate": 0, "Split": 1, "SplitByLengths": 1}
_CPU_INPUT |= {"Adam": 5, "DecayAdagrad": 5, "SparseAdam": 6, "RowWiseSparseAdam": 6}
_CPU_INPUT |= {"SmartDecaySparseAdam": 7, "WeightScale": 1}
_CPU_OUTPUT = dict.fromkeys(TO_THE_CPU, 0) | {"Concat": 1}


class RemapEntry(NamedTuple):
    """A blob and a device, as the key for the name of its copy there."""

    blob: str
    device: DeviceOption

    def __hash__(self) -> int:
        return hash((self.blob, self.device.device_type, self.device.device_id))


def _devices(op: OperatorDef, names: Iterable[str], on_cpu: int | None) -> list[DeviceOption]:
    own = op.device_option.SerializeToString()
    return [DeviceOption.FromString(b"" if index == on_cpu else own) for index, _ in enumerate(names)]


def InferOpBlobDevices(op: OperatorDef) -> tuple[list[DeviceOption], list[DeviceOption]]:
    """The device of each input and of each output."""
    return _devices(op, op.input, _CPU_INPUT.get(op.type)), _devices(op, op.output, _CPU_OUTPUT.get(op.type))


def InferOpDeviceAsBlobDevices(op: OperatorDef) -> tuple[list[DeviceOption], list[DeviceOption]]:
    """The operator's own device, for each input and each output."""
    return _devices(op, op.input, None), _devices(op, op.output, None)


def InferOpBlobDevicesAsDict(op: OperatorDef) -> tuple[Devices, Devices]:
    """`InferOpBlobDevices`, by blob name."""
    inputs, outputs = InferOpBlobDevices(op)
    return dict(zip(op.input, inputs)), dict(zip(op.output, outputs))


def InferBlobDevices(net: Net) -> Devices:
    """The device of the last operator that writes each blob."""
    return {name: op.device_option for op in net.Proto().op for name in op.output}


def device_equal(src: DeviceOption, dst: DeviceOption) -> bool:
    return (src.device_type, src.device_id) == (dst.device_type, dst.device_id)


def remap_input(op: OperatorDef, blob_name_remapping: Mapping[str, str]) -> None:
    op.input[:] = [blob_name_remapping.get(name, name) for name in op.input]


def copy_func_between_devices(src: DeviceOption, dst: DeviceOption) -> Callable[..., Any] | None:
    """A function of a net and two blobs that adds the copy, or None if none is needed."""
    kinds = ["GPU" if d.device_type in _GPUS else device_name(d.device_type) for d in (src, dst)]
    if kinds == ["CPU", "CPU"] or device_equal(src, dst):
        return None
    if not {"CPU", "GPU"}.issuperset(kinds):
        raise RecaffeError(f"no operator copies from {kinds[0]} to {kinds[1]}")
    op_type = "Copy" if kinds[0] == kinds[1] else f"Copy{kinds[0]}To{kinds[1]}"
    device = dst if kinds[1] == "GPU" else src
    return lambda net, *blobs, **kwargs: getattr(net, op_type)(*blobs, device_option=device, **kwargs)


class _Injector:
    """Adds operators to a net, with a copy before each that reads a blob of another device."""

    def __init__(self, net: Net, homes: Devices, copies: dict[RemapEntry, str]) -> None:
        self.net, self.homes, self.copies = net, homes, copies
        self.moved: dict[str, str] = {}  # the blobs whose latest value was written in place to a copy
        self.places = {(key.device.device_type, key.device.device_id): key.device for key in copies}

    def add(self, op: OperatorDef, inputs: list[DeviceOption], outputs: list[DeviceOption]) -> None:
        reads = [self._on(device, name) for name, device in zip(op.input, inputs)]
        in_place = dict(zip(op.input, reads))
        for name, device in zip(op.output, outputs):
            self.moved[name] = in_place.get(name, name)
            self.homes[self.moved[name]] = device
            for place in self.places.values():
                self.copies.pop(RemapEntry(name, place), None)
        self.net.AddExternalInput(
            *(name for name in dict.fromkeys(reads) if not self.net.BlobIsDefined(name))
        )
        placed = OperatorDef.FromString(op.SerializeToString())
        placed.input[:], placed.output[:] = reads, [self.moved[name] for name in op.output]
        self.net.extend_ops([placed])

    def _on(self, device: DeviceOption, name: str) -> str:
        """The blob that holds the present value of `name` on that device."""
        source = self.moved.get(name, name)
        copy = copy_func_between_devices(self.homes.setdefault(source, device), device)
        if copy is None:
            return source
        key = RemapEntry(name, self.places.setdefault((device.device_type, device.device_id), device))
        if key not in self.copies:
            self.copies[key] = f"{name}_gpu_{device.device_id}" if device.device_type else f"{name}_cpu"
            self.homes[self.copies[key]] = device
            copy(self.net, BlobReference(source), BlobReference(self.copies[key]))
        return self.copies[key]


def InjectCrossDeviceCopies(
    net: Net,
    blob_to_device: Devices | None = None,
    blob_remap: dict[RemapEntry, str] | None = None,
    placeHolderOps: Iterable[str] | None = None,
) -> tuple[Net, Devices]:
    """A net that copies each blob to the device that reads it, and where all blobs then are.

    An input that `blob_to_device` lacks is where it is first read. `blob_remap` records the copies.
    """
    empty = NetDef.FromString(net.Proto().SerializeToString())
    empty.name += "_cross_device"
    del empty.op[:]
    homes, copies = {} if blob_to_device is None else blob_to_device, {} if blob_remap is None else blob_remap
    injector, placeholders = _Injector(Net(empty, inplace=True), homes, copies), set(placeHolderOps or ())
    for op in net.Proto().op:
        injector.add(op, *(InferOpDeviceAsBlobDevices if op.type in placeholders else InferOpBlobDevices)(op))
    return injector.net, homes


def InjectDeviceCopiesAmongNets(
    nets: Iterable[Net], blob_to_device_init: Devices | None = None
) -> tuple[list[Net], Devices]:
    """The same for nets that run in turn. A later net reads the copies that an earlier one made."""
    homes, copies = blob_to_device_init or {}, dict[RemapEntry, str]()
    return [InjectCrossDeviceCopies(net, homes, copies)[0] for net in nets], homes


def InjectDeviceCopiesAmongNetsWithoutB2D(
    nets: Iterable[Net], blob_to_device_init: Devices | None = None
) -> list[Net]:
    return InjectDeviceCopiesAmongNets(nets, blob_to_device_init)[0]
