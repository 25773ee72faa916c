"""Laying ragged features out in a dense tensor, and taking them out again."""

from collections.abc import Mapping, Sequence

import numpy as np

from recaffe.operators.arrays import last_positions
from recaffe.operators.base import Backward, Handle, NoGradient, Operator
from recaffe.operators.checks import matrix_shape, require_size, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import BOOL, INT32, INT64, Array, Spec, require, require_in_range, require_shape
from recaffe.operators.tensor.lengths import checked_total, ids_of, positions_of


def _places(lengths: Array, indices: Array, width: int) -> tuple[Array, Array]:
    checked_total(lengths, indices.size)
    require_in_range("indices", indices, width)
    return ids_of(lengths), indices


def _blank(shape: tuple[int, ...], like: Array) -> Array:
    return np.full(shape, b"" if like.dtype == object else 0, like.dtype)


@operator("lengths:int indices:int values like:any? -> y")
class BatchSparseToDense(Operator):
    """A row for each segment, with its values at its indices and `default_value` elsewhere.

    It is as wide as `dense_last_dim`, or as `like`. Of a repeated index, the last counts.
    """

    types = "number"

    dense_last_dim: int = -1
    default_value: float = 0.0

    def infer(self, lengths: Spec, indices: Spec, values: Spec, like: Spec | None = None) -> Spec:
        require_shape("values", values, (vector_size("indices", indices),))
        width = matrix_shape("like", like)[1] if like else self.dense_last_dim
        require(like or width >= 1, "needs a fourth input, or a positive dense_last_dim")
        require(self.dense_last_dim in (-1, width), f"dense_last_dim should be like's width, {width}")
        return values.like((vector_size("lengths", lengths), width))

    def reference(self, lengths: Array, indices: Array, values: Array, like: Array | None = None) -> Array:
        width = self.dense_last_dim if like is None else like.shape[1]
        y = np.full((lengths.size, width), self.default_value, values.dtype)
        y[_places(lengths, indices, width)] = values
        return y

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [None, None, g(BatchDenseToSparse(), *g.inputs[:2], g.dy)]


@operator("lengths:int indices:int x -> y")
class BatchDenseToSparse(Operator):
    """The values of each row of x at its segment's indices."""

    types = "number"

    def infer(self, lengths: Spec, indices: Spec, x: Spec) -> Spec:
        require_shape("lengths", lengths, matrix_shape("x", x)[:1])
        return x.like([vector_size("indices", indices)])

    def reference(self, lengths: Array, indices: Array, x: Array) -> Array:
        return np.asarray(x[_places(lengths, indices, x.shape[1])])

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [None, None, g(BatchSparseToDense(), *g.inputs[:2], g.dy, g.inputs[2])]


@operator(
    "indices:int values default lengths:int? -> y present?", gradient="indices:int dy lengths:int? -> dvalues"
)
class SparseToDenseMask(Operator):
    """For each id of `mask`, the value with that index or else `default`; with `lengths`, in each segment.

    Of a repeated index, the last counts. Negative ones are passed over, but it is an error for
    `max_skipped_indices` rows of a batch to have any.
    """

    types = "any"

    mask: tuple[int, ...] = ()
    return_presence_mask: bool = False
    max_skipped_indices: int = 50

    def __post_init__(self) -> None:
        require(min(self.mask, default=0) >= 0, "the ids of mask cannot be negative")
        require(len(set(self.mask)) == len(self.mask), "mask names an id twice")

    def infer(
        self, indices: Spec, values: Spec, default: Spec, lengths: Spec | None = None
    ) -> tuple[Spec, Spec]:
        require_shape("values", values, (vector_size("indices", indices), *default.shape))
        grid = (vector_size("lengths", lengths), len(self.mask)) if lengths else (len(self.mask),)
        return values.like(grid + default.shape), Spec(grid, BOOL)

    def reference(
        self, indices: Array, values: Array, default: Array, lengths: Array | None = None
    ) -> tuple[Array, Array]:
        sources = self._sources(indices, lengths)
        return np.concatenate([values, default[None]])[sources], sources >= 0

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        default = given["dy"].without(range(1 + ("lengths" in given)))
        return {"default": default, "values": default.like((given["indices"].size, *default.shape))}

    def backward(
        self, indices: Array, values: Array, dy: Array, lengths: Array | None = None
    ) -> tuple[None, Array]:
        sources, dvalues = self._sources(indices, lengths), np.zeros(values.shape, dy.dtype)
        dvalues[sources[sources >= 0]] = dy.reshape(sources.shape + values.shape[1:])[sources >= 0]
        return None, dvalues

    def _sources(self, indices: Array, lengths: Array | None) -> Array:
        """For each segment and id, the position of its value, or -1."""
        lengths = np.array([indices.size]) if lengths is None else lengths
        checked_total(lengths, indices.size)
        skipped, limit = np.unique(ids_of(lengths)[indices < 0]).size, self.max_skipped_indices
        fault = f"{skipped} rows have a negative index, and must be fewer than max_skipped_indices, {limit}"
        require(skipped < max(limit, 1), fault)
        columns = last_positions(np.array(self.mask, INT64), indices)
        kept, sources = np.flatnonzero(columns >= 0), np.full((lengths.size, len(self.mask)), -1)
        sources[ids_of(lengths)[kept], columns[kept]] = kept
        return sources


