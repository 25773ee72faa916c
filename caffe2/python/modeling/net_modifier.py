"""Objects that add operators to a finished net, to watch its blobs or to change its gradients."""

import abc
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from caffe2.python import core, schema
from recaffe.proto import DeviceOption

__all__ = ["NetModifier"]

Devices = Mapping[str, DeviceOption] | None


class NetModifier(abc.ABC):
    @abc.abstractmethod
    def modify_net(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Devices = None,
        modify_output_record: bool = False,
    ) -> None:  # fmt: skip
        """With `modify_output_record`, what it computes joins the net's output record."""

    def __call__(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Devices = None,
        modify_output_record: bool = False,
    ) -> None:  # fmt: skip
        self.modify_net(
            net, init_net=init_net, grad_map=grad_map, blob_to_device=blob_to_device,
            modify_output_record=modify_output_record,
        )  # fmt: skip


def on_device_of(blob: Any, blob_to_device: Devices) -> AbstractContextManager[None]:
    return core.DeviceScope((blob_to_device or {}).get(str(blob), DeviceOption(device_type=0)))


class Monitor(NetModifier):
    """Measures each blob, and prints the result every `logging_frequency` runs unless that is 0."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, suffix: str, field_type: Any) -> None:
        self._blobs, self._logging_frequency = list(blobs), logging_frequency
        self._suffix, self._field_type = suffix, field_type

    def field_name_suffix(self) -> str:
        return self._suffix

    def _name(self, blob: core.BlobReference) -> str:
        return f"{blob}{self._suffix}"

    @abc.abstractmethod
    def _measure(self, net: core.Net, blob: core.BlobReference, result: core.BlobReference) -> None:
        """Add the operators that write `result`."""

    def modify_net(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Devices = None,
        modify_output_record: bool = False,
    ) -> None:  # fmt: skip
        for blob in map(core.BlobReference, self._blobs):
            assert net.BlobIsDefined(blob), f"net {net.Name()!r} does not define the blob {blob}"
            result = net.NextScopedBlob(self._name(blob))
            with on_device_of(blob, blob_to_device):
                self._measure(net, blob, result)
                if self._logging_frequency >= 1:
                    net.Print(result, [], every_n=self._logging_frequency)
            if modify_output_record:
                field = self._name(blob), schema.Scalar(self._field_type, result)
                if net.output_record() is None:
                    net.set_output_record(schema.Struct(field))
                else:
                    net.AppendOutputRecordField(*field)
