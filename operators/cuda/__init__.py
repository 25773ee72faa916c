"""The CUDA back end: kernels for float32. Importing this package registers them, and needs no GPU."""

from recaffe.operators.cuda import (  # noqa: F401
    convolution,
    instance_norm,
    movement,
    normalization,
    pooling,
    roi,
    roi_gradient,
    softmax,
    training,
)
from recaffe.operators.cuda.launch import CUDA

__all__ = ["CUDA"]
