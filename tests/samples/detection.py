import numpy as np
from helpers import normal, positive, spaced

from samples import sample


def random_boxes(count, rotated=False, seed=0):
    """Boxes of 3 to 60 pixels a side in an image of 100, so that many overlap."""
    rng = np.random.RandomState(seed)
    centres, sizes = rng.uniform(0, 100, (count, 2)), rng.uniform(3, 60, (count, 2))
    turned = [centres, sizes, rng.uniform(-90, 90, (count, 1))]
    return np.hstack(turned if rotated else [centres - sizes / 2, centres + sizes / 2]).astype("f4")


def with_images(boxes, batch):
    return np.column_stack([np.arange(len(boxes)) * batch // max(len(boxes), 1), boxes]).astype("f4")


def samples(n):
    info, once = np.tile(np.float32([90, 110, 1.5]), (n, 1)), dict(differentiable=False)
    for rotated in (0, 1):
        width, boxes = 4 + rotated, random_boxes(4 * n, rotated)
        proposing = spaced(n, 2, 4, 5), normal(n, 2 * width, 4, 5) / 4, info, random_boxes(2, rotated)
        yield sample("GenerateProposals", *proposing, outputs=2, pre_nms_topN=30, min_size=2.0, **once)
        refining = with_images(boxes, n), normal(4 * n, 3 * width), info
        yield sample("BBoxTransform", *refining, outputs=2, weights=[10.0, 10, 5, 5], rotated=rotated, **once)
        choosing = spaced(4 * n, 3), np.tile(boxes, 3), np.full(n, 4, "f4")
        yield sample(
            "BoxWithNMSLimit", *choosing, outputs=6, rotated=rotated, soft_nms_enabled=rotated, **once
        )
    yield sample("AliasWithName", normal(n, 3), name="features", **once)
    yield sample("HeatmapMaxKeypoint", normal(n, 2, 5, 5), random_boxes(n), should_output_softmax=1, **once)

    rois = [with_images(random_boxes(4 * n, seed=level) * 5 * level, n) for level in (1, 2)]
    levels, collecting = [*rois, *spaced(2, 4 * n)], dict(rpn_max_level=3, rpn_post_nms_topN=20, **once)
    yield sample("CollectRpnProposals", *levels, **collecting)
    yield sample("DistributeFpnProposals", rois[1], outputs=5, **once)
    yield sample("CollectAndDistributeFpnRpnProposals", *levels, outputs=6, **collecting)
    yield sample("BatchPermutation", normal(n, 2, 3), np.int32([2, 0, 2])[:n])
    yield sample("SpatialNarrowAs", normal(n, 2, 5, 4), np.zeros((n, 3, 3), "i4"))

    x, labels = 2 * normal(n, 6, 2, 3), np.arange(n * 36, dtype="i4").reshape(n, 6, 2, 3)
    focusing = dict(num_classes=3, gamma=2.0, scale=0.5)
    yield sample("SigmoidFocalLoss", x, labels[:, :2] % 5 - 1, np.float32([4]), **focusing)
    yield sample("SigmoidCrossEntropyLoss", x, labels % 3 - 1, scale=2.0)
    others = (positive(*x.shape, seed=seed) for seed in (1, 2, 3))
    yield sample("SmoothL1Loss", x, *others, beta=0.7, scale=2.0)

    pixels, mean = (128 + 127 * spaced(n, 5, 6, 4)).astype("u1"), np.float32([100, 110, 120])
    yield sample("PackedInt8BGRANHWCToNCHWCStylizerPreprocess", pixels, mean, **once)
    yield sample("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", 100 * normal(n, 3, 5, 6), mean, **once)
