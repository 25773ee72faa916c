"""The steps of a plan, and running operators by their references."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators import Array
from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import Device
from recaffe.runtime.compile.fusion import Group
from recaffe.runtime.graph.ir import specs
from recaffe.runtime.graph.placement import REFERENCE


class Mode(enum.Enum):
    NUMPY = enum.auto()  # the operators' references
    COMPILED = enum.auto()  # launches on the CPU's threads
    GPU = enum.auto()  # launches on `Step.gpu`
    TRANSFER = enum.auto()  # a copy from one device to another


@dataclass(eq=False)
class Step:
    group: Group
    inputs: list[Buffer]  # for group.inputs
    outputs: list[Buffer]  # for as many of group.outputs
    mode: Mode = Mode.NUMPY
    kernel: str = REFERENCE  # for reports
    launches: list[Any] = field(default_factory=list)
    scratch_bytes: int = 0
    gpu: Device | None = None

    @property
    def is_helper(self) -> bool:
        return self.group.anchor.is_helper

    def blocks(self) -> list[Block]:
        used = [block for launch in self.launches for block in launch.blocks()]
        return list(dict.fromkeys([*(buffer.block for buffer in (*self.inputs, *self.outputs)), *used]))

    @property
    def flops(self) -> int:
        return sum(node.op.flops(specs(node.inputs), specs(node.outputs)) for node in self.group.nodes)

    def by_reference(self, inputs: Sequence[Array]) -> list[Array]:
        """Its outputs, from each operator's reference in turn."""
        known = dict(zip(self.group.inputs, inputs))
        for node in self.group.nodes:
            try:
                outputs = node.op.compute(
                    [known[x] for x in node.inputs], specs(node.outputs), node.origin.rng
                )
            except Exception as cause:
                node.origin.fail(cause)
            known.update(zip(node.outputs, outputs))
        return [owned(known[value], inputs) for value in self.group.outputs]


class Lowered(NamedTuple):
    steps: list[Step]
    inputs: Sequence[Buffer]
    results: Sequence[Buffer]
    threads: int


# Told of each step and the seconds that it took.
Observer = Callable[[Step, float], None]


def owned(array: Array, inputs: Sequence[Array]) -> Array:
    """An operator's output, contiguous and sharing no memory with its inputs."""
    shared = any(np.may_share_memory(array, other) for other in inputs)
    return array.copy() if shared or not array.flags.c_contiguous else array
