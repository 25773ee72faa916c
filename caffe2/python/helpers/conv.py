"""Convolutions."""

from caffe2.python.helpers.weighted import conv, conv_nd, conv_transpose, group_conv_deprecated

group_conv = conv

__all__ = ["conv", "conv_nd", "conv_transpose", "group_conv", "group_conv_deprecated"]