def _range_grid(ranges: Spec) -> tuple[int, int]:
    fits = ranges.ndim == 3 and ranges.shape[2] == 2
    require(fits, f"ranges should have shape (batch, features, 2), got {ranges.shape}")
    return ranges.shape[0], ranges.shape[1]


def _checked_ranges(ranges: Array, size: int) -> tuple[Array, Array]:
    """The starts and lengths. An empty range may start anywhere."""
    starts, lengths = np.moveaxis(ranges.astype(INT64), -1, 0)
    require_in_range("the ranges' lengths", lengths, size + 1)
    starts = np.where(lengths, starts, 0)
    require_in_range("the ranges' starts", starts, size + 1)
    require_in_range("the ranges' ends", starts + lengths, size + 1)
    return starts, lengths


@operator("x ranges:int -> y lengths")
class GatherRanges(NoGradient):
    """The values of a vector in each (start, length) of `ranges`, and how many each sample has."""

    types = "any"

    def infer(self, x: Spec, ranges: Spec) -> tuple[Spec, Spec]:
        batch, size = _range_grid(ranges)[0], vector_size("x", x)
        return x.like([checked_total(_checked_ranges(ranges.array(), size)[1].ravel())]), Spec(
            (batch,), INT32
        )

    def reference(self, x: Array, ranges: Array) -> tuple[Array, Array]:
        starts, lengths = _checked_ranges(ranges, x.size)
        return x[np.repeat(starts, lengths.ravel()) + positions_of(lengths.ravel())], lengths.sum(1)


@operator("x ranges:int keys:int? -> features*")
class GatherRangesToDense(NoGradient):
    """A matrix for each feature, `lengths` wide, of the values of x in its ranges, sorted by any `keys`.

    A range that is empty, or of another length, gives zeros. The two ratios limit how many of those a batch
    may have, which counts as having at least `min_observation` samples.
    """

    types = "any"

    lengths: tuple[int, ...] = ()
    min_observation: int = 10000
    max_mismatched_ratio: float = 0.01
    max_empty_ratio: float = 1.0

    def infer(self, x: Spec, ranges: Spec, keys: Spec | None = None) -> tuple[Spec, ...]:
        batch, features = _range_grid(ranges)
        require(len(self.lengths) == features > 0, f"lengths needs a value for each of {features} features")
        require(min(self.lengths) > 0, f"lengths must be positive, got {self.lengths}")
        require_size(vector_size("x", x), keys=keys)
        return tuple(x.like((batch, width)) for width in self.lengths)

    def reference(self, x: Array, ranges: Array, keys: Array | None = None) -> tuple[Array, ...]:
        features = []
        for k, width in enumerate(self.lengths):
            lengths = ranges[:, k, 1]
            fits, y = lengths == width, _blank((len(ranges), width), x)
            self._require_few(k, "of another length", ~fits & (lengths != 0), self.max_mismatched_ratio)
            self._require_few(k, "empty", lengths == 0, self.max_empty_ratio)
            sources = _checked_ranges(ranges[fits, k], x.size)[0][:, None] + np.arange(width)
            if keys is not None:
                sources = np.take_along_axis(sources, np.argsort(keys.take(sources), kind="stable"), 1)
            y[fits] = x[sources]
            features.append(y)
        return tuple(features)

    def _require_few(self, feature: int, what: str, found: Array, ratio: float) -> None:
        require(
            found.sum() <= max(found.size, self.min_observation) * ratio,
            f"{found.sum()} of feature {feature}'s {found.size} ranges are {what}, over the ratio {ratio}",
        )
