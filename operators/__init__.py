"""What each operator means. Importing this package registers them all."""

import importlib
import pkgutil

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

# The kernels' packages are left until a net needs them, as LLVM takes a while to import.
for _family in ("tensor", "math", "nn", "detection", "sparse", "training", "mobile", "onnx"):
    for _module in pkgutil.iter_modules(importlib.import_module(f"{__name__}.{_family}").__path__):
        importlib.import_module(f"{__name__}.{_family}.{_module.name}")
