"""Translating Caffe 1 models."""
