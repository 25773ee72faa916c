"""Keeping some values and dropping or blanking the rest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from recaffe.operators.base import Backward, Handle, Linear, NoGradient, Operator
from recaffe.operators.checks import row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import BOOL, INT64, Array, Shape, Spec, canonical_axis, require, require_shape
from recaffe.operators.tensor.lengths import checked_total, ids_of


@operator("x mask:bool -> y indices?", gradient="mask:bool dy -> dx")
class BooleanMask(Linear):
    """The rows of x where the mask is true, and their indices."""

    types = "any"

    def infer(self, x: Spec, mask: Spec) -> tuple[Spec, Spec]:
        require_shape("mask", mask, (row_count("x", x),))
        count = int(np.count_nonzero(mask.array()))
        return x.like((count, *x.shape[1:])), Spec((count,), INT64)

    def reference(self, x: Array, mask: Array) -> tuple[Array, Array]:
        return x[mask], np.flatnonzero(mask)

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"x": given["dy"].like((given["mask"].size, *given["dy"].shape[1:]))}

    def backward(self, x: Array, mask: Array, dy: Array) -> Array:
        dx = np.zeros(x.shape, dy.dtype)
        dx[mask] = dy
        return dx


@operator("lengths:int mask:bool -> y")
class BooleanMaskLengths(NoGradient):
    """The lengths that are left when BooleanMask has dropped rows from a ragged batch."""

    def infer(self, lengths: Spec, mask: Spec) -> Spec:
        vector_size("mask", mask)
        return lengths.like([vector_size("lengths", lengths)])

    def reference(self, lengths: Array, mask: Array) -> Array:
        checked_total(lengths, mask.size)
        return np.bincount(ids_of(lengths)[mask], minlength=lengths.size)


@operator("masks_and_values:any* -> y")
class BooleanUnmask(Operator):
    """Undo BooleanMask on a vector, from pairs of a mask and its values. The first true mask wins."""

    def infer(self, *inputs: Spec) -> Spec:
        require(len(inputs) % 2 == 0, "takes pairs of a mask and its values")
        mask, values = Spec((inputs[0].size,), BOOL), inputs[1]
        for k, (given_mask, given) in enumerate(zip(inputs[::2], inputs[1::2])):
            require(given_mask == mask, f"mask {k} should be {mask}, got {given_mask}")
            require(
                given == values.like([given.size]),
                f"values {k} should be a {values.dtype} vector, got {given}",
            )
        return values.like(mask.shape)

    def reference(self, *inputs: Array) -> Array:
        y, free = np.empty(inputs[0].size, inputs[1].dtype), np.ones(inputs[0].size, BOOL)
        for k, (mask, values) in enumerate(zip(inputs[::2], inputs[1::2])):
            places = np.flatnonzero(mask & free)
            require(places.size == values.size, f"mask {k} has {places.size} places for {values.size} values")
            y[places], free[places] = values, False
        require(not free.any(), f"no mask is true at position {free.argmax()}")
        return y


@operator("x settings:int? -> y")
class SequenceMask(Operator):
    """Put `fill_val` in a part of x, seen as a matrix whose columns are the axes from `axis` on.

    The part is the `upper` or `lower` triangle, with the diagonal for `upperdiag` and `lowerdiag`; each
    row past its length for `sequence`; or what is over `radius` from each row's centre for `window`.
    The second input has those lengths or centres. One mask serves along the axes up to `batch`, and
    along those from `repeat_from_axis` on. With `grad`, the fill is 0.
    """

    mode: Literal["sequence", "window", "upper", "lower", "upperdiag", "lowerdiag"] | None = None
    axis: int = 1
    radius: int = 10
    fill_val: float = -math.inf
    grad: bool = False
    batch: int | None = None
    repeat_from_axis: int | None = None

    def __post_init__(self) -> None:
        require(self.mode, "needs a `mode` argument")

    def grid(self, shape: Shape) -> Shape:
        """x's shape as (batch, rows, columns, repeats)."""
        ndim = len(shape)
        rows = 0 if self.batch is None else canonical_axis(self.batch, ndim, "batch") + 1
        columns = canonical_axis(self.axis, ndim)
        start = self.repeat_from_axis
        repeats = ndim if start is None else canonical_axis(start, ndim, "repeat_from_axis")
        require(rows <= columns <= repeats, "batch must be below axis, and repeat_from_axis must not be")
        cuts = (0, rows, columns, repeats, ndim)
        return tuple(math.prod(shape[first:stop]) for first, stop in itertools.pairwise(cuts))

    def infer(self, x: Spec, settings: Spec | None = None) -> Spec:
        rows = self.grid(x.shape)[1]
        if self.mode in ("sequence", "window"):
            count = settings.size if settings else 0
            require(count >= rows, f"the second input needs a value for each of {rows} rows, got {count}")
        return x.like()

    def reference(self, x: Array, settings: Array | None = None) -> Array:
        x = x.reshape(self.grid(x.shape))
        row, column = np.arange(x.shape[1])[:, None], np.arange(x.shape[2])
        if settings is not None and self.mode in ("sequence", "window"):
            row = settings.ravel()[row]
        return np.where(self.is_blank(column - row)[..., None], 0 if self.grad else self.fill_val, x)

    def is_blank(self, offset: Array) -> Any:
        """`offset` is how far a place lies to the right of its row's diagonal, end or centre."""
        if self.mode == "window":
            return abs(offset) > self.radius
        if self.mode in ("lower", "lowerdiag"):
            return offset < 0 if self.mode == "lower" else offset <= 0
        return offset > 0 if self.mode == "upper" else offset >= 0

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(self.replace(grad=True), g.dy, *g.inputs[1:])]
