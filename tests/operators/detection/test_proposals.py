"""The detection operators, against answers worked out by hand or recorded from Caffe2."""

import math

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, run, spaced, workspace_on
from samples.detection import random_boxes

from caffe2.python import core
from recaffe.operators.detection import boxes as geometry
from recaffe.proto import OperatorError

f32 = np.float32
BOXES = f32([[0, 0, 10, 10], [1, 1, 11, 11], [5, 5, 15, 15], [30, 30, 40, 40]])
SCORES = f32([[0, 0.9, 0.1], [0, 0.8, 0.3], [0, 0.7, 0.6], [0, 0.2, 0.95]])
EACH_CLASS = np.tile(BOXES, 3)
PREPROCESS = "PackedInt8BGRANHWCToNCHWCStylizerPreprocess"
DEPROCESS = "BRGNCHWCToPackedInt8BGRAStylizerDeprocess"


@pytest.mark.parametrize(
    ("other", "overlap"),
    [
        ([0, 0, 4, 2, 30], 1),
        ([0, 0, 2, 4, 120], 1),
        ([0, 0, 4, 2, -60], 4 / 12),
        ([0, 0, 1, 1, 77], 1 / 8),
        ([3**0.5, -1, 4, 2, 30], 4 / 12),  # slid half its width along itself, which is up and to the right
        ([1, 3**0.5, 4, 2, 30], 0),  # side by side
        ([9, 9, 4, 2, 0], 0),
    ],
)
def test_rotated_boxes_overlap_by_their_true_area(other, overlap):
    both = np.array([[0, 0, 4, 2, 30], other], float).T
    with np.errstate(all="ignore"):
        assert np.allclose(geometry.overlaps(both, both, 0), [[1, overlap], [overlap, 1]])


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("most", [0, 1, 20])
@pytest.mark.parametrize("threshold", [0.05, 0.5])
def test_suppression_by_blocks_equals_suppression_box_by_box(rotated, most, threshold):
    boxes, kept = random_boxes(400, rotated).T, []
    with np.errstate(all="ignore"):
        for box, overlaps in enumerate(geometry.overlaps(boxes, boxes, 1)):
            kept += [box] * bool((overlaps[kept] <= threshold).all())
        assert 20 < len(kept) < 350
        assert geometry.suppress(boxes, threshold, 1, most).tolist() == kept[: most or None]


def test_the_earlier_score_wins_a_tie_and_nan_comes_last():
    scores = f32([1, math.nan, 3, 1, 3, 1])
    for most in range(7):
        assert geometry.best_first(scores, most).tolist() == [2, 4, 0, 3, 5, 1][: most or None]


def propose(deltas=0, **arguments):
    """Two images of 32 x 40 with 2 x 3 places. The second has the first's scores in reverse."""
    scores = f32([[1, 6, 3, 4, 2, 5], [5, 2, 4, 3, 6, 1]]).reshape(2, 1, 2, 3)
    deltas = np.broadcast_to(f32(deltas).reshape(-1, 1, 1), (2, 4, 2, 3))
    info, anchors = f32([[32, 40, 1]] * 2), f32([[0, 0, 15, 15]])
    return run("GenerateProposals", scores, deltas, info, anchors, outputs=2, **arguments)


def test_proposals_are_the_best_anchors_clipped_to_the_image():
    rois, scores = propose(pre_nms_topN=2, min_size=0)
    assert rois.tolist() == [[0, 16, 0, 31, 15], [0, 32, 16, 39, 31], [1, 16, 16, 31, 31], [1, 0, 0, 15, 15]]
    assert scores.tolist() == [6, 5, 6, 5]


def test_proposals_are_dropped_for_size_then_overlap_then_number():
    assert propose()[1].tolist() == [6, 4, 2, 1, 6, 5, 3, 2]
    assert propose(post_nms_topN=1)[1].tolist() == [6, 6]
    rois, _ = propose([0, 0, 1e9, 1e9])
    assert rois.tolist() == [[0, 0, 0, 39, 31], [1, 0, 0, 39, 31]]
    assert [y.shape for y in propose(min_size=17)] == [(0, 5), (0,)]


def test_boxes_are_refined_in_the_scale_of_their_own_image():
    rois, info = f32([[1, 20, 20, 38, 58], [0, 10, 10, 19, 29]]), f32([[35, 99, 1], [200, 200, 2], [1, 1, 1]])
    deltas = f32([[0, 0, 0, 0, 10, -5, 5 * math.log(2), 0], [0, 0, 0, 0, 0, 10, 0, 0]])
    boxes, splits = run("BBoxTransform", rois, deltas, info, outputs=2, weights=[10, 10, 5, 5], apply_scale=0)
    assert_close(boxes, [[10, 10, 19, 29, 15, 0, 34, 19], [10, 10, 19, 29, 10, 30, 19, 34]])
    assert splits.tolist() == [1, 1, 0]
    assert_close(run("BBoxTransform", rois, deltas, info, weights=[10, 10, 5, 5]), boxes * [[2], [1]])


