"""The NUMBA engine: threaded vector kernels for float32. Importing this package registers them."""

from recaffe.operators.cpu import convolution, movement, normalization, pooling, roi_average  # noqa: F401
from recaffe.operators.cpu import target as target
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.cpu.threads import set_thread_count, thread_count

__all__ = ["NUMBA", "set_thread_count", "thread_count"]
