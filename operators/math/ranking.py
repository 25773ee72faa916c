"""Finding the largest or smallest values along an axis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_one_value
from recaffe.operators.registry import operator, table_row
from recaffe.operators.spec import INT64, Array, Spec, canonical_axis, require, require_in_range


class ArgExtreme(Operator):
    """Of equal values the first counts, and an empty axis gives 0."""

    chooses = True
    types = "number"
    find: ClassVar[Callable[..., Array]]

    axis: int = -1
    keepdims: bool = True

    def infer(self, x: Spec) -> Spec:
        return Spec(x.without([canonical_axis(self.axis, x.ndim)], self.keepdims).shape, INT64)

    def reference(self, x: Array) -> Array:
        return type(self).find(x, self.axis) if x.size else np.zeros(self.infer(Spec.of(x)).shape)


for _name, _word, _find in (("ArgMax", "largest", np.argmax), ("ArgMin", "smallest", np.argmin)):
    operator("x -> y")(table_row(_name, ArgExtreme, f"Where the {_word} value is along `axis`.", find=_find))


@operator("x k:int? -> y indices flat_indices?", gradient="dy indices:int x -> dx")
class TopK(Operator):
    """The k largest values along `axis`, in falling order, and their positions on that axis and in all of x.

    NaN is largest, and of equal values the first comes first. Past the end of the axis come 0 and -1.
    """

    chooses = True
    types = "number"

    k: int = 0
    axis: int = -1

    def infer(self, x: Spec, k: Spec | None = None) -> tuple[Spec, Spec, Spec]:
        require_one_value(k=k)
        count, axis = k.values()[0] if k else self.k, canonical_axis(self.axis, x.ndim)
        least = 0 if k else 1  # a k that is worked out may be the number of boxes found
        require(count >= least, f"k must be at least {least}, got {count}")
        y = x.like((*x.shape[:axis], count, *x.shape[axis + 1 :]))
        return y, Spec(y.shape, INT64), Spec((y.size,), INT64)

    def reference(self, x: Array, k: Array | None = None) -> tuple[Array, ...]:
        count, size = self.k if k is None else k.item(), x.shape[self.axis]
        rows, places = (np.moveaxis(t, self.axis, -1) for t in (x, np.arange(x.size).reshape(x.shape)))
        chosen = _largest(rows, count)
        # Sorting the reversed rows upwards and reading backwards keeps ties in order and puts NaN first.
        backwards = np.argsort(np.take_along_axis(rows, chosen[..., ::-1], -1), kind="stable")
        indices = np.take_along_axis(chosen[..., ::-1], backwards[..., ::-1], -1)
        found = np.take_along_axis(rows, indices, -1), indices, np.take_along_axis(places, indices, -1)
        padding = [(0, 0)] * (x.ndim - 1) + [(0, max(count - size, 0))]
        padded = (np.pad(t, padding, constant_values=fill) for t, fill in zip(found, (0, -1, -1)))
        return tuple(np.moveaxis(t, -1, self.axis) for t in padded)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        """A gradient that is offered for the positions is ignored."""
        return super().gradient(replace(g, output_grads=g.output_grads[:1]))

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        dy = given["dy"]
        return {"k": Spec.of_sizes(dy.shape[canonical_axis(self.axis, dy.ndim)])}

    def backward(self, x: Array, indices: Array, dy: Array) -> Array:
        require_in_range("indices", indices, x.shape[self.axis], -1)
        dx = self._with_spare(np.zeros_like(x))
        np.put_along_axis(dx, indices, dy, self.axis)
        return np.delete(dx, -1, self.axis)

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        require_in_range("indices", given["indices"], v["x"].shape[self.axis], -1)
        return {"dy": np.take_along_axis(self._with_spare(v["x"]), given["indices"], self.axis)}

    def _with_spare(self, x: Array) -> Array:
        """x with zeros at the end of the axis, for an index of -1 to point at."""
        return np.insert(x, x.shape[self.axis], 0, self.axis)


def _largest(rows: Array, count: int) -> Array:
    """The positions of each row's `count` largest values, from left to right, found without sorting."""
    size = rows.shape[-1]
    if not 0 < count < size:
        return np.broadcast_to(np.arange(size), rows.shape)[..., :count]
    least, is_nan = np.partition(rows, -count)[..., -count, None], np.isnan(rows)
    tied = (rows == least) | (is_nan & np.isnan(least))
    above = ((rows > least) | is_nan) & ~tied
    chosen = above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdims=True)))
    return np.reshape(np.flatnonzero(chosen) % size, (*rows.shape[:-1], count))
