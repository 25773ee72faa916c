"""Export rules for the box operators of the R-CNN detectors.

A box lies along the last axis. All images and classes are handled at once, with a score of `_GONE` for what
is not to be chosen, so only soft suppression needs a Loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.operators import require
from recaffe.operators.detection.keypoints import LEAST_CURVATURE, LONGEST_STEP, neighbours
from recaffe.operators.detection.proposals import LARGEST_GROWTH
from recaffe.operators.spec import FLOAT32, INT32, INT64
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.writer import RULES, Rule, Writer, constant, dtype_of, floats, rule

_GONE = float(np.finfo(np.float32).min)
_ALL = np.iinfo(np.int32).max
_FAR_BOX = np.array([0, 0, 1, 1]) - 2**23
_UPRIGHT_ONLY = "ONNX can neither suppress nor pool rotated boxes"
# A box as its (x1, y1) and its (x2, y2).
_Corners = Sequence[Value]


def _in_float32(function: Callable[..., Sequence[Value]]) -> Rule:
    """ONNX suppresses only boxes of that type."""

    def translate(g: Writer, op: Any, *inputs: Value) -> list[Value]:
        dtype, narrowed = dtype_of(inputs[0]), [g.cast(x, FLOAT32) for x in inputs]
        for x, same in zip(inputs, narrowed):
            g.sizes[same], same.name = g.sizes[x], x.name
        outputs = function(g, op, *narrowed)
        return [
            g.described(g.cast(y, dtype), dtype, g.sizes[y]) if y.dtype == FLOAT32 else y for y in outputs
        ]

    return translate


def _halves(g: Writer, x: Value) -> list[Value]:
    return g.several("Split", 2, x, axis=-1, num_outputs=2)


def _plus(g: Writer, x: Value, extra: int) -> Value:
    return g("Add", x, float(extra)) if extra else x


def _sides(g: Writer, op: Any, box: _Corners) -> Value:
    return _plus(g, g("Sub", box[1], box[0]), op.legacy_plus_one)


def _area(g: Writer, sides: Value) -> Value:
    return g("Mul", *_halves(g, sides))


def _centre(g: Writer, box: _Corners, sides: Value) -> Value:
    return g("Add", box[0], g("Mul", sides, 0.5))


def _decoded(g: Writer, op: Any, boxes: Value, deltas: Value, image: Value) -> _Corners:
    """`image` is a width and a height."""
    box, (shift, growth) = _halves(g, boxes), _halves(g, deltas)
    sides, last = _sides(g, op, box), _plus(g, image, -op.legacy_plus_one)
    centre = g("Add", g("Mul", shift, sides), _centre(g, box, sides))
    half = g("Mul", g("Mul", g("Exp", g("Min", growth, LARGEST_GROWTH)), sides), 0.5)
    corners = g("Sub", centre, half), _plus(g, g("Add", centre, half), -op.legacy_plus_one)
    return [g("Max", g("Min", corner, last), 0.0) for corner in corners]


def _best(g: Writer, scores: Value, most: int) -> list[Value]:
    """The `most` highest along the last axis, or all if that is below 1, and their positions."""
    count = g("Shape", scores, start=-1)
    return g.several("TopK", 2, scores, g("Min", count, [most]) if most > 0 else count, axis=-1)


def _suppressed(g: Writer, op: Any, box: _Corners, scores: Value, overlap: float, most: int) -> Value:
    """The place in `scores`, (groups, k, count), of each box that stays. Boxes are (groups, count)."""
    require(overlap >= 0, "ONNX takes no negative threshold of overlap")
    # ONNX would turn an inverted box round, and would spare boxes of no area, which suppress each other here.
    boxes = g("Concat", box[0], g("Max", box[0], _plus(g, box[1], op.legacy_plus_one)), axis=-1)
    boxes = g("Where", g("Equal", _area(g, _sides(g, op, box)), 0.0), floats(_FAR_BOX), boxes)
    limits = floats([min(overlap, 1)]), floats([_GONE])
    return g("NonMaxSuppression", boxes, scores, [most if most > 0 else _ALL], *limits)


def _column(g: Writer, table: Value, index: int | list[int]) -> Value:
    return g("Gather", table, index, axis=-1)


def _counts(g: Writer, values: Value, stop: Value) -> Value:
    """How often each whole number below `stop` occurs."""
    matches = g("Equal", g("Unsqueeze", g("Range", 0, stop, 1), [1]), values)
    return g("ReduceSum", g.cast(matches, FLOAT32), [1], keepdims=0)


def _places(g: Writer, mask: Value) -> Value:
    """A row of indices for each true value."""
    return g.transposed(g("NonZero", mask), (1, 0))


@rule("GenerateProposals")
@_in_float32
def _proposals(g: Writer, op: Any, scores: Value, deltas: Value, info: Value, anchors: Value) -> list[Value]:
    require(g.size(anchors, 1) == 4, _UPRIGHT_ONLY)
    count, width = g.size(anchors, 0), g.length(scores, 3)
    flat = g("Flatten", g.transposed(scores, (0, 2, 3, 1)), axis=1)
    best, chosen = _best(g, flat, op.pre_nms_topN)
    place = g("Unsqueeze", g("Div", chosen, count), [2])
    x, y = g("Mod", place, width), g("Div", place, width)
    stride = float(1 / np.float32(op.spatial_scale))
    shift = g("Mul", g.cast(g("Concat", x, y, x, y, axis=2), FLOAT32), stride)
    boxes = g("Add", g("Gather", anchors, g("Mod", chosen, count)), shift)
    deltas = g.reshaped_to(g.transposed(deltas, (0, 2, 3, 1)), g("Shape", flat), [4])
    deltas = g("GatherND", deltas, g("Unsqueeze", chosen, [2]), batch_dims=1)

    info = g("Unsqueeze", info, [1])
    image, least = _column(g, info, [1, 0]), g("Mul", _column(g, info, [2]), float(op.min_size))
    box = _decoded(g, op, boxes, deltas, image)
    sides = _sides(g, op, box)
    fits = g("And", g("GreaterOrEqual", sides, least), g("Less", _centre(g, box, sides), image))
    is_candidate = g.transposed(g("And", *_halves(g, fits)), (0, 2, 1))
    ranked = g("Where", is_candidate, g("Unsqueeze", best, [1]), _GONE)
    kept = _column(g, _suppressed(g, op, box, ranked, op.nms_thresh, op.post_nms_topN), [0, 2])
    images, boxes = g.cast(_column(g, kept, [0]), FLOAT32), g("GatherND", g("Concat", *box, axis=-1), kept)
    return [
        g.described(g("Concat", images, boxes, axis=1), FLOAT32, (None, 5)),
        g.described(g("GatherND", best, kept), FLOAT32, (None,)),
    ]


@rule("BBoxTransform")
@_in_float32
def _refined(g: Writer, op: Any, rois: Value, deltas: Value, info: Value) -> list[Value]:
    require(not op.rotated, _UPRIGHT_ONLY)
    if g.size(rois, 1) == 5:
        images, boxes = g.cast(_column(g, rois, 0), INT64), _column(g, rois, [1, 2, 3, 4])
    else:
        images, boxes = g("Expand", 0, g("Shape", rois, end=1)), rois
    own = g("Unsqueeze", g("Gather", info, images), [1])
    scale = _column(g, own, [2])
    image = g("Floor", g("Add", g("Div", _column(g, own, [1, 0]), scale), 0.5))
    by_class = g.reshaped_to(deltas, g("Div", g("Shape", deltas), [1, 4]), [4])
    moves = g("Div", by_class, floats(op.weights))
    box = _decoded(g, op, g("Div", g("Unsqueeze", boxes, [1]), scale), moves, image)
    boxes = g("Concat", *box, axis=-1)
    boxes = g("Flatten", g("Mul", boxes, scale) if op.apply_scale else boxes, axis=1)
    return [
        g.described(boxes, FLOAT32, g.sizes[deltas]),
        g.described(_counts(g, images, g.length(info)), FLOAT32, g.sizes[info][:1]),
    ]


@rule("BoxWithNMSLimit")
@_in_float32
def _detections(g: Writer, op: Any, scores: Value, boxes: Value, splits: Value | None = None) -> list[Value]:
    require(not op.rotated, _UPRIGHT_ONLY)
    classes, batch = g.size(scores, 1), g.sizes[splits][0] if splits else 1
    lengths = g.cast(splits, INT64) if splits else g("Shape", scores, end=1)
    ends = g("CumSum", lengths, 0) if splits else lengths
    starts, count = g("Sub", ends, lengths), g.length(lengths)
    scores, boxes = _by_class(g, op, scores, boxes)
    # A class is what ONNX takes for an image, and an image for a class that scores only its own rows.
    rows, is_candidate = g("Range", 0, g.length(boxes, 1), 1), g("Greater", scores, float(op.score_thresh))
    if splits:
        first, last = g("Unsqueeze", starts, [1]), g("Unsqueeze", ends, [1])
        is_candidate = g("And", is_candidate, g("And", g("LessOrEqual", first, rows), g("Less", rows, last)))
    scores = g("Where", is_candidate, scores, _GONE)
    if op.soft_nms_enabled:
        kept, best = _suppressed_softly(g, op, boxes, scores)
    else:
        kept = _suppressed(g, op, _halves(g, boxes), scores, op.nms, op.detections_per_im)
        best = g("GatherND", scores, kept)

    order = _within_limit(g, best, _column(g, kept, 1), count, op.detections_per_im)
    kept, best = g("Gather", kept, order), g("Gather", best, order)
    labels, images, rows = (_column(g, kept, k) for k in range(3))
    sizes = _counts(g, g("Add", g("Mul", images, classes), g("Add", labels, 1)), g("Mul", count, classes))
    return [
        g.described(best, FLOAT32, (None,)),
        g.described(g("GatherND", boxes, _column(g, kept, [0, 2])), FLOAT32, (None, 4)),
        g.described(_plus(g, g.cast(labels, FLOAT32), op.output_classes_include_bg_cls), FLOAT32, (None,)),
        g.described(_counts(g, images, count), FLOAT32, (batch,)),
        g.described(g.cast(g("Sub", rows, g("Gather", starts, images)), INT32), INT32, (None,)),
        g.described(g.cast(g.reshaped(sizes, [-1, classes]), INT32), INT32, (batch, classes)),
    ]


def _by_class(g: Writer, op: Any, scores: Value, boxes: Value) -> tuple[Value, Value]:
    """Scores as (classes, 1, rows) and boxes as (classes, rows, 4), without the background."""
    first, count = int(op.input_boxes_include_bg_cls), g.size(scores, 1) - 1
    foreground = [first], [first + count], [0]
    scores = g("Slice", g.transposed(g.reshaped(scores, [-1, 1, count + 1]), (2, 1, 0)), *foreground)
    boxes = g.transposed(g.reshaped(boxes, [-1, g.size(boxes, 1) // 4, 4]), (1, 0, 2))
    if op.cls_agnostic_bbox_reg:
        return scores, g("Tile", boxes, [count, 1, 1])
    return scores, g("Slice", boxes, *foreground)


def _within_limit(g: Writer, scores: Value, images: Value, count: Value, most: int) -> Value:
    """The positions of each image's `most` best scores, by image and otherwise in their own order."""
    is_own = g("Equal", g("Unsqueeze", g("Range", 0, count, 1), [1]), images)
    if most > 0:
        best, chosen = _best(g, g("Where", is_own, scores, _GONE), most)
        marks = g("ScatterElements", g("Expand", _GONE, g("Shape", is_own)), chosen, best, axis=1)
        is_own = g("Greater", marks, _GONE)
    return g("Gather", g("NonZero", is_own), 1)


