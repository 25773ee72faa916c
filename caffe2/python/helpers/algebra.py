"""Sums and products."""

from caffe2.python.helpers.plain import ONE_OPERATOR

arg_min = ONE_OPERATOR["arg_min"]
batch_mat_mul = ONE_OPERATOR["batch_mat_mul"]
mat_mul = ONE_OPERATOR["mat_mul"]
reduce_sum = ONE_OPERATOR["reduce_sum"]
sub = ONE_OPERATOR["sub"]
sum = ONE_OPERATOR["sum"]
transpose = ONE_OPERATOR["transpose"]

__all__ = ["arg_min", "batch_mat_mul", "mat_mul", "reduce_sum", "sub", "sum", "transpose"]
