"""The checks that many operators make of their arguments and inputs, beyond those in `spec`."""

import math
from collections.abc import Iterable

import numpy as np

from recaffe.operators.machine import available_bytes
from recaffe.operators.spec import Array, Spec, require
from recaffe.operators.symbolic import hint
from recaffe.proto import OperatorError

_SMALL = 8 << 20  # not worth asking the system about


def require_positive(name: str, value: float) -> None:
    require(0 < value < math.inf, f"{name} must be positive, got {value}")


def require_groups(channels: int, group: int) -> None:
    require(group >= 1 and channels % group == 0, f"{channels} channels do not make {group} groups")


def require_size(count: int, **specs: Spec | None) -> None:
    """Each of those that are given holds `count` values, in any shape."""
    for name, spec in specs.items():
        if spec is not None:
            require(spec.size == count, f"{name} needs {count} values, got shape {spec.shape}")


def require_per_row(rows: int, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None:
            require(
                spec.size == rows, f"{name} needs a value for each of {rows} rows, got shape {spec.shape}"
            )


def require_one_value(**specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None:
            require(spec.size == 1, f"{name} should be one value, got shape {spec.shape}")


def require_one_shape(*specs: Spec) -> None:
    shapes = [spec.shape for spec in specs]
    require(
        all(shape == shapes[0] for shape in shapes),
        f"the inputs must have one shape, got {', '.join(map(str, shapes))}",
    )


def require_divisor(b: Array) -> None:
    if b.dtype.kind != "f" and not b.all():
        raise OperatorError(f"integer division by zero: b[{np.argmin(b != 0)}] is 0")


def vector_size(name: str, spec: Spec) -> int:
    require(spec.ndim == 1, f"{name} should be a vector, got shape {spec.shape}")
    return spec.size


def matrix_shape(name: str, spec: Spec) -> tuple[int, int]:
    require(spec.ndim == 2, f"{name} should be a matrix, got shape {spec.shape}")
    return spec.shape[0], spec.shape[1]


def row_count(name: str, spec: Spec) -> int:
    require(spec.ndim, f"{name} needs at least one axis")
    return spec.shape[0]


def require_memory(specs: Iterable[Spec]) -> None:
    """The system would grant a tensor that does not fit, and kill the process when it was used."""
    for spec in specs:
        if (nbytes := math.prod(hint(spec.shape)) * spec.dtype.itemsize) > _SMALL:
            require_bytes(nbytes, f"a tensor of {spec}")


def has_memory_for(nbytes: int) -> bool:
    return nbytes <= _SMALL or nbytes <= available_bytes()


def require_bytes(nbytes: int, user: str) -> None:
    if not has_memory_for(nbytes):
        free = available_bytes()
        raise OperatorError(
            f"{user} needs {nbytes / 1e9:.3g} GB, but {free / 1e9:.3g} GB of memory is available"
        )
