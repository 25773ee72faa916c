"""Filling a table of translation rules."""

from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


def registering(table: dict[str, R]) -> Callable[..., Callable[[R], R]]:
    """A decorator that enters a function in `table`, under each operator type that it is given."""

    def rule(*kinds: str) -> Callable[[R], R]:
        def register(function: R) -> R:
            table.update(dict.fromkeys(kinds, function))
            return function

        return register

    return rule
