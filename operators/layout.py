"""Base classes for operators on images: where the channels are, and how a window slides."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recaffe.operators.base import Operator
from recaffe.operators.spec import Array, Shape, Spec, require
from recaffe.operators.symbolic import arange, greatest, select

VALID, SAME, CAFFE_POOLING = 1, 2, 3  # values of legacy_pad
LARGEST_STEP = 2**31 - 1  # Caffe2 holds kernels, strides and dilations in 32 bits
# Padding takes memory and time that no tensor's shape shows. It may grow a plane to either of these.
PADDED_PIXELS, PADDED_GROWTH = 2**22, 64


class Transposable(Protocol):
    @property
    def ndim(self) -> int: ...

    def transpose(self, axes: Shape, /) -> Self: ...


T = TypeVar("T", bound=Transposable)


def channels_first(x: T) -> T:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))


def channels_last(x: T) -> T:
    return x.transpose((0, *range(2, x.ndim), 1))


def along_channels(values: Array, ndim: int) -> Array:
    """Per-channel values, shaped to broadcast against a channels-first tensor."""
    return values.reshape(values.size, *[1] * (ndim - 2))


def other_than_channels(x: Array) -> Shape:
    return (0, *range(2, x.ndim))


class Ordered(Operator):
    """An operator on (batch, channels, *space) tensors, or on the same with the channels last."""

    keeps_type = True

    order: Literal["NCHW", "NHWC"] = "NCHW"

    def split(self, x: Spec, name: str = "x", space: int | None = None) -> tuple[int, int, Shape]:
        """The batch size, channel count and spatial shape. `space` is the spatial rank needed, if any."""
        require(x.ndim >= 2, f"{name} needs batch and channel axes, got shape {x.shape}")
        require(
            space in (None, x.ndim - 2),
            f"{name} should be {self.order} with a batch axis, got shape {x.shape}",
        )
        if self.order == "NCHW":
            return x.shape[0], x.shape[1], x.shape[2:]
        return x.shape[0], x.shape[-1], x.shape[1:-1]

    def join(self, batch: int, channels: int, space: Shape) -> Shape:
        return (batch, channels, *space) if self.order == "NCHW" else (batch, *space, channels)

    def channel_shape(self, channels: int, ndim: int) -> Shape:
        """The shape in which a vector broadcasts along the channels of a tensor of `ndim` axes."""
        return (channels, *[1] * (ndim - 2 if self.order == "NCHW" else 0))

    def to_nchw(self, x: T) -> T:
        return x if self.order == "NCHW" else channels_first(x)

    def from_nchw(self, x: T) -> T:
        return x if self.order == "NCHW" else channels_last(x)

    def require_per_channel(self, x: Spec, **vectors: Spec) -> None:
        channels = self.split(x)[1]
        for name, vector in vectors.items():
            require(
                vector.size == channels,
                f"{name} needs a value for each of {channels} channels, got {vector.size}",
            )


@dataclass(frozen=True)
class Window:
    """A window sliding over the spatial axes of channels-first tensors. Each field is per axis."""

    size: Shape  # of the input
    output: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # the padding in front; whatever else the windows reach is padding too

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """The extent of the padded input that the windows cover."""
        steps = zip(self.output, self.stride, self.kernel, self.dilation)
        return tuple(greatest(out - 1, 0) * stride + (k - 1) * d + 1 for out, stride, k, d in steps)

    @property
    def extent(self) -> Shape:
        """The extent of the input with all the padding that is read."""
        return tuple(greatest(r, b + n) for r, b, n in zip(self.reach, self.before, self.size))

    def bounded(self) -> Self:
        """This window with no stride longer than it need be. Kernels size their tables by these fields."""
        most = greatest(PADDED_PIXELS, PADDED_GROWTH * math.prod(self.size))
        fault = f"an image of {self.size} would be padded to {self.extent}; check pads, kernel and dilation"
        require(math.prod(self.extent) <= most, fault)
        return replace(
            self, stride=tuple(s if s <= n + 1 else int(n + 1) for s, n in zip(self.stride, self.extent))
        )

    def positions(self, axis: int) -> Array:
        """The input position of each (output, tap) pair along one axis, or -1 in the padding."""
        starts = arange(self.output[axis]) * self.stride[axis] - self.before[axis]
        positions = np.add.outer(starts, arange(self.kernel[axis]) * self.dilation[axis])
        return np.where((positions >= 0) & (positions < self.size[axis]), positions, -1)

    def phases(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], "Window"]]:
        """The transposed convolution, as an ordinary one for each phase of the stride.

        Gives the pixels that it writes, the taps that it takes, which may be none, and its window.
        """
        for phase in itertools.product(*(range(s if s <= n else n) for s, n in zip(self.stride, self.size))):
            taps, dilation, before = zip(
                *map(_phase_taps, phase, self.kernel, self.stride, self.dilation, self.before)
            )
            output = tuple(-((p - n) // s) for p, n, s in zip(phase, self.size, self.stride))
            kernel = tuple(max(len(range(k)[chosen]), 1) for k, chosen in zip(self.kernel, taps))
            window = Window(self.output, output, kernel, (1,) * len(phase), dilation, before)
            yield tuple(map(slice, phase, self.size, self.stride)), taps, window

    def patches(self, x: Array, fill: float = 0) -> Array:
        """A view of shape (batch, channels, *output, *kernel)."""
        after = [max(0, r - b - n) for r, b, n in zip(self.reach, self.before, self.size)]
        if any(self.before) or any(after):
            x = np.pad(x, [(0, 0), (0, 0), *zip(self.before, after)], constant_values=fill)
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation)]
        view: Any = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        outputs = [slice(0, out * stride, stride) for out, stride in zip(self.output, self.stride)]
        return np.asarray(view[(..., *outputs, *(slice(None, None, d) for d in self.dilation))])

    def scatter(self, patches: Array) -> Array:
        """The adjoint of `patches`: add each value to the position that it came from."""
        padded: Any = np.zeros((*patches.shape[:2], *self.extent), patches.dtype)
        for target, source in self._pieces():
            padded[(..., *target)] += patches[(slice(None), slice(None), *source)]
        return np.asarray(padded[(..., *(slice(b, b + n) for b, n in zip(self.before, self.size)))])

    def _pieces(self) -> Iterator[tuple[list[slice], list[slice | int]]]:
        """Parts of the patches that do not overlap in the input: by tap, or by window if those are fewer."""
        whole: list[slice | int] = [slice(None)] * len(self.size)
        by_tap = self.taps <= math.prod(self.output)
        outer, inner = (self.kernel, self.output) if by_tap else (self.output, self.kernel)
        outer_step, inner_step = (self.dilation, self.stride) if by_tap else (self.stride, self.dilation)
        for index in itertools.product(*map(range, outer)):
            steps = zip(index, outer_step, inner, inner_step)
            target = [slice(i * a, i * a + n * b, b) for i, a, n, b in steps]
            yield target, [*whole, *index] if by_tap else [*index, *whole]


def _phase_taps(phase: int, kernel: int, stride: int, dilation: int, pad: int) -> tuple[slice, int, int]:
    """Along one axis: the taps that reach this phase of the output, and the dilation and padding they
    act with.
    """
    reaching = [tap for tap in range(kernel) if (phase + pad - tap * dilation) % stride == 0]
    if not reaching:
        return slice(0), 1, 0
    common = math.gcd(stride, dilation)
    return (
        slice(reaching[-1], None, -(stride // common)),
        dilation // common,
        (reaching[-1] * dilation - phase - pad) // stride,
    )


class Padded(Ordered):
    """An operator with padding, in any of Caffe2's spellings."""

    pad: int | None = None
    pads: tuple[int, ...] = ()
    pad_t: int | None = None
    pad_l: int | None = None
    pad_b: int | None = None
    pad_r: int | None = None
    legacy_pad: Literal[0, 1, 2, 3] = 0

    def padding(self, rank: int) -> tuple[Shape, Shape]:
        """The padding before and after each axis."""
        sides = (self.pad_t, self.pad_l, self.pad_b, self.pad_r)
        pads = per_axis("pad", 2 * rank, self.pads, self.pad, sides, default=0)
        return pads[:rank], pads[rank:]


