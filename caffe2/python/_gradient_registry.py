"""Where gradient rules are looked up. Scripts reach it through `core`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from caffe2.python import scope
from caffe2.python._references import BlobReference
from recaffe.operators.base import GradientSlice as GradientSlice
from recaffe.proto import OperatorDef, OperatorError
from recaffe.runtime.graph.autodiff import (
    SUM_ANYWHERE_TAG,
    SUM_TAG,
    BackwardPass,
    Grad,
    backward_pass,
    map_gradient,
    operator_gradient,
)
from recaffe.runtime.graph.parsing import parse_operator


class IR:
    """What is left of Caffe2's record of a backward pass."""

    IS_AUTO_GEN_SUM_OPS_TAG = SUM_TAG
    ONLY_KEEP_IS_AUTO_GEN_SUM_OPS_TAG = SUM_ANYWHERE_TAG


class GradientRegistry:
    """Rules registered here come before the operators' own."""

    gradient_registry_: ClassVar[dict[str, Callable[..., Any]]] = {}

    @classmethod
    def RegisterGradient(cls, op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorate a function from (op, output gradients) to (gradient ops, input gradients)."""

        def register(rule: Callable[..., Any]) -> Callable[..., Any]:
            cls.gradient_registry_[op_type] = rule
            return rule

        return register

    @classmethod
    def GetGradientForOp(
        cls, op: OperatorDef, g_output: Sequence[Any]
    ) -> tuple[list[OperatorDef], list[Any]]:
        """As in Caffe2, gradients that are offered for side outputs, such as statistics, are passed over."""
        grads = [map_gradient(str, grad) for grad in g_output]
        if op.type not in cls.gradient_registry_:
            signature = parse_operator(op).signature
            grads = [grad if signature.is_main_output(index) else None for index, grad in enumerate(grads)]
        return _rule(op, grads)

    @classmethod
    def GetBackwardPass(
        cls, operators: Sequence[OperatorDef], ys: Any, ys_generate_gradient: bool = False
    ) -> tuple[list[OperatorDef], dict[BlobReference, Any]]:
        result = differentiate(operators, ys)
        for index in result.replaced:
            fault = f"operator #{index} is control flow, which has to keep its steps for its gradient"
            raise OperatorError(f"{fault}; use Net.AddGradientOperators, which arranges that")
        for index, save in result.saves:
            fault = f"operator #{index} overwrites {save.input[0]!r}, which a gradient needs"
            raise OperatorError(f"{fault}; use Net.AddGradientOperators, which keeps a copy")
        return result.operators, gradient_map(result)


def _rule(op: OperatorDef, grads: Sequence[Grad | None]) -> tuple[list[OperatorDef], list[Any]]:
    with scope.EmptyNameScope():  # the rule is given full names
        ops, g_input = GradientRegistry.gradient_registry_.get(op.type, operator_gradient)(op, grads)
    return [ops] if isinstance(ops, OperatorDef) else list(ops or ()), list(g_input)


def differentiate(operators: Sequence[OperatorDef], ys: Iterable[Any] | Mapping[Any, Any]) -> BackwardPass:
    """`ys` lists the blobs to differentiate, or maps each to its gradient."""
    if not isinstance(ys, list | tuple | Mapping):
        raise TypeError(f"ys should be a list or a dict, got {type(ys).__name__}")
    given = ys if isinstance(ys, Mapping) else dict.fromkeys(ys)
    seeds = {str(y): map_gradient(str, grad) for y, grad in given.items()}
    return backward_pass(operators, seeds, _rule)


def gradient_map(result: BackwardPass) -> dict[BlobReference, Any]:
    """Each blob's gradient: a BlobReference, or a GradientSlice of two."""
    return {BlobReference(name): map_gradient(BlobReference, grad) for name, grad in result.gradients.items()}
