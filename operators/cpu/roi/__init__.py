"""Pooling regions of interest."""
