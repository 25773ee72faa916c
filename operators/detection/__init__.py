"""Boxes and regions, for object detectors."""
