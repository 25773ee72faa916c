"""Operators that pad or resize an image, one axis at a time."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from recaffe.operators.base import Linear
from recaffe.operators.checks import require_positive
from recaffe.operators.layout import Ordered, Padded
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT64, Array, Shape, Spec, require, specs_of
from recaffe.operators.symbolic import arange, greatest, power_of_two, select

# Along one axis: where each output reads, and with what weight. Several such terms are added.
Terms = list[tuple[Array, Array | None]]


class Resampling(Ordered, Linear):
    """A subclass says how large the output is, and where along each axis its pixels come from."""

    per_sample = True
    space: ClassVar[int] = 2  # how many spatial axes it takes

    def output_size(self, size: Shape, *settings: Spec) -> Shape:
        raise NotImplementedError

    def terms(self, size: Shape, *settings: Spec) -> list[Terms]:
        raise NotImplementedError

    def infer(self, x: Spec, *settings: Spec) -> Spec:
        batch, channels, size = self.split(x, space=self.space)
        return x.like(self.join(batch, channels, self.output_size(size, *settings)))

    def reference(self, x: Array, *settings: Array) -> Array:
        x = self.to_nchw(x)
        for terms in self.terms(x.shape[2:], *map(Spec.of, settings)):
            # Each turn takes the first spatial axis and leaves it last.
            x = np.moveaxis(x, 2, -1)
            parts = [
                self.read(x, source) if weight is None else x[..., source] * weight
                for source, weight in terms
            ]
            x = sum(parts[1:], parts[0])
        return self.from_nchw(x)

    def read(self, x: Array, source: Array) -> Array:
        return x[..., source]

    def backward(self, x: Array, dy: Array, scales: Array | None = None) -> Array:
        size, dy = self.to_nchw(x).shape[2:], self.to_nchw(dy)
        for n, terms in zip(size, self.terms(size, *specs_of(scales))):
            dy = np.moveaxis(dy, 2, -1)
            dx = np.zeros((*dy.shape[:-1], n + 1), FLOAT64)  # padding's source, -1, lands in the extra place
            for source, weight in terms:
                np.add.at(dx.T, source, (dy if weight is None else dy * weight).T)
            dy = dx[..., :n]
        return self.from_nchw(dy)


class Selection(Resampling):
    """A resampling in which each output pixel is a copy of one input pixel, or else a fill value."""

    def sources(self, size: Shape, *settings: Spec) -> list[Array]:
        """For each axis, the input position of each output, or -1 for the fill."""
        raise NotImplementedError

    def terms(self, size: Shape, *settings: Spec) -> list[Terms]:
        return [[(source, None)] for source in self.sources(size, *settings)]


@operator("x -> y", gradient="dy -> dx")
class PadImage(Padded, Selection):
    """Pad with `value`, with the nearest edge, or by reflection. A negative pad crops."""

    mode: Literal["constant", "reflect", "edge"] = "constant"
    value: float = 0.0

    def output_size(self, size: Shape, *settings: Spec) -> Shape:
        before, after = self.padding(2)
        if self.mode != "constant":
            require(all(size), f"cannot pad an empty image in {self.mode} mode")
        if self.mode == "reflect":
            require(
                all(max(b, a) < n for b, a, n in zip(before, after, size)),
                f"reflection cannot reach past {size}",
            )
        return tuple(b + n + a for b, n, a in zip(before, size, after))

    def sources(self, size: Shape, *settings: Spec) -> list[Array]:
        sources = []
        for before, n, total in zip(self.padding(2)[0], size, self.output_size(size)):
            at = arange(total) - before
            if self.mode == "constant":
                sources.append(np.where((at >= 0) & (at < n), at, -1))
            else:
                sources.append(at.clip(0, n - 1) if self.mode == "edge" else n - 1 - abs(n - 1 - abs(at)))
        return sources

    def read(self, x: Array, source: Array) -> Array:
        return np.concatenate([x, np.full((*x.shape[:-1], 1), self.value, x.dtype)], -1)[..., source]

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        batch, channels, size = self.split(given["dy"], "dy", space=2)
        size = tuple(n - b - a for n, b, a in zip(size, *self.padding(2)))
        return {"x": given["dy"].like(self.join(batch, channels, size))}

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": self.replace(value=0.0)(v["x"])[0]}


class Scaling(Resampling):
    """A resize by (height, width) factors, which are arguments or a second input."""

    height_scale: float = 1.0
    width_scale: float = 1.0

    def factors(self, scales: Spec | None = None) -> Array:
        """In float32, which is how Caffe2 rounds sizes and positions."""
        require(scales is None or scales.size == 2, "scales needs a height and a width factor")
        factors = np.array(scales.values() if scales else [self.height_scale, self.width_scale], np.float32)
        require(
            (np.isfinite(factors) & (factors > 0)).all(), f"scales must be positive, got {factors.tolist()}"
        )
        return factors

    def output_size(self, size: Shape, *settings: Spec) -> Shape:
        return tuple(map(scaled, size, self.factors(*settings)))


def scaled(size: int, factor: Any) -> int:
    """Their product in float32, rounded down, in steps that keep the size symbolic."""
    above, below = (factor := float(np.float32(factor))).as_integer_ratio()
    if size * above < 2**24:  # float32 holds it exactly
        return size * above // below
    if size * max(factor, 1) >= 2**23:
        return int(np.float32(size) * np.float32(factor))
    whole = math.floor(size * factor)
    # Within half a last bit of the next whole number, float32 rounds up to it.
    return select(whole + 1 - size * factor <= power_of_two(whole + 1) / 2**25, whole + 1, whole)  # type: ignore[no-any-return]


@operator("x scales:float? -> y", gradient="dy x scales:float? -> dx")
class ResizeNearest(Scaling, Selection):
    """Resize by repeating or dropping pixels."""

    def sources(self, size: Shape, *settings: Spec) -> list[Array]:
        axes = zip(size, self.output_size(size, *settings), self.factors(*settings))
        return [
            arange(out) // int(factor)
            if factor % 1 == 0 and out < 2**24
            else (np.arange(out, dtype=np.float32) / factor).astype(np.int64).clip(0, n - 1)
            for n, out, factor in axes
        ]


@operator("x -> y", gradient="dy x -> dx")
class ResizeNearest3D(ResizeNearest):
    """ResizeNearest for video, whose first spatial axis is time."""

    space = 3
    temporal_scale: float = 1.0

    def factors(self, scales: Spec | None = None) -> Array:
        in_time = np.float32(self.temporal_scale)
        require_positive("temporal_scale", float(in_time))
        return np.append(in_time, super().factors())


@operator("x -> y", gradient="x dy -> dx")
class UpsampleNearest(Selection):
    """Repeat each pixel `scale` times along both axes."""

    scale: int = 2

    def output_size(self, size: Shape, *settings: Spec) -> Shape:
        require(self.scale >= 1, f"scale must be at least 1, got {self.scale}")
        return tuple(n * self.scale for n in size)

    def sources(self, size: Shape, *settings: Spec) -> list[Array]:
        return [arange(n * self.scale) // self.scale for n in size]


@operator("x scales:float? -> y", gradient="dy x scales:float? -> dx")
class UpsampleBilinear(Scaling):
    """Resize by linear interpolation, with the corner pixels of input and output aligned."""

    def positions(self, size: int, output: int) -> Any:
        """Where each output lies in the input, along one axis."""
        return arange(output) * (size - 1) / greatest(output - 1, 1)

    def terms(self, size: Shape, *settings: Spec) -> list[Terms]:
        terms: list[Terms] = []
        for n, out in zip(size, self.output_size(size, *settings)):
            at = self.positions(n, out)
            low = at.astype(np.int64)
            terms.append([(low, 1 - (at - low)), (np.minimum(low + 1, n - 1), at - low)])
        return terms
