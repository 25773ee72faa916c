"""Box geometry and non-maximum suppression, for the detection operators.

A set of boxes has its coordinates along the first axis, so that each is one contiguous array. Upright boxes
have four: x1, y1, x2, y2. Rotated boxes have five: centre x, centre y, width, height, degrees anticlockwise.
`extra` is what a side's length gains over x2 - x1: 1 where x2 is the last pixel inside the box, or else 0.
"""

from collections.abc import Callable

import numpy as np

from recaffe.operators.spec import FLOAT64, Array, require_in_range

UPRIGHT, ROTATED = 4, 5

# Suppression takes this many boxes at a time: enough to spread NumPy's overhead, few enough to stop early.
_BLOCK = 128


def image_indices(rois: Array, batch: int) -> Array:
    """The first column of a table of RoIs, which says what image each is in."""
    require_in_range("the batch index of rois", rois[:, 0], batch)
    return rois[:, 0].astype(np.intp)


def sizes(boxes: Array, extra: int) -> Array:
    """Widths and heights."""
    return boxes[2:4] if len(boxes) == ROTATED else boxes[2:] - boxes[:2] + extra


def centres(boxes: Array, extra: int) -> Array:
    return boxes[:2] if len(boxes) == ROTATED else boxes[:2] + 0.5 * sizes(boxes, extra)


def areas(boxes: Array, extra: int) -> Array:
    width, height = sizes(boxes, extra)
    return np.asarray(width * height)


def overlaps(a: Array, b: Array, extra: int) -> Array:
    """Intersection over union, with a row for each box of `a` and a column for each of `b`.

    Two boxes with no area give NaN, so the better one suppresses the other, as in Caffe2.
    """
    shared = _shared_rotated(a, b) if len(a) == ROTATED else _shared_upright(a, b, extra)
    union = areas(a, extra)[:, None] + areas(b, extra)
    union -= shared
    return np.asarray(shared / union)


def _shared_upright(a: Array, b: Array, extra: int) -> Array:
    sides = np.minimum(a[2:, :, None], b[2:, None])
    sides -= np.maximum(a[:2, :, None], b[:2, None])
    sides += extra
    width, height = sides.clip(0, np.inf, out=sides)
    return np.asarray(width * height)


def _shared_rotated(a: Array, b: Array) -> Array:
    reach = (np.hypot(*a[2:4])[:, None] + np.hypot(*b[2:4])) / 2
    near = np.nonzero(np.hypot(*(a[:2, :, None] - b[:2, None])) < reach)
    shared = np.zeros_like(reach)
    shared[near] = _shared_by_pairs(a[:, near[0]].astype(FLOAT64), b[:, near[1]].astype(FLOAT64))
    return np.asarray(shared)


def _shared_by_pairs(a: Array, b: Array) -> Array:
    """The area that each rotated box of `a` shares with its partner in `b`.

    In b's frame, a's outline is clamped to b, and what that encloses is the intersection. The clamped outline
    bends only at a's corners and where a crosses the lines of b's sides. Shared sides are no special case.
    """
    turn_a, turn_b = np.exp(-1j * np.radians(a[4])), np.exp(-1j * np.radians(b[4]))
    corners = np.outer([-1, 1, 1, -1], a[2] / 2) + 1j * np.outer([-1, -1, 1, 1], a[3] / 2)
    corners = (corners * turn_a + (a[0] - b[0]) + 1j * (a[1] - b[1])) / turn_b
    starts, half = np.stack([corners.real, corners.imag]), b[2:4, None] / 2  # axis, edge, pair
    steps = np.roll(starts, -1, 1) - starts
    crossings = [*((-half - starts) / steps), *((half - starts) / steps), np.zeros(corners.shape)]
    along = np.sort(np.nan_to_num(np.stack(crossings, 1)).clip(0, 1), 1)  # edge, bend, pair
    x, y = (starts[:, :, None] + along * steps[:, :, None]).reshape(2, 20, a.shape[1]).clip(-half, half)
    return np.asarray(np.abs((x * np.roll(y, -1, 0) - y * np.roll(x, -1, 0)).sum(0)) / 2)


def best_first(scores: Array, most: int = 0) -> Array:
    """The positions of the `most` highest scores, or of all if it is below 1. The earlier wins a tie."""
    keys = -scores
    if not 0 < most < len(keys):
        return np.argsort(keys, kind="stable")
    chosen = np.flatnonzero(~(keys > np.partition(keys, most - 1)[most - 1]))
    return chosen[np.argsort(keys[chosen], kind="stable")[:most]]


def suppress(boxes: Array, threshold: float, extra: int, most: int = 0) -> Array:
    """The positions of those boxes, given best first, that overlap no better survivor beyond `threshold`."""
    count = boxes.shape[1]
    most, kept = most if most > 0 else count, np.arange(min(count, 1))
    for start in range(1, count, _BLOCK):
        if len(kept) >= most:
            break
        apart = overlaps(boxes.take(kept, 1), boxes[:, start : start + _BLOCK], extra) <= threshold
        fresh = start + np.flatnonzero(apart.all(0))
        if len(fresh) > 1:
            rivals = boxes.take(fresh, 1)
            fresh = fresh[_survivors(overlaps(rivals, rivals, extra) <= threshold)]
        kept = np.concatenate([kept, fresh])
    return kept[:most]


def _survivors(apart: Array) -> Array:
    spares = apart | np.tri(len(apart), dtype=bool)  # a box can suppress only those after it
    alive = np.ones(len(apart), bool)
    for box in np.flatnonzero(~spares.all(1)).tolist():
        if alive[box]:
            alive &= spares[box]
    return alive


def suppress_softly(
    boxes: Array, scores: Array, decay: Callable[[Array], Array], least: float, extra: int, most: int = 0
) -> tuple[Array, Array]:
    """The positions and final scores of the boxes that stay, best first.

    The best box is taken in turn. It multiplies the others' scores by `decay(overlap)`, and any that
    falls below `least` is dropped.
    """
    kept: list[int] = []
    left, scores = np.arange(len(scores)), scores.copy()
    while left.size and not 0 < most <= len(kept):
        best = left[scores[left].argmax()]
        kept.append(best)
        left = left[left != best]
        scores[left] *= decay(overlaps(boxes[:, best, None], boxes.take(left, 1), extra)[0])
        left = left[scores[left] >= least]
    return np.array(kept, np.intp), scores[kept]
