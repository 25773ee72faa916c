"""Pooling over sliding windows, in one to three dimensions."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recaffe.operators.arrays import flat_planes
from recaffe.operators.base import Linear
from recaffe.operators.layout import Ordered, Window, Windowed
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    FLOAT64,
    INT32,
    Array,
    Shape,
    Spec,
    require,
    require_in_range,
    require_shape,
    wide,
)
from recaffe.operators.symbolic import arange, greatest

FREE_TAPS = 4096  # a window of up to this many taps is allowed on any image, however small


class Pool(Windowed):
    """With `global_pooling` the window is the whole image."""

    per_sample = is_layer = True

    global_pooling: bool = False

    def geometry(self, size: Shape) -> Window:
        if self.global_pooling:
            require(size, "x needs batch, channel and spatial axes")
            ones = (1,) * len(size)
            return Window(size, ones, tuple(greatest(n, 1) for n in size), ones, ones, (0,) * len(size))
        window, (before, after) = self.window(size), self.padding(len(size))
        fits = all(
            max(b, a) <= (k - 1) * d for b, a, k, d in zip(before, after, window.kernel, window.dilation)
        )
        require(fits, f"pads {before + after} must be smaller than the kernel {window.kernel}")
        fits = window.taps <= greatest(FREE_TAPS, 8 * math.prod(size)) or not all(size)
        require(fits, f"a kernel of {window.kernel} is far larger than an image of {size}")
        return window

    def is_whole_image(self, window: Window) -> bool:
        """Whether this is a plain reduction of each plane."""
        if self.global_pooling or math.prod(window.output) != 1:
            return self.global_pooling and all(window.size)
        covered = tuple((window.positions(axis) >= 0).sum() for axis in range(len(window.size)))
        counts_padding = getattr(self, "count_include_pad", False) and window.kernel != window.size
        return covered == window.size and not counts_padding

    def infer(self, x: Spec) -> Spec | tuple[Spec, ...]:
        batch, channels, size = self.split(x)
        return x.like(self.join(batch, channels, self.geometry(size).output))

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return outputs[0].size * self.geometry(self.split(inputs[0])[2]).taps

    def prepare(self, *tensors: Array) -> tuple[Window, list[Array]]:
        """The window over the first tensor, and all of them with channels first."""
        planes = [self.to_nchw(tensor) for tensor in tensors]
        return self.geometry(planes[0].shape[2:]), planes


def _over_taps(ufunc: np.ufunc, window: Window, patches: Array) -> Array:
    """Reduce each window. NumPy is slow along short axes, so small windows go a tap at a time."""
    if window.taps > 32:
        return np.asarray(ufunc.reduce(patches, tuple(range(-len(window.kernel), 0))))
    return functools.reduce(ufunc, (patches[(..., *tap)] for tap in np.ndindex(window.kernel)))


def _per_tap(window: Window, y: Array) -> Array:
    """y with its value repeated for each tap, in the shape of `Window.patches`."""
    return np.broadcast_to(y.reshape(*y.shape, *[1] * len(window.kernel)), y.shape + window.kernel)


def _window_sums(window: Window, x: Array) -> Array:
    return _over_taps(np.add, window, window.patches(wide(x)))


def _window_maxima(window: Window, x: Array) -> Array:
    return _over_taps(np.maximum, window, window.patches(x, -np.inf if x.size else 0))


def _winners(window: Window, x: Array) -> Array:
    """Which taps hold their window's maximum. As in Caffe2, all that tie get the gradient."""
    return np.asarray(window.patches(x, np.nan) == _per_tap(window, _window_maxima(window, x)))


def _to_winners(window: Window, x: Array, dy: Array) -> Array:
    return window.scatter(np.where(_winners(window, x), _per_tap(window, dy), 0))


def _from_winners(window: Window, x: Array, v: Array) -> Array:
    return _over_taps(np.add, window, np.where(_winners(window, x), window.patches(v), 0))


@operator("x -> y", gradient="x y dy -> dx", aliases=["MaxPool1D", "MaxPool2D", "MaxPool3D"])
class MaxPool(Pool):
    """The largest value in each window."""

    def reference(self, x: Array) -> Array:
        window, (x,) = self.prepare(x)
        return self.from_nchw(_window_maxima(window, x))

    def backward(self, x: Array, dy: Array) -> Array:
        window, (x, dy) = self.prepare(x, dy)
        return self.from_nchw(_to_winners(window, x, dy))

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        window, (x, along) = self.prepare(given["x"], v["x"])
        return {"dy": self.from_nchw(_from_winners(window, x, along))}


