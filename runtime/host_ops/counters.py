"""Counters, flags and timers that threads share."""

import threading
import time
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from recaffe.operators import Spec, operator, require
from recaffe.operators.checks import require_one_value
from recaffe.operators.spec import INT32, INT64, DType
from recaffe.operators.training.schedules import Iter
from recaffe.proto import BlobProto, FormatError, from_tensor_proto, to_tensor_proto
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource, SharedOperator
from recaffe.runtime.graph.tensor import Tensor


@operator("mutex:any count:int -> next")
class AtomicIter(HostOperator):
    """Iter, which loses no count however many threads run it."""

    is_atomic = runs_early = True

    def infer(self, mutex: Spec, count: Spec) -> Spec:
        return Iter().infer(count)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        count = call.inputs[1].array
        require(
            count.size == 1 and count.dtype.kind in "iu", f"count should be one integer, got {Spec.of(count)}"
        )
        return call.results(Iter().reference(count))


@operator("mutex:any value:int increment:int -> sum fetched")
class AtomicFetchAdd(HostOperator):
    """Add to an int32 in one step, and give what it held before."""

    is_atomic = True
    dtype: ClassVar[DType] = INT32

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        _, value, increment = call.inputs
        require_one_value(value=value.spec, increment=increment.spec)
        require(
            value.spec.dtype == increment.spec.dtype == self.dtype, f"both numbers should be {self.dtype}"
        )
        return call.results((value.array + increment.array.ravel()).reshape(()), value.array.reshape(()))


@operator("mutex:any value:int increment:int -> sum fetched")
class AtomicFetchAdd64(AtomicFetchAdd):
    """AtomicFetchAdd for an int64."""

    dtype = INT64


class Counter(Resource):
    description, saved_type = "a counter", "std::unique_ptr<Counter<int64_t>>"

    def __init__(self, count: int) -> None:
        self.count, self._lock = count, threading.Lock()

    def change(self, by: int = 0, to: int | None = None) -> int:
        """Gives the count as it was."""
        with self._lock:
            old, self.count = self.count, self.count + by if to is None else to
        return old

    def to_proto(self) -> BlobProto:
        return BlobProto(tensor=to_tensor_proto(np.array([self.count], INT64)))

    @classmethod
    def from_proto(cls, saved: BlobProto) -> Self:
        count = from_tensor_proto(saved.tensor)
        if count.size != 1 or count.dtype != INT64:
            raise FormatError(f"blob {saved.name!r} is a damaged counter")
        return cls(count.item())


class StartsCounter(SharedOperator):
    init_count: int = 0

    def __post_init__(self) -> None:
        require(self.init_count >= 0, f"init_count cannot be negative, got {self.init_count}")


@operator("-> counter")
class CreateCounter(StartsCounter):
    """A counter that starts at `init_count`."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(Counter(self.init_count))


@operator("counter -> previous?")
class ResetCounter(StartsCounter):
    """Set a counter to `init_count`."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int64(call.held(Counter).change(to=self.init_count)))


@operator("counter -> previous")
class CountUp(SharedOperator):
    """Add one to a counter."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int64(call.held(Counter).change(1)))


@operator("counter -> done")
class CountDown(SharedOperator):
    """Take one from a counter, and say whether it had already reached 0."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Counter).change(-1) <= 0)


@operator("counter -> done")
class CheckCounterDone(HostOperator):
    """Whether a counter has come down to 0."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Counter).count <= 0)


@operator("counter -> count")
class RetrieveCount(HostOperator):
    """A counter's value."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int64(call.held(Counter).count))


class Flag(Resource):
    description, is_set = "an atomic bool", False


@operator("-> flag")
class CreateAtomicBool(HostOperator):
    """A flag that starts false."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(Flag())


@operator("flag condition:bool ->")
class ConditionalSetAtomicBool(SharedOperator):
    """Set a flag if the condition's first value is true."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        flag, condition = call.held(Flag), call.inputs[1].array
        require(condition.size and condition.dtype == bool, f"expected a bool, got {Spec.of(condition)}")
        if condition.flat[0]:
            flag.is_set = True
        return {}


@operator("flag -> value")
class CheckAtomicBool(HostOperator):
    """Whether a flag is set."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results([call.held(Flag).is_set])


class Timer(Resource):
    description = "a timer"

    def __init__(self) -> None:
        self._began: int | None = time.perf_counter_ns()

    def nanoseconds(self, stop: bool) -> np.int64:
        began = self._began
        require(began is not None, "the timer has been stopped")
        self._began = None if stop else began
        return np.int64(time.perf_counter_ns() - (began or 0))


@operator("-> timer")
class TimerBegin(HostOperator):
    """Start a timer."""

    counter_name: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(Timer())


@operator("timer -> nanoseconds")
class TimerGet(HostOperator):
    """The time since TimerBegin."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Timer).nanoseconds(stop=False))


@operator("timer -> nanoseconds")
class TimerGetAndEnd(HostOperator):
    """Stop a timer, and give its time in a tensor of shape (1,)."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results([call.held(Timer).nanoseconds(stop=True)])


@operator("timer ->")
class TimerEnd(TimerGetAndEnd):
    """Stop a timer."""
