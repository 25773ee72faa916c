"""How tuned kernels attach to operators, and what they are given while a net is compiled."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.expression import Expression, tensor
from recaffe.operators.base import Operator
from recaffe.operators.quantized import quantization_of
from recaffe.operators.registry import USER_DEFINITIONS, is_built_in, operator_type
from recaffe.operators.spec import FLOAT32, Array, DType, Spec

# What a layer's kernel can take in after it, if it takes no epilogue.
ADDED_THEN_RELU = ("Sum|Add", "Relu")


class Compiler(Protocol):
    """What a kernel may ask of the executable that it is joining."""

    threads: int
    weight_bytes: int  # of the whole net, which decides whether they stay in cache between runs

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether it holds weights, which stay the same from run to run."""

    def prepared(self, function: Callable[..., Array], weights: Buffer, *settings: Hashable) -> Buffer:
        """`function(weights, *settings)` for constant weights, worked out once and shared by executables."""

    def table(self, function: Callable[..., Array], *settings: Hashable) -> Buffer:
        """`function(*settings)`, worked out once or, if a setting is a symbol, whenever sizes are bound."""

    def before_loop(self, ctx: "LoweringContext", x: Buffer) -> "LoweringContext":
        """Where to add launches that read only x: before the loop in hand, if all its steps share that."""

    def converted(self, buffer: Buffer, dtype: DType) -> Buffer:
        """A dense copy in another type, made by NumPy before the kernel's launches. For small tensors."""


class Part(NamedTuple):
    """An operator that is fused into its neighbour's kernel."""

    op: Any
    others: Sequence[Buffer]  # its inputs, less the one that runs through the chain


@dataclass
class LoweringContext:
    """One use of an operator in a net. Its kernel adds launches, and returns the output buffers.

    Shapes and types are already checked, nothing is empty, and every float is float32. The first input
    is that of the first part in `before`, and the first output what is left after `after` and `epilogue`.
    """

    compiler: Compiler
    inputs: Sequence[Buffer]
    outputs: Sequence[Spec]
    wanted: Sequence[bool]  # for each output, whether anything reads it
    # A buffer for the first output, with its axes in the given order. It may have gaps between rows,
    # when it is a piece of a Concat's output.
    output: Callable[[Sequence[int]], Buffer]
    # An input's spec, with its values if they are known. The executable then holds only for those.
    setting: Callable[[int], Spec] = lambda index: Spec(())
    before: Sequence[Part] = ()
    after: Sequence[Part] = ()
    # The element-wise operators in front, by the block of the input that they give. Nothing has written that.
    prologues: Mapping[Block, Expression] = field(default_factory=dict)
    # Those that follow, as a function of the operator's own first output.
    epilogue: Callable[[Expression], Expression] | None = None
    # The layer that gives the first input, if that too is left to be computed along with this one.
    fused_producer: "tuple[Any, LoweringContext] | None" = None
    rng: np.random.RandomState | None = None  # of a random operator
    # Its samples are boxes, whose number keeps changing. How it packs weights should not follow that.
    on_boxes: bool = False
    gives_result: bool = False  # an output outlives the run, and will be copied unless it is dense
    label: str = ""  # the method chosen, for benchmark reports
    launches: list[Any] = field(default_factory=list)
    scratch_bytes: int = 0

    def expression(self, x: Buffer) -> Expression:
        """The values of an input."""
        return self.prologues[x.block] if x.block in self.prologues else tensor(x)

    @property
    def added(self) -> Buffer | None:
        """The tensor that a Sum or Add after the operator adds to its output."""
        return next((part.others[0] for part in self.after if part.others), None)

    def floor(self, parts: Sequence[Part]) -> float:
        """The least value that may pass: 0 if a Relu is among `parts`."""
        return 0.0 if any(part.op.type_name == "Relu" for part in parts) else -math.inf


# Gives the leading outputs, at least up to the last one wanted. None leaves the work to the reference.
Lowering = Callable[[Any, LoweringContext], Sequence[Buffer] | None]
L = TypeVar("L", bound=Lowering)


@dataclass(frozen=True)
class KernelDef:
    engine: "Engine"
    lower: Lowering
    any_type: bool = False  # it is not limited to float32
    takes_empty: bool = False  # inputs, that is. Its outputs never are.
    # The operator types that it can take in, in the order in which they would have run. "A|B" is either.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # Whether it can take in one such operator in front, given its own, that one, and its other inputs' count.
    accepts: Callable[[Any, Any, int], bool] = lambda op, part, others: True
    # Whether it can take a producer, given its operator and input specs, and then the producer's.
    fuses_producer: Callable[[Any, Sequence[Spec], Any, Sequence[Spec]], bool] | None = None
    # Whether it can take in element-wise operators: in front of its first input, and after its first output.
    prologue: bool = False
    epilogue: bool = False

    def suits(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
        """Whether it is for tensors of these sizes and types."""
        every = [*inputs, *outputs]
        if not all(spec.size <= self.engine.most_elements for spec in every):
            return False
        if not all(spec.size > 0 for spec in (outputs if self.takes_empty else every)):
            return False
        if any(quantization_of(spec.dtype) for spec in every):
            return self.engine.takes_quantized and all(
                x.dtype == FLOAT32 for x in inputs if x.dtype.kind == "f"
            )
        floats = [*(spec for spec in every if spec.dtype.kind == "f"), *inputs[:1], *outputs[:1]]
        numbers = all(spec.dtype.kind in "fiub" for spec in every)
        return numbers and (self.any_type or all(spec.dtype == FLOAT32 for spec in floats))


class Engine:
    """A set of kernels, at most one for each operator type."""

    def __init__(self, name: str, most_elements: float = math.inf, takes_quantized: bool = False) -> None:
        self.name, self.most_elements, self.takes_quantized = name, most_elements, takes_quantized
        # Copies float32 between any two layouts, for a result that a kernel left as a view.
        self.copy: Callable[[LoweringContext, Buffer, Buffer], object] | None = None
        self.kernels: dict[type[Operator], KernelDef] = {}
        self.elementwise: KernelDef | None = None  # for every operator that has a formula

    def kernel(self, *types: str | type[Operator], **abilities: Any) -> Callable[[L], L]:
        """Register a function as the kernel of these operator types. See `KernelDef` for `abilities`."""

        def register(lower: L) -> L:
            kinds = [operator_type(kind) if isinstance(kind, str) else kind for kind in types]
            self.kernels |= dict.fromkeys(kinds, KernelDef(self, lower, **abilities))
            USER_DEFINITIONS.extend(kind.type_name for kind in kinds if not is_built_in(lower))
            return lower

        return register
