"""Regularizers and net modifiers, against their formulas."""

import numpy as np
import pytest
from helpers import assert_close, normal

from caffe2.python import core, regularizer, workspace
from caffe2.python.modeling.compute_histogram_for_blobs import ComputeHistogramForBlobs
from caffe2.python.modeling.compute_norm_for_blobs import ComputeNormForBlobs
from caffe2.python.modeling.compute_statistics_for_blobs import ComputeStatisticsForBlobs
from caffe2.python.modeling.get_entry_from_blobs import GetEntryFromBlobs
from caffe2.python.modeling.gradient_clipping import GradientClipping
from caffe2.python.regularizer_context import RegularizerContext, UseRegularizer

W, G = normal(4, 3), normal(4, 3, seed=1)
ROWS = np.int32([2, 0])
COLUMNS, LENGTHS = np.linalg.norm(W, axis=0), np.linalg.norm(W, axis=1, keepdims=True)
TRIMMED = np.sort(abs(W))[:, :-1].sum()


def nets():
    net = core.Net("net")
    net.AddExternalInput("w", "g", "rows", "values")
    for name, array in dict(w=W, g=G, rows=ROWS, values=G[ROWS]).items():
        workspace.FeedBlob(name, array)
    return net, core.Net("init")


def fetched(net, init, blob):
    workspace.RunNetOnce(init)
    workspace.RunNetOnce(net)
    return workspace.FetchBlob(blob)


@pytest.mark.parametrize(
    ("term", "want"),
    [
        (regularizer.L1Norm(2), 2 * abs(W).sum()),
        (regularizer.L2Norm(2), 2 * (W**2).sum()),
        (regularizer.L1NormTrimmed(2, 1), 2 * TRIMMED),
        (regularizer.LpNorm(2), 2 * np.sqrt(COLUMNS).sum() ** 2),
        (regularizer.L0ApproxNorm(2, alpha=2, budget=1), 2 * (np.minimum(COLUMNS / 2, 1).sum() - 1)),
        (
            regularizer.GroupL1Norm(2, [1, 2], 1),
            2 * np.sqrt((np.add.reduceat(COLUMNS**2, [0, 1]) + 1) * [1, 2]).sum(),
        ),
        (regularizer.ElasticNet(2, 3), 2 * abs(W).sum() + 3 * (W**2).sum()),
        (regularizer.ElasticNetL1NormTrimmed(2, 3, 1), 2 * TRIMMED + 3 * (W**2).sum()),
        (regularizer.LogBarrier(2), -np.log(np.maximum(W, 1e-9)).sum()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_term_of_the_loss_has_its_value_and_a_gradient(term, want):
    net, init = nets()
    loss = term(net, init, "w", by=regularizer.RegularizationBy.ON_LOSS)
    grad = net.AddGradientOperators([loss])["w"]
    assert_close(fetched(net, init, loss).ravel(), [want])
    assert workspace.FetchBlob(grad).shape == W.shape and workspace.FetchBlob(grad).any()


@pytest.mark.parametrize(
    ("rule", "want"),
    [
        (regularizer.MaxNorm(1.5), W * np.minimum(1, 1.5 / LENGTHS)),
        (regularizer.ConstantNorm(2), W * 2 / LENGTHS),
        (regularizer.SparseL1Norm(0.5), W - W.clip(-0.5, 0.5)),
        (regularizer.SparseL2Norm(0.25), W * 0.75),
        (regularizer.BoundedGradientProjection(0, 1, left_open=True, epsilon=0.25), W.clip(0.25, 1)),
        (regularizer.L1Norm(1), W),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_correction_changes_only_the_updated_rows(rule, want):
    net, init = nets()
    with UseRegularizer({"table": rule}):
        chosen = RegularizerContext.current().get_regularizer("table")
    assert not RegularizerContext.current().has_regularizer("table")
    chosen(net, init, "w", core.GradientSlice("rows", "values"), by="after_optimizer")
    assert_close(fetched(net, init, "w"), np.where(np.isin(range(4), ROWS)[:, None], want, W))


@pytest.mark.parametrize(
    ("monitor", "name", "want"),
    [
        (ComputeNormForBlobs(["w"], 1), "w_l2_norm", [(W**2).sum()]),
        (ComputeNormForBlobs(["w"], 1, 1, True, row_index=2), "w_row_2_averaged_l1_norm", [abs(W[2]).mean()]),
        (ComputeStatisticsForBlobs(["w"], 1), "w_summary", [W.min(), W.max(), W.mean(), W.std(ddof=1)]),
        (GetEntryFromBlobs(["w"], 1, 1, 2), "w_1_2", W[1:2, 2:]),
        (GetEntryFromBlobs(["w"], 1, 3, -1), "w_3_all", W[3:]),
        (
            ComputeHistogramForBlobs(["w"], 1, 2),
            "w_curr_normalized_hist",
            np.histogram(W, [-9, 0, 0.5, 1, 9])[0] / 12,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_monitor_prints_and_records_its_measure(monitor, name, want, capsys):
    net, init = nets()
    monitor(net, modify_output_record=True)
    assert_close(fetched(net, init, name), want)
    assert net.output_record().field_blobs() == [name] and name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("clipping", "want"),
    [
        (GradientClipping("by_norm", clip_threshold=0.5), G * 0.5 / np.linalg.norm(G)),
        (GradientClipping("by_norm", "l1_norm", 0.1, True), G * 0.1 * abs(W).sum() / abs(G).sum()),
        (GradientClipping("by_value", clip_min=0), G.clip(0, 1)),
        (GradientClipping("by_value", blobs_to_exclude=["w"]), G),
    ],
)
def test_dense_gradients_are_clipped(clipping, want):
    net, init = nets()
    clipping(net, grad_map={"w": "g", "table": core.GradientSlice("rows", "values")})
    assert_close(fetched(net, init, "g"), want)
    assert_close(workspace.FetchBlob("values"), G[ROWS])
