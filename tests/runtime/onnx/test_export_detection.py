"""Exported detectors choose the boxes that recaffe does, for any image size, batch and number of boxes."""

import json

import numpy as np
import onnx
import pytest
from helpers import assert_close, net, normal, op, spaced
from onnx_checks import check, dimensions, fills, in_onnx_runtime, results
from samples.detection import random_boxes, with_images

from recaffe.operators import Spec
from recaffe.proto import NetDef, save_net
from recaffe.runtime.cli import main
from recaffe.runtime.onnx import UntranslatableError, to_onnx

ANCHORS = np.float32([[-8, -8, 23, 23], [-20, -4, 35, 19], [0, -24, 15, 39]])
DETECTIONS = "scores_out boxes_out classes splits_out keeps keeps_size"


def one(kind, inputs, outputs, **arguments):
    return net(op(kind, inputs, outputs, **arguments), outputs=outputs.split())


def named(arguments):
    return ",".join(arguments) or "defaults"


def proposing(batch, height, width):
    """Scores tie, and some boxes end up outside their image."""
    info = np.float32([[16 * height - 9 * k, 16 * width - 20 * k, 1 + k / 2] for k in range(batch)])
    scores, deltas = spaced(batch, 3, height, width).round(1), normal(batch, 12, height, width)
    return {"scores": scores, "deltas": deltas, "info": info.reshape(batch, 3)}


@pytest.mark.parametrize("legacy_plus_one", [0, 1])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        dict(pre_nms_topN=25, post_nms_topN=9, nms_thresh=0.3, min_size=4.0),
        dict(pre_nms_topN=-1, post_nms_topN=-1, min_size=0.0, spatial_scale=0.07),
        dict(min_size=1000.0),
    ],
    ids=named,
)
def test_proposals(arguments, legacy_plus_one):
    arguments |= dict(legacy_plus_one=legacy_plus_one)
    predict = one("GenerateProposals", "scores deltas info anchors", "rois best", **arguments)
    feeds = (proposing(*size) for size in ((1, 4, 5), (3, 7, 3), (2, 1, 1), (0, 2, 2)))
    model = check(fills(anchors=ANCHORS), predict, *feeds)
    assert dimensions(model.graph.input)["scores"] == ["batch", 3, "height", "width"]
    assert dimensions(model.graph.output) == {"rois": [0, 5], "best": [0]}


@pytest.mark.parametrize(
    "arguments", [{}, dict(weights=[10.0, 10, 5, 4], apply_scale=0), dict(legacy_plus_one=0)], ids=named
)
@pytest.mark.parametrize("batch", [0, 1, 3], ids=["no_index", "one_image", "three_images"])
def test_refining(batch, arguments):
    def feeds(count):
        rois = with_images(random_boxes(count), batch) if batch else random_boxes(count)
        info = np.float32([[90, 110, 1.5], [61, 77, 0.8], [100, 100, 1]])[: batch or 1]
        return {"rois": rois, "deltas": 3 * normal(count, 12), "info": info}

    predict = one("BBoxTransform", "rois deltas info", "boxes splits", **arguments)
    check(
        NetDef(), predict, *map(feeds, (7, 2, 0)), dims={"rois": ["n", 4 + bool(batch)], "deltas": ["n", 12]}
    )


@pytest.mark.parametrize("has_splits", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        dict(detections_per_im=5, nms=0.5, legacy_plus_one=0),
        dict(detections_per_im=-1, score_thresh=-2.0),
        dict(cls_agnostic_bbox_reg=1),
        dict(cls_agnostic_bbox_reg=1, input_boxes_include_bg_cls=0, output_classes_include_bg_cls=0),
        dict(input_boxes_include_bg_cls=0),
        dict(score_thresh=2.0),
        dict(soft_nms_enabled=1, nms=0.1, soft_nms_min_score_thres=0.2, detections_per_im=0),
        dict(soft_nms_enabled=1, soft_nms_method="gaussian", detections_per_im=7, legacy_plus_one=0),
    ],
    ids=named,
)
def test_choosing(arguments, has_splits):
    each = 1 if arguments.get("cls_agnostic_bbox_reg") else 3 + arguments.get("input_boxes_include_bg_cls", 1)

    def feeds(*splits):
        count = sum(splits)
        boxes = random_boxes(count * each).reshape(count, 4 * each)
        given = {"scores": spaced(count, 4).round(1), "boxes": boxes}
        return given | ({"splits": np.float32(splits)} if has_splits else {})

    predict = one("BoxWithNMSLimit", "scores boxes" + " splits" * has_splits, DETECTIONS, **arguments)
    check(NetDef(), predict, feeds(40, 25), feeds(3, 0, 30), feeds(1), feeds(0))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_boxes_of_no_area_suppress_each_other_and_inverted_ones_nothing(dtype):
    boxes = [[0, 0, 0, 9], [5, 5, 5, 5], [0, 0, 9, 9], [9, 9, 1, 1], [20, 3, 30, 3]]
    feeds = {"scores": np.linspace(1, 0.1, 10, dtype=dtype).reshape(5, 2), "boxes": np.array(boxes, dtype)}
    predict = one("BoxWithNMSLimit", "scores boxes", DETECTIONS, legacy_plus_one=0, cls_agnostic_bbox_reg=1)
    check(NetDef(), predict, feeds)
    assert results(NetDef(), predict, feeds)[4].tolist() == [0, 2, 3]


