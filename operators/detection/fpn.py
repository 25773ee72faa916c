"""The operators of a feature pyramid network (FPN), which has proposals and features at several levels."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from recaffe.operators.arrays import combine_rows
from recaffe.operators.base import Linear, Operator
from recaffe.operators.checks import require_positive
from recaffe.operators.detection.boxes import areas, best_first
from recaffe.operators.detection.proposals import BoxOperator
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_in_range
from recaffe.proto import OperatorError

_ROI_COLUMNS = 5  # an image's index and an upright box


def _require_rois(name: str, rois: Spec) -> None:
    require(rois.shape[1:] == (_ROI_COLUMNS,), f"{name} should have 5 columns, got shape {rois.shape}")


@operator("rois_then_scores* -> rois")
class CollectRpnProposals(Operator):
    """The best `rpn_post_nms_topN` proposals of all levels and images, best first.

    The inputs are each level's RoIs, from `rpn_min_level` to `rpn_max_level`, and then each level's scores.
    """

    chooses = True

    rpn_min_level: int = 2
    rpn_max_level: int = 6
    rpn_post_nms_topN: int = 2000

    def infer(self, *inputs: Spec) -> Any:
        low, high = self.rpn_min_level, self.rpn_max_level
        levels = high - low + 1
        require(len(inputs) == 2 * levels, f"levels {low} to {high} need two inputs each, got {len(inputs)}")
        for level, (rois, scores) in enumerate(zip(inputs[:levels], inputs[levels:]), low):
            _require_rois(f"the rois of level {level}", rois)
            require(
                scores.size == rois.shape[0],
                f"level {level} has {rois.shape[0]} rois but {scores.size} scores",
            )
        count = sum(scores.size for scores in inputs[levels:])
        return inputs[0].like((self.rpn_post_nms_topN if 0 < self.rpn_post_nms_topN < count else count, 5))

    def reference(self, *inputs: Array) -> Any:
        levels = len(inputs) // 2
        best = best_first(np.concatenate(inputs[levels:], axis=None), self.rpn_post_nms_topN)
        return np.asarray(np.concatenate(inputs[:levels])[best])


class Distributing(BoxOperator):
    """A RoI goes to level `roi_canonical_level` + log2(its side / `roi_canonical_scale`), rounded down."""

    chooses = True

    roi_canonical_scale: int = 224
    roi_canonical_level: int = 4
    roi_min_level: int = 2
    roi_max_level: int = 5

    def __post_init__(self) -> None:
        require_positive("roi_canonical_scale", self.roi_canonical_scale)
        require(self.roi_min_level <= self.roi_max_level, "roi_max_level cannot be below roi_min_level")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        op = super().from_arguments(arguments)
        low, high = op.roi_min_level, op.roi_max_level
        needed = len(op.signature.outputs) + high - low
        require(outputs == needed, f"has {outputs} outputs, but gives {needed} for levels {low} to {high}")
        return op

    def distribute(self, rois: Array) -> tuple[Array, ...]:
        area = areas(rois.T[1:], self.legacy_plus_one)
        for roi in np.flatnonzero(~(area >= 0))[:1]:
            raise OperatorError(f"RoI {roi}, {rois[roi].tolist()}, has an area of {area[roi]}")
        doublings = np.log2(np.sqrt(area) / self.roi_canonical_scale + 1e-6)
        levels = np.floor(self.roi_canonical_level + doublings).clip(self.roi_min_level, self.roi_max_level)
        restore = np.argsort(np.argsort(levels, kind="stable")).astype(INT32)
        by_level = (rois[levels == level] for level in range(self.roi_min_level, self.roi_max_level + 1))
        return *by_level, restore


@operator("rois -> rois_of_level* restore")
class DistributeFpnProposals(Distributing):
    """Share RoIs among the levels by size: each doubling of a side is one level up.

    `restore` is where each RoI is once the levels are concatenated, for BatchPermutation.
    """

    rows_are_boxes = True

    def infer(self, rois: Spec) -> tuple[Spec, ...]:
        _require_rois("rois", rois)
        return self.infer_by_running(rois)

    def reference(self, rois: Array) -> tuple[Array, ...]:
        return self.distribute(rois)


@operator("rois_then_scores* -> rois rois_of_level* restore")
class CollectAndDistributeFpnRpnProposals(CollectRpnProposals, Distributing):
    """CollectRpnProposals and then DistributeFpnProposals, with the outputs of both."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        super().infer(*inputs)
        return self.infer_by_running(*inputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        rois = super().reference(*inputs)
        return rois, *self.distribute(rois)


@operator("x indices:int -> y", gradient="indices:int dy -> dx")
class BatchPermutation(Linear):
    """Row i of y is row `indices[i]` of x."""

    def infer(self, x: Spec, indices: Spec) -> Spec:
        require(
            x.ndim >= 1 and indices.shape == x.shape[:1],
            f"indices needs a value for each row of x, got shapes {indices.shape} and {x.shape}",
        )
        return x.like()

    def reference(self, x: Array, indices: Array) -> Array:
        require_in_range("indices", indices, len(x))
        return x.take(indices.astype(np.intp), 0)

    def backward(self, indices: Array, dy: Array) -> Array:
        require_in_range("indices", indices, len(dy))
        return combine_rows(np.add, dy, indices, len(dy))
