"""The general forms that only imported ONNX models need."""
