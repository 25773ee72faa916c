"""Pools."""

from caffe2.python.helpers.plain import ONE_OPERATOR

average_pool = ONE_OPERATOR["average_pool"]
max_pool = ONE_OPERATOR["max_pool"]
max_pool_with_index = ONE_OPERATOR["max_pool_with_index"]

__all__ = ["average_pool", "max_pool", "max_pool_with_index"]
