"""RecurrentNetwork: a step net that runs once for each row of its input, and what saved models say of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from recaffe.operators import Array, Backward, Operator, Spec, operator, require
from recaffe.operators.base import Handle
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.matrix import FC
from recaffe.operators.math.moments import SumReduceLike
from recaffe.operators.sequence.stepping import CheckedLengths, InitialState, Timesteps, Windows
from recaffe.operators.sequence.units import Unit
from recaffe.operators.signature import Signature
from recaffe.operators.spec import INT64
from recaffe.operators.tensor.permutations import Transpose
from recaffe.operators.tensor.shapes import Copy, Flatten, MergeDim, ZerosLike
from recaffe.proto import NetDef
from recaffe.proto.files import parse
from recaffe.runtime.graph.building import Blobs, Builder, Loop, Nested
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.scan import DrawSeed, Rng, SelfChecking, evaluate
from recaffe.runtime.graph.tensor import Tensor, holding


class Link(NamedTuple):
    """In step t, blob `inner` of a step net is `window` rows of `outer`, from row t + `offset` on."""

    inner: str
    outer: str
    offset: int
    window: int = 1


class _State(NamedTuple):
    initial: Value  # outside the loop
    before: Value  # the rows that a step finds
    written: Value  # the row that it adds, in the shape that the step net gave it
    row: Value


class Recurrent(Nested):
    """The arguments that RecurrentNetwork and its gradient share."""

    step_net: NetDef | None = None
    timestep: str = "timestep"
    recurrent_states: tuple[str, ...] = ()
    initial_recurrent_state_ids: tuple[int, ...] = ()
    link_internal: tuple[str, ...] = ()
    link_external: tuple[str, ...] = ()
    link_offset: tuple[int, ...] = ()
    link_window: tuple[int, ...] = ()
    alias_src: tuple[str, ...] = ()
    alias_dst: tuple[str, ...] = ()
    alias_offset: tuple[int, ...] = ()
    backward_step_net: NetDef | None = None
    backward_link_internal: tuple[str, ...] = ()
    backward_link_external: tuple[str, ...] = ()
    backward_link_offset: tuple[int, ...] = ()
    param: tuple[int, ...] = ()
    param_grads: tuple[str, ...] = ()
    outputs_with_grads: tuple[int, ...] = ()
    input_names: tuple[str, ...] = ()  # the step nets' names for the inputs, if those may have been renamed
    recompute_blobs_on_backward: tuple[str, ...] = ()  # the backward step net does that itself
    enable_rnn_executor: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        """Until 2017, step nets were saved as text."""
        given = {name: value for name, value in arguments.items() if not name.startswith("rnn_executor")}
        for name in ("step_net", "backward_step_net"):
            if isinstance(text := given.get(name), bytes):
                given[name] = parse(NetDef, text, name) if text else NetDef()
        return super().from_arguments(given, outputs)

    def __post_init__(self) -> None:
        require(self.step_net is not None, "needs a `step_net` argument")
        for names in (
            ("recurrent_states", "initial_recurrent_state_ids"),
            ("link_internal", "link_external", "link_offset", *["link_window"] * bool(self.link_window)),
            ("alias_src", "alias_dst", "alias_offset"),
            ("backward_link_internal", "backward_link_external", "backward_link_offset"),
            ("param", *["param_grads"] * bool(self.param_grads)),
        ):
            require(len({len(getattr(self, n)) for n in names}) == 1, f"{', '.join(names)} differ in length")

    @property
    def step(self) -> Graph:
        return self.bodies["step_net"]

    @property
    def links(self) -> list[Link]:
        windows = self.link_window or [1] * len(self.link_offset)
        return list(map(Link, self.link_internal, self.link_external, self.link_offset, windows))

    @property
    def backward_links(self) -> list[Link]:
        sides = self.backward_link_internal, self.backward_link_external, self.backward_link_offset
        return list(dict.fromkeys(map(Link, *sides)))

    def writer(self, state: str) -> Link:
        """The link by which a step adds a row to a state. The state starts with `offset` rows."""
        found = [link for link in self.links if link.outer == state and link.inner in self.step.written]
        require(found, f"step net {self.step.name!r} writes no blob that is linked to the state {state!r}")
        return max(found, key=lambda link: link.offset)

    def forward_names(self) -> Sequence[str]:
        return self.input_names or self.origin.inputs

    def outer_names(self) -> list[str]:
        self._check_links()
        own = {self.timestep, *self.link_internal}
        names = [value.name for value in self.step.inputs if value.name not in own]
        for name in names:
            fault = f"step net {self.step.name!r} overwrites {name!r}, which all steps share"
            require(name not in self.step.written, f"{fault}; make it a recurrent state")
        return names

    def _check_links(self) -> None:
        assert self.step_net is not None
        net, inputs, states = f"step net {self.step.name!r}", self.forward_names(), self.recurrent_states
        blobs = {*self.step_net.external_input, *self.step.written, *(x.name for x in self.step.inputs)}
        for link in self.links:
            fault = f"{net} links {link.inner!r} to {link.outer!r}"
            require(link.outer in (*states, *inputs), f"{fault}, which is neither a state nor an input")
            require(link.inner in blobs, f"{fault}, but has no blob {link.inner!r}")
            require(
                link.offset >= 0 and link.window > 0,
                f"{fault} with offset {link.offset}, window {link.window}",
            )
        for state, position in zip(states, self.initial_recurrent_state_ids):
            require(
                0 <= position < len(inputs), f"no input gives the state {state!r} of {net} its first value"
            )
            writer = self.writer(state)
            fits = all(k.offset + k.window <= writer.offset + 1 for k in self.links if k.outer == state)
            require(fits, f"{net} should write one row of {state!r}, after those that it reads")
        for source in self.alias_src:
            require(source in states, f"an output is an alias of {source!r}, which is no state of {net}")

    def draw_seed(self, g: Builder) -> Value | None:
        origins = (node.origin for node in _all_nodes(self.step) if node.op.random)
        return next((g.add(DrawSeed(), [], [""], origin)[0] for origin in origins), None)


def _all_nodes(graph: Graph) -> list[Node]:
    return [
        n for node in graph.nodes for n in (node, *(n for b in node.bodies.values() for n in _all_nodes(b)))
    ]


class _Forward:
    """The loop of a RecurrentNetwork. `inputs` are by position, and `outer` by the step net's names."""

    def __init__(
        self,
        op: Recurrent,
        g: Builder,
        inputs: Sequence[Value],
        outer: Mapping[str, Value],
        seed: Value | None,
    ) -> None:
        self._op, self._g, self._outer = op, g, outer
        self.steps = g(Timesteps(), inputs[0])
        self.loop = loop = Loop(g, op.step.name, self.steps, seed=seed)
        self._links, self._rows = {link.inner: link for link in reversed(op.links)}, dict[str, Value]()
        for name, position in zip(op.recurrent_states, op.initial_recurrent_state_ids):
            start = InitialState(
                net=op.step.name, blob=op.forward_names()[position], rows=op.writer(name).offset
            )
            self._rows[name] = loop.state(g(start, inputs[position], inputs[0]), name)
        self.blobs = Blobs(self._find)
        # A gradient that runs the steps again should not print again.
        repeats = isinstance(op, RecurrentNetworkGradient)
        self.blobs.run([node for node in op.step.nodes if node.outputs or not repeats], loop.copy)
        self.states = {name: self._carried(name) for name in op.recurrent_states}
        loop.close()

    def _find(self, name: str) -> Value:
        op, loop, link = self._op, self.loop, self._links.get(name)
        if name == op.timestep:
            return loop.step
        if link is None:
            value = self._outer[name]
            if name in _lengths(op.step, op.timestep):
                value = self._g(CheckedLengths(net=op.step.name, blob=name), value, self.steps)
            return loop.shared(value)
        if link.outer not in self._rows:
            windows = Windows(net=op.step.name, blob=link.outer, offset=link.offset, size=link.window)
            return loop.slice(self._g(windows, self._outer[link.outer], self.steps))
        rows, count, end = self._rows[link.outer], op.writer(link.outer).offset, link.offset + link.window
        if end > count:
            fault = (
                f"step net {op.step.name!r} reads {name!r} before it has written that row of {link.outer!r}"
            )
            require(op.writer(link.outer).inner in self.blobs, fault)
            rows, count = loop.joined(rows, self._new_row(link.outer)), count + 1
        return rows if link.window == count else loop.rows(rows, link.offset, end)

    def _new_row(self, state: str) -> Value:
        """As in Caffe2, it may be written in any shape that has the right size."""
        writer, like = self._op.writer(state), self._rows[state]
        written = self.blobs[writer.inner]
        if written.spec and like.spec:
            row = like.spec.like((1, *like.spec.shape[1:]))
            fault = f"blob {writer.inner!r} of step net {self._op.step.name!r} is {written.spec}"
            fits = (written.spec.size, written.spec.dtype) == (row.size, row.dtype)
            require(fits, f"{fault}, but a row of its state is {row}")
        return self.loop.shaped(written, like) if writer.offset == 1 else written

    def _carried(self, name: str) -> _State:
        loop, writer, before, row = self.loop, self._op.writer(name), self._rows[name], self._new_row(name)
        loop.carry(before, row if writer.offset == 1 else loop.rows(loop.joined(before, row), 1))
        return _State(loop.sources[before][1], before, self.blobs[writer.inner], row)

    def alias(self, name: str, offset: int) -> Value:
        """A state's rows, the initial ones first, from `offset` on. A negative one counts from the end."""
        g, state, count = self._g, self.states[name], self._op.writer(name).offset
        if offset == -count < 0:
            return self.loop.last(state.before)
        written: Value = g(MergeDim(), self.loop.stack(state.row))
        return written if offset == count else g.rows(g.joined(state.initial, written), offset - (offset < 0))


