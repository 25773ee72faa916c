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

# The kernels' packages are left until a plan needs them, as numba takes a while to import.
for _family in pkgutil.iter_modules(__path__):
    if not _family.ispkg:
        importlib.import_module(f"{__name__}.{_family.name}")
