"""What lowering gives: steps, which refer to no graph, and whose sizes may be symbols."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recaffe.operators import Operator, Spec
from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import Device
from recaffe.runtime.compile.fusion import Group
from recaffe.runtime.graph.ir import Node, Origin, Value, specs
from recaffe.runtime.graph.placement import REFERENCE


class Mode(enum.Enum):
    NUMPY = enum.auto()  # the operators' references
    COMPILED = enum.auto()  # launches on the CPU's threads
    GPU = enum.auto()  # launches on `Step.gpu`
    TRANSFER = enum.auto()  # a copy from one device to another


class Computation(NamedTuple):
    """One operator of a step. Numbers stand for the values that it reads and writes."""

    op: Operator
    origin: Origin
    reads: Sequence[int]
    writes: Sequence[int]
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    absorbed: Sequence[Origin] = ()  # operators whose work it has taken over


class Work(NamedTuple):
    """What a step computes: for its reference to run, and for reports."""

    computations: Sequence[Computation]
    origin: Origin  # which errors name, and reports charge the step to
    reads: Sequence[int]
    writes: Sequence[int]
    is_weight: Sequence[bool]  # for each of `reads`
    is_helper: bool = False  # it was added for the sake of its origin
    part: int = 0  # of the batch, where that has been split

    @classmethod
    def of(cls, group: Group) -> "Work":
        def numbers(values: Sequence[Value]) -> list[int]:
            return list(map(id, values))

        def computation(node: Node) -> Computation:
            sides = numbers(node.inputs), numbers(node.outputs), specs(node.inputs), specs(node.outputs)
            return Computation(node.op, node.origin, *sides, node.absorbed)

        inputs, leader = group.inputs, group.leader
        sides = numbers(inputs), numbers(group.outputs), [x.constant is not None for x in inputs]
        return cls(list(map(computation, group.nodes)), leader.origin, *sides, leader.is_helper, leader.part)

    def specs(self, numbers: Sequence[int]) -> list[Spec]:
        pairs = (zip([*c.reads, *c.writes], [*c.inputs, *c.outputs]) for c in self.computations)
        known = {number: spec for each in pairs for number, spec in each}
        return [known[number] for number in numbers]

    @property
    def has_effects(self) -> bool:
        return any(each.op.has_effects for each in self.computations)

    @property
    def flops(self) -> int:
        return sum(each.op.flops(each.inputs, each.outputs) for each in self.computations)


@dataclass(eq=False)
class Step:
    work: Work
    inputs: list[Buffer]  # for work.reads
    outputs: list[Buffer]  # for as many of work.writes
    mode: Mode = Mode.NUMPY
    kernel: str = REFERENCE  # for reports
    launches: list[Any] = field(default_factory=list)
    scratch_bytes: int = 0
    gpu: Device | None = None
    # For the step that ends a loop: how far back the one that starts it is, and its count if that is known.
    repeats: int = 0
    trips: int = 1

    def blocks(self) -> list[Block]:
        used = [block for launch in self.launches for block in launch.blocks()]
        return list(dict.fromkeys([*(buffer.block for buffer in (*self.inputs, *self.outputs)), *used]))

    @property
    def may_decline(self) -> bool:
        return self.mode == Mode.GPU and any(launch.may_decline for launch in self.launches)

    def sized(self, size_of: Callable[[Any], int]) -> "Step":
        """This step with real sizes in its work and its buffers."""
        computations = [
            each._replace(
                inputs=[x.sized(size_of) for x in each.inputs],
                outputs=[y.sized(size_of) for y in each.outputs],
            )
            for each in self.work.computations
        ]
        inputs, outputs = ([buffer.sized(size_of) for buffer in side] for side in (self.inputs, self.outputs))
        work = Work(computations, *self.work[1:])
        return Step(
            work,
            inputs,
            outputs,
            self.mode,
            self.kernel,
            self.launches,
            size_of(self.scratch_bytes),
            self.gpu,
        )


class Lowered(NamedTuple):
    """Buffers are by the number of the value that they hold."""

    steps: list[Step]
    inputs: dict[int, Buffer]
    results: dict[int, Buffer]
    stored: dict[int, tuple[int, Buffer]]  # other values that are whole in memory, and after which step
    threads: int


# Told of each step, with real sizes, and the seconds that it took.
Observer = Callable[[Step, float], None]
