"""Checking that devices agree."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from caffe2.python._handles import ENGINES, as_message
from recaffe.proto import DeviceOption, NetDef, OperatorDef
from recaffe.runtime import Workspace, set_device
from recaffe.runtime.graph.placement import NUMBA, REFERENCE

__all__ = ["DeviceChecker"]


def run_isolated(
    operators: Sequence[OperatorDef],
    feeds: Mapping[str, Any],
    device: DeviceOption | None = None,
    engine: str | None = None,
) -> Workspace:
    """A workspace of its own, in which the operators have run. `device` and `engine` replace theirs."""
    net, scratch = NetDef(name="checked", op=operators), Workspace(engines=ENGINES)
    if engine:
        for op in net.op:
            op.engine = engine
    for name, value in feeds.items():
        scratch.feed_blob(str(name), value, device)
    scratch.run_net_once(net if device is None else set_device(net, device))
    return scratch


class DeviceChecker:
    """Compares the tuned kernels on every device with the reference on the first.

    So a check can fail even where the CPU is the only device.
    """

    def __init__(self, threshold: float, device_options: Sequence[DeviceOption]) -> None:
        self._threshold, self._device_options = threshold, device_options

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: Any = None,
    ) -> bool:
        return self.CheckNet(
            NetDef(op=[op]),
            dict(zip(op.input, map(np.asarray, inputs))),
            [op.output[k] for k in outputs_to_check],
        )

    def CheckNet(
        self,
        net: Any,
        inputs: Mapping[str, Any] | None = None,
        blobs_to_check: Sequence[str] | None = None,
        ignore: Collection[str] | None = None,
    ) -> bool:
        """Whether the blobs agree: by default all that the net writes. It prints those that do not."""
        seeded = NetDef(op=as_message(net).op)
        for op in seeded.op:  # so that every run draws the same numbers
            op.device_option.random_seed = op.device_option.random_seed
        names = [
            str(name)
            for name in blobs_to_check or (n for op in seeded.op for n in op.output)
            if name not in (ignore or ())
        ]
        expected, agree = run_isolated(seeded.op, inputs or {}, self._device_options[0], REFERENCE), True
        for device in self._device_options:
            actual = run_isolated(seeded.op, inputs or {}, device, NUMBA)
            for name in names:
                got, want = (np.asarray(each.fetch_blob(name)) for each in (actual, expected))
                if not self._close(got, want):
                    print(f"blob {name!r} on device type {device.device_type} is\n{got}")
                    print(f"but the reference gives\n{want}")
                    agree = False
        return agree

    def _close(self, got: Any, want: Any) -> bool:
        if got.shape != want.shape or got.dtype.kind != "f":
            return np.array_equal(got, want)
        return np.allclose(got, want, self._threshold, self._threshold, equal_nan=True)
