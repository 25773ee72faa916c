"""Reading a model from whichever files it comes in."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recaffe.operators import Spec
from recaffe.operators.spec import FLOAT32, DType
from recaffe.proto import NetDef, NetSource, WorkspaceError, load_net
from recaffe.proto.files import is_binary, read_file
from recaffe.proto.sniffing import Caffe1Error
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
    types: dict[str, TensorType] = field(
        default_factory=dict
    )  # the inputs and outputs that the files describe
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


def read_model(first: Any, second: NetSource | None = None, encoding: str | None = None) -> ModelFiles:
    """From an init net and a predict net, a Caffe 1 net and its weights, or an ONNX model alone."""
    if second is not None:
        for net, weights in ((first, second), (second, first)):
            if _is_caffemodel(weights):
                return _from_caffe_1(_labelled(net), _labelled(weights), encoding)
        try:
            init = load_net(first, encoding)
        except Caffe1Error as found:
            if is_binary(found.data):
                raise
            return _from_caffe_1((found.data, found.label), _labelled(second), encoding)
        return ModelFiles(*load_pair(init, load_net(second, encoding)))
    if not (is_onnx(first) or isinstance(first, bytes)):
        raise WorkspaceError(
            "a model is an init net and a predict net, a .prototxt and a .caffemodel, or one .onnx file"
        )
    from recaffe.runtime.onnx.importing import declared_types, from_onnx  # it needs an extra

    inputs, outputs = declared_types(first)
    types = {name: TensorType(*declared) for name, declared in (outputs | inputs).items()}
    return ModelFiles(*from_onnx(first), types, tuple(inputs))


def _is_caffemodel(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and str(os.fspath(source)).lower().endswith(".caffemodel")


def _labelled(source: Any) -> tuple[bytes, str]:
    if isinstance(source, str | os.PathLike):
        return read_file(source), str(source)
    if not isinstance(source, bytes):
        raise WorkspaceError(f"a Caffe 1 model is two paths or their bytes, got a {type(source).__name__}")
    return source, "the serialized model"


def _from_caffe_1(
    prototxt: tuple[bytes, str], weights: tuple[bytes, str], encoding: str | None
) -> ModelFiles:
    from recaffe.proto.caffe1_files import parse_prototxt, parse_weights  # few runs need these
    from recaffe.runtime.caffe1.rules import RULES
    from recaffe.runtime.caffe1.translation import nets_of, translate

    result = translate(parse_prototxt(*prototxt, encoding, RULES), parse_weights(*weights))
    shapes = {name: spec.shape if (spec := result.specs.get(name)) else None for name in result.outputs}
    types = {name: TensorType(FLOAT32, shape) for name, shape in (shapes | result.inputs).items()}
    return ModelFiles(*nets_of(result), types, tuple(result.inputs))
