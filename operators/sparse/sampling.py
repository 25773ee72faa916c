"""Drawing indices by weight, and dropping ids at random."""

from typing import Any

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import matrix_shape, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_shape, wide
from recaffe.operators.tensor.lengths import checked_total


class Sampling(Operator):
    @property
    def random(self) -> bool:
        return True


def _require_weights(weights: Array) -> None:
    require((np.isfinite(weights) & (weights >= 0)).all(), "weights must be finite and not negative")


@operator("weights values:any? -> indices chosen?")
class WeightedSample(Sampling):
    """Draw a column for each row, in proportion to its weights, and give that one of `values` too."""

    def infer(self, weights: Spec, values: Spec | None = None) -> tuple[Spec, ...]:
        rows, columns = matrix_shape("weights", weights)
        indices = Spec((rows, 1) if rows and columns else (0,), INT32)  # as in Caffe2
        if values is None:
            return (indices,)
        require_shape("values", values, weights.shape)
        return indices, values.like(indices.shape)

    def reference(self, weights: Array, *values: Array, rng: Any) -> tuple[Array, ...]:
        _require_weights(weights)
        ends = np.cumsum(wide(weights), 1)
        drawn = (ends > rng.random_sample((len(ends), 1)) * ends[:, -1:]).argmax(1)[:, None]
        return drawn, *(np.take_along_axis(each, drawn, 1) for each in values)


@operator("cdf like:any? -> indices")
class WeightedMultiSampling(Sampling):
    """Draw `num_samples` indices, or a tensor shaped as `like`, given the running sum of their weights."""

    num_samples: int = 0

    def infer(self, cdf: Spec, like: Spec | None = None) -> Spec:
        require(not (like and self.num_samples), "takes either `num_samples` or a second input, not both")
        shape = like.shape if like else (self.num_samples,)
        return Spec(shape if cdf.size else (0,), INT32)  # as in Caffe2, no weights give no draws

    def reference(self, cdf: Array, like: Array | None = None, *, rng: Any) -> Array:
        ends = wide(cdf).ravel()
        _require_weights(np.diff(ends, prepend=0))
        drawn = rng.random_sample(self.num_samples if like is None else like.size) * ends[-1]
        return np.asarray(np.searchsorted(ends, drawn, "right" if ends[-1] else "left"))


class IdDropout(NoGradient, Sampling):
    ratio: float = 0.0
    replacement_value: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.ratio <= 1, f"ratio must be from 0 to 1, got {self.ratio}")

    def require_ids(self, ids: Spec, lengths: Spec) -> None:
        vector_size("ids", ids), vector_size("lengths", lengths)
        limits = np.iinfo(ids.dtype)
        require(
            limits.min <= self.replacement_value <= limits.max, f"replacement_value does not fit {ids.dtype}"
        )


@operator("ids:int lengths:int -> new_ids new_lengths")
class SparseItemwiseDropoutWithReplacement(IdDropout):
    """Replace each id with `replacement_value`, with the chance `ratio`."""

    def infer(self, ids: Spec, lengths: Spec) -> tuple[Spec, Spec]:
        self.require_ids(ids, lengths)
        return ids.like(), lengths.like()

    def reference(self, ids: Array, lengths: Array, *, rng: Any) -> tuple[Array, Array]:
        checked_total(lengths, ids.size)
        return np.where(rng.random_sample(ids.size) < self.ratio, self.replacement_value, ids), lengths
