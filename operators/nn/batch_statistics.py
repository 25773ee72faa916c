"""The sums that let SpatialBN normalize several batches, each perhaps on its own device, as one."""

import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle
from recaffe.operators.layout import Ordered, along_channels, other_than_channels
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require_shape, wide
from recaffe.operators.tensor.shapes import grads_or_zeros


def per_channel_count(x: Array) -> int:
    return len(x) * math.prod(x.shape[2:])


def standardize_by_sums(
    x: Array, sums: Array, sumsq: Array, count: int, epsilon: float
) -> tuple[Array, Array, Array]:
    """`standardize` for the channels of x, from ChannelStats' sums over `count` values each."""
    mean, mean_square = (along_channels(wide(total), x.ndim) / max(count, 1) for total in (sums, sumsq))
    rstd = 1 / np.sqrt(np.maximum(mean_square - mean * mean, 0) + epsilon)
    return (x - mean) * rstd, mean, rstd


def backward_by_sums(x: Array, dy: Array, *per_channel: Array) -> Array:
    """SpatialBN's dx, from the scale, mean and rstd, and an average batch's dscale and dbias."""
    scale, mean, rstd, dscale, dbias = (along_channels(wide(part), x.ndim) for part in per_channel)
    drift = (dbias + (x - mean) * rstd * dscale) / max(per_channel_count(x), 1)
    return np.asarray(scale * rstd * (dy - drift))


@operator("x -> sums sumsq")
class ChannelStats(Ordered):
    """The sum of each channel, and of its squares. Added up over batches, they go to SpatialBN."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        totals = Spec((self.split(x)[1],), np.promote_types(x.dtype, np.float32))  # float16 would overflow
        return totals, totals

    def reference(self, x: Array) -> tuple[Array, Array]:
        x, axes = self.to_nchw(wide(x)), other_than_channels(x)
        return x.sum(axes), (x * x).sum(axes)


@operator("x -> mean mean_square")
class BatchMoments(ChannelStats):
    """The mean of each channel, and of its squares."""

    def reference(self, x: Array) -> tuple[Array, Array]:
        (sums, sumsq), count = super().reference(x), max(per_channel_count(self.to_nchw(x)), 1)
        return sums / count, sumsq / count

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(BatchMomentsGradient(order=self.order), *grads_or_zeros(g), g.inputs[0])]


@operator("dmean:float dmean_square:float x -> dx")
class BatchMomentsGradient(Ordered):
    """The gradient of BatchMoments."""

    def infer(self, dmean: Spec, dmean_square: Spec, x: Spec) -> Spec:
        self.require_per_channel(x, dmean=dmean, dmean_square=dmean_square)
        return x.like()

    def reference(self, dmean: Array, dmean_square: Array, x: Array) -> Array:
        x = self.to_nchw(x)
        slopes = along_channels(dmean, x.ndim) + 2 * x * along_channels(dmean_square, x.ndim)
        return self.from_nchw(np.asarray(slopes / per_channel_count(x)))


@operator("x mean:float rstd:float dy -> scale_sums bias_sums")
class ChannelBackpropStats(Ordered):
    """One batch's gradients of SpatialBN's scale and bias. Added up, they go to SpatialBNGradient."""

    def infer(self, x: Spec, mean: Spec, rstd: Spec, dy: Spec) -> tuple[Spec, Spec]:
        self.require_per_channel(x, mean=mean, rstd=rstd)
        require_shape("dy", dy, x.shape)
        return mean.like([mean.size]), mean.like([mean.size])

    def reference(self, x: Array, mean: Array, rstd: Array, dy: Array) -> tuple[Array, Array]:
        x, dy, axes = self.to_nchw(wide(x)), self.to_nchw(wide(dy)), other_than_channels(x)
        return (dy * (x - along_channels(mean, x.ndim))).sum(axes) * rstd.ravel(), dy.sum(axes)
