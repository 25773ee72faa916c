"""Activations."""

from caffe2.python.helpers.plain import ONE_OPERATOR
from caffe2.python.helpers.weighted import prelu

relu = ONE_OPERATOR["relu"]
tanh = ONE_OPERATOR["tanh"]

__all__ = ["prelu", "relu", "tanh"]
