"""Checks that stop a net, and looking at the workspace from inside one."""

import time
from collections.abc import Mapping

import numpy as np

from recaffe.operators import operator, require
from recaffe.operators.machine import memory_in_use
from recaffe.proto import OperatorError
from recaffe.runtime.graph.devices import all_gpus
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor, holding


@operator("x ->")
class Assert(HostOperator):
    """Fail with `error_msg` if any of x's bools or integers is 0."""

    error_msg: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        x = call.inputs[0].array.ravel()
        require(x.dtype.kind in "biu", f"x should hold bools or integers, got {x.dtype}")
        if not x.all():
            message = self.error_msg and f": {self.error_msg}"
            raise OperatorError(f"Assert failed for element {np.argmin(x != 0)}{message}")
        return {}


@operator("x:float ->")
class EnforceFinite(HostOperator):
    """Fail if x holds a NaN or an infinity."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        x = call.inputs[0].array.ravel()
        require(x.dtype.kind == "f", f"x should hold floats, got {x.dtype}")
        if not (finite := np.isfinite(x)).all():
            raise OperatorError(f"element {np.argmin(finite)} is not finite: {x[np.argmin(finite)]}")
        return {}


@operator("-> text")
class FeedBlob(HostOperator):
    """The string `value`."""

    value: bytes = b""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(holding(self.value))


@operator("blobs* -> freed*")
class Free(HostOperator):
    """Drop the blobs' values."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require(call.origin.inputs == call.origin.outputs, "its outputs should be its inputs")
        return dict.fromkeys(call.origin.outputs, UNWRITTEN)


@operator("-> names")
class GetAllBlobNames(HostOperator):
    """The names in the workspace, and with `include_shared` in its parents."""

    include_shared: bool = True

    @property
    def sees_workspace(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        names = call.store.names() if self.include_shared else list(call.store.own)
        return call.results(np.array([name.encode() for name in names], object))


@operator("-> usage")
class GetGPUMemoryUsage(HostOperator):
    """Bytes in use and the most that have been, in two rows with a column for each GPU.

    Where the CPU stands in for GPUs, the one column is the process's memory.
    """

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        usage = [gpu.memory_in_use() for gpu in all_gpus()] or [memory_in_use()]
        return call.results(np.array(usage, np.int64).T)


@operator("->")
class Fail(HostOperator):
    """Fail the run, to try out what a script does then."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        raise OperatorError("it always fails")


@operator("-> nanoseconds")
class WallClockTime(HostOperator):
    """The time since 1970, as an int64."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int64(time.time_ns()))
