"""Fully connected layers."""

from caffe2.python.helpers.weighted import fc

packed_fc = fc

__all__ = ["fc", "packed_fc"]
