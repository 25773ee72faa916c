"""Normalization, and the per-channel scaling that it comes down to at test time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import flattened, sum_to
from recaffe.operators.base import Backward, Emitter, Handle, Operator
from recaffe.operators.checks import require_groups
from recaffe.operators.layout import Ordered, along_channels, other_than_channels
from recaffe.operators.math.binary import Add, Div, Mul, Sub
from recaffe.operators.math.unary import Rsqrt, Sqrt
from recaffe.operators.nn.batch_statistics import backward_by_sums, per_channel_count, standardize_by_sums
from recaffe.operators.nn.standardizing import (
    moments_rule,
    plus_epsilon,
    require_epsilon,
    reshaped,
    standardize,
    standardize_backward,
)
from recaffe.operators.registry import operator
from recaffe.operators.signature import Signature, beside_float32
from recaffe.operators.spec import Array, Spec, as_matrix, canonical_axis, require, wide
from recaffe.operators.tensor import sizes
from recaffe.operators.tensor.permutations import NCHW2NHWC, NHWC2NCHW
from recaffe.operators.tensor.shapes import Concat, ExpandDims, Flatten, Squeeze


class ChannelOperator(Ordered):
    """An operator that ends by scaling and shifting each channel."""

    def affine(self, x: Array, scale: Array, bias: Array) -> Array:
        """x is channels-first; the result is in this operator's order."""
        y: Array = x * along_channels(scale, x.ndim) + along_channels(bias, x.ndim)
        return self.from_nchw(y)

    def affine_rule(self, g: Emitter, x: Handle, scale: Handle, bias: Handle, order: str) -> Handle:
        axis = 1 if order == "NCHW" else -1
        return g(Add(broadcast=True, axis=axis), g(Mul(broadcast=True, axis=axis), x, scale), bias)


@operator("x scale bias -> y", gradient="dy x scale -> dx dscale dbias")
class AffineChannel(ChannelOperator):
    """Scale and shift each channel."""

    elementwise = True
    per_sample = True

    is_learnable: bool = False

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> Spec:
        self.require_per_channel(x, scale=scale, bias=bias)
        return x.like()

    def reference(self, x: Array, scale: Array, bias: Array) -> Any:
        shape = self.channel_shape(scale.size, x.ndim)
        return x * scale.reshape(shape) + bias.reshape(shape)

    def gradient_ports(self) -> str:
        return super().gradient_ports() if self.is_learnable else "dy scale -> dx"

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return super().recover_inputs(given) | {"bias": given["scale"].like()}

    def backward(self, x: Array, scale: Array, dy: Array) -> tuple[Array, ...]:
        shape = self.channel_shape(scale.size, dy.ndim)
        dx = dy * scale.reshape(shape)
        return (dx, sum_to(dy * x, shape), sum_to(dy, shape)) if self.is_learnable else (dx,)


