"""The CUDA back end: kernels for float32. Importing this package registers them, and needs no GPU."""

from recaffe.operators.cuda import convolution, movement, normalization, pooling, roi, softmax, training  # noqa: F401
from recaffe.operators.cuda.launch import CUDA

__all__ = ["CUDA"]
