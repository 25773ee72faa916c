"""The CUDA back end: kernels for float32. Importing this package registers them, and needs no GPU."""

from recaffe.operators.cuda import (  # noqa: F401
    convolution,
    dropout,
    instance_norm,
    losses,
    lrn,
    movement,
    normalization,
    pieces,
    pixels,
    pooling,
    products,
    recurrent,
    roi,
    roi_gradient,
    row_updates,
    segments,
    softmax,
    updates,
)
from recaffe.operators.cuda.launch import CUDA

__all__ = ["CUDA"]
