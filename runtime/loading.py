"""Reading a model from whichever files it comes in."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recaffe.operators import Spec
from recaffe.operators.spec import DType
from recaffe.proto import NetDef, NetSource, WorkspaceError
from recaffe.runtime.predictor import load_pair


class TensorType(NamedTuple):
    """What is known of an input or output. A size that is free is None, as is whatever cannot be told."""

    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return f"{self.dtype or 'any type'} {'of any shape' if self.shape is None else f'({sizes})'}"


@dataclass(frozen=True)
class ModelFiles:
    init: NetDef | None
    predict: NetDef
    types: dict[str, TensorType] = field(default_factory=dict)  # the inputs and outputs that ONNX describes
    inputs: tuple[str, ...] = ()  # which of those are inputs

    @property
    def declared(self) -> dict[str, Spec]:
        """The inputs that are described in full, with 1 for each free size."""
        return {
            name: Spec(tuple(1 if size is None else size for size in shape), dtype)
            for name, (dtype, shape) in self.types.items()
            if name in self.inputs and dtype is not None and shape is not None
        }


def is_onnx(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source)).lower().endswith(".onnx")
    return type(source).__name__ == "ModelProto"


def read_model(first: Any, second: NetSource | None = None) -> ModelFiles:
    """From an init net and a predict net, or from an ONNX model alone."""
    if second is not None:
        return ModelFiles(*load_pair(first, second))
    if not (is_onnx(first) or isinstance(first, bytes)):
        raise WorkspaceError("a model is an init net and a predict net, or one .onnx file")
    from recaffe.runtime.onnx.importing import declared_types, from_onnx  # it needs an extra

    inputs, outputs = declared_types(first)
    types = {name: TensorType(*declared) for name, declared in (outputs | inputs).items()}
    return ModelFiles(*from_onnx(first), types, tuple(inputs))
