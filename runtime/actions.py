"""Operators that the runtime performs itself, because they need blob names, files or the workspace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recaffe.operators import NeedsData, Operator, Spec
from recaffe.runtime.blob import Tensor
from recaffe.runtime.graph import Origin

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace


@dataclass(frozen=True)
class Call:
    """One run of an action."""

    origin: Origin  # which names its inputs and outputs
    inputs: list[Tensor]
    number: int  # how often the operator has run before
    # For an action that `sees_workspace`, a child of the net's workspace, with the run's values so far.
    # What the action writes there is kept if the run succeeds. Any other action only reads its settings.
    workspace: "Workspace"

    def path(self, name: str, is_absolute: bool = False) -> str:
        """As in Caffe2, even a name that starts with a slash is taken to be inside the root folder."""
        return name if is_absolute else f"{self.workspace.root_folder}/{name}"


class Action(Operator):
    """It runs exactly once in each run, between two plans, and checks its own inputs."""

    types, has_effects = "any", True

    @property
    def touches_files(self) -> bool:
        return False

    @property
    def sees_workspace(self) -> bool:
        """Whether it may read or write blobs that it does not name, or leave an output unwritten."""
        return False

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData

    def perform(self, call: Call) -> Mapping[str, Tensor]:
        """Do its work, and give the blobs that it writes."""
        raise NotImplementedError
