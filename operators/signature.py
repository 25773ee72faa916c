"""An operator's inputs and outputs, written as "x scale bias -> y mean? rstd?".

A name ending in `?` is optional, and one ending in `*` repeats; it may be both. Inputs share one
element type unless they name a kind of their own: `lengths:int?`, `rois:float`, `mask:bool`, `like:any`.
Only the kinds `quantized` (8 bits) and `quantized32` admit quantized tensors.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from recaffe.operators.quantized import describe_dtype, quantization_of
from recaffe.operators.spec import FLOAT16, FLOAT32, DType, Spec, require
from recaffe.proto import OperatorError

T = TypeVar("T")

# NumPy's dtype.kind letters for each kind of input.
_KINDS = {"float": "f", "int": "iu", "number": "fiu", "bool": "b", "any": "fiubO"}
# The integers in each kind of quantized input.
_STORAGE = {"quantized": "uint8", "quantized32": "int32"}
_PORT = re.compile(r"(\w+)(?::(\w+))?([?*]*)")


class InputTypeError(OperatorError):
    """One input has the wrong element type. The runtime knows it by `position`, and names the blob."""

    def __init__(self, fault: str, position: int = 0) -> None:
        super().__init__(fault)
        self.position = position


@dataclass(frozen=True)
class Port:
    name: str
    kind: str | None
    count: str  # "", "?", "*" or "?*"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Signature":
        inputs, outputs = (
            tuple(Port(name, kind or None, count) for name, kind, count in _PORT.findall(side))
            for side in text.split("->")
        )
        return Signature(inputs, outputs)

    def is_main_output(self, index: int) -> bool:
        """An optional output is a side output, such as LRN's scale or Concat's sizes."""
        return self.outputs[min(index, len(self.outputs) - 1)].count != "?"

    def check_counts(self, inputs: int, outputs: int) -> None:
        for ports, count, noun in ((self.inputs, inputs, "inputs"), (self.outputs, outputs, "outputs")):
            fewest = sum("?" not in port.count for port in ports)
            if count < fewest or (count > len(ports) and not any("*" in port.count for port in ports)):
                names = ", ".join(port.name + port.count for port in ports)
                raise OperatorError(f"has {count} {noun}, but takes ({names}) by its schema")

    def check_types(self, specs: Sequence[Spec], shared_kind: str) -> None:
        first: tuple[Port, Spec] | None = None
        for position, spec in enumerate(specs):
            require(self.inputs, "takes no inputs")
            port = self.inputs[min(position, len(self.inputs) - 1)]
            kind = port.kind or shared_kind
            if first and not port.kind and spec.dtype != first[1].dtype:
                fault = f"{port.name} is {describe_dtype(spec.dtype)} but {first[0].name} is {first[1].dtype}"
                odd_one = 0 if spec.dtype == FLOAT32 else position
                raise InputTypeError(f"{fault}; convert one so that they match", odd_one)
            if not _is_of_kind(spec.dtype, kind):
                fault = f"expected {_describe_kind(kind)} for {port.name}, got {describe_dtype(spec.dtype)}"
                raise InputTypeError(fault, position)
            if not port.kind:
                first = first or (port, spec)


def beside_float32(spec: Spec, other: Spec) -> Spec:
    """For checking types where mixed precision may put float16 values with float32 parameters."""
    return Spec(spec.shape, FLOAT32) if (spec.dtype, other.dtype) == (FLOAT16, FLOAT32) else spec


def _is_of_kind(dtype: DType, kind: str) -> bool:
    if kind in _KINDS:
        return dtype.kind in _KINDS[kind]
    quantization = quantization_of(dtype)
    return quantization is not None and quantization.storage == _STORAGE[kind]


def _describe_kind(kind: str) -> str:
    if kind in _STORAGE:
        return f"quantized {_STORAGE[kind]}"
    return "float32 (or float16, float64)" if kind == "float" else f"a type of {kind}"


def by_name(ports: Sequence[Port], values: Sequence[T]) -> dict[str, T]:
    return {port.name: value for port, value in zip(ports, values)}
