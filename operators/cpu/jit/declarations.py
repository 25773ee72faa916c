"""What numba will have to be told. It is kept here, as a process with a warm cache never imports numba."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Of numba's settings, those that have no say in the code that it makes.
_HARMLESS = ("NUMBA_NUM_THREADS", "NUMBA_CACHE_DIR", "NUMBA_THREADING_LAYER")


class VectorType(NamedTuple):
    element: str  # a scalar type, which goes by its name in numba: "float32", "int64", "boolean" or "void"
    lanes: int


class PointerType(NamedTuple):
    element: str


class Declaration(NamedTuple):
    """`emit(builder, *values)` makes the code of `function`, whose type is `typer(*argument_types)`."""

    function: Any
    typer: Callable[..., Any]
    emit: Callable[..., Any]
    is_operator: bool = False  # it is one of Python's, which gains a meaning where an operand is a vector


DECLARED: list[Declaration] = []


class Inline:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.py_func = function
        self.dispatcher: Any = None


def inline(function: F) -> F:
    """Compile a helper into the microkernels that call it."""
    return Inline(function)  # type: ignore[return-value]


def compiler_settings() -> list[str]:
    """Whatever about numba shapes the code that it makes: its release, and its variables and their file."""
    found = importlib.util.find_spec("numba")
    files = [Path(found.origin).with_name("_version.py")] if found and found.origin else []
    texts = [path.read_text() for path in (*files, Path(".numba_config.yaml")) if path.is_file()]
    names = (name for name in sorted(os.environ) if name.startswith("NUMBA_") and name not in _HARMLESS)
    return [*texts, *(f"{name}={os.environ[name]}" for name in names)]