def _suppressed_softly(g: Writer, op: Any, boxes: Value, scores: Value) -> tuple[Value, Value]:
    """What `_suppressed` gives, and the final scores. A step takes the best box of each class and image."""
    # A spare row lets the first step run even if there are no boxes.
    boxes, scores = g("Pad", boxes, [0, 0, 0, 0, 1, 0]), g("Pad", scores, [0, 0, 0, 0, 0, 1], _GONE)
    rows, every = g("Range", 0, g.length(boxes, 1), 1), _halves(g, g("Unsqueeze", boxes, [1]))
    areas = _area(g, _sides(g, op, every))

    def step(number: Value, carried: list[Value]) -> list[Value]:
        (left,) = carried
        best, row = g.several("TopK", 2, left, [1], axis=-1)
        box = _halves(g, g("Unsqueeze", g("GatherND", boxes, row, batch_dims=1), [2]))
        within = g("Max", box[0], every[0]), g("Min", box[1], every[1])
        shared = _area(g, g("Max", _sides(g, op, within), 0.0))
        union = g("Sub", g("Add", _area(g, _sides(g, op, box)), areas), shared)
        decayed = g("Mul", left, _decay(g, op, g("Squeeze", g("Div", shared, union), [3])))
        is_left = g("And", g("Greater", left, _GONE), g("Not", g("Equal", rows, row)))
        stays = g("And", is_left, g("GreaterOrEqual", decayed, float(op.soft_nms_min_score_thres)))
        left = g("Where", stays, decayed, _GONE)
        results = g("Greater", g("ReduceMax", left, keepdims=0), _GONE), left, best, row
        kinds = (bool, ()), *((dtype, [None] * 3) for dtype in (FLOAT32, FLOAT32, INT64))
        return [g.described(y, *kind) for y, kind in zip(results, kinds)]

    body = g.loop_body([g.described(Value(""), FLOAT32, [None] * 3)], step)
    most = op.detections_per_im if op.detections_per_im > 0 else None
    stacks = g.several("Loop", 3, most, constant(True), scores, body=body)[1:]
    best, chosen = (g.transposed(g("Squeeze", stack, [3]), (1, 2, 0)) for stack in stacks)
    places = _places(g, g("Greater", best, _GONE))
    kept = g("Concat", _column(g, places, [0, 1]), g("Unsqueeze", g("GatherND", chosen, places), [1]), axis=1)
    return kept, g("GatherND", best, places)


