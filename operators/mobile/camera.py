"""The first and last operators of mobile nets, which take and give a camera's pixels."""

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_size
from recaffe.operators.layout import Ordered
from recaffe.operators.quantized import UINT8
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT32, Array, Spec, require


@operator("x:int mean:float -> y")
class PackedInt8BGRANHWCToNCHWCStylizerPreprocess(Operator):
    """Turn NHWC bytes with an alpha channel into float NCHW, subtract `mean` and add noise.

    The noise is a pattern of `noise_size` values that repeats. It is the same on every run, so that video
    does not flicker.
    """

    noise_std: float = 10.0
    noise_size: int = 491

    def __post_init__(self) -> None:
        require(self.noise_std >= 0, f"noise_std cannot be negative, got {self.noise_std}")
        require(self.noise_size >= 1, f"noise_size must be at least 1, got {self.noise_size}")

    def infer(self, x: Spec, mean: Spec) -> Spec:
        fits = x.dtype == UINT8 and x.ndim == 4 and x.shape[3] == 4
        require(fits, f"x should be uint8 (batch, height, width, 4), got {x}")
        require_size(3, mean=mean)
        return Spec((x.shape[0], 3, *x.shape[1:3]), FLOAT32)

    def reference(self, x: Array, mean: Array) -> Array:
        y = x.transpose(0, 3, 1, 2)[:, :3].astype(FLOAT32, order="C")
        y -= mean.reshape(3, 1, 1)
        if self.noise_std:
            y += np.resize(self.noise(min(self.noise_size, y[0].size)), y.shape[1:])
        return y

    def noise(self, count: int) -> Array:
        return np.random.RandomState(0).normal(0, self.noise_std, count).astype(FLOAT32)


@operator("x mean:float -> y")
class BRGNCHWCToPackedInt8BGRAStylizerDeprocess(Operator):
    """Add `mean` to an NCHW image, round it down to bytes, and pack it as NHWC with an opaque alpha."""

    def infer(self, x: Spec, mean: Spec) -> Spec:
        require(x.ndim == 4 and x.shape[1] == 3, f"x should be (batch, 3, height, width), got {x.shape}")
        require_size(3, mean=mean)
        return Spec((x.shape[0], *x.shape[2:], 4), UINT8)

    def reference(self, x: Array, mean: Array) -> Array:
        y = np.full((len(x), *x.shape[2:], 4), 255, UINT8)
        for colour, shift in enumerate(mean.flat):
            y[..., colour] = np.fmax(x[:, colour] + shift, 0).clip(max=255)  # NaN gives 0
        return y


@operator("x mean std -> y")
class NormalizePlanarYUV(Ordered):
    """(x - mean) / std, with a mean and a deviation for each channel."""

    def infer(self, x: Spec, mean: Spec, std: Spec) -> Spec:
        self.require_per_channel(x, mean=mean, std=std)
        return x.like()

    def reference(self, x: Array, mean: Array, std: Array) -> Array:
        shape = self.channel_shape(mean.size, x.ndim)
        return np.asarray((x - mean.reshape(shape)) / std.reshape(shape))
