"""Losses, distances and Accuracy, against values recorded from Caffe2 1.10.2."""

import numpy as np
import pytest
from helpers import assert_close, normal, op, positive, run

from caffe2.python import core
from caffe2.python.gradient_checker import check_gradients

SCORES, LABELS, WEIGHTS = np.float32([[1, 2, 3], [0, 0, 100]]), np.int32([2, 0]), np.float32([2, 0.5])
CHANCES, LOGITS = np.float32([[0.2, 0.3, 0.5], [1, 0, 0]]), np.float32([[1, -2, 3], [-0.5, 0.3, 0]])
IMAGE = SCORES.T.reshape(1, 3, 1, 2)
COLUMN = [LOGITS.reshape(6, 1)[:3], np.full((3, 1), 0.2, "f4")]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "loss"),
    [
        ("SoftmaxWithLoss", [SCORES, LABELS], {}, 50.203804),
        ("SoftmaxWithLoss", [SCORES[None], LABELS[None]], {"axis": 2, "scale": 3.0}, 150.61142),
        ("SoftmaxWithLoss", [SCORES, LABELS, WEIGHTS], {}, 20.326084),
        ("SoftmaxWithLoss", [SCORES, LABELS, WEIGHTS], {"average_by_batch_size": 1}, 25.407606),
        ("SoftmaxWithLoss", [SCORES, CHANCES, WEIGHTS], {"label_prob": 1}, 10.096425),
        ("SpatialSoftmaxWithLoss", [IMAGE, LABELS[None, None], WEIGHTS[None, None]], {}, 9.536425),
        ("SpatialSoftmaxWithLoss", [IMAGE, np.int32([[[2, -1]]])], {}, 0.407606),
    ],
)
def test_softmax_losses_match_caffe2(kind, inputs, arguments, loss):
    softmax, got = run(kind, *inputs, outputs=2, **arguments)
    assert_close(got, loss, 1e-6)
    rows = softmax.reshape(2, 3) if kind == "SoftmaxWithLoss" else softmax.reshape(3, 2).T
    assert_close(rows, [[0.09003058, 0.24472849, 0.665241], [0, 0, 1]], 1e-6)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("CrossEntropy", [CHANCES, CHANCES], {}, [1.0296531, 0]),
        ("CrossEntropy", [0 * CHANCES, CHANCES], {}, [46.0517, 46.0517]),
        ("MakeTwoClass", [CHANCES[0]], {}, [[0.8, 0.2], [0.7, 0.3], [0.5, 0.5]]),
        ("SigmoidCrossEntropyWithLogits", [LOGITS, CHANCES], {}, [1.1295923, 0.8405265]),
        ("SigmoidCrossEntropyWithLogits", [LOGITS[0], CHANCES[0]], {}, 1.1295923),
        ("SigmoidCrossEntropyWithLogits", COLUMN, {"log_D_trick": 1}, [-0.187957, -1.2761568, -0.0291524]),
        ("SigmoidCrossEntropyWithLogits", COLUMN, {"unjoined_lr_loss": 1}, [0.8506094, 0.5015424, 1.8388699]),
        ("WeightedSigmoidCrossEntropyWithLogits", [LOGITS, CHANCES, CHANCES], {}, [0.4050082, 0.3246923]),
        (
            "MarginRankingCriterion",
            [LOGITS, CHANCES, np.int32([[1, 1, -1]] * 2)],
            {"margin": 0.5},
            [[0, 2.8, 3], [2, 0.2, 0.5]],
        ),
        ("SquaredL2Distance", [SCORES, CHANCES], {}, [4.89, 5000.5]),
        ("SquaredL2Distance", [SCORES[0], CHANCES[0]], {}, [0.32, 1.445, 3.125]),
        ("L1Distance", [SCORES, CHANCES], {}, [5, 101]),
        ("DotProduct", [SCORES, CHANCES], {}, [2.3, 0]),
        ("CosineSimilarity", [SCORES, CHANCES], {}, [0.9971765, 0]),
        ("CosineSimilarity", [SCORES * np.float32(1e-7), CHANCES], {}, [0.3731093, 0]),
        ("Accuracy", [SCORES, LABELS], {}, 0.5),
        ("Accuracy", [np.ones((3, 3), "f4"), np.int32([0, 1, 2])], {"top_k": 2}, 2 / 3),
    ],
)
def test_values_match_caffe2(kind, inputs, arguments, expected):
    assert_close(run(kind, *inputs, **arguments), expected, 1e-6)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("SoftmaxWithLoss", [normal(2, 3), LABELS], {"scale": 3.0}),
        ("SoftmaxWithLoss", [normal(1, 2, 3), LABELS, WEIGHTS], {"axis": 2}),
        ("SoftmaxWithLoss", [normal(2, 3), CHANCES, WEIGHTS], {"label_prob": 1, "average_by_batch_size": 1}),
        ("SpatialSoftmaxWithLoss", [normal(2, 3, 1, 2), np.int32([[[2, -1]], [[0, 1]]])], {"scale": 3.0}),
        ("SpatialSoftmaxWithLoss", [normal(2, 3, 2), np.int32([[2, -1], [0, 1]]), positive(2, 2)], {}),
    ],
)
def test_softmax_loss_gradients_match_finite_differences(kind, inputs, arguments):
    feeds = dict(zip(["x", "labels", "weights"], inputs))
    definition = op(kind, list(feeds), ["softmax", "loss"], **arguments)
    assert check_gradients([definition], feeds, ["loss"], tolerance=1e-5) == ["x"]


