"""The operators of a feature pyramid network (FPN), which has proposals and features at several levels."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from recaffe.operators.base import Linear, Operator
from recaffe.operators.boxes import areas, best_first
from recaffe.operators.detection import BoxOperator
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

    rpn_min_level: int = 2
    rpn_max_level: int = 6
    rpn_post_nms_topN: int = 2000

    def infer(self, *inputs: Spec) -> Spec:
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

    def reference(self, *inputs: Array) -> Array:
        levels = len(inputs) // 2
        best = best_first(np.concatenate(inputs[levels:], axis=None), self.rpn_post_nms_topN)
        return np.asarray(np.concatenate(inputs[:levels])[best])


class Distributing(BoxOperator):
    """A RoI goes to level `roi_canonical_level` + log2(its side / `roi_canonical_scale`), rounded down."""

    roi_canonical_scale: int = 224
    roi_canonical_level: int = 4
    roi_min_level: int = 2
    roi_max_level: int = 5

    def __post_init__(self) -> None:
        scale = self.roi_canonical_scale
        require(scale > 0, f"roi_canonical_scale must be positive, got {scale}")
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
        return *(
            rois[levels == level] for level in range(self.roi_min_level, self.roi_max_level + 1)
        ), restore


@operator("rois -> rois_of_level* restore")
class DistributeFpnProposals(Distributing):
    """Share RoIs among the levels by size: each doubling of a side is one level up.

    `restore` is where each RoI is once the levels are concatenated, for BatchPermutation.
    """

    def infer(self, rois: Spec) -> tuple[Spec, ...]:
        _require_rois("rois", rois)
        return self.found(rois)

    def reference(self, rois: Array) -> tuple[Array, ...]:
        return self.distribute(rois)


@operator("rois_then_scores* -> rois rois_of_level* restore")
class CollectAndDistributeFpnRpnProposals(Distributing):
    """CollectRpnProposals and then DistributeFpnProposals, with the outputs of both."""

    rpn_min_level: int = 2
    rpn_max_level: int = 6
    rpn_post_nms_topN: int = 2000

    @property
    def collect(self) -> CollectRpnProposals:
        return CollectRpnProposals(
            rpn_min_level=self.rpn_min_level,
            rpn_max_level=self.rpn_max_level,
            rpn_post_nms_topN=self.rpn_post_nms_topN,
        )

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self.collect.infer(*inputs)
        return self.found(*inputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        rois = self.collect.reference(*inputs)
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
        dx = np.zeros_like(dy)
        np.add.at(dx, indices, dy)
        return dx


@operator("x like:any -> y", gradient="x like:any dy -> dx")
class SpatialNarrowAs(Linear):
    """The top left corner of NCHW images, as tall and wide as `like`, which may lack the channel axis."""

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
