"""What `optimizer_context` and `regularizer_context` share: choices by name, made for a `with` block."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, Self

__all__ = ["DEFAULT_MODIFIER", "ModifierContext", "UseModifierBase"]

DEFAULT_MODIFIER = "DEFAULT"


class ModifierContext:
    """The choices of the blocks that are open. An inner one's win."""

    def __init__(self) -> None:
        self._modifiers: ChainMap[str, Any] = ChainMap()

    def push_modifiers(self, modifiers: Mapping[str, Any]) -> None:
        self._modifiers = self._modifiers.new_child(dict(modifiers))

    def pop_modifiers(self) -> None:
        self._modifiers = self._modifiers.parents

    def _has_modifier(self, name: str) -> bool:
        return name in self._modifiers

    def _get_modifier(self, name: str) -> Any:
        assert name in self._modifiers, f"no open block has chosen anything for {name!r}"
        return self._modifiers[name]


class UseModifierBase:
    """A block that makes choices. One that comes without a name is the default."""

    def __init__(self, modifier_or_dict: Any) -> None:
        is_named = isinstance(modifier_or_dict, Mapping)
        self._modifiers = modifier_or_dict if is_named else {DEFAULT_MODIFIER: modifier_or_dict}

    def _context_class(self) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._context_class().current().push_modifiers(self._modifiers)
        return self

    def __exit__(self, *args: Any) -> None:
        self._context_class().current().pop_modifiers()
