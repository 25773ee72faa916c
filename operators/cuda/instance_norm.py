"""InstanceNorm and its gradient, in either order."""

from recaffe.operators.backend.kernel import ADDED_THEN_RELU
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.cuda.normalization import norm, norm_gradient

CUDA.kernel("InstanceNorm", after=ADDED_THEN_RELU)(norm)
CUDA.kernel("InstanceNormGradient")(norm_gradient)
