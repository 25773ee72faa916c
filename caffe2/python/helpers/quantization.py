"""Quantized tables."""

from caffe2.python.helpers.plain import ONE_OPERATOR

fused_8bit_rowwise_quantized_to_float = ONE_OPERATOR["fused_8bit_rowwise_quantized_to_float"]

__all__ = ["fused_8bit_rowwise_quantized_to_float"]
