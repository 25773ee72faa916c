"""Caffe2's protobuf schema."""
