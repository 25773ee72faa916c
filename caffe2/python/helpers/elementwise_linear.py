"""A scale and a bias for each value."""

from caffe2.python.helpers.weighted import elementwise_linear

__all__ = ["elementwise_linear"]
