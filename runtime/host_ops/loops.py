"""Other operators that are loops: ONNX's, and PyTorch's whole LSTM."""

from collections.abc import Sequence

from recaffe.operators import Spec, operator, operator_type, require
from recaffe.operators.math.binary import Add
from recaffe.operators.math.casts import Cast
from recaffe.operators.math.matrix import FC
from recaffe.operators.sequence.stepping import EndToEnd, Timesteps, Trips
from recaffe.operators.sequence.units import LSTMUnit
from recaffe.operators.spec import BOOL, INT64
from recaffe.operators.tensor.fills import ConstantFill
from recaffe.operators.tensor.permutations import Transpose
from recaffe.operators.tensor.shapes import Concat, FlattenToVec, Split, Squeeze
from recaffe.proto import NetDef
from recaffe.proto.tensors import data_type
from recaffe.runtime.graph.building import Blobs, Builder, Composite, Loop, Nested
from recaffe.runtime.graph.ir import Value


@operator("trip_count:any condition:any carried:any?* -> outputs?*")
class ONNXWhile(Nested):
    """ONNX's Loop. It stops after `trip_count` steps or when the condition is false, as far as it has those.

    `body` declares as inputs the step's number, the condition and the carried values, and as outputs the
    condition, the carried values, and others, whose steps are joined along their first axis. It
    gives all but the condition.
    """

    body: NetDef | None = None
    has_trip_count: bool = False
    has_cond: bool = False
    shared_inputs: int = 0  # how many of the last inputs are not carried, but the same for all steps
    save_scopes: bool = False
    disable_scopes: bool = False

    def __post_init__(self) -> None:
        require(self.body is not None, "needs a `body` argument")
        require(self.has_trip_count or self.has_cond, "would never end; set has_trip_count or has_cond")

    def _ends(self) -> tuple[Sequence[str], Sequence[str]]:
        assert self.body is not None
        return self.body.external_input[: len(self.origin.inputs)], self.body.external_output

    def listed_names(self) -> Sequence[str]:
        return [""] * len(self.origin.inputs)

    def outer_names(self) -> list[str]:
        (own, results), body, count = self._ends(), self.bodies["body"], len(self.origin.inputs)
        fault = f"net {body.name!r} declares {len(own)} inputs and {len(results)} outputs"
        needed = 1 + max(count - 2 - self.shared_inputs, len(self.origin.outputs))
        require(len(own) == count and len(results) >= needed, f"{fault}, but needs {count} and {needed}")
        reads = [
            *(value.name for value in body.inputs),
            *(name for name in results if name not in body.written),
        ]
        return [name for name in reads if name not in own]

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        (own, results), body, outer = self._ends(), self.bodies["body"], self.by_name(inputs)
        count, condition, *carried = inputs[: len(own) - self.shared_inputs]
        loop = Loop(g, body.name, None if self.has_cond else g(Trips(), count))
        blobs, true = Blobs(lambda name: loop.shared(outer[name])), _number(g, True)
        if self.has_cond:
            step, going = loop.state(_number(g, 0)), g(Cast(to=data_type(BOOL)), g(FlattenToVec(), condition))
            going = loop.state(self._within(g, going, _number(g, 0), count))
        else:
            step = loop.step
        states = list(map(loop.state, carried, own[2:]))
        blobs.update(
            zip(
                own, [step, loop.shared(true), *states, *map(loop.shared, inputs[2 + len(states) : len(own)])]
            )
        )
        blobs.run(body.nodes, loop.copy)
        for state, name in zip(states, results[1:]):
            loop.carry(state, blobs[name])
        stacked = [blobs[name] for name in results[1 + len(states) :]]
        if self.has_cond:
            loop.carry(step, later := loop(Add(), step, _number(loop, 1)))
            loop.carry(
                going, self._within(loop, loop(FlattenToVec(), blobs[results[0]]), later, loop.shared(count))
            )
        loop.close(going if self.has_cond else None)
        return [*map(loop.last, states), *(g(EndToEnd(), loop.stack(value)) for value in stacked)]

    def _within(self, g: Builder, condition: Value, step: Value, count: Value) -> Value:
        if not self.has_trip_count:
            return condition
        below = g(operator_type("LT")(), step, g(Cast(to=data_type(INT64)), g(FlattenToVec(), count)))
        return g(operator_type("And")(), condition, below)  # type: ignore[no-any-return]


def _number(g: Builder, value: int) -> Value:
    dtype = data_type(BOOL if isinstance(value, bool) else INT64)
    return g(ConstantFill(shape=(1,), value=int(value), dtype=dtype))  # type: ignore[no-any-return]


@operator("x h c weights* -> y last_h last_c")
class InferenceLSTM(Composite):
    """PyTorch's LSTM, on (steps, batch, features), with states of (layers * directions, batch, size).

    Each layer and direction has its input's and its state's weights, and with `has_biases` their two biases.
    The gates are in the order input, forget, cell, output.
    """

    types = "float"

    num_layers: int = 1
    has_biases: bool = True
    batch_first: bool = False
    bidirectional: bool = False

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x, h, c, *weights), cells = inputs, self.num_layers * (1 + self.bidirectional)
        count = cells * (2 + 2 * self.has_biases)
        require(cells > 0 and len(weights) == count, f"needs {count} weights and biases, got {len(weights)}")
        require(x.ndim == 3, f"x should have three axes, got shape {x.shape}")
        shape = (cells, x.shape[not self.batch_first], *h.shape[-1:])
        require(
            h.shape == c.shape == shape, f"h and c should have shape {shape}, got {h.shape} and {c.shape}"
        )
        return super().infer(*inputs)

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        (x, h, c, *weights), each = inputs, 2 + 2 * self.has_biases
        turned, directions = Transpose(axes=(1, 0, 2)), range(1 + self.bidirectional)
        x, lasts = g(turned, x) if self.batch_first else x, list[Sequence[Value]]()
        for _ in range(self.num_layers):
            sides = []
            for direction in directions:
                k = len(lasts)
                y, *last = _lstm(
                    g, x, [g.rows(s, k, k + 1) for s in (h, c)], weights[k * each :][:each], direction > 0
                )
                sides.append(y)
                lasts.append(last)
            x = g(Concat(axis=2), *sides)
        return [g(turned, x) if self.batch_first else x, *(g.joined(*states) for states in zip(*lasts))]


def _lstm(
    g: Builder, x: Value, initial: Sequence[Value], weights: Sequence[Value], reverse: bool
) -> list[Value]:
    """One layer's outputs in one direction, and its last states."""

    def in_units_order(w: Value) -> Value:
        i, f, cell, o = g.emit(Split(axis=0, parts=4), w, outputs=4)
        return g.joined(i, f, o, cell)

    weights = list(map(in_units_order, weights))
    inputs = g(FC(axis=2), x, *weights[0::2])
    loop = Loop(g, "InferenceLSTM", g(Timesteps(), x), reverse)
    h, c = (loop.state(g(Squeeze(dims=(0,)), state)) for state in initial)
    gates = loop.summed([loop(FC(), h, *map(loop.shared, weights[1::2])), loop.slice(inputs)])
    after = loop.emit(LSTMUnit(sequence_lengths=False), h, c, gates, loop.step, outputs=2)
    for state, value in zip((h, c), after):
        loop.carry(state, value)
    loop.close()
    return [loop.stack(after[0]), *(g.shaped(loop.last(state), like) for state, like in zip((h, c), initial))]
