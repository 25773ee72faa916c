"""Converting a NetDef's arguments to the types that an operator's fields declare."""

import dataclasses
import functools
import types
import typing
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from recaffe.operators.spec import Array, DType
from recaffe.proto import FormatError, OperatorError, TensorProto
from recaffe.proto.errors import suggestion
from recaffe.proto.tensors import numpy_type

# Caffe2's helpers put these on every operator, whether it reads them or not.
_HARMLESS = frozenset(
    [
        "algo",
        "allow_broadcast_fastpath",
        "convolution_transform_strategy",
        "cudnn_exhaustive_search",
        "cudnn_state",
        "dense_gradient",
        "deterministic",
        "enable_tensor_core",
        "exhaustive_search",
        "float16_compute",
        "force_algo",
        "force_algo_dgrad",
        "force_algo_fwd",
        "force_algo_wgrad",
        "freeze_bias",
        "is_test",
        "net_pos",
        "order",
        "run_once",
        "shared_buffer",
        "split",  # which the gradient of a Split passes on to its Concat
        "use_cudnn",
        "use_gpu_engine",
        "use_grad_hack",
        "ws_nbytes_limit",
    ]
)


class UnknownArgumentWarning(UserWarning):
    """An operator has an argument that it does not read."""


@functools.cache
def argument_types(kind: Any) -> dict[str, Any]:
    """The declared type of each of an operator class's arguments."""
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def convert_arguments(kind: type, label: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for the operator class `kind`, which is called `label` in warnings."""
    declared, converted = argument_types(kind), {}
    for name, value in given.items():
        if name in declared:
            try:
                converted[name] = _convert(value, declared[name])
            except (TypeError, ValueError, OverflowError):
                shown = value.decode(errors="replace") if isinstance(value, bytes) else value
                fault = f"argument {name!r} should be {describe_type(declared[name])}, got {shown!r:.80}"
                raise OperatorError(fault) from None
        elif name not in _HARMLESS:
            # Python shows a warning with the same text from the same line only once.
            text = f"{label} ignores its unknown argument {name!r}{suggestion(name, declared)}"
            warnings.warn(text, UnknownArgumentWarning, stacklevel=1)
    return converted


def describe_type(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin in (types.UnionType, typing.Union):
        return " or ".join(describe_type(part) for part in parts if part is not types.NoneType)
    if origin is tuple:
        return f"a list of {parts[0].__name__}s"
    return "a list" if hint == Array else str(hint.__name__)


def _convert(value: Any, hint: Any) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint == Array:
        return _to_array(value)
    if origin in (types.UnionType, typing.Union):
        return _convert_to_either(value, [part for part in parts if part is not types.NoneType])
    if origin is tuple:
        items = np.ravel(value).tolist() if isinstance(value, np.ndarray) else value
        return tuple(_convert(item, parts[0]) for item in (items if _is_list(items) else [items]))
    if _is_list(value):
        (value,) = value
        value = value.item() if isinstance(value, np.generic) else value
    if origin is Literal:
        value = _convert(value, type(parts[0]))
        return parts[[str(part).lower() for part in parts].index(str(value).lower())]
    return _convert_scalar(value, hint)


def _convert_to_either(value: Any, options: list[Any]) -> Any:
    if type(value) in options:
        return value
    for option in options[:-1]:
        try:
            return _convert(value, option)
        except (TypeError, ValueError):
            continue
    return _convert(value, options[-1])


def _convert_scalar(value: Any, kind: type) -> Any:
    if kind is str and isinstance(value, bytes):
        return value.decode()
    if kind in (int, float, bool) and isinstance(value, int | float):
        if kind is not float and (value != int(value) or not -(2**63) <= value < 2**63):
            raise ValueError
        return _as_written(float(value)) if kind is float else kind(value)
    if not isinstance(value, kind):
        raise TypeError
    return value


def _as_written(value: float) -> float:
    """Files hold float32. Where that is a short decimal such as 1e-5, float64 work should use the decimal."""
    short = float(f"{value:.6g}")
    return short if abs(value) < 1e38 and np.float32(short) == np.float32(value) else value


def _to_array(value: Any) -> Any:
    strings = isinstance(value, list) and value and isinstance(value[0], bytes)
    array = np.array(value, object) if strings else np.atleast_1d(value).view()
    if array.dtype.kind not in "fiub" and not strings:
        raise TypeError
    array.flags.writeable = False  # a blob filled from it shares its memory
    return array


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def element_type(number_or_name: int | str) -> DType:
    """The NumPy type that a `to` or `dtype` argument stands for."""
    try:
        is_name = isinstance(number_or_name, str)
        return numpy_type(
            TensorProto.DataType.Value(str(number_or_name).upper()) if is_name else int(number_or_name)
        )
    except (ValueError, FormatError):
        raise OperatorError(f"{number_or_name!r} is not a tensor data type") from None
