"""The blobs of a workspace. Nets hold this and not the workspace, so that nothing refers back to that."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from recaffe.runtime.blob import CHANGES, Blob
from recaffe.runtime.graph.tensor import UNWRITTEN

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace


class BlobStore:
    """It sees its parent's blobs. Unless it is `isolated` it writes to them too."""

    # Gives the workspace that these are the blobs of, for a Python operator that asks for it.
    workspace: "Callable[[BlobStore], Workspace]"

    def __init__(self, parent: "BlobStore | None", isolated: bool, device: str | None) -> None:
        self.parent, self.isolated, self.device = parent, isolated, device
        self.root_folder: str = parent.root_folder if parent else "."
        self.own: dict[str, Blob] = {}
        self.changes = 0  # to the set of its own blobs

    def names(self) -> list[str]:
        """Newest first."""
        return list(dict.fromkeys([*reversed(self.own), *(self.parent.names() if self.parent else ())]))

    def find(self, name: str) -> Blob | None:
        return self.own.get(name) or (self.parent.find(name) if self.parent else None)

    def create(self, name: str) -> Blob:
        """The blob that a write to `name` goes to. One that exists keeps its value."""
        blob = self.find(name)
        if blob is None or (self.isolated and name not in self.own):
            self.changes += 1
            with CHANGES:
                blob = self.own.setdefault(name, Blob(name, blob.snapshot() if blob else UNWRITTEN))
        return blob

    def remove(self, name: str) -> bool:
        self.changes += 1
        with CHANGES:
            return self.own.pop(name, None) is not None

    def clear(self) -> None:
        self.changes += 1
        with CHANGES:
            self.own = {}


class InnerStore(BlobStore):
    """The blobs of a sub-net that has its own, but for those that `bindings` gives the outer names of."""

    def __init__(self, outer: BlobStore, bindings: Mapping[str, str]) -> None:
        super().__init__(None, False, outer.device)
        self._outer, self._bindings = outer, bindings
        self.root_folder, self.workspace = outer.root_folder, lambda _: outer.workspace(outer)

    def find(self, name: str) -> Blob | None:
        return self._outer.find(self._bindings[name]) if name in self._bindings else self.own.get(name)

    def create(self, name: str) -> Blob:
        return self._outer.create(self._bindings[name]) if name in self._bindings else super().create(name)