def test_rotated_boxes_wrap_their_angle_and_are_clipped_only_when_upright():
    rois, deltas = f32([[0, 10, 9, 5, 80], [0, 10, 9, 5, 0]]), f32([[0, 0, 0, 0, math.pi / 6], [0] * 5])
    boxes = run("BBoxTransform", rois, deltas, f32([[50, 50, 1]]), rotated=1)
    assert_close(boxes, [[0, 10, 9, 5, -70], [2, 10, 5, 5, 0]])


# Recorded from Caffe2.
@pytest.mark.parametrize(
    ("arguments", "scores", "rows", "sizes"),
    [
        ({}, [0.9, 0.7, 0.2, 0.95, 0.6, 0.3], [0, 2, 3, 3, 2, 1], [0, 3, 3]),
        (dict(detections_per_im=2), [0.9, 0.95], [0, 3], [0, 1, 1]),
        (
            dict(soft_nms_enabled=1),
            [0.9, 0.7, 0.2366, 0.2, 0.95, 0.6, 0.3, 0.0296],
            [0, 2, 1, 3, 3, 2, 1, 0],
            [0, 4, 4],
        ),
        (
            dict(soft_nms_enabled=1, soft_nms_method="gaussian"),
            [0.9, 0.6585, 0.2608, 0.2, 0.95, 0.6, 0.2637, 0.0349],
            [0, 2, 1, 3, 3, 2, 1, 0],
            [0, 4, 4],
        ),
        (
            dict(soft_nms_enabled=1, soft_nms_min_score_thres=0.3),
            [0.9, 0.7, 0.95, 0.6, 0.3],
            [0, 2, 3, 2, 1],
            [0, 2, 3],
        ),
    ],
)
def test_detections_are_suppressed_within_each_class(arguments, scores, rows, sizes):
    got = run("BoxWithNMSLimit", SCORES, EACH_CLASS, outputs=6, **arguments)
    expected = scores, BOXES[rows], np.repeat([0, 1, 2], sizes), [len(rows)], rows, [sizes]
    assert [y.dtype for y in got] == ["f4"] * 4 + ["i4"] * 2
    for y, want in zip(got, expected, strict=True):
        assert_close(y, want, 1e-4)


def test_detections_are_counted_by_image():
    *_, splits, rows, sizes = run("BoxWithNMSLimit", SCORES, EACH_CLASS, f32([1, 0, 3]), outputs=6)
    assert splits.tolist() == [2, 0, 6] and rows.tolist() == [0, 0, 0, 1, 2, 2, 1, 0]
    assert sizes.tolist() == [[0, 1, 1], [0, 0, 0], [0, 3, 3]]


def test_a_background_with_no_box_is_the_last_class():
    layout = dict(cls_agnostic_bbox_reg=1, input_boxes_include_bg_cls=0, output_classes_include_bg_cls=0)
    scores, boxes, classes = run("BoxWithNMSLimit", SCORES, BOXES, outputs=3, **layout)
    assert_close(scores, [0.9, 0.7, 0.2])
    assert boxes.tolist() == BOXES[[0, 2, 3]].tolist() and classes.tolist() == [1, 1, 1]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_number_of_detections_may_change_and_be_zero(engine):
    x = normal(1, 2, 48, 48)
    workspace = workspace_on(engine, scores=SCORES, boxes=EACH_CLASS, x=x)
    choose = op("BoxWithNMSLimit", "scores boxes", "best kept classes", score_thresh=0.5)
    workspace.create_net(net(choose, op("RoIAlign", "x kept", "y")))
    for factor, rows in ((1, [0, 2, 3, 2]), (0, []), (0.6, [0, 3]), (1, [0, 2, 3, 2])):
        workspace.feed_blob("scores", SCORES * f32(factor))
        workspace.run_net("net")
        assert_close(workspace.fetch_blob("y"), run("RoIAlign", x, BOXES[rows]))


