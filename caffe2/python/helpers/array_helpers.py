"""Joining blobs."""

from caffe2.python.helpers.plain import concat

depth_concat = concat

__all__ = ["concat", "depth_concat"]