def _lengths(step: Graph, timestep: str) -> set[str]:
    """The blobs that a step net takes for sequence lengths."""
    clocks, names = {value for value in step.inputs if value.name == timestep}, set[str]()
    for node in step.nodes:
        if isinstance(node.op, Copy) and node.inputs[0] in clocks:
            clocks.update(node.outputs)
        elif isinstance(node.op, Unit) and node.op.sequence_lengths and node.inputs[-1] in clocks:
            names.add(node.inputs[-2].name)
        elif node.op.type_name == "GT" and node.inputs[1] in clocks:
            names.add(node.inputs[0].name)
    return names


@dataclass(eq=False)
class StepRecord(Resource):
    """What stands for Caffe2's step workspaces: all that it takes to run the steps again."""

    description = "the steps of a recurrent net"

    op: "RecurrentNetwork"
    inputs: Sequence[Array]
    seed: Array | None


class _Recording(SelfChecking):
    """Makes a StepRecord. A gradient in the same graph shares `forward`, and so never reads it."""

    type_name = "StepRecord"

    op: "RecurrentNetwork"
    forward: _Forward
    is_random: bool

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((), np.dtype(object))

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        arrays = [x.copy() for x in inputs]
        seed = arrays.pop() if self.is_random else None
        return (holding(StepRecord(self.op, arrays, seed)),)