class Windowed(Padded):
    """An operator with a sliding window."""

    kernel: int | None = None
    kernels: tuple[int, ...] = ()
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride: int | None = None
    strides: tuple[int, ...] = ()
    stride_h: int | None = None
    stride_w: int | None = None
    dilation: int | None = None
    dilations: tuple[int, ...] = ()
    dilation_h: int | None = None
    dilation_w: int | None = None

    def steps(self, rank: int, weights: Shape | None = None) -> tuple[Shape, Shape, Shape]:
        """The kernel, stride and dilation. A convolution passes its weights' spatial shape."""
        require(rank >= 1, "x needs batch, channel and spatial axes")
        kernel = per_axis("kernel", rank, self.kernels, self.kernel, (self.kernel_h, self.kernel_w), 0)
        if weights is not None:
            require(
                kernel == weights or not any(kernel), f"kernel is {kernel} but the weights have {weights}"
            )
            kernel = weights
        stride = per_axis("stride", rank, self.strides, self.stride, (self.stride_h, self.stride_w), 1)
        both = (self.dilation_h, self.dilation_w)
        dilation = per_axis("dilation", rank, self.dilations, self.dilation, both, 1)
        for name, values in (("kernel", kernel), ("stride", stride), ("dilation", dilation)):
            require(min(values) >= 1, f"{name} must be at least 1, got {values}")
            require(max(values) <= LARGEST_STEP, f"{name} must be below 2**31, got {values}")
        return kernel, stride, dilation

    def window(self, size: Shape, weights: Shape | None = None) -> Window:
        kernel, stride, dilation = self.steps(len(size), weights)
        before, after = self.padding(len(size))
        require(min(before + after) >= 0, f"pads cannot be negative, got {before + after}")
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
        output, before = zip(*map(self._fit, size, spans, stride, before, after))
        fits = all(out >= 1 or (out, n) == (0, 0) for out, n in zip(output, size))
        require(fits, f"a window of {tuple(spans)} does not fit in an image of {size} ({self.order})")
        return Window(size, output, kernel, stride, dilation, before).bounded()

    def _fit(self, size: int, span: int, stride: int, before: int, after: int) -> tuple[int, int]:
        """The output size and the padding in front, along one axis."""
        if self.legacy_pad == SAME:
            output = -(-size // stride)
            return output, greatest(0, (output - 1) * stride + span - size) // 2
        if self.legacy_pad == CAFFE_POOLING:
            output = -(-(size + 2 * before - span) // stride) + 1
            return output - select(before > 0 and (output - 1) * stride >= size + before, 1, 0), before
        if self.legacy_pad == VALID:
            before = after = 0
        return (greatest(0, (size + before + after - span) // stride + 1) if size else 0), before


def per_axis(
    name: str, count: int, listed: Shape, single: int | None, sides: tuple[int | None, ...], default: int
) -> Shape:
    """One value per axis. As in Caffe2, a list beats a single value, which beats a full set of sides."""
    if not listed and single is None and None not in sides:
        listed = tuple(side for side in sides if side is not None)
    require(
        len(listed) in (0, count),
        f"{name}s {listed} should have {count} values for this input; is an axis missing?",
    )
    return listed or (default if single is None else single,) * count