def test_the_softmax_output_passes_no_gradient_and_says_so():
    net = core.Net("net")
    net.SoftmaxWithLoss(["x", "labels"], ["softmax", "loss"])
    with pytest.raises(RuntimeError, match="only its loss can be differentiated"):
        net.AddGradientOperators(["softmax"])
    with pytest.warns(UserWarning, match="no gradient passes through SoftmaxWithLoss's softmax"):
        net.AddGradientOperators({"softmax": "dsoftmax", "loss": "dloss"})
    assert net.Proto().op[-1].input == ["x", "labels", "softmax", "dloss"]


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("SoftmaxWithLoss", [SCORES[:0], LABELS[:0]]),
        ("SoftmaxWithLoss", [SCORES, LABELS, 0 * WEIGHTS]),
        ("SpatialSoftmaxWithLoss", [IMAGE, np.int32([[[-1, -1]]])]),
    ],
)
def test_a_loss_over_nothing_is_zero_and_so_is_its_gradient(kind, inputs):
    softmax, loss = run(kind, *inputs, outputs=2)
    assert loss == 0
    assert not run(f"{kind}Gradient", *inputs, softmax, np.float32([1])).any()


def test_accuracy_is_zero_for_no_rows_and_for_a_net_that_has_diverged():
    assert run("Accuracy", SCORES[:0], LABELS[:0]) == 0
    assert run("Accuracy", np.full((2, 3), np.nan, "f4"), LABELS) == 0


def test_extreme_logits_cost_what_they_should():
    x, targets = np.float32([[1e4], [-1e4], [np.inf], [-np.inf]]), np.float32([[0], [0], [1], [1]])
    assert run("SigmoidCrossEntropyWithLogits", x, targets).tolist() == [1e4, 0, 0, np.inf]
    assert run("SoftmaxWithLoss", np.float32([[1e4, -np.inf, 0]]), LABELS[:1], outputs=2)[1] == 1e4


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "cause"),
    [
        ("SoftmaxWithLoss", [SCORES, np.int32([0, 3])], {}, r"labels\[1\] is 3, outside \[0, 3\)"),
        ("SoftmaxWithLoss", [SCORES, np.int32([-1, 0])], {}, r"labels\[0\] is -1"),
        ("SoftmaxWithLoss", [SCORES, LABELS[:1]], {}, "labels needs a value for each of 2 rows"),
        ("SoftmaxWithLoss", [SCORES, LABELS, WEIGHTS[:1]], {}, "weights needs a value for each of 2 rows"),
        ("SoftmaxWithLoss", [SCORES, WEIGHTS], {}, "'x1' has the wrong type.*floats with label_prob"),
        ("SoftmaxWithLoss", [SCORES, 2 * CHANCES], {"label_prob": 1}, "row 0 of labels adds up to 2,"),
        ("SoftmaxWithLoss", [SCORES, LOGITS], {"label_prob": 1}, r"labels\[1\] is -2, but a probability"),
        ("SoftmaxWithLoss", [SCORES, LABELS], {"outputs": 1}, r"takes \(softmax, loss\)"),
        ("SoftmaxWithLossGradient", [SCORES, np.int32([7, 0]), CHANCES, normal()], {}, r"labels\[0\] is 7"),
        ("SpatialSoftmaxWithLoss", [IMAGE, np.int32([[[-1, -2]]])], {}, r"labels\[1\] is -2"),
        ("SpatialSoftmaxWithLoss", [IMAGE, LABELS], {}, r"labels should have shape \(1, 1, 2\)"),
        ("LabelCrossEntropy", [CHANCES, np.int32([0, 3])], {}, r"labels\[1\] is 3"),
        ("Accuracy", [SCORES, np.int32([0, 3])], {}, r"labels\[1\] is 3"),
        ("Accuracy", [SCORES, LABELS], {"top_k": 0}, "top_k must be at least 1"),
        ("CrossEntropy", [CHANCES, CHANCES.T], {}, r"labels should have shape \(2, 3\)"),
        ("SigmoidCrossEntropyWithLogits", [LOGITS, CHANCES[0]], {}, r"targets should have shape \(2, 3\)"),
        ("DotProduct", [SCORES, CHANCES.T], {}, r"b should have shape \(2, 3\)"),
    ],
)
def test_a_fault_gives_the_cause(kind, inputs, arguments, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(kind, *inputs, **{"outputs": 2 if kind.endswith("WithLoss") else 1, **arguments})
