"""Name and device scopes. Each thread has its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recaffe.proto import DeviceOption

__all__ = [
    "CurrentDeviceScope",
    "CurrentNameScope",
    "DeviceScope",
    "EmptyDeviceScope",
    "EmptyNameScope",
    "NameScope",
]

_NAMESCOPE_SEPARATOR = "/"


class _Scopes(threading.local):
    name = ""
    device: DeviceOption | None = None


_scopes = _Scopes()


@contextmanager
def _setting(attribute: str, value: Any) -> Iterator[None]:
    outer = getattr(_scopes, attribute)
    setattr(_scopes, attribute, value)
    try:
        yield
    finally:
        setattr(_scopes, attribute, outer)


def CurrentNameScope() -> str:
    return _scopes.name


def as_prefix(name: str) -> str:
    """A scope's name as it starts a blob's."""
    return name and name.removesuffix(_NAMESCOPE_SEPARATOR) + _NAMESCOPE_SEPARATOR


def CurrentDeviceScope() -> DeviceOption | None:
    return _scopes.device


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Put `prefix/` before blob names given as strings. With `reset`, outer scopes do not count."""
    assert isinstance(prefix, str), f"a name scope is a string, got {type(prefix).__name__}"
    own = prefix + _NAMESCOPE_SEPARATOR if prefix else ""
    with _setting("name", own if reset else _scopes.name + own):
        yield


@contextmanager
def DeviceScope(scope: DeviceOption | None, node_name: str | None = None) -> Iterator[None]:
    """Give new operators and fed blobs this device.

    The node name and extra_info of outer scopes carry over.
    """
    assert isinstance(scope, DeviceOption) or (not scope and node_name), "needs a DeviceOption or a node name"
    option, outer = DeviceOption(), _scopes.device or DeviceOption()
    option.MergeFrom(scope or DeviceOption())
    if node_name or (outer.HasField("node_name") and not option.HasField("node_name")):
        option.node_name = node_name or outer.node_name
    option.extra_info[:] = sorted([*option.extra_info, *outer.extra_info])
    with _setting("device", option):
        yield


@contextmanager
def EmptyNameScope() -> Iterator[None]:
    """Leave all name scopes for the block."""
    with _setting("name", ""):
        yield


@contextmanager
def EmptyDeviceScope() -> Iterator[None]:
    """Leave all device scopes for the block."""
    with _setting("device", None):
        yield
