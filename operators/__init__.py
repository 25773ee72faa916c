"""What each operator means. A family is imported when one of its operators is first asked for."""

from recaffe.operators.arguments import UnknownArgumentWarning
from recaffe.operators.base import Backward, Emitter, Operator
from recaffe.operators.registry import OPERATORS, add_family, operator, operator_type
from recaffe.operators.spec import Array, NeedsData, Spec, require

__all__ = [
    "OPERATORS",
    "Array",
    "Backward",
    "Emitter",
    "NeedsData",
    "Operator",
    "Spec",
    "UnknownArgumentWarning",
    "operator",
    "operator_type",
    "require",
]

# They are searched in this order, so the rarer come last.
for _family in ("tensor", "math", "nn", "detection", "sparse", "sequence", "training", "mobile", "onnx"):
    add_family(f"{__name__}.{_family}")
