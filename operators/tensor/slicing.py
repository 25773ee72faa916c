"""Taking a part of a tensor, or repeating it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators.arrays import sum_to
from recaffe.operators.base import Linear
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    MOST_AXES,
    Array,
    Shape,
    Spec,
    broadcast_shapes,
    canonical_axis,
    require,
    require_shape,
    specs_of,
    wide,
)
from recaffe.operators.tensor.lengths import checked_total
from recaffe.operators.tensor.shapes import Split
from recaffe.proto import OperatorError


class Rearranging(Linear):
    """An operator whose output holds values of its first input, as its other inputs direct."""

    types = "any"
    foldable = True


@operator("x starts:int? ends:int? -> y", gradient="x starts:int ends:int dy -> dx")
class Slice(Rearranging):
    """The part from `starts` up to `ends` on the first axes. Negative ones count back, from -1 at the end."""

    starts: tuple[int, ...] | None = None
    ends: tuple[int, ...] | None = None

    def window(self, shape: Shape, *bounds: Spec) -> tuple[slice, ...]:
        """A slice for every axis, from the arguments or else from the two inputs."""
        given = [list(side) for side in (self.starts, self.ends) if side is not None]
        fits = {len(given), len(bounds)} == {0, 2}
        require(fits, "needs `starts` and `ends`, either as arguments or as inputs")
        starts, ends = given or [side.values() for side in bounds]
        fault = f"cannot slice shape {shape} from {starts} to {ends}"
        require(len(starts) == len(ends) <= len(shape), fault)
        window = [slice(0, size) for size in shape]
        for axis, (size, *sides) in enumerate(zip(shape, starts, ends)):
            start, end = (min(n + size + 1 if n < 0 else n, size) for n in sides)
            require(0 <= start <= end or not size, f"{fault}: axis {axis} would go from {start} to {end}")
            window[axis] = slice(max(start, 0), max(end, 0))
        return tuple(window)

    def infer(self, x: Spec, *bounds: Spec) -> Spec:
        return x.like(part.stop - part.start for part in self.window(x.shape, *bounds))

    def reference(self, x: Array, *bounds: Array) -> Array:
        return np.asarray(x[self.window(x.shape, *map(Spec.of, bounds))], x.dtype)

    def gradient_ports(self) -> str:
        return super().gradient_ports() if self.starts is None else "x dy -> dx"

    def backward(self, x: Array, dy: Array, starts: Array | None = None, ends: Array | None = None) -> Array:
        dx = np.zeros(x.shape, dy.dtype)
        dx[self.window(x.shape, *specs_of(starts, ends))] = dy
        return dx


@operator("x lengths:int -> parts*")
class SplitByLengths(Split):
    """Split, where the lengths make an equal group for each output, and a group's sum is its size.

    With `use_scaling_lengths` they are all multiplied up until they cover the axis.
    """

    use_scaling_lengths: bool = False

    def infer(self, x: Spec, *inputs: Any) -> tuple[Spec, ...]:
        lengths, total = inputs[0].array(), x.shape[self.joint_axis(x.ndim)]
        fits = lengths.size % self.parts == 0
        require(fits, f"{lengths.size} lengths do not make {self.parts} equal groups")
        checked_total(lengths.ravel(), None if self.use_scaling_lengths else total)
        cuts = lengths.reshape(self.parts, lengths.size // self.parts).sum(1)
        if self.use_scaling_lengths and cuts.any() and total % cuts.sum() == 0:
            cuts *= total // cuts.sum()
        return super().infer(x, Spec.of(cuts))


@operator("x like:any -> y", gradient="x like:any dy -> dx")
class SpatialNarrowAs(Linear):
    """The top left corner of NCHW images, as tall and wide as `like`, which may lack the channel axis."""

    types = "any"

    def infer(self, x: Spec, like: Spec) -> Spec:
        require(x.ndim == 4, f"x should be NCHW, got shape {x.shape}")
        require(
            like.ndim in (3, 4) and like.shape[:-2] == x.shape[: like.ndim - 2],
            f"like should have the batch size of x and its channels or none, got {like.shape} and {x.shape}",
        )
        size = like.shape[-2:]
        require(size[0] <= x.shape[2] and size[1] <= x.shape[3], f"cannot narrow {x.shape[2:]} to {size}")
        return x.like((*x.shape[:2], *size))

    def reference(self, x: Array, like: Array) -> Array:
        return x[..., : like.shape[-2], : like.shape[-1]]

    def backward(self, x: Array, dy: Array) -> Array:
        return np.pad(dy, [(0, whole - part) for whole, part in zip(x.shape, dy.shape)])


@operator("x shape:int -> y", gradient="dy x -> dx")
class Expand(Rearranging):
    """Broadcast x against a shape, as NumPy would. A size of -1 counts as 1."""

    def infer(self, x: Spec, shape: Spec) -> Spec:
        require(shape.size <= MOST_AXES, f"shape has {shape.size} axes; the most is {MOST_AXES}")
        wanted = tuple(1 if size == -1 else size for size in shape.values())
        try:
            require(all(size >= 0 for size in wanted), "")
            return x.like(broadcast_shapes(x.shape, wanted))
        except OperatorError:
            raise OperatorError(f"cannot expand shape {x.shape} to {wanted}") from None

    def is_identity(self, *inputs: Spec | None) -> bool:
        x, shape = inputs
        return x is not None and shape is not None and shape.data is not None and self.infer(x, shape) == x

    def reference(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.infer(Spec.of(x), Spec.of(shape)).shape).copy()

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"shape": Spec.of_sizes(given["dy"].shape)}

    def backward(self, x: Array, dy: Array) -> Array:
        return sum_to(dy, x.shape)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        return {"dy": np.broadcast_to(v["x"], given["dy"].shape)}


class Tiling(Rearranging):
    """Copies of x, side by side."""

    def counts(self, ndim: int, *settings: Spec) -> Sequence[int]:
        """How many along each axis."""
        raise NotImplementedError

    def infer(self, x: Spec, *settings: Spec) -> Spec:
        counts = self.counts(x.ndim, *settings)
        require(min(counts, default=0) >= 0, f"cannot repeat the axes {counts} times")
        return x.like(size * count for size, count in zip(x.shape, counts))

    def reference(self, x: Array, *settings: Array) -> Array:
        return np.tile(x, self.counts(x.ndim, *map(Spec.of, settings)))

    def backward(self, x: Array, dy: Array) -> Array:
        pairs = [(whole // size, size) for whole, size in zip(dy.shape, x.shape)]
        return np.asarray(wide(dy).reshape(*itertools.chain(*pairs)).sum(tuple(range(0, 2 * x.ndim, 2))))


@operator("x tiles:int? axis:int? -> y", gradient="dy tiles:int? axis:int? -> dx")
class Tile(Tiling):
    """`tiles` copies of x along `axis`. Inputs override the arguments."""

    tiles: int = 1
    axis: int = 0

    def counts(self, ndim: int, *settings: Spec) -> Sequence[int]:
        require(all(setting.size == 1 for setting in settings), "tiles and axis must each hold one value")
        tiles, axis = [setting.values()[0] for setting in settings] + [self.tiles, self.axis][len(settings) :]
        axis = canonical_axis(axis, ndim)
        return [tiles if k == axis else 1 for k in range(ndim)]

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        dy = given["dy"]
        counts = self.counts(dy.ndim, *(given[name] for name in ("tiles", "axis") if name in given))
        require(min(counts) > 0, "its gradient needs at least one tile")
        return {"x": dy.like(size // count for size, count in zip(dy.shape, counts))}


@operator("x repeats:int -> y", gradient="dy x repeats:int -> dx")
class NumpyTile(Tiling):
    """Copies of x: `repeats` has their number along each axis."""

    def counts(self, ndim: int, *settings: Spec) -> Sequence[int]:
        require_shape("repeats", settings[0], (ndim,))
        return settings[0].values()