def test_proposals_are_collected_by_score_and_shared_out_by_size():
    rois = f32([[0, 0, 0, side - 1, side - 1] for side in (224, 10, 223, 999, 111)])
    levels = rois[:2], rois[2:], f32([5, 1]), f32([3, 4, 2])
    arguments = dict(rpn_max_level=3, rpn_post_nms_topN=4)
    best, *shares, restore = run("CollectAndDistributeFpnRpnProposals", *levels, outputs=6, **arguments)
    assert best.tolist() == rois[[0, 3, 2, 4]].tolist()
    assert [(share[:, 3] + 1).tolist() for share in shares] == [[111], [223], [224], [999]]
    assert_close(run("BatchPermutation", np.concatenate(shares), restore), best)
    assert_close(run("CollectRpnProposals", *levels, **arguments), best)
    assert run("DistributeFpnProposals", best, outputs=5)[4].tolist() == restore.tolist() == [2, 3, 1, 0]


def test_keypoints_are_those_that_caffe2_found():
    heatmaps = f32(np.random.RandomState(0).randn(1, 2, 3, 3))
    found = run("HeatmapMaxKeypoint", heatmaps, f32([[0, 0, 30, 60]]), should_output_softmax=1)
    assert np.allclose(found, [[[5, 14.0579], [25.3952, 50], [2.2877, 1.5068], [0.3074, 0.2416]]], atol=1e-4)


def test_the_peak_of_a_quadratic_heat_map_is_exact():
    y, x = np.indices((5, 7)) - np.reshape([1.8, 3.3], (2, 1, 1))
    found = run("HeatmapMaxKeypoint", f32([[4 - x * x - 2 * y * y + x * y]]), f32([[10, 20, 24, 25]]))
    assert_close(found.ravel(), [10 + 2 * 3.8, 20 + 2.3, 4, 0])


def test_detectron_losses_follow_their_formulas():
    logit = math.log(3)  # of a probability of 3/4
    x = f32([logit, logit, -logit, logit, 1e4, 1e4]).reshape(1, 6, 1, 1)
    labels = np.int32([2, 0, -1]).reshape(1, 3, 1, 1)
    sure, mistaken = math.log(4 / 3) / 16, math.log(4) * 9 / 16
    focal = 0.75 * mistaken + 0.25 * sure + 0.75 * sure + 0.75 * mistaken
    for normalizer, divisor in ((4, 4), (0, 1)):
        got = run("SigmoidFocalLoss", x, labels, f32([normalizer]), num_classes=2, gamma=2, scale=3)
        assert_close(got, 3 * focal / divisor)

    targets, entropy = np.int32([1, 0, 0, -1, 0, 1]), 2 * math.log(4 / 3) + math.log(4)
    assert_close(run("SigmoidCrossEntropyLoss", x[:, :4], targets[:4], scale=2), 2 * entropy / 3)
    assert_close(run("SigmoidCrossEntropyLoss", x, targets, normalize=0), entropy + 1e4)

    x, targets, inside, outside = f32([[1.5, -2], [1, 1], [2, 1], [1, 10]])[..., None]
    assert_close(run("SmoothL1Loss", x, targets, inside, outside, beta=2, scale=3), 3 * (0.25 + 10 * 2) / 2)


def test_position_sensitive_bins_read_their_own_channels():
    x = f32(100 * np.arange(8)[:, None, None] + np.arange(16).reshape(4, 4))[None]
    rois = f32([[0, 0.4, 0, 6.5, 7], [0, 4, 4, 11, 11]])
    y, channels = run("PSRoIPool", x, rois, outputs=2, group_size=2, output_dim=2, spatial_scale=0.5)
    assert y.reshape(2, 8).tolist() == [
        [2.5, 104.5, 210.5, 312.5, 402.5, 504.5, 610.5, 712.5],
        [12.5, 0, 0, 0, 412.5, 0, 0, 0],
    ]
    assert channels.ravel().tolist() == [*range(8)] * 2


def test_narrowing_keeps_the_top_left_corner():
    x = normal(2, 3, 4, 5)
    for like in (normal(2, 3, 3, 2), normal(2, 3, 2)):
        assert_close(run("SpatialNarrowAs", x, like), x[..., :3, :2], 0)


def test_labels_can_be_narrowed():
    labels = np.arange(12, dtype="i4").reshape(1, 1, 3, 4)
    np.testing.assert_array_equal(
        run("SpatialNarrowAs", labels, normal(1, 1, 2, 3)), labels[..., :2, :3], strict=True
    )


