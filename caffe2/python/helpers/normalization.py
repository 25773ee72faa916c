"""Norms and softmax."""

from caffe2.python.helpers.plain import ONE_OPERATOR
from caffe2.python.helpers.weighted import (
    instance_norm,
    layer_norm,
    moments_with_running_stats,
    spatial_bn,
    spatial_gn,
)

lrn = ONE_OPERATOR["lrn"]
softmax = ONE_OPERATOR["softmax"]

__all__ = [
    "instance_norm",
    "layer_norm",
    "lrn",
    "moments_with_running_stats",
    "softmax",
    "spatial_bn",
    "spatial_gn",
]
