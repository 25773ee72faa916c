"""Letting the layers of one name scope use the parameters of another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from caffe2.python import scope

__all__ = ["ParameterSharing", "ParameterSharingContext", "parameter_sharing_context"]


class ParameterSharingContext:
    """The overrides of the `ParameterSharing` blocks that are open."""

    def __init__(self) -> None:
        self._layers: list[Mapping[str, str]] = []

    def add_scope_overrides(self, shared_scopes: Mapping[str, str]) -> None:
        self._layers.append(shared_scopes)

    def pop(self) -> None:
        self._layers.pop()

    def get_parameter_name(self, name: str) -> str:
        """The full name of a parameter that is made in the current scope."""
        overrides = {old: new for layer in self._layers for old, new in layer.items()}
        prefix = scope.CurrentNameScope()
        # An override may lead to another. Each is used once, so a cycle ends.
        while matches := [old for old in overrides if prefix.startswith(old)]:
            old = max(matches, key=len)
            prefix = overrides.pop(old) + prefix.removeprefix(old)
        return prefix + name


parameter_sharing_context = ParameterSharingContext()


@contextmanager
def ParameterSharing(shared_scopes: Mapping[str, str]) -> Iterator[None]:
    """Each key's scope uses the parameters of its value's. Both lie within the current scope."""
    outer = scope.CurrentNameScope()
    overrides = {
        outer + scope.as_prefix(old): outer + scope.as_prefix(new) for old, new in shared_scopes.items()
    }
    parameter_sharing_context.add_scope_overrides(overrides)
    try:
        yield
    finally:
        parameter_sharing_context.pop()