class GroupedNorm(ChannelOperator):
    """Normalizes groups of channels within each sample. The gradient works its statistics out afresh."""

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        require_epsilon(self.epsilon)

    def groups(self, channels: int) -> int:
        raise NotImplementedError

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> tuple[Spec, ...]:
        self.require_per_channel(x, scale=scale, bias=bias)
        batch, channels, _ = self.split(x)
        statistics = x.like((batch, self.groups(channels)))
        return x.like(), statistics, statistics

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 5 * inputs[0].size

    def reference(self, x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
        x = self.to_nchw(x)
        unit, mean, rstd = standardize(self._grouped(x), (2,), self.epsilon)
        return self.affine(unit.reshape(x.shape), scale, bias), mean, rstd

    def backward(self, x: Array, scale: Array, dy: Array) -> tuple[Array, ...]:
        x, dy, axes = self.to_nchw(x), self.to_nchw(wide(dy)), other_than_channels(x)
        unit, _, rstd = standardize(self._grouped(x), (2,), self.epsilon)
        dx = standardize_backward(unit, rstd, self._grouped(dy * along_channels(scale, x.ndim)), (2,))
        return self.from_nchw(dx.reshape(x.shape)), (dy * unit.reshape(x.shape)).sum(axes), dy.sum(axes)

    def rule(self, g: Emitter, x: Handle, scale: Handle, bias: Handle, groups: int) -> Sequence[Handle]:
        """`groups` is a size for Reshape, so 0 keeps the channels apart."""
        if self.order == "NHWC":  # with a spare axis, as Caffe2 cannot reorder a matrix
            x = g(NHWC2NCHW(), g(ExpandDims(dims=(1,)), x))
        grouped, shape = reshaped(g, x, (0, groups, -1))
        centred, mean, variance = moments_rule(g, grouped, self.epsilon)
        rstd = g(Rsqrt(), variance)
        unit = reshaped(g, g(Mul(broadcast=True, axis=0), centred, rstd), shape)[0]
        y = self.affine_rule(g, unit, scale, bias, "NCHW")
        return y if self.order == "NCHW" else g(Squeeze(dims=(1,)), g(NCHW2NHWC(), y)), mean, rstd

    def _grouped(self, x: Array) -> Array:
        groups = self.groups(x.shape[1])
        return x.reshape(len(x), groups, math.prod(x.shape[1:]) // max(groups, 1))


@operator("x scale bias -> y mean? rstd?", gradient="x scale bias dy mean? rstd? -> dx dscale dbias")
class InstanceNorm(GroupedNorm):
    """Normalize each channel of each sample, then scale and shift it.

    rstd is 1 / sqrt(variance + epsilon).
    """

    per_sample = True

    def groups(self, channels: int) -> int:
        return channels

    def decompose(self, g: Emitter, x: Handle, scale: Handle, bias: Handle) -> Sequence[Handle]:
        return self.rule(g, x, scale, bias, 0)


@operator("x scale bias -> y mean? rstd?", gradient="dy x scale bias mean rstd -> dx dscale dbias")
class GroupNorm(GroupedNorm):
    """Normalize each of `group` groups of channels in each sample, then scale and shift each channel."""

    group: int = 32

    def groups(self, channels: int) -> int:
        require_groups(channels, self.group)
        return self.group

    def decompose(self, g: Emitter, x: Handle, scale: Handle, bias: Handle) -> Sequence[Handle]:
        return self.rule(g, x, scale, bias, self.group)


@operator("x scale? bias? -> y mean? std?", gradient="dy y mean std x scale -> dx dscale dbias")
class LayerNorm(Operator):
    """Normalize over the axes from `axis` on; with `elementwise_affine`, scale and shift each position."""

    elementwise = True  # which gives its gradient a kernel

    axis: int = 1
    epsilon: float = 1e-5
    elementwise_affine: bool = False

    def __post_init__(self) -> None:
        require_epsilon(self.epsilon)

    def infer(self, x: Spec, *affine: Spec) -> tuple[Spec, ...]:
        axis = canonical_axis(self.axis, x.ndim)
        width = as_matrix(x.shape, axis)[1]
        require(
            len(affine) == 2 * self.elementwise_affine, "scale and bias go together with elementwise_affine"
        )
        require(all(part.size == width for part in affine), f"scale and bias need {width} values each")
        statistics = x.like((*x.shape[:axis], 1))
        return x.like(), statistics, statistics

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 5 * outputs[0].size

    def reference(self, x: Array, *affine: Array) -> tuple[Array, ...]:
        unit, mean, rstd = standardize(flattened(x, self.axis), (1,), self.epsilon)
        return unit * affine[0].ravel() + affine[1].ravel() if affine else unit, mean, 1 / rstd

    def gradient_ports(self) -> str:
        return super().gradient_ports() if self.elementwise_affine else "dy y mean std x -> dx"

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"bias": given["scale"].like()} if "scale" in given else {}

    def backward(self, x: Array, dy: Array, scale: Array | None = None) -> tuple[Array, ...]:
        shape = as_matrix(x.shape, self.axis)
        (unit, _, rstd), dy = standardize(x.reshape(shape), (1,), self.epsilon), wide(dy).reshape(shape)
        dx = standardize_backward(unit, rstd, dy if scale is None else dy * scale.ravel(), (1,))
        return dx, (dy * unit).sum(0), dy.sum(0)

    def decompose(self, g: Emitter, x: Handle, *affine: Handle) -> Sequence[Handle]:
        # A negative axis counts the axes to reduce; a positive one says where to flatten them into one.
        rows, shape = (x, None) if self.axis < 0 else reshaped(g, x, (*[0] * self.axis, -1))
        centred, mean, variance = moments_rule(g, rows, self.epsilon, max(1, -self.axis))
        std = g(Sqrt(), variance)
        y = g(Div(broadcast=True, axis=0), centred, std)
        if affine:
            y, full = g(Flatten(axis=self.axis), y), g(sizes.Shape(), x)
            scale, bias = (reshaped(g, part, (-1,))[0] for part in affine)
            y, shape = g(Add(), g(Mul(), y, scale), bias), full
        columns = [g.emit(Concat(axis=-1, add_axis=True), part, outputs=2)[0] for part in (mean, std)]
        return y if shape is None else reshaped(g, y, shape)[0], *columns


@operator(
    "x scale:float bias:float mean:float var:float sums:float? sumsq:float? "
    "-> y new_mean? new_var? batch_mean? batch_rstd?",
    gradient="x scale:float dy batch_mean:float batch_rstd:float -> dx dscale dbias",
)
class SpatialBN(ChannelOperator):
    """Batch normalization.

    With `is_test` it uses mean and var; otherwise it measures the batch and updates them. With `num_batches`
    above 1 it measures that many together, from the totals of their ChannelStats.
    """

    is_test: bool = False
    epsilon: float = 1e-5
    momentum: float = 0.9
    num_batches: int = 1

    def __post_init__(self) -> None:
        require_epsilon(self.epsilon)
        require(0 <= self.momentum <= 1, f"momentum must be from 0 to 1, got {self.momentum}")
        require(self.num_batches >= 1, f"num_batches must be at least 1, got {self.num_batches}")

    @property
    def is_multi_batch(self) -> bool:
        return self.num_batches > 1 and not self.is_test

    def infer(self, x: Spec, scale: Spec, bias: Spec, mean: Spec, var: Spec, *sums: Spec) -> tuple[Spec, ...]:
        require(
            len(sums) == 2 * self.is_multi_batch, "sums and sumsq go with training on num_batches above 1"
        )
        types = [beside_float32(x, scale), scale, bias, mean, var]
        Signature.parse("x scale bias mean var ->").check_types(types, "float")
        totals = dict(zip(("sums", "sumsq"), sums))
        self.require_per_channel(x, scale=scale, bias=bias, mean=mean, var=var, **totals)
        return (x.like(),) if self.is_test else (x.like(), mean.like(), var.like(), *[mean.like()] * 2)

    def written(self, outputs: int) -> int:
        return 1 if self.is_test else outputs

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return (2 if self.is_test else 5) * inputs[0].size

    def as_affine(self, scale: Array, bias: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        """The scale and bias of the AffineChannel that this is at test time."""
        gain = scale.ravel() / np.sqrt(wide(var.ravel()) + self.epsilon)
        return gain.astype(scale.dtype), (bias.ravel() - mean.ravel() * gain).astype(scale.dtype)

    def reference(self, x: Array, scale: Array, bias: Array, *statistics: Array) -> tuple[Array, ...]:
        x, (mean, var, *sums) = self.to_nchw(x), statistics
        if self.is_test:
            return (self.affine(x, *self.as_affine(scale, bias, mean, var)),)
        count, share = per_channel_count(x) * self.num_batches, 1 - self.momentum
        if not count:
            return x, mean, var, np.zeros_like(mean), np.zeros_like(mean)
        if sums:
            unit, *measured = standardize_by_sums(x, sums[0], sums[1], count, self.epsilon)
        else:
            unit, *measured = standardize(x, other_than_channels(x), self.epsilon)
        batch_mean, rstd = (part.reshape(mean.shape) for part in measured)
        unbiased = (1 / rstd**2 - self.epsilon) * count / max(count - 1, 1)
        new_var = var + share * (unbiased.reshape(var.shape) - var)
        return self.affine(unit, scale, bias), mean + share * (batch_mean - mean), new_var, batch_mean, rstd

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(
            not self.is_multi_batch, "add ChannelBackpropStats and SpatialBNGradient for each batch yourself"
        )
        return super().gradient(g)

    def gradient_ports(self) -> str:
        if self.is_multi_batch:
            measured = "batch_mean:float batch_rstd:float scale_sums:float bias_sums:float"
            return f"x scale:float dy {measured} -> dx dscale dbias"
        return (
            "x scale:float dy mean:float var:float -> dx dscale dbias"
            if self.is_test
            else super().gradient_ports()
        )

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        self.require_per_channel(
            given["x"], **{name: given[name] for name in given if name.endswith("_sums")}
        )
        names = ("bias", "mean", "var", *("sums", "sumsq") * self.is_multi_batch)
        return {name: given["scale"].like() for name in names if name not in given}

    def backward(
        self,
        x: Array,
        scale: Array,
        dy: Array,
        mean: Array,
        var: Array,
        batch_mean: Any = None,
        batch_rstd: Any = None,
        scale_sums: Any = None,
        bias_sums: Any = None,
    ) -> tuple[Array, ...]:
        x, dy, axes = self.to_nchw(x), self.to_nchw(wide(dy)), other_than_channels(x)
        if self.is_multi_batch:
            averages = [np.where(x.size, total / self.num_batches, 0) for total in (scale_sums, bias_sums)]
            dx = backward_by_sums(x, dy, scale, batch_mean, batch_rstd, *averages)
            return self.from_nchw(dx), *averages
        dunit = dy * along_channels(scale, x.ndim)
        if self.is_test:
            rstd = 1 / np.sqrt(along_channels(wide(var), x.ndim) + self.epsilon)
            unit, dx = (x - along_channels(mean, x.ndim)) * rstd, dunit * rstd
        else:
            rstd = along_channels(wide(batch_rstd), x.ndim)
            unit = (x - along_channels(wide(batch_mean), x.ndim)) * rstd
            dx = standardize_backward(unit, rstd, dunit, axes)
        return self.from_nchw(dx), (dy * unit).sum(axes), dy.sum(axes)

    @property
    def is_composite(self) -> bool:
        return self.is_test

    def decompose(self, g: Emitter, x: Handle, *parameters: Handle) -> Sequence[Handle]:
        scale, bias, mean, var = parameters
        gain = g(Mul(), scale, g(Rsqrt(), plus_epsilon(g, var, self.epsilon)))
        return [self.affine_rule(g, x, gain, g(Sub(), bias, g(Mul(), mean, gain)), self.order)]