def test_roi_pool_f_and_its_gradient_are_roi_pool():
    x, rois = spaced(1, 1, 4, 4), f32([[0, 1, 1, 2, 3]])
    y, argmax = run("RoIPoolF", x, rois, outputs=2)
    assert y.item() == x[..., 1:, 1:3].max()
    assert_close(run("RoIPoolFGradient", x, rois, argmax, np.ones_like(y)), f32(x == y))


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "read"),
    [
        ("BatchPermutation", "x indices", "y", "indices dy"),
        ("SigmoidFocalLoss", "x labels normalizer", "y", "x labels normalizer dy"),
        ("SmoothL1Loss", "x targets inside outside", "y", "x targets inside outside dy"),
        ("SigmoidCrossEntropyLoss", "x targets", "y", "x targets dy"),
        ("PSRoIPool", "x rois", "y channels", "x rois channels dy"),
        ("SpatialNarrowAs", "x like", "y", "x like dy"),
    ],
)
def test_gradients_are_wired_as_in_saved_training_nets(kind, inputs, outputs, read):
    grads = ["dy"] + [None] * outputs.count(" ")
    (made,), _ = core.GradientRegistry.GetGradientForOp(op(kind, inputs, outputs), grads)
    assert (made.type, made.input, made.output) == (f"{kind}Gradient", read.split(), ["x_grad"])


def test_the_stylizer_unpacks_and_packs_pixels():
    pixels = np.uint8([[[[0, 10, 20, 30], [40, 50, 60, 70]]]])
    assert run(PREPROCESS, pixels, f32([1, 2, 3]), noise_std=0).ravel().tolist() == [-1, 39, 8, 48, 17, 57]
    x = f32([0.6, -3, 300, 254.9, math.nan, 7]).reshape(1, 3, 1, 2)
    assert run(DEPROCESS, x, f32([0, 0, 10])).tolist() == [[[[0, 255, 0, 255], [0, 254, 17, 255]]]]


def test_the_stylizers_noise_is_a_steady_pattern():
    first, second = (run(PREPROCESS, np.zeros((1, 20, 20, 4), "u1"), f32([0, 0, 0])).ravel() for _ in "12")
    assert (first == second).all() and (first[491:] == first[:-491]).all() and 9 < first.std() < 11


ROIS, INFO, IMAGE = f32([[0, 0, 0, 1, 1], [2, 0, 0, 1, 1]]), f32([[9, 9, 1]]), normal(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "fault"),
    [
        ("BBoxTransform", [ROIS, BOXES[:2], INFO], {}, r"rois\[1\] is 2.0, outside \[0, 1\)"),
        ("BBoxTransform", [BOXES, BOXES, normal(2, 3)], {}, "needs a column of batch indices"),
        ("BBoxTransform", [ROIS, ROIS, INFO], dict(rotated=1, angle_bound_hi=0), "multiple of 180"),
        ("GenerateProposals", [IMAGE, IMAGE, INFO, BOXES[:1]], dict(outputs=2), r"shape \(1, 4, 2, 2\)"),
        ("BoxWithNMSLimit", [SCORES, BOXES], dict(outputs=3), r"boxes should have shape \(4, 12\)"),
        ("BoxWithNMSLimit", [SCORES, EACH_CLASS, f32([1, 2])], dict(outputs=3), "adds up to 3"),
        ("BoxWithNMSLimit", [SCORES, EACH_CLASS, f32([4, -1, 1])], dict(outputs=3), r"splits\[1\] is -1"),
        ("BoxWithNMSLimit", [SCORES, EACH_CLASS, f32([4, math.nan])], dict(outputs=3), r"splits\[1\] is nan"),
        ("CollectRpnProposals", [ROIS, f32([1, 2])], {}, "levels 2 to 6 need two inputs each"),
        ("DistributeFpnProposals", [ROIS], dict(outputs=3), "gives 5 for levels 2 to 5"),
        ("DistributeFpnProposals", [f32([[0, 5, 5, 1, 10]])], dict(outputs=5), "RoI 0.*area of -18"),
        ("BatchPermutation", [ROIS, np.int32([0, 2])], {}, r"indices\[1\] is 2"),
        ("PSRoIPool", [IMAGE, ROIS], {}, r"rois\[1\] is 2.0"),
        ("PSRoIPool", [IMAGE, f32([[0, 0, 0, math.inf, 1]])], {}, "not finite"),
        ("SpatialNarrowAs", [IMAGE, normal(1, 3, 2)], {}, "cannot narrow"),
        ("SigmoidCrossEntropyLoss", [IMAGE, np.int32([0, 1, 2, 0])], {}, r"targets\[2\] is 2"),
        ("SigmoidFocalLoss", [IMAGE, np.full((1, 1, 2, 2), 2), f32([1])], dict(num_classes=1), r"\[0\] is 2"),
        (PREPROCESS, [np.zeros((1, 2, 2, 3), "u1"), INFO], {}, "should be uint8"),
    ],
)
def test_bad_input_is_named(kind, inputs, arguments, fault):
    with pytest.raises(OperatorError, match=fault):
        run(kind, *inputs, **arguments)
