"""Copying, reshaping, joining and splitting."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from recaffe.operators.base import Backward, Handle, NoGradient, Operator
from recaffe.operators.checks import require_positive
from recaffe.operators.layout import Ordered
from recaffe.operators.registry import operator
from recaffe.operators.spec import (
    INT32,
    Array,
    Shape,
    Spec,
    as_matrix,
    canonical_axis,
    require,
    specs_of,
)


class View(Operator):
    """An operator whose first output is its first input in another shape, so a run moves no data."""

    keeps_type = True
    types = "any"
    foldable = True

    def reference(self, x: Array, *others: Array) -> Array | tuple[Array, ...]:
        return x

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return 0

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(ResizeLike(), g.dy, g.inputs[0])]


@operator(
    "x like:any? -> y", aliases=["CopyOnDeviceLike", "CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput"]
)
class Copy(View):
    """A copy of x."""

    def infer(self, x: Spec, like: Spec | None = None) -> Spec:
        return x

    def is_identity(self, *inputs: Spec | None) -> bool:
        return True

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(Copy(), g.dy)]


@operator("x -> y")
class Alias(Copy):
    """x under another name. Later writes to either blob do not show in the other."""

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g.dy]


@operator("x -> y", aliases=["EnsureCPUOutput"])
class StopGradient(NoGradient, View):
    """x, with no gradient flowing back to it."""

    def infer(self, x: Spec) -> Spec:
        return x


@operator("x new_shape:int? -> y old_shape?")
class Reshape(View):
    """x in a new shape, in which 0 keeps a dimension and -1 takes what is left.

    If x is empty, a 0 is a size. With `allowzero`, as in ONNX, it is a size always (1) or never (0).
    """

    shape: tuple[int, ...] | None = None
    allowzero: bool | None = None

    def infer(self, x: Spec, new_shape: Spec | None = None) -> tuple[Spec, Spec]:
        require(
            (new_shape is None) != (self.shape is None), "needs either a `shape` argument or a second input"
        )
        wanted = tuple(new_shape.values()) if new_shape else self.shape or ()
        require(all(n >= -1 for n in wanted) and wanted.count(-1) <= 1, f"{wanted} is not a valid shape")
        if self.allowzero:
            require(not x.size or 0 not in wanted, f"cannot reshape {x.shape} to {wanted}, which is empty")
        elif self.allowzero is not None and not x.size:
            wanted = _with_kept(x.shape, wanted)
        if self.allowzero is not None and not x.size and 0 in wanted and -1 not in wanted:
            return x.like(wanted), Spec.of_sizes(x.shape)
        return x.like(_resolve(x.shape, wanted)), Spec.of_sizes(x.shape)

    def reference(self, x: Array, *others: Array) -> tuple[Array, Array]:
        return x, np.array(x.shape)

    def is_identity(self, *inputs: Spec | None) -> bool:
        x = inputs[0]
        return x is not None and self.shape is not None and self.infer(x)[0].shape == x.shape

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        if len(g.outputs) == 1:
            return super().gradient(g)
        return g.emitter.emit(Reshape(), g.dy, g.outputs[1], outputs=2)[:1]


def _with_kept(shape: Shape, wanted: Shape) -> Shape:
    """`wanted` with each 0 replaced by the dimension that it keeps."""
    require(0 not in wanted[len(shape) :], f"{wanted} keeps a dimension that {shape} lacks")
    return tuple(n or old for n, old in zip(wanted, shape)) + wanted[len(shape) :]


def _resolve(shape: Shape, wanted: Shape) -> Shape:
    """What Reshape makes of `wanted` for a tensor of `shape`."""
    size = math.prod(shape)
    if size:
        kept = _with_kept(shape, wanted)
        known = abs(math.prod(kept))
        fits = size % known == 0 if -1 in kept else size == known
        require(fits, f"cannot reshape {shape}, which has {size} values, to {wanted}")
        return tuple(size // known if n == -1 else n for n in kept)
    # An empty batch keeps the other dimensions that a batch of one would have.
    empty_batch = len(shape) > 1 and shape[0] == 0 and 0 not in shape[1:] and wanted[:1] in ((0,), (-1,))
    if empty_batch and 0 not in wanted[len(shape) :]:
        rest = tuple(n or old for n, old in zip(wanted[1:], shape[1:])) + wanted[len(shape) :]
        each, known = math.prod(shape[1:]), abs(math.prod(rest))
        if each % known == 0:
            return (0, *(each // known if n == -1 else n for n in rest))
    result = tuple(max(n, 0) for n in wanted)
    require(0 in result, f"cannot reshape {shape}, which is empty, to {wanted}")
    return result


@operator("x -> y")
class Flatten(View):
    """x as a matrix: the axes before `axis` make the rows."""

    axis: int = 1

    def infer(self, x: Spec) -> Spec:
        return x.like(as_matrix(x.shape, self.axis))


@operator("x -> y")
class FlattenToVec(View):
    """x as a vector."""

    def infer(self, x: Spec) -> Spec:
        return x.like([x.size])


@operator("x like:any -> y")
class ResizeLike(View):
    """x in the shape of `like`."""

    def infer(self, x: Spec, like: Spec) -> Spec:
        require(x.size == like.size, f"cannot reshape {x.shape} to {like.shape}")
        return x.like(like.shape)


@operator("x -> y")
class ExpandDims(View):
    """Insert axes of size 1, so that they end up at the positions `dims`."""

    dims: tuple[int, ...] = ()

    def infer(self, x: Spec) -> Spec:
        shape = list(x.shape)
        for axis in sorted(set(self.dims)):
            require(0 <= axis <= len(shape), f"cannot insert axis {axis} in shape {x.shape}")
            shape.insert(axis, 1)
        return x.like(shape)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(Squeeze(dims=self.dims), g.dy)]


@operator("x -> y")
class Squeeze(View):
    """Remove the axes `dims`, which have size 1."""

    dims: tuple[int, ...] = ()

    def infer(self, x: Spec) -> Spec:
        for axis in self.dims:
            require(
                0 <= axis < x.ndim and x.shape[axis] == 1, f"axis {axis} of {x.shape} does not have size 1"
            )
        return x.without(self.dims)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(ExpandDims(dims=self.dims), g.dy)]


@operator("x -> y")
class PrependDim(View):
    """Cut the first axis in two, of which the first has `dim_size`."""

    dim_size: int = 0

    def infer(self, x: Spec) -> Spec:
        require_positive("dim_size", self.dim_size)
        fits = x.ndim and x.shape[0] % self.dim_size == 0
        require(fits, f"the first axis of {x.shape} is not a multiple of {self.dim_size}")
        return x.like((self.dim_size, x.shape[0] // self.dim_size, *x.shape[1:]))

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(MergeDim(), g.dy)]


@operator("x -> y")
class MergeDim(View):
    """Join the first two axes."""

    dim_size: int = 0  # the gradient of a PrependDim may carry it

    def infer(self, x: Spec) -> Spec:
        require(x.ndim >= 2, f"x needs two axes, got shape {x.shape}")
        return x.like((x.shape[0] * x.shape[1], *x.shape[2:]))


class Joint(Ordered):
    """What Concat and Split share: an axis, by default the channels, which `add_axis` makes a new one."""

    types = "any"
    foldable = True

    axis: int | None = None
    add_axis: bool = False

    def joint_axis(self, ndim: int) -> int:
        """The axis in the joined tensor, which has `ndim` of them."""
        default = 1 if self.order == "NCHW" else 3
        return canonical_axis(default if self.axis is None else self.axis, ndim)

    def pieces(self, whole: Any, parts: Sequence[Spec]) -> list[Any]:
        """Views of the joined array or buffer, one for each part."""
        axis, pieces, start = self.joint_axis(whole.ndim), [], 0
        for part in parts:
            stop = start + (1 if self.add_axis else part.shape[axis])
            pieces.append(whole[(*[slice(None)] * axis, start if self.add_axis else slice(start, stop))])
            start = stop
        return pieces


@operator("parts* -> y sizes?", aliases=["DepthConcat"])
class Concat(Joint):
    """Join tensors along an axis. `sizes` records how much each gave."""

    def batched_inputs(self, inputs: Sequence[Spec], y: Spec) -> int:
        return len(inputs) if self.joint_axis(y.ndim) and not self.add_axis else 0

    def infer(self, *parts: Spec) -> tuple[Spec, Spec]:
        axis = self.joint_axis(parts[0].ndim + self.add_axis)
        shapes = [(*p.shape[:axis], 1, *p.shape[axis:]) if self.add_axis else p.shape for p in parts]
        others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
        fits = all(rest == others[0] for rest in others)
        require(fits, f"shapes {', '.join(str(p.shape) for p in parts)} may differ only in axis {axis}")
        sizes = [shape[axis] for shape in shapes]
        joined = (*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :])
        return parts[0].like(joined), Spec.of_sizes(sizes, INT32)

    def reference(self, *parts: Array) -> tuple[Array, Array]:
        axis = self.joint_axis(parts[0].ndim + self.add_axis)
        parts = tuple(np.expand_dims(part, axis) for part in parts) if self.add_axis else parts
        return np.concatenate(parts, axis), np.array([part.shape[axis] for part in parts])

    def is_identity(self, *inputs: Spec | None) -> bool:
        return len(inputs) == 1 and not self.add_axis

    def gradient(self, g: Backward) -> Sequence[Handle]:
        sizes = (g.outputs if len(g.outputs) == 2 else g.emitter.emit(self, *g.inputs, outputs=2))[1]
        split = Split(order=self.order, axis=self.axis, add_axis=self.add_axis, parts=len(g.inputs))
        return g.emitter.emit(split, g.dy, sizes, outputs=len(g.inputs))


class Parted(Operator):
    """An operator that needs to know how many outputs the net gives it."""

    parts: int = 1

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        return super().from_arguments({**arguments, "parts": outputs})

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if name != "parts"}


@operator("x sizes:int? -> parts*", aliases=["DepthSplit"])
class Split(Joint, Parted):
    """Cut x along an axis, into parts of the given sizes or else equal ones."""

    split: tuple[int, ...] = ()  # type: ignore[assignment]  # Caffe2's name for the sizes

    def infer(self, x: Spec, sizes: Spec | None = None) -> tuple[Spec, ...]:
        axis = self.joint_axis(x.ndim)
        total = x.shape[axis]
        cuts = sizes.values() if sizes else list(self.split) or [total // max(self.parts, 1)] * self.parts
        fits = len(cuts) == self.parts and sum(cuts) == total and min(cuts) >= 0
        require(fits, f"cannot cut axis {axis} of {x.shape} into {self.parts} parts of sizes {cuts}")
        require(not self.add_axis or set(cuts) == {1}, "with add_axis every part must have size 1")
        return tuple(x.like((*x.shape[:axis], *[n][self.add_axis :], *x.shape[axis + 1 :])) for n in cuts)

    def reference(self, x: Array, sizes: Array | None = None) -> tuple[Array, ...]:
        return tuple(self.pieces(x, self.infer(*specs_of(x, sizes))))

    def gradient(self, g: Backward) -> Sequence[Handle]:
        concat = Concat(order=self.order, axis=self.axis, add_axis=self.add_axis)
        return g.emitter.emit(concat, *grads_or_zeros(g), outputs=2)[:1]


@operator("like -> y")
class ZerosLike(NoGradient):
    """Zeros in the shape and type of another tensor."""

    types = "number"
    foldable = True

    def infer(self, like: Spec) -> Spec:
        return like.like()

    def reference(self, like: Array) -> Array:
        return np.zeros_like(like)


def grads_or_zeros(g: Backward) -> list[Handle]:
    """A gradient for every output."""
    return [g(ZerosLike(), y) if dy is None else dy for y, dy in zip(g.outputs, g.output_grads)]
