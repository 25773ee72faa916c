"""What the compiler puts around a loop over time. No net names these, so they are not registered."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value, row_count
from recaffe.operators.math.matrix import FC
from recaffe.operators.sequence.units import LSTMUnit
from recaffe.operators.spec import INT32, INT64, Array, Spec, require
from recaffe.operators.symbolic import greatest
from recaffe.operators.tensor.shapes import View
from recaffe.proto import OperatorError


class Timesteps(Operator):
    """A row for each of x's, which holds its number."""

    type_name, ports, types = "Timesteps", "x -> steps", "any"

    def infer(self, x: Spec) -> Spec:
        return Spec((row_count("the input", x), 1), INT32)

    def reference(self, x: Array) -> Array:
        return np.arange(len(x))


class Trips(Operator):
    """The same for a loop that is given its count."""

    type_name, ports = "Trips", "count:int -> steps"

    def infer(self, count: Spec) -> Spec:
        require_one_value(count=count)
        return Spec((greatest(0, *count.values()), 1), INT64)

    def reference(self, count: Array) -> Array:
        return np.arange(count.item())


class EndToEnd(View):
    """The steps of a stack, joined along their first axis if they have one."""

    type_name, ports = "EndToEnd", "x -> y"

    def infer(self, x: Spec) -> Spec:
        return x.like((math.prod(x.shape[:2]), *x.shape[2:]))


class LSTMStep(LSTMUnit):
    """An LSTMUnit whose gates are those given plus an FC of x. It gives that sum too."""

    type_name, ports = "LSTMStep", "h_prev c_prev gates lengths:int? t:int x w b? -> h c sums"

    def _parted(self, inputs: Sequence[Any]) -> tuple[LSTMUnit, list[Any], Sequence[Any]]:
        count = 4 + self.sequence_lengths
        return LSTMUnit(**self.arguments()), list(inputs[:count]), inputs[count:]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        unit, given, _ = self._parted(inputs)
        return *unit.infer(*given), given[2].like()

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return super().flops(inputs, outputs) + FC(axis=-1).flops(self._parted(inputs)[2], inputs[2:])

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        unit, given, layer = self._parted(inputs)
        given[2] = given[2] + FC(axis=-1).reference(*layer).reshape(given[2].shape)
        return *unit.reference(*given), given[2]


class ForStepNet(Operator):
    """It checks one of a step net's blobs."""

    types = "any"

    net: str
    blob: str

    @property
    def subject(self) -> str:
        return f"blob {self.blob!r} of step net {self.net!r}"


class InitialState(ForStepNet):
    """A state as (rows, batch, size), from that, from (batch, size), or from a vector for x's batch."""

    type_name, ports = "InitialState", "state x:any -> y"

    rows: int = 1

    def infer(self, state: Spec, x: Spec) -> Spec:
        require(x.ndim >= 2, f"the input should be (steps, batch, ...), got shape {x.shape}")
        shape = (self.rows, x.shape[1], *state.shape[-1:])
        fits = state.ndim and state.shape == shape[-state.ndim :] and (state.ndim == 3 or self.rows == 1)
        require(fits, f"{self.subject} has shape {state.shape}, but a state for this input has {shape}")
        return state.like(shape)

    def reference(self, state: Array, x: Array) -> Array:
        return np.broadcast_to(state, (self.rows, x.shape[1], state.shape[-1]))


class Windows(ForStepNet):
    """For each step t, the `size` rows of x from t + `offset` on."""

    type_name, ports = "Windows", "x steps:int -> y"

    offset: int = 0
    size: int = 1

    def infer(self, x: Spec, steps: Spec) -> Spec:
        rows, count = row_count(self.subject, x), steps.shape[0]
        needed = count and count + self.offset + self.size - 1
        require(needed <= rows, f"{self.subject} has {rows} rows, but {count} steps read {needed}")
        return x.like((count, self.size, *x.shape[1:]))

    def reference(self, x: Array, steps: Array) -> Array:
        return np.asarray(x[np.arange(len(steps))[:, None] + self.offset + np.arange(self.size)])


class CheckedLengths(ForStepNet):
    """Sequence lengths, of which none is beyond the steps."""

    type_name, ports = "CheckedLengths", "lengths:int steps:int -> y"

    def infer(self, lengths: Spec, steps: Spec) -> Spec:
        return lengths.like()

    def reference(self, lengths: Array, steps: Array) -> Array:
        for length in lengths[(lengths < 0) | (lengths > len(steps))][:1]:
            raise OperatorError(
                f"{self.subject} has the length {length}, but the input has {len(steps)} steps"
            )
        return lengths
