"""The operators that give parameters their first values."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python._nets import Net
from caffe2.python._references import references
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import TensorProto

__all__ = [
    "ExternalInitializer",
    "Initializer",
    "PseudoFP16Initializer",
    "ReversePseudoFP16Initializer",
    "pFP16Initializer",
    "update_initializer",
]

# A fill's type and its arguments.
Fill = tuple[str, Mapping[str, Any]]


class Initializer:
    """Fills a parameter with the operator `operator_name`."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def update(self, operator_name: str, kwargs: Mapping[str, Any]) -> None:
        if self.operator_name is not None:
            raise ValueError(f"this initializer already uses {self.operator_name}")
        self.operator_name, self.operator_kwargs = operator_name, dict(kwargs)

    def create_param(self, param_name: Any, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, self._fill(param_name, init_net, shape), shape=shape)

    def _fill(self, name: Any, init_net: Net, shape: Sequence[int]) -> Any:
        return getattr(init_net, str(self.operator_name))([], name, shape=shape, **self.operator_kwargs)


class ExternalInitializer:
    """For a parameter that is loaded or fed."""

    def create_param(self, param_name: Any, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, references(param_name, init_net)[0], shape=shape)


class PseudoFP16Initializer(Initializer):
    """A float16 parameter, with a float32 copy called `<name>_fp32`."""

    def create_param(self, param_name: Any, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        copy = self._fill(param_name + "_fp32", init_net, shape)
        param = init_net.FloatToHalf(copy, param_name)
        return ParameterInfo(None, param, shape=shape, blob_copy={TensorProto.FLOAT: copy})


class ReversePseudoFP16Initializer(Initializer):
    """A float32 parameter, with a float16 copy called `<name>_fp16`."""

    def create_param(self, param_name: Any, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        param = self._fill(param_name, init_net, shape)
        copy = init_net.FloatToHalf(param, param_name + "_fp16")
        return ParameterInfo(None, param, shape=shape, blob_copy={TensorProto.FLOAT16: copy})


pFP16Initializer = PseudoFP16Initializer  # its earlier name


def update_initializer(
    initializer_class: type[Initializer] | None,
    operator_name_and_kwargs: Fill | None,
    default_operator_name_and_kwargs: Fill,
) -> Initializer:
    """An initializer of the given class for the given fill. Either may be None."""
    name, arguments, *_ = operator_name_and_kwargs or default_operator_name_and_kwargs
    return (initializer_class or Initializer)(name, **arguments)
