"""The base classes of operators that the runtime performs itself: they need nets, blob names or files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from recaffe.operators import Array, NeedsData, Operator, Spec, require
from recaffe.proto import BlobProto, NetDef, OperatorError
from recaffe.runtime.graph.ir import Origin
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor, holding, placed

if TYPE_CHECKING:
    from recaffe.runtime.store import BlobStore


Held = TypeVar("Held", bound="Resource")


class Resource:
    """What a blob may hold in place of a tensor, such as a queue. Operators change it in place."""

    description: ClassVar[str]  # with its article
    saved_type: ClassVar[str] = ""  # the type of its BlobProto, if it can be saved

    def to_proto(self) -> BlobProto:
        """Without the name and the type."""
        raise NotImplementedError

    @classmethod
    def from_proto(cls, saved: BlobProto) -> Self:
        raise NotImplementedError


@dataclass
class HostCall:
    """One run of a host operator."""

    origin: Origin  # which names its inputs and outputs
    inputs: list[Tensor]
    number: int  # how often the operator has run before
    store: "BlobStore"  # with all that the run has written so far
    state: dict[str, Any] = field(default_factory=dict)  # which lasts as long as the created net

    @property
    def arrays(self) -> list[Array]:
        return [tensor.array for tensor in self.inputs]

    @property
    def rng(self) -> np.random.RandomState:
        """For an operator that is `random`."""
        assert self.origin.rng is not None
        return self.origin.rng

    def held(self, kind: type[Held], position: int = 0) -> Held:
        """The resource in an input."""
        found = self.inputs[position].held
        if not isinstance(found, kind):
            got = getattr(found, "description", self.inputs[position].spec)
            raise OperatorError(
                f"blob {self.origin.inputs[position]!r} should be {kind.description}, got {got}"
            )
        return found

    def results(self, *values: Any) -> dict[str, Tensor]:
        """Its outputs, from resources and from arrays that nothing else will write."""
        arrays = (holding(x) if isinstance(x, Resource) else np.asarray(x, order="C") for x in values)
        return {name: placed(array, self.origin.gpu) for name, array in zip(self.origin.outputs, arrays)}

    def path(self, name: str, is_absolute: bool = False) -> str:
        """As in Caffe2, even a name that starts with a slash is taken to be inside the root folder."""
        return name if is_absolute else f"{self.store.root_folder}/{name}"


class HostOperator(Operator):
    """It runs exactly once in each run, between two segments, and checks its own inputs."""

    types, has_effects = "any", True
    # It reads and writes its blobs in one step, which no other such operator comes between. It never waits.
    is_atomic: ClassVar[bool] = False
    # It may run before earlier operators that do not touch its blobs, so as not to split their segment.
    runs_early: ClassVar[bool] = False
    # How many of its first inputs may be blobs that nothing has written yet.
    may_be_unwritten: ClassVar[int] = 0

    @property
    def touches_files(self) -> bool:
        return False

    @property
    def is_commit_point(self) -> bool:
        """Whether the world outside sees it run, so that what came before cannot be undone."""
        return self.touches_files

    @property
    def sees_workspace(self) -> bool:
        """Whether it may read or write blobs that it does not name, or leave an output unwritten."""
        return False

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """Only shape inference asks."""
        raise NeedsData

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        """Do its work, and give the blobs that it writes."""
        raise NotImplementedError


class SharedOperator(HostOperator):
    """It changes something that other threads or processes see."""

    @property
    def is_commit_point(self) -> bool:
        return True


class ControlFlow(Operator):
    """Whatever its bodies read and write becomes inputs and outputs of its node, declared or not."""

    types = "any"

    @property
    def runs_one_body(self) -> bool:
        """Whether exactly one of its bodies runs, and runs once."""
        return False

    @property
    def scope_effect(self) -> str:
        """What a run does with `saved_blobs` and the scope that is its last blob: push, pop or reuse."""
        return ""

    @property
    def saved_blobs(self) -> Sequence[str]:
        return ()

    def nets(self) -> dict[str, NetDef]:
        return {name: value for name, value in vars(self).items() if isinstance(value, NetDef)}

    def bindings(self, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str] | None:
        """The enclosing net's name for each blob that a body shares with it. None if it shares them all."""
        return None

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        """`condition` reads the first input's blob as it is now; `run` runs a body, if there is one of
        that name.
        """
        raise NotImplementedError


def truth(blobs: Mapping[str, Tensor], name: str) -> bool:
    require(blobs[name] is not UNWRITTEN, f"its condition, blob {name!r}, has not been fed")
    condition = blobs[name].array
    require(
        condition.size == 1 and condition.dtype == bool,
        f"the condition should be one bool, got {blobs[name].spec}",
    )
    return bool(condition.item())
