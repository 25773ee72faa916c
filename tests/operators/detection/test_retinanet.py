"""RetinaNet's operators, against values worked out from their formulas."""

import numpy as np
import pytest
from helpers import assert_close, run

from recaffe.proto import OperatorError

# Three anchors of two classes at one pixel. Their probabilities are (1/4, 3/4), (1/2, 1/2) and (1/5, 4/5).
LOGITS = np.log(np.float32([1, 3, 2, 2, 1, 4])).reshape(1, 6, 1, 1)


def test_the_softmax_focal_loss_weighs_the_background_and_ignores_minus_one():
    labels, arguments = np.int32([1, 0, -1]).reshape(1, 3, 1, 1), dict(num_classes=2, gamma=2.0, scale=3.0)
    loss, p = run("SoftmaxFocalLoss", LOGITS, labels, np.float32([2]), outputs=2, **arguments)
    assert_close(loss, 3 / 2 * (0.25 / 16 * np.log(4 / 3) + 0.75 / 4 * np.log(2)))
    assert_close(p.ravel(), [0.25, 0.75, 0.5, 0.5, 0.2, 0.8])
    assert (run("GroupSpatialSoftmax", LOGITS, num_classes=2) == p).all()


def test_the_box_loss_reads_four_channels_at_each_place():
    x, targets = np.arange(16, dtype="f4").reshape(1, 8, 1, 2), np.float32([[9, 11.5, 10, 15]])
    loss = run("SelectSmoothL1Loss", x, targets, np.float32([[0, 4, 0, 1]]), np.float32([0]))
    assert loss == 0.5**2 / 2 + 3 - 0.5
    with pytest.raises(OperatorError, match="places"):
        run("SelectSmoothL1Loss", x, targets, np.float32([[0, 5, 0, 1]]), np.float32([0]))


def test_sample_as_keeps_the_rows_of_positive_labels():
    assert run("SampleAs", np.float32([[1], [2], [3], [4]]), np.int32([2, 0, -1, 1])).tolist() == [[1], [4]]