def _record(blob: Array) -> StepRecord:
    record = blob.item() if blob.size == 1 else None
    require(isinstance(record, StepRecord), "its last input should be the last output of a RecurrentNetwork")
    return record  # type: ignore[no-any-return]


class _RecordedSeed(Operator):
    type_name, ports, types = "RecordedSeed", "record -> seed", "any"

    def infer(self, record: Spec) -> Spec:
        return Spec((2,), INT64)

    def reference(self, record: Array) -> Any:
        return _record(record).seed


@operator("inputs:any* -> outputs* step_workspaces")
class RecurrentNetwork(Recurrent):
    """Run `step_net` once for each row of the first input, which is (steps, batch, ...).

    Each of `recurrent_states` starts as the input at its `initial_recurrent_state_ids`, and gains a row in
    each step. Links make rows of states and inputs into blobs of the step net, and aliases make rows of
    states into outputs. `recurrent.recurrent_net` writes these arguments.
    """

    output_count: int = 1

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        return super().from_arguments({**arguments, "output_count": outputs})

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if name != "output_count"}

    @property
    def signature(self) -> Signature:
        return Signature.parse(f"inputs:any* -> {'output ' * (self.output_count - 1)}step_workspaces?")

    def nets(self) -> dict[str, NetDef]:
        return {"step_net": super().nets()["step_net"]}

    def listed_names(self) -> Sequence[str]:
        return self.forward_names()

    def aliases(self) -> list[tuple[str, int]]:
        """The state and the first row of each output."""
        listed = list(zip(self.alias_src, self.alias_offset))
        named = {state: (state, 0) for state in self.recurrent_states} | dict(zip(self.alias_dst, listed))
        for k, name in enumerate(self.origin.outputs[:-1]):
            require(
                name in named or k < len(listed), f"no alias of step net {self.step.name!r} gives {name!r}"
            )
        return [named.get(name) or listed[k] for k, name in enumerate(self.origin.outputs[:-1])]

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        seed = self.draw_seed(g)
        forward = _Forward(self, g, inputs, self.by_name(inputs), seed)
        recording = _Recording(op=self, forward=forward, is_random=seed is not None)
        outputs = [forward.alias(*alias) for alias in self.aliases()]
        return [*outputs, g(recording, *inputs, *filter(None, [seed]))]

    def graded_inputs(self, names: Sequence[str]) -> list[int]:
        """The inputs whose gradients the gradient operator gives, in order."""
        linked = [k for k, name in enumerate(names) if k and f"{name}_grad" in self.backward_link_external]
        return [0, *self.param, *self.initial_recurrent_state_ids, *linked]

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(self.backward_step_net is not None, "it was built with forward_only=True")
        graded = [k for k in self.outputs_with_grads if g.output_grads[k] is not None]
        given = [k for k, grad in enumerate(g.output_grads) if grad is not None]
        require(
            graded,
            f"outputs {given} have gradients, but outputs_with_grads is {list(self.outputs_with_grads)}",
        )
        op = RecurrentNetworkGradient(**self.arguments() | {"outputs_with_grads": tuple(graded)})
        positions = self.graded_inputs(self.input_names or g.inputs)
        inputs = [*(g.output_grads[k] for k in graded), *g.inputs, *g.outputs]
        grads = dict(zip(positions, g.emitter.emit(op, *inputs, outputs=len(positions))))
        if all(name.removesuffix("_grad") in self.recurrent_states for name in self.backward_link_external):
            del grads[0]  # the step net takes it for indices, or only counts its rows
        return [grads.get(k) for k in range(len(g.inputs))]


