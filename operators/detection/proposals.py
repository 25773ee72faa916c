"""The box operators of the R-CNN detectors: proposing boxes, refining them, and choosing among them."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from recaffe.operators.base import Operator
from recaffe.operators.checks import require_positive
from recaffe.operators.detection import boxes as geometry
from recaffe.operators.detection.boxes import ROTATED, UPRIGHT, best_first
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_in_range, require_shape
from recaffe.operators.tensor.shapes import Alias
from recaffe.proto import OperatorError

LARGEST_GROWTH = math.log(1000 / 16)  # of a side, so that a wild delta cannot overflow


class BoxOperator(Operator):
    """With `legacy_plus_one`, a box's far corner is its last pixel, so its width is x2 - x1 + 1."""

    legacy_plus_one: bool = True


class Decoding(BoxOperator):
    """Moves and resizes boxes by a net's deltas, and clips them to the image.

    With `angle_bound_on`, an angle is brought towards [`angle_bound_lo`, `angle_bound_hi`] by one period.
    A rotated box is clipped only if it is within `clip_angle_thresh` degrees of upright.
    """

    angle_bound_on: bool = True
    angle_bound_lo: int = -90
    angle_bound_hi: int = 90
    clip_angle_thresh: float = 1.0
    correct_transform_coords: bool = True  # published nets have it, and Caffe2 came to ignore it

    def check_angles(self, columns: int) -> None:
        period = self.angle_bound_hi - self.angle_bound_lo
        require(
            columns == UPRIGHT or not self.angle_bound_on or (period > 0 and period % 180 == 0),
            f"the angle bounds should be a positive multiple of 180 degrees apart, got {period}",
        )

    def decode(self, boxes: Array, deltas: Array, image: Array) -> Array:
        """All three have their coordinates along the first axis. `image` is a width and a height."""
        extra = self.legacy_plus_one
        size = geometry.sizes(boxes, extra)
        centre = deltas[:2] * size + geometry.centres(boxes, extra)
        size = np.exp(np.minimum(deltas[2:4], LARGEST_GROWTH)) * size
        if len(boxes) == UPRIGHT:
            return self._clipped(centre - 0.5 * size, centre + 0.5 * size - extra, image)
        angle = self._bounded(boxes[4:] + np.degrees(deltas[4:]))
        corners = self._clipped(centre - (size - extra) / 2, centre + (size - extra) / 2, image)
        clipped = np.concatenate([(corners[:2] + corners[2:]) / 2, geometry.sizes(corners, extra), angle])
        return np.where(abs(angle) <= self.clip_angle_thresh, clipped, np.concatenate([centre, size, angle]))

    def _clipped(self, near: Array, far: Array, image: Array) -> Array:
        last = image - self.legacy_plus_one
        return np.concatenate([np.minimum(near, last), np.minimum(far, last)]).clip(0, np.inf)

    def _bounded(self, angle: Array) -> Array:
        low, high = self.angle_bound_lo, self.angle_bound_hi
        period = (high - low) * self.angle_bound_on
        return np.where(angle < low, angle + period, np.where(angle > high, angle - period, angle))


@operator("scores deltas im_info anchors -> rois roi_scores", aliases=["GenerateProposalsCPP"])
class GenerateProposals(Decoding):
    """Decode the best `pre_nms_topN` anchors of each image, and keep `post_nms_topN` that overlap little.

    `scores` is (batch, anchors, height, width), and `deltas` has 4 channels for each anchor, or 5 if they
    are rotated. `im_info` has each image's height, width and scale. A row of `rois` is an image's index and
    a box.
    """

    chooses = True

    spatial_scale: float = 1 / 16
    pre_nms_topN: int = 6000
    post_nms_topN: int = 300
    nms_thresh: float = 0.7
    min_size: float = 16.0

    def __post_init__(self) -> None:
        require_positive("spatial_scale", self.spatial_scale)

    def infer(self, scores: Spec, deltas: Spec, im_info: Spec, anchors: Spec) -> tuple[Spec, ...]:
        require(scores.ndim == 4, f"scores should be (batch, anchors, height, width), got {scores.shape}")
        batch, count, *size = scores.shape
        require(
            anchors.shape in ((count, UPRIGHT), (count, ROTATED)),
            f"anchors should have {count} rows and 4 or 5 columns, got shape {anchors.shape}",
        )
        require_shape("deltas", deltas, (batch, anchors.size, *size))
        require_shape("im_info", im_info, (batch, 3))
        self.check_angles(anchors.shape[1])
        return self.infer_by_running(scores, deltas, im_info, anchors)

    def reference(self, scores: Array, deltas: Array, im_info: Array, anchors: Array) -> tuple[Array, Array]:
        columns = [np.empty((anchors.shape[1] + 2, 0), scores.dtype)]
        for image in range(len(scores) if scores.size else 0):
            boxes, best = self._propose(scores[image], deltas[image], im_info[image], anchors)
            columns.append(np.vstack([np.full_like(best, image), boxes, best]))
        table = np.concatenate(columns, 1)
        return table[:-1].T, table[-1]

    def _propose(self, scores: Array, deltas: Array, info: Array, anchors: Array) -> tuple[Array, Array]:
        extra, image, by_place = self.legacy_plus_one, info[1::-1, None], scores.transpose(1, 2, 0)
        y, x, anchor = np.unravel_index(best_first(by_place.ravel(), self.pre_nms_topN), by_place.shape)
        boxes = anchors.T.take(anchor, 1)
        shift = np.array([x, y], anchors.dtype) * (1 / anchors.dtype.type(self.spatial_scale))
        boxes[:2] += shift
        if len(boxes) == UPRIGHT:
            boxes[2:] += shift
        channels = anchor * len(boxes) + np.arange(len(boxes))[:, None]
        boxes = self.decode(boxes, deltas[channels, y, x], image)
        large = geometry.sizes(boxes, extra) >= self.min_size * info[2]
        kept = np.flatnonzero((large & (geometry.centres(boxes, extra) < image)).all(0))
        kept = kept[geometry.suppress(boxes.take(kept, 1), self.nms_thresh, extra, self.post_nms_topN)]
        return boxes[:, kept], by_place[y[kept], x[kept], anchor[kept]]


