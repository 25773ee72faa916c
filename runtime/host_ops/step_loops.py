"""The loops that a RecurrentNetwork and its gradient stand for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recaffe.operators import require
from recaffe.operators.gradient import Gradient
from recaffe.operators.math.matrix import FC
from recaffe.operators.math.moments import SumReduceLike
from recaffe.operators.sequence.stepping import CheckedLengths, InitialState, Timesteps, Windows
from recaffe.operators.sequence.units import Unit
from recaffe.operators.tensor.permutations import Transpose
from recaffe.operators.tensor.shapes import Copy, Flatten, MergeDim, ZerosLike
from recaffe.runtime.graph.building import Blobs, Builder, Loop
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.host_ops.step_nets import Recurrent


class _State(NamedTuple):
    initial: Value  # outside the loop
    before: Value  # the rows that a step finds
    written: Value  # the row that it adds, in the shape that the step net gave it
    row: Value


class ForwardLoop:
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
        repeats = "backward_step_net" in op.bodies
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


class BackwardLoop:
    """The loop of a gradient. What it reads of the forward steps, the forward loop stacks for it."""

    def __init__(self, op: Recurrent, g: Builder, forward: ForwardLoop, outer: Mapping[str, Value]) -> None:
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
