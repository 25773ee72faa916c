"""Dropout."""

from caffe2.python.helpers.plain import ONE_OPERATOR

dropout = ONE_OPERATOR["dropout"]

__all__ = ["dropout"]