def _decay(g: Writer, op: Any, overlap: Value) -> Value:
    if op.soft_nms_method == "linear":
        return g("Where", g("Greater", overlap, float(op.nms)), g("Sub", 1.0, overlap), 1.0)
    return g("Exp", g("Div", g("Mul", overlap, overlap), -float(op.soft_nms_sigma)))


def _collect(g: Writer, op: Any, *inputs: Value) -> list[Value]:
    levels = len(inputs) // 2
    scores = g("Concat", *(g.reshaped(each, [-1]) for each in inputs[levels:]), axis=0)
    rois = g("Gather", g("Concat", *inputs[:levels], axis=0), _best(g, scores, op.rpn_post_nms_topN)[1])
    return [g.described(rois, FLOAT32, (None, 5))]


def _distribute(g: Writer, op: Any, rois: Value) -> list[Value]:
    area = _area(g, _sides(g, op, _halves(g, _column(g, rois, [1, 2, 3, 4]))))
    ratio = g("Add", g("Div", g("Sqrt", area), float(op.roi_canonical_scale)), 1e-6)
    # Comparing with the powers of two is exact, which a logarithm to another base is not.
    doublings = np.arange(op.roi_min_level, op.roi_max_level + 1) - op.roi_canonical_level
    reached = g("GreaterOrEqual", ratio, floats([0, *2.0 ** doublings[1:]]))
    levels = g("ReduceSum", g.cast(reached, INT32), [1], keepdims=0)
    is_at = (g("Equal", levels, constant(np.int32(k + 1))) for k in range(len(doublings)))
    rows = [g("Gather", g("NonZero", mask), 0) for mask in is_at]
    order = g("Concat", *rows, axis=0)
    restore = g("ScatterElements", order, order, g("Range", 0, g.length(order), 1))
    return [
        *(g.described(g("Gather", rois, each), FLOAT32, (None, 5)) for each in rows),
        g.described(g.cast(restore, INT32), INT32, g.sizes[rois][:1]),
    ]


