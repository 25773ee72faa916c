"""Translating models to and from ONNX. It needs `recaffe[onnx]`."""

from recaffe.proto.errors import optional_module

optional_module("onnx", "onnx")

from recaffe.runtime.onnx.exporting import to_onnx, workspace_to_onnx  # noqa: E402
from recaffe.runtime.onnx.files import ModelSource  # noqa: E402
from recaffe.runtime.onnx.importing import declared_inputs, from_onnx  # noqa: E402
from recaffe.runtime.onnx.obstacles import UntranslatableError  # noqa: E402
from recaffe.runtime.onnx.steps import OPSET  # noqa: E402

__all__ = [
    "OPSET",
    "ModelSource",
    "UntranslatableError",
    "declared_inputs",
    "from_onnx",
    "to_onnx",
    "workspace_to_onnx",
]
