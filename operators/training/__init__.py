"""Optimizer steps and learning rates."""