@operator("inputs:any* -> grads*")
class RecurrentNetworkGradient(Recurrent):
    """Run `backward_step_net` from the last step to the first.

    It takes the gradients of `outputs_with_grads`, then the forward operator's inputs and outputs. It gives
    those of the first input, of each `param`, of the initial states and of any other linked input.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.backward_step_net is not None, "needs a `backward_step_net` argument")
        outputs = range(len(self.alias_src))
        require(set(self.outputs_with_grads) <= set(outputs), f"outputs_with_grads should be in {outputs}")

    @property
    def forward_inputs(self) -> slice:
        return slice(len(self.outputs_with_grads), len(self.origin.inputs) - len(self.alias_src) - 1)

    def forward_names(self) -> Sequence[str]:
        return self.input_names or self.origin.inputs[self.forward_inputs]

    def listed_names(self) -> Sequence[str]:
        where = self.forward_inputs
        return [*[""] * where.start, *self.forward_names(), *[""] * (len(self.origin.inputs) - where.stop)]

    def outer_names(self) -> list[str]:
        require(
            set(self.param) <= set(range(len(self.forward_names()))), "param should list some of the inputs"
        )
        own = {self.timestep, *self.link_internal, *self.backward_link_internal, *self.step.written}
        reads = self.bodies["backward_step_net"].inputs
        return [*super().outer_names(), *(value.name for value in reads if value.name not in own)]

    def expand(self, g: Builder, inputs: Sequence[Value]) -> Sequence[Value]:
        outer, given, record = (
            self.by_name(inputs),
            inputs[self.forward_inputs],
            inputs[len(self.origin.inputs) - 1],
        )
        maker = record.producer
        while maker and isinstance(maker.op, Copy):
            maker = maker.inputs[0].producer
        if maker and isinstance(maker.op, _Recording):
            forward = maker.op.forward
        else:  # the forward operator ran earlier, and kept no steps
            is_random = any(node.op.random for node in _all_nodes(self.step))
            forward = _Forward(self, g, given, outer, g(_RecordedSeed(), record) if is_random else None)
        return _Backward(self, g, forward, outer).gradients(inputs[: len(self.outputs_with_grads)], given)


class _Backward:
    """The loop of a gradient. What it reads of the forward steps, the forward loop stacks for it."""

    def __init__(self, op: Recurrent, g: Builder, forward: _Forward, outer: Mapping[str, Value]) -> None:
        self._op, self._g, self._forward, self._outer = op, g, forward, outer
        self._body = op.bodies["backward_step_net"]
        self._loop, self._blobs = Loop(g, self._body.name, forward.steps, reverse=True), Blobs(self._find)
        self._whole: dict[Node, Sequence[Value]] = {}

    def gradients(self, output_grads: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        op, loop, names = self._op, self._loop, self._op.forward_names()
        states = {name: self._seeded(name, output_grads) for name in op.recurrent_states}
        self._blobs.run(self._body.nodes, self._copy)
        for name, state in states.items():
            earlier = self._linked(f"{name}_grad")
            loop.carry(state, loop.shaped(earlier, state) if earlier else self._zeros(name))
        grad_names = op.param_grads or [f"{names[k]}_grad" for k in op.param]
        terms = [self._terms(name, inputs[k]) for k, name in zip(op.param, grad_names)]
        linked = [k for k, name in enumerate(names) if not k or f"{name}_grad" in op.backward_link_external]
        rows = [self._linked(f"{names[k]}_grad") for k in linked]
        loop.close()
        first, *others = (self._sequence(row, inputs[k]) for k, row in zip(linked, rows))
        params = [self._total(each, inputs[k]) for k, each in zip(op.param, terms)]
        starts = zip(states.values(), op.initial_recurrent_state_ids)
        return [first, *params, *(self._initial(state, inputs[k]) for state, k in starts), *others]

    def _find(self, name: str) -> Value:
        if name in self._forward.blobs:
            return self._residual(self._forward.blobs[name])
        if name == self._op.timestep:
            return self._loop.step
        require(
            name in self._outer, f"step net {self._body.name!r} reads {name!r}, which is linked to nothing"
        )
        return self._loop.shared(self._outer[name])

    def _residual(self, value: Value) -> Value:
        if source := self._forward.loop.outside(value):
            return self._loop.shared(source)
        if value.spec and value.spec.data is not None:  # a shape, which is the same in all steps
            return self._loop.shared(Value(value.name, spec=value.spec))
        return self._loop.slice(self._forward.loop.stack(value))

    def _zeros(self, state: str) -> Value:
        return self._loop.shared(self._g(ZerosLike(), self._forward.states[state].initial))

    def _seeded(self, name: str, output_grads: Sequence[Value]) -> Value:
        """A state's gradient from the later steps. A step is given that plus its own outputs'."""
        op, g, loop, state = self._op, self._g, self._loop, self._forward.states[name]
        grads: dict[int, list[Value]] = {1: [], -1: []}
        for k, grad in zip(op.outputs_with_grads, output_grads):
            if op.alias_src[k] == name:
                fits = op.alias_offset[k] in grads and op.writer(name).offset == 1
                require(fits, f"output {k} has a gradient, so it should be all steps of a state, or the last")
                grads[op.alias_offset[k]].append(grad)
        final = g.shaped(g.summed(grads[-1]), state.initial) if grads[-1] else g(ZerosLike(), state.initial)
        later = loop.state(final, f"{name}_grad")
        windows = Windows(net=self._body.name, blob=f"{name}_grad")
        own = (loop.slice(g(windows, grad, self._forward.steps)) for grad in grads[1])
        total = loop.shaped(loop.summed([later, *own]), state.written, self._residual)
        for link in op.backward_links:
            if (link.outer, link.offset) == (f"{name}_grad", 1):
                self._blobs[link.inner] = loop.summed([total, *filter(None, [self._blobs.get(link.inner)])])
        return later

    def _linked(self, outer: str) -> Value | None:
        links = (link for link in self._op.backward_links if (link.outer, link.offset) == (outer, 0))
        terms = [self._blobs[link.inner] for link in links if link.inner in self._blobs]
        return self._loop.summed(terms) if terms else None

    def _copy(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """The gradient of an FC's input becomes an FC of its own, as that of its weights can wait."""
        loop, outputs = self._loop, self._loop.copy(node, inputs)
        if len(outputs) < 3 or not (layer := self._layer_of(outputs[0])):
            return outputs
        x, w, dy = inputs
        turned = loop(Transpose(), loop(Flatten(axis=layer.axis_w), w))
        (dx,) = loop.add(FC(axis=-1), [dy, turned], [outputs[2].name], node.origin)
        return [*outputs[:2], loop.shaped(dx, x)]

    def _layer_of(self, grad: Value) -> FC | None:
        """The FC of which this is the gradient of the weights or the bias, if all steps share those."""
        node = grad.producer
        if node and isinstance(node.op, Gradient) and isinstance(node.op.forward, FC):
            return (
                node.op.forward if grad in node.outputs[:2] and self._loop.outside(node.inputs[1]) else None
            )
        return None

    def _terms(self, name: str, param: Value) -> list[Value]:
        """What adds up to a parameter's gradient: FCs' gradients in each step, and sums of the rest."""
        waiting, terms = [self._blobs[name]] if name in self._blobs else [], []
        while waiting:
            term = waiting.pop()
            if term.producer and term.producer.op.type_name == "Sum":
                waiting += term.producer.inputs
            else:
                terms.append(term if self._layer_of(term) else self._loop.add_up(term, param))
        return terms

    def _total(self, terms: list[Value], param: Value) -> Value:
        g = self._g
        totals = [self._for_all_steps(term) if term.producer else self._loop.last(term) for term in terms]
        return g.summed([g.shaped(total, param) for total in totals]) if totals else g(ZerosLike(), param)

    def _for_all_steps(self, grad: Value) -> Value:
        """An FC's gradient summed over the steps is that of one FC on all their rows."""
        node, layer, loop = grad.producer, self._layer_of(grad), self._loop
        assert node and layer
        if node not in self._whole:
            x, w, dy = node.inputs
            op = FC.gradient_type(forward=layer.replace(axis=layer.axis + (layer.axis >= 0)))
            inputs = [loop.stack(x), loop.sources[w][1], loop.stack(dy)]
            self._whole[node] = self._g.add(op, inputs, [y.name for y in node.outputs[:2]], node.origin)
        return self._whole[node][node.outputs.index(grad)]

    def _sequence(self, row: Value | None, x: Value) -> Value:
        return self._g.shaped(self._loop.stack(row), x) if row else self._g(ZerosLike(), x)

    def _initial(self, state: Value, given: Value) -> Value:
        grad = self._loop.last(state)
        if grad.spec and given.spec and given.spec.ndim > 1:
            return self._g.shaped(grad, given)
        return self._g(SumReduceLike(), grad, given)  # type: ignore[no-any-return]


@operator("step_workspaces:any -> names")
class RecurrentNetworkBlobFetcher(HostOperator):
    """Write each blob of each step of a RecurrentNetwork as `<prefix>_<blob><step>`, and give those names."""

    prefix: str = "rnn"

    @property
    def sees_workspace(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        record = call.held(StepRecord)
        op, arrays, seed = record.op, record.inputs, record.seed
        known = {Value(""): array for array in [*arrays, *[seed] * (seed is not None)]}
        g, inputs = Builder(Graph(""), call.origin), list(known)
        forward = _Forward(op, g, inputs, op.by_name(inputs), None if seed is None else inputs[-1])
        own = {n: x for n, x in forward.blobs.items() if n in op.step.written or not forward.loop.outside(x)}
        stacks = {name: forward.loop.stack(value) for name, value in own.items()}
        evaluate(g.graph.nodes, known)
        blobs = {
            f"{self.prefix}_{name}{step}": Tensor(known[stack][step, ...].copy())
            for step in range(len(arrays[0]))
            for name, stack in stacks.items()
        }
        return blobs | {call.origin.outputs[0]: Tensor(np.array([name.encode() for name in blobs], object))}
