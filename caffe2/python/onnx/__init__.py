"""Caffe2 models to ONNX (`frontend`) and back (`backend`). They need `recaffe[onnx]`."""
