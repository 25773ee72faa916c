"""The NUMBA engine: threaded vector kernels for float32. Importing this package registers them."""

import importlib
import pkgutil

from recaffe.operators.cpu.jit import target as target
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.cpu.threads import set_thread_count, thread_count
from recaffe.operators.registry import load_families

__all__ = ["NUMBA", "set_thread_count", "thread_count"]

load_families("recaffe.operators")  # a kernel may serve every subclass of an operator
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if _module.name != f"{__name__}.jit.abi":  # it imports numba, which a warm cache does without
        importlib.import_module(_module.name)
