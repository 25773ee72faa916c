"""Classes whose instances are made current by a `with` block. Each thread has its own."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

__all__ = ["DefaultManaged", "Managed"]


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.of: dict[type, list[Any]] = defaultdict(list)


_stacks = _Stacks()


class Managed:
    """Inside its block, an instance is `current()` for its class and for those that it derives from."""

    @classmethod
    def current(cls, value: Any = None, required: bool = True) -> Any:
        """`value` if that is given, and otherwise the innermost instance."""
        if value is not None:
            assert isinstance(value, cls), f"expected a {cls.__name__}, got {type(value).__name__}"
            return value
        stack = _stacks.of[cls]
        if required and not stack:
            assert issubclass(cls, DefaultManaged), f"this must be inside a `with {cls.__name__}()` block"
            stack.append(cls())
        return stack[-1] if stack else None

    def _own_stacks(self) -> list[list[Any]]:
        kinds = (kind for kind in type(self).__mro__ if kind not in (Managed, DefaultManaged))
        return [_stacks.of[kind] for kind in kinds if issubclass(kind, Managed)]

    def __enter__(self) -> Self:
        for stack in self._own_stacks():
            stack.append(self)
        return self

    def __exit__(self, *args: Any) -> None:
        for stack in self._own_stacks():
            stack.pop()

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """As a decorator, it is current during each call."""

        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return func(*args, **kwargs)

        return call


class DefaultManaged(Managed):
    """Outside any block, `current()` is an instance made with no arguments."""
