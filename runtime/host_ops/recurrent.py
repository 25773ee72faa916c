"""RecurrentNetwork: a step net that runs once for each row of its input, and its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recaffe.operators import Array, Backward, Operator, Spec, operator, require
from recaffe.operators.base import Handle, Rng, SelfChecking
from recaffe.operators.sequence.seeding import DrawSeed
from recaffe.operators.signature import Signature
from recaffe.operators.spec import INT64
from recaffe.operators.tensor.shapes import Copy
from recaffe.proto import NetDef
from recaffe.runtime.graph.building import Builder
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource
from recaffe.runtime.graph.ir import Graph, Value
from recaffe.runtime.graph.scan import evaluate
from recaffe.runtime.graph.tensor import Tensor, holding
from recaffe.runtime.host_ops.step_loops import BackwardLoop, ForwardLoop
from recaffe.runtime.host_ops.step_nets import Recurrent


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
    forward: ForwardLoop
    is_random: bool

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((), np.dtype(object))

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        arrays = [x.copy() for x in inputs]
        seed = arrays.pop() if self.is_random else None
        return (holding(StepRecord(self.op, arrays, seed)),)


class _RecordedSeed(Operator):
    type_name, ports, types = "RecordedSeed", "record -> seed", "any"

    def infer(self, record: Spec) -> Spec:
        return Spec((2,), INT64)

    def reference(self, record: Array) -> Any:
        seed = getattr(record.item(), "seed", None) if record.size == 1 else None
        require(seed is not None, "its last input should be the last output of its RecurrentNetwork")
        return seed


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
        seed = next((g.add(DrawSeed(), [], [""], node.origin)[0] for node in self.random_nodes()), None)
        forward = ForwardLoop(self, g, inputs, self.by_name(inputs), seed)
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
        op = RecurrentNetworkGradient(**self.arguments()).replace(outputs_with_grads=tuple(graded))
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
            forward = ForwardLoop(
                self, g, given, outer, g(_RecordedSeed(), record) if self.random_nodes() else None
            )
        return BackwardLoop(self, g, forward, outer).gradients(inputs[: len(self.outputs_with_grads)], given)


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
        known = {Value(""): array for array in (arrays if seed is None else [*arrays, seed])}
        g, inputs = Builder(Graph(""), call.origin), list(known)
        forward = ForwardLoop(op, g, inputs, op.by_name(inputs), None if seed is None else inputs[-1])
        own = {n: x for n, x in forward.blobs.items() if n in op.step.written or not forward.loop.outside(x)}
        stacks = {name: forward.loop.stack(value) for name, value in own.items()}
        evaluate(g.graph.nodes, known)
        blobs = {
            f"{self.prefix}_{name}{step}": Tensor(known[stack][step, ...].copy())
            for step in range(len(arrays[0]))
            for name, stack in stacks.items()
        }
        return blobs | {call.origin.outputs[0]: Tensor(np.array([name.encode() for name in blobs], object))}
