"""Operators that show a blob's values as a net runs."""

import os
import re
import sys
from collections.abc import Mapping

import numpy as np

from recaffe.operators import operator, require
from recaffe.proto.atomic_write import file_errors
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import Tensor

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long int", "object": "string"}


class Logger(HostOperator):
    """With `to_file` it writes to a file in the root folder, which is named after its input."""

    to_file: bool = False

    @property
    def touches_files(self) -> bool:
        return self.to_file

    def log(self, call: HostCall, suffix: str, line: str) -> None:
        """A net's first run starts the file again. Scopes become folders, but none leads out of the root."""
        parts = re.split(r"[/\\]+", call.origin.inputs[0] + suffix)
        path = call.path("/".join("%2E%2E" if part == ".." else part for part in parts if part))
        with file_errors("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)  # for a name with a scope
            with open(path, "a" if call.number else "w", encoding="utf-8") as file:
                print(line, file=file)


@operator("x:any ->")
class Print(Logger):
    """Write x's first `limit` values (by default 1000) to standard error, or to NAME.log, every n-th run."""

    limit: int = 0
    every_n: int = 1

    def __post_init__(self) -> None:
        require(self.every_n > 0 and self.limit >= 0, "every_n must be positive, and limit not negative")

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        if call.number % self.every_n == 0:
            x = call.inputs[0].array
            kind, dims = _C_TYPES.get(str(x.dtype), x.dtype), "".join(f"{size}," for size in x.shape)
            values = ",".join(map(_text, x.ravel()[: self.limit or 1000].tolist()))
            line = f"Tensor {call.origin.inputs[0]} of type {kind}. Dims: ({dims}): {values}"
            self.log(call, ".log", line) if self.to_file else print(line, file=sys.stderr)
        return {}


@operator("x:float -> summary?")
class Summarize(Logger):
    """The minimum, maximum, mean and sample deviation of x. `to_file` adds them to NAME.summary."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        x = call.inputs[0].array
        require(x.dtype.kind == "f", f"x should hold floats, got {x.dtype}")
        summary = np.zeros(4, x.dtype)
        if x.size:
            with np.errstate(all="ignore"):
                deviation = x.std(dtype=np.float64, ddof=1) if x.size > 1 else 0
                summary[:] = x.min(), x.max(), x.mean(dtype=np.float64), deviation
        if self.to_file:
            self.log(call, ".summary", " ".join(map(_text, summary.tolist())))
        return dict.fromkeys(call.origin.outputs, Tensor(summary))


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:g}" if isinstance(value, float | bool) else str(value)
