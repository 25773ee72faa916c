"""Arguments for all the `brew` layers of a kind, within a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

__all__ = ["arg_scope", "get_current_scope"]

Helper = Callable[..., Any]

_scoped: ContextVar[dict[str, dict[str, Any]]] = ContextVar("arguments by layer")


def get_current_scope() -> dict[str, dict[str, Any]]:
    return _scoped.get({})


@contextmanager
def arg_scope(single_helper_or_list: Helper | Sequence[Helper], **kwargs: Any) -> Iterator[None]:
    """Give these arguments to the listed layers."""
    helpers = [single_helper_or_list] if callable(single_helper_or_list) else single_helper_or_list
    outer = get_current_scope()
    inner = {helper.__name__: {**outer.get(helper.__name__, {}), **kwargs} for helper in helpers}
    token = _scoped.set({**outer, **inner})
    try:
        yield
    finally:
        _scoped.reset(token)