@pytest.mark.parametrize("legacy_plus_one", [0, 1])
def test_a_side_that_is_just_a_levels_goes_to_that_level(legacy_plus_one):
    sides = np.float32([448, 0, 111, 112, 223.9, 224, 447, 896, 895, 5000, 56]) - legacy_plus_one
    rois = np.float32([[0, 0, 0, side, side] for side in sides])
    arguments = dict(roi_max_level=6, legacy_plus_one=legacy_plus_one)
    predict = one("DistributeFpnProposals", "rois", "r2 r3 r4 r5 r6 restore", **arguments)
    check(NetDef(), predict, {"rois": rois}, {"rois": rois[:1]}, {"rois": rois[:0]})


@pytest.mark.parametrize("softmax", [0, 1])
def test_keypoints(softmax):
    def feeds(count):
        heatmaps = normal(count, 3, 5, 6)
        heatmaps[:, 0] = 1  # a flat peak stays at its pixel
        return {"heatmaps": heatmaps, "boxes": random_boxes(count)}

    predict = one("HeatmapMaxKeypoint", "heatmaps boxes", "points", should_output_softmax=softmax)
    check(NetDef(), predict, feeds(9), feeds(0), dims={"heatmaps": ["n", 3, 5, 6], "boxes": ["n", 4]})


def pyramid_detector(collects_apart=False):
    """A Mask R-CNN with two levels, laid out as Detectron's."""
    weights = dict(
        down2=normal(4, 3, 4, 4) / 4, down3=normal(4, 4, 3, 3) / 6, anchors2=ANCHORS / 2, anchors3=ANCHORS
    )
    weights |= dict(rpn=normal(3, 4, 1, 1) / 2, moves=normal(12, 4, 1, 1) / 8, mask=normal(4, 3, 2, 2))
    weights |= dict(cls=normal(3, 16) / 2, box=normal(12, 16))
    levels = dict(roi_min_level=2, roi_max_level=3, roi_canonical_scale=24, roi_canonical_level=3)
    collecting = dict(rpn_max_level=3, rpn_post_nms_topN=24)

    def pooled(rois, y):
        for k in (2, 3):
            yield op("RoIAlign", f"p{k} {rois}{k}", f"{y}{k}", pooled_h=2, pooled_w=2, spatial_scale=0.5**k)
        yield op("Concat", f"{y}2 {y}3", f"{y}_shuffled {y}_sizes", axis=0)
        yield op("BatchPermutation", f"{y}_shuffled {rois}_restore", y)

    def proposals(k):
        yield op("Conv", f"p{k} rpn", f"s{k}", kernel=1)
        yield op("Conv", f"p{k} moves", f"d{k}", kernel=1)
        arguments = dict(spatial_scale=0.5**k, min_size=2.0, pre_nms_topN=40, post_nms_topN=16)
        yield op("GenerateProposals", f"s{k} d{k} im_info anchors{k}", f"r{k} q{k}", **arguments)

    shared = "r2 r3 q2 q3"
    apart = [
        op("CollectRpnProposals", shared, "rois", **collecting),
        op("DistributeFpnProposals", "rois", "rois2 rois3 rois_restore", **levels),
    ]
    both = op(
        "CollectAndDistributeFpnRpnProposals", shared, "rois rois2 rois3 rois_restore", **collecting, **levels
    )
    masks = net(
        op("ConstantFill", "classes", "image", value=0.0),
        op("ExpandDims", "image", "image", dims=[1]),
        op("Concat", "image boxes", "found found_sizes"),
        op("DistributeFpnProposals", "found", "found2 found3 found_restore", **levels),
        *pooled("found", "patches"),
        op("ConvTranspose", "patches mask", "masks", kernel=2, stride=2),
        op("Sigmoid", "masks", "masks"),
    )
    predict = net(
        op("Conv", "data down2", "c2", kernel=4, stride=4),
        op("Conv", "c2 down3", "p3", kernel=3, stride=2, pad=1),
        op("UpsampleNearest", "p3", "up", scale=2),
        op("Sum", "c2 up", "p2"),
        *proposals(2),
        *proposals(3),
        *(apart if collects_apart else [both]),
        *pooled("rois", "features"),
        op("FC", "features cls", "logits"),
        op("Softmax", "logits", "prob"),
        op("FC", "features box", "deltas"),
        op("BBoxTransform", "rois deltas im_info", "refined", weights=[10.0, 10, 5, 5]),
        op("BoxWithNMSLimit", "prob refined", "scores boxes classes", score_thresh=0.4, detections_per_im=9),
        op("ConstantFill", "", "masks", shape=[1]),
        op("IsEmpty", "boxes", "is_empty"),
        op("If", "is_empty", "", then_net=net(), else_net=masks),
        outputs=["rois", "scores", "boxes", "classes", "masks"],
    )
    return fills(**weights), predict


