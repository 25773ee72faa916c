"""Reading a model from whichever files it comes in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from recaffe.operators import Spec
from recaffe.operators.spec import FLOAT32, DType
from recaffe.proto import NetDef, NetSource, WorkspaceError, load_net
from recaffe.proto.files import is_binary, read_file
from recaffe.proto.sniffing import Caffe1Error
from recaffe.runtime.graph.parsing import foreign_type
from recaffe.runtime.predictor import load_pair

# A shape in which a size may be a name, or unknown.
Sizes = tuple[int | str | None, ...]
_Declarations = Mapping[str, tuple[Any, Any]]  # each one's type and sizes, either of which may be None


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
    # The inputs and outputs that the files describe, and which of those are inputs.
    types: dict[str, TensorType] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    sizes: dict[str, Sizes] = field(default_factory=dict)  # their shapes, with a name for each free size
    onnx: Any = None  # the path or the ONNX model that it was imported from
    # Of a `partial` model, the types that have no translation, and how many there are of each.
    lacking: dict[str, int] = field(default_factory=dict)

    @property
    def declared(self) -> dict[str, Spec]:
        """The inputs that are described in full, with 1 for each free size."""
        return self.completed({})

    def bound_sizes(self, given: Mapping[str, Spec]) -> dict[str, int]:
        """The free sizes that these inputs settle."""
        pairs = (pair for name, spec in given.items() for pair in zip(self.sizes.get(name, ()), spec.shape))
        return {size: n for size, n in pairs if isinstance(size, str)}

    def free_sizes(self, given: Mapping[str, Spec]) -> list[str]:
        """Those of the other inputs that they leave free."""
        sizes = (size for name in self.inputs if name not in given for size in self.sizes.get(name, ()))
        bound = self.bound_sizes(given)
        return [size for size in dict.fromkeys(sizes) if isinstance(size, str) and size not in bound]

    def completed(self, given: Mapping[str, Spec], free: Mapping[str, int] = {}) -> dict[str, Spec]:
        """These inputs, and the others that are described in full. A size that is still free is 1."""
        known = {**free, **self.bound_sizes(given)}
        return {
            name: Spec(tuple(n if isinstance(n, int) else known.get(str(n), 1) for n in sizes), dtype)
            for name in self.inputs
            if (sizes := self.sizes.get(name)) is not None and (dtype := self.types[name].dtype)
        } | dict(given)


def _described(init: NetDef, predict: NetDef, inputs: _Declarations, outputs: _Declarations) -> ModelFiles:
    """An input's free size with no name is called after its place, as in `data[0]`."""
    types, sizes = {}, dict[str, Sizes]()
    for name, (dtype, shape) in {**outputs, **inputs}.items():
        types[name] = TensorType(dtype, shape and tuple(n if isinstance(n, int) else None for n in shape))
        if shape is not None:
            is_input = name in inputs
            sizes[name] = tuple(f"{name}[{k}]" if n is None and is_input else n for k, n in enumerate(shape))
    return ModelFiles(init, predict, types, tuple(inputs), sizes)


def is_onnx(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source)).lower().endswith(".onnx")
    return type(source).__name__ == "ModelProto"


def read_model(
    first: Any, second: NetSource | None = None, encoding: str | None = None, partial: bool = False
) -> ModelFiles:
    """From an init net and a predict net, a Caffe 1 net and its weights, or an ONNX model alone.

    With `partial`, whatever has no translation becomes an operator that can be shown but not run.
    """
    if second is not None:
        for net, weights in ((first, second), (second, first)):
            if _is_caffemodel(weights):
                return _from_caffe_1(_labelled(net), _labelled(weights), encoding, partial)
        try:
            init = load_net(first, encoding)
        except Caffe1Error as found:
            if is_binary(found.data):
                raise
            return _from_caffe_1((found.data, found.label), _labelled(second), encoding, partial)
        return ModelFiles(*load_pair(init, load_net(second, encoding)))
    if not (is_onnx(first) or isinstance(first, bytes)):
        raise WorkspaceError(
            "a model is an init net and a predict net, a .prototxt and a .caffemodel, or one .onnx file"
        )
    from recaffe.runtime.onnx.importing import declared_types, from_onnx, partly_from_onnx  # an extra

    init, predict, lacking = partly_from_onnx(first) if partial else (*from_onnx(first), {})
    return replace(_described(init, predict, *declared_types(first)), onnx=first, lacking=lacking)


def _is_caffemodel(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and str(os.fspath(source)).lower().endswith(".caffemodel")


def _labelled(source: Any) -> tuple[bytes, str]:
    if isinstance(source, str | os.PathLike):
        return read_file(source), str(source)
    if not isinstance(source, bytes):
        raise WorkspaceError(f"a Caffe 1 model is two paths or their bytes, got a {type(source).__name__}")
    return source, "the serialized model"


def _from_caffe_1(
    prototxt: tuple[bytes, str], weights: tuple[bytes, str], encoding: str | None, partial: bool
) -> ModelFiles:
    from recaffe.proto.caffe1_files import parse_prototxt, parse_weights  # few runs need these
    from recaffe.runtime.caffe1.rules import RULES, stand_in
    from recaffe.runtime.caffe1.translation import lacking_types, nets_of, translate

    net = parse_prototxt(*prototxt, encoding, RULES, partial)
    kinds = lacking_types(net) if partial else {}
    lacking = {foreign_type(kind, "caffe"): count for kind, count in kinds.items()}
    result = translate(net, parse_weights(*weights), rules=RULES | {kind: stand_in(kind) for kind in kinds})
    shapes = {name: spec.shape if (spec := result.specs.get(name)) else None for name in result.outputs}
    inputs, outputs = ({name: (FLOAT32, x) for name, x in side.items()} for side in (result.inputs, shapes))
    return replace(_described(*nets_of(result), inputs, outputs), lacking=lacking)
