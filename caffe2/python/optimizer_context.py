"""Giving the parameters that are made in a block optimizers of their own."""

from typing import Any

from caffe2.python import context
from caffe2.python.modifier_context import DEFAULT_MODIFIER, ModifierContext, UseModifierBase

__all__ = ["DEFAULT_OPTIM", "OptimizerContext", "UseOptimizer"]

DEFAULT_OPTIM = DEFAULT_MODIFIER


class OptimizerContext(ModifierContext, context.DefaultManaged):
    has_optimizer, get_optimizer = ModifierContext._has_modifier, ModifierContext._get_modifier


class UseOptimizer(UseModifierBase):
    """Takes an optimizer, or a dict of them by parameter tag, as in `{"WEIGHT": adam, "DEFAULT": sgd}`."""

    def _context_class(self) -> Any:
        return OptimizerContext
