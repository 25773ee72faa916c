"""Layers that add operators to a model, together with their parameters: `brew.conv(model, ...)`.

A layer's arguments come from the model's `arg_scope`, then from `brew.arg_scope`, then from the call.
"""

import functools
import inspect
from typing import Any

from caffe2.python.helpers import plain, weighted
from caffe2.python.helpers.arg_scope import Helper, arg_scope, get_current_scope
from caffe2.python.model_helper import ModelHelper
from recaffe.proto.errors import suggestion

_registry: dict[str, Helper] = {
    **plain.ONE_OPERATOR,
    "accuracy": plain.accuracy,
    "add_weight_decay": plain.add_weight_decay,
    "concat": plain.concat,
    "cond": plain.cond,
    "db_input": plain.db_input,
    "depth_concat": plain.concat,
    "image_input": plain.image_input,
    "iter": plain.counter,
    "loop": plain.loop,
    "conv": weighted.conv,
    "conv_nd": weighted.conv_nd,
    "conv_transpose": weighted.conv_transpose,
    "elementwise_linear": weighted.elementwise_linear,
    "fc": weighted.fc,
    "group_conv": weighted.conv,
    "group_conv_deprecated": weighted.group_conv_deprecated,
    "instance_norm": weighted.instance_norm,
    "layer_norm": weighted.layer_norm,
    "moments_with_running_stats": weighted.moments_with_running_stats,
    "packed_fc": weighted.fc,
    "prelu": weighted.prelu,
    "spatial_bn": weighted.spatial_bn,
    "spatial_gn": weighted.spatial_gn,
}
__all__ = ["Register", "arg_scope", "has_helper"]
__all__ += list(_registry)


def __getattr__(name: str) -> Helper:
    if name not in _registry:
        raise AttributeError(f"brew has no layer {name!r}{suggestion(name, _registry)}")
    helper = _registry[name]
    parameters = inspect.signature(helper).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())

    @functools.wraps(helper)
    def layer(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, ModelHelper):
            raise RuntimeError(f"brew.{name} takes a ModelHelper first, got {type(model).__name__}")
        defaults = {key: value for key, value in model.arg_scope.items() if takes_any or key in parameters}
        defaults.update(get_current_scope().get(name, {}))
        for given in list(parameters)[: len(args)]:
            defaults.pop(given, None)
        return helper(*args, **defaults | kwargs)

    layer.__name__ = name
    return layer


def __dir__() -> list[str]:
    return sorted([*globals(), *_registry])


def Register(helper: Helper) -> None:
    """Add a layer under its function's name."""
    if has_helper(helper):
        raise AttributeError(f"brew already has a layer {helper.__name__!r}")
    _registry[helper.__name__] = helper


def has_helper(helper_or_helper_name: Helper | str) -> bool:
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _registry