RULES |= {"CollectRpnProposals": _in_float32(_collect), "DistributeFpnProposals": _in_float32(_distribute)}


@rule("CollectAndDistributeFpnRpnProposals")
@_in_float32
def _collect_and_distribute(g: Writer, op: Any, *inputs: Value) -> list[Value]:
    (rois,) = _collect(g, op, *inputs)
    return [rois, *_distribute(g, op, rois)]


@rule("BatchPermutation")
def _permuted(g: Writer, op: Any, x: Value, indices: Value) -> Value:
    return g("Gather", x, g.cast(indices, INT64))


@rule("SpatialNarrowAs")
def _narrowed(g: Writer, op: Any, x: Value, like: Value) -> Value:
    y = g("Slice", x, [0, 0], g("Shape", like, start=-2), [2, 3])
    return g.described(y, dtype_of(x), (*g.sizes[x][:2], *g.sizes[like][-2:]))


@rule("GroupSpatialSoftmax")
def _softmax_by_anchor(g: Writer, op: Any, x: Value) -> Value:
    classes = [g.size(x, 1) // op.num_classes, op.num_classes]
    grouped = g.reshaped_to(x, g("Shape", x, end=1), classes, g("Shape", x, start=2))
    return g.shaped_as(g("Softmax", grouped, axis=2), x)


# From a 3 x 3 patch: its middle, its slopes along x and y, its curvatures along those, and its twist.
_STENCILS = np.array(
    [
        [0, 0, 0, 0, 1, 0, 0, 0, 0],
        [0, 0, 0, -0.5, 0, 0.5, 0, 0, 0],
        [0, -0.5, 0, 0, 0, 0, 0, 0.5, 0],
        [0, 0, 0, 1, -2, 1, 0, 0, 0],
        [0, 1, 0, 0, -2, 0, 0, 1, 0],
        [0.25, 0, -0.25, 0, 0, 0, -0.25, 0, 0.25],
    ]
)


@rule("HeatmapMaxKeypoint")
@_in_float32
def _keypoints(g: Writer, op: Any, heatmaps: Value, boxes: Value) -> list[Value]:
    count, height, width = (g.size(heatmaps, axis) for axis in (1, 2, 3))
    row, column = np.divmod(np.arange(height * width), width)
    patches = neighbours(row, height)[:, :, None] * width + neighbours(column, width)[:, None]
    planes = g.reshaped(heatmaps, [-1, count, height * width])
    top = g("ArgMax", planes, axis=2, keepdims=0)
    around = g("Gather", constant(patches.reshape(-1, 9)), top)
    step, peak = _fitted(g, g("GatherElements", planes, around, axis=2))
    pixel = g("Gather", floats(np.stack([column, row], 1) + 0.5), top)
    near, far = _halves(g, g("Unsqueeze", boxes, [1]))
    pitch = g("Div", g("Max", g("Sub", far, near), 1.0), floats([width, height]))
    share = g("Expand", 0.0, g("Shape", peak))
    if op.should_output_softmax:
        share = g("ReduceMax", g("Softmax", planes, axis=2), [2])
    table = g("Concat", g("Add", near, g("Mul", g("Add", pixel, step), pitch)), peak, share, axis=2)
    return [g.described(g.transposed(table, (0, 2, 1)), FLOAT32, (g.sizes[heatmaps][0], 4, count))]


def _fitted(g: Writer, patches: Value) -> tuple[Value, Value]:
    """One Newton step from the middle of each patch, and the value there."""
    terms = g("MatMul", patches, floats(_STENCILS.T))
    middle, slope, curvature, twist = g.several("Split", 4, terms, [1, 2, 2, 1], axis=2)
    swapped = functools.partial(_column, g, index=[1, 0])
    determinant = g("Sub", _area(g, curvature), g("Mul", twist, twist))
    step = g("Sub", g("Mul", twist, swapped(slope)), g("Mul", swapped(curvature), slope))
    step = g("Div", step, determinant)
    step = g("Where", g("Less", g("Abs", determinant), LEAST_CURVATURE), 0.0, step)
    step = g("Div", step, g("Max", g("Div", g("ReduceMax", g("Abs", step), [2]), LONGEST_STEP), 1.0))
    bend = g("Add", g("Mul", curvature, step), g("Mul", twist, swapped(step)))
    rise = g("ReduceSum", g("Mul", step, g("Add", slope, g("Mul", bend, 0.5))), [2])
    return step, g("Add", middle, rise)