def photo(height, width, contrast=1, batch=1):
    return {
        "data": contrast * normal(batch, 3, height, width),
        "im_info": np.float32([[height, width, 1]] * batch),
    }


@pytest.mark.parametrize("collects_apart", [False, True])
def test_a_pyramid_detector_takes_any_image_and_may_find_nothing(collects_apart):
    nets, photos = (
        pyramid_detector(collects_apart),
        [photo(48, 64), photo(88, 40), photo(32, 32, batch=2), photo(16, 16, 0)],
    )
    assert [bool(len(results(*nets, each)[2])) for each in photos] == [True, True, True, False]
    model = check(*nets, *photos)
    assert dimensions(model.graph.input)["data"] == ["batch", 3, "height", "width"]
    assert dimensions(model.graph.output)["boxes"] == [0, 4]
    assert {node.domain for node in model.graph.node} == {""}


def test_a_detector_with_a_layer_of_one_size_keeps_its_image_size():
    init, predict = pyramid_detector()
    init.op.extend(fills(whole=normal(2, 4 * 6 * 8)).op)
    predict.op.append(op("FC", "p3 whole", "scene"))
    predict.external_output.append("scene")
    assert dimensions(check(init, predict, photo(48, 64)).graph.input)["data"] == ["batch", 3, 48, 64]


def test_a_detector_that_scales_by_its_one_image_keeps_a_batch_of_one():
    init, predict = pyramid_detector()
    predict.op.append(op("Slice", "im_info", "scale", starts=[0, 2], ends=[-1, -1]))
    predict.op.append(op("Div", "boxes scale", "boxes"))
    declared = dimensions(check(init, predict, photo(48, 64)).graph.input)
    assert declared == {"data": [1, 3, "height", "width"], "im_info": [1, 3]}


def test_the_first_rows_of_the_detections_may_be_fewer():
    init, predict = pyramid_detector()
    predict.op.append(op("Slice", "boxes", "first", starts=[0], ends=[1]))
    predict.op.append(op("TopK", "scores", "top places", k=12))
    predict.external_output[:] = ["first", "top", "places"]
    assert dimensions(check(init, predict, photo(48, 64), photo(16, 16, 0)).graph.output)["first"] == [0, 4]


def test_a_negative_overlap_is_refused():
    predict = one("BoxWithNMSLimit", "scores boxes", DETECTIONS, nms=-1.0)
    with pytest.raises(UntranslatableError, match="no negative threshold"):
        to_onnx(NetDef(), predict, {"scores": Spec((3, 2)), "boxes": Spec((3, 8))})


def test_the_command_makes_up_an_image_and_its_size(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("init.pb", "predict.pb")]
    for definition, path in zip(pyramid_detector(), paths):
        save_net(definition, path)
    command = ["export", *paths, "--shape", "data=1,3,48,64", "--shape", "im_info=1,3", "--force"]
    command += ["--output", str(tmp_path / "model.onnx")]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert (
        "height" in printed
        and "differs from recaffe" in printed
        and "leaves 'scores', 'boxes', 'classes' empty" in printed
    )
    assert main([*command, "--dims", "data=1,3,48,w", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == {"data": [1, 3, 48, "w"], "im_info": [1, 3]}


@pytest.mark.parametrize("command", [["export", "--no-check"], ["optimize"]], ids=lambda words: words[0])
def test_the_init_nets_image_size_is_not_built_into_a_model_for_any_size(command, tmp_path):
    init, predict = pyramid_detector()
    init.op.extend(fills(im_info=np.float32([[48, 64, 1]])).op)
    predict.external_input[:] = ["data", *(fill.output[0] for fill in init.op)]
    predict.external_output[:] = ["rois"]
    fixed = to_onnx(init, predict, {"data": Spec((1, 3, 48, 64))})
    assert dimensions(fixed.graph.input)["data"][1:] == [3, 48, 64]

    paths = [str(tmp_path / name) for name in ("init.pb", "predict.pb", "model.onnx")]
    for definition, path in zip((init, predict), paths):
        save_net(definition, path)
    assert main([*command, *paths[:2], "--shape", "data=1,3,48,64", "--output", paths[2]]) == 0
    (got,), (want,) = (
        in_onnx_runtime(onnx.load(paths[2]), photo(88, 40)),
        results(init, predict, photo(88, 40)),
    )
    assert_close(got, want, 1e-4)
