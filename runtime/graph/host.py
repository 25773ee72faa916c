"""The base classes of operators that the runtime performs itself: they need nets, blob names or files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recaffe.operators import NeedsData, Operator, Spec, require
from recaffe.proto import NetDef
from recaffe.runtime.graph.ir import Origin
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor

if TYPE_CHECKING:
    from recaffe.runtime.store import BlobStore


@dataclass(frozen=True)
class HostCall:
    """One run of a host operator."""

    origin: Origin  # which names its inputs and outputs
    inputs: list[Tensor]
    number: int  # how often the operator has run before
    store: "BlobStore"  # with all that the run has written so far

    def path(self, name: str, is_absolute: bool = False) -> str:
        """As in Caffe2, even a name that starts with a slash is taken to be inside the root folder."""
        return name if is_absolute else f"{self.store.root_folder}/{name}"


class HostOperator(Operator):
    """It runs exactly once in each run, between two segments, and checks its own inputs."""

    types, has_effects = "any", True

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

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        """Do its work, and give the blobs that it writes."""
        raise NotImplementedError


class ControlFlow(Operator):
    """Whatever its bodies read and write becomes inputs and outputs of its node, declared or not."""

    types = "any"

    @property
    def runs_one_body(self) -> bool:
        """Whether exactly one of its bodies runs, and runs once."""
        return False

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
