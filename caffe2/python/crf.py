"""A linear-chain conditional random field, over one sequence of scores (steps, classes).

Two more classes stand for the start and the end, so the transitions are (classes + 2, classes + 2).
"""

from typing import Any

import numpy as np

from caffe2.python import recurrent
from caffe2.python._nets import Net
from caffe2.python._references import ScopedBlobReference
from caffe2.python.model_helper import ModelHelper
from recaffe.proto import TensorProto

__all__ = ["CRFWithLoss"]

Blob = Any
_IMPOSSIBLE = -1000.0


def best_path_first(
    init_net: Net, net: Net, transitions: Blob, scores: Blob, num_classes: int, name: Any = 1
) -> Blob:
    """The scores, with each row's highest moved to the class that the best path takes."""
    padded = CRFWithLoss.pad_predictions(scores, init_net, net, num_classes)
    swapped = net.SwapBestPath([padded, net.ViterbiPath([padded, transitions], 1)], 1)
    return net.Slice(swapped, name, starts=[1, 0], ends=[-2, num_classes])


class CRFWithLoss:
    """Without `transitions_blob` it adds the parameter `crf_transitions` to the model."""

    def __init__(self, model: ModelHelper, num_classes: int, transitions_blob: Blob = None) -> None:
        self.model, self.num_classes, self.num_classes_padded = model, num_classes, num_classes + 2
        if transitions_blob is None:
            shape = [self.num_classes_padded] * 2
            transitions_blob = model.param_init_net.UniformFill(
                [], "crf_transitions", shape=shape, min=-1.0, max=1.0
            )
        self.transitions = transitions_blob
        model.params.append(transitions_blob)

    def crf_loss(self, predictions: Blob, labels: Blob, seq_lengths: Blob = None) -> Blob:
        """The negative log-likelihood of the labels, as `crf_loss`. `seq_lengths` is not read."""
        init, net = self.model.param_init_net, self.model.net
        scores = self.pad_predictions(predictions, init, net, self.num_classes)
        path = self.pad_labels(net.FlattenToVec(labels), init, net, self.num_classes)
        first, later = net.Slice(scores, starts=[0], ends=[1]), net.Slice(scores, starts=[1], ends=[-1])
        totals = self.build_crf_net(net.ExpandDims(later, dims=[1]), first, self.transitions)
        every = net.SortedSegmentRangeLogSumExp([net.FlattenToVec(totals), self._one_segment()], 1)
        return net.Sub([net.SumElements(every), self._score(scores, path)], "crf_loss")

    def _score(self, scores: Blob, path: Blob) -> Blob:
        """A path's own scores and those of its transitions."""
        net = self.model.net
        size = net.Const([self.num_classes_padded], dtype=np.int64)
        chosen = net.StopGradient(net.OneHot([path, size], 1))
        pairs = [net.Slice(chosen, starts=[0], ends=[-2]), net.Slice(chosen, starts=[1], ends=[-1])]
        counts = net.StopGradient(net.MatMul(pairs, 1, trans_a=1))
        terms = [net.SumElements(net.Mul(pair, 1)) for pair in ([scores, chosen], [self.transitions, counts])]
        return net.Add(terms, "path_total")

    def _one_segment(self, name: Any = 1) -> Blob:
        shape = [self.num_classes_padded]
        return self.model.param_init_net.ConstantFill([], name, shape=shape, value=0, dtype=TensorProto.INT32)

    def build_crf_net(self, input_blob: Blob, initial_state: Blob, transitions: Blob) -> Blob:
        """The forward algorithm over (steps, 1, classes + 2): the log of the sum of paths to each class."""
        step = Net("crf_step")
        row, before = step.AddScopedExternalInputs("input_t", "cell_t_prev")
        column = step.Reshape(before, ["crf_net/column", "crf_net/old_shape"], shape=[-1, 1])[0]
        onward = step.Add([column, transitions], "crf_net/onward")
        arriving = step.SortedSegmentRangeLogSumExp(
            [onward, self._one_segment("crf_net/zero_segment_id")], "crf_net/arriving"
        )
        after = step.Add([row, arriving], "crf_net/cell_t")
        states, links = [(before, initial_state)], {before: after}
        return recurrent.recurrent_net(
            self.model.net, step, [(row, input_blob)], states, links, None, "crf_net", [1]
        )[1]

    def update_predictions(self, classes: Blob) -> Blob:
        """The scores, as `post_crf_classes`, with each row's highest moved to the best path's class."""
        model, name = self.model, ScopedBlobReference("post_crf_classes")
        return best_path_first(
            model.param_init_net, model.net, self.transitions, classes, self.num_classes, name
        )

    @staticmethod
    def pad_labels(labels: Blob, init_net: Net, net: Net, num_classes: int) -> Blob:
        """The labels between those of the start and the end."""
        start, end = (init_net.Const([num_classes + k], dtype=np.int64) for k in range(2))
        return net.Concat([start, net.Cast(labels, to="int64"), end], 2, axis=0)[0]

    @staticmethod
    def pad_predictions(predictions: Blob, init_net: Net, net: Net, num_classes: int) -> Blob:
        """The scores with columns for the start and the end, and outer rows that allow only those."""
        rows = np.where(np.eye(num_classes + 2)[-2:, None], 0.0, _IMPOSSIBLE)
        start, end = map(init_net.Const, rows)
        column = net.ConstantFill(net.Slice(predictions, starts=[0, 0], ends=[-1, 1]), value=_IMPOSSIBLE)
        widened = net.Concat([predictions, column, column], 2, axis=1)[0]
        return net.Concat([start, widened, end], 2, axis=0)[0]
