"""Giving arrays from files the types that a model wants. NumPy saves 64 bits unless it is told otherwise."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.operators.spec import DType
from recaffe.proto import FormatError, RecaffeError
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.loading import ModelFiles
from recaffe.runtime.tools.inspection import Inspection, infer_afresh

_NARROWER = {"float64": ("float32", "float16"), "int64": ("int32", "float32")}
_MOST_TRIALS = 256


class Converter:
    """ONNX declares its types. A Caffe2 net gets narrower ones only if it does not work with those given."""

    def __init__(self, model: ModelFiles) -> None:
        self._init, self._net = model.init, model.predict
        self._declared = {name: dtype for name in model.inputs if (dtype := model.types[name].dtype)}
        self._found: dict[tuple[tuple[str, DType], ...], dict[str, DType]] = {}

    @functools.cached_property
    def _weights(self) -> dict[str, Spec]:
        if self._declared:
            return {}
        inspection = Inspection(ModelFiles(self._init, self._net))
        return {name: spec for name, spec in inspection.filled.items() if name not in inspection.inputs}

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs only the weights' types."""
        return vars(self) | {"_weights": self._weights, "_init": None}

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        wanted = self._declared or self._inferred(inputs)
        return {name: _converted(name, x, wanted.get(name, x.dtype)) for name, x in inputs.items()}

    def _inferred(self, inputs: Mapping[str, Array]) -> dict[str, DType]:
        if not any(x.dtype.name in _NARROWER for x in inputs.values()):
            return {}
        key = tuple((name, x.dtype) for name, x in inputs.items())
        if key not in self._found:
            types = next((types for types in _trials(inputs) if self._works(inputs, types)), None)
            if types is None:  # the fault is elsewhere, and a complaint about float64 would hide it
                return {name: np.dtype("float32") for name, x in inputs.items() if x.dtype.name == "float64"}
            self._found[key] = types
        return self._found[key]

    def _works(self, inputs: Mapping[str, Array], types: Mapping[str, DType]) -> bool:
        graph = Parser(editing=True).parse(self._net)
        specs = self._weights | {name: Spec(x.shape, types[name]) for name, x in inputs.items()}
        try:
            infer_afresh(graph, specs, strict=True)
        except RecaffeError:
            return False
        return True


def _trials(inputs: Mapping[str, Array]) -> Iterator[dict[str, DType]]:
    """The types as given, then with all floats narrowed, then mixed."""
    given = {name: x.dtype.name for name, x in inputs.items()}
    usual = ["float32" if dtype == "float64" else dtype for dtype in given.values()]
    mixed = itertools.product(*((dtype, *_NARROWER.get(dtype, ())) for dtype in given.values()))
    for types in (given.values(), usual, *itertools.islice(mixed, 1, _MOST_TRIALS)):
        yield dict(zip(given, map(np.dtype, types)))


def _converted(name: str, array: Array, dtype: DType) -> Array:
    """Only floats may be rounded."""
    if array.dtype == dtype or array.dtype.kind not in "fiu" or dtype.kind not in "fiu":
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    rounds = array.dtype.kind == dtype.kind == "f"
    if not np.all(np.isinf(cast) == np.isinf(array) if rounds else cast == array):
        raise FormatError(
            f"the input {name!r} is {array.dtype}, with values that do not fit the model's {dtype}"
        )
    return cast
