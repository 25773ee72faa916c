"""Decoding with a CRF. Each function gives scores whose highest in each row is the class of the best path."""

from caffe2.python._nets import Net
from caffe2.python.crf import Blob, CRFWithLoss, best_path_first
from caffe2.python.model_helper import ModelHelper

__all__ = ["apply_crf", "crf_update_predictions"]


def crf_update_predictions(model: ModelHelper, crf_with_loss: CRFWithLoss, classes: Blob) -> Blob:
    return apply_crf(
        model.param_init_net, model.net, crf_with_loss.transitions, classes, crf_with_loss.num_classes
    )


def apply_crf(init_net: Net, net: Net, transitions: Blob, predictions: Blob, num_classes: int) -> Blob:
    return best_path_first(init_net, net, transitions, predictions, num_classes)
