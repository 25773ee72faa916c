"""Kernels for quantized tensors."""