@operator("x -> y", gradient="x y dy -> dx", aliases=["AveragePool1D", "AveragePool2D", "AveragePool3D"])
class AveragePool(Pool, Linear):
    """The mean of each window. Padding counts only with `count_include_pad`."""

    count_include_pad: bool = False

    def counts(self, window: Window) -> Array:
        """What each window's sum is divided by."""
        inside = []
        for size, output, kernel, stride, dilation, before in zip(*vars(window).values()):
            starts = arange(output) * stride - before
            first, stop = (-((starts - edge) // dilation) for edge in (0, size))  # as numbers of taps
            inside.append(
                0 * starts + kernel
                if self.count_include_pad
                else stop.clip(0, kernel) - first.clip(0, kernel)
            )
        return np.maximum(functools.reduce(np.multiply.outer, inside), 1)  # type: ignore[no-any-return]

    def reference(self, x: Array) -> Array:
        window, (x,) = self.prepare(x)
        return self.from_nchw(_window_sums(window, x) / self.counts(window))

    def backward(self, x: Array, dy: Array) -> Array:
        window, (x, dy) = self.prepare(x, dy)
        return self.from_nchw(window.scatter(_per_tap(window, dy / self.counts(window))))


@operator("x -> y", gradient="x y dy -> dx")
class LpPool(Pool):
    """The p-norm of each window."""

    p: float = 2.0

    def __post_init__(self) -> None:
        require(self.p > 0, f"p must be positive, got {self.p}")

    def reference(self, x: Array) -> Array:
        window, (x,) = self.prepare(x)
        return self.from_nchw(self._norms(window, x))

    def backward(self, x: Array, dy: Array) -> Array:
        window, (x, dy) = self.prepare(x, dy)
        share = dy * _power(self._norms(window, x), 1 - self.p)
        return self.from_nchw(self._pull(x) * window.scatter(_per_tap(window, share)))

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        window, (x, dy, along) = self.prepare(given["x"], given["dy"], v["x"])
        p, y, pull = self.p, self._norms(window, x), self._pull(x)
        tangent = _window_sums(window, along * pull) * _power(y, 1 - p)
        own = along * _power(np.abs(x), p - 2) * window.scatter(_per_tap(window, dy * _power(y, 1 - p)))
        shared = pull * window.scatter(_per_tap(window, dy * tangent * _power(y, -p)))
        return {"dy": self.from_nchw(tangent), "x": self.from_nchw((p - 1) * (own - shared))}

    def _norms(self, window: Window, x: Array) -> Array:
        return _window_sums(window, np.abs(wide(x)) ** self.p) ** (1 / self.p)

    def _pull(self, x: Array) -> Array:
        return np.asarray(np.sign(x) * _power(np.abs(x), self.p - 1))


def _power(x: Array, exponent: float) -> Array:
    """x to a power, with 0 where that would divide by zero."""
    return np.where((x == 0) & (exponent < 0), 0, wide(x) ** exponent)


def _take(x: Array, index: Array) -> Array:
    """Values from the planes of x, at flat positions within each plane."""
    planes, flat = flat_planes(x), flat_planes(index)
    require_in_range("index", flat, planes.shape[2])
    return np.take_along_axis(planes, flat.astype(np.intp), 2).reshape(index.shape)


def _put(values: Array, index: Array, size: Shape) -> Array:
    """The adjoint of `_take`, for planes of the given size."""
    planes = np.zeros((*values.shape[:2], math.prod(size)), FLOAT64)
    require_in_range("index", index, planes.shape[2])
    sample, channel = np.indices((*values.shape[:2], 1), sparse=True)[:2]
    np.add.at(planes, (sample, channel, flat_planes(index).astype(np.intp)), flat_planes(values))
    return planes.reshape(*values.shape[:2], *size)


@operator("x -> y index?", gradient="x dy index:int -> dx")
class MaxPoolWithIndex(Pool):
    """The largest value in each window, and the flat position in its plane where it first occurs."""

    chooses = True

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        y = super().infer(x)
        assert isinstance(y, Spec)
        return y, Spec(y.shape, INT32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        window, (x,) = self.prepare(x)
        rank, count = len(window.size), math.prod(window.size)
        positions = window.patches(np.arange(count).reshape(1, 1, *window.size), count)
        patches, y = window.patches(x, -np.inf), _window_maxima(window, x)
        winners = (patches == _per_tap(window, y)) | np.isnan(patches)
        index = np.where(winners, positions, count).min(tuple(range(-rank, 0)))
        require((index < count).all(), "a window lies wholly in the padding")
        return self.from_nchw(y), self.from_nchw(index)

    def backward(self, x: Array, dy: Array, index: Array) -> Array:
        return self.from_nchw(_put(self.to_nchw(dy), self.to_nchw(index), self.to_nchw(x).shape[2:]))

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": self.from_nchw(_take(self.to_nchw(v["x"]), self.to_nchw(given["index"])))}


@operator("x index:int like:any? -> y", gradient="dy index:int like:any? -> dx")
class MaxUnpool(Windowed, Linear):
    """Put values back where MaxPoolWithIndex found them, in zeros shaped as `like`. Any that meet add up."""

    def infer(self, x: Spec, index: Spec, like: Spec | None = None) -> Spec:
        require_shape("index", index, x.shape)
        batch, channels, size = self.split(x)
        if like is not None:
            return x.like(self.join(batch, channels, self.split(like, "like", len(size))[2]))
        steps, (before, after) = self.steps(len(size)), self.padding(len(size))
        require(min(before + after) >= 0, f"pads cannot be negative, got {before + after}")
        axes = zip(size, *steps, before, after)
        full = tuple((n - 1) * s + (k - 1) * d + 1 - b - a if n else 0 for n, k, s, d, b, a in axes)
        return x.like(self.join(batch, channels, full))

    def reference(self, x: Array, index: Array, *like: Array) -> Array:
        size = self.split(self.infer(*map(Spec.of, (x, index, *like))))[2]
        return self.from_nchw(_put(self.to_nchw(x), self.to_nchw(index), size))

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"x": given["dy"].like(given["index"].shape)}

    def backward(self, dy: Array, index: Array) -> Array:
        return self.from_nchw(_take(self.to_nchw(dy), self.to_nchw(index)))


@operator("x -> y", gradient="x dy -> dx")
class SpatialPyramidPool(Ordered):
    """Max pool into 1, 2 x 2, 4 x 4 and so on bins, `pyramid_height` times, and join them as channels."""

    pyramid_height: int = 1

    def __post_init__(self) -> None:
        require(1 <= self.pyramid_height <= 12, f"pyramid_height must be 1 to 12, got {self.pyramid_height}")

    def levels(self, size: Shape) -> Iterator[Window]:
        for level in range(self.pyramid_height):
            kernel = tuple(max(1, -(-n // 2**level)) for n in size)
            before = tuple((2**level * k - n) // 2 for k, n in zip(kernel, size))
            output = tuple(-(-(n + 2 * pad) // k) for n, pad, k in zip(size, before, kernel))
            yield Window(size, output, kernel, kernel, (1, 1), before)

    def infer(self, x: Spec) -> Spec:
        batch, channels, size = self.split(x, space=2)
        bins = sum(math.prod(window.output) for window in self.levels(size))
        return x.like(self.join(batch, channels * bins, (1, 1)))

    def reference(self, x: Array) -> Array:
        x = self.to_nchw(x)
        return np.hstack(
            [_window_maxima(window, x).reshape(len(x), -1) for window in self.levels(x.shape[2:])]
        )

    def backward(self, x: Array, dy: Array) -> Array:
        x, dy = self.to_nchw(x), dy.reshape(len(dy), -1)
        dx = np.zeros(x.shape, FLOAT64)
        for window in self.levels(x.shape[2:]):
            part, dy = np.hsplit(dy, [x.shape[1] * math.prod(window.output)])
            dx += _to_winners(window, x, part.reshape(*x.shape[:2], *window.output))
        return self.from_nchw(dx)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        x, along = self.to_nchw(given["x"]), self.to_nchw(v["x"])
        parts = [_from_winners(window, x, along) for window in self.levels(x.shape[2:])]
        return {"dy": np.hstack([part.reshape(len(x), math.prod(part.shape[1:])) for part in parts])}