@operator("rois deltas im_info -> boxes batch_splits?")
class BBoxTransform(Decoding):
    """Refine each RoI once for each class, by deltas that are first divided by `weights`.

    A row of `rois` is a box, after its image's index if there are several images. Boxes come out in the scale
    of the photo, or with `apply_scale` in that of the net's input. `batch_splits` counts each image's RoIs.
    """

    rows_are_boxes = True

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    apply_scale: bool = True
    rotated: bool = False

    def __post_init__(self) -> None:
        require(len(self.weights) == 4, f"weights needs 4 values, got {self.weights}")
        self.check_angles(self.columns)

    @property
    def columns(self) -> int:
        return ROTATED if self.rotated else UPRIGHT

    def infer(self, rois: Spec, deltas: Spec, im_info: Spec) -> tuple[Spec, Spec]:
        columns = self.columns
        require(
            rois.shape[1:] in ((columns,), (columns + 1,)),
            f"rois should have {columns} or {columns + 1} columns, got shape {rois.shape}",
        )
        require(
            deltas.ndim == 2 and deltas.shape[0] == rois.shape[0] and deltas.shape[1] % columns == 0,
            f"deltas should have {rois.shape[0]} rows, and {columns} columns a class, got {deltas.shape}",
        )
        require(im_info.shape[1:] == (3,), f"im_info should be (batch, 3), got shape {im_info.shape}")
        require(
            rois.shape[1] > columns or im_info.shape[0] == 1 or not rois.size,
            f"rois needs a column of batch indices, as im_info has {im_info.shape[0]} rows",
        )
        return deltas.like(), deltas.like(im_info.shape[:1])

    def reference(self, rois: Array, deltas: Array, im_info: Array) -> tuple[Array, Array]:
        columns, batch = self.columns, len(im_info)
        images = geometry.image_indices(rois, batch) if rois.shape[1] > columns else np.zeros(len(rois), int)
        height, width, scale = im_info[images].T[..., None]
        boxes = rois.T[-columns:, :, None].copy()
        deltas = deltas.reshape(len(rois), deltas.shape[1] // columns, columns).transpose(2, 0, 1).copy()
        boxes[:4] /= scale
        deltas[:4] /= np.array(self.weights, deltas.dtype)[:, None, None]
        boxes = self.decode(boxes, deltas, np.trunc(np.stack([width, height]) / scale + 0.5))
        if self.apply_scale:
            boxes[:4] *= scale
        return np.stack(list(boxes), -1), np.bincount(images, minlength=batch)


@operator("scores boxes batch_splits:number? -> best_scores best_boxes classes splits? keeps? keeps_size?")
class BoxWithNMSLimit(BoxOperator):
    """Suppress overlapping boxes within each class, and keep the best `detections_per_im` of each image.

    `scores` has a column for each class and `boxes` a box, or one for all with `cls_agnostic_bbox_reg`. The
    background is the first class; without `input_boxes_include_bg_cls` it is the last, and has no box.
    `batch_splits` counts each image's rows, and `splits` its detections, which are in order of class and then
    score. `keeps` is each one's row within its image, and `keeps_size` their number by image and class.
    """

    chooses = True

    score_thresh: float = 0.05
    nms: float = 0.3
    detections_per_im: int = 100
    soft_nms_enabled: bool = False
    soft_nms_method: Literal["linear", "gaussian"] = "linear"
    soft_nms_sigma: float = 0.5
    soft_nms_min_score_thres: float = 0.001
    rotated: bool = False
    cls_agnostic_bbox_reg: bool = False
    input_boxes_include_bg_cls: bool = True
    output_classes_include_bg_cls: bool = True

    @property
    def columns(self) -> int:
        return ROTATED if self.rotated else UPRIGHT

    def infer(self, scores: Spec, boxes: Spec, batch_splits: Spec | None = None) -> tuple[Spec, ...]:
        for name, spec in (("scores", scores), ("boxes", boxes)):
            fits = spec.ndim >= 2 and spec.shape[2:] in ((), (1, 1))
            require(fits, f"{name} should have a row for each RoI, got shape {spec.shape}")
        rows, classes = scores.shape[:2]
        require(classes >= 1, "scores needs a column for the background")
        each = 1 if self.cls_agnostic_bbox_reg else classes - (not self.input_boxes_include_bg_cls)
        require_shape("boxes", boxes, (rows, each * self.columns, *boxes.shape[2:]))
        require(
            not batch_splits or batch_splits.ndim == 1, f"batch_splits should be a vector, got {batch_splits}"
        )
        return self.infer_by_running(scores, boxes, batch_splits)

    def reference(self, scores: Array, boxes: Array, batch_splits: Array | None = None) -> tuple[Array, ...]:
        (count, classes), first = scores.shape[:2], int(self.input_boxes_include_bg_cls)
        scores = scores.reshape(count, classes)[:, first : first + classes - 1]
        boxes = boxes.reshape(count, boxes.shape[1] // self.columns, self.columns)
        boxes = np.broadcast_to(boxes, (count, classes - 1 + first, self.columns))[:, first:]
        spans = [slice(0, count)] if batch_splits is None else list(_spans(batch_splits, count))
        sizes = np.zeros((len(spans), classes), INT32)
        parts = [
            (np.empty(0, scores.dtype), np.empty((0, self.columns), boxes.dtype), *np.empty((2, 0), int))
        ]
        for image, span in enumerate(spans):
            best, rows, labels = self._detect(scores[span], boxes[span])
            sizes[image] = np.bincount(labels + 1, minlength=classes)
            parts.append((best, boxes[span][rows, labels], labels, rows))
        best, boxes, labels, rows = map(np.concatenate, zip(*parts))
        labels = (labels + self.output_classes_include_bg_cls).astype(best.dtype)
        return best, boxes, labels, sizes.sum(1).astype(best.dtype), rows.astype(INT32), sizes

    def _detect(self, scores: Array, boxes: Array) -> tuple[Array, Array, Array]:
        """One image's final scores, with their rows and columns. The background is already left out."""
        columns, rows = np.nonzero((scores > self.score_thresh).T)
        scores, boxes = scores[rows, columns], np.ascontiguousarray(boxes[rows, columns].T)
        edges = [*np.flatnonzero(np.diff(columns, prepend=-1)), len(columns)]
        stays = [np.empty(0, int)]
        for start, stop in itertools.pairwise(edges):  # only the classes that have candidates
            kept, final = self._suppress(scores[start:stop], boxes[:, start:stop])
            scores[start + kept] = final
            stays.append(start + kept)
        kept = np.concatenate(stays)
        kept = kept[np.sort(best_first(scores[kept], self.detections_per_im))]
        return scores[kept], rows[kept], columns[kept]

    def _suppress(self, scores: Array, boxes: Array) -> tuple[Array, Array]:
        extra, most = self.legacy_plus_one, self.detections_per_im
        if self.soft_nms_enabled:
            return geometry.suppress_softly(
                boxes, scores, self._decay, self.soft_nms_min_score_thres, extra, most
            )
        order = best_first(scores)
        kept = order[geometry.suppress(boxes.take(order, 1), self.nms, extra, most)]
        return kept, scores[kept]

    def _decay(self, overlap: Array) -> Array:
        if self.soft_nms_method == "linear":
            return np.where(overlap > self.nms, 1 - overlap, 1)
        return np.asarray(np.exp(-overlap * overlap / self.soft_nms_sigma))


def _spans(batch_splits: Array, rows: int) -> Iterator[slice]:
    require_in_range("batch_splits", batch_splits, rows + 1)
    whole = batch_splits == np.trunc(batch_splits)
    if not whole.all():
        at = whole.argmin()
        raise OperatorError(f"batch_splits[{at}] is {batch_splits[at]}, which is not a whole number")
    edges = [0, *np.cumsum(batch_splits.astype(int)).tolist()]
    require(edges[-1] == rows, f"batch_splits adds up to {edges[-1]}, but scores has {rows} rows")
    return map(slice, edges, edges[1:])


@operator("x -> y")
class AliasWithName(Alias):
    """x, with a `name` that only the tools that export a net read."""

    name: str = ""
    is_backward: bool = False
