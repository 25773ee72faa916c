"""Convolution by each method, and its gradients."""
