"""What each operator means. Importing this package registers them all."""

from recaffe.operators import (  # noqa: F401
    binary,
    convolution,
    fills,
    matrix,
    normalization,
    pooling,
    reductions,
    resampling,
    roi,
    shapes,
    training,
    unary,
)
from recaffe.operators.arguments import UnknownArgumentWarning
from recaffe.operators.base import Backward, Emitter, Operator
from recaffe.operators.registry import OPERATORS, operator, operator_type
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
