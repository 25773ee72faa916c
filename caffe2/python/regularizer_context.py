"""Naming regularizers for a block, for the code inside it to look up."""

from typing import Any

from caffe2.python import context
from caffe2.python.modifier_context import ModifierContext, UseModifierBase

__all__ = ["RegularizerContext", "UseRegularizer"]


class RegularizerContext(ModifierContext, context.DefaultManaged):
    has_regularizer, get_regularizer = ModifierContext._has_modifier, ModifierContext._get_modifier


class UseRegularizer(UseModifierBase):
    """Takes a regularizer, or a dict of them by name."""

    def _context_class(self) -> Any:
        return RegularizerContext
