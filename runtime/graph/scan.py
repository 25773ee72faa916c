"""Scan: a loop as one node of a graph. Recurrent nets, While and ONNX's loops all become it."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from recaffe.operators import Array, NeedsData, Spec, require
from recaffe.operators.base import Rng, SelfChecking
from recaffe.operators.symbolic import hint
from recaffe.runtime.graph.host import ControlFlow, HostCall, HostOperator, truth
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor

# For choosing an engine: what calling an operator from Python is worth, and the steps of an uncounted loop.
_CALL_WORK, _ASSUMED_STEPS = 2_000, 10_000


class Role(enum.Enum):
    """What an input or an output of a Scan is to its body."""

    STATE = enum.auto()  # the first value of something that each step hands to the next
    SLICE = enum.auto()  # a sequence, of which each step sees a row
    SHARED = enum.auto()  # the same for all steps
    LAST = enum.auto()  # a state after all the steps, or any other value in the last of them
    STACK = enum.auto()  # a value of every step, in the order of the rows


class Scan(SelfChecking):
    """Runs `body` once for each row of the first input or, with a `condition`, while that state is true."""

    type_name = "Scan"

    body: Graph  # whose inputs match the node's
    reads: list[Role] = field(default_factory=list)
    writes: list[tuple[Role, Value]] = field(default_factory=list)
    following: dict[Value, Value] = field(default_factory=dict)  # each state's value in the next step
    reverse: bool = False
    condition: Value | None = None
    is_entered: bool = False  # the condition is known to be true at first

    def inputs_of(self, role: Role) -> list[Value]:
        return [value for value, each in zip(self.body.inputs, self.reads) if each is role]

    @property
    def is_regular(self) -> bool:
        """Whether every step has the same shapes, and those are known."""
        values = [*self.body.inputs, *(y for node in self.body.nodes for y in node.outputs)]
        if any(x.spec is None for x in values) or any(isinstance(n.op, Hosted) for n in self.body.nodes):
            return False
        return all(state.spec == after.spec for state, after in self.following.items())

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not self.is_regular or (self.condition and any(role is Role.STACK for role, _ in self.writes)):
            raise NeedsData
        found = zip(self.writes, specs([value for _, value in self.writes]))
        return tuple(y.like(inputs[0].shape[: role is Role.STACK] + y.shape) for (role, _), y in found)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        def sized(values: list[Value]) -> list[Spec]:
            return [Spec(hint(spec.shape), spec.dtype) for spec in specs(values)]

        each = sum(_CALL_WORK + n.op.flops(sized(n.inputs), sized(n.outputs)) for n in self.body.nodes)
        return each * (_ASSUMED_STEPS if self.condition else inputs[0].shape[0])

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        given = dict(zip(self.body.inputs, inputs))
        known, slices = dict(given), self.inputs_of(Role.SLICE)
        rows: dict[Value, list[Array]] = {value: [] for role, value in self.writes if role is Role.STACK}
        for step in self._steps(inputs):
            if self.condition and not truth({"": Tensor(known[self.condition])}, ""):
                break
            known |= {value: given[value][step, ...] for value in slices}
            evaluate(self.body.nodes, known)
            for value, earlier in rows.items():
                earlier.append(known[value])
            known |= {state: known[after] for state, after in self.following.items()}
        return tuple(
            known[y] if role is Role.LAST else self._stack(y, rows[y], given) for role, y in self.writes
        )

    def _steps(self, inputs: Sequence[Array]) -> Iterable[int]:
        return itertools.count() if self.condition else range(len(inputs[0]))[:: -1 if self.reverse else 1]

    def _stack(self, value: Value, rows: list[Array], given: dict[Value, Array]) -> Array:
        if not rows:
            like = next((given[state] for state, after in self.following.items() if after is value), None)
            return np.empty(0, np.float32) if like is None or self.condition else like[None][:0]
        shapes = sorted({row.shape for row in rows})
        fault = f"blob {value.name!r} of net {self.body.name!r} has shape {shapes[0]} in one step"
        require(len(shapes) == 1, f"{fault} and {shapes[-1]} in another, so it cannot be kept for all")
        return np.stack(rows[:: -1 if self.reverse else 1])


def evaluate(nodes: Iterable[Node], known: dict[Value, Array]) -> None:
    """Run nodes by their references, and add their outputs to `known`."""
    for node in nodes:
        op = node.op
        if isinstance(op, HostOperator | ControlFlow):
            op = Hosted(node=node)
        try:
            known.update(zip(node.outputs, op(*(known[x] for x in node.inputs), rng=node.origin.rng)))
        except Exception as cause:
            node.origin.fail(cause)


class Hosted(SelfChecking):
    """Control flow or a host operator within a Scan, where it sees only the blobs that it names."""

    type_name, has_effects = "Hosted", True

    node: Node
    runs: Iterator[int] = field(default_factory=itertools.count)

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        node, op = self.node, self.node.op
        blobs = {value.name: Tensor(np.array(array)) for value, array in zip(node.inputs, inputs)}
        if isinstance(op, HostOperator):
            require(
                not (op.sees_workspace or op.touches_files or op.is_atomic),
                "it cannot run inside a loop over time",
            )
            no_store: Any = None
            tensors = [blobs[name] for name in node.origin.inputs]
            blobs |= op.perform(HostCall(node.origin, tensors, next(self.runs), no_store))
        elif isinstance(op, ControlFlow):
            require(not op.scope_effect, "a Do inside a loop over time has no gradient, and keeps no blobs")
            op.execute(lambda: truth(blobs, node.origin.inputs[0]), lambda key: self._run(key, blobs))
        return tuple(blobs.get(value.name, UNWRITTEN).array for value in node.outputs)

    def _run(self, key: str, blobs: dict[str, Tensor]) -> None:
        if (body := self.node.bodies.get(key)) is not None:
            outer = body.shared(value.name for value in body.inputs)
            known = {x: blobs.get(outer.get(x.name, ""), UNWRITTEN).array for x in body.inputs}
            evaluate(body.nodes, known)
            blobs |= {
                name: Tensor(known[body.written[own]]) for own, name in body.shared(body.written).items()
            }
